//! Tracks every process's CPU time, cheaply enough to do it a thousand times a second.
//!
//! A thread's CPU time is one word, whose physical address is cached. Each reading covers the
//! threads that ran recently or are running now, and a slice of the rest, whose counters can be
//! read later without loss. The task lists are walked again only after a fork, an exit or an exec,
//! and for at most 1% of the time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use yagura_walk::tasks::{Task, Tasks};
use yagura_walk::{Fault, Memory};

use super::processes::leaders;
use super::{Budget, Linux};
use crate::query::Query;
use crate::{Activity, Identity, Meter, Result};

const MIN_WALK_INTERVAL: Duration = Duration::from_millis(20);
/// How long a running process's change of user or cgroup, which no counter reveals, can go
/// unnoticed.
const MAX_WALK_INTERVAL: Duration = Duration::from_secs(1);

/// Every thread is read once per `SWEEP_PERIOD`. One that has run is read at each reading for
/// `ACTIVE_WINDOW`.
const SWEEP_PERIOD: Duration = Duration::from_millis(250);
const ACTIVE_WINDOW: Duration = Duration::from_secs(5);

struct TrackedProcess {
    identity: Identity,
    /// The time already reported for its own threads, and the last value read for its reaped
    /// children.
    counted_ns: u64,
    reaped_ns: u64,
    /// Time already reported for children that have exited, which will later appear in `reaped_ns`.
    reported_children_ns: u64,
    /// The growth of `reaped_ns` since the last walk. A child that exited during one walk is
    /// removed only in the next.
    pending_reaped_ns: u64,
    /// The address of its main thread.
    address: u64,
    start_boottime_ns: u64,
    runnable_threads: u32,
    has_run: bool,
}

struct Thread {
    address: u64,
    tid: u32,
    pid: u32,
    runnable: bool,
    /// The physical address of its CPU time counter, and the last value read.
    counter_address: u64,
    count: u64,
}

pub struct LinuxMeter {
    linux: Arc<Linux>,
    processes: BTreeMap<u32, TrackedProcess>,
    /// Sorted by address.
    threads: Vec<Thread>,
    /// The addresses of the threads that ran recently, with the time of each.
    active: BTreeMap<u64, Instant>,
    /// The index that the sweep has reached, and when.
    swept: Option<(usize, Instant)>,
    /// When the identities of the active processes were last read.
    identified: Option<Instant>,
    /// The kernel's counts of forks and of threads at the last walk.
    fork_and_thread_counts: (u64, u32),
    stale: bool,
    /// Whether a walk has ever completed.
    has_baseline: bool,
    /// When the next walk may begin.
    next_walk: Option<Instant>,
}

impl LinuxMeter {
    pub fn new(linux: Arc<Linux>) -> Self {
        let (processes, active, threads, fork_and_thread_counts) = Default::default();
        Self {
            linux,
            processes,
            active,
            swept: None,
            identified: None,
            threads,
            fork_and_thread_counts,
            stale: true,
            has_baseline: false,
            next_walk: None,
        }
    }

