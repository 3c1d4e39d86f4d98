//! Lists processes while the guest creates and ends them.

use std::collections::BTreeMap;
use std::time::Instant;

use yagura_walk::tasks::{self, Task, Tasks};
use yagura_walk::{Fault, PAGE};

use super::{Budget, Linux};
use crate::query::Query;
use crate::{Error, Process, ProcessMemory, Processes, Result, Thread};

const MAX_TEXT_LEN: usize = 4096;
const ATTEMPTS: usize = 8;

impl Processes for Linux {
    fn list(&self, deadline: Instant) -> Result<Vec<Process>> {
        list(&self.tasks(&Query::new(&self.ram, deadline))?)
    }
}

impl ProcessMemory for Linux {
    fn read_process(
        &self,
        pid: u32,
        address: u64,
        buffer: &mut [u8],
        deadline: Instant,
    ) -> Result<()> {
        let memory = Query::new(&self.ram, deadline);
        let tasks = self.tasks(&memory)?;
        let process = *leaders(&tasks)?.get(&pid).ok_or(Error::NoProcess(pid))?;
        match tasks.with_memory(&process)? {
            Some((thread, _)) if tasks.read(&thread, address, buffer)? => Ok(()),
            _ => Err(Error::NoProcess(pid)),
        }
    }
}

/// Every process's main thread, by pid.
pub fn leaders(tasks: &Tasks<Query>) -> Result<BTreeMap<u32, Task>> {
    let (mut found, mut budget) = (BTreeMap::new(), Budget::default());
    tasks.processes(|task| {
        if budget.charge(2 * size_of::<Task>()) {
            found.insert(task.pid, task);
        }
        Ok(())
    })?;
    budget.check("processes").map(|()| found)
}

/// A process that ends meanwhile is left out.
fn list(tasks: &Tasks<Query>) -> Result<Vec<Process>> {
    let (mut wanted, mut budget) = (leaders(tasks)?, Budget::default());
    let mut processes = Vec::new();
    for attempt in 1..=ATTEMPTS {
        let mut again = Vec::new();
        for task in wanted.into_values() {
            match describe(tasks, &task, &mut budget) {
                Err(fault @ (Fault::Deadline | Fault::Unavailable(_))) => return Err(fault.into()),
                Ok(process) if tasks.is_current(&task)? => processes.push(process),
                Err(fault) if attempt == ATTEMPTS && tasks.is_current(&task)? => {
                    return Err(fault.into());
                }
                _ => again.push(task),
            }
            budget.check("processes")?;
        }
        if again.is_empty() {
            break;
        }
        // When a thread calls exec, it takes over its process's pid and start time.
        let now = leaders(tasks)?;
        let successor =
            |old: Task| now.get(&old.pid).filter(|new| new.start_time == old.start_time);
        wanted = again.into_iter().filter_map(successor).map(|task| (task.pid, *task)).collect();
    }
    processes.sort_by_key(|process| process.pid);
    Ok(processes)
}

fn describe(
    tasks: &Tasks<Query>,
    task: &Task,
    budget: &mut Budget,
) -> yagura_walk::Result<Process> {
    let (details, mut threads) = (tasks.details(task)?, BTreeMap::new());
    tasks.threads(task, |tasks::Thread { task, tid, cpu, runtime: cpu_ns }| {
        let (state, name) = (task.state.into(), task.name().into());
        if budget.charge(2 * size_of::<Thread>()) {
            threads.insert(tid, Thread { tid, state, name, cpu, cpu_ns });
        }
        Ok(())
    })?;
    let mut text = [0; MAX_TEXT_LEN];
    let arguments = tasks.arguments(task, &mut text)?;
    let len = arguments.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
    let cmdline: Vec<u8> =
        arguments[..len].iter().map(|&byte| if byte == 0 { b' ' } else { byte }).collect();
    let cgroup = tasks.cgroup(task, &mut text)?.to_vec();
    budget.charge(size_of::<Process>() + cmdline.len() + cgroup.len());
    Ok(Process {
        pid: task.pid,
        ppid: details.ppid,
        uid: details.uid,
        state: task.state.into(),
        name: task.name().into(),
        cmdline,
        resource_group: cgroup,
        start_ns: task.start_time,
        cpu_ns: threads.values().fold(details.dead_runtime, |sum, t| sum.saturating_add(t.cpu_ns)),
        rss_bytes: details.rss_pages.saturating_mul(PAGE),
        threads: threads.into_values().collect(),
    })
}
