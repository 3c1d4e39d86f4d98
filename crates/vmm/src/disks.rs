//! The files behind a VM's disks, and copying a disk while the guest writes to it.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use async_trait::async_trait;

use crate::error::Result;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DiskFile {
    pub path: PathBuf,
    pub role: DiskRole,
    /// The hypervisor's names for the disks that use it.
    pub drives: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DiskRole {
    /// A base image or an ISO.
    ReadOnly,
    /// UEFI variables, whose contents the hypervisor migrates with the devices.
    Nvram,
    /// The image that a disk writes to. The error says why it cannot be mirrored.
    Writable(std::result::Result<TopImage, String>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TopImage {
    /// The hypervisor's name for the disk.
    pub node: String,
    /// `raw` or `qcow2`.
    pub format: String,
    pub virtual_size: u64,
    pub cluster_size: Option<u64>,
    /// The path and format of its backing file.
    pub backing: Option<(PathBuf, String)>,
    /// Whether it has internal snapshots or persistent bitmaps, which a mirror leaves out.
    pub has_snapshots: bool,
    /// Whether a mirror is to copy the data of its backing files too.
    pub is_flattened: bool,
}

impl TopImage {
    /// The backing file of its copy.
    pub fn backing_of_copy(&self) -> Option<&(PathBuf, String)> {
        self.backing.as_ref().filter(|_| !self.is_flattened)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MirrorProgress {
    /// Grows for as long as any mirror makes progress.
    pub position: u64,
    /// Whether all mirrors have caught up.
    pub is_ready: bool,
}

/// Has an NBD server answer on a socket from now on.
pub type Serve<'a> = Box<dyn FnOnce(UnixStream) -> std::io::Result<()> + Send + 'a>;

/// A mirror copies an image, and passes each of the guest's writes on before that write completes.
/// If it fails, the guest goes on as before.
/// [`crate::DeviceMigration::roll_back`] removes all mirrors.
#[async_trait]
pub trait DiskMirror: Send + Sync {
    /// Connects the hypervisor to the NBD server for a mirror.
    async fn connect_mirror(&self, number: u32, serve: Serve<'_>) -> Result<()>;

    /// `rate` is in bytes a second.
    async fn start_mirror(&self, number: u32, image: &TopImage, rate: Option<u64>) -> Result<()>;

    /// Fails if any of the mirrors has failed, or there are not `count` of them.
    async fn mirror_progress(&self, count: usize) -> Result<MirrorProgress>;

    /// With the guest stopped: returns once all of its writes have been flushed to the mirrors' targets.
    async fn finish_mirrors(&self, numbers: &[u32], timeout: Duration) -> Result<()>;
}
