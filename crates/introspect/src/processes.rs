//! Listing processes and their threads.

use std::time::Instant;

use crate::Result;

pub trait Processes {
    /// Every process, by pid.
    fn list(&self, deadline: Instant) -> Result<Vec<Process>>;
}

#[derive(Clone, Debug)]
pub struct Process {
    pub pid: u32,
    pub ppid: u32,
    /// The number of the account that it runs as.
    pub uid: u32,
    /// The letter that `yagura ps` shows, such as `R` for runnable and `S` for sleeping.
    pub state: char,
    pub name: Vec<u8>,
    /// Its arguments, with spaces between.
    pub cmdline: Vec<u8>,
    /// The group that its resources are accounted to.
    pub resource_group: Vec<u8>,
    /// The start time by the guest's clock. Together with the pid, it identifies the process
    /// uniquely.
    pub start_ns: u64,
    /// The CPU time of all its threads, including those that have exited.
    pub cpu_ns: u64,
    pub rss_bytes: u64,
    pub threads: Vec<Thread>,
}

#[derive(Clone, Debug)]
pub struct Thread {
    pub tid: u32,
    pub state: char,
    pub name: Vec<u8>,
    /// The CPU on which it runs, or last ran.
    pub cpu: u32,
    pub cpu_ns: u64,
}
