//! Counts a page's replicas, given the stores' health at one moment.

use super::Health;
use crate::PageMeta;

/// More machines are better, and on as many machines more stores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ReplicaCount {
    pub machines: usize,
    pub stores: usize,
}

pub struct HealthSnapshot {
    pub health: Vec<Option<Health>>,
    pub replicas: usize,
    /// A bit for each store that is healthy, and for each whose replicas may be good.
    healthy: u32,
    plausible: u32,
    /// Those of `healthy` that have unverified replicas.
    checking: u32,
}

fn store_indexes(mut bits: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let store_index = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
        bits &= bits - 1;
        Some(store_index)
    })
}

impl HealthSnapshot {
    pub fn new(health: Vec<Option<Health>>, replicas: usize) -> Self {
        let mask_of = |predicate: fn(&Health) -> bool| {
            health.iter().rfold(0, |bits, health| {
                bits << 1 | u32::from(health.as_ref().is_some_and(predicate))
            })
        };
        let (healthy, plausible) =
            (mask_of(Health::is_healthy), mask_of(Health::may_have_replicas));
        let checking = healthy & mask_of(|health| health.unverified.is_some());
        Self { health, replicas, healthy, plausible, checking }
    }

    pub fn count(&self, stores: u32) -> ReplicaCount {
        let (mut left, mut machines) = (stores, 0);
        while let Some(store_index) = store_indexes(left).next() {
            left &= !(1 << store_index
                | self.health[store_index].as_ref().map_or(0, |health| health.neighbours));
            machines += 1;
        }
        ReplicaCount { machines, stores: stores.count_ones() as usize }
    }

    fn holders(meta: &PageMeta) -> u32 {
        if meta.is_unreadable { 0 } else { meta.stores }
    }

    /// The healthy stores whose replica is still to be verified.
    pub fn unverified(&self, meta: &PageMeta) -> u32 {
        let is_unverified = |&store_index: &usize| {
            self.health[store_index].iter().any(|health| !health.has_verified_replica(meta))
        };
        store_indexes(Self::holders(meta) & self.checking)
            .filter(is_unverified)
            .fold(0, |bits, store_index| bits | 1 << store_index)
    }

    /// The replicas that are known to be good.
    pub fn verified(&self, meta: &PageMeta) -> ReplicaCount {
        self.count(Self::holders(meta) & self.healthy & !self.unverified(meta))
    }

    /// The verified replicas, and those that are probably good.
    pub fn plausible(&self, meta: &PageMeta) -> ReplicaCount {
        self.count(Self::holders(meta) & self.plausible)
    }

    /// How many replicas could be made now.
    pub fn attainable(&self) -> ReplicaCount {
        let ReplicaCount { machines, stores } = self.count(self.healthy);
        ReplicaCount { machines: machines.min(self.replicas), stores: stores.min(self.replicas) }
    }

    /// Whether a resident page has enough verified replicas to be evicted without being sent again.
    pub fn has_enough_replicas(&self, meta: &PageMeta) -> bool {
        let copies = self.verified(meta);
        copies.stores > 0 && copies >= self.attainable()
    }

    /// While this value stays the same, so does the set of pages to re-replicate.
    pub fn summary(&self) -> impl PartialEq + use<> {
        (self.replicas, self.healthy, self.plausible, self.checking, self.count(self.healthy))
    }
}
