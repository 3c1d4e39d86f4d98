//! Serves page faults.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use yagura_guest_ram::{Access, Fault, Uffd};

use super::{Busy, Shared, State};
use crate::table::Status;
use crate::{Error, IoContext, PAGE, Result, lock};

const MAX_FETCH_PAGES: u64 = 256;
/// How long to wait after a failed fetch before the guest may fault on the page again.
const RETRY: Duration = Duration::from_millis(100);
/// How long a fault waits for room during a drain, which may be waiting for this very fault.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(10);

/// Hands each fault to one thread, without waking any other.
pub struct Queue {
    epoll: OwnedFd,
    /// Faults that were read along with another. `doorbell` counts them.
    backlog: Mutex<Vec<Fault>>,
    doorbell: OwnedFd,
    closed: OwnedFd,
}

const UFFD: u64 = 0;
const DOORBELL: u64 = 1;
const CLOSED: u64 = 2;

impl Queue {
    pub fn new(uffd: &Uffd) -> Result<Self> {
        let make = || {
            let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK | EventfdFlags::SEMAPHORE;
            let (epoll, doorbell, closed) = (
                epoll::create(epoll::CreateFlags::CLOEXEC)?,
                eventfd(0, flags)?,
                eventfd(0, flags)?,
            );
            epoll::add(&epoll, uffd, EventData::new_u64(UFFD), EventFlags::IN | EventFlags::ET)?;
            epoll::add(&epoll, &doorbell, EventData::new_u64(DOORBELL), EventFlags::IN)?;
            epoll::add(&epoll, &closed, EventData::new_u64(CLOSED), EventFlags::IN)?;
            Ok::<_, Errno>(Self { epoll, backlog: Mutex::default(), doorbell, closed })
        };
        make().io_context("wait for faults")
    }

    pub fn close(&self) {
        let _ = rustix::io::write(&self.closed, &1u64.to_ne_bytes());
    }

    fn next(&self, uffd: &Uffd, faults: &mut Vec<Fault>) -> Option<Fault> {
        loop {
            let mut events = [MaybeUninit::uninit()];
            let Ok(([event], _)) = epoll::wait(&self.epoll, &mut events, None) else { continue };
            match event.data.u64() {
                UFFD => while uffd.read(faults) {},
                DOORBELL if rustix::io::read(&self.doorbell, &mut [0; 8]).is_ok() => {
                    faults.extend(lock(&self.backlog).pop());
                }
                DOORBELL => {}
                _ => return None,
            }
            let Some(fault) = faults.pop() else { continue };
            if let more @ 1.. = faults.len() as u64 {
                lock(&self.backlog).append(faults);
                let _ = rustix::io::write(&self.doorbell, &more.to_ne_bytes());
            }
            return Some(fault);
        }
    }
}

impl Shared {
    pub(super) fn serve_faults(&self) {
        let (mut faults, mut buffer) = (Vec::new(), Vec::new());
        while let Some(fault) = self.queue.next(&self.uffd, &mut faults) {
            let asked = std::time::SystemTime::now();
            if let Err(error) = self.handle_fault(fault, &mut buffer) {
                let mut state = self.state();
                if state.stalls.is_empty() && !state.stopping {
                    tracing::error!(ram = %self.file.path().display(), %error, "the guest is stalled: cannot fetch a page. See `yagura vm show` and \
                         `yagura store list`");
                }
                // A fault on a resident page fails only if QEMU is gone.
                if !self.table.status(fault.page).is_resident() {
                    let since = state.stalls.get(&fault.page).map_or(asked, |(since, _)| *since);
                    state.stalls.insert(fault.page, (since, error.to_string()));
                }
                drop(state);
                // Letting the guest fault again frees this thread for other faults in between.
                thread::sleep(RETRY);
                self.uffd.wake(fault.page..fault.page + 1);
            }
        }
    }

