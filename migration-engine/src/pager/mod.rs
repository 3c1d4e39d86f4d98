//! Runs a VM in less memory than it has, with the rest in stores.
//!
//! ```text
//! Zero --use--> Dirty <--write-- Clean <--read-- Remote
//!   ^             |                `----evict-----^ ^
//!   `--evict------+------------------evict----------'
//! ```
//!
//! KVM's asynchronous page faults ask for write access even when the guest only reads. So a dirty
//! page may well be unchanged, and is compared with its replica's tag before it is sent again.
//!
//! The [`Table`] is authoritative, and changes under one lock. A page is installed before the table
//! says so, and is punched after the table says so. So after a crash at any point, a page that is
//! in the file is valid, and so is the table's entry for every other page. A page that cannot be
//! fetched is never faked: the thread that needs it stalls.

mod clock;
mod evict;
mod fault;
mod handover;
mod huge;
mod incoming;
mod latency;
mod replicate;
mod resize;
#[cfg(test)]
mod system_tests;
mod verify;

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Instant, SystemTime};

use rustc_hash::FxHashMap;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde::{Deserialize, Serialize};
use yagura_guest_ram::{Access, Extent, Mode, Presence, SharedRam, Splitter, Uffd};

use self::clock::{Clock, Heat, ReadAhead};
pub(crate) use self::handover::PageLocation;
pub use self::latency::Latency;
use self::verify::ReplicaStats;
use crate::bitmap::Bitmap;
use crate::policy::Protect;
use crate::table::Status;
use crate::{
    Drain, IoContext, PAGE, PageClassifier, PageEncryptor, PageKeys, Progress, Result, Stores,
    Table, huge_page_of, lock,
};

/// With less, a guest would do little but wait.
pub const MIN_KEEP_BYTES: u64 = 16 << 20;

/// How a VM is paged. It is stored with the VM, and migrates with it.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Split {
    /// Names its pages in the stores.
    pub space: String,
    /// The stores' addresses. A drained store leaves an empty string, since indexes must not
    /// change.
    pub stores: Vec<String>,
    /// Drained stores that have yet to delete the space. Only the VM's host may tell them to, since
    /// only it knows that they have not been added again.
    #[serde(default)]
    pub drained: Vec<String>,
    /// How many stores are to have each page.
    #[serde(default = "one")]
    pub replicas: u32,
    pub keep_bytes: u64,
    pub protect: Protect,
    pub random_eviction: bool,
}

fn one() -> u32 {
    1
}

/// How many pages may be resident.
#[derive(Clone, Copy)]
pub struct Budget {
    max_pages: u64,
    /// What is evicted at a time.
    batch: u64,
}

impl Budget {
    pub fn new(keep_bytes: u64) -> Self {
        let max_pages = keep_bytes / PAGE as u64;
        Self { max_pages, batch: (max_pages / 32).clamp(16, 1024) }
    }

    /// Above this, eviction starts.
    pub fn eviction_threshold(&self) -> u64 {
        self.max_pages.saturating_sub(3 * self.batch)
    }

    /// At this level faults wait. The rest is reserved for faults that a drain is waiting for.
    fn full(&self) -> u64 {
        self.max_pages.saturating_sub(self.batch)
    }

