//! Stock QEMU: launching it, finding it again, and talking to it. The daemon uses a running QEMU
//! only through the traits of `yagura-vmm`.

pub mod accel;
pub mod args;
pub mod commands;
mod disk_files;
mod fd_passing;
mod freeze;
pub mod header;
mod incoming;
mod inventory;
mod libvirt_migration;
mod link;
mod mapping;
mod migrate;
mod mirror;
pub mod mtree;
mod pid_file;
mod pinning;
mod process;
mod qmp;
mod qtest;
mod ram_layout;
pub mod ram_stream;
mod socket;
pub mod stream;
mod trace;
mod vmm;

use std::io;

pub use disk_files::image_files;
pub use pid_file::PidFile;
pub use process::{Process, Program};
pub use qmp::Qmp;
pub use stream::DeviceStream;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot run {program}: {source}. Install QEMU (Debian: qemu-system-x86), or correct `qemu` \
         in the daemon's config"
    )]
    Missing { program: String, source: io::Error },
    #[error(
        "{0} does not report a QEMU version. Set `qemu` in the daemon's config to a QEMU system \
         emulator"
    )]
    NotQemu(String),
    #[error(
        "QEMU failed to start: {0}\nCheck the VM file, and that this host has the files that it \
         names. If QEMU cannot lock a disk, another VM is using that disk: stop that VM first"
    )]
    Failed(String),
    #[error("QEMU refused {command}: {reason}")]
    Refused { command: String, reason: String },
    #[error(
        "QEMU does not answer on its monitor socket. A monitor serves one client at a time, so check that no other program is connected"
    )]
    MonitorUnresponsive,
    #[error(
        "timed out after {0:?} waiting for QEMU to {1}. Check that QEMU is neither stopped nor \
         waiting for its storage"
    )]
    Timeout(std::time::Duration, String),
    #[error("QEMU closed its monitor connection. It has probably exited; see `yagura vm list`")]
    Closed,
    #[error(
        "QEMU cannot migrate the device state: {0}. See QEMU's log on both hosts: \
         /var/lib/yagura/vms/VM/qemu.log, or /var/log/libvirt/qemu/VM.log for a domain"
    )]
    Migration(String),
    #[error(
        "QEMU cannot copy a disk: {0}. Check the free space and the storage on the destination, and \
         the log of its daemon"
    )]
    Mirror(String),
    #[error(
        "timed out waiting for the guest to release its vhost-user vsock device, which cannot be \
         migrated. The guest must support PCI hot-plugging"
    )]
    UnplugTimeout,
    #[error(
        "the domain's XML changed while it was being copied. Do not change the domain \
         while it migrates"
    )]
    DomainChanged,
    #[error(transparent)]
    Libvirt(#[from] yagura_libvirt::Error),
    #[error("QEMU: {0}")]
    Io(#[from] io::Error),
}

impl From<Error> for yagura_vmm::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Refused { .. } => Self::Refused(error.into()),
            Error::Timeout(..) => Self::Timeout(error.into()),
            _ => Self::Failed(error.into()),
        }
    }
}
