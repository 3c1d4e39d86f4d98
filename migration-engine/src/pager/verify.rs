//! Verifies which replicas the stores really have.
//!
//! ```text
//! verified --another instance, a missing replica, or many damaged ones--> unverified --all read back--> verified
//! ```
//!
//! The table records which instance of each store is verified, so that survives a restart of the
//! daemon. A bad replica is removed from its page's metadata, which causes the page to be
//! re-replicated. Between such checks, a slow scrub reads every replica in turn.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use yagura_api::peer::Verification;

use super::{Busy, Evictor, Pager, Shared, State};
use crate::stores::{BadReplica, Health, Unverified};
use crate::table::Status;
use crate::{MAX_STORES, PAGE, PageMeta, Result};

const BATCH: usize = 128;
/// After this many damaged replicas, all of the store's replicas are verified again.
const MAX_DAMAGED_REPLICAS: u64 = 8;
/// The scrub reads 1 MiB a second from each store, or more if a full pass would take longer than
/// `SCRUB_ROUND`.
const SCRUB_PAGES: u64 = 256;
const SCRUB_ROUND: Duration = Duration::from_secs(6 * 3600);

/// How many remote pages are in which condition.
#[derive(Clone, Copy, Default)]
pub(super) struct ReplicaStats {
    /// With verified replicas on too few machines.
    pub under_replicated: u64,
    pub unverified: u64,
    pub unreadable: u64,
}

impl Shared {
    /// Updates the table first, so that the replicas do not count as verified again after a crash.
    fn mark_unverified(&self, store_index: usize, health: &mut Health, unverified: Unverified) {
        self.table.verified_instance(store_index).store(0, Relaxed);
        (health.unverified, health.damaged_replicas) = (Some(unverified), 0);
    }

    /// Notices stores that have restarted, or have lost the VM's space.
    pub(super) fn probe(&self, evictor: &Evictor) {
        for (store_index, instance) in self.stores.probe().into_iter().enumerate() {
            let Some(id) = instance else { continue };
            let needs_space = self.stores.with_health(store_index, |name, health| {
                if health.has_lost_space && health.unverified != Some(Unverified::ALL) {
                    tracing::warn!(
                        store = name,
                        "a store has lost this VM's pages. Check that it runs with its previous \
                         --dir and --save-dir"
                    );
                    self.mark_unverified(store_index, health, Unverified::ALL);
                }
                health.has_lost_space
            });
            // Unless this host alone owns the pages, the other host may have deleted the space on
            // purpose.
            if needs_space == Some(true) {
                self.table.verified_instance(store_index).store(0, Relaxed);
                if self.state().replication_evictor().is_none()
                    || !self.stores.make_space(store_index)
                {
                    continue;
                }
            }
            self.stores.with_health(store_index, |name, health| {
                match self.table.verified_instance(store_index).load(Relaxed) {
                    verified if verified == id.get() => health.unverified = None,
                    _ if health
                        .unverified
                        .is_some_and(|unverified| unverified.instance == instance) => {}
                    _ => {
                        tracing::info!(store = name, "verifying the replicas in a store");
                        let below_version = evictor.encryptor.next_version();
                        self.mark_unverified(
                            store_index,
                            health,
                            Unverified { from_page: 0, below_version, instance },
                        );
                    }
                }
            });
        }
    }

    /// Stops counting these replicas, unless their pages have newer versions by now.
    pub(super) fn record_bad_replicas(&self, state: &mut State, bad: &[BadReplica]) {
        for &BadReplica { store_index, page, version, is_missing } in bad {
            let is_counted = |meta: &PageMeta| {
                meta.version == version
                    && meta.stores >> store_index & 1 == 1
                    && !meta.is_unreadable
            };
            let Some(meta) = self.table.meta(page).filter(is_counted) else { continue };
            self.stores.with_health(store_index, |name, health| {
                health.is_suspect |= !is_missing;
                if !health.unverified.is_some_and(|unverified| unverified.covers(&meta)) {
                    tracing::warn!(
                        store = name,
                        page,
                        is_missing,
                        "a store's replica of a page is missing or damaged"
                    );
                    health.damaged_replicas += 1;
                    if is_missing || health.damaged_replicas >= MAX_DAMAGED_REPLICAS {
                        self.mark_unverified(store_index, health, Unverified::ALL);
                    }
                }
            });
            // The last store stays in the metadata, since it may get the replica back.
            self.table.set_replicas(&match meta.stores & !(1 << store_index) {
                0 => PageMeta { is_unreadable: true, ..meta },
                stores => PageMeta { stores, ..meta },
            });
            self.table.bad_copies().fetch_add(1, Relaxed);
            self.stores.record_shortfall();
            state.cancel_eviction(page);
            // A migration may have sent its metadata to the destination already.
            state.dirty_log.iter_mut().for_each(|dirty_log| dirty_log.add(page));
        }
    }

