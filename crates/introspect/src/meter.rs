//! Tracking the CPU time of processes.

use std::time::Instant;

use crate::Result;

/// Tracks the processes of one boot and their CPU time. After any error but `NoKernel` and
/// `MeterEnded`, a later reading catches up.
pub trait Meter: Send {
    /// Reports what has happened since the last call. New processes may be reported some tens of
    /// milliseconds late, unless `fresh`.
    fn read(
        &mut self,
        now: Instant,
        deadline: Instant,
        fresh: bool,
        report: &mut dyn FnMut(Activity),
    ) -> Result<()>;

    /// A process's start time as the guest's own programs see it, which may be by another clock
    /// than [`Identity::start_ns`].
    fn visible_start_ns(&self, pid: u32, start_ns: u64) -> Option<u64>;
}

/// The attributes of a process that a policy can match on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub pid: u32,
    pub start_ns: u64,
    pub ppid: u32,
    /// The number of the account that it runs as.
    pub uid: u32,
    pub name: Vec<u8>,
    pub resource_group: Vec<u8>,
    pub in_kernel: bool,
}

#[derive(Clone, Debug)]
pub enum Activity {
    /// A process is new, or its identity has changed. Parents are reported before their children.
    Seen(Identity),
    /// CPU time by the guest's clock, including that of children that were never seen.
    Ran {
        pid: u32,
        ns: u64,
        runnable: bool,
    },
    Ended {
        pid: u32,
    },
}