    fn handle_fault(
        &self,
        Fault { page, write, protected }: Fault,
        buffer: &mut Vec<u8>,
    ) -> Result<()> {
        let mut state = self.claim(page)?;
        state.clock.used(&self.heat, page);
        if !self.table.status(page).is_resident() {
            return self.fetch_run(state, page, 1, write, buffer);
        }
        if protected {
            let is_clean = |&next: &u64| {
                next == page
                    || self.table.status(next) == Status::Clean && !state.busy.contains_key(&next)
            };
            let ahead = (page..self.table.pages()).take(state.ahead.window(page) as usize);
            let run = page..page + ahead.take_while(is_clean).count() as u64;
            state.ahead.fetched(run.clone());
            run.clone().for_each(|page| self.mark_dirty(&mut state, page));
            // Under the lock, so that it cannot undo the protection of a later eviction.
            return Ok(self.uffd.protect(run, false)?);
        }
        // Either another thread has fetched it since, or a balloon has punched it.
        match self.uffd.zero(page..page + 1) {
            Ok(_) => self.mark_dirty(&mut state, page),
            Err(Errno::EXIST) => self.uffd.wake(page..page + 1),
            Err(errno) => return Err(errno).io_context("fill a page"),
        }
        Ok(())
    }

    /// Makes `page` resident for the host's own access, which will cover `wanted` pages from there
    /// on.
    pub(super) fn make_resident(
        &self,
        page: u64,
        wanted: u64,
        access: Access,
        buffer: &mut Vec<u8>,
    ) -> Result<()> {
        let mut state = self.claim(page)?;
        self.heat.raise(page, 1);
        if !self.table.status(page).is_resident() {
            return self.fetch_run(state, page, wanted, access == Access::Write, buffer);
        }
        match access {
            Access::Write => self.mark_dirty(&mut state, page),
            Access::Read => state.cancel_eviction(page),
        }
        Ok(())
    }

    /// Records that a resident page is about to change.
    fn mark_dirty(&self, state: &mut State, page: u64) {
        self.table.mark(page, Status::Dirty);
        state.cancel_eviction(page);
        state.dirty_log.iter_mut().for_each(|dirty_log| dirty_log.add(page));
    }

