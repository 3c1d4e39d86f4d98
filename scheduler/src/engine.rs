//! One quantum after another.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use yagura_qemu::files::FileError;

use crate::books::{Account, Books};
use crate::desk::{Desk, Sets};
use crate::selector::Pattern;
use crate::{ByHand, Guest, Id, News, Policy, Profile, Role};

/// How often a guest is reminded of what it holds.
const REMINDER: Duration = Duration::from_millis(400);
/// In each of these, the autonomous mode has its share.
const CYCLE: Duration = Duration::from_millis(500);
/// How long a process runs after `max_hold`, at least: enough to give up a lock.
const RESPITE: Duration = Duration::from_millis(20);

struct Member {
    guest: Box<dyn Guest>,
    books: Books,
    by_hand: BTreeSet<Id>,
    /// Whether the books have every process, so that one which they lack has ended.
    is_complete: bool,
    /// What is held, or in a dry run would be.
    held: Vec<Id>,
    /// What the guest was last told.
    told: Vec<Id>,
    /// When that last changed.
    changed: Option<Instant>,
    /// When `held` must be worked out again even if nothing changes.
    review: Option<Instant>,
    /// The sets that it was worked out for, unless something has changed since.
    reviewed: Option<Sets>,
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

    fn matches(&self, profile: &Profile) -> bool {
        match self {
            Self::Pid(pid) => *pid == profile.id.pid,
            Self::Name(pattern) => pattern.matches(&profile.name),
        }
    }
}

/// Why a hold or a release by hand is not made.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("it is not being scheduled")]
    Unscheduled,
    /// It may succeed in a moment.
    #[error("its processes could not be read in time")]
    Late,
    #[error("it has no such process")]
    Missing,
    #[error("init, kernel threads, qemu-ga and Yagura's own processes are never held")]
    Spared,
    #[error("no such process is held by hand")]
    NotHeld,
}

pub struct Row<'a> {
    pub vm: &'a str,
    /// `None` stands for all that have ended.
    pub process: Option<&'a Profile>,
    pub used_ns: u64,
    /// Whether it is held, or in a dry run would be.
    pub held: bool,
    pub by_hand: bool,
}

#[derive(Default)]
pub struct Engine {
    members: BTreeMap<String, Member>,
    policy: Policy,
    has_policy: bool,
    dry_run: bool,
    /// How many sets the books know.
    known_sets: usize,
    first_tick: Option<Instant>,
    last_tick: Option<Instant>,
    news: Vec<News>,
}

impl Engine {
    /// Holds by hand stay.
    pub fn apply(&mut self, policy: Option<Policy>, dry_run: bool) {
        (self.has_policy, self.dry_run) = (policy.is_some(), dry_run);
        self.policy = policy.unwrap_or_default();
        self.regroup();
    }

    /// Drops the policy and the holds by hand, and lets everything go at once.
    pub fn clear(&mut self) {
        self.members.values_mut().for_each(Member::let_go);
        *self = Self::default();
    }

    /// Whether there is any reason for another quantum.
    pub fn is_active(&self) -> bool {
        self.has_policy
            || self
                .members
                .values()
                .any(|member| !(member.by_hand.is_empty() && member.told.is_empty()))
    }

    pub fn quantum(&self) -> Duration {
        self.policy.quantum()
    }

    pub fn has(&self, vm: &str) -> bool {
        self.members.contains_key(vm)
    }

    pub fn add(&mut self, vm: &str, guest: Box<dyn Guest>) {
        self.remove(vm);
        let ((books, held, told), by_hand) =
            (Default::default(), guest.held_by_hand().into_iter().collect());
        self.members.insert(
            vm.into(),
            Member {
                guest,
                books,
                by_hand,
                is_complete: false,
                held,
                told,
                changed: None,
                review: None,
                reviewed: None,
            },
        );
        self.regroup();
    }

    pub fn remove(&mut self, vm: &str) {
        if let Some(mut member) = self.members.remove(vm) {
            member.let_go();
            member.books.close_all(&mut self.policy.desk());
        }
    }

    fn regroup(&mut self) {
        let mut desk = self.policy.desk();
        desk.sets.iter_mut().for_each(|set| set.runnable = 0);
        for (vm, member) in &mut self.members {
            member.books.regroup(vm, &mut desk);
            member.reviewed = None;
        }
        self.known_sets = desk.sets.len();
    }

    /// Holds or releases by hand those that match now, from the next quantum on. Returns them.
    pub fn by_hand(
        &mut self,
        vm: &str,
        target: &Target,
        hold: bool,
        now: Instant,
    ) -> Result<Vec<Profile>, Refusal> {
        let member = self.members.get_mut(vm).ok_or(Refusal::Unscheduled)?;
        let is_current = member.read(now, true, &mut self.news, &mut self.policy.desk());
        member.reviewed = None;
        let matching = member
            .books
            .accounts
            .values()
            .map(|account| &account.profile)
            .filter(|profile| target.matches(profile));
        let (eligible, others): (Vec<_>, Vec<_>) =
            matching.cloned().partition(|profile| match hold {
                true => profile.role == Role::Ordinary,
                false => member.by_hand.contains(&profile.id),
            });
        match (eligible.is_empty(), others.is_empty(), hold) {
            (true, _, true) if !is_current => return Err(Refusal::Late),
            (true, true, _) => return Err(Refusal::Missing),
            (true, false, true) => return Err(Refusal::Spared),
            (true, false, false) => return Err(Refusal::NotHeld),
            (false, ..) => {}
        }
        for Profile { id, .. } in &eligible {
            let _ = if hold { member.by_hand.insert(*id) } else { member.by_hand.remove(id) };
        }
        member.guest.note_by_hand(if hold {
            ByHand::Held(&eligible)
        } else {
            ByHand::Released(&eligible)
        });
        Ok(eligible)
    }

