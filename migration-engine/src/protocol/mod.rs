//! The migration protocol, which decides which host runs a VM and who may delete its stored pages.
//!
//! ```text
//! source                                  destination
//!   Offer                 ------------->    checks the VM; journals Receiving
//!   missing base images   ------------->    creates the missing disks; starts the hypervisor
//!                         <-------------    accepted
//!   journals Copying
//!   disks, pre-copy       ------------->
//!   journals Stopped; pauses the VM
//!   last pages, devices,
//!   Load                  ------------->    loads the devices; journals Ready
//!                         <-------------    ready
//!   journals Committed: THE COMMIT POINT
//!   Verdict               ------------->    journals Running; resumes the VM
//!                         <-------------    its state
//!   journals Gone; destroys its copy
//!   Done                  ------------->    removes its journal entry
//! ```
//!
//! The messages are in `crates/api/proto/peer.proto`, and the phases in [`phase`]. Each side keeps
//! its phase in its [`Journal`] until the other side knows the outcome, and [`recover`] continues
//! from there after a crash.
//!
//! This module does no I/O of its own. It reaches the disk, the network, the VM and the page stores
//! through traits, so that a simulation can crash it at every step.

mod background;
mod deletion;
mod destination;
mod error;
mod finalizer;
mod host;
mod journal;
mod link;
pub mod phase;
mod recovery;
#[cfg(test)]
mod simulation;
mod source;
mod verdict;

pub use background::Background;
pub use deletion::{PageStores, delete_pages_after, release_pages_of_stopped_vm};
pub use destination::{Destination, Reception, serve_peer};
pub use error::{Error, Result};
pub use host::{DiskPlace, Host, MigratingVm, ResumeError};
pub use journal::{
    Incoming, Journal, JournalEntry, OldDisk, Outgoing, PendingDeletes, PendingMigration,
};
pub use link::{Link, receive_reply, send_request};
pub use recovery::{Unfinished, recover, resolve, roll_back_without_daemon};
pub use source::{CHECKING, Copies, OutgoingMigration, START_TIMEOUT, Transfer, migrate};
