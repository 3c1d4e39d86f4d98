//! The hypervisor's share of a migration: its devices, and the guest's RAM only where it
//! cannot leave that out.

use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant, SystemTime};

use crate::spec::VmSpec;
use async_trait::async_trait;
use tokio::task::JoinHandle;

use crate::disks::DiskFile;
use crate::error::{Cause, Error, Result};
use crate::ram_layout::RamBlock;
use crate::stream::RamStream;

#[async_trait]
pub trait DeviceMigration: Send + Sync {
    async fn inventory(&self, spec: &VmSpec) -> Result<DeviceInventory>;

    /// Whether any program is migrating or saving the VM.
    async fn is_migrating(&self) -> Result<bool>;

    /// Starts sending. The hypervisor goes on to stop the guest, and then waits for
    /// [`Self::save_devices`].
    async fn start_outgoing(&self) -> Result<Box<dyn DeviceStream>>;

    /// Waits until the guest has stopped and its disks are idle. Returns when it last stopped.
    async fn wait_until_stopped(&self) -> Result<Option<SystemTime>>;

    /// It may not return before the [`DeviceStream`] has been read to its end.
    async fn save_devices(&self) -> Result<()>;

    /// Has libvirt stop a domain and save its devices, without its shared RAM. Also returns the
    /// stream's header. The rest of the stream must be read within `timeout`.
    async fn start_libvirt_migration(
        &self,
        migration: LibvirtMigration<'_>,
        timeout: Duration,
    ) -> Result<(Box<dyn DeviceStream>, Vec<u8>, PerformTask)>;

    /// Has libvirt migrate a domain with its RAM. Also returns the stream's header. Dropping the
    /// stream before its end makes the migration fail.
    async fn start_libvirt_migration_with_ram(
        &self,
        migration: LibvirtMigration<'_>,
    ) -> Result<(Box<dyn RamStream>, Vec<u8>, PerformTask)>;

    /// Sets how long the pages that are dirty when the guest stops may take. It applies to the
    /// migration that is under way.
    async fn set_downtime_limit(&self, limit: Duration) -> Result<()>;

    /// Finds out whether the host's security module lets a domain write to the migration socket.
    async fn try_migration_socket(&self) -> Result<()>;

    /// The last time that the guest had stopped before the latest migration began.
    async fn stop_before_migration(&self) -> Option<SystemTime>;

    /// Makes an outgoing migration fail, without waiting for that.
    async fn cancel_migration(&self) -> Result<()>;

    /// Undoes an outgoing migration at whatever stage, even a complete one. It does not resume the
    /// guest.
    async fn roll_back(&self) -> Result<()>;

    /// Returns where to write the source's stream. With `late_disks`, the disks are left alone
    /// until the guest is resumed, so that the source can still take them back.
    async fn start_incoming(&self, late_disks: bool) -> Result<UnixStream>;

    /// Waits until all devices are saved, or loaded.
    async fn wait_until_migrated(&self) -> Result<()>;

    /// If the hypervisor has exited while it was loading, returns its own reason. `symptom` is then
    /// only a consequence.
    async fn explain_failed_load(&self, symptom: Cause) -> Error;

    /// Tells network switches that the guest is now on this host.
    async fn announce_on_network(&self) -> Result<()>;

    /// Undoes the migration's settings, which would make a later save omit guest memory.
    async fn end_migration(&self) -> Result<()>;
}

pub struct LibvirtMigration<'a> {
    /// The domain's XML at the time of the offer.
    pub xml: &'a str,
    /// The destination's answer to the offer.
    pub cookie: Vec<u8>,
    /// The guest's RAM, which the header leaves out, since the destination may divide it otherwise.
    pub blocks: &'a [RamBlock],
    /// Whether the destination has begun its stream itself, to load pages through it.
    pub is_stream_open: bool,
}

/// libvirt's Perform call, which must always be awaited. It returns the cookie for the destination.
pub type PerformTask = JoinHandle<std::result::Result<Vec<u8>, yagura_libvirt::Error>>;

/// The state of the devices, as the hypervisor writes it. While a reader stops at [`Saved::All`],
/// guest memory stays exactly as the saved devices left it. Every method blocks.
pub trait DeviceStream: Send {
    /// The next piece. An empty one is the end. It fails once `timeout` has passed since `start`.
    fn next_piece_within(&mut self, start: Instant, timeout: Duration) -> Result<(Vec<u8>, Saved)>;

    /// Reads the rest, so that the hypervisor's migration completes.
    fn discard(&mut self, timeout: Duration) {
        let start = Instant::now();
        while self.next_piece_within(start, timeout).is_ok_and(|(piece, _)| !piece.is_empty()) {}
    }

    /// Makes the hypervisor's migration fail rather than wait for a reader.
    fn abandon(&self);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Saved {
    Some,
    /// Returned once, with the piece in which the last device ends.
    All,
}

/// The devices and settings that decide whether a VM can be migrated or split.
pub struct DeviceInventory {
    /// With its version, such as `pc-q35-7.2`.
    pub machine_type: String,
    /// The hypervisor's.
    pub version: (u32, u32),
    /// The files and devices behind its disks and NVRAM.
    pub disks: Vec<DiskFile>,
    /// Whether all of its RAM is one shared file, which the hypervisor can leave out of its stream.
    pub can_leave_out_ram: bool,
    /// Whether the guest can have holes punched in its memory.
    pub balloon: bool,
    /// Why the VM cannot be migrated in any way.
    pub migration_blocker: Option<String>,
    /// Why only the hypervisor can track the writes to its memory. Such a VM cannot be split either.
    pub tracking_blocker: Option<String>,
    /// The setting that keeps all of its memory resident, if it has one.
    pub residency_setting: Option<&'static str>,
}
