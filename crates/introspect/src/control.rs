//! Stopping and continuing processes by writing to guest memory, without an agent.
//!
//! [`Mailbox`] and [`TargetTask`] can be stored, so that a program that has not found the kernel can
//! continue what another has stopped. That is why they are opaque values and not trait objects. Their
//! private parts belong to the back end, and must keep loading from what earlier versions stored.

use std::collections::BTreeSet;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use yagura_guest_ram::{GuestAddress, GuestRam};

use crate::Result;
use crate::linux::mailbox::{IrqWorkQueue, TaskAddresses};

pub trait ProcessControl {
    /// The mailbox through which the guest kernel is made to stop and continue its processes.
    fn mailbox(&self) -> Result<&Mailbox>;

    /// Looks up processes by pid and start time. Returns those that still exist, and whether each
    /// is stopped.
    fn find_targets(
        &self,
        wanted: &BTreeSet<(u32, u64)>,
        deadline: Instant,
    ) -> Result<Vec<(TargetTask, bool)>>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    Stop,
    Continue,
}

/// A process to stop or continue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct TargetTask {
    pub pid: u32,
    pub start_ns: u64,
    #[serde(flatten)]
    pub(crate) addresses: TaskAddresses,
}

/// The place in one boot's memory where its kernel picks up signals.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(transparent)]
pub struct Mailbox(pub(crate) IrqWorkQueue);

impl Mailbox {
    /// The interrupt vector that makes the first CPU handle the posted signals at once.
    pub fn vector(&self) -> u8 {
        IrqWorkQueue::VECTOR
    }

    /// How many signals can be posted at a time.
    pub fn capacity(&self) -> usize {
        self.0.capacity()
    }

    /// Every page that posting to these processes touches.
    pub fn frames(&self, targets: &[TargetTask]) -> BTreeSet<u64> {
        self.0.frames(targets)
    }

    /// Whether no later boot has started in this memory.
    pub fn is_current(&self, ram: &GuestRam) -> bool {
        self.0.is_current(ram)
    }

    pub fn is_same_boot(&self, other: &Self) -> bool {
        self.0.is_same_boot(&other.0)
    }

    /// Whether a vCPU with this CR3 runs this boot, and not firmware.
    pub fn runs_on(&self, ram: &GuestRam, cr3: GuestAddress) -> bool {
        self.0.runs_on(ram, cr3)
    }

    /// Whether the kernel has handled every posted signal.
    pub fn is_empty(&self, ram: &GuestRam) -> Result<bool> {
        self.0.is_empty(ram)
    }

    /// Posts up to [`Self::capacity`] signals. If earlier ones are still pending, posts none and
    /// returns false. **The VM must be paused.** If the caller dies during this call, the next call
    /// must come before the VM runs again.
    pub fn post(&self, ram: &GuestRam, signals: &[(TargetTask, Signal)]) -> Result<bool> {
        self.0.post(ram, signals)
    }
}
