//! Changes a pager's budget while the guest runs.
//!
//! A fault waits while the VM is over its budget. So a budget is lowered in steps that follow
//! eviction, and the guest never waits for more than a batch or two.

use std::sync::PoisonError;
use std::time::{Duration, Instant};

use yagura_config::Size;

use super::{Budget, Pager, Shared, State};
use crate::{Error, PAGE, Progress, Result};

/// How long a guest that faults pages in as fast as they are evicted can delay a step.
const STEP_INTERVAL: Duration = Duration::from_millis(50);
/// How long eviction may make no progress.
const TIMEOUT: Duration = Duration::from_secs(60);
/// The same once eviction has failed. It is short, since the guest may be stalled meanwhile.
const FAILURE_TIMEOUT: Duration = Duration::from_secs(2);

impl Budget {
    /// The next budget on the way down to `target`, if one is due.
    fn step_towards(self, target: Self, occupied: u64, is_overdue: bool) -> Option<Self> {
        let pages = match is_overdue && occupied <= self.full() {
            true => self.full().min(occupied + 2 * self.batch),
            false => occupied + 2 * self.batch,
        };
        let pages = pages.max(target.max_pages);
        (pages < self.max_pages).then(|| Self::new(pages * PAGE as u64))
    }
}

impl Shared {
    fn set_budget(&self, state: &mut State, budget: Budget) {
        state.budget = budget;
        state.clock.set_budget(budget.max_pages);
        self.pressure.notify_all();
        self.settled.notify_all();
    }
}

impl Pager {
    /// Takes effect at once. To go below what is resident, use [`Self::lower_keep`].
    pub fn set_keep(&self, keep_bytes: u64) {
        let mut state = self.shared.state();
        state.target = None;
        self.shared.set_budget(&mut state, Budget::new(keep_bytes));
    }

    /// Returns once the VM is within the new limit. After a failure, the old one applies again.
    pub fn lower_keep(&self, keep_bytes: u64, progress: &Progress) -> Result<()> {
        let target = Budget::new(keep_bytes);
        let before = {
            let mut state = self.shared.state();
            // From here on, new pins must fit the target.
            state.target = Some(target);
            state.budget.max_pages * PAGE as u64
        };
        let outcome = self.check_pins(target).and_then(|()| self.evict_down_to(target, progress));
        self.set_keep(if outcome.is_ok() { keep_bytes } else { before });
        outcome
    }

    fn check_pins(&self, target: Budget) -> Result<()> {
        let pinned: u64 = self.shared.file.pinned().iter().map(|extent| extent.len).sum();
        if pinned <= target.pin_limit() {
            return Ok(());
        }
        Err(Error::Machine(format!(
            "eBPF tools have pinned {} of the VM's memory, and may pin only half of the limit. \
             Stop those tools, or keep at least {}",
            Size(pinned),
            Size((2 * pinned).next_multiple_of(1 << 20))
        )))
    }

    fn evict_down_to(&self, target: Budget, progress: &Progress) -> Result<()> {
        let (shared, started) = (&self.shared, Instant::now());
        let excess = |state: &State| state.occupied.saturating_sub(target.max_pages) * PAGE as u64;
        let (total, mut last_step) = (excess(&shared.state()), started);
        loop {
            progress.check()?;
            let mut state = shared.state();
            let waited = last_step.elapsed();
            match state.budget.step_towards(target, state.occupied, waited > STEP_INTERVAL) {
                Some(budget) => {
                    shared.set_budget(&mut state, budget);
                    last_step = Instant::now();
                }
                None => check_eviction(&state, waited)?,
            }
            let left = excess(&state);
            let is_done = left == 0 && state.budget.max_pages <= target.max_pages;
            if !is_done {
                let woken = shared.settled.wait_timeout(state, STEP_INTERVAL);
                state = woken.unwrap_or_else(PoisonError::into_inner).0;
            }
            drop(state);
            progress.update(|job| {
                (job.bytes_sent, job.bytes_left) = (total.saturating_sub(left), left);
                crate::progress::update_rate(job, started.elapsed());
            });
            if is_done {
                return Ok(());
            }
        }
    }
}

/// Fails if eviction has been stuck for too long. `waited` is the time since the last step.
fn check_eviction(state: &State, waited: Duration) -> Result<()> {
    let why = match &state.eviction_error {
        Some(error) if waited > FAILURE_TIMEOUT => error.clone(),
        _ if state.eviction_suspended && waited > FAILURE_TIMEOUT => {
            "eviction is suspended. See `yagura vm show` and the daemon's log".into()
        }
        _ if waited > TIMEOUT => {
            format!("timed out after {TIMEOUT:?}. See `yagura vm show` and `yagura store list`")
        }
        _ => return Ok(()),
    };
    Err(Error::Machine(format!("cannot evict pages: {why}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    #[test]
    fn a_step_leaves_room_for_faults_and_keeps_the_evictor_busy() {
        let (mut budget, target) = (Budget::new(GIB), Budget::new(GIB / 64));
        while budget.max_pages > target.max_pages {
            let occupied = budget.eviction_threshold();
            budget = budget.step_towards(target, occupied, false).unwrap();
            assert!(occupied < budget.full());
            assert!(occupied > budget.eviction_threshold() || budget.max_pages == target.max_pages);
        }
        assert_eq!(budget.max_pages, target.max_pages);
    }

    #[test]
    fn a_guest_that_refills_its_budget_only_delays_a_step() {
        let (budget, target) = (Budget::new(GIB), Budget::new(GIB / 2));
        assert!(budget.step_towards(target, budget.full(), false).is_none());
        let next = budget.step_towards(target, budget.full(), true).unwrap();
        assert_eq!(next.max_pages, budget.full());
        // There is no further step until eviction has caught up.
        assert!(next.step_towards(target, budget.full(), true).is_none());
    }
}