    /// The metadata of the next few `wanted` pages from `first` on, and the page after those. It
    /// ends early at a page that is being evicted, whose new replicas the table does not show yet.
    fn next_metas(&self, first: u64, wanted: impl Fn(&PageMeta) -> bool) -> (Vec<PageMeta>, u64) {
        const MAX_SCANNED: usize = 64 * BATCH;
        let (mut metas, state) = (Vec::new(), self.state());
        for (looks, page) in self.table.used_from(first).enumerate() {
            if metas.len() == BATCH
                || looks == MAX_SCANNED
                || state.busy.get(&page) == Some(&Busy::Evicting)
            {
                return (metas, page);
            }
            metas.extend(self.table.meta(page).filter(&wanted));
        }
        (metas, self.table.pages())
    }

    /// Reads back one store's replicas of these pages.
    fn check(&self, store_index: usize, metas: &[PageMeta], buffer: &mut Vec<u8>) -> Result<()> {
        buffer.resize(metas.len() * PAGE, 0);
        let bad = self.stores.check(store_index, &self.keys, metas, buffer)?;
        self.record_bad_replicas(&mut self.state(), &bad);
        Ok(())
    }

    /// Verifies unverified replicas for about `time`. Returns whether more work is ready.
    pub(super) fn verify(&self, time: Duration, buffer: &mut Vec<u8>) -> bool {
        let (started, mut has_more) = (Instant::now(), true);
        while has_more && started.elapsed() < time && self.state().replication_evictor().is_some() {
            has_more = false;
            for (store_index, health) in self.stores.snapshot().health.iter().enumerate() {
                let unverified = health
                    .as_ref()
                    .filter(|health| health.is_healthy())
                    .and_then(|health| health.unverified);
                let Some(before @ Unverified { instance: Some(instance), .. }) = unverified else {
                    continue;
                };
                let is_due =
                    |meta: &PageMeta| meta.stores >> store_index & 1 == 1 && before.covers(meta);
                let (metas, from_page) = self.next_metas(before.from_page, is_due);
                if from_page == before.from_page {
                    std::thread::sleep(Duration::from_millis(1));
                }
                if self.check(store_index, &metas, buffer).is_err() {
                    continue;
                }
                self.stores.with_health(store_index, |name, health| {
                    if health.unverified != Some(before) {
                        return;
                    }
                    if from_page < self.table.pages() {
                        (health.unverified, has_more) =
                            (Some(Unverified { from_page, ..before }), true);
                    } else {
                        tracing::info!(store = name, "finished verifying the replicas in a store");
                        self.table.verified_instance(store_index).store(instance.get(), Relaxed);
                        health.unverified = None;
                    }
                });
            }
        }
        has_more
    }

    /// One second's share of the scrub.
    pub(super) fn scrub(&self, buffer: &mut Vec<u8>) {
        let mut left = SCRUB_PAGES.max(self.state().remote / SCRUB_ROUND.as_secs());
        while left > 0 && self.state().replication_evictor().is_some() {
            let (first, snapshot) = (self.table.scrub_page().load(Relaxed), self.stores.snapshot());
            let (metas, next) = self.next_metas(first, |_| true);
            for (store_index, health) in snapshot.health.iter().enumerate() {
                let is_due = |meta: &&PageMeta| {
                    meta.stores >> store_index & 1 == 1
                        && health.iter().any(|health| health.has_verified_replica(meta))
                };
                let _ = self.check(
                    store_index,
                    &Vec::from_iter(metas.iter().filter(is_due).copied()),
                    buffer,
                );
            }
            self.table.scrub_page().store(next % self.table.pages(), Relaxed);
            left = if next == first || next == self.table.pages() {
                0
            } else {
                left.saturating_sub(metas.len() as u64)
            };
        }
    }

    pub(super) fn remote_metas(&self) -> impl Iterator<Item = PageMeta> {
        let remote = self.table.used().filter(|&page| self.table.status(page) == Status::Remote);
        remote.filter_map(|page| self.table.meta(page))
    }

    pub(super) fn count_replicas(&self) {
        let (snapshot, mut replica_stats) = (self.stores.snapshot(), ReplicaStats::default());
        for meta in self.remote_metas() {
            replica_stats.under_replicated +=
                u64::from(snapshot.verified(&meta).machines < snapshot.replicas);
            replica_stats.unverified += u64::from(snapshot.unverified(&meta) != 0);
            replica_stats.unreadable += u64::from(meta.is_unreadable);
        }
        self.state().replica_stats = Some(replica_stats);
    }
}

impl Pager {
    /// Takes over the source's verification state. It takes effect once the stores have answered
    /// this host.
    pub fn set_verification(&self, known: &Verification) {
        let table = &self.shared.table;
        for (store_index, &instance) in known.instances.iter().take(MAX_STORES).enumerate() {
            table.verified_instance(store_index).store(instance, Relaxed);
        }
        table.scrub_page().store(known.scrub_page % table.pages(), Relaxed);
        table.bad_copies().store(known.bad_copies, Relaxed);
    }
}