    /// The indices of the threads to read now.
    fn due(&mut self, tasks: &Tasks<Query>, now: Instant) -> Vec<usize> {
        let (all, (from, then)) = (self.threads.len(), self.swept.unwrap_or((0, now)));
        let part = (now - then).div_duration_f64(SWEEP_PERIOD).min(1.0);
        let to = from + (all as f64 * part).ceil() as usize;
        self.swept = Some((to % all.max(1), now));
        self.active.retain(|_, ran| now - *ran < ACTIVE_WINDOW);
        let index = |address| self.threads.binary_search_by_key(&address, |one| one.address).ok();
        let likely = self.active.keys().copied().chain(tasks.running()).filter_map(index);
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
            let count = tasks.kernel.memory.word(thread.counter_address).unwrap_or(thread.count);
            if count == thread.count {
                continue;
            }
            let ns = count.saturating_sub(std::mem::replace(&mut thread.count, count));
            self.active.insert(thread.address, now);
            let seen = tasks
                .thread(thread.address)
                .ok()
                .filter(|seen| (seen.tid, seen.task.pid) == (thread.tid, thread.pid));
            // The `task_struct` may have been reused by now.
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

    /// No counter reveals a change of user or cgroup, but a process must run to make one.
    fn refresh_active_identities(
        &mut self,
        tasks: &Tasks<Query>,
        report: &mut dyn FnMut(Activity),
    ) {
        let index = |address| self.threads.binary_search_by_key(address, |one| one.address).ok();
        let pids: BTreeSet<_> =
            self.active.keys().filter_map(index).map(|at| self.threads[at].pid).collect();
        for pid in pids {
            let Some(process) = self.processes.get_mut(&pid) else { continue };
            let now = tasks.thread(process.address).and_then(|main| identify(tasks, &main.task));
            let has_changed = |now: &Identity| {
                (now.pid, now.start_ns) == (pid, process.identity.start_ns)
                    && *now != process.identity
            };
            if let Some(identity) = now.ok().filter(has_changed) {
                report(Activity::Seen(identity.clone()));
                process.identity = identity;
            }
        }
    }

    /// Removes the processes that have exited, and credits the time of each to its nearest living
    /// ancestor.
    fn remove_exited(&mut self, living: &BTreeMap<u32, Task>, report: &mut dyn FnMut(Activity)) {
        let has_ended = |pid: &u32, process: &mut TrackedProcess| {
            living.get(pid).is_none_or(|task| task.start_time != process.identity.start_ns)
        };
        let ended: BTreeMap<_, _> = self.processes.extract_if(.., has_ended).collect();
        for (&pid, process) in &ended {
            let ancestors = std::iter::successors(Some(process.identity.ppid), |pid| {
                Some(ended.get(pid)?.identity.ppid)
            });
            if let Some(ancestor) =
                ancestors.take(64).last().and_then(|pid| self.processes.get_mut(&pid))
            {
                ancestor.reported_children_ns = [
                    process.counted_ns,
                    process.reaped_ns.saturating_sub(process.pending_reaped_ns),
                    process.reported_children_ns,
                ]
                .into_iter()
                .fold(ancestor.reported_children_ns, u64::saturating_add);
            }
            report(Activity::Ended { pid });
        }
    }

    fn walk(&mut self, tasks: &Tasks<Query>, report: &mut dyn FnMut(Activity)) -> Result<()> {
        let (fork_and_thread_counts, living) = (tasks.fork_and_thread_counts()?, leaders(tasks)?);
        self.remove_exited(&living, report);
        let mut living: Vec<_> = living.into_values().collect();
        living.sort_by_key(|task| task.start_time);
        self.threads.clear();
        let mut budget = Budget::default();
        self.stale = false;
        for task in living {
            match self.track_process(tasks, &task, &mut budget, report) {
                Err(fault @ (Fault::Deadline | Fault::Unavailable(_))) => return Err(fault.into()),
                // The process is exiting.
                Err(_) => self.stale = true,
                Ok(()) => budget.check("threads")?,
            }
        }
        self.threads.sort_unstable_by_key(|thread| thread.address);
        (self.fork_and_thread_counts, self.has_baseline) = (fork_and_thread_counts, true);
        Ok(())
    }

    fn track_process(
        &mut self,
        tasks: &Tasks<Query>,
        task: &Task,
        budget: &mut Budget,
        report: &mut dyn FnMut(Activity),
    ) -> yagura_walk::Result<()> {
        let mut threads = Vec::new();
        tasks.threads(task, |thread| {
            threads.extend(budget.charge(size_of_val(&thread)).then_some(thread));
            Ok(())
        })?;
        threads.sort_by_key(|thread| thread.tid);
        threads.dedup_by_key(|thread| thread.tid);
        let counter_addresses = threads.iter().map(|thread| {
            tasks.kernel.physical(thread.task.address.wrapping_add(tasks.offsets.runtime) & !7)
        });
        let counter_addresses = counter_addresses.collect::<yagura_walk::Result<Vec<_>>>()?;
        let (dead_ns, reaped_ns) = tasks.past_runtime(task)?;
        let own_ns = threads.iter().fold(dead_ns, |sum, thread| sum.saturating_add(thread.runtime));

        let start_boottime_ns = tasks.kernel.u64(task.address, tasks.offsets.start_boottime)?;
        let known = self.processes.get(&task.pid);
        // A process must run to change its identity, but the sweep may not have seen that yet.
        let may_have_changed = |known: &TrackedProcess| {
            known.has_run || own_ns > known.counted_ns || task.name() != known.identity.name
        };
        let identity =
            known.is_none_or(may_have_changed).then(|| identify(tasks, task)).transpose()?;
        if !tasks.is_current(task)? {
            return Err(Fault::Broken(task.address));
        }
        if let Some(identity) =
            identity.filter(|identity| known.is_none_or(|known| known.identity != *identity))
        {
            report(Activity::Seen(identity.clone()));
            // Time used before the first walk is not reported.
            let (counted_ns, reaped_ns) =
                if !self.has_baseline { (own_ns, reaped_ns) } else { (0, 0) };
            let new = TrackedProcess {
                identity: identity.clone(),
                counted_ns,
                reaped_ns,
                reported_children_ns: 0,
                pending_reaped_ns: 0,
                address: task.address,
                start_boottime_ns,
                runnable_threads: 0,
                has_run: false,
            };
            self.processes.entry(task.pid).or_insert(new).identity = identity;
        }
        let Some(process) = self.processes.get_mut(&task.pid) else { return Ok(()) };

        // Children that started and exited between walks are charged to their parent.
        let new = reaped_ns.saturating_sub(std::mem::replace(&mut process.reaped_ns, reaped_ns));
        let reaped = std::mem::replace(&mut process.pending_reaped_ns, new);
        (process.address, self.stale) = (task.address, self.stale || new > 0);
        let ns = own_ns
            .saturating_sub(process.counted_ns)
            .saturating_add(reaped.saturating_sub(process.reported_children_ns));
        process.reported_children_ns = process.reported_children_ns.saturating_sub(reaped);
        let runnable = threads.iter().filter(|thread| thread.task.state == b'R').count() as u32;
        if ns > 0 || (runnable > 0) != (process.runnable_threads > 0) {
            report(Activity::Ran { pid: task.pid, ns, runnable: runnable > 0 });
        }
        (process.counted_ns, process.runnable_threads, process.has_run) =
            (own_ns.max(process.counted_ns), runnable, ns > 0);
        for (thread, counter_address) in threads.into_iter().zip(counter_addresses) {
            self.threads.push(Thread {
                address: thread.task.address,
                tid: thread.tid,
                pid: task.pid,
                runnable: thread.task.state == b'R',
                counter_address,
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
        resource_group: tasks.cgroup(task, &mut path)?.into(),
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
        self.stale |= tasks
            .fork_and_thread_counts()
            .is_ok_and(|counts| counts != self.fork_and_thread_counts);
        let walks = self.next_walk.is_none_or(|next| fresh || self.stale && now >= next);
        let identifies = self.identified.is_none_or(|last| now >= last + MAX_WALK_INTERVAL);
        if (walks || identifies)
            && !linux.signature.is_current(&linux.kernel(&Query::new(&linux.ram, deadline)))
        {
            return Err(crate::Error::NoKernel);
        }
        if identifies {
            self.identified = Some(now);
            self.refresh_active_identities(&tasks, report);
        }
        if !walks {
            return Ok(());
        }
        let started = Instant::now();
        let walked = self.walk(&linux.tasks(&Query::new(&linux.ram, deadline))?, report);
        self.stale |= walked.is_err();
        self.next_walk =
            Some(now + (100 * started.elapsed()).clamp(MIN_WALK_INTERVAL, MAX_WALK_INTERVAL));
        walked
    }

    fn visible_start_ns(&self, pid: u32, start_ns: u64) -> Option<u64> {
        let process = self.processes.get(&pid)?;
        (process.identity.start_ns == start_ns).then_some(process.start_boottime_ns)
    }
}
