//! What the daemon needs of any hypervisor, or virtual machine monitor (VMM).
//!
//! A [`VmmProcess`] is the hypervisor as the host's kernel sees it. It works even while the
//! hypervisor does not answer, as when it waits for a remote page. A [`Vmm`] is the connection to its
//! control interface. `yagura-qemu` implements both.
#![forbid(unsafe_code)]

mod control;
mod dir;
mod disks;
mod error;
mod migration;
mod process;
mod ram_layout;
pub mod spec;
mod state;
mod stream;

pub use control::Vmm;
pub use dir::{VmDir, tail, trim};
pub use disks::{DiskFile, DiskMirror, DiskRole, MirrorProgress, Serve, TopImage};
pub use error::{Cause, Error, Result};
pub use migration::{
    DeviceInventory, DeviceMigration, DeviceStream, LibvirtMigration, PerformTask, Saved,
};
pub use process::{Endpoint, Freeze, Pinning, RamMapping, VmmProcess};
pub use ram_layout::{Memory, RamBlock, UnsharedReason};
pub use state::{Accel, Event, Events, Registers, RunState};
pub use stream::{IncomingStream, RamChunk, RamStream};
