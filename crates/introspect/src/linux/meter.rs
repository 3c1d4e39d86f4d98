//! Following every process's CPU time, cheaply enough to do it a thousand times a second.
//!
//! A thread's time is one word, at a place that is remembered. A reading looks at those that have run
//! lately or are running now, and at a part of the rest, whose counts lose nothing by waiting. The lists
//! are walked again only after a fork, an exit or an exec, and then for a hundredth of the time at most.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use yagura_walk::tasks::{Task, Tasks};
use yagura_walk::{Fault, Memory};

use super::processes::leaders;
use super::{Budget, Linux};
use crate::query::Query;
use crate::{Activity, Identity, Meter, Result};

const LEAST_PAUSE: Duration = Duration::from_millis(20);
/// How long a change of user or cgroup, which leaves no trace, can go unseen in a process that runs.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// In this time every thread is looked at, and for this long one that has run is at each reading.
const SWEEP: Duration = Duration::from_millis(250);
const WARMTH: Duration = Duration::from_secs(5);

struct Followed {
    identity: Identity,
    /// The time that has been reported of its own threads, and that it had of its children.
    counted_ns: u64,
    reaped_ns: u64,
    /// What was reported of children that have ended, and will show up in `reaped_ns`.
    prepaid_ns: u64,
    /// What has shown up there since the last walk. A child that ended during it is buried only in the next.
    owed_ns: u64,
    /// Its main thread.
    address: u64,
    shown_start_ns: u64,
    runnable_threads: u32,
    has_run: bool,
}

struct Thread {
    address: u64,
    tid: u32,
    pid: u32,
    runnable: bool,
    /// The physical place of its count, and what that last was.
    place: u64,
    count: u64,
}

pub struct LinuxMeter {
    linux: Arc<Linux>,
    processes: BTreeMap<u32, Followed>,
    /// By address.
    threads: Vec<Thread>,
    /// The addresses of those that have run lately, with when.
    warm: BTreeMap<u64, Instant>,
    /// How far the sweep has come, and when.
    swept: Option<(usize, Instant)>,
    /// When the identities of those that run were last looked at.
    identified: Option<Instant>,
    /// The kernel's counts of forks and of threads at the last walk.
    population: (u64, u32),
    stale: bool,
    /// Whether a walk has ever got to its end.
    has_baseline: bool,
    /// When the next walk may begin.
    next_walk: Option<Instant>,
}

impl LinuxMeter {
    pub fn new(linux: Arc<Linux>) -> Self {
        let (processes, warm, threads, population) = Default::default();
        Self {
            linux,
            processes,
            warm,
            swept: None,
            identified: None,
            threads,
            population,
            stale: true,
            has_baseline: false,
            next_walk: None,
        }
    }

    /// The threads to look at now, by index.
    fn due(&mut self, tasks: &Tasks<Query>, now: Instant) -> Vec<usize> {
        let (all, (from, then)) = (self.threads.len(), self.swept.unwrap_or((0, now)));
        let part = (now - then).div_duration_f64(SWEEP).min(1.0);
        let to = from + (all as f64 * part).ceil() as usize;
        self.swept = Some((to % all.max(1), now));
        self.warm.retain(|_, ran| now - *ran < WARMTH);
        let index = |address| self.threads.binary_search_by_key(&address, |one| one.address).ok();
        let likely = self.warm.keys().copied().chain(tasks.running()).filter_map(index);
        likely.chain((from..to).map(|index| index % all)).collect()
    }

    /// A count on a remote page cannot have changed.
    fn read_counts(
        &mut self,
        tasks: &Tasks<Query>,
        now: Instant,
        report: &mut dyn FnMut(Activity),
    ) {
        for index in self.due(tasks, now) {
            let thread = &mut self.threads[index];
            let count = tasks.kernel.memory.word(thread.place).unwrap_or(thread.count);
            if count == thread.count {
                continue;
            }
            let ns = count.saturating_sub(std::mem::replace(&mut thread.count, count));
            self.warm.insert(thread.address, now);
            let seen = tasks
                .thread(thread.address)
                .ok()
                .filter(|seen| (seen.tid, seen.task.pid) == (thread.tid, thread.pid));
            // Its memory may be another's by now.
            let Some((seen, process)) = seen.zip(self.processes.get_mut(&thread.pid)) else {
                self.stale = true;
                continue;
            };
            self.stale |= seen.tid == thread.pid && seen.task.name() != process.identity.name;
            let was = std::mem::replace(&mut thread.runnable, seen.task.state == b'R');
            process.runnable_threads =
                process.runnable_threads + u32::from(thread.runnable) - u32::from(was);
            (process.counted_ns, process.has_run) = (process.counted_ns.saturating_add(ns), true);
            report(Activity::Ran { pid: thread.pid, ns, runnable: process.runnable_threads > 0 });
        }
    }

