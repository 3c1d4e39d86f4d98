//! Finds out which copies the stores really have.
//!
//! ```text
//! verified --another instance, a missing copy, or many damaged ones--> unverified --all read back--> verified
//! ```
//!
//! The table says which instance of each store is verified, so that outlives the daemon. A copy that is
//! found bad is taken out of its page's stamp, which has the page re-replicated. Between such checks, a
//! slow scrub reads every copy in turn.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use yagura_api::peer::Verification;

use super::{Busy, Evictor, Pager, Shared, State};
use crate::stores::{BadCopy, Health, Unverified};
use crate::table::Status;
use crate::{MOST_STORES, PAGE, Result, Stamp};

const BATCH: usize = 128;
/// So many damaged copies are no longer single accidents.
const MANY: u64 = 8;
/// The scrub reads 1 MiB a second from each store, or as much more as it takes to get round in this time.
const SCRUB_PAGES: u64 = 256;
const SCRUB_ROUND: Duration = Duration::from_secs(6 * 3600);

/// How many remote pages are in which condition.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    /// With verified copies on too few machines.
    pub short: u64,
    pub unverified: u64,
    pub unreadable: u64,
}

impl Shared {
    /// In the table first: a crash must not make them count again.
    fn doubt(&self, place: usize, health: &mut Health, unverified: Unverified) {
        self.table.verified_instance(place).store(0, Relaxed);
        (health.unverified, health.damaged_copies) = (Some(unverified), 0);
    }

    /// Notices stores that have restarted, or have lost the VM's space.
    pub(super) fn probe(&self, evictor: &Evictor) {
        for (place, instance) in self.stores.probe().into_iter().enumerate() {
            let Some(id) = instance else { continue };
            let needs_space = self.stores.with_health(place, |name, health| {
                if health.has_lost_space && health.unverified != Some(Unverified::ALL) {
                    tracing::warn!(store = name, "a store has lost this VM's pages");
                    self.doubt(place, health, Unverified::ALL);
                }
                health.has_lost_space
            });
            // While the pages are not ours alone, the other host may have had the space deleted.
            if needs_space == Some(true) {
                self.table.verified_instance(place).store(0, Relaxed);
                if self.state().mender().is_none() || !self.stores.make_space(place) {
                    continue;
                }
            }
            self.stores.with_health(place, |name, health| {
                match self.table.verified_instance(place).load(Relaxed) {
                    verified if verified == id.get() => health.unverified = None,
                    _ if health.unverified.is_some_and(|its| its.instance == instance) => {}
                    _ => {
                        tracing::info!(store = name, "checking a store's copies");
                        let below_version = evictor.writer.next_version();
                        self.doubt(
                            place,
                            health,
                            Unverified { from_page: 0, below_version, instance },
                        );
                    }
                }
            });
        }
    }

    /// Stops counting these copies, unless their pages have moved on to other versions.
    pub(super) fn write_off(&self, state: &mut State, bad: &[BadCopy]) {
        for &BadCopy { place, page, version, is_missing } in bad {
            let is_counted = |stamp: &Stamp| {
                stamp.version == version && stamp.stores >> place & 1 == 1 && !stamp.is_unreadable
            };
            let Some(stamp) = self.table.stamp(page).filter(is_counted) else { continue };
            self.stores.with_health(place, |name, health| {
                health.is_suspect |= !is_missing;
                if !health.unverified.is_some_and(|unverified| unverified.covers(&stamp)) {
                    tracing::warn!(
                        store = name,
                        page,
                        is_missing,
                        "a store's copy of a page is bad"
                    );
                    health.damaged_copies += 1;
                    if is_missing || health.damaged_copies >= MANY {
                        self.doubt(place, health, Unverified::ALL);
                    }
                }
            });
            // The last place is kept, since the copy may come back there.
            self.table.set_copies(&match stamp.stores & !(1 << place) {
                0 => Stamp { is_unreadable: true, ..stamp },
                stores => Stamp { stores, ..stamp },
            });
            self.table.bad_copies().fetch_add(1, Relaxed);
            self.stores.note_shortfall();
            state.keep(page);
            // A migration may have handed its stamp over.
            state.log.iter_mut().for_each(|log| log.add(page));
        }
    }

