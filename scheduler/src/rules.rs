//! The policies that need no script. Each reads the context once a quantum, and returns the sets to hold.

use std::time::Duration;

use crate::context::{PolicyContext, SetMask};

/// For how long a capped set can save up its unused limit, and a sleeping group its unused share.
const MAX_CREDIT: Duration = Duration::from_millis(100);

/// By how many quanta a group must be ahead to be held. Each hold costs its guest some time.
const HOLD_LEAD_QUANTA: f64 = 5.0;

/// Exceeded by more than `ns` within the last `quanta` quanta.
#[derive(Clone, Copy)]
pub struct Threshold {
    pub quanta: usize,
    pub ns: u64,
}

pub struct Group {
    pub set: usize,
    pub weight: f64,
    /// Its CPU time, divided by its weight.
    pub progress: f64,
    pub is_ahead: bool,
}

pub enum Rule {
    /// Each set is held while those before it are busy. Idle time is the case of two.
    Priority {
        order: Vec<usize>,
        busy: Threshold,
    },
    Share(Vec<Group>),
    /// `limit` is in cores.
    Cap {
        set: usize,
        limit: f64,
        credit_ns: f64,
    },
    Yield {
        set: usize,
        to: usize,
        waiting: Threshold,
    },
}

/// For how many quanta a group that does not run still counts as wanting to.
pub fn share_window(context: &PolicyContext) -> usize {
    (2 * MAX_CREDIT).div_duration_f64(context.quantum).ceil().max(2.0) as usize
}

impl Rule {
    /// How many quanta may pass between two decisions without making the rule react late.
    pub fn longest_interval(&self) -> usize {
        match self {
            Self::Priority { busy: window, .. } | Self::Yield { waiting: window, .. } => {
                window.quanta / 2
            }
            // They make up for what was used in between.
            Self::Share(_) | Self::Cap { .. } => usize::MAX,
        }
    }

    /// `elapsed` is the time since the last decision.
    pub fn decide(&mut self, context: &PolicyContext, elapsed: Duration) -> SetMask {
        let used = |set| context.newly_used_ns(set) as f64;
        match self {
            Self::Priority { order, busy } => {
                let mut above = 0;
                order.iter().fold(0, |held, &set| {
                    let waits = above > busy.ns;
                    above += context.recent(set, busy.quanta).used_ns;
                    held | SetMask::from(waits) << set
                })
            }
            Self::Cap { set, limit, credit_ns } => {
                let max = *limit * MAX_CREDIT.max(context.quantum).as_nanos() as f64;
                // Debts from the autonomous mode, or from a guest that did not obey, are not kept for ever.
                *credit_ns =
                    (*credit_ns + *limit * elapsed.as_nanos() as f64 - used(*set)).clamp(-1e9, max);
                SetMask::from(*credit_ns < 0.0) << *set
            }
            Self::Yield { set, to, waiting } => {
                SetMask::from(context.recent(*to, waiting.quanta).waited_ns > waiting.ns) << *set
            }
            Self::Share(groups) => {
                groups
                    .iter_mut()
                    .for_each(|group| group.progress += used(group.set) / group.weight);
                // A group that sleeps, or that something else keeps from running, delays no other.
                let contenders = groups.iter().filter(|group| {
                    let has_run = context.recent(group.set, share_window(context)).used_ns > 0;
                    context.sets[group.set].runnable > 0 && (group.is_ahead || has_run)
                });
                let Some(least) = contenders.map(|group| group.progress).reduce(f64::min) else {
                    groups.iter_mut().for_each(|group| group.is_ahead = false);
                    return 0;
                };
                let (max_credit, quantum) =
                    (MAX_CREDIT.as_nanos() as f64, context.quantum.as_nanos() as f64);
                groups.iter_mut().fold(0, |held, group| {
                    let lead_ns = ((group.progress - least) * group.weight).clamp(-max_credit, 1e9);
                    group.progress = lead_ns / group.weight;
                    group.is_ahead =
                        lead_ns > if group.is_ahead { 0.0 } else { HOLD_LEAD_QUANTA * quantum };
                    held | SetMask::from(group.is_ahead) << group.set
                })
            }
        }
    }
}
