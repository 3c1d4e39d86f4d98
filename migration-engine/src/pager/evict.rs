//! Eviction: write-protect, drain, split huge pages, copy, the store acknowledges, the table commits,
//! the hole is punched, the old version is deleted. A write at any point before the commit keeps its page
//! resident.

use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use super::{Busy, Evictor, Shared, State};
use crate::table::Status;
use crate::{Drain, Error, PAGE, PageMeta, Result, is_zero, load, retain, runs};

/// How many pages go to a store at a time: few enough to stay in the CPU's cache.
const PART: usize = 128;
const RETRY: Duration = Duration::from_millis(200);

impl Shared {
    pub(super) fn evict(&self) {
        let mut buffer = vec![0; PART * PAGE];
        while let Some((evictor, mut clean, dirty)) = self.next_victims() {
            let has_victims = clean.len() + dirty.len() > 0;
            self.split_huge_pages(&mut clean);
            let outcome = self.commit(clean.iter().map(|&page| (page, self.table.meta(page))));
            let outcome = outcome.and_then(|()| self.write_out(&evictor, dirty, &mut buffer));

            let mut state = self.state();
            state.busy.retain(|_, busy| !matches!(busy, Busy::Evicting | Busy::EvictionCancelled));
            if let Err(Error::Store(_, yagura_page_store::Error::Full)) = outcome {
                self.discard_resident_replicas(&mut state);
            }
            let mut eviction_error = outcome.err().map(|error| error.to_string());
            state.unsplittable = self.unsplittable(state.unsplit_victims, state.occupied);
            let is_unsplittable = state.unsplittable.is_some();
            if is_unsplittable && !self.file.can_be_filled() {
                eviction_error = state.unsplittable.take();
            }
            if let (None, Some(error), false) =
                (&state.eviction_error, &eviction_error, state.stopping)
            {
                tracing::warn!(ram = %self.file.path().display(), error, "cannot evict pages. See `yagura vm show` and `yagura store list`");
            }
            let is_stuck = eviction_error.is_some() || !has_victims || is_unsplittable;
            (state.eviction_error, state.evicting) = (eviction_error, false);
            self.settled.notify_all();
            if is_stuck {
                drop(self.pressure.wait_timeout_while(state, RETRY, |state| !state.stopping));
            }
        }
    }

    /// Waits until eviction is needed, then marks and returns the clean and the dirty pages to
    /// evict.
    fn next_victims(&self) -> Option<(Arc<Evictor>, Vec<u64>, Vec<u64>)> {
        let is_idle = |state: &mut State| {
            !state.stopping
                && (state.eviction_suspended || state.occupied <= state.budget.eviction_threshold())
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

        let (State { clock, busy, budget, .. }, mut victims) = (&mut *state, Vec::new());
        clock.choose(&self.heat, budget.batch, |page| {
            let is_free = !busy.contains_key(&page) && !is_pinned(page);
            if is_free {
                busy.insert(page, Busy::Evicting);
                victims.push(page);
            }
            is_free
        });
        victims.sort_unstable();
        let snapshot = self.stores.snapshot();
        let has_replicas =
            |page| self.table.meta(page).is_some_and(|meta| snapshot.has_enough_replicas(&meta));
        let (clean, dirty) = victims
            .into_iter()
            .partition(|&page| self.table.status(page) == Status::Clean && has_replicas(page));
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

    fn write_out(&self, evictor: &Evictor, mut dirty: Vec<u64>, buffer: &mut [u8]) -> Result<()> {
        if dirty.is_empty() {
            return Ok(());
        }
        runs(&dirty).try_for_each(|(_, run)| self.uffd.protect(run, true))?;
        self.drain(&*evictor.drain)?;
        self.split_huge_pages(&mut dirty);
        for part in dirty.chunks(PART) {
            let (mut pages, mut unsent, snapshot) =
                (part.to_vec(), Vec::new(), self.stores.snapshot());
            load(&self.file, &pages, buffer)?;
            retain(&mut pages, buffer, |page, data| {
                let is_current = |copy: &PageMeta| {
                    snapshot.has_enough_replicas(copy) && self.keys.is_replica_of(copy, data)
                };
                let copy = match is_zero(data) {
                    true => Some(None),
                    false => self.table.meta(page).filter(is_current).map(Some),
                };
                unsent.extend(copy.map(|copy| (page, copy)));
                copy.is_none()
            });
            self.commit(unsent.into_iter())?;
            if !pages.is_empty() {
                let contents = &mut buffer[..pages.len() * PAGE];
                let protections = evictor.classifier.protections(&pages, contents);
                let mut metas = evictor.encryptor.encrypt(&pages, &protections, contents);
                self.stores.put(&mut metas, contents, 1)?;
                self.state().uploads += metas.len() as u64;
                self.commit(metas.into_iter().map(|meta| (meta.number, Some(meta))))?;
            }
        }
        Ok(())
    }

    /// Evicts sorted pages that have these replicas, or are zero, unless their eviction was
    /// cancelled.
    fn commit(&self, pages: impl Iterator<Item = (u64, Option<PageMeta>)>) -> Result<()> {
        let (mut gone, mut garbage, mut state) = (Vec::new(), Vec::new(), self.state());
        for (page, copy) in pages {
            let Some(busy @ Busy::Evicting) = state.busy.get_mut(&page) else {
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
        // A page that cannot be punched is write-protected and equal to its replica, so it only
        // wastes memory.
        let punched = self.file.punch(runs(&gone).map(|(_, run)| run));

        let mut state = self.state();
        state.unsplit_victims = 0;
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

    /// Deletes the replicas of resident pages, for which a store has no room reserved.
    fn discard_resident_replicas(&self, state: &mut State) {
        if state.eviction_suspended {
            return;
        }
        let State { clock, dirty_log, .. } = state;
        let copies: Vec<_> =
            clock.resident().filter_map(|page| self.table.set(page, Status::Dirty, None)).collect();
        // A migration may have sent their metadata to the destination already.
        dirty_log
            .iter_mut()
            .for_each(|dirty_log| dirty_log.extend(copies.iter().map(|copy| copy.number)));
        self.stores.discard(copies);
    }
}