    /// The stamps of the next few pages from `first` on that are `wanted`, and the page after those.
    /// It ends early at a page that is being evicted, whose new copies the table does not show yet.
    fn next_stamps(&self, first: u64, wanted: impl Fn(&Stamp) -> bool) -> (Vec<Stamp>, u64) {
        const MOST_LOOKS: usize = 64 * BATCH;
        let (mut stamps, state) = (Vec::new(), self.state());
        for (looks, page) in self.table.used_from(first).enumerate() {
            if stamps.len() == BATCH
                || looks == MOST_LOOKS
                || state.busy.get(&page) == Some(&Busy::Leaving)
            {
                return (stamps, page);
            }
            stamps.extend(self.table.stamp(page).filter(&wanted));
        }
        (stamps, self.table.pages())
    }

    /// Reads back one store's copies of these pages.
    fn check(&self, place: usize, stamps: &[Stamp], buffer: &mut Vec<u8>) -> Result<()> {
        buffer.resize(stamps.len() * PAGE, 0);
        let bad = self.stores.check(place, &self.keys, stamps, buffer)?;
        self.write_off(&mut self.state(), &bad);
        Ok(())
    }

    /// Checks unverified copies, for about so long. Returns whether it could go on at once.
    pub(super) fn verify(&self, time: Duration, buffer: &mut Vec<u8>) -> bool {
        let (started, mut has_more) = (Instant::now(), true);
        while has_more && started.elapsed() < time && self.state().mender().is_some() {
            has_more = false;
            for (place, health) in self.stores.census().health.iter().enumerate() {
                let unverified = health
                    .as_ref()
                    .filter(|health| health.is_sound())
                    .and_then(|health| health.unverified);
                let Some(before @ Unverified { instance: Some(instance), .. }) = unverified else {
                    continue;
                };
                let is_due = |stamp: &Stamp| stamp.stores >> place & 1 == 1 && before.covers(stamp);
                let (stamps, from_page) = self.next_stamps(before.from_page, is_due);
                if from_page == before.from_page {
                    std::thread::sleep(Duration::from_millis(1));
                }
                if self.check(place, &stamps, buffer).is_err() {
                    continue;
                }
                self.stores.with_health(place, |name, health| {
                    if health.unverified != Some(before) {
                        return;
                    }
                    if from_page < self.table.pages() {
                        (health.unverified, has_more) =
                            (Some(Unverified { from_page, ..before }), true);
                    } else {
                        tracing::info!(store = name, "a store's copies are checked");
                        self.table.verified_instance(place).store(instance.get(), Relaxed);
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
        while left > 0 && self.state().mender().is_some() {
            let (first, census) = (self.table.scrub_page().load(Relaxed), self.stores.census());
            let (stamps, next) = self.next_stamps(first, |_| true);
            for (place, health) in census.health.iter().enumerate() {
                let is_due = |stamp: &&Stamp| {
                    stamp.stores >> place & 1 == 1
                        && health.iter().any(|health| health.vouches_for(stamp))
                };
                let _ = self.check(
                    place,
                    &Vec::from_iter(stamps.iter().filter(is_due).copied()),
                    buffer,
                );
            }
            self.table.scrub_page().store(next % self.table.pages(), Relaxed);
            left = if next == first || next == self.table.pages() {
                0
            } else {
                left.saturating_sub(stamps.len() as u64)
            };
        }
    }

    pub(super) fn remote_stamps(&self) -> impl Iterator<Item = Stamp> {
        let remote = self.table.used().filter(|&page| self.table.status(page) == Status::Remote);
        remote.filter_map(|page| self.table.stamp(page))
    }

    pub(super) fn count_copies(&self) {
        let (census, mut tally) = (self.stores.census(), Tally::default());
        for stamp in self.remote_stamps() {
            tally.short += u64::from(census.verified(&stamp).machines < census.replicas);
            tally.unverified += u64::from(census.unverified(&stamp) != 0);
            tally.unreadable += u64::from(stamp.is_unreadable);
        }
        self.state().tally = Some(tally);
    }
}

impl Pager {
    /// Takes over what the source of a migration knew. It counts once the stores have answered here.
    pub fn set_verification(&self, known: &Verification) {
        let table = &self.shared.table;
        for (place, &instance) in known.instances.iter().take(MOST_STORES).enumerate() {
            table.verified_instance(place).store(instance, Relaxed);
        }
        table.scrub_page().store(known.scrub_page % table.pages(), Relaxed);
        table.bad_copies().store(known.bad_copies, Relaxed);
    }
}
