//! One VM's stores, used as one: each page goes to several, and is read from any that has it right.

mod bin;
mod census;
mod member;
mod read;

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use yagura_page_store::{self as store, Key, Store};

pub(crate) use self::census::Census;
use self::member::Member;
pub(crate) use self::member::{Health, Unverified};
pub(crate) use self::read::BadCopy;
use crate::{Error, Result, Stamp, lock};

/// A stamp has a bit for each.
pub const MOST_STORES: usize = 32;

/// A store, with its name.
pub type Named = (String, Arc<dyn Store>);

/// A store's place in the list never changes, since stamps refer to it. One that was drained leaves a gap.
type Members = Arc<[Option<Arc<Member>>]>;

pub struct Stores {
    space: String,
    members: Mutex<Members>,
    replicas: AtomicUsize,
    turn: AtomicUsize,
    /// How often pages got fewer copies than they should, or lost one.
    shortfalls: AtomicUsize,
    /// Whether stores on one machine count as separate, as in the lab.
    ignores_machines: bool,
}

/// A member, in the order in which to try it.
struct Candidate {
    is_preferred: bool,
    place: usize,
    member: Arc<Member>,
}

impl Candidate {
    fn bit(&self) -> u32 {
        1 << self.place
    }
}

fn keys<'a>(stamps: impl IntoIterator<Item = &'a Stamp>) -> Vec<Key> {
    stamps.into_iter().map(|stamp| Key { page: stamp.number, version: stamp.version }).collect()
}

impl Stores {
    pub fn new(space: &str, members: Vec<Option<Named>>, replicas: u32) -> Result<Self> {
        let start = |named: Option<Named>| {
            named.map(|(name, store)| Member::new(space, name, store)).transpose()
        };
        let members = Mutex::new(members.into_iter().map(start).collect::<Result<_>>()?);
        let (turn, shortfalls) = Default::default();
        Ok(Self {
            space: space.into(),
            members,
            replicas: (replicas as usize).into(),
            turn,
            shortfalls,
            ignores_machines: false,
        })
    }

    pub fn ignoring_machines(self, ignores_machines: bool) -> Self {
        Self { ignores_machines, ..self }
    }

    fn members(&self) -> Members {
        lock(&self.members).clone()
    }

    /// Puts a store in a place, or takes it out. No stamp may refer to one that goes.
    pub fn set(&self, place: usize, named: Option<Named>) -> Result<()> {
        let member =
            named.map(|(name, store)| Member::new(&self.space, name, store)).transpose()?;
        let mut members = lock(&self.members);
        let mut all = members.to_vec();
        all.resize(all.len().max(place + 1), None);
        all[place] = member;
        *members = all.into();
        Ok(())
    }

    pub fn set_replicas(&self, replicas: u32) {
        self.replicas.store(replicas as usize, Relaxed);
    }

    pub(crate) fn replicas(&self) -> usize {
        self.replicas.load(Relaxed)
    }

    pub(crate) fn shortfalls(&self) -> usize {
        self.shortfalls.load(Relaxed)
    }

    pub(crate) fn note_shortfall(&self) {
        self.shortfalls.fetch_add(1, Relaxed);
    }

    pub(crate) fn set_draining(&self, place: usize, is_draining: bool) {
        self.with_health(place, |_, health| health.is_draining = is_draining);
    }

    /// Looks at a store's health, or changes it.
    pub(crate) fn with_health<T>(
        &self,
        place: usize,
        work: impl FnOnce(&str, &mut Health) -> T,
    ) -> Option<T> {
        let member = self.members().get(place)?.clone()?;
        Some(work(&member.name, &mut member.health()))
    }

    pub(crate) fn census(&self) -> Census {
        let health =
            self.members().iter().map(|member| Some(member.as_ref()?.health().clone())).collect();
        Census::new(health, self.replicas())
    }

    /// What is wrong with each, in words.
    pub fn problems(&self) -> Vec<String> {
        let mut problems: Vec<_> =
            self.members().iter().flatten().filter_map(|member| member.problem()).collect();
        problems.extend(self.shared_machine().filter(|_| self.machines(None) < self.replicas()));
        problems
    }

    /// Names two stores that are known to be on one machine.
    pub fn shared_machine(&self) -> Option<String> {
        let members = self.members();
        members.iter().flatten().find_map(|member| {
            let other =
                members.get(member.health().neighbours.trailing_zeros() as usize)?.as_ref()?;
            Some(format!(
                "stores {} and {} are on one machine, so their copies count as one",
                member.name, other.name
            ))
        })
    }

