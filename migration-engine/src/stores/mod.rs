//! One VM's stores, used as one: each page is written to several, and read from any that has it
//! intact.

mod delete_queue;
mod member;
mod read;
mod snapshot;

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use yagura_page_store::{self as store, Key, Store};

use self::member::Member;
pub(crate) use self::member::{Health, Unverified};
pub(crate) use self::read::BadReplica;
pub(crate) use self::snapshot::HealthSnapshot;
use crate::{Error, PageMeta, Result, lock};

/// A page's metadata has a bit for each store.
pub const MAX_STORES: usize = 32;

/// A store and its name.
pub type NamedStore = (String, Arc<dyn Store>);

/// A store's index in the list never changes, since page metadata refers to it. A drained store
/// leaves a gap.
type Members = Arc<[Option<Arc<Member>>]>;

pub struct Stores {
    space: String,
    members: Mutex<Members>,
    replicas: AtomicUsize,
    turn: AtomicUsize,
    /// How often pages got fewer replicas than they should, or lost one.
    shortfalls: AtomicUsize,
    /// Whether stores on one machine count as separate, as in the lab.
    ignores_machines: bool,
}

/// A member, in the order in which to try it.
struct Candidate {
    is_preferred: bool,
    store_index: usize,
    member: Arc<Member>,
}

impl Candidate {
    fn bit(&self) -> u32 {
        1 << self.store_index
    }
}

fn keys<'a>(metas: impl IntoIterator<Item = &'a PageMeta>) -> Vec<Key> {
    metas.into_iter().map(|meta| Key { page: meta.number, version: meta.version }).collect()
}

