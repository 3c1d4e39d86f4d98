//! Inhibits access to an adopted VM's memory while its owner may be copying or replacing it.
//!
//! Writes from the host bypass QEMU's dirty log. A save, a snapshot and a revert all either pause
//! the VM or find it paused, so every pause that Yagura did not cause inhibits access.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;

use crate::error::Error;
use crate::vm::Vm;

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
    fn description(self) -> &'static str {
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
pub struct Inhibitor(watch::Sender<Vec<Cause>>);

impl Inhibitor {
    pub fn reason(&self) -> Option<&'static str> {
        self.0.borrow().last().map(|cause| cause.description())
    }
}

impl Vm {
    /// Adds or removes a cause. After adding one, returns once no tool maps the VM's memory. Only
    /// adopted VMs are inhibited.
    pub async fn set_inhibited(&self, cause: Cause, is_active: bool) {
        if cause == Cause::Paused {
            self.paging.pager().inspect(|pager| pager.set_paused(is_active));
        }
        let change = |causes: &mut Vec<Cause>| {
            let was_active = causes.contains(&cause);
            causes.retain(|other| *other != cause);
            causes.extend(is_active.then_some(cause));
            was_active != is_active
        };
        if self.record().adopted.is_some() && self.inhibitor.0.send_if_modified(change) && is_active
        {
            if cause == Cause::LibvirtUnreachable {
                tracing::warn!(vm = self.name(), "{}", cause.description());
            }
            self.sessions.revoke_all(cause.description());
            self.sessions.reclaim_now(self).await;
        }
    }

    pub fn require_uninhibited(&self) -> Result<(), Error> {
        self.inhibitor.reason().map_or(Ok(()), |why| Err(Error::Inhibited(self.name().into(), why)))
    }

    /// Asks QEMU whether it is migrating or saving the VM, in case no event has reported that.
    pub async fn poll_migration_status(&self) {
        if let Ok(is_copied) = self.qmp.is_migrating().await {
            self.set_inhibited(Cause::BeingCopied, is_copied).await;
        }
    }
}

/// Only libvirt is sure to enable QEMU's migration events, so any other adopted QEMU is polled.
pub async fn run(vm: &Vm) -> std::convert::Infallible {
    while vm.record().adopted.is_some() && vm.qmp.domain().is_none() {
        vm.poll_migration_status().await;
        sleep(Duration::from_millis(if vm.sessions.tool_count() > 0 { 20 } else { 250 })).await;
    }
    std::future::pending().await
}
