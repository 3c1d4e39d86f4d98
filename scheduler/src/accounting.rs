//! One VM's processes, and the CPU time that each has really had.
//!
//! A guest counts the time that the host took from a vCPU as its process's. So its counts are scaled
//! by the ratio of the time that the vCPUs really ran recently to the time that the guest reports.
//!
//! The guest's counts lag by a tick or so. For a VM that has just become busy, that keeps the ratio
//! too high for many quanta, so no more is charged than the vCPUs have run.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::context::{PolicyContext, SetMask, set_indices};
use crate::{GuestEvent, HostTime, ProcessInfo};

/// The two clocks are compared over about this long, since each is brought up to date only now and then.
const DECAY_TIME: Duration = Duration::from_millis(200);
/// A VM whose vCPUs run for less of the time is idle, and that time is mostly no process's.
const IDLE_SHARE: f64 = 0.1;
/// Bounds the walk up the process tree, since the parents that a guest reports can form a cycle.
const MAX_ANCESTORS: usize = 64;

pub struct ProcessAccount {
    pub profile: ProcessInfo,
    pub sets: SetMask,
    pub used_ns: u64,
    runnable: bool,
    /// When the current hold began.
    pub held_since: Option<Instant>,
    /// Until when the process may run after a hold that reached `max_hold`.
    pub may_run_until: Option<Instant>,
}

#[derive(Default)]
pub struct CpuAccounting {
    pub accounts: BTreeMap<u32, ProcessAccount>,
    /// The time of the processes that have ended.
    pub exited_ns: u64,
    /// The sets that cover this VM.
    covered: SetMask,
    host: Option<HostTime>,
    /// Exponentially decaying sums of the time that the vCPUs ran, and of the time that the guest reports.
    real_ns: f64,
    reported_ns: f64,
    /// The time that the vCPUs have run, and that no process has been charged for yet.
    uncharged_ns: f64,
}

impl CpuAccounting {
    fn sets_of(&self, profile: &ProcessInfo, context: &PolicyContext) -> SetMask {
        let parent = |of: &ProcessInfo| self.accounts.get(&of.ppid).map(|account| &account.profile);
        let ancestors =
            || std::iter::successors(parent(profile), |of| parent(of)).take(MAX_ANCESTORS);
        set_indices(self.covered).fold(0, |sets, index| {
            let set = &context.sets[index];
            sets | SetMask::from(
                sets & set.except == 0 && set.selector.matches(profile, ancestors()),
            ) << index
        })
    }

    /// Reassigns processes to sets after the policy's sets have changed. The sets' counts of runnable
    /// processes must have been cleared.
    pub fn assign_sets(&mut self, vm: &str, context: &mut PolicyContext) {
        let covering = context.sets.iter().enumerate().filter(|(_, set)| set.selector.covers(vm));
        self.covered = covering.fold(0, |sets, (index, _)| sets | 1 << index);
        let sets: Vec<_> =
            self.accounts.values().map(|account| self.sets_of(&account.profile, context)).collect();
        for (account, sets) in self.accounts.values_mut().zip(sets) {
            account.sets = sets;
            set_indices(sets)
                .for_each(|set| context.sets[set].runnable += usize::from(account.runnable));
        }
    }

    /// Records the host's vCPU times. Returns whether the VM has run since the last call.
    pub fn record_host_time(
        &mut self,
        now: HostTime,
        elapsed: Duration,
        context: &mut PolicyContext,
    ) -> bool {
        let Some(then) = self.host.replace(now) else { return true };
        let ran = now.running_ns.saturating_sub(then.running_ns);
        let decay = (-elapsed.div_duration_f64(DECAY_TIME)).exp();
        (self.real_ns, self.reported_ns) =
            (self.real_ns * decay + ran as f64, self.reported_ns * decay);
        let is_idle = (ran as f64) < IDLE_SHARE * elapsed.as_nanos() as f64;
        let earlier = self.uncharged_ns * if is_idle { decay } else { 1.0 };
        self.uncharged_ns = self.real_ns.min(earlier + ran as f64);
        let waited = now.waiting_ns.saturating_sub(then.waiting_ns);
        set_indices(self.covered).for_each(|set| context.sets[set].totals.waited_ns += waited);
        ran > 0
    }

    /// Applies and drains the events. Returns whether any process has started, exited or changed.
    pub fn apply_events(
        &mut self,
        events: &mut Vec<GuestEvent>,
        context: &mut PolicyContext,
    ) -> bool {
        let reported = |event: &GuestEvent| {
            if let GuestEvent::Ran { ns, .. } = event { *ns as f64 } else { 0.0 }
        };
        let new_ns = events.iter().map(reported).sum::<f64>();
        self.reported_ns += new_ns;
        let limit = (self.uncharged_ns / new_ns.max(1.0)).min(1.0);
        let scale = (self.real_ns / self.reported_ns).min(limit);
        self.uncharged_ns = (self.uncharged_ns - scale * new_ns).max(0.0);
        let mut changed = false;
        for event in events.drain(..) {
            changed |= !matches!(event, GuestEvent::Ran { .. });
            match event {
                GuestEvent::Restart => self.remove_all(context),
                GuestEvent::Ended { pid } => self.remove(pid, context),
                GuestEvent::Seen(profile) => self.add_or_update(profile, context),
                GuestEvent::Ran { pid, ns, runnable } => {
                    let Some(account) = self.accounts.get_mut(&pid) else { continue };
                    let charge = (ns as f64 * scale) as u64;
                    account.used_ns += charge;
                    set_indices(account.sets)
                        .for_each(|set| context.sets[set].totals.used_ns += charge);
                    account.set_runnable(runnable, context);
                }
            }
        }
        changed
    }

    fn add_or_update(&mut self, profile: ProcessInfo, context: &mut PolicyContext) {
        let (pid, sets) = (profile.id.pid, self.sets_of(&profile, context));
        match self.accounts.get_mut(&pid).filter(|account| account.profile.id == profile.id) {
            Some(account) => {
                let runnable = account.runnable;
                account.set_runnable(false, context);
                (account.profile, account.sets) = (profile, sets);
                account.set_runnable(runnable, context);
            }
            None => {
                self.remove(pid, context);
                self.accounts.insert(
                    pid,
                    ProcessAccount {
                        profile,
                        sets,
                        used_ns: 0,
                        runnable: false,
                        held_since: None,
                        may_run_until: None,
                    },
                );
            }
        }
    }

    fn remove(&mut self, pid: u32, context: &mut PolicyContext) {
        if let Some(mut account) = self.accounts.remove(&pid) {
            account.set_runnable(false, context);
            self.exited_ns += account.used_ns;
        }
    }

    pub fn remove_all(&mut self, context: &mut PolicyContext) {
        while let Some(&pid) = self.accounts.keys().next() {
            self.remove(pid, context);
        }
    }
}

impl ProcessAccount {
    fn set_runnable(&mut self, runnable: bool, context: &mut PolicyContext) {
        let was = std::mem::replace(&mut self.runnable, runnable);
        for set in set_indices(self.sets) {
            let count = &mut context.sets[set].runnable;
            *count = *count + usize::from(runnable) - usize::from(was);
        }
    }
}
