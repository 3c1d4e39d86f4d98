//! The result of a pass. Its reader must treat all of it as untrusted.

use bytemuck::{Pod, Zeroable};

/// Their numbers are stored, so new ones go last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// `len` bytes are not as in the baseline.
    Bytes,
    /// A patchable instruction has a form that the kernel's records do not call for.
    Site,
    Unmapped,
    TaskLink,
    ModuleLink,
    UnlistedProcess,
    UnlistedThread,
    /// A process is missing from the table of pids.
    MissingFromPidTable,
    UnlistedModule,
    /// For this cause and the next two, `len` is the current real uid.
    ChangedAsleep,
    Escalated,
    WrongUser,
    /// `len` is the pid of the other process.
    Shared,
    /// The address is the number of the part of the pass that failed.
    Unreadable,
}

impl Cause {
    pub const ALL: [Self; 14] = [
        Self::Bytes,
        Self::Site,
        Self::Unmapped,
        Self::TaskLink,
        Self::ModuleLink,
        Self::UnlistedProcess,
        Self::UnlistedThread,
        Self::MissingFromPidTable,
        Self::UnlistedModule,
        Self::ChangedAsleep,
        Self::Escalated,
        Self::WrongUser,
        Self::Shared,
        Self::Unreadable,
    ];

    pub fn is_byte_change(self) -> bool {
        matches!(self, Self::Bytes | Self::Site)
    }
}

/// The first `len` bytes of `value` belong at a virtual address.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Write {
    pub address: u64,
    pub len: u64,
    pub value: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Finding {
    cause: u64,
    pub address: u64,
    pub len: u64,
    pub pid: u64,
    /// The name of the process or module.
    pub name: [u8; 56],
    writes: u64,
    fix: [Write; 6],
}

impl Finding {
    pub(crate) fn new(cause: Cause, address: u64) -> Self {
        Self { cause: cause as u64, address, ..Self::zeroed() }
    }

    pub(crate) fn write(mut self, address: u64, len: u64, value: u64) -> Self {
        self.fix[self.writes as usize] = Write { address, len, value };
        self.writes += 1;
        self
    }

    pub fn cause(&self) -> Option<Cause> {
        Cause::ALL.get(self.cause as usize).copied()
    }

    /// The writes that repair it, if they are certain. For [`Cause::Bytes`], the baseline has the
    /// bytes instead.
    pub fn fix(&self) -> &[Write] {
        self.fix.get(..self.writes as usize).unwrap_or_default()
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Cpu {
    /// The task that it runs, unless it is idle.
    pub task: u64,
    /// Whether it has been asked to run another task.
    pub needs_resched: u64,
    pub clock: u64,
    pub switches: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct LivenessSample {
    pub is_up: u64,
    pub has_panicked: u64,
    /// Whether a kdump kernel is loaded, and whether this is one.
    pub has_kdump: u64,
    pub is_kdump: u64,
    pub oopses: u64,
    pub jiffies: u64,
    /// If all CPUs are idle, how long the kernel intends to sleep after the last change of jiffies.
    pub sleep_ns: u64,
    pub(crate) cpu_count: u64,
    pub(crate) cpus: [Cpu; 512],
}

impl LivenessSample {
    pub fn cpus(&self) -> &[Cpu] {
        self.cpus.get(..self.cpu_count as usize).unwrap_or_default()
    }
}

/// A limit per cause, so that a flood of one kind of finding hides no other.
const MAX_PER_CAUSE: u64 = 32;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Report {
    pub liveness: LivenessSample,
    /// Changes when a module comes or goes.
    pub modules: u64,
    /// Whether something was skipped because the kernel was changing it.
    pub is_partial: u64,
    /// Whether an instruction was among what was skipped.
    pub has_skipped_code: u64,
    /// How many findings there was no room for.
    pub more: u64,
    count: u64,
    counts: [u64; Cause::ALL.len()],
    findings: [Finding; Cause::ALL.len() * MAX_PER_CAUSE as usize],
}

impl Report {
    pub(crate) fn clear(&mut self) {
        (self.is_partial, self.more, self.count, self.counts) = Default::default();
    }

    pub(crate) fn add(&mut self, finding: Finding) {
        let count = &mut self.counts[finding.cause as usize];
        if *count == MAX_PER_CAUSE {
            self.more += 1;
            return;
        }
        *count += 1;
        self.findings[self.count as usize] = finding;
        self.count += 1;
    }

    pub fn findings(&self) -> &[Finding] {
        self.findings.get(..self.count as usize).unwrap_or_default()
    }
}