    /// On how many machines they are, as far as is known, leaving out the one in a place.
    pub fn machines(&self, without: Option<usize>) -> usize {
        let census = self.census();
        let others = (0..census.health.len())
            .filter(|&place| census.health[place].is_some() && Some(place) != without);
        census.count(others.fold(0, |bits, place| bits | 1 << place)).machines
    }

    fn find_neighbours(&self) {
        let members = self.members();
        let machine = |member: &Option<Arc<Member>>| {
            Some(member.as_ref()?.health().instance.clone()?.machine)
        };
        let machines: Vec<_> = members.iter().map(machine).collect();
        for (place, member) in members.iter().enumerate().filter(|_| !self.ignores_machines) {
            let Some((member, machine)) = member.as_ref().zip(machines[place].as_ref()) else {
                continue;
            };
            let shares =
                |other: &Option<_>| other.as_ref().is_some_and(|other| machine.overlaps(other));
            member.health().neighbours =
                machines.iter().rfold(0, |bits, other| bits << 1 | u32::from(shares(other)))
                    & !(1 << place);
        }
    }

    /// Asks each which instance it is, and on which machine. A gap has zero.
    pub fn identify(&self) -> Result<Vec<u64>> {
        let members = self.members();
        let instances = self.each(|place, store| {
            let instance = store.instance()?;
            members[place]
                .iter()
                .for_each(|member| member.health().instance = Some(instance.clone()));
            Ok(instance.id.get())
        });
        self.find_neighbours();
        instances
    }

    /// Finds out how each is. Returns the instance of each that answers.
    pub(crate) fn probe(&self) -> Vec<Option<NonZeroU64>> {
        let instances = self
            .members()
            .iter()
            .map(|member| Some(member.as_ref()?.probe(&self.space)?.id))
            .collect();
        self.find_neighbours();
        instances
    }

    /// Gives a store that has lost the space a new one. Returns whether that has worked.
    pub(crate) fn make_space(&self, place: usize) -> bool {
        let Some(member) = self.members().get(place).cloned().flatten() else { return false };
        let is_made = member.hasty.reserve(&self.space, 0).is_ok();
        member.health().has_lost_space &= !is_made;
        is_made
    }

    /// Fails if one from this place on has the space. To forget it there would take another's pages too.
    pub fn check_new(&self, first: usize) -> Result<()> {
        self.members().iter().skip(first).flatten().try_for_each(|member| self.check_is_new(member))
    }

    fn check_is_new(&self, member: &Member) -> Result<()> {
        match member.store.put(&self.space, &[], &[]) {
            Err(store::Error::Unknown) => Ok(()),
            Err(error) => Err(member.named(error)),
            Ok(()) => Err(Error::NotNew(member.name.clone())),
        }
    }

    /// Makes the space in each from this place on, with its share of pages set aside.
    pub fn open(&self, first: usize, share: impl Fn(usize) -> u64) -> Result<()> {
        for (place, member) in self.members().iter().enumerate().skip(first) {
            let Some(member) = member else { continue };
            self.check_is_new(member)?;
            member.store.reserve(&self.space, share(place)).map_err(|error| member.named(error))?;
        }
        Ok(())
    }

    fn each<T: Default>(
        &self,
        mut call: impl FnMut(usize, &dyn Store) -> store::Result<T>,
    ) -> Result<Vec<T>> {
        let named = |(place, member): (usize, &Option<Arc<Member>>)| match member {
            Some(member) => call(place, &*member.store).map_err(|error| member.named(error)),
            None => Ok(T::default()),
        };
        // All are tried, whatever becomes of the first.
        self.members().iter().enumerate().map(named).collect::<Vec<_>>().into_iter().collect()
    }

    /// How many pages each could take.
    pub fn room(&self) -> Result<Vec<u64>> {
        self.each(|_, store| store.room(&self.space))
    }

    /// Has each set its share of pages aside, and leaves those alone that have `None`.
    pub fn reserve(&self, share: impl Fn(usize) -> Option<u64>) -> Result<()> {
        self.each(|place, store| {
            share(place).map_or(Ok(()), |pages| store.reserve(&self.space, pages))
        })
        .map(drop)
    }

    /// Deletes what one writer stored.
    pub fn purge(&self, epoch: u32) -> Result<()> {
        self.each(|_, store| store.purge(&self.space, crate::versions_of(epoch))).map(drop)
    }

