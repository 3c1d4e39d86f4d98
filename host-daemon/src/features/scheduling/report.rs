//! The scheduler's state, in the API's terms.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use yagura_api::{Process, SchedStatus, Scheduled};
use yagura_scheduler::{ProcessId, Row};

use super::holds;
use super::scheduler::{Loop, Scheduler};
use super::signals::Signals;
use crate::host::error::Error;
use crate::host::sync::lock;
use crate::vm::instance::Vm;

/// Why a VM's processes cannot be held just now.
fn hold_problem(vm: &Vm) -> Option<String> {
    if holds::is_through_memory(vm) {
        return vm.subscriber::<Signals>().problem();
    }
    let status = vm.link.as_ref().map(|link| link.status().borrow().clone());
    let why = match status {
        None => format!("the VM has no link to a proxy. See `yagura doctor {}`", vm.name()),
        Some(Err(error)) => format!("{error}. See `yagura doctor {}`", vm.name()),
        Some(Ok(welcome)) if !welcome.can_hold => {
            "the guest's proxy is too old to hold processes. Replace it with the file that \
             `yagura proxy-path` names"
                .into()
        }
        Some(Ok(welcome)) => Some(welcome.hold_problem.clone()).filter(|why| !why.is_empty())?,
    };
    Some(format!("{}: cannot hold all processes: {why}", vm.name()))
}

fn status(state: &mut Loop, all: bool) -> SchedStatus {
    let scheduled = |Row { vm, process, used_ns, held, is_manual: by_hand }| Scheduled {
        vm: vm.into(),
        pid: process.map_or(0, |process| process.id.pid),
        name: process.map_or("(exited)", |process| &process.name).into(),
        cpu_ns: used_ns,
        held,
        by_hand,
    };
    let ns = |clock| Duration::try_from(clock_gettime(clock)).unwrap_or_default().as_nanos() as u64;
    let monotonic =
        |at: Instant| ns(ClockId::Monotonic).saturating_sub(at.elapsed().as_nanos() as u64);
    SchedStatus {
        policy: state.applied.as_ref().map(|applied| applied.path.display().to_string()),
        dry_run: state.applied.as_ref().is_some_and(|applied| applied.dry_run),
        failure: state.failure.clone(),
        quantum_us: state.engine.quantum().as_micros() as u64,
        quanta: state.quanta,
        late_quanta: state.late_quanta,
        loop_cpu_ns: ns(ClockId::ThreadCPUTime),
        last_change_ns: state.engine.last_change().map(monotonic),
        processes: state.engine.rows(all).map(scheduled).collect(),
        problems: Vec::new(),
    }
}

impl Scheduler {
    pub async fn status(&self, vms: &[Arc<Vm>], all: bool) -> Result<SchedStatus, Error> {
        let mut status = self.run_on_loop(move |state| status(state, all)).await?;
        if *self.active.borrow() {
            status.problems.extend(lock(&self.unreadable).values().cloned());
        }
        for vm in vms.iter().filter(|_| !status.dry_run) {
            let wanted = status
                .processes
                .iter_mut()
                .filter(|process| process.held && process.vm == vm.name());
            let (wanted, problem): (Vec<_>, _) = (wanted.collect(), hold_problem(vm));
            if let Some(problem) = problem.filter(|_| !wanted.is_empty()) {
                status.problems.push(problem);
            }
            wanted.into_iter().for_each(|process| process.held &= can_hold(vm, process.pid));
        }
        Ok(status)
    }

    pub async fn mark_held(&self, vm: &Vm, processes: &mut [Process]) -> Result<(), Error> {
        if *self.active.borrow() {
            let name = vm.name().to_owned();
            let held = self.run_on_loop(move |state| state.engine.held(&name).to_vec()).await?;
            for process in processes {
                process.held = held
                    .binary_search(&ProcessId { pid: process.pid, start_ns: process.start_ns })
                    .is_ok()
                    && can_hold(vm, process.pid);
            }
        }
        Ok(())
    }
}

fn can_hold(vm: &Vm, pid: u32) -> bool {
    if holds::is_through_memory(vm) {
        return vm.subscriber::<Signals>().problem().is_none();
    }
    vm.link.as_ref().is_some_and(|link| {
        link.status().borrow().as_ref().is_ok_and(|welcome| {
            welcome.can_hold && !welcome.unheld.contains(&pid) && !welcome.ending.contains(&pid)
        })
    })
}
