//! Keeps enough good copies of every remote page, and empties a store for maintenance.
//!
//! A page is mended by sealing it anew, as a new version. Copying it under its old key could run into a
//! deletion of that key which is still on its way.

use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use super::{Evictor, Pager, Shared, State};
use crate::table::Status;
use crate::{Error, PAGE, Progress, Result, Stamp, retain};

const PERIOD: Duration = Duration::from_secs(1);
/// How long pages that could not be read are left, unless a store's health changes.
const RETRY: Duration = Duration::from_secs(10);
const BATCH: usize = 128;

impl State {
    /// Only while the stored pages are ours alone, and no migration is telling another host of them.
    pub(super) fn mender(&self) -> Option<Arc<Evictor>> {
        self.evictor.clone().filter(|_| !self.held && !self.stopping && self.log.is_none())
    }
}

impl Shared {
    pub(super) fn mend(&self) {
        let (mut counted, mut settled, mut buffer) = (None, None, Vec::new());
        let (mut is_behind, mut retry_at, mut recount_at) = (false, None, Instant::now());
        let situation = || Some((self.stores.census().summary(), self.stores.shortfalls()));
        loop {
            let is_idle = |state: &mut State| {
                !(state.stopping || is_behind || state.evictor.is_some() && state.tally.is_none())
            };
            let waited = self.mending.wait_timeout_while(self.state(), PERIOD, is_idle);
            let state = waited.unwrap_or_else(PoisonError::into_inner).0;
            if state.stopping {
                return;
            }
            let Some(evictor) = state.evictor.clone() else { continue };
            let was_short = state.tally.is_some_and(|tally| tally.short > 0);
            drop(state);
            let mut count = |is_due: bool| {
                let (now, started) = (situation(), Instant::now());
                if now != counted || is_due && started >= recount_at {
                    self.count_copies();
                    (counted, recount_at) = (now, started + 20 * started.elapsed());
                }
            };
            self.probe(&evictor);
            count(was_short);
            let Ok(_turn) = self.rewriting.try_lock() else {
                is_behind = false;
                continue;
            };
            is_behind = self.verify(PERIOD, &mut buffer);
            if !is_behind {
                self.scrub(&mut buffer);
            }
            count(was_short);
            let now = situation();
            if now == settled && retry_at.is_none_or(|at| Instant::now() < at) {
                continue;
            }
            let (census, mut probed) = (self.stores.census(), Instant::now());
            let rewritten = self.rewrite(
                &|stamp| census.plausible(stamp) < census.attainable(),
                &|old, new| census.plausible(new) > census.plausible(old),
                &mut |_| {
                    if probed.elapsed() > PERIOD {
                        self.probe(&evictor);
                        count(true);
                        probed = Instant::now();
                    }
                    Ok(())
                },
            );
            settled = now.filter(|_| !matches!(rewritten, Ok(false)));
            retry_at = rewritten.err().map(|_| Instant::now() + RETRY);
            self.count_copies();
        }
    }

