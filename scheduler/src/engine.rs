//! The scheduling loop: each quantum, accounts for CPU time, runs the policy and updates the holds.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use yagura_config::FileError;

use crate::accounting::{CpuAccounting, ProcessAccount};
use crate::context::{PolicyContext, SetMask};
use crate::selector::Pattern;
use crate::{Guest, GuestEvent, ManualHoldChange, Policy, ProcessId, ProcessInfo, Role};

/// How often the list of held processes is sent to a guest again, to renew the lease.
const RENEWAL_INTERVAL: Duration = Duration::from_millis(400);
/// The policy holds nothing for the `autonomous` fraction of each such cycle.
const AUTONOMOUS_CYCLE: Duration = Duration::from_millis(500);
/// How long a process runs after `max_hold`, at least: enough to give up a lock.
const MIN_RUN_AFTER_MAX_HOLD: Duration = Duration::from_millis(20);

/// For each such time in which nothing has changed, the interval between decisions grows by a quantum.
const BACKOFF_STEP: Duration = Duration::from_millis(500);
const MAX_INTERVAL_QUANTA: usize = 5;
const MAX_INTERVAL: Duration = Duration::from_millis(50);

struct ScheduledVm {
    guest: Box<dyn Guest>,
    accounting: CpuAccounting,
    manual_holds: BTreeSet<ProcessId>,
    /// Whether the accounting has every process, so that a process missing from it has exited.
    is_complete: bool,
    /// What is held, or in a dry run would be.
    held: Vec<ProcessId>,
    /// The processes that the guest was last asked to hold.
    requested: Vec<ProcessId>,
    /// When that last changed.
    changed_at: Option<Instant>,
    /// When `held` must be recomputed even if nothing changes.
    next_update: Option<Instant>,
    /// The sets that `held` was computed for, unless something has changed since.
    computed_for: Option<SetMask>,
}

/// What `hold` and `release` name.
pub enum Target {
    Pid(u32),
    Name(Pattern),
}

impl Target {
    pub fn parse(text: &str) -> Result<Self, String> {
        text.parse().map(Self::Pid).or_else(|_| Pattern::new(text).map(Self::Name))
    }

    fn matches(&self, profile: &ProcessInfo) -> bool {
        match self {
            Self::Pid(pid) => *pid == profile.id.pid,
            Self::Name(pattern) => pattern.matches(&profile.name),
        }
    }
}

/// Why a manual hold or release failed.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ManualHoldError {
    #[error("the scheduler is not tracking this VM. Check that it is running, and try again")]
    NotScheduled,
    /// A retry may succeed.
    #[error(
        "timed out reading the VM's process list. Try again. If this recurs, check the VM with \
         `yagura doctor VM`"
    )]
    ScanIncomplete,
    #[error("the VM has no such process. `yagura ps` lists its processes")]
    NoSuchProcess,
    #[error(
        "init, kernel threads, qemu-ga and Yagura's own processes are never held. Choose \
         another process from `yagura ps`"
    )]
    Exempt,
    #[error(
        "no matching process is held by `yagura hold`. `yagura sched status` shows what is held"
    )]
    NotHeld,
}

pub struct Row<'a> {
    pub vm: &'a str,
    /// `None` stands for all of the VM's processes that have exited.
    pub process: Option<&'a ProcessInfo>,
    pub used_ns: u64,
    /// Whether it is held, or in a dry run would be.
    pub held: bool,
    pub is_manual: bool,
}

#[derive(Default)]
pub struct Engine {
    vms: BTreeMap<String, ScheduledVm>,
    policy: Policy,
    has_policy: bool,
    dry_run: bool,
    /// How many sets there were when processes were last assigned to sets.
    known_sets: usize,
    first_tick: Option<Instant>,
    last_tick: Option<Instant>,
    /// Since when the policy has held the same sets, unless something has changed since the last tick.
    stable_since: Option<Instant>,
    events: Vec<GuestEvent>,
}

impl Engine {
    /// Replaces the policy. Manual holds stay.
    pub fn apply(&mut self, policy: Option<Policy>, dry_run: bool) {
        (self.has_policy, self.dry_run) = (policy.is_some(), dry_run);
        self.policy = policy.unwrap_or_default();
        self.assign_sets();
    }

    /// Drops the policy and the manual holds, and releases every process at once.
    pub fn clear(&mut self) {
        self.vms.values_mut().for_each(ScheduledVm::release_all);
        *self = Self::default();
    }

    /// Whether there is any reason for another quantum.
    pub fn is_active(&self) -> bool {
        self.has_policy
            || self.vms.values().any(|scheduled| {
                !(scheduled.manual_holds.is_empty() && scheduled.requested.is_empty())
            })
    }

    pub fn quantum(&self) -> Duration {
        self.policy.quantum()
    }

