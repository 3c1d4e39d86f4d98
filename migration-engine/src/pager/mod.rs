//! Runs a VM in less memory than it has, with the rest in stores.
//!
//! ```text
//! Zero --use--> Dirty <--write-- Clean <--read-- Remote
//!   ^             |                `----evict-----^ ^
//!   `--evict------+------------------evict----------'
//! ```
//!
//! KVM's asynchronous page faults ask for write access even when the guest only reads. So a dirty page may
//! well be unchanged, and is compared with its copy's tag before it is sent again.
//!
//! The [`Table`] is the truth, and changes under one lock. A page comes in before the table says so,
//! and is punched after the table says so. So after a crash at any point, a page that is in the file
//! is good, and so is the table's word on all others. A page that cannot be had is never made up:
//! whoever wants it waits.

mod clock;
mod evict;
mod fault;
mod handover;
mod latency;
mod mend;
#[cfg(test)]
mod tests;
mod verify;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Instant, SystemTime};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use yagura_guest_ram::{Access, Extent, Presence, RamFile};

use self::clock::{Clock, Heat, ReadAhead};
pub(crate) use self::handover::Found;
pub use self::latency::Latency;
use self::verify::Tally;
use crate::bitmap::Bitmap;
use crate::policy::Protect;
use crate::table::Status;
use crate::{
    Doing, Drain, Judge, Keys, Mode, PAGE, Progress, Result, Stores, Table, Uffd, Writer, lock,
};

/// With less, a guest would do little but wait.
pub const LEAST_KEEP_BYTES: u64 = 16 << 20;

/// How a VM is paged. It is stored with the VM, and travels with it.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Split {
    /// Names its pages in the stores.
    pub space: String,
    /// Their addresses. One that was drained leaves an empty one, since places must not change.
    pub stores: Vec<String>,
    /// Those that were drained, and are still to delete the space. Only the VM's host may have them do
    /// so, since only it knows that they have not been added again.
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
    most: u64,
    /// What is evicted at a time.
    batch: u64,
}

impl Budget {
    pub fn new(keep_bytes: u64) -> Self {
        let most = keep_bytes / PAGE as u64;
        Self { most, batch: (most / 32).clamp(16, 1024) }
    }

    /// Above this, eviction starts.
    pub fn steady(&self) -> u64 {
        self.most.saturating_sub(3 * self.batch)
    }

    /// Here faults wait. The rest is for those that a drain is waiting for.
    fn full(&self) -> u64 {
        self.most.saturating_sub(self.batch)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Busy {
    Fetching,
    /// On its way to a store, and still resident.
    Leaving,
    /// It was written or pinned while it was leaving.
    Staying,
    Punching,
}

/// What eviction needs of the VM.
struct Evictor {
    writer: Writer,
    judge: Arc<Judge>,
    drain: Box<dyn Drain>,
}

struct State {
    busy: FxHashMap<u64, Busy>,
    clock: Clock,
    ahead: ReadAhead,
    /// What takes up room, pages on their way in and out included.
    occupied: u64,
    remote: u64,
    page_ins: u64,
    latency: Latency,
    page_outs: u64,
    uploads: u64,
    evictor: Option<Arc<Evictor>>,
    /// While it is, nothing is evicted or deleted, and no fault waits for room.
    held: bool,
    evicting: bool,
    evictions: u64,
    /// As last counted. Before the stores have been asked, no copy is verified.
    tally: Option<Tally>,
    /// Since when.
    draining: Option<Instant>,
    /// Why no drain can succeed. Nothing that may have been written is evicted, and no fault waits for room.
    pinned: Option<String>,
    /// The guest stands still, so that only QEMU itself can fault.
    paused: bool,
    stopping: bool,
    /// Why pages that the guest waits for cannot be had, and why the last eviction failed.
    stalls: BTreeMap<u64, (SystemTime, String)>,
    trouble: Option<String>,
    /// During a migration, the pages that have changed.
    log: Option<Bitmap>,
}

struct Shared {
    file: Arc<RamFile>,
    uffd: Uffd,
    table: Table,
    keys: Keys,
    stores: Stores,
    budget: Budget,
    heat: Heat,
    queue: fault::Queue,
    state: Mutex<State>,
    /// Fires when pages stop being busy, or room is made.
    settled: Condvar,
    /// Wakes the evictor.
    pressure: Condvar,
    /// Wakes the mender, to start or to end.
    mending: Condvar,
    /// Held by the mender or a drain, while it goes over the pages.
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
    /// What has fewer verified copies than it should.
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
        // It may have been ending an unsplit. From here on, no hole fills behind our back.
        self.uffd.watch(Mode::Page)?;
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
        // It may have read faults that it never answered.
        self.uffd.wake(0..self.table.pages());
        Ok(())
    }
}

/// What a pager is made of.
pub struct Parts {
    pub file: Arc<RamFile>,
    /// The process that it watches must keep a copy. Otherwise our death turns holes into zeros.
    pub uffd: Uffd,
    pub table: Table,
    pub stores: Stores,
    /// How many faults are served at once.
    pub threads: usize,
}

impl Pager {
    /// Starts serving faults on an empty file. Nothing is evicted before [`Self::start_evicting`].
    pub fn new(split: &Split, parts: Parts) -> Result<Arc<Self>> {
        Self::start(split, parts, |shared| shared.uffd.register(Mode::Page))
    }

