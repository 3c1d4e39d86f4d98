//! Keeping out of an adopted VM's memory while its owner may be copying or replacing that.
//!
//! What the host writes escapes QEMU's dirty log. A save, a snapshot and a revert all begin with a pause, or find
//! the VM paused, so every pause that is not ours counts.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;

use crate::error::Error;
use crate::vm::Vm;

/// How long a tool gets to let go. Firmware, and a copy of the smallest guest, take longer.
pub const HASTE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    Forgotten,
    Copied,
    Paused,
    Blind,
}

impl Cause {
    fn words(self) -> &'static str {
        match self {
            Self::Forgotten => "the VM is no longer adopted",
            Self::Copied => "the VM is being migrated or saved",
            Self::Paused => "the VM was suspended, and may be saved or reverted",
            Self::Blind => "libvirt is away or does not answer, so a reboot would go unseen",
        }
    }
}

#[derive(Default)]
pub struct Aside(watch::Sender<Vec<Cause>>);

impl Aside {
    pub fn why(&self) -> Option<&'static str> {
        self.0.borrow().last().map(|cause| cause.words())
    }
}

impl Vm {
    /// If `holds`, returns once nobody maps its memory. It does nothing to a VM of our own.
    pub async fn step_aside(&self, cause: Cause, holds: bool) {
        if cause == Cause::Paused {
            self.paging.pager().inspect(|pager| pager.set_paused(holds));
        }
        let change = |causes: &mut Vec<Cause>| {
            let held = causes.contains(&cause);
            causes.retain(|its| *its != cause);
            causes.extend(holds.then_some(cause));
            held != holds
        };
        if self.record().adopted.is_some() && self.aside.0.send_if_modified(change) && holds {
            if cause == Cause::Blind {
                tracing::warn!(vm = self.name(), "{}", cause.words());
            }
            self.loans.recall(cause.words());
            self.loans.snatch(self).await;
        }
    }

    pub fn require_ours(&self) -> Result<(), Error> {
        self.aside.why().map_or(Ok(()), |why| Err(Error::Aside(self.name().into(), why)))
    }

    /// Finds out what no event has told.
    pub async fn look_for_copies(&self) {
        if let Ok(is_copied) = self.qmp.is_copied().await {
            self.step_aside(Cause::Copied, is_copied).await;
        }
    }
}

/// Only libvirt is sure to have QEMU announce its migrations, so any other QEMU is asked.
pub async fn tend(vm: &Vm) -> std::convert::Infallible {
    while vm.record().adopted.is_some() && vm.qmp.domain().is_none() {
        vm.look_for_copies().await;
        sleep(Duration::from_millis(if vm.loans.tools() > 0 { 20 } else { 250 })).await;
    }
    std::future::pending().await
}