    /// A change of user or cgroup leaves no trace, but takes running.
    fn identify_warm(&mut self, tasks: &Tasks<Query>, report: &mut dyn FnMut(Activity)) {
        let index = |address| self.threads.binary_search_by_key(address, |one| one.address).ok();
        let pids: BTreeSet<_> =
            self.warm.keys().filter_map(index).map(|at| self.threads[at].pid).collect();
        for pid in pids {
            let Some(process) = self.processes.get_mut(&pid) else { continue };
            let now = tasks.thread(process.address).and_then(|main| identify(tasks, &main.task));
            let is_news = |now: &Identity| {
                (now.pid, now.start_ns) == (pid, process.identity.start_ns)
                    && *now != process.identity
            };
            if let Some(identity) = now.ok().filter(is_news) {
                report(Activity::Seen(identity.clone()));
                process.identity = identity;
            }
        }
    }

    /// Forgets those that have ended, each to the credit of its nearest ancestor that has not.
    fn bury(&mut self, living: &BTreeMap<u32, Task>, report: &mut dyn FnMut(Activity)) {
        let has_ended = |pid: &u32, process: &mut Followed| {
            living.get(pid).is_none_or(|task| task.start_time != process.identity.start_ns)
        };
        let ended: BTreeMap<_, _> = self.processes.extract_if(.., has_ended).collect();
        for (&pid, process) in &ended {
            let line = std::iter::successors(Some(process.identity.ppid), |pid| {
                Some(ended.get(pid)?.identity.ppid)
            });
            if let Some(heir) = line.take(64).last().and_then(|pid| self.processes.get_mut(&pid)) {
                heir.prepaid_ns = [
                    process.counted_ns,
                    process.reaped_ns.saturating_sub(process.owed_ns),
                    process.prepaid_ns,
                ]
                .into_iter()
                .fold(heir.prepaid_ns, u64::saturating_add);
            }
            report(Activity::Ended { pid });
        }
    }

    fn walk(&mut self, tasks: &Tasks<Query>, report: &mut dyn FnMut(Activity)) -> Result<()> {
        let (population, living) = (tasks.population()?, leaders(tasks)?);
        self.bury(&living, report);
        let mut living: Vec<_> = living.into_values().collect();
        living.sort_by_key(|task| task.start_time);
        self.threads.clear();
        let mut budget = Budget::default();
        self.stale = false;
        for task in living {
            match self.follow(tasks, &task, &mut budget, report) {
                Err(fault @ (Fault::Deadline | Fault::Unavailable(_))) => return Err(fault.into()),
                // It is ending.
                Err(_) => self.stale = true,
                Ok(()) => budget.check("threads")?,
            }
        }
        self.threads.sort_unstable_by_key(|thread| thread.address);
        (self.population, self.has_baseline) = (population, true);
        Ok(())
    }

