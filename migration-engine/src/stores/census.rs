//! Counting a page's copies, given the stores' health at one moment.

use super::Health;
use crate::Stamp;

/// More machines are better, and on as many machines more stores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Copies {
    pub machines: usize,
    pub stores: usize,
}

pub struct Census {
    pub health: Vec<Option<Health>>,
    pub replicas: usize,
    /// A bit for each store that is sound, and for each whose copies may be good.
    sound: u32,
    plausible: u32,
    /// Those of `sound` that have unverified copies.
    checking: u32,
}

fn places(mut bits: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let place = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
        bits &= bits - 1;
        Some(place)
    })
}

impl Census {
    pub fn new(health: Vec<Option<Health>>, replicas: usize) -> Self {
        let those = |holds: fn(&Health) -> bool| {
            health
                .iter()
                .rfold(0, |bits, its| bits << 1 | u32::from(its.as_ref().is_some_and(holds)))
        };
        let (sound, plausible) = (those(Health::is_sound), those(Health::may_have_copies));
        let checking = sound & those(|health| health.unverified.is_some());
        Self { health, replicas, sound, plausible, checking }
    }

    pub fn count(&self, stores: u32) -> Copies {
        let (mut left, mut machines) = (stores, 0);
        while let Some(place) = places(left).next() {
            left &= !(1 << place | self.health[place].as_ref().map_or(0, |its| its.neighbours));
            machines += 1;
        }
        Copies { machines, stores: stores.count_ones() as usize }
    }

    fn holders(stamp: &Stamp) -> u32 {
        if stamp.is_unreadable { 0 } else { stamp.stores }
    }

    /// The sound stores whose copy is still to be checked.
    pub fn unverified(&self, stamp: &Stamp) -> u32 {
        let doubts = |&place: &usize| self.health[place].iter().any(|its| !its.vouches_for(stamp));
        places(Self::holders(stamp) & self.checking)
            .filter(doubts)
            .fold(0, |bits, place| bits | 1 << place)
    }

    /// The copies that are known to be good.
    pub fn verified(&self, stamp: &Stamp) -> Copies {
        self.count(Self::holders(stamp) & self.sound & !self.unverified(stamp))
    }

    /// Those, and the ones that will probably turn out to be.
    pub fn plausible(&self, stamp: &Stamp) -> Copies {
        self.count(Self::holders(stamp) & self.plausible)
    }

    /// How many copies could be made now.
    pub fn attainable(&self) -> Copies {
        let Copies { machines, stores } = self.count(self.sound);
        Copies { machines: machines.min(self.replicas), stores: stores.min(self.replicas) }
    }

    /// Whether a resident page may be dropped on the strength of its copies.
    pub fn suffices(&self, stamp: &Stamp) -> bool {
        let copies = self.verified(stamp);
        copies.stores > 0 && copies >= self.attainable()
    }

    /// While this stays the same, so does what there is to re-replicate.
    pub fn summary(&self) -> impl PartialEq + use<> {
        (self.replicas, self.sound, self.plausible, self.checking, self.count(self.sound))
    }
}
