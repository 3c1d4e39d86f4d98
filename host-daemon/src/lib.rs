//! The daemon: a registry of VMs, the features that work on them, and the API.
//!
//! Nothing that a VM needs exists only in the daemon. Its hypervisor runs detached, and what is
//! needed to find that again is on disk before it starts.
//!
//! The layers import one way, which a test in `cargo xtask check` enforces:
//!
//! ```text
//! run, keeper   the two programs
//! api           the control service, access rules, sockets, metrics
//! features      tools, inspect, migration, scheduling, watch, doctor, setup; none imports another
//! vm            one VM and the registry: launch, adoption, the record, pauses, events
//! host          config, errors, stored files, systemd
//! ```
#![forbid(unsafe_code)]

mod api;
mod features;
mod host;
mod keeper;
mod run;
mod vm;

pub use features::doctor::doctor;
pub use features::{inspect, setup};
pub use host::commands::Commands;
pub use host::config::Config;
pub use host::error::Error;
pub use host::systemd;
pub use keeper::run_keeper;
pub use run::{raise_file_limit, run};
pub use vm::introspector::deadline as query_deadline;
