//! What a watch needs from a VM. The daemon implements these traits.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use yagura_guest_ram::{GuestAddress, GuestRam};
use yagura_introspect::GuestOs;

use crate::error::Result;
use crate::history::History;

pub enum Condition {
    /// With the longest time that any vCPU has waited for a host CPU since the last call. `None` if
    /// it is unknown how long the guest could run.
    Running(Option<Duration>),
    /// The VM cannot be checked now, for this reason.
    Unavailable(String),
}

/// One VM. Every call may block.
pub trait Machine: Send {
    fn name(&self) -> &str;

    /// For the baseline and for saved logs.
    fn folder(&self) -> &Path;

    /// Includes hot-plugged memory among its regions. Returns a different `Arc` after each hot-plug
    /// or unplug.
    fn ram(&self) -> Arc<GuestRam>;

    fn resets(&self) -> u64;

    fn os(&self) -> Result<Arc<dyn GuestOs>>;

    fn condition(&self) -> Condition;

    /// Each vCPU's RIP, without a pause.
    fn instruction_pointers(&self) -> Result<Vec<u64>>;

    /// Returns `None` if the watch may not pause the VM now. Until the pause ends, [`Self::ram`] is
    /// all of its memory.
    fn pause(&self) -> Result<Option<Box<dyn Pause + '_>>>;

    /// Returns once it has been reset.
    fn reboot(&self) -> Result<()>;

    fn save_history(&self, history: &History);
}

/// The VM runs again when this is dropped.
pub trait Pause {
    /// Each vCPU's CR3 and RIP.
    fn cpus(&self) -> &[(GuestAddress, u64)];

    /// Whether a vCPU is inside a VM that the guest runs, and so shows that VM's registers.
    fn is_in_nested_guest(&self) -> bool;

    /// Reports a write to guest code, since an emulator must discard its translation of that code.
    fn notify_code_written(&self, address: GuestAddress, bytes: &[u8]) -> Result<()>;
}