    /// Waits until the page is resident, or else is not in transit and there is room to fetch it.
    fn claim(&self, page: u64) -> Result<MutexGuard<'_, State>> {
        let mut state = self.state();
        loop {
            if matches!(state.busy.get(&page), Some(Busy::Fetching | Busy::Punching)) {
                state = self.wait(state);
                continue;
            }
            let is_draining = state.draining.is_some();
            let limit = if is_draining { state.budget.max_pages } else { state.budget.full() };
            let has_room = state.may_exceed_budget() || state.occupied < limit;
            if has_room || self.table.status(page).is_resident() {
                return Ok(state);
            }
            // The drain that would let eviction succeed may be waiting for this fault.
            if let Some(eviction_error) = state.eviction_error.as_ref().filter(|_| !is_draining) {
                return Err(Error::NoRoom(eviction_error.clone()));
            }
            let waited = self.settled.wait_timeout(state, DRAIN_TIMEOUT);
            let (woken, wait) = waited.unwrap_or_else(PoisonError::into_inner);
            state = woken;
            if wait.timed_out() && state.draining.is_some() && !state.busy.contains_key(&page) {
                return Ok(state);
            }
        }
    }

    /// Fetches a claimed page that is not resident, and reads ahead.
    fn fetch_run(
        &self,
        mut state: MutexGuard<State>,
        page: u64,
        wanted: u64,
        write: bool,
        buffer: &mut Vec<u8>,
    ) -> Result<()> {
        let status = self.table.status(page);
        let room = if state.may_exceed_budget() {
            u64::MAX
        } else {
            state.budget.full().saturating_sub(state.occupied)
        };
        // During a stall, do not read ahead: a bad page among the others must not block this one.
        let window = if state.stalls.is_empty() { state.ahead.window(page).max(wanted) } else { 1 };
        let ahead =
            (page..self.table.pages()).take(window.min(room).clamp(1, MAX_FETCH_PAGES) as usize);
        let len = ahead
            .take_while(|&next| {
                self.table.status(next) == status && !state.busy.contains_key(&next)
            })
            .count();
        let (run, writable) = (page..page + len as u64, write || status == Status::Zero);
        run.clone().try_for_each(|page| self.table.make_room(page))?;
        let mut metas: Vec<_> = run.clone().filter_map(|page| self.table.meta(page)).collect();
        state.busy.extend(run.clone().map(|page| (page, Busy::Fetching)));
        state.occupied += len as u64;
        state.ahead.fetched(run.clone());
        // Logged both here and below: the guest can write before we retake the lock, and after the
        // dirty log is taken.
        if writable {
            state.dirty_log.iter_mut().for_each(|dirty_log| dirty_log.add_run(run.clone()));
        }
        drop(state);

        let (mut left, started, mut bad) = (run.clone(), Instant::now(), Vec::new());
        let outcome = match status {
            Status::Zero => self.install(&mut left, None, false),
            _ if metas.len() < len => Err(Error::Table(format!(
                "page {page} is in no store. \
                 See stalled.md in the manual, and report a bug"
            ))),
            _ => {
                buffer.resize(buffer.len().max(len * PAGE), 0);
                let contents = &mut buffer[..len * PAGE];
                let got = self.stores.get(&self.keys, &metas, contents, &mut bad);
                let got = got.and_then(|()| self.install(&mut left, Some(contents), !writable));
                if writable {
                    self.keys.tag_bare(&mut metas, contents);
                }
                got
            }
        };

        let mut state = self.state();
        self.record_bad_replicas(&mut state, &bad);
        for page in run.start..left.start {
            if writable && status == Status::Remote {
                self.table.set_tag(&metas[(page - run.start) as usize]);
            }
            match writable {
                true => self.mark_dirty(&mut state, page),
                false => self.table.mark(page, Status::Clean),
            }
            self.heat.raise(page, 1);
            state.clock.add(page);
            state.stalls.remove(&page);
        }
        if status == Status::Remote {
            state.remote -= left.start - run.start;
            state.page_ins += left.start - run.start;
            state.latency.add(started.elapsed());
        }
        state.occupied -= left.end - left.start;
        run.for_each(|page| _ = state.busy.remove(&page));
        let (pressed, waiting) =
            (state.occupied > state.budget.eviction_threshold(), !state.evicting);
        drop(state);
        self.settled.notify_all();
        if pressed && waiting {
            self.pressure.notify_one();
        }
        outcome
    }

    /// Fills the holes in `left`, and shortens it as it goes.
    fn install(
        &self,
        left: &mut Range<u64>,
        contents: Option<&[u8]>,
        protected: bool,
    ) -> Result<()> {
        let first = left.start;
        while !left.is_empty() {
            let (page, data) =
                (left.start, contents.map(|all| &all[(left.start - first) as usize * PAGE..]));
            let filled = data.map_or_else(
                || self.uffd.zero(left.clone()),
                |data| self.uffd.copy(page, data, protected),
            );
            left.start += match filled {
                // Some other mapping of the file has touched the hole, and so filled it with zeros.
                Err(Errno::EXIST) => {
                    self.uffd.protect(page..page + 1, true)?;
                    data.map(|data| self.file.fill(page * PAGE as u64, &data[..PAGE]))
                        .transpose()?;
                    self.uffd.wake(page..page + 1);
                    1
                }
                Err(Errno::AGAIN) => 0,
                filled => filled.io_context("put a page into the RAM file")?,
            };
        }
        Ok(())
    }
}

impl State {
    /// Whether faults may exceed the budget. QEMU reads the last part of a copy under its big lock,
    /// and answers no drain until it has read everything.
    fn may_exceed_budget(&self) -> bool {
        let is_stuck = |since: Instant| since.elapsed() > 5 * DRAIN_TIMEOUT;
        self.eviction_suspended
            || self.pinned.is_some()
            || self.unsplittable.is_some()
            || self.paused && self.draining.is_some_and(is_stuck)
    }

    /// Cancels the page's eviction, if it is under way.
    pub(super) fn cancel_eviction(&mut self, page: u64) {
        if let Some(busy @ Busy::Evicting) = self.busy.get_mut(&page) {
            *busy = Busy::EvictionCancelled;
        }
    }
}
