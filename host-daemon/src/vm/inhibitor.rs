//! Inhibits access to an adopted VM's memory while its owner may be copying or replacing it.
//!
//! Writes from the host bypass QEMU's dirty log. A save, a snapshot and a revert all either pause
//! the VM or find it paused, so every pause that Yagura did not cause inhibits access.

use std::sync::Mutex;
use std::time::Duration;

use crate::host::sync::lock;

/// How long a tool gets to unmap guest memory. Running the firmware, or copying even the smallest
/// guest, takes longer.
pub const UNMAP_TIMEOUT: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    Forgotten,
    BeingCopied,
    Paused,
    LibvirtUnreachable,
}

impl Cause {
    /// Otherwise tools only lose their access to the VM's memory. `is_migrating` says whether Yagura
    /// itself is migrating the VM, which leaves one copy of it running.
    pub fn ends_tools(self, is_migrating: bool) -> bool {
        match self {
            Self::Forgotten => true,
            Self::BeingCopied | Self::Paused => !is_migrating,
            Self::LibvirtUnreachable => false,
        }
    }

    pub fn description(self) -> &'static str {
        match self {
            Self::Forgotten => "the VM is no longer adopted",
            Self::BeingCopied => "the VM is being migrated or saved",
            Self::Paused => "the VM was suspended, and may be saved or reverted",
            Self::LibvirtUnreachable => {
                "libvirt is not running or does not answer, so a reboot of the guest would go unnoticed"
            }
        }
    }
}

#[derive(Default)]
pub struct Inhibitor(Mutex<Vec<Cause>>);

impl Inhibitor {
    /// Adds or removes a cause. Returns whether that has changed anything.
    pub fn set(&self, cause: Cause, is_active: bool) -> bool {
        let mut causes = lock(&self.0);
        let was_active = causes.contains(&cause);
        causes.retain(|other| *other != cause);
        causes.extend(is_active.then_some(cause));
        was_active != is_active
    }

    pub fn reason_to_end_tools(&self, is_migrating: bool) -> Option<&'static str> {
        lock(&self.0)
            .iter()
            .rfind(|cause| cause.ends_tools(is_migrating))
            .map(|it| it.description())
    }

    pub fn reason(&self) -> Option<&'static str> {
        lock(&self.0).last().map(|cause| cause.description())
    }
}
