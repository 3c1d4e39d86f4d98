//! What Yagura does with VMs. Each feature imports `vm`, `host` and its own engine, and never another
//! feature: it subscribes to a VM's events instead.

pub mod doctor;
pub mod inspect;
pub mod migration;
pub mod scheduling;
pub mod setup;
pub mod tools;
pub mod watch;
