//! Finds out which page stores a split can use.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::num::NonZeroU64;
use std::thread;
use std::time::Duration;

use yagura_migration::MAX_STORES;
use yagura_page_store::Instance;

use crate::host::config::Config;
use crate::host::stores;

pub struct Answer {
    pub address: String,
    /// The most pages that could be reserved for the space that was asked about.
    pub room: u64,
    pub instance: Instance,
}

impl Answer {
    /// It blocks.
    pub fn of(
        config: &Config,
        address: &str,
        space: &str,
        timeout: Duration,
    ) -> Result<Self, String> {
        let (_, store) = stores::connect_one(config, address).map_err(|error| error.to_string())?;
        let store = store.with_timeout(timeout).unwrap_or(store);
        let answer = store.room(space).and_then(|room| {
            Ok(Self { address: address.into(), room, instance: store.instance()? })
        });
        answer.map_err(|error| error.to_string())
    }

    pub fn is_same_store(&self, other: &Self) -> bool {
        // Every store that reports no ID, as in release 0.1.0, gets the least one.
        let id = self.instance.id;
        self.address == other.address || id == other.instance.id && id != NonZeroU64::MIN
    }
}

/// In the order in which the stores were given.
pub struct Survey {
    /// Each store only once, and at most [`MAX_STORES`].
    pub usable: Vec<Answer>,
    /// The address of each store that did not answer, and why.
    pub failed: Vec<(String, String)>,
    is_lab: bool,
}

impl Survey {
    /// It blocks.
    pub fn of(config: &Config, addresses: &[String], timeout: Duration) -> Self {
        let answers = in_parallel(addresses, |it| Answer::of(config, it, "none", timeout));
        Self::from_answers(addresses.iter().cloned().zip(answers), config.lab)
    }

    fn from_answers(
        answers: impl Iterator<Item = (String, Result<Answer, String>)>,
        is_lab: bool,
    ) -> Self {
        let (mut usable, mut failed) = (Vec::<Answer>::new(), Vec::new());
        for (address, answer) in answers {
            match answer {
                Ok(answer) if usable.iter().any(|it| it.is_same_store(&answer)) => {}
                Ok(answer) => usable.push(answer),
                Err(why) => failed.push((address, why)),
            }
        }
        // The largest store of each machine comes before the second store of any.
        let mut order: Vec<_> = (0..usable.len()).collect();
        order.sort_by_key(|&at| Reverse(usable[at].room));
        let mut seen = BTreeSet::new();
        let (first, others): (Vec<_>, Vec<_>) =
            order.into_iter().partition(|&at| seen.insert(machine_of(&usable, at, is_lab)));
        let chosen: Vec<_> = first.into_iter().chain(others).take(MAX_STORES).collect();
        let usable = usable.into_iter().enumerate().filter(|(at, _)| chosen.contains(at));
        Self { usable: usable.map(|(_, answer)| answer).collect(), failed, is_lab }
    }

    /// How many machines the usable stores are on.
    pub fn machines(&self) -> usize {
        let numbers = (0..self.usable.len()).map(|at| machine_of(&self.usable, at, self.is_lab));
        numbers.collect::<BTreeSet<_>>().len()
    }
}

/// A number that is the same for all stores on one machine. In a lab, every store counts as a
/// machine of its own.
pub fn machine_of(all: &[Answer], at: usize, is_lab: bool) -> usize {
    let shares = |other: &Answer| other.instance.machine.overlaps(&all[at].instance.machine);
    all.iter().position(shares).filter(|_| !is_lab).unwrap_or(at)
}

pub fn not_used(config: &Config, address: &str, why: &str) -> String {
    format!("store {} is not used: {why}", config.store_name(address))
}

/// So that all peers that do not answer cost one timeout together.
pub fn in_parallel<T: Sync, R: Send>(all: &[T], ask: impl Fn(&T) -> R + Sync) -> Vec<R> {
    thread::scope(|scope| {
        let asking: Vec<_> = all.iter().map(|one| scope.spawn(|| ask(one))).collect();
        let join = |it: thread::ScopedJoinHandle<R>| {
            it.join().unwrap_or_else(|it| std::panic::resume_unwind(it))
        };
        asking.into_iter().map(join).collect()
    })
}

#[cfg(test)]
mod tests {
    use yagura_page_store::Machine;

    use super::*;

    /// The indexes of the usable stores, given each one's ID, room, and whether it is local.
    fn usable(stores: impl IntoIterator<Item = (u64, u64, bool)>) -> Vec<usize> {
        let answers = stores.into_iter().enumerate().map(|(at, (id, room, is_local))| {
            let machine = if is_local { Machine::local() } else { Machine::default() };
            let instance = Instance { id: id.try_into().unwrap(), machine };
            (at.to_string(), Ok(Answer { address: at.to_string(), room, instance }))
        });
        let survey = Survey::from_answers(answers, false);
        survey.usable.iter().map(|it| it.address.parse().unwrap()).collect()
    }

    #[test]
    fn a_store_with_two_addresses_is_used_once_but_stores_without_an_id_all_count() {
        assert_eq!(usable([7, 8, 7, 1, 1].map(|id| (id, 9, false))), [0, 1, 3, 4]);
    }

    #[test]
    fn of_too_many_stores_the_largest_on_the_most_machines_are_used() {
        let stores = (0..40).map(|at| (at + 2, at, at > 0));
        assert_eq!(usable(stores), [0].into_iter().chain(9..40).collect::<Vec<_>>());
    }
}