    /// How many bytes tools may pin.
    fn pin_limit(&self) -> u64 {
        self.max_pages / 2 * PAGE as u64
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Busy {
    Fetching,
    /// On its way to a store, and still resident.
    Evicting,
    /// It was written or pinned during its eviction.
    EvictionCancelled,
    Punching,
}

/// What eviction needs of the VM.
struct Evictor {
    encryptor: PageEncryptor,
    classifier: Arc<PageClassifier>,
    drain: Box<dyn Drain>,
}

struct State {
    budget: Budget,
    /// The budget that [`Pager::lower_keep`] is working towards.
    target: Option<Budget>,
    busy: FxHashMap<u64, Busy>,
    clock: Clock,
    /// All pages of each aligned 2 MiB in which some may be part of a huge page.
    huge: Bitmap,
    /// How many victims have stayed in huge pages since a page was last evicted.
    unsplit_victims: u64,
    /// Why no huge page can be split. No fault waits for room.
    unsplittable: Option<String>,
    ahead: ReadAhead,
    /// How many pages use memory, including those being fetched or evicted.
    occupied: u64,
    remote: u64,
    page_ins: u64,
    latency: Latency,
    page_outs: u64,
    uploads: u64,
    evictor: Option<Arc<Evictor>>,
    /// While set, nothing is evicted or deleted, and no fault waits for room.
    eviction_suspended: bool,
    evicting: bool,
    evictions: u64,
    /// As last counted. Until the stores have been probed, no replica is verified.
    replica_stats: Option<ReplicaStats>,
    /// When the drain in progress began.
    draining: Option<Instant>,
    /// Why no drain can succeed. Nothing that may have been written is evicted, and no fault waits for room.
    pinned: Option<String>,
    /// The guest is paused, so only QEMU itself can fault.
    paused: bool,
    stopping: bool,
    /// Since when and why each page that the guest waits for is unavailable, and why the last
    /// eviction failed.
    stalls: BTreeMap<u64, (SystemTime, String)>,
    eviction_error: Option<String>,
    /// During a migration, the pages that have changed.
    dirty_log: Option<Bitmap>,
}

struct Shared {
    file: Arc<SharedRam>,
    uffd: Uffd,
    /// The pidfd of the process whose faults it serves.
    process: OwnedFd,
    splitter: Result<Splitter, yagura_guest_ram::Error>,
    table: Table,
    keys: PageKeys,
    stores: Stores,
    heat: Heat,
    queue: fault::Queue,
    state: Mutex<State>,
    /// Fires when pages stop being busy, or room is made.
    settled: Condvar,
    /// Wakes the evictor.
    pressure: Condvar,
    /// Wakes the re-replication thread, to start or to stop.
    replication_wakeup: Condvar,
    /// Locked by re-replication or a store drain while it scans the pages.
    rewriting: Mutex<()>,
}

pub struct Pager {
    shared: Arc<Shared>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

pub struct Stats {
    pub remote_bytes: u64,
    pub page_ins: u64,
    /// Of each fetch from a store, which may bring several pages.
    pub latency: Latency,
    pub page_outs: u64,
    /// How many of those had to be sent to a store.
    pub uploads: u64,
    /// Why it may have more resident than its budget.
    pub pinned: Option<String>,
    pub stall: Option<String>,
    pub stalled_since: Option<SystemTime>,
    /// How much memory has fewer verified replicas than it should.
    pub short_bytes: u64,
    pub unverified_bytes: u64,
    pub unreadable_bytes: u64,
    pub bad_copies: u64,
    /// Whether a store is being waited for just now.
    pub is_busy: bool,
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    fn wait<'a>(&self, state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        self.settled.wait(state).unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes the table agree with the file, whatever an earlier daemon was in the middle of.
    fn recover(&self) -> Result<()> {
        // The earlier daemon may have been finishing an unsplit. From here on, no hole is filled
        // without a fault.
        self.uffd.register_range(Mode::Page)?;
        let (mut filled, mut state) = (Bitmap::new(self.table.pages()), self.state());
        self.file.filled(|run| filled.add_run(run))?;
        filled.pages().try_for_each(|page| self.table.make_room(page))?;
        for page in self.table.used() {
            let status = self.table.status(page);
            if filled.has(page) || status.is_resident() {
                self.table.mark(page, Status::Dirty);
                state.clock.add(page);
                state.occupied += 1;
            } else if status == Status::Remote {
                state.remote += 1;
            }
        }
        if self.table.has_huge_pages() {
            let whole =
                filled.huge_pages().map(huge_page_of).filter(|it| it.end <= self.table.pages());
            whole.for_each(|pages| state.huge.add_run(pages));
        }
        // The earlier daemon may have read faults that it never answered.
        self.uffd.wake(0..self.table.pages());
        Ok(())
    }
}

/// What a pager is made of.
pub struct Parts {
    pub file: Arc<SharedRam>,
    /// The faulting process must keep a duplicate. Otherwise holes read as zeros if the daemon
    /// dies.
    pub uffd: Uffd,
    /// Of the faulting process.
    pub pid: u32,
    pub table: Table,
    pub stores: Stores,
    /// How many faults are served at once.
    pub threads: usize,
}

impl Pager {
    /// Starts serving faults on an empty file. Nothing is evicted before [`Self::start_evicting`].
    pub fn new(split: &Split, parts: Parts) -> Result<Arc<Self>> {
        Self::start(split, parts, |shared| Ok(shared.uffd.register(Mode::Page)?))
    }

    /// Like [`Self::new`], but continues where an earlier daemon left off.
    pub fn resume(split: &Split, parts: Parts) -> Result<Arc<Self>> {
        Self::start(split, parts, Shared::recover)
    }

    fn start(split: &Split, parts: Parts, prepare: fn(&Shared) -> Result<()>) -> Result<Arc<Self>> {
        let Parts { file, uffd, pid, table, stores, threads } = parts;
        let (pages, budget) = (table.pages(), Budget::new(split.keep_bytes));
        let state = State {
            budget,
            target: None,
            busy: FxHashMap::default(),
            clock: Clock::new(pages, budget.max_pages, split.random_eviction),
            huge: Bitmap::new(pages),
            unsplit_victims: 0,
            unsplittable: None,
            ahead: ReadAhead::default(),
            occupied: 0,
            remote: 0,
            page_ins: 0,
            latency: Latency::default(),
            page_outs: 0,
            uploads: 0,
            pinned: None,
            evictor: None,
            eviction_suspended: true,
            evicting: false,
            evictions: 0,
            replica_stats: None,
            draining: None,
            paused: false,
            stopping: false,
            stalls: BTreeMap::new(),
            eviction_error: None,
            dirty_log: None,
        };
        let pid = Pid::from_raw(pid as i32).ok_or(rustix::io::Errno::SRCH);
        let process = pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()));
        let shared = Arc::new(Shared {
            process: process.io_context("open the hypervisor's process")?,
            splitter: file.splitter(),
            keys: PageKeys::new(&table.secret(), &split.space),
            queue: fault::Queue::new(&uffd)?,
            heat: Heat::new(pages),
            state: state.into(),
            settled: Condvar::new(),
            pressure: Condvar::new(),
            replication_wakeup: Condvar::new(),
            rewriting: Mutex::default(),
            file,
            uffd,
            table,
            stores,
        });
        prepare(&shared)?;
        shared.file.set_pager(Some(Arc::downgrade(&shared) as Weak<_>));

        let pager = Self { shared, threads: Mutex::default() };
        let serving =
            std::iter::repeat_n(("page-in", Shared::serve_faults as fn(&Shared)), threads);
        for (name, work) in serving.chain([
            ("page-out", Shared::evict as fn(&Shared)),
            ("re-replicate", Shared::maintain_replicas),
        ]) {
            let shared = pager.shared.clone();
            let thread = thread::Builder::new().name(name.into()).spawn(move || work(&shared));
            lock(&pager.threads).push(thread.io_context("start a thread")?);
        }
        Ok(pager.into())
    }

    /// This host must own the VM's stored pages by now. Other hosts have used no epoch above
    /// `epoch`.
    pub fn start_evicting(
        &self,
        epoch: u32,
        classifier: Arc<PageClassifier>,
        drain: Box<dyn Drain>,
    ) -> Result<()> {
        let encryptor = self.shared.keys.encryptor(self.shared.table.new_epoch(epoch)?);
        self.shared.state().evictor = Some(Arc::new(Evictor { encryptor, classifier, drain }));
        self.suspend_eviction(false);
        self.shared.replication_wakeup.notify_all();
        Ok(())
    }

    /// While eviction is suspended, none starts, and the budget is not enforced.
    pub fn suspend_eviction(&self, suspended: bool) {
        let mut state = self.shared.state();
        state.eviction_suspended = suspended || state.evictor.is_none();
        self.shared.pressure.notify_all();
        self.shared.settled.notify_all();
    }

    /// Records whether the guest is paused, as it is at the end of a copy that QEMU makes of it.
    pub fn set_paused(&self, paused: bool) {
        self.shared.state().paused = paused;
    }

    pub fn table(&self) -> &Table {
        &self.shared.table
    }

    pub fn stats(&self) -> Stats {
        let state = self.shared.state();
        let State { page_ins, page_outs, uploads, latency, .. } = *state;
        let (stalled_since, stall) = state.stalls.values().min().cloned().unzip();
        let unknown = ReplicaStats {
            under_replicated: state.remote,
            unverified: state.remote,
            unreadable: 0,
        };
        let ReplicaStats { under_replicated, unverified, unreadable } =
            state.replica_stats.unwrap_or(unknown);
        let bytes = |pages: u64| pages.min(state.remote) * PAGE as u64;
        let is_busy = !state.busy.is_empty() || state.eviction_error.is_some();
        Stats {
            remote_bytes: state.remote * PAGE as u64,
            page_ins,
            latency,
            page_outs,
            uploads,
            pinned: state.pinned.clone().or(state.unsplittable.clone()),
            stall,
            stalled_since,
            short_bytes: bytes(under_replicated),
            unverified_bytes: bytes(unverified),
            unreadable_bytes: bytes(unreadable),
            bad_copies: self.shared.table.bad_copies().load(Relaxed),
            is_busy,
        }
    }

    /// Fetches every remote page, and then stops for good. After a failure it pages as before.
    pub fn unsplit(&self, progress: &Progress) -> Result<()> {
        const STEP: u64 = 256;
        self.suspend_eviction(true);
        let shared = &self.shared;
        let fetch_all = || {
            while shared.state().evicting {
                progress.sleep(std::time::Duration::from_millis(2))?;
            }
            let (before, started, mut buffer) =
                (self.stats().remote_bytes, std::time::Instant::now(), Vec::new());
            for page in shared.table.used() {
                while shared.table.status(page) == Status::Remote {
                    progress.check()?;
                    shared.make_resident(page, STEP, Access::Read, &mut buffer)?;
                    let left = self.stats().remote_bytes;
                    progress.update(|job| {
                        (job.bytes_sent, job.bytes_left) = (before - left, left);
                        crate::progress::update_rate(job, started.elapsed());
                    });
                }
            }
            progress.commit()
        };
        fetch_all()
            .and_then(|()| Ok(shared.uffd.unregister()?))
            .inspect_err(|_| self.suspend_eviction(false))?;
        shared.file.set_pager(None);
        self.stop();
        Ok(())
    }

    /// Tells the threads to stop. From here on, the pager recreates the space in no store.
    pub fn signal_stop(&self) {
        self.shared.state().stopping = true;
        self.shared.replication_wakeup.notify_all();
        self.shared.queue.close();
        self.suspend_eviction(true);
    }

    /// Waits for its threads. Faults go unanswered from here on.
    pub fn stop(&self) {
        self.signal_stop();
        lock(&self.threads).drain(..).for_each(|thread| _ = thread.join());
    }
}

impl Drop for Pager {
    fn drop(&mut self) {
        self.signal_stop();
    }
}

impl yagura_guest_ram::Pager for Shared {
    fn presence(&self, page: u64) -> Presence {
        self.heat.raise(page, 1);
        match self.table.status(page) {
            Status::Zero => Presence::Zero,
            Status::Dirty | Status::Clean => Presence::Resident,
            Status::Remote => Presence::Remote,
        }
    }

    fn fetch(&self, extent: Extent, access: Access) -> Result<(), yagura_guest_ram::Error> {
        let (pages, mut buffer) = (extent.pages(), Vec::new());
        let fetched = pages
            .clone()
            .try_for_each(|page| self.make_resident(page, pages.end - page, access, &mut buffer));
        fetched.map_err(|error| yagura_guest_ram::Error::Unavailable(error.to_string()))
    }

    fn pin_limit(&self) -> u64 {
        let state = self.state();
        state.target.unwrap_or(state.budget).pin_limit()
    }
}