impl Stores {
    pub fn new(space: &str, members: Vec<Option<NamedStore>>, replicas: u32) -> Result<Self> {
        let start = |named: Option<NamedStore>| {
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

    /// Sets or removes the store at an index. No page's metadata may refer to a store that is
    /// removed.
    pub fn set(&self, store_index: usize, named: Option<NamedStore>) -> Result<()> {
        let member =
            named.map(|(name, store)| Member::new(&self.space, name, store)).transpose()?;
        let mut members = lock(&self.members);
        let mut all = members.to_vec();
        all.resize(all.len().max(store_index + 1), None);
        all[store_index] = member;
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

    pub(crate) fn record_shortfall(&self) {
        self.shortfalls.fetch_add(1, Relaxed);
    }

    pub(crate) fn set_draining(&self, store_index: usize, is_draining: bool) {
        self.with_health(store_index, |_, health| health.is_draining = is_draining);
    }

    /// Looks at a store's health, or changes it.
    pub(crate) fn with_health<T>(
        &self,
        store_index: usize,
        work: impl FnOnce(&str, &mut Health) -> T,
    ) -> Option<T> {
        let member = self.members().get(store_index)?.clone()?;
        Some(work(&member.name, &mut member.health()))
    }

    pub(crate) fn snapshot(&self) -> HealthSnapshot {
        let health =
            self.members().iter().map(|member| Some(member.as_ref()?.health().clone())).collect();
        HealthSnapshot::new(health, self.replicas())
    }

    /// Describes what is wrong with each store.
    pub fn problems(&self) -> Vec<String> {
        let mut problems: Vec<_> =
            self.members().iter().flatten().filter_map(|member| member.problem()).collect();
        let shared = self.shared_machine().filter(|_| self.machines(None) < self.replicas());
        problems.extend(
            shared.map(|why| {
                format!("{why}. Add a store on another machine with `yagura store add`")
            }),
        );
        problems
    }

    /// Names two stores that are known to be on one machine.
    pub fn shared_machine(&self) -> Option<String> {
        let members = self.members();
        members.iter().flatten().find_map(|member| {
            let other =
                members.get(member.health().neighbours.trailing_zeros() as usize)?.as_ref()?;
            Some(format!(
                "stores {} and {} are on one machine, so their replicas count as one",
                member.name, other.name
            ))
        })
    }

    /// How many machines the stores are on, as far as is known, leaving out the store at index
    /// `without`.
    pub fn machines(&self, without: Option<usize>) -> usize {
        let snapshot = self.snapshot();
        let others = (0..snapshot.health.len()).filter(|&store_index| {
            snapshot.health[store_index].is_some() && Some(store_index) != without
        });
        snapshot.count(others.fold(0, |bits, store_index| bits | 1 << store_index)).machines
    }

    fn find_neighbours(&self) {
        let members = self.members();
        let machine = |member: &Option<Arc<Member>>| {
            Some(member.as_ref()?.health().instance.clone()?.machine)
        };
        let machines: Vec<_> = members.iter().map(machine).collect();
        for (store_index, member) in members.iter().enumerate().filter(|_| !self.ignores_machines) {
            let Some((member, machine)) = member.as_ref().zip(machines[store_index].as_ref())
            else {
                continue;
            };
            let shares =
                |other: &Option<_>| other.as_ref().is_some_and(|other| machine.overlaps(other));
            member.health().neighbours =
                machines.iter().rfold(0, |bits, other| bits << 1 | u32::from(shares(other)))
                    & !(1 << store_index);
        }
    }

    /// Asks each store for its instance and its machine. Returns the instance IDs, with zero for a
    /// gap.
    pub fn identify(&self) -> Result<Vec<u64>> {
        let members = self.members();
        let instances = self.each(|store_index, store| {
            let instance = store.instance()?;
            members[store_index]
                .iter()
                .for_each(|member| member.health().instance = Some(instance.clone()));
            Ok(instance.id.get())
        });
        self.find_neighbours();
        instances
    }

    /// Updates each store's health. Returns the instance of each store that answers.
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
    pub(crate) fn make_space(&self, store_index: usize) -> bool {
        let Some(member) = self.members().get(store_index).cloned().flatten() else { return false };
        let is_made = member.short_timeout_store.reserve(&self.space, 0).is_ok();
        member.health().has_lost_space &= !is_made;
        is_made
    }

    /// Fails if a store from index `first` on already has the space. Deleting the space there later
    /// would also delete the pages of a store that is in use.
    pub fn check_new(&self, first: usize) -> Result<()> {
        self.members().iter().skip(first).flatten().try_for_each(|member| self.check_is_new(member))
    }

    fn check_is_new(&self, member: &Member) -> Result<()> {
        match member.store.put(&self.space, &[], &[]) {
            Err(store::Error::Unknown) => Ok(()),
            Err(error) => Err(member.named(error)),
            Ok(()) => Err(Error::SpaceExists(member.name.clone())),
        }
    }

    /// Creates the space in each store from index `first` on, and reserves its share of pages.
    pub fn open(&self, first: usize, share: impl Fn(usize) -> u64) -> Result<()> {
        for (store_index, member) in self.members().iter().enumerate().skip(first) {
            let Some(member) = member else { continue };
            self.check_is_new(member)?;
            member
                .store
                .reserve(&self.space, share(store_index))
                .map_err(|error| member.named(error))?;
        }
        Ok(())
    }

    fn each<T: Default>(
        &self,
        mut call: impl FnMut(usize, &dyn Store) -> store::Result<T>,
    ) -> Result<Vec<T>> {
        let named = |(store_index, member): (usize, &Option<Arc<Member>>)| match member {
            Some(member) => call(store_index, &*member.store).map_err(|error| member.named(error)),
            None => Ok(T::default()),
        };
        // Every store is tried, even after an error.
        self.members().iter().enumerate().map(named).collect::<Vec<_>>().into_iter().collect()
    }

    /// How many pages each could take.
    pub fn room(&self) -> Result<Vec<u64>> {
        self.each(|_, store| store.room(&self.space))
    }

    /// Reserves each store's share of pages, and skips those whose share is `None`.
    pub fn reserve(&self, share: impl Fn(usize) -> Option<u64>) -> Result<()> {
        self.each(|store_index, store| {
            share(store_index).map_or(Ok(()), |pages| store.reserve(&self.space, pages))
        })
        .map(drop)
    }

    /// Deletes the pages that were stored in one epoch.
    pub fn purge(&self, epoch: u32) -> Result<()> {
        self.each(|_, store| store.purge(&self.space, crate::versions_of(epoch))).map(drop)
    }

    pub fn forget(&self) -> Result<()> {
        self.each(|_, store| store.forget(&self.space)).map(drop)
    }

    /// The members that are `wanted`, in round-robin order, with the preferred ones first.
    fn in_order(&self, wanted: u32, is_preferred: impl Fn(&Health) -> bool) -> Vec<Candidate> {
        let ranked = |(store_index, member): (usize, &Option<Arc<Member>>)| {
            let member = member.clone().filter(|_| wanted >> store_index & 1 == 1)?;
            let is_preferred = is_preferred(&member.health());
            Some(Candidate { is_preferred, store_index, member })
        };
        let mut all: Vec<_> = self.members().iter().enumerate().filter_map(ranked).collect();
        if let count @ 2.. = all.len() {
            all.rotate_left(self.turn.fetch_add(1, Relaxed) % count);
            all.sort_by_key(|candidate| !candidate.is_preferred);
        }
        all
    }

    /// Writes encrypted pages to as many stores as should have them, and records those stores in
    /// `metas`. Fails unless the stores are on at least `min_machines` machines.
    pub(crate) fn put(
        &self,
        metas: &mut [PageMeta],
        data: &[u8],
        min_machines: usize,
    ) -> Result<()> {
        let (keys, all, replicas) =
            (keys(&*metas), self.in_order(!0, Health::is_healthy), self.replicas());
        let (mut written, mut machines, mut tried, mut maybe_written, mut failure) =
            (0u32, 0, 0, 0, None);
        for pass in [Pass::NewMachines, Pass::AnyMachine, Pass::FullTimeout] {
            for candidate @ Candidate { member, .. } in &all {
                let (bit, health) = (candidate.bit(), member.health().clone());
                let is_new = health.neighbours & written == 0;
                let may_try_quickly = candidate.is_preferred && all.len() > 1 && tried & bit == 0;
                let (is_wanted, store) = match pass {
                    Pass::NewMachines => (
                        may_try_quickly && is_new && machines < replicas,
                        &member.short_timeout_store,
                    ),
                    Pass::AnyMachine => (
                        may_try_quickly && (written.count_ones() as usize) < replicas,
                        &member.short_timeout_store,
                    ),
                    // Waiting loses nothing, but a page whose only replica is in a store that
                    // corrupts pages may be lost.
                    Pass::FullTimeout => (
                        is_new
                            && machines < min_machines
                            && !(health.is_draining || health.damages_pages),
                        &member.store,
                    ),
                };
                if !is_wanted || written & bit != 0 {
                    continue;
                }
                tried |= bit;
                match member.record_outcome(store.put(&self.space, &keys, data)) {
                    Ok(()) => (written, machines) = (written | bit, machines + usize::from(is_new)),
                    Err(error) => {
                        // The store may have written the pages despite the error.
                        if matches!(error, Error::Store(_, store::Error::Unreachable(_))) {
                            maybe_written |= bit;
                        }
                        failure = Some(error);
                    }
                }
            }
        }
        let is_enough = machines >= min_machines;
        if let unwanted @ 1.. =
            if is_enough { maybe_written & !written } else { maybe_written | written }
        {
            self.delete(metas, |_| unwanted);
        }
        if !is_enough {
            return Err(failure.unwrap_or_else(|| self.no_healthy_store()));
        }
        metas.iter_mut().for_each(|meta| meta.stores = written);
        self.shortfalls.fetch_add(usize::from(machines < replicas), Relaxed);
        Ok(())
    }

    pub(crate) fn no_healthy_store(&self) -> Error {
        Error::NoHealthyStore(self.problems())
    }

    /// Deletes every replica of some versions, in the background.
    pub(crate) fn discard(&self, metas: Vec<PageMeta>) {
        // A page with too few replicas may have a bad one in a store that its metadata no longer
        // lists.
        let replicas = self.replicas() as u32;
        self.delete(
            &metas,
            |meta| if meta.stores.count_ones() < replicas { !0 } else { meta.stores },
        );
    }

    fn delete(&self, metas: &[PageMeta], holders: impl Fn(&PageMeta) -> u32) {
        if metas.is_empty() {
            return;
        }
        for (store_index, member) in self.members().iter().enumerate() {
            let keys = keys(metas.iter().filter(|meta| holders(meta) >> store_index & 1 == 1));
            if let Some(member) = member.as_ref().filter(|_| !keys.is_empty()) {
                member.delete_queue.add(keys);
            }
        }
    }
}

/// A put's rounds over the stores.
#[derive(Clone, Copy)]
enum Pass {
    NewMachines,
    /// Two replicas on one machine still survive the failure of one store process.
    AnyMachine,
    /// With the full timeout, and to stores that have failed before.
    FullTimeout,
}
