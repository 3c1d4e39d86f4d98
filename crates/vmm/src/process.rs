//! A hypervisor's process. Methods that are not `async` may block.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use yagura_libvirt::Domain;

use crate::control::Vmm;
use crate::dir::VmDir;
use crate::error::Result;
use crate::ram_layout::RamBlock;
use crate::state::{Events, Registers};
use crate::stream::IncomingStream;

/// Where a hypervisor's control interface is.
pub enum Endpoint {
    /// Yagura started the hypervisor, so its socket is in the VM's folder, or soon will be.
    Own,
    Socket(PathBuf),
    Libvirt(Arc<Domain>),
}

/// Keeps a hypervisor and its vCPUs stopped until it is dropped.
pub type Freeze = Box<dyn Send>;

#[async_trait]
pub trait VmmProcess: Send + Sync {
    fn pid(&self) -> u32;

    /// With the PID, this identifies the process for good, even across reboots of the host.
    fn start_stamp(&self) -> Result<String>;

    /// Sends no command to a domain yet, since libvirt refuses that during an incoming migration.
    async fn connect(
        self: Arc<Self>,
        endpoint: Endpoint,
        dir: &VmDir,
    ) -> Result<(Arc<dyn Vmm>, Events)>;

    async fn exited(&self);

    /// Ends the process, and lets it flush its disks if it can.
    async fn terminate(&self);

    fn kill(&self);

    fn resident_bytes(&self) -> u64;

    fn threads(&self) -> Result<BTreeSet<u32>>;

    /// A path to the file of this length that the process maps shared. It is valid while the
    /// process lives.
    fn shared_file(&self, len: u64) -> Result<PathBuf>;

    fn ram_mapping(self: Arc<Self>, ram_file: &Path) -> Result<Box<dyn RamMapping>>;

    /// The stream of a domain that waits for a tunnelled migration. With a machine type and the guest's
    /// RAM, the stream is begun here, and can then take pages.
    fn incoming_stream(&self, ram: Option<(&str, &[RamBlock])>) -> Result<Arc<dyn IncomingStream>>;

    /// How the process may pin guest memory now. Unlike an event, this is never late.
    fn pinning(&self) -> Result<Pinning>;

    /// Whether the guest has certainly never run a nested guest.
    fn has_never_nested(&self) -> bool;

    /// Keeps these vCPUs from running for a while, without telling the hypervisor or the guest.
    fn throttle(&self, vcpu_threads: &[u32], time: Duration) -> Result<()>;

    /// Stops the guest without the hypervisor's or libvirt's knowledge, so that ending the freeze
    /// cannot undo another program's pause. It also ends if this process dies.
    fn freeze(self: Arc<Self>, vcpu_threads: &[u32]) -> Result<Freeze>;

    /// Like [`Self::freeze`], but only under KVM. `None` if a vCPU was not running guest code.
    fn freeze_with_registers(
        self: Arc<Self>,
        vcpu_threads: &[u32],
    ) -> Result<Option<(Freeze, Vec<Registers>)>>;
}

/// The hypervisor's own mapping of the RAM file.
pub trait RamMapping: Send + Sync {
    /// Where the file starts in the hypervisor's address space.
    fn base(&self) -> u64;

    fn pagemap(&self) -> Result<File>;

    /// A new userfaultfd for the hypervisor's memory. The hypervisor keeps a copy, and while it
    /// does, a fault waits even if ours is closed.
    fn new_userfaultfd(&self) -> Result<OwnedFd>;

    /// Like [`Self::new_userfaultfd`], but the hypervisor keeps no copy. If this process dies, the
    /// guest runs on instead of stalling.
    fn new_private_userfaultfd(&self) -> Result<OwnedFd>;

    /// A copy of the userfaultfd that the hypervisor already has.
    fn existing_userfaultfd(&self) -> Result<OwnedFd>;

    /// Closes the hypervisor's copies. Once ours is closed too, holes read as zeros again.
    fn close_userfaultfds(&self) -> Result<()>;

    /// Sets whether the hypervisor can let another process map the RAM file, as it does for
    /// virtiofs. That process would fill the holes of a split VM with zeros.
    fn allow_sharing(&self, allow: bool) -> Result<()>;

    /// Puts a memfd in the place of the RAM file, which must still be empty. The hypervisor goes on
    /// taking it for the file that it has opened.
    fn replace_with_memfd(&self) -> Result<()>;

    /// The pages stay in the file, and [`Self::pagemap`] then shows which ones the guest uses.
    fn drop_page_table_entries(&self) -> Result<()>;
}

#[derive(Debug, PartialEq, Eq)]
pub enum Pinning {
    None,
    /// For the length of one disk request. See [`Vmm::drain_disks`].
    DiskIo,
    /// For as long as the hypervisor has this device open.
    LongTerm(String),
}
