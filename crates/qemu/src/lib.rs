//! Stock QEMU: describing a VM, launching it, finding it again, and talking to it.

pub mod accel;
pub mod args;
mod bell;
pub mod files;
mod freeze;
mod handover;
pub mod hazards;
mod lend;
mod link;
mod mapping;
mod migrate;
pub mod mtree;
mod peer;
mod pid_file;
mod pinning;
mod process;
mod qmp;
pub mod spec;
pub mod stream;
pub mod survey;
pub mod trace;

use std::io;

pub use bell::Bell;
pub use freeze::Freeze;
pub use handover::try_migration_socket;
pub use mapping::Mapping;
pub use peer::groups_behind;
pub use pid_file::PidFile;
pub use pinning::Pinning;
pub use process::{Process, Program, tail, trim};
pub use qmp::{Event, Events, Qmp, send_with_fds};
pub use stream::{DeviceStream, Saved};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot run {program}: {source}. Install QEMU (Debian: qemu-system-x86)")]
    Missing { program: String, source: io::Error },
    #[error("{0} does not report a QEMU version")]
    NotQemu(String),
    #[error("QEMU failed to start: {0}")]
    Failed(String),
    #[error("QEMU refused {command}: {reason}")]
    Refused { command: String, reason: String },
    #[error("QEMU does not answer on its monitor, which serves one client at a time")]
    Silent,
    #[error("timed out after {0:?} waiting for QEMU to {1}")]
    Timeout(std::time::Duration, String),
    #[error("QEMU closed its monitor")]
    Closed,
    #[error("QEMU could not move its devices: {0}")]
    Migration(String),
    #[error("the guest did not let go of its vhost-user vsock device, which cannot migrate")]
    StillPlugged,
    #[error("it was changed while its memory was copied. Try again")]
    Changed,
    #[error(transparent)]
    Libvirt(#[from] yagura_libvirt::Error),
    #[error("QEMU: {0}")]
    Io(#[from] io::Error),
}
