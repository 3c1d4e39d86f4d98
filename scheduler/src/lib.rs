//! Schedules processes across VMs, by holding some while others run.
//!
//! ```text
//! each quantum:  Guest -> CpuAccounting (true CPU time) -> PolicyContext (by set) -> policy
//!                      -> sets to hold -> Guest
//! ```
//!
//! It does no I/O and reads no clock for its decisions, and knows nothing of any guest system: all
//! of that is behind [`Guest`].
#![forbid(unsafe_code)]

mod accounting;
mod context;
mod engine;
mod lua;
mod policy;
mod rules;
mod selector;
#[cfg(test)]
mod tests;

use std::time::Instant;

pub use engine::{Engine, ManualHoldError, Row, Target};
pub use policy::Policy;
pub use selector::Pattern;

/// Identifies a process uniquely, which a pid alone does not, since pids are reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ProcessId {
    pub pid: u32,
    pub start_ns: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProcessInfo {
    pub id: ProcessId,
    pub ppid: u32,
    pub uid: u32,
    pub name: String,
    pub cgroup: String,
    pub role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Ordinary,
    /// Accounted for like any other process, but never held.
    Exempt,
    /// A kernel thread or one of Yagura's own processes. It is in no set, since the work that it does
    /// on behalf of other processes would otherwise cause them to be held.
    System,
}

#[derive(Clone, Debug)]
pub enum GuestEvent {
    /// All known processes are gone, as after a reboot.
    Restart,
    /// A process is new, or has changed. Parents come before their children.
    Seen(ProcessInfo),
    /// A process ran for `ns` by the guest's clock, which includes time stolen by the host.
    Ran {
        pid: u32,
        ns: u64,
        runnable: bool,
    },
    Ended {
        pid: u32,
    },
}

/// The time that a VM's vCPUs have spent, in all, since some moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct HostTime {
    pub running_ns: u64,
    /// Time spent waiting for a host CPU.
    pub waiting_ns: u64,
}

/// A change to the manual holds, which are those from `yagura hold`.
#[derive(Clone, Copy, Debug)]
pub enum ManualHoldChange<'a> {
    Held(&'a [ProcessInfo]),
    Released(&'a [ProcessInfo]),
    /// The process no longer exists.
    Gone(ProcessId),
}

pub trait Guest: Send {
    fn host_time(&mut self) -> HostTime;

    /// Appends the events since the last call. It must not block for long.
    /// With `fresh`, it must not put off looking for new processes. Returns whether the events
    /// are complete.
    fn poll_events(&mut self, now: Instant, fresh: bool, events: &mut Vec<GuestEvent>) -> bool;

    /// Asks for exactly these processes to be held. The call is repeated every 400 ms while there are
    /// any, and the guest must release them when the calls stop.
    fn hold(&mut self, processes: &[ProcessId]);

    /// The processes that were held manually before this guest was added to the engine.
    fn manual_holds(&self) -> Vec<ProcessId>;

    fn record_manual_hold(&mut self, change: ManualHoldChange);
}