    /// A policy that fails is dropped, with all that it held.
    pub fn tick(&mut self, now: Instant) -> Result<(), FileError> {
        let elapsed = self.last_tick.replace(now).map_or(Duration::ZERO, |last| now - last);
        let (mut desk, fading) = (self.policy.desk(), Books::fading(elapsed));
        desk.start_quantum();
        for member in self.members.values_mut() {
            // The news of one that has not run can wait.
            let has_run = member.books.note_host(member.guest.host_time(), fading, &mut desk);
            let needs_all = !member.is_complete && !member.by_hand.is_empty();
            if has_run || needs_all || member.reviewed.is_none() {
                member.read(now, needs_all, &mut self.news, &mut desk);
            }
        }
        drop(desk);

        let decided = self.policy.decide(elapsed).inspect_err(|_| self.apply(None, false));
        if self.policy.desk().sets.len() != self.known_sets {
            self.regroup();
        }
        let desk = self.policy.desk();
        let cycle = CYCLE.max(10 * desk.quantum).as_nanos();
        let phase =
            ((now - *self.first_tick.get_or_insert(now)).as_nanos() % cycle) as f64 / cycle as f64;
        let sets = if phase < desk.autonomous { 0 } else { desk.held };
        let limits = (self.has_policy && !self.dry_run)
            .then(|| (desk.max_hold, RESPITE.max(2 * desk.quantum)));
        for member in self.members.values_mut() {
            if member.reviewed != Some(sets) || member.review.is_some_and(|review| review <= now) {
                member.review(sets, limits, self.dry_run, now);
            }
        }
        decided
    }

    /// The processes that are in a set or held, or with `all` every one, and the ended ones of each VM.
    pub fn rows(&self, all: bool) -> impl Iterator<Item = Row<'_>> {
        self.members.iter().flat_map(move |(vm, member)| {
            let row = move |account: &'_ Account| {
                let id = account.profile.id;
                (member.held.binary_search(&id).is_ok(), member.by_hand.contains(&id))
            };
            let living = member.books.accounts.values().filter_map(move |account| {
                let ((held, by_hand), process) = (row(account), Some(&account.profile));
                (all || held || by_hand || account.sets != 0).then_some(Row {
                    vm,
                    process,
                    used_ns: account.used_ns,
                    held,
                    by_hand,
                })
            });
            living.chain([Row {
                vm,
                process: None,
                used_ns: member.books.exited_ns,
                held: false,
                by_hand: false,
            }])
        })
    }

    /// The start of the last quantum in which any process was to be held or released.
    pub fn last_change(&self) -> Option<Instant> {
        self.members.values().filter_map(|member| member.changed).max()
    }

    /// What a VM has been told to hold.
    pub fn held(&self, vm: &str) -> &[Id] {
        self.members.get(vm).map_or(&[], |member| &member.told)
    }
}

impl Member {
    /// Enters the guest's news in the books. Returns whether that was all.
    fn read(&mut self, now: Instant, fresh: bool, news: &mut Vec<News>, desk: &mut Desk) -> bool {
        let (is_current, was_complete) = (self.guest.news(now, fresh, news), self.is_complete);
        let has_restarted = news.iter().any(|news| matches!(news, News::Restart));
        self.is_complete = fresh && is_current || was_complete && !has_restarted;
        if self.books.enter(news, desk) || self.is_complete != was_complete {
            self.reviewed = None;
        }
        is_current
    }

    /// `limits` are a policy's longest hold, and the respite after it.
    fn review(
        &mut self,
        sets: Sets,
        limits: Option<(Duration, Duration)>,
        dry_run: bool,
        now: Instant,
    ) {
        let accounts = &mut self.books.accounts;
        let is_gone = |id: &Id| {
            self.is_complete
                && accounts.get(&id.pid).is_none_or(|account| account.profile.id != *id)
        };
        self.by_hand
            .extract_if(.., is_gone)
            .for_each(|id| self.guest.note_by_hand(ByHand::Gone(id)));
        let was_due = self.review.is_some_and(|review| review <= now);
        let mut next = None::<Instant>;
        self.held.clear();
        for account in accounts.values_mut() {
            let id = account.profile.id;
            let is_by_hand = self.by_hand.contains(&id);
            let wanted =
                account.profile.role == Role::Ordinary && (account.sets & sets != 0 || is_by_hand);
            let limits = limits.filter(|_| !is_by_hand);
            if let Some((_, respite)) = limits
                .filter(|(most, _)| account.held_since.is_some_and(|since| now - since >= *most))
            {
                account.respite_until = Some(now + respite);
            }
            account.respite_until.take_if(|until| *until <= now || is_by_hand);
            account.held_since = (wanted && account.respite_until.is_none())
                .then(|| account.held_since.unwrap_or(now));
            self.held.extend(account.held_since.map(|_| id));
            let end = account
                .held_since
                .zip(limits)
                .and_then(|(since, (most, _))| since.checked_add(most));
            next = [next, end, account.respite_until].into_iter().flatten().min();
        }

        let told: Vec<_> =
            self.held.iter().copied().filter(|id| !dry_run || self.by_hand.contains(id)).collect();
        if told != self.told || was_due && !told.is_empty() {
            self.guest.hold(&told);
            self.changed = if told == self.told { self.changed } else { Some(now) };
            (self.told, self.review) = (told, Some(now + REMINDER));
        }
        let reminder = self.review.filter(|_| !self.told.is_empty());
        (self.review, self.reviewed) = (next.into_iter().chain(reminder).min(), Some(sets));
    }

    fn let_go(&mut self) {
        if !std::mem::take(&mut self.told).is_empty() {
            self.guest.hold(&[]);
        }
    }
}
