//! Taking pages out: protect, drain, copy, the store acknowledges, the table commits, the hole is
//! punched, the old version is deleted. A write at any point before the commit keeps its page.

use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use super::{Busy, Evictor, Shared, State};
use crate::table::Status;
use crate::{Drain, Error, PAGE, Result, Stamp, is_zero, load, retain, runs};

/// How many pages go to a store at a time: few enough to stay in the CPU's cache.
const PART: usize = 128;
const RETRY: Duration = Duration::from_millis(200);

impl Shared {
    pub(super) fn evict(&self) {
        let mut buffer = vec![0; PART * PAGE];
        while let Some((evictor, clean, dirty)) = self.next_victims() {
            let outcome = self.commit(clean.iter().map(|&page| (page, self.table.stamp(page))));
            let outcome = outcome.and_then(|()| self.write_out(&evictor, &dirty, &mut buffer));

            let mut state = self.state();
            state.busy.retain(|_, busy| !matches!(busy, Busy::Leaving | Busy::Staying));
            if let Err(Error::Store(_, yagura_page_store::Error::Full)) = outcome {
                self.shed_copies(&mut state);
            }
            let trouble = outcome.err().map(|error| error.to_string());
            if let (None, Some(error), false) = (&state.trouble, &trouble, state.stopping) {
                tracing::warn!(ram = %self.file.path().display(), error, "cannot evict");
            }
            let is_stuck = trouble.is_some() || clean.len() + dirty.len() == 0;
            (state.trouble, state.evicting) = (trouble, false);
            self.settled.notify_all();
            if is_stuck {
                drop(self.pressure.wait_timeout_while(state, RETRY, |state| !state.stopping));
            }
        }
    }

    /// Waits for the need, and marks the clean and the dirty pages that are to go.
    fn next_victims(&self) -> Option<(Arc<Evictor>, Vec<u64>, Vec<u64>)> {
        let is_idle = |state: &mut State| {
            !state.stopping && (state.held || state.occupied <= self.budget.steady())
        };
        let mut state =
            self.pressure.wait_while(self.state(), is_idle).unwrap_or_else(PoisonError::into_inner);
        let evictor = state.evictor.clone().filter(|_| !state.stopping)?;
        (state.evicting, state.evictions) = (true, state.evictions + 1);

        // Under the lock: a pin that is not in the list yet will find its page marked, and keep it.
        let mut pinned: Vec<_> = self.file.pinned().iter().map(|extent| extent.pages()).collect();
        pinned.sort_unstable_by_key(|run| run.start);
        pinned.iter_mut().fold(0, |end, run| {
            run.end = run.end.max(end);
            run.end
        });
        let is_pinned = |page| {
            pinned[..pinned.partition_point(|run| run.start <= page)]
                .last()
                .is_some_and(|run| page < run.end)
        };

        let (State { clock, busy, .. }, mut victims) = (&mut *state, Vec::new());
        clock.choose(&self.heat, self.budget.batch, |page| {
            let is_free = !busy.contains_key(&page) && !is_pinned(page);
            if is_free {
                busy.insert(page, Busy::Leaving);
                victims.push(page);
            }
            is_free
        });
        victims.sort_unstable();
        let census = self.stores.census();
        let has_copies = |page| self.table.stamp(page).is_some_and(|stamp| census.suffices(&stamp));
        let (clean, dirty) = victims
            .into_iter()
            .partition(|&page| self.table.status(page) == Status::Clean && has_copies(page));
        Some((evictor, clean, dirty))
    }

    fn drain(&self, drain: &dyn Drain) -> Result<()> {
        let wait = || {
            self.state().draining = Some(Instant::now());
            self.settled.notify_all();
            let drained = drain.wait();
            self.state().draining = None;
            drained
        };
        let drained = drain.is_needed().and_then(|needed| if needed { wait() } else { Ok(()) });
        let pinned = drained.as_ref().err().filter(|error| matches!(error, Error::Pinned(_)));
        self.state().pinned = pinned.map(Error::to_string);
        drained
    }

    fn write_out(&self, evictor: &Evictor, dirty: &[u64], buffer: &mut [u8]) -> Result<()> {
        if dirty.is_empty() {
            return Ok(());
        }
        runs(dirty).try_for_each(|(_, run)| self.uffd.protect(run, true))?;
        self.drain(&*evictor.drain)?;
        for part in dirty.chunks(PART) {
            let (mut pages, mut unsent, census) = (part.to_vec(), Vec::new(), self.stores.census());
            load(&self.file, &pages, buffer)?;
            retain(&mut pages, buffer, |page, data| {
                let is_current =
                    |copy: &Stamp| census.suffices(copy) && self.keys.is_copy_of(copy, data);
                let copy = match is_zero(data) {
                    true => Some(None),
                    false => self.table.stamp(page).filter(is_current).map(Some),
                };
                unsent.extend(copy.map(|copy| (page, copy)));
                copy.is_none()
            });
            self.commit(unsent.into_iter())?;
            if !pages.is_empty() {
                let contents = &mut buffer[..pages.len() * PAGE];
                let protections = evictor.judge.protections(&pages, contents);
                let mut stamps = evictor.writer.seal(&pages, &protections, contents);
                self.stores.put(&mut stamps, contents, 1)?;
                self.state().uploads += stamps.len() as u64;
                self.commit(stamps.into_iter().map(|stamp| (stamp.number, Some(stamp))))?;
            }
        }
        Ok(())
    }

    /// Lets go of sorted pages that have these copies, or are zero, unless they are wanted again.
    fn commit(&self, pages: impl Iterator<Item = (u64, Option<Stamp>)>) -> Result<()> {
        let (mut gone, mut garbage, mut state) = (Vec::new(), Vec::new(), self.state());
        for (page, copy) in pages {
            let Some(busy @ Busy::Leaving) = state.busy.get_mut(&page) else {
                garbage.extend(copy.filter(|copy| !self.table.has_version(copy)));
                continue;
            };
            *busy = Busy::Punching;
            let status = if copy.is_some() { Status::Remote } else { Status::Zero };
            let old = self.table.set(page, status, copy);
            garbage.extend(old.filter(|old| !self.table.has_version(old)));
            gone.push(page);
        }
        drop(state);
        if gone.is_empty() {
            self.stores.discard(garbage);
            return Ok(());
        }
        // One that fails to go is protected and the same as its copy, so it only takes up room.
        let punched = self.file.punch(runs(&gone).map(|(_, run)| run));

        let mut state = self.state();
        for &page in &gone {
            state.busy.remove(&page);

            state.clock.remove(page);
            let is_remote = u64::from(self.table.status(page) == Status::Remote);
            (state.occupied, state.remote) = (state.occupied - 1, state.remote + is_remote);
            state.page_outs += is_remote;
        }
        drop(state);
        self.settled.notify_all();
        self.stores.discard(garbage);
        Ok(punched?)
    }

    /// Deletes the copies of resident pages, which a store has no reserved room for.
    fn shed_copies(&self, state: &mut State) {
        if state.held {
            return;
        }
        let State { clock, log, .. } = state;
        let copies: Vec<_> =
            clock.resident().filter_map(|page| self.table.set(page, Status::Dirty, None)).collect();
        // A migration may have handed them over by their stamps.
        log.iter_mut().for_each(|log| log.extend(copies.iter().map(|copy| copy.number)));
        self.stores.discard(copies);
    }
}
