//! One VM, and the registry of all. This layer imports only `host`.
//!
//! From the bottom up:
//!
//! | Modules | Their job |
//! |---|---|
//! | [`record`], [`pause_journal`], [`migration_journal`] | What is kept on disk |
//! | [`qemu`] | Launches, finds and examines QEMU. All else here sees only `yagura_vmm`'s traits |
//! | [`machine`] | A running VM's hypervisor, RAM, link, state and [`pause`]s |
//! | [`introspector`], [`sessions`], [`paging`] | What every feature shares of a running VM |
//! | [`instance`] | [`instance::Vm`], which has all of those, and publishes [`events`] |
//! | [`feature`], [`supervisor`], [`registry`] | Runs each VM, with the features that subscribe to it |
//! | [`adopt`], [`shutdown`] | Adds and removes VMs |

pub mod adopt;
pub mod connect;
pub mod console;
pub mod deliver;
pub mod departures;
pub mod drain;
pub mod entry;
pub mod events;
pub mod feature;
pub mod hardware;
pub mod heartbeat;
pub mod inhibitor;
pub mod instance;
pub mod introspector;
pub mod jobs;
pub mod machine;
pub mod migration_journal;
pub mod migration_method;
pub mod page_deleter;
pub mod paging;
pub mod pause;
pub mod pause_journal;
pub mod qemu;
pub mod record;
pub mod registry;
pub mod sessions;
pub mod shutdown;
mod supervisor;
mod ticket;
pub mod vcpu_times;
