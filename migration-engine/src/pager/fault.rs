//! Bringing pages in.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use yagura_guest_ram::Access;

use super::{Busy, Shared, State};
use crate::table::Status;
use crate::{Doing, Error, Fault, PAGE, Result, Uffd, lock};

const MOST_AT_ONCE: u64 = 256;
/// How long a page that could not be had is left before the guest may ask again.
const RETRY: Duration = Duration::from_millis(100);
/// How long a fault waits for room during a drain, which may be waiting for this very fault.
const DRAIN_PATIENCE: Duration = Duration::from_millis(10);

/// Hands each fault to one thread, without waking any other.
pub struct Queue {
    epoll: OwnedFd,
    /// Faults that were read along with another, and the bell for them.
    backlog: Mutex<Vec<Fault>>,
    bell: OwnedFd,
    closed: OwnedFd,
}

const UFFD: u64 = 0;
const BELL: u64 = 1;
const CLOSED: u64 = 2;

impl Queue {
    pub fn new(uffd: &Uffd) -> Result<Self> {
        let make = || {
            let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK | EventfdFlags::SEMAPHORE;
            let (epoll, bell, closed) = (
                epoll::create(epoll::CreateFlags::CLOEXEC)?,
                eventfd(0, flags)?,
                eventfd(0, flags)?,
            );
            epoll::add(&epoll, uffd, EventData::new_u64(UFFD), EventFlags::IN | EventFlags::ET)?;
            epoll::add(&epoll, &bell, EventData::new_u64(BELL), EventFlags::IN)?;
            epoll::add(&epoll, &closed, EventData::new_u64(CLOSED), EventFlags::IN)?;
            Ok::<_, Errno>(Self { epoll, backlog: Mutex::default(), bell, closed })
        };
        make().doing("wait for faults")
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
                BELL if rustix::io::read(&self.bell, &mut [0; 8]).is_ok() => {
                    faults.extend(lock(&self.backlog).pop());
                }
                BELL => {}
                _ => return None,
            }
            let Some(fault) = faults.pop() else { continue };
            if let more @ 1.. = faults.len() as u64 {
                lock(&self.backlog).append(faults);
                let _ = rustix::io::write(&self.bell, &more.to_ne_bytes());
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
            if let Err(error) = self.answer(fault, &mut buffer) {
                let mut state = self.state();
                if state.stalls.is_empty() && !state.stopping {
                    tracing::error!(ram = %self.file.path().display(), %error, "the guest waits for a page");
                }
                // A fault on a resident page fails only if QEMU is gone.
                if !self.table.status(fault.page).is_resident() {
                    let since = state.stalls.get(&fault.page).map_or(asked, |(since, _)| *since);
                    state.stalls.insert(fault.page, (since, error.to_string()));
                }
                drop(state);
                // Asking again frees this thread for other faults in between.
                thread::sleep(RETRY);
                self.uffd.wake(fault.page..fault.page + 1);
            }
        }
    }

    fn answer(&self, Fault { page, write, protected }: Fault, buffer: &mut Vec<u8>) -> Result<()> {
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
            state.ahead.brought(run.clone());
            run.clone().for_each(|page| self.soil(&mut state, page));
            // Under the lock, so that it cannot undo the protection of a later eviction.
            return self.uffd.protect(run, false);
        }
        // Either another thread has brought it since, or a balloon has punched it.
        match self.uffd.zero(page..page + 1) {
            Ok(_) => self.soil(&mut state, page),
            Err(Errno::EXIST) => self.uffd.wake(page..page + 1),
            Err(errno) => return Err(errno).doing("fill a page"),
        }
        Ok(())
    }

    /// For the host's own use of `page`, which `wanted` pages from it on will follow.
    pub(super) fn bring(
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
            Access::Write => self.soil(&mut state, page),
            Access::Read => state.keep(page),
        }
        Ok(())
    }

    /// Notes that a resident page is about to change.
    fn soil(&self, state: &mut State, page: u64) {
        self.table.mark(page, Status::Dirty);
        state.keep(page);
        state.log.iter_mut().for_each(|log| log.add(page));
    }

    /// Waits until the page is either resident, or at rest elsewhere with room for it here.
    fn claim(&self, page: u64) -> Result<MutexGuard<'_, State>> {
        let mut state = self.state();
        loop {
            if matches!(state.busy.get(&page), Some(Busy::Fetching | Busy::Punching)) {
                state = self.wait(state);
                continue;
            }
            let is_draining = state.draining.is_some();
            let limit = if is_draining { self.budget.most } else { self.budget.full() };
            let has_room = state.is_unbound() || state.occupied < limit;
            if has_room || self.table.status(page).is_resident() {
                return Ok(state);
            }
            // The drain that would end the trouble may be waiting for this fault.
            if let Some(trouble) = state.trouble.as_ref().filter(|_| !is_draining) {
                return Err(Error::NoRoom(trouble.clone()));
            }
            let waited = self.settled.wait_timeout(state, DRAIN_PATIENCE);
            let (woken, wait) = waited.unwrap_or_else(PoisonError::into_inner);
            state = woken;
            if wait.timed_out() && state.draining.is_some() && !state.busy.contains_key(&page) {
                return Ok(state);
            }
        }
    }

    /// Brings a claimed page that is not resident, and those after it that are worth it.
    fn fetch_run(
        &self,
        mut state: MutexGuard<State>,
        page: u64,
        wanted: u64,
        write: bool,
        buffer: &mut Vec<u8>,
    ) -> Result<()> {
        let status = self.table.status(page);
        let room = if state.is_unbound() {
            u64::MAX
        } else {
            self.budget.full().saturating_sub(state.occupied)
        };
        // A bad page among the others must not keep this one from coming.
        let window = if state.stalls.is_empty() { state.ahead.window(page).max(wanted) } else { 1 };
        let ahead =
            (page..self.table.pages()).take(window.min(room).clamp(1, MOST_AT_ONCE) as usize);
        let len = ahead
            .take_while(|&next| {
                self.table.status(next) == status && !state.busy.contains_key(&next)
            })
            .count();
        let (run, writable) = (page..page + len as u64, write || status == Status::Zero);
        run.clone().try_for_each(|page| self.table.make_room(page))?;
        let mut stamps: Vec<_> = run.clone().filter_map(|page| self.table.stamp(page)).collect();
        state.busy.extend(run.clone().map(|page| (page, Busy::Fetching)));
        state.occupied += len as u64;
        state.ahead.brought(run.clone());
        // Both now and below: the guest can write before we are back, and after the log is taken.
        if writable {
            state.log.iter_mut().for_each(|log| log.add_run(run.clone()));
        }
        drop(state);

        let (mut left, started, mut bad) = (run.clone(), Instant::now(), Vec::new());
        let outcome = match status {
            Status::Zero => self.install(&mut left, None, false),
            _ if stamps.len() < len => Err(Error::Table(format!("page {page} is in no store"))),
            _ => {
                buffer.resize(buffer.len().max(len * PAGE), 0);
                let contents = &mut buffer[..len * PAGE];
                let got = self.stores.get(&self.keys, &stamps, contents, &mut bad);
                let got = got.and_then(|()| self.install(&mut left, Some(contents), !writable));
                if writable {
                    self.keys.tag_bare(&mut stamps, contents);
                }
                got
            }
        };

        let mut state = self.state();
        self.write_off(&mut state, &bad);
        for page in run.start..left.start {
            if writable && status == Status::Remote {
                self.table.set_tag(&stamps[(page - run.start) as usize]);
            }
            match writable {
                true => self.soil(&mut state, page),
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
        let (pressed, waiting) = (state.occupied > self.budget.steady(), !state.evicting);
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
                filled => filled.doing("put a page into the RAM file")?,
            };
        }
        Ok(())
    }
}

impl State {
    /// QEMU reads the last part of a copy under its big lock, and answers no drain until it has it all.
    fn is_unbound(&self) -> bool {
        let is_stuck = |since: Instant| since.elapsed() > 5 * DRAIN_PATIENCE;
        self.held || self.pinned.is_some() || self.paused && self.draining.is_some_and(is_stuck)
    }

    /// Calls off the page's eviction, if it is under way.
    pub(super) fn keep(&mut self, page: u64) {
        if let Some(busy @ Busy::Leaving) = self.busy.get_mut(&page) {
            *busy = Busy::Staying;
        }
    }
}
