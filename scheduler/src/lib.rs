//! Schedules processes across VMs, by holding some while others run.
//!
//! ```text
//! each quantum:  Guest -> Books (true CPU time) -> Desk (by set) -> policy -> sets to hold -> Guest
//! ```
//!
//! It does no I/O and reads no clock for its decisions, and knows nothing of any guest system: all
//! of that is behind [`Guest`].
#![forbid(unsafe_code)]

mod books;
mod desk;
mod engine;
mod lua;
mod policy;
mod rules;
mod selector;
#[cfg(test)]
mod tests;

use std::time::Instant;

pub use engine::{Engine, Refusal, Row, Target};
pub use policy::Policy;
pub use selector::Pattern;

/// Names a process for good, since a pid alone is used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id {
    pub pid: u32,
    pub start_ns: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profile {
    pub id: Id,
    pub ppid: u32,
    pub uid: u32,
    pub name: String,
    pub cgroup: String,
    pub role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Ordinary,
    /// It counts like any other, but is never held.
    Vital,
    /// The kernel's, or Yagura's own. It is in no set, or its work for others would hold them.
    Service,
}

#[derive(Clone, Debug)]
pub enum News {
    /// All that was known is void, as after a reboot.
    Restart,
    /// It is new, or has changed. Parents come before their children.
    Seen(Profile),
    /// By the guest's own clock, which runs on while the host has the CPU.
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
    /// For a CPU of the host's.
    pub waiting_ns: u64,
}

/// A change in what is held by hand.
#[derive(Clone, Copy, Debug)]
pub enum ByHand<'a> {
    Held(&'a [Profile]),
    Released(&'a [Profile]),
    /// It no longer exists.
    Gone(Id),
}

pub trait Guest: Send {
    fn host_time(&mut self) -> HostTime;

    /// Adds what has happened since the last call. It must not block for long.
    /// With `fresh`, it must not put off looking for new processes. Returns whether that is all.
    fn news(&mut self, now: Instant, fresh: bool, news: &mut Vec<News>) -> bool;

    /// Asks for just these to be held. It is repeated every 400 ms while there are any, and the
    /// guest must let them go when that stops.
    fn hold(&mut self, processes: &[Id]);

    /// Those that were held by hand before it was added.
    fn held_by_hand(&self) -> Vec<Id>;

    fn note_by_hand(&mut self, change: ByHand);
}