    /// How many quanta after the last tick the next one is due. Waking up is most of a tick's cost,
    /// so that is more than one while decisions are stable.
    pub fn quanta_to_next_tick(&self) -> u32 {
        let Some((since, now)) = self.stable_since.zip(self.last_tick) else { return 1 };
        let limit = self.policy.longest_interval().min(MAX_INTERVAL_QUANTA);
        let context = self.policy.context();
        if context.autonomous > 0.0 && context.held != 0 {
            return 1;
        }
        let updates = self.vms.values().filter_map(|scheduled| scheduled.next_update);
        let longest = updates.map(|at| at - now).fold(MAX_INTERVAL, Duration::min);
        let backoff = 1 + (now - since).div_duration_f64(BACKOFF_STEP) as usize;
        backoff.min(longest.div_duration_f64(context.quantum) as usize).min(limit).max(1) as u32
    }

    pub fn has(&self, vm: &str) -> bool {
        self.vms.contains_key(vm)
    }

    pub fn add(&mut self, vm: &str, guest: Box<dyn Guest>) {
        self.remove(vm);
        let ((accounting, held, requested), manual_holds) =
            (Default::default(), guest.manual_holds().into_iter().collect());
        self.vms.insert(
            vm.into(),
            ScheduledVm {
                guest,
                accounting,
                manual_holds,
                is_complete: false,
                held,
                requested,
                changed_at: None,
                next_update: None,
                computed_for: None,
            },
        );
        self.assign_sets();
    }

    pub fn remove(&mut self, vm: &str) {
        if let Some(mut scheduled) = self.vms.remove(vm) {
            scheduled.release_all();
            scheduled.accounting.remove_all(&mut self.policy.context());
        }
    }

    fn assign_sets(&mut self) {
        let mut context = self.policy.context();
        context.sets.iter_mut().for_each(|set| set.runnable = 0);
        for (vm, scheduled) in &mut self.vms {
            scheduled.accounting.assign_sets(vm, &mut context);
            scheduled.computed_for = None;
        }
        (self.known_sets, self.stable_since) = (context.sets.len(), None);
    }

    /// Manually holds or releases the processes that match now, from the next quantum on. Returns them.
    pub fn set_manual_hold(
        &mut self,
        vm: &str,
        target: &Target,
        hold: bool,
        now: Instant,
    ) -> Result<Vec<ProcessInfo>, ManualHoldError> {
        let scheduled = self.vms.get_mut(vm).ok_or(ManualHoldError::NotScheduled)?;
        let is_current =
            scheduled.read_events(now, true, &mut self.events, &mut self.policy.context());
        scheduled.computed_for = None;
        let matching = scheduled
            .accounting
            .accounts
            .values()
            .map(|account| &account.profile)
            .filter(|profile| target.matches(profile));
        let (eligible, others): (Vec<_>, Vec<_>) =
            matching.cloned().partition(|profile| match hold {
                true => profile.role == Role::Ordinary,
                false => scheduled.manual_holds.contains(&profile.id),
            });
        match (eligible.is_empty(), others.is_empty(), hold) {
            (true, _, true) if !is_current => return Err(ManualHoldError::ScanIncomplete),
            (true, true, _) => return Err(ManualHoldError::NoSuchProcess),
            (true, false, true) => return Err(ManualHoldError::Exempt),
            (true, false, false) => return Err(ManualHoldError::NotHeld),
            (false, ..) => {}
        }
        for ProcessInfo { id, .. } in &eligible {
            let _ = if hold {
                scheduled.manual_holds.insert(*id)
            } else {
                scheduled.manual_holds.remove(id)
            };
        }
        scheduled.guest.record_manual_hold(if hold {
            ManualHoldChange::Held(&eligible)
        } else {
            ManualHoldChange::Released(&eligible)
        });
        Ok(eligible)
    }

    /// A policy that fails is dropped, and its holds are released.
    pub fn tick(&mut self, now: Instant) -> Result<(), FileError> {
        let quanta = self.quanta_to_next_tick();
        let elapsed = self.last_tick.replace(now).map_or(Duration::ZERO, |last| now - last);
        let mut context = self.policy.context();
        context.start_reading();
        for scheduled in self.vms.values_mut() {
            // The events of a VM that has not run can wait.
            let has_run = scheduled.accounting.record_host_time(
                scheduled.guest.host_time(),
                elapsed,
                &mut context,
            );
            let needs_all = !scheduled.is_complete && !scheduled.manual_holds.is_empty();
            if has_run || needs_all || scheduled.computed_for.is_none() {
                scheduled.read_events(now, needs_all, &mut self.events, &mut context);
            }
        }
        let held_before = context.held;
        // A manual hold can bring a tick forward.
        let passed = elapsed.div_duration_f64(context.quantum).round() as u32;
        context.end_reading(passed.clamp(1, quanta));
        drop(context);

        let decided = self.policy.decide(elapsed).inspect_err(|_| self.apply(None, false));
        if self.policy.context().sets.len() != self.known_sets {
            self.assign_sets();
        }
        let context = self.policy.context();
        self.stable_since = self.stable_since.filter(|_| context.held == held_before).or(Some(now));
        let cycle = AUTONOMOUS_CYCLE.max(10 * context.quantum).as_nanos();
        let phase =
            ((now - *self.first_tick.get_or_insert(now)).as_nanos() % cycle) as f64 / cycle as f64;
        let sets = if phase < context.autonomous { 0 } else { context.held };
        let limits = (self.has_policy && !self.dry_run)
            .then(|| (context.max_hold, MIN_RUN_AFTER_MAX_HOLD.max(2 * context.quantum)));
        for scheduled in self.vms.values_mut() {
            if scheduled.computed_for != Some(sets)
                || scheduled.next_update.is_some_and(|at| at <= now)
            {
                scheduled.update_holds(sets, limits, self.dry_run, now);
            }
        }
        decided
    }

