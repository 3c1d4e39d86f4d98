//! Cross-checks the process list against the pid table.

use bytemuck::{Pod, Zeroable};
use yagura_walk::{Fault, Kernel, Memory, Result};

use crate::credentials::CredentialTracker;
use crate::input::{Plan, Tasks};
use crate::links;
use crate::mapped_ram::MappedRam;
use crate::report::{Cause, Finding, Report};

const MAX_PIDS: usize = 4 << 20;

/// A bit for each pid.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct PidBitmap([u64; MAX_PIDS / 64]);

impl PidBitmap {
    /// Returns the previous value.
    fn put(&mut self, pid: u32, is_listed: bool) -> bool {
        let (word, bit) = (&mut self.0[pid as usize % MAX_PIDS / 64], pid % 64);
        let old = core::mem::replace(word, *word & !(1 << bit) | u64::from(is_listed) << bit);
        old >> bit & 1 == 1
    }
}

pub fn finding_for<M: Memory>(kernel: &Kernel<M>, o: &Tasks, cause: Cause, task: u64) -> Finding {
    let mut finding = Finding::new(cause, task);
    finding.pid = kernel.u32(task, o.pid).unwrap_or(0).into();
    let _ = kernel.read(task.wrapping_add(o.name), &mut finding.name[..16]);
    finding
}

pub fn check(
    kernel: &Kernel<MappedRam>,
    plan: &Plan,
    listed: &mut PidBitmap,
    tracker: &mut CredentialTracker,
    report: &mut Report,
) -> Result<()> {
    let (o, [lock, held]) = (&plan.tasks, plan.tasks.lock);
    kernel.memory.reset_step_budget();
    if u64::from(kernel.u32(lock, 0)?) & held == held {
        report.is_partial = 1;
        return Ok(());
    }
    let task_of = |node: u64| node.wrapping_sub(o.link);
    let pid_of = |node| kernel.u32(task_of(node), o.pid).unwrap_or(0);
    let broken = links::walk(kernel, o.list, |node| _ = listed.put(pid_of(node), true))?;
    if let Some(last) = broken {
        report.add(links::add_link_fix(
            kernel,
            o.list,
            last,
            finding_for(kernel, o, Cause::TaskLink, task_of(last)),
        ));
    }

    tracker.begin();
    let mut check_pid = |pid: u64| {
        // The first list in `pid.tasks` has the task with this thread id, and the second the one
        // with this process id.
        let Ok(holder @ 1..) = kernel.u64(pid, o.holders) else { return Ok(()) };
        let task = holder.wrapping_sub(o.pid_links);
        if kernel.u64(pid, o.holders + 8)? == 0 {
            if !links::is_linked(kernel, task.wrapping_add(o.thread_link)) {
                report.add(finding_for(kernel, o, Cause::UnlistedThread, task));
            }
        } else if !listed.put(kernel.u32(task, o.pid)?, false) && broken.is_none() {
            let finding = finding_for(kernel, o, Cause::UnlistedProcess, task);
            report.add(links::insert(kernel, o.list, task.wrapping_add(o.link), finding)?);
        }
        tracker.check(kernel, plan, task, report)
    };
    // One thread that cannot be read must not hide the rest.
    let mut outcome = Ok(());
    visit_tree(kernel, o, kernel.u64(o.pids, 0)?, 0, &mut |pid| {
        outcome = outcome.and(check_pid(pid))
    })?;

    links::walk(kernel, o.list, |node| {
        if listed.put(pid_of(node), false) {
            report.add(finding_for(kernel, o, Cause::MissingFromPidTable, task_of(node)));
        }
    })?;
    outcome
}

/// Visits the pointers in an xarray.
fn visit_tree(
    kernel: &Kernel<MappedRam>,
    o: &Tasks,
    entry: u64,
    depth: u32,
    visit: &mut impl FnMut(u64),
) -> Result<()> {
    kernel.memory.tick()?;
    match (entry & 3, entry) {
        (_, ..=4096) | (1 | 3, _) => {}
        (0, _) => visit(entry),
        _ if depth > 6 => return Err(Fault::Cycle(entry)),
        _ => {
            for slot in 0..64 {
                visit_tree(
                    kernel,
                    o,
                    kernel.u64(entry - 2, o.slots + 8 * slot)?,
                    depth + 1,
                    visit,
                )?;
            }
        }
    }
    Ok(())
}
