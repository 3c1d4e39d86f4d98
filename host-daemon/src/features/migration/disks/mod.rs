//! A VM's disks in a migration. Each has the same path on both hosts, where it is either shared, or a
//! verified copy of a read-only image, or missing on the destination and therefore copied.

mod compare;
mod device;
mod file_system;
mod files;
mod flatten;
mod nbd;
mod receive;
mod send;
mod space;

pub use compare::{Finding, check, describe_all, digest_timeout, digests, mismatch_message};
pub use files::{claim, discard, keep, move_old_disk, rescue_written};
pub use flatten::flatten;
pub use nbd::DiskServers;
pub use receive::IncomingDisks;
pub use send::OutgoingDisks;