    /// The processes that are in a set or held, or with `all` every one, and the ended ones of each VM.
    pub fn rows(&self, all: bool) -> impl Iterator<Item = Row<'_>> {
        self.vms.iter().flat_map(move |(vm, scheduled)| {
            let row = move |account: &'_ ProcessAccount| {
                let id = account.profile.id;
                (scheduled.held.binary_search(&id).is_ok(), scheduled.manual_holds.contains(&id))
            };
            let running = scheduled.accounting.accounts.values().filter_map(move |account| {
                let ((held, by_hand), process) = (row(account), Some(&account.profile));
                (all || held || by_hand || account.sets != 0).then_some(Row {
                    vm,
                    process,
                    used_ns: account.used_ns,
                    held,
                    is_manual: by_hand,
                })
            });
            running.chain([Row {
                vm,
                process: None,
                used_ns: scheduled.accounting.exited_ns,
                held: false,
                is_manual: false,
            }])
        })
    }

    /// The start of the last quantum in which any process was to be held or released.
    pub fn last_change(&self) -> Option<Instant> {
        self.vms.values().filter_map(|scheduled| scheduled.changed_at).max()
    }

    /// What a VM has been told to hold.
    pub fn held(&self, vm: &str) -> &[ProcessId] {
        self.vms.get(vm).map_or(&[], |scheduled| &scheduled.requested)
    }
}

impl ScheduledVm {
    /// Applies the guest's events to the accounting. Returns whether that is now up to date.
    fn read_events(
        &mut self,
        now: Instant,
        fresh: bool,
        events: &mut Vec<GuestEvent>,
        context: &mut PolicyContext,
    ) -> bool {
        let (is_current, was_complete) =
            (self.guest.poll_events(now, fresh, events), self.is_complete);
        let has_restarted = events.iter().any(|event| matches!(event, GuestEvent::Restart));
        self.is_complete = fresh && is_current || was_complete && !has_restarted;
        if self.accounting.apply_events(events, context) || self.is_complete != was_complete {
            self.computed_for = None;
        }
        is_current
    }

    /// Recomputes which processes to hold, and tells the guest. `limits` are the policy's longest hold,
    /// and how long a process may run after it.
    fn update_holds(
        &mut self,
        sets: SetMask,
        limits: Option<(Duration, Duration)>,
        dry_run: bool,
        now: Instant,
    ) {
        let accounts = &mut self.accounting.accounts;
        let is_gone = |id: &ProcessId| {
            self.is_complete
                && accounts.get(&id.pid).is_none_or(|account| account.profile.id != *id)
        };
        self.manual_holds
            .extract_if(.., is_gone)
            .for_each(|id| self.guest.record_manual_hold(ManualHoldChange::Gone(id)));
        let was_due = self.next_update.is_some_and(|at| at <= now);
        let mut next = None::<Instant>;
        self.held.clear();
        for account in accounts.values_mut() {
            let id = account.profile.id;
            let is_manual = self.manual_holds.contains(&id);
            let wanted =
                account.profile.role == Role::Ordinary && (account.sets & sets != 0 || is_manual);
            let limits = limits.filter(|_| !is_manual);
            if let Some((_, run_time)) = limits
                .filter(|(max, _)| account.held_since.is_some_and(|since| now - since >= *max))
            {
                account.may_run_until = Some(now + run_time);
            }
            account.may_run_until.take_if(|until| *until <= now || is_manual);
            account.held_since = (wanted && account.may_run_until.is_none())
                .then(|| account.held_since.unwrap_or(now));
            self.held.extend(account.held_since.map(|_| id));
            let end =
                account.held_since.zip(limits).and_then(|(since, (max, _))| since.checked_add(max));
            next = [next, end, account.may_run_until].into_iter().flatten().min();
        }

        let requested: Vec<_> = self
            .held
            .iter()
            .copied()
            .filter(|id| !dry_run || self.manual_holds.contains(id))
            .collect();
        if requested != self.requested || was_due && !requested.is_empty() {
            self.guest.hold(&requested);
            self.changed_at = if requested == self.requested { self.changed_at } else { Some(now) };
            (self.requested, self.next_update) = (requested, Some(now + RENEWAL_INTERVAL));
        }
        let renewal = self.next_update.filter(|_| !self.requested.is_empty());
        (self.next_update, self.computed_for) = (next.into_iter().chain(renewal).min(), Some(sets));
    }

    fn release_all(&mut self) {
        if !std::mem::take(&mut self.requested).is_empty() {
            self.guest.hold(&[]);
        }
    }
}
