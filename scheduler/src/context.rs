//! What a policy sees and decides: sets, their recent use, and which of them to hold.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::selector::Selector;

/// A bit for each set.
pub type SetMask = u64;

pub const QUANTUM_RANGE: RangeInclusive<Duration> =
    Duration::from_millis(1)..=Duration::from_secs(1);
pub const MAX_PERIOD: usize = 60_000;

#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub used_ns: u64,
    /// How long the vCPUs of the VMs that the set covers waited for a host CPU.
    pub waited_ns: u64,
}

pub struct ProcessSet {
    pub selector: Selector,
    /// A process in any of these sets is excluded from this one.
    pub except: SetMask,
    pub totals: Totals,
    /// The totals at the last decision.
    decided: Totals,
    /// The totals at the start of each recent quantum, the latest first.
    history: VecDeque<Totals>,
    /// How many of its processes wanted a CPU when they last ran.
    pub runnable: usize,
}

pub struct PolicyContext {
    pub sets: Vec<ProcessSet>,
    pub held: SetMask,
    pub quantum: Duration,
    /// How many quanta are remembered.
    pub period: usize,
    pub max_hold: Duration,
    /// The share of the time in which the policy holds nothing.
    pub autonomous: f64,
}

impl Default for PolicyContext {
    fn default() -> Self {
        let (quantum, max_hold) = (Duration::from_millis(10), Duration::from_secs(10));
        Self { sets: Vec::new(), held: 0, quantum, period: 1, max_hold, autonomous: 0.0 }
    }
}

pub fn set_indices(mut sets: SetMask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let set = (sets != 0).then(|| sets.trailing_zeros() as usize)?;
        sets &= sets - 1;
        Some(set)
    })
}

impl PolicyContext {
    /// Adds a set, or finds an equal one, and returns its index. The sets in `except` must already exist.
    pub fn add(&mut self, selector: Selector, except: SetMask) -> Result<usize, String> {
        if let Some(known) =
            self.sets.iter().position(|set| set.selector == selector && set.except == except)
        {
            return Ok(known);
        }
        if self.sets.len() == SetMask::BITS as usize {
            return Err(format!("a policy can have at most {} sets of processes", SetMask::BITS));
        }
        self.sets.push(ProcessSet {
            selector,
            except,
            totals: Totals::default(),
            decided: Totals::default(),
            history: VecDeque::new(),
            runnable: 0,
        });
        Ok(self.sets.len() - 1)
    }

    pub fn set_quantum(&mut self, quantum: Duration) -> Result<(), String> {
        QUANTUM_RANGE
            .contains(&quantum)
            .then(|| self.quantum = quantum)
            .ok_or("the quantum must be between 1ms and 1s".into())
    }

    /// Comes before the totals are brought up to date.
    pub fn start_reading(&mut self) {
        self.sets.iter_mut().for_each(|set| set.decided = set.totals);
    }

    /// Spreads what has been read evenly over the quanta since the last decision.
    pub fn end_reading(&mut self, quanta: u32) {
        for ProcessSet { totals, decided, history, .. } in &mut self.sets {
            for quantum in 0..quanta {
                let between = |then: u64, now: u64| {
                    then + (now - then) / u64::from(quanta) * u64::from(quantum)
                };
                history.push_front(Totals {
                    used_ns: between(decided.used_ns, totals.used_ns),
                    waited_ns: between(decided.waited_ns, totals.waited_ns),
                });
            }
            history.truncate(self.period);
        }
    }

    /// The CPU time that a set has used since the last decision.
    pub fn newly_used_ns(&self, set: usize) -> u64 {
        self.sets[set].totals.used_ns - self.sets[set].decided.used_ns
    }

    /// What a set has used in the last quanta, of which there must be at least one.
    pub fn recent(&self, set: usize, quanta: usize) -> Totals {
        let ProcessSet { totals, history, .. } = &self.sets[set];
        let then = history.get(quanta - 1).or(history.back()).unwrap_or(totals);
        Totals {
            used_ns: totals.used_ns - then.used_ns,
            waited_ns: totals.waited_ns - then.waited_ns,
        }
    }
}
