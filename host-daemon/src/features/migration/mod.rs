//! Migrates and splits VMs, and manages their page stores.
//!
//! The decisions are in [`yagura_migration::protocol`]. This module implements that protocol's
//! traits with real VMs, disks and connections.

mod admission;
mod capacity;
mod destination;
mod disks;
mod domain;
pub mod evacuation;
mod host;
pub mod keep;
mod migrating_vm;
mod options;
mod ownership;
mod plan;
mod reservation;
mod running;
mod source;
pub mod stores;
mod streamed;
mod switchover;
mod tracking;
mod unsplit;
mod upgrade;

pub use disks::move_old_disk;
pub use host::Migrations;
pub use options::MigrateOptions;
pub use source::migrate;
pub use unsplit::unsplit;
pub use upgrade::move_pauses_to_their_journal;
