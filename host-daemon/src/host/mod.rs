//! What belongs to the host and not to any one VM. This layer imports no other.

pub mod commands;
pub mod config;
pub mod error;
pub mod grants;
pub mod members;
pub mod preflight;
pub mod state_lock;
pub mod stored;
pub mod stores;
pub mod sync;
pub mod systemd;
pub mod tool_config;
pub mod users;
