//! Decides which page stores the split VMs of an evacuation use, and what the stores may come to
//! hold for them. It does no I/O.

use std::collections::BTreeSet;

use yagura_guest_ram::PAGE;

use crate::features::migration::reservation;

#[derive(Clone, Copy)]
pub struct Store {
    pub free_pages: u64,
    /// The same number for all stores on one machine.
    pub machine: usize,
    /// Whether it runs on the host that is being emptied.
    pub is_local: bool,
    /// False if it is only for the VMs that use it already.
    pub is_offered: bool,
}

/// What a VM that is split already brings with it.
#[derive(Clone, Default)]
pub struct Existing {
    pub keep: u64,
    /// Its stores after the migration, and the pages that it has reserved or uses in each now.
    pub stores: Vec<(usize, u64)>,
    pub replicas: usize,
    pub gains_replicas: bool,
}

pub fn check_machines(all: &[Store], chosen: &[usize], replicas: usize) -> Result<(), String> {
    match chosen.iter().map(|&it| all[it].machine).collect::<BTreeSet<_>>().len() {
        0 => {
            Err("no page store is available. Add `stores` to the daemon's config, or pass --store"
                .into())
        }
        machines if machines < replicas => Err(format!(
            "{replicas} replicas of each page need stores on {replicas} machines, but the stores \
             are on only {machines}. Add a store on another machine, or pass --replicas {machines}"
        )),
        _ => Ok(()),
    }
}

/// The sets of stores that a newly split VM may get, the best first. The last has all that are
/// offered. `of_hosts` has the stores of each destination, the one with the least memory first.
pub fn choices(all: &[Store], of_hosts: &[&[usize]], replicas: usize) -> Vec<Vec<usize>> {
    let mut choices = Vec::new();
    for uses_local in [false, true] {
        for avoided in (0..=of_hosts.len()).rev().map(|count| of_hosts[..count].concat()) {
            let is_chosen = |at: &usize| {
                all[*at].is_offered && (uses_local || !all[*at].is_local) && !avoided.contains(at)
            };
            choices.push((0..all.len()).filter(is_chosen).collect::<Vec<_>>());
        }
    }
    let offered = choices.pop().unwrap_or_default();
    let mut seen = BTreeSet::from([offered.clone()]);
    choices.retain(|it| check_machines(all, it, replicas).is_ok() && seen.insert(it.clone()));
    choices.push(offered);
    choices
}

/// The stores' room, as the VMs of a plan take it.
pub struct Ledger<'a> {
    all: &'a [Store],
    free: Vec<u64>,
}

/// How many more bytes each store, by its index, may come to hold for one VM.
pub type Growth = Vec<(usize, u64)>;

impl<'a> Ledger<'a> {
    pub fn new(all: &'a [Store]) -> Self {
        Self { all, free: all.iter().map(|store| store.free_pages).collect() }
    }

    /// Takes room in the first of `choices` that has enough.
    pub fn split(
        &mut self,
        (memory, keep): (u64, u64),
        choices: &[Vec<usize>],
        replicas: usize,
    ) -> Result<Growth, String> {
        let mut outcome = Err(String::new());
        for chosen in choices {
            let stores: Vec<_> = chosen.iter().map(|&store| (store, 0)).collect();
            outcome = outcome.or_else(|_| self.take((memory, keep), &stores, replicas));
        }
        outcome
    }

    /// Takes what a VM needs beyond the room that it has.
    pub fn resplit(
        &mut self,
        (memory, keep): (u64, u64),
        old: &Existing,
    ) -> Result<Growth, String> {
        match keep < old.keep || old.gains_replicas {
            true => self.take((memory, keep), &old.stores, old.replicas.min(old.stores.len())),
            false => Ok(Growth::new()),
        }
    }

    fn take(
        &mut self,
        (memory, keep): (u64, u64),
        stores: &[(usize, u64)],
        replicas: usize,
    ) -> Result<Growth, String> {
        let pages = reservation::remote_pages(memory, keep);
        let room: Vec<_> =
            stores.iter().map(|&(it, own)| self.free[it].saturating_add(own)).collect();
        let shares = reservation::shares(pages, replicas, &room)
            .map_err(|why| format!("{why}. Add a store, or lower --replicas"))?;
        // Pages go to the stores in turn, whatever their shares, and a local store will be drained.
        let lasting = stores.iter().filter(|(it, _)| !self.all[*it].is_local).count().max(1);
        let even = pages.min((pages * replicas as u64).div_ceil(lasting as u64));
        let grow = |((&(store, own), share), room): ((&(usize, u64), u64), u64)| {
            self.free[store] -= share.saturating_sub(own);
            (store, share.max(even.min(room)).saturating_sub(own) * PAGE)
        };
        Ok(stores.iter().zip(shares).zip(room).map(grow).collect())
    }
}
