//! Inspects a guest from its RAM alone: no agent, no profile, no table of versions.
//!
//! Callers use [`GuestOs`], which is not specific to any operating system. It is implemented only
//! for Linux on x86-64. Names and other text are the guest's raw bytes: escape them for display.
#![forbid(unsafe_code)]

mod file;
mod linux;
mod query;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

pub use file::open_file;
pub use linux::btf::Btf;
pub use linux::kallsyms::Symbols;
pub use linux::mailbox::{Mailbox, Signal, TargetTask};
pub use query::Query;
use yagura_guest_ram::{GuestAddress, GuestRam};
pub use yagura_walk::Fault;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "no running Linux kernel was found in guest memory. The guest may still be booting, or may run another operating system"
    )]
    NoKernel,
    #[error(
        "the guest kernel has no BTF. Use a kernel built with CONFIG_DEBUG_INFO_BTF and CONFIG_KALLSYMS_ALL"
    )]
    NoBtf,
    #[error("the guest kernel's BTF is damaged: {0}")]
    BadBtf(&'static str),
    #[error("the guest kernel's kallsyms is damaged: {0}")]
    BadKallsyms(&'static str),
    #[error("the guest kernel has no {0}")]
    Missing(String),
    #[error("the guest has no user-space process with pid {0}")]
    NoProcess(u32),
    #[error("the guest has too many {0} to list within the limit of 32 MiB")]
    TooMany(&'static str),
    #[error("the program that measures the CPU time of the guest's processes has ended")]
    MeterEnded,
    #[error("{0}")]
    Ram(String),
    #[error(transparent)]
    Fault(#[from] Fault),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The fields of a process that [`GuestOs::walk`] reads.
#[derive(Clone, Copy, Debug)]
pub struct ProcessSummary<'a> {
    pub pid: u32,
    pub state: char,
    pub name: &'a [u8],
}

#[derive(Clone, Debug)]
pub struct Process {
    pub pid: u32,
    pub ppid: u32,
    pub uid: u32,
    /// The letter that `ps` would show.
    pub state: char,
    pub name: Vec<u8>,
    /// Its arguments, with spaces between.
    pub cmdline: Vec<u8>,
    /// The group that its resources are accounted to.
    pub cgroup: Vec<u8>,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageClass {
    Free,
    KernelCode,
    UserCode,
    PageCache,
    Anonymous,
    /// Other kernel memory, and any page whose class is uncertain.
    Kernel,
}

impl PageClass {
    /// In the order of their numbers.
    pub const ALL: [Self; 6] = [
        Self::Free,
        Self::KernelCode,
        Self::UserCode,
        Self::PageCache,
        Self::Anonymous,
        Self::Kernel,
    ];
}

/// Consecutive pages of one class.
#[derive(Clone, Copy, Debug)]
pub struct PageRun {
    pub start: GuestAddress,
    pub pages: u64,
    pub class: PageClass,
}

/// A process that maps a page, and where.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PageUser {
    pub pid: u32,
    pub address: u64,
}

#[derive(Clone, Debug)]
pub struct LogLine {
    pub time_ns: u64,
    /// From 0, the most severe, to 7.
    pub level: u8,
    pub text: Vec<u8>,
}

/// One boot of one guest's operating system. The guest keeps running during a query, so an answer
/// is exact only for what did not change meanwhile. Every query fails once its deadline has passed.
pub trait GuestOs: Send + Sync {
    fn release(&self) -> &str;

    /// With this, [`discover`] finds the same boot again without a search.
    fn hint(&self) -> u64;

    /// How many pages [`Self::classify`] visits.
    fn pages(&self) -> u64;

    /// Whether no later boot has started in this memory.
    fn is_current(&self) -> bool;

    /// Whether a vCPU with this CR3 runs this boot. If none does, the guest is between a reset and
    /// the start of its next kernel, which cannot be detected from memory alone.
    fn runs_on(&self, page_tables: GuestAddress) -> bool;

    /// Visits every process as quickly as possible. Some may be visited twice.
    fn walk(&self, deadline: Instant, visit: &mut dyn FnMut(ProcessSummary)) -> Result<()>;

    /// Every process, by pid.
    fn processes(&self, deadline: Instant) -> Result<Vec<Process>>;

    /// Reads a process's memory, where it is resident.
    fn read_process(
        &self,
        pid: u32,
        address: u64,
        buffer: &mut [u8],
        deadline: Instant,
    ) -> Result<()>;

    /// Visits all of RAM in address order.
    fn classify(&self, deadline: Instant, visit: &mut dyn FnMut(PageRun)) -> Result<()>;

    /// The processes that map the page at an address.
    fn page_users(&self, page: GuestAddress, deadline: Instant) -> Result<Vec<PageUser>>;

    fn meter(self: Arc<Self>) -> Box<dyn Meter>;

    /// The mailbox through which the guest kernel is made to stop and continue its processes.
    fn mailbox(&self) -> Result<&Mailbox>;

    /// Looks up processes by pid and start time. Returns those that still exist, and whether each
    /// is stopped.
    fn find_targets(
        &self,
        wanted: &BTreeSet<(u32, u64)>,
        deadline: Instant,
    ) -> Result<Vec<(TargetTask, bool)>>;

    /// Whether a free page may be replaced by zeros. Kernels that poison free pages check their
    /// contents.
    fn ignores_free_pages(&self) -> bool;

    /// Visits the free runs among `pages` pages from `start` on. A running guest can, very rarely,
    /// make a page in use look free.
    fn free_runs(
        &self,
        start: GuestAddress,
        pages: u64,
        deadline: Instant,
        visit: &mut dyn FnMut(PageRun),
    ) -> Result<()>;

    /// Lets `work` look up the owners of pages without fetching any remote page. Fails if even the
    /// process list cannot be read that way.
    fn survey(&self, deadline: Instant, work: &mut dyn FnMut(&dyn Survey)) -> Result<()>;

    /// Fetches the remote pages that every survey needs.
    fn prepare_survey(&self, deadline: Instant) -> Result<()>;

    /// Returns the Linux-specific details that the kernel checks need.
    fn describe(&self, deadline: Instant) -> Result<Description>;

    /// The system's own log, oldest line first.
    fn log(&self, deadline: Instant) -> Result<Vec<LogLine>>;
}

/// A Linux kernel's address map, symbols and types.
pub struct Description {
    pub map: yagura_walk::AddressMap,
    pub symbols: Symbols,
    /// For [`Btf::parse`].
    pub btf: Vec<u8>,
}

/// The attributes of a process that a policy can match on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub pid: u32,
    pub start_ns: u64,
    pub ppid: u32,
    pub uid: u32,
    pub name: Vec<u8>,
    pub cgroup: Vec<u8>,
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

    /// A process's start time as the guest's own programs see it, by a clock that counts time in
    /// suspend.
    fn start_boottime_ns(&self, pid: u32, start_ns: u64) -> Option<u64>;
}

/// A process that has its own address space.
#[derive(Clone, Debug)]
pub struct Owner {
    pub pid: u32,
    pub start_ns: u64,
    pub name: Vec<u8>,
}

/// What a page contains, if that is certain.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PageKind {
    /// Part of the system's own image.
    KernelCode,
    /// Part of a file that is mapped executable, and that no process maps for writing.
    UserCode,
    Anonymous,
}

/// The guest's processes and their pages, as far as resident memory shows them. Owners are
/// identified by their index in [`Self::owners`]. `None` means that the answer is uncertain.
pub trait Survey {
    fn owners(&self) -> &[Owner];

    /// Classifies a page, and fills `users` with every owner that may map it and the address of
    /// that mapping.
    fn page_kind(&self, page: GuestAddress, users: &mut Vec<(usize, u64)>) -> Option<PageKind>;

    /// The address range of the code of an owner's main program.
    fn code(&self, owner: usize) -> Option<Range<u64>>;

    fn read(&self, owner: usize, address: u64, buffer: &mut [u8]) -> Option<()>;
}

/// Finds the system that runs in `ram`. A wrong [`GuestOs::hint`] does no harm.
pub fn discover(
    ram: &Arc<GuestRam>,
    hint: Option<u64>,
    deadline: Instant,
) -> Result<Arc<dyn GuestOs>> {
    linux::discover(std::slice::from_ref(ram), hint, deadline)
}
