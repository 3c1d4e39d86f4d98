//! Sees into a guest from its RAM alone: no agent, no profile, no table of versions.
//!
//! [`GuestOs`] is all that callers see, and names nothing of any one system. Only Linux on x86-64
//! stands behind it. Names and other text are the guest's raw bytes: escape them before showing.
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
pub use linux::mailbox::{Addressee, Letter, Mailbox};
pub use query::Query;
use yagura_guest_ram::{GuestAddress, GuestRam};
pub use yagura_walk::Fault;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "no running Linux kernel was found in its memory. It may be booting, or run another system"
    )]
    NoKernel,
    #[error("its kernel has no BTF. It needs CONFIG_DEBUG_INFO_BTF and CONFIG_KALLSYMS_ALL")]
    NoBtf,
    #[error("its kernel's BTF is damaged: {0}")]
    BadBtf(&'static str),
    #[error("its kernel's kallsyms is damaged: {0}")]
    BadKallsyms(&'static str),
    #[error("its kernel has no {0}")]
    Missing(String),
    #[error("it has no process {0} with memory")]
    NoProcess(u32),
    #[error("it has more {0} than fit in an answer of 32 MiB")]
    TooMany(&'static str),
    #[error("the program that meters it has ended")]
    Unmetered,
    #[error("{0}")]
    Ram(String),
    #[error(transparent)]
    Fault(#[from] Fault),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A process as a quick walk sees it.
#[derive(Clone, Copy, Debug)]
pub struct Brief<'a> {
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
    /// When it started, by the guest's clock. With the pid, this names it for good.
    pub start_ns: u64,
    /// Of all its threads, living and ended.
    pub cpu_ns: u64,
    pub rss_bytes: u64,
    pub threads: Vec<Thread>,
}

#[derive(Clone, Debug)]
pub struct Thread {
    pub tid: u32,
    pub state: char,
    pub name: Vec<u8>,
    /// Where it runs, or last ran.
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
    /// Other kernel memory, and whatever is in doubt.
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
    /// From 0, the gravest, to 7.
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

    /// Whether a vCPU with this CR3 runs this boot. If none does, the guest is in the moments
    /// between a reset and its next kernel's start, which memory alone cannot tell.
    fn runs_on(&self, page_tables: GuestAddress) -> bool;

    /// Visits every process, some perhaps twice, as quickly as can be.
    fn walk(&self, deadline: Instant, visit: &mut dyn FnMut(Brief)) -> Result<()>;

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

    /// Who maps the page at an address.
    fn page_users(&self, page: GuestAddress, deadline: Instant) -> Result<Vec<PageUser>>;

    fn meter(self: Arc<Self>) -> Box<dyn Meter>;

    /// The way to have it stop and continue its processes.
    fn mailbox(&self) -> Result<&Mailbox>;

    /// Those of some pids, with their starts, that are still there, and whether each is stopped.
    fn addressees(
        &self,
        wanted: &BTreeSet<(u32, u64)>,
        deadline: Instant,
    ) -> Result<Vec<(Addressee, bool)>>;

    /// Whether a free page may be replaced by zeros. Some systems check what they left in it.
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

    /// Lets `work` ask whose pages are, without bringing any remote page home. Fails if even the
    /// list of processes cannot be had that way.
    fn survey(&self, deadline: Instant, work: &mut dyn FnMut(&dyn Survey)) -> Result<()>;

    /// Brings home what every survey needs.
    fn prepare_survey(&self, deadline: Instant) -> Result<()>;

    /// For checks that know more of one system than this trait says.
    fn describe(&self, deadline: Instant) -> Result<Description>;

    /// The system's own log, oldest line first.
    fn log(&self, deadline: Instant) -> Result<Vec<LogLine>>;
}

/// A Linux kernel's account of itself.
pub struct Description {
    pub map: yagura_walk::AddressMap,
    pub symbols: Symbols,
    /// For [`Btf::parse`].
    pub btf: Vec<u8>,
}

/// What a policy may go by.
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
    /// It is new, or has changed. Parents come before their children.
    Seen(Identity),
    /// By the guest's clock, with the time of children that were never seen.
    Ran {
        pid: u32,
        ns: u64,
        runnable: bool,
    },
    Ended {
        pid: u32,
    },
}

/// Follows the processes of one boot. After any error but `NoKernel` and `Unmetered`, a later reading catches up.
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

    /// A process's start as the guest's own programs see it, by a clock that runs on in a suspend.
    fn shown_start_ns(&self, pid: u32, start_ns: u64) -> Option<u64>;
}

/// A process with memory of its own.
#[derive(Clone, Debug)]
pub struct Owner {
    pub pid: u32,
    pub start_ns: u64,
    pub name: Vec<u8>,
}

/// What a page is, where that is certain.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Holding {
    /// Part of the system's own image.
    KernelCode,
    /// Part of a file that is mapped for execution, and by nobody for writing.
    UserCode,
    Anonymous,
}

/// The guest's processes and their pages, as far as resident memory shows them. Owners are named by
/// their place in [`Self::owners`]. `None` stands for any doubt.
pub trait Survey {
    fn owners(&self) -> &[Owner];

    /// Puts all who may map a page into `users`, each with its address there.
    fn holding(&self, page: GuestAddress, users: &mut Vec<(usize, u64)>) -> Option<Holding>;

    /// Where the code of an owner's main program lies.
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