    /// Replaces the copies that are `wanted` by `better` ones. Returns whether none was passed over.
    fn rewrite(
        &self,
        wanted: &dyn Fn(&Stamp) -> bool,
        better: &dyn Fn(&Stamp, &Stamp) -> bool,
        report: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<bool> {
        let (mut buffer, mut is_all, mut unreadable) = (Vec::new(), true, None);
        let mut pages = self
            .table
            .used()
            .filter(|&page| self.table.stamp(page).is_some_and(|stamp| wanted(&stamp)));
        while let batch @ [_, ..] = &pages.by_ref().take(BATCH).collect::<Vec<_>>()[..] {
            let (mut old, mut garbage, state) = (Vec::new(), Vec::new(), self.state());
            let Some(mender) = state.mender() else { return Ok(false) };
            for &page in batch {
                match (state.busy.contains_key(&page), self.table.status(page)) {
                    (true, _) => is_all = false,
                    (_, Status::Remote) => old.extend(self.table.stamp(page)),
                    // It gets new copies when it next leaves.
                    _ => garbage.extend(self.table.set(page, Status::Dirty, None)),
                }
            }
            drop(state);
            self.stores.discard(garbage);
            buffer.resize(old.len() * PAGE, 0);
            let mut bad = Vec::new();
            let unread = self.stores.get_each(&self.keys, &old, &mut buffer, &mut bad);
            self.write_off(&mut self.state(), &bad);
            if let Some((unread, error)) = unread {
                // A store that is away would be waited for in every batch.
                if matches!(error, Error::Store(_, yagura_page_store::Error::Unreachable(_))) {
                    return Err(error);
                }
                // One that was deleted meanwhile is no loss.
                let is_owed = unread.iter().any(|&at| self.table.has_version(&old[at]));
                (is_all, unreadable) = (false, unreadable.or(is_owed.then_some(error)));
                let mut read = (0..old.len() as u64).collect();
                retain(&mut read, &mut buffer, |at, _| !unread.contains(&(at as usize)));
                old = read.into_iter().map(|at| old[at as usize]).collect();
                buffer.truncate(old.len() * PAGE);
            }
            if !old.is_empty() {
                let (numbers, protections): (Vec<_>, Vec<_>) =
                    old.iter().map(|stamp| (stamp.number, stamp.protection())).unzip();
                let mut new = mender.writer.seal(&numbers, &protections, &mut buffer);
                self.stores.put(&mut new, &buffer, 1)?;
                if !old.iter().zip(&new).any(|(old, new)| better(old, new)) {
                    self.stores.discard(new);
                    return Err(self.stores.none_is_sound());
                }
                is_all &= self.replace(&old, new, better);
            }
            report(batch.len())?;
        }
        unreadable.map_or(Ok(is_all), Err)
    }

    /// Returns whether all were replaced.
    fn replace(
        &self,
        old: &[Stamp],
        mut new: Vec<Stamp>,
        better: &dyn Fn(&Stamp, &Stamp) -> bool,
    ) -> bool {
        let (state, mut is_all) = (self.state(), true);
        let is_ours = state.mender().is_some();
        for (old, new) in old.iter().zip(&mut new) {
            let page = old.number;
            let is_at_rest =
                !state.busy.contains_key(&page) && self.table.status(page) == Status::Remote;
            // It may have lost a copy since it was read.
            let now = self.table.stamp(page).filter(|now| now.version == old.version);
            if let Some(now) = now.filter(|now| is_ours && is_at_rest && better(now, new)) {
                self.table.replace(std::mem::replace(new, now));
            } else {
                is_all = false;
            }
        }
        drop(state);
        self.stores.discard(new);
        is_all
    }
}

impl Pager {
    pub fn stores(&self) -> &crate::Stores {
        &self.shared.stores
    }

    /// For each store, how many remote pages it has, and how many of those no other has a verified copy of.
    pub fn holdings(&self) -> Vec<(u64, u64)> {
        let census = self.shared.stores.census();
        let mut counts = vec![(0, 0); census.health.len()];
        for stamp in self.shared.remote_stamps() {
            for (place, (all, sole)) in
                counts.iter_mut().enumerate().filter(|(place, _)| stamp.stores >> place & 1 == 1)
            {
                *all += 1;
                *sole += u64::from(
                    census
                        .verified(&Stamp { stores: stamp.stores & !(1 << place), ..stamp })
                        .stores
                        == 0,
                );
            }
        }
        counts
    }

    /// Moves every copy out of a store, which must then be taken out of [`Self::stores`].
    pub fn drain(&self, place: usize, progress: &Progress) -> Result<()> {
        let (shared, started) = (&self.shared, std::time::Instant::now());
        let is_there = |stamp: &Stamp| stamp.stores >> place & 1 == 1;
        shared.stores.set_draining(place, true);
        let drain = || {
            // What is on its way there just now must have arrived.
            let evictions = shared.state().evictions;
            while {
                let state = shared.state();
                state.evicting && state.evictions == evictions
            } {
                progress.sleep(Duration::from_millis(2))?;
            }
            let _turn = crate::lock(&shared.rewriting);
            let left = self.holdings()[place].0 * PAGE as u64;
            progress.update(|job| job.bytes_left = left);
            let mut report = |pages| {
                progress.update(|job| {
                    let bytes = job.bytes_left.min((pages * PAGE) as u64);
                    (job.bytes_sent, job.bytes_left) =
                        (job.bytes_sent + bytes, job.bytes_left - bytes);
                    crate::progress::pace(job, started.elapsed());
                });
                progress.check()
            };
            while !shared.rewrite(
                &is_there,
                &|_, new| !is_there(new) && shared.stores.census().plausible(new).stores > 0,
                &mut report,
            )? {
                progress.sleep(Duration::from_millis(10))?;
            }
            progress.commit()
        };
        drain().inspect_err(|_| shared.stores.set_draining(place, false))
    }
}