    fn follow(
        &mut self,
        tasks: &Tasks<Query>,
        task: &Task,
        budget: &mut Budget,
        report: &mut dyn FnMut(Activity),
    ) -> yagura_walk::Result<()> {
        let mut threads = Vec::new();
        tasks.threads(task, |thread| {
            threads.extend(budget.admits(size_of_val(&thread)).then_some(thread));
            Ok(())
        })?;
        threads.sort_by_key(|thread| thread.tid);
        threads.dedup_by_key(|thread| thread.tid);
        let places = threads.iter().map(|thread| {
            tasks.kernel.physical(thread.task.address.wrapping_add(tasks.offsets.runtime) & !7)
        });
        let places = places.collect::<yagura_walk::Result<Vec<_>>>()?;
        let (dead_ns, reaped_ns) = tasks.past_runtime(task)?;
        let own_ns = threads.iter().fold(dead_ns, |sum, thread| sum.saturating_add(thread.runtime));

        let shown_start_ns = tasks.kernel.u64(task.address, tasks.offsets.start_boottime)?;
        let known = self.processes.get(&task.pid);
        let identity =
            known.is_none_or(|known| known.has_run).then(|| identify(tasks, task)).transpose()?;
        if !tasks.is_current(task)? {
            return Err(Fault::Broken(task.address));
        }
        if let Some(identity) =
            identity.filter(|identity| known.is_none_or(|known| known.identity != *identity))
        {
            report(Activity::Seen(identity.clone()));
            // What was used before we first looked is nobody's concern.
            let (counted_ns, reaped_ns) =
                if !self.has_baseline { (own_ns, reaped_ns) } else { (0, 0) };
            let new = Followed {
                identity: identity.clone(),
                counted_ns,
                reaped_ns,
                prepaid_ns: 0,
                owed_ns: 0,
                address: task.address,
                shown_start_ns,
                runnable_threads: 0,
                has_run: false,
            };
            self.processes.entry(task.pid).or_insert(new).identity = identity;
        }
        let Some(process) = self.processes.get_mut(&task.pid) else { return Ok(()) };

        // Children that came and went unseen are counted to their parent.
        let new = reaped_ns.saturating_sub(std::mem::replace(&mut process.reaped_ns, reaped_ns));
        let reaped = std::mem::replace(&mut process.owed_ns, new);
        (process.address, self.stale) = (task.address, self.stale || new > 0);
        let ns = own_ns
            .saturating_sub(process.counted_ns)
            .saturating_add(reaped.saturating_sub(process.prepaid_ns));
        process.prepaid_ns = process.prepaid_ns.saturating_sub(reaped);
        let runnable = threads.iter().filter(|thread| thread.task.state == b'R').count() as u32;
        if ns > 0 || (runnable > 0) != (process.runnable_threads > 0) {
            report(Activity::Ran { pid: task.pid, ns, runnable: runnable > 0 });
        }
        (process.counted_ns, process.runnable_threads, process.has_run) =
            (own_ns.max(process.counted_ns), runnable, ns > 0);
        for (thread, place) in threads.into_iter().zip(places) {
            self.threads.push(Thread {
                address: thread.task.address,
                tid: thread.tid,
                pid: task.pid,
                runnable: thread.task.state == b'R',
                place,
                count: thread.runtime,
            });
        }
        Ok(())
    }
}

fn identify(tasks: &Tasks<Query>, task: &Task) -> yagura_walk::Result<Identity> {
    let (details, mut path) = (tasks.details(task)?, [0; 512]);
    Ok(Identity {
        pid: task.pid,
        start_ns: task.start_time,
        ppid: details.ppid,
        uid: details.uid,
        name: task.name().into(),
        cgroup: tasks.cgroup(task, &mut path)?.into(),
        in_kernel: tasks.is_kernel_thread(task)?,
    })
}

impl Meter for LinuxMeter {
    fn read(
        &mut self,
        now: Instant,
        deadline: Instant,
        fresh: bool,
        report: &mut dyn FnMut(Activity),
    ) -> Result<()> {
        let linux = self.linux.clone();
        let resident = Query::resident(&linux.ram, deadline);
        let tasks = linux.tasks(&resident)?;
        self.read_counts(&tasks, now, report);
        self.stale |= tasks.population().is_ok_and(|population| population != self.population);
        let walks = self.next_walk.is_none_or(|next| fresh || self.stale && now >= next);
        let identifies = self.identified.is_none_or(|last| now >= last + LONGEST_PAUSE);
        if (walks || identifies)
            && !linux.anchor.holds(&linux.kernel(&Query::new(&linux.ram, deadline)))
        {
            return Err(crate::Error::NoKernel);
        }
        if identifies {
            self.identified = Some(now);
            self.identify_warm(&tasks, report);
        }
        if !walks {
            return Ok(());
        }
        let started = Instant::now();
        let walked = self.walk(&linux.tasks(&Query::new(&linux.ram, deadline))?, report);
        self.stale |= walked.is_err();
        self.next_walk = Some(now + (100 * started.elapsed()).clamp(LEAST_PAUSE, LONGEST_PAUSE));
        walked
    }

    fn shown_start_ns(&self, pid: u32, start_ns: u64) -> Option<u64> {
        let process = self.processes.get(&pid)?;
        (process.identity.start_ns == start_ns).then_some(process.shown_start_ns)
    }
}
