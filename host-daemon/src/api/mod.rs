//! How clients, tools, Prometheus and other hosts reach the daemon, and who may do what. This is the
//! only layer that sees several features.

mod access;
mod console;
pub mod daemon;
pub mod metrics;
mod migrate;
pub mod peer_listener;
pub mod service;
pub mod sockets;
pub mod tool_socket;