    /// The same, where an earlier daemon left off.
    pub fn resume(split: &Split, parts: Parts) -> Result<Arc<Self>> {
        Self::start(split, parts, Shared::recover)
    }

    fn start(split: &Split, parts: Parts, prepare: fn(&Shared) -> Result<()>) -> Result<Arc<Self>> {
        let Parts { file, uffd, table, stores, threads } = parts;
        let (pages, budget) = (table.pages(), Budget::new(split.keep_bytes));
        let state = State {
            busy: FxHashMap::default(),
            clock: Clock::new(pages, budget.most, split.random_eviction),
            ahead: ReadAhead::default(),
            occupied: 0,
            remote: 0,
            page_ins: 0,
            latency: Latency::default(),
            page_outs: 0,
            uploads: 0,
            pinned: None,
            evictor: None,
            held: true,
            evicting: false,
            evictions: 0,
            tally: None,
            draining: None,
            paused: false,
            stopping: false,
            stalls: BTreeMap::new(),
            trouble: None,
            log: None,
        };
        let shared = Arc::new(Shared {
            keys: Keys::new(&table.secret(), &split.space),
            queue: fault::Queue::new(&uffd)?,
            heat: Heat::new(pages),
            state: state.into(),
            settled: Condvar::new(),
            pressure: Condvar::new(),
            mending: Condvar::new(),
            rewriting: Mutex::default(),
            file,
            uffd,
            table,
            stores,
            budget,
        });
        prepare(&shared)?;
        shared.file.set_pager(Some(Arc::downgrade(&shared) as Weak<_>));

        let pager = Self { shared, threads: Mutex::default() };
        let serving =
            std::iter::repeat_n(("page-in", Shared::serve_faults as fn(&Shared)), threads);
        for (name, work) in
            serving.chain([("page-out", Shared::evict as fn(&Shared)), ("mend", Shared::mend)])
        {
            let shared = pager.shared.clone();
            let thread = thread::Builder::new().name(name.into()).spawn(move || work(&shared));
            lock(&pager.threads).push(thread.doing("start a thread")?);
        }
        Ok(pager.into())
    }

    /// The VM's stored pages must be this host's by now. Others have used no epoch above `epoch`.
    pub fn start_evicting(
        &self,
        epoch: u32,
        judge: Arc<Judge>,
        drain: Box<dyn Drain>,
    ) -> Result<()> {
        let writer = self.shared.keys.writer(self.shared.table.new_epoch(epoch)?);
        self.shared.state().evictor = Some(Arc::new(Evictor { writer, judge, drain }));
        self.hold(false);
        self.shared.mending.notify_all();
        Ok(())
    }

    /// While held, it starts no eviction, and the budget does not bind.
    pub fn hold(&self, held: bool) {
        let mut state = self.shared.state();
        state.held = held || state.evictor.is_none();
        self.shared.pressure.notify_all();
        self.shared.settled.notify_all();
    }

    /// Says whether the guest stands still, as it does at the end of a copy that QEMU makes of it.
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
        let unknown = Tally { short: state.remote, unverified: state.remote, unreadable: 0 };
        let Tally { short, unverified, unreadable } = state.tally.unwrap_or(unknown);
        let bytes = |pages: u64| pages.min(state.remote) * PAGE as u64;
        let is_busy = !state.busy.is_empty() || state.trouble.is_some();
        Stats {
            remote_bytes: state.remote * PAGE as u64,
            page_ins,
            latency,
            page_outs,
            uploads,
            pinned: state.pinned.clone(),
            stall,
            stalled_since,
            short_bytes: bytes(short),
            unverified_bytes: bytes(unverified),
            unreadable_bytes: bytes(unreadable),
            bad_copies: self.shared.table.bad_copies().load(Relaxed),
            is_busy,
        }
    }

    /// Brings every page home, and then stops for good. After a failure it pages as before.
    pub fn unsplit(&self, progress: &Progress) -> Result<()> {
        const STEP: u64 = 256;
        self.hold(true);
        let shared = &self.shared;
        let bring_all = || {
            while shared.state().evicting {
                progress.sleep(std::time::Duration::from_millis(2))?;
            }
            let (before, started, mut buffer) =
                (self.stats().remote_bytes, std::time::Instant::now(), Vec::new());
            for page in shared.table.used() {
                while shared.table.status(page) == Status::Remote {
                    progress.check()?;
                    shared.bring(page, STEP, Access::Read, &mut buffer)?;
                    let left = self.stats().remote_bytes;
                    progress.update(|job| {
                        (job.bytes_sent, job.bytes_left) = (before - left, left);
                        crate::progress::pace(job, started.elapsed());
                    });
                }
            }
            progress.commit()
        };
        bring_all().and_then(|()| shared.uffd.unregister()).inspect_err(|_| self.hold(false))?;
        shared.file.set_pager(None);
        self.stop();
        Ok(())
    }

    /// From here on it makes no space anew in any store.
    pub fn signal_stop(&self) {
        self.shared.state().stopping = true;
        self.shared.mending.notify_all();
        self.shared.queue.close();
        self.hold(true);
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
        let brought = pages
            .clone()
            .try_for_each(|page| self.bring(page, pages.end - page, access, &mut buffer));
        brought.map_err(|error| yagura_guest_ram::Error::Unavailable(error.to_string()))
    }

    fn pin_limit(&self) -> u64 {
        self.budget.most / 2 * PAGE as u64
    }
}