    pub fn forget(&self) -> Result<()> {
        self.each(|_, store| store.forget(&self.space)).map(drop)
    }

    /// The members that are `wanted`: the preferred ones first, and those in turn.
    fn in_order(&self, wanted: u32, is_preferred: impl Fn(&Health) -> bool) -> Vec<Candidate> {
        let ranked = |(place, member): (usize, &Option<Arc<Member>>)| {
            let member = member.clone().filter(|_| wanted >> place & 1 == 1)?;
            let is_preferred = is_preferred(&member.health());
            Some(Candidate { is_preferred, place, member })
        };
        let mut all: Vec<_> = self.members().iter().enumerate().filter_map(ranked).collect();
        if let count @ 2.. = all.len() {
            all.rotate_left(self.turn.fetch_add(1, Relaxed) % count);
            all.sort_by_key(|candidate| !candidate.is_preferred);
        }
        all
    }

    /// Gives sealed pages to as many stores as should have them, and notes which in their stamps. It fails
    /// unless those are on `least` machines.
    pub(crate) fn put(&self, stamps: &mut [Stamp], data: &[u8], least: usize) -> Result<()> {
        let (keys, all, replicas) =
            (keys(&*stamps), self.in_order(!0, Health::is_sound), self.replicas());
        let (mut takers, mut machines, mut tried, mut unsure, mut failure) = (0u32, 0, 0, 0, None);
        for pass in [Pass::NewMachines, Pass::AnyMachine, Pass::Patient] {
            for candidate @ Candidate { member, .. } in &all {
                let (bit, health) = (candidate.bit(), member.health().clone());
                let is_new = health.neighbours & takers == 0;
                let is_hasty = candidate.is_preferred && all.len() > 1 && tried & bit == 0;
                let (is_wanted, store) = match pass {
                    Pass::NewMachines => (is_hasty && is_new && machines < replicas, &member.hasty),
                    Pass::AnyMachine => {
                        (is_hasty && (takers.count_ones() as usize) < replicas, &member.hasty)
                    }
                    // Waiting loses nothing, and a page that only a damaging store has may be lost.
                    Pass::Patient => (
                        is_new && machines < least && !(health.is_draining || health.damages_pages),
                        &member.store,
                    ),
                };
                if !is_wanted || takers & bit != 0 {
                    continue;
                }
                tried |= bit;
                match member.note(store.put(&self.space, &keys, data)) {
                    Ok(()) => (takers, machines) = (takers | bit, machines + usize::from(is_new)),
                    Err(error) => {
                        // It may have taken them all the same.
                        if matches!(error, Error::Store(_, store::Error::Unreachable(_))) {
                            unsure |= bit;
                        }
                        failure = Some(error);
                    }
                }
            }
        }
        let is_enough = machines >= least;
        if let unwanted @ 1.. = if is_enough { unsure & !takers } else { unsure | takers } {
            self.delete(stamps, |_| unwanted);
        }
        if !is_enough {
            return Err(failure.unwrap_or_else(|| self.none_is_sound()));
        }
        stamps.iter_mut().for_each(|stamp| stamp.stores = takers);
        self.shortfalls.fetch_add(usize::from(machines < replicas), Relaxed);
        Ok(())
    }

    pub(crate) fn none_is_sound(&self) -> Error {
        Error::NoSoundStore(self.problems())
    }

    /// Deletes every copy of some versions, in the background.
    pub(crate) fn discard(&self, stamps: Vec<Stamp>) {
        // One that has too few may have left a bad copy behind.
        let replicas = self.replicas() as u32;
        self.delete(
            &stamps,
            |stamp| if stamp.stores.count_ones() < replicas { !0 } else { stamp.stores },
        );
    }

    fn delete(&self, stamps: &[Stamp], holders: impl Fn(&Stamp) -> u32) {
        if stamps.is_empty() {
            return;
        }
        for (place, member) in self.members().iter().enumerate() {
            let keys = keys(stamps.iter().filter(|stamp| holders(stamp) >> place & 1 == 1));
            if let Some(member) = member.as_ref().filter(|_| !keys.is_empty()) {
                member.bin.add(keys);
            }
        }
    }
}

/// A put's rounds over the stores.
#[derive(Clone, Copy)]
enum Pass {
    NewMachines,
    /// Two copies on one machine still outlast a store's own failure.
    AnyMachine,
    /// With the full timeout, and to stores that have failed before.
    Patient,
}
