//! Keeps enough good replicas of every remote page, and empties a store for maintenance.
//!
//! A page is re-replicated by encrypting it again, as a new version. Copying it under its old store
//! key could race with a pending deletion of that key.

use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use super::{Evictor, Pager, Shared, State};
use crate::table::Status;
use crate::{Error, PAGE, PageMeta, Progress, Result, retain};

const PERIOD: Duration = Duration::from_secs(1);
/// How long to wait before retrying unreadable pages, unless a store's health changes.
const RETRY: Duration = Duration::from_secs(10);
const BATCH: usize = 128;

impl State {
    /// Returns the evictor only while this host alone owns the stored pages, and no migration is
    /// sending their metadata to another host.
    pub(super) fn replication_evictor(&self) -> Option<Arc<Evictor>> {
        self.evictor
            .clone()
            .filter(|_| !self.eviction_suspended && !self.stopping && self.dirty_log.is_none())
    }
}

impl Shared {
    pub(super) fn maintain_replicas(&self) {
        let (mut counted, mut settled, mut buffer) = (None, None, Vec::new());
        let (mut is_behind, mut retry_at, mut recount_at) = (false, None, Instant::now());
        let situation = || Some((self.stores.snapshot().summary(), self.stores.shortfalls()));
        loop {
            let is_idle = |state: &mut State| {
                !(state.stopping
                    || is_behind
                    || state.evictor.is_some() && state.replica_stats.is_none())
            };
            let waited = self.replication_wakeup.wait_timeout_while(self.state(), PERIOD, is_idle);
            let state = waited.unwrap_or_else(PoisonError::into_inner).0;
            if state.stopping {
                return;
            }
            let Some(evictor) = state.evictor.clone() else { continue };
            let was_under_replicated =
                state.replica_stats.is_some_and(|replica_stats| replica_stats.under_replicated > 0);
            drop(state);
            let mut count = |is_due: bool| {
                let (now, started) = (situation(), Instant::now());
                if now != counted || is_due && started >= recount_at {
                    self.count_replicas();
                    (counted, recount_at) = (now, started + 20 * started.elapsed());
                }
            };
            self.probe(&evictor);
            count(was_under_replicated);
            let Ok(_guard) = self.rewriting.try_lock() else {
                is_behind = false;
                continue;
            };
            is_behind = self.verify(PERIOD, &mut buffer);
            if !is_behind {
                self.scrub(&mut buffer);
            }
            count(was_under_replicated);
            let now = situation();
            if now == settled && retry_at.is_none_or(|at| Instant::now() < at) {
                continue;
            }
            let (snapshot, mut probed) = (self.stores.snapshot(), Instant::now());
            let rewritten = self.rewrite(
                &|meta| snapshot.plausible(meta) < snapshot.attainable(),
                &|old, new| snapshot.plausible(new) > snapshot.plausible(old),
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
            self.count_replicas();
        }
    }

    /// Replaces the replicas that are `wanted` by `better` ones. Returns whether none was skipped.
    fn rewrite(
        &self,
        wanted: &dyn Fn(&PageMeta) -> bool,
        better: &dyn Fn(&PageMeta, &PageMeta) -> bool,
        report: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<bool> {
        let (mut buffer, mut is_all, mut unreadable) = (Vec::new(), true, None);
        let mut pages = self
            .table
            .used()
            .filter(|&page| self.table.meta(page).is_some_and(|meta| wanted(&meta)));
        while let batch @ [_, ..] = &pages.by_ref().take(BATCH).collect::<Vec<_>>()[..] {
            let (mut old, mut garbage, state) = (Vec::new(), Vec::new(), self.state());
            let Some(replication_evictor) = state.replication_evictor() else { return Ok(false) };
            for &page in batch {
                match (state.busy.contains_key(&page), self.table.status(page)) {
                    (true, _) => is_all = false,
                    (_, Status::Remote) => old.extend(self.table.meta(page)),
                    // It gets new replicas at its next eviction.
                    _ => garbage.extend(self.table.set(page, Status::Dirty, None)),
                }
            }
            drop(state);
            self.stores.discard(garbage);
            buffer.resize(old.len() * PAGE, 0);
            let mut bad = Vec::new();
            let unread = self.stores.get_each(&self.keys, &old, &mut buffer, &mut bad);
            self.record_bad_replicas(&mut self.state(), &bad);
            if let Some((unread, error)) = unread {
                // An unreachable store would time out in every batch.
                if matches!(error, Error::Store(_, yagura_page_store::Error::Unreachable(_))) {
                    return Err(error);
                }
                // A version that was deleted meanwhile is no loss.
                let is_still_needed = unread.iter().any(|&at| self.table.has_version(&old[at]));
                (is_all, unreadable) = (false, unreadable.or(is_still_needed.then_some(error)));
                let mut read = (0..old.len() as u64).collect();
                retain(&mut read, &mut buffer, |at, _| !unread.contains(&(at as usize)));
                old = read.into_iter().map(|at| old[at as usize]).collect();
                buffer.truncate(old.len() * PAGE);
            }
            if !old.is_empty() {
                let (numbers, protections): (Vec<_>, Vec<_>) =
                    old.iter().map(|meta| (meta.number, meta.protection())).unzip();
                let mut new =
                    replication_evictor.encryptor.encrypt(&numbers, &protections, &mut buffer);
                self.stores.put(&mut new, &buffer, 1)?;
                if !old.iter().zip(&new).any(|(old, new)| better(old, new)) {
                    self.stores.discard(new);
                    return Err(self.stores.no_healthy_store());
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
        old: &[PageMeta],
        mut new: Vec<PageMeta>,
        better: &dyn Fn(&PageMeta, &PageMeta) -> bool,
    ) -> bool {
        let (state, mut is_all) = (self.state(), true);
        let is_ours = state.replication_evictor().is_some();
        for (old, new) in old.iter().zip(&mut new) {
            let page = old.number;
            let is_idle_remote =
                !state.busy.contains_key(&page) && self.table.status(page) == Status::Remote;
            // It may have lost a replica since it was read.
            let now = self.table.meta(page).filter(|now| now.version == old.version);
            if let Some(now) = now.filter(|now| is_ours && is_idle_remote && better(now, new)) {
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

    /// For each store, how many remote pages it has, and how many of those have no verified replica
    /// in another store.
    pub fn pages_per_store(&self) -> Vec<(u64, u64)> {
        let snapshot = self.shared.stores.snapshot();
        let mut counts = vec![(0, 0); snapshot.health.len()];
        for meta in self.shared.remote_metas() {
            for (store_index, (all, sole)) in counts
                .iter_mut()
                .enumerate()
                .filter(|(store_index, _)| meta.stores >> store_index & 1 == 1)
            {
                *all += 1;
                *sole += u64::from(
                    snapshot
                        .verified(&PageMeta { stores: meta.stores & !(1 << store_index), ..meta })
                        .stores
                        == 0,
                );
            }
        }
        counts
    }

    /// Moves every replica out of a store, which must then be removed from [`Self::stores`].
    pub fn drain(&self, store_index: usize, progress: &Progress) -> Result<()> {
        let (shared, started) = (&self.shared, std::time::Instant::now());
        let is_there = |meta: &PageMeta| meta.stores >> store_index & 1 == 1;
        shared.stores.set_draining(store_index, true);
        let drain = || {
            // Wait for the eviction in progress, which may still write to this store.
            let evictions = shared.state().evictions;
            while {
                let state = shared.state();
                state.evicting && state.evictions == evictions
            } {
                progress.sleep(Duration::from_millis(2))?;
            }
            let _guard = crate::lock(&shared.rewriting);
            let left = self.pages_per_store()[store_index].0 * PAGE as u64;
            progress.update(|job| job.bytes_left = left);
            let mut report = |pages| {
                progress.update(|job| {
                    let bytes = job.bytes_left.min((pages * PAGE) as u64);
                    (job.bytes_sent, job.bytes_left) =
                        (job.bytes_sent + bytes, job.bytes_left - bytes);
                    crate::progress::update_rate(job, started.elapsed());
                });
                progress.check()
            };
            while !shared.rewrite(
                &is_there,
                &|_, new| !is_there(new) && shared.stores.snapshot().plausible(new).stores > 0,
                &mut report,
            )? {
                progress.sleep(Duration::from_millis(10))?;
            }
            progress.commit()
        };
        drain().inspect_err(|_| shared.stores.set_draining(store_index, false))
    }
}
