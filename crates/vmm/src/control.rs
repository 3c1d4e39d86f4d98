//! The control interface of a running hypervisor.

use std::sync::Arc;
use std::time::SystemTime;

use crate::spec::VmSpec;
use async_trait::async_trait;
use yagura_guest_ram::{GuestAddress, Hotplugged, Region};
use yagura_libvirt::Domain;

use crate::disks::DiskMirror;
use crate::error::Result;
use crate::migration::DeviceMigration;
use crate::ram_layout::Memory;
use crate::state::{Registers, RunState};

#[async_trait]
pub trait Vmm: DeviceMigration + DiskMirror {
    /// The libvirt domain, if libvirt owns the hypervisor.
    fn domain(&self) -> Option<&Arc<Domain>>;

    async fn state(&self) -> Result<RunState>;

    /// When the guest last stopped, for whatever reason.
    fn last_stop(&self) -> Option<SystemTime>;

    /// Returns false if the guest was already paused, and so is not the caller's to resume. That
    /// is certain only if no other program controls the hypervisor: see
    /// [`crate::VmmProcess::freeze`].
    async fn pause(&self) -> Result<bool>;

    async fn resume(&self) -> Result<()>;

    async fn press_power_button(&self) -> Result<()>;

    /// Resets the guest as its reset button would, without waiting.
    async fn request_reset(&self) -> Result<()>;

    /// With `defer`, a reboot stops the guest with [`crate::Event::Shutdown`]. Without, it resets
    /// the guest at once.
    async fn defer_reboots(&self, defer: bool) -> Result<()>;

    /// Resets a guest that has stopped for a reboot, and leaves it [`RunState::NotStarted`]. Reboots
    /// must no longer be deferred.
    async fn finish_deferred_reboot(&self) -> Result<()>;

    /// Where the RAM file of a VM that Yagura started lies in the guest's address space.
    async fn ram_regions(&self) -> Result<Vec<Region>>;

    /// The memory that a VM has booted with, whoever started it.
    async fn ram_layout(&self) -> Result<Memory>;

    /// The memory of devices such as DIMMs.
    async fn hotplugged_memory(&self) -> Result<Vec<Hotplugged>>;

    /// The id of each vCPU's thread.
    async fn vcpu_threads(&self) -> Result<Vec<u32>>;

    async fn registers(&self) -> Result<Vec<Registers>>;

    /// Interrupts the first vCPU. After a failure, the guest just waits for its next interrupt.
    async fn interrupt(&self, vector: u8);

    /// Writes guest memory as a device would, so that an emulator discards the code that it has
    /// translated from there. Returns whether that was confirmed.
    async fn write_as_device(&self, address: GuestAddress, bytes: &[u8]) -> bool;

    /// Whether the guest can run VMs of its own on the host's hardware.
    async fn can_nest(&self) -> Result<bool>;

    /// Whether any vCPU has ever entered a nested guest, and so may be in one at any time.
    async fn runs_nested_guests(&self) -> bool;

    /// Whether some vCPU is in a nested guest now, so that its registers are that guest's.
    async fn is_in_nested_guest(&self) -> bool;

    /// Waits until each vCPU has left its nested guest once. Returns the index of one that does not.
    async fn drain_nested_guests(&self) -> Result<Option<usize>>;

    /// Waits for all disk I/O that is in flight.
    async fn drain_disks(&self) -> Result<()>;

    /// Removes whatever [`Self::drain_disks`] has added to the VM.
    async fn end_drain(&self);

    /// The type of a device that needs another process to map guest memory, if there is one.
    async fn vhost_user_device(&self) -> Result<Option<String>>;

    /// Hot-plugs a serial link to the proxy into a VM that libvirt does not own.
    async fn add_link(&self) -> Result<()>;

    async fn remove_link(&self) -> Result<()>;

    /// Replaces a vhost-user link, which cannot be migrated, with a serial one.
    async fn swap_link(&self, spec: &VmSpec) -> Result<()>;
}
