//! Processes, their threads, and their memory.

use crate::list::List;
use crate::{Fault, Kernel, Memory, Offset, PageTables, Result, at, none_if_raced};

#[derive(Clone, Copy, Debug)]
pub struct Offsets {
    /// The address of `init_task`.
    pub init_task: u64,
    // In `task_struct`.
    pub tasks: Offset,
    pub thread_node: Offset,
    pub start_time: Offset,
    pub start_boottime: Offset,
    pub pid: Offset,
    pub tgid: Offset,
    pub comm: Offset,
    pub state: Offset,
    pub exit_state: Offset,
    pub cpu: Offset,
    pub runtime: Offset,
    pub real_parent: Offset,
    pub real_cred: Offset,
    pub signal: Offset,
    pub mm: Offset,
    /// In `cred`.
    pub uid: Offset,
    // In `signal_struct`.
    pub thread_head: Offset,
    pub dead_runtime: Offset,
    // In `mm_struct`.
    pub pgd: Offset,
    pub context_id: Offset,
    pub start_code: Offset,
    pub end_code: Offset,
    pub arg_start: Offset,
    pub arg_end: Offset,
    pub env_start: Offset,
    pub env_end: Offset,
    /// The counts of file, anonymous and shared pages.
    pub rss: [Offset; 3],
    /// Where those are per-CPU counters.
    pub rss_per_cpu: Option<PerCpu>,
    pub cgroups: Option<Cgroups>,
    /// The task's flags, and in `signal_struct` the two times of its reaped children.
    pub flags: Offset,
    pub reaped: [Offset; 2],
    /// The addresses of the counts of forks and of threads.
    pub total_forks: u64,
    pub nr_threads: u64,
    pub current: Option<PerCpu>,
}

#[derive(Clone, Copy, Debug)]
pub struct PerCpu {
    /// The offset from a counter's count to its per-CPU pointer; or, for the running task, its
    /// offset in each CPU's area.
    pub counters: Offset,
    /// The address of `__per_cpu_offset`, and its length.
    pub bases: u64,
    pub cpus: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Cgroups {
    /// The pointers to follow from a task to its `kernfs_node`.
    pub to_node: [Offset; 3],
    pub name: Offset,
    pub parent: Offset,
}

/// What a walk reads of every task.
#[derive(Clone, Copy, Debug)]
pub struct Task {
    pub address: u64,
    /// The pid of its process. The thread's own id changes if another thread calls exec.
    pub pid: u32,
    pub start_time: u64,
    /// As `ps` shows it.
    pub state: u8,
    name: [u8; 16],
}

impl Task {
    pub fn name(&self) -> &[u8] {
        self.name.split(|&byte| byte == 0).next().unwrap_or_default()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Thread {
    pub task: Task,
    pub tid: u32,
    pub cpu: u32,
    pub runtime: u64,
}

/// What is shared by a process's threads.
#[derive(Clone, Copy, Debug)]
pub struct Details {
    pub ppid: u32,
    pub uid: u32,
    /// Zero for a kernel thread or a zombie.
    pub mm: u64,
    pub rss_pages: u64,
    /// The CPU time of threads that have exited.
    pub dead_runtime: u64,
}

pub struct Tasks<'a, M> {
    pub kernel: Kernel<'a, M>,
    pub offsets: &'a Offsets,
}

/// The letter for a task's state bits, which are part of the kernel's tracing interface.
fn state_letter(bits: u32) -> u8 {
    const IDLE: u32 = 0x402;
    // Waiting for a sleeping spinlock, or frozen.
    const BLOCKED: u32 = 0x1000 | 0x8000;
    match bits & 0x7f {
        _ if bits & IDLE == IDLE => b'I',
        0 if bits & BLOCKED != 0 => b'D',
        shown => b"RSDTtXZP"[(32 - shown.leading_zeros()) as usize],
    }
}

impl<M: Memory> Tasks<'_, M> {
    #[inline(always)]
    fn task(&self, address: u64) -> Result<Task> {
        let (kernel, o) = (&self.kernel, self.offsets);
        let mut name = [0; 16];
        kernel.memory.read(kernel.physical(at(address, o.comm))?, &mut name)?;
        Ok(Task {
            address,
            pid: kernel.u32(address, o.tgid)?,
            start_time: kernel.u64(address, o.start_time)?,
            state: state_letter(kernel.u32(address, o.state)? | kernel.u32(address, o.exit_state)?),
            name,
        })
    }

    /// Visits the main thread of every process that lives throughout; some more than once.
    pub fn processes(&self, keep: impl FnMut(Task) -> Result<()>) -> Result<()> {
        let o = self.offsets;
        let list = List { head: at(o.init_task, o.tasks), link: o.tasks, stamp: o.start_time };
        list.walk(&self.kernel, |address| self.task(address), keep)
    }

    /// Whatever thread is at an address now.
    #[inline]
    pub fn thread(&self, address: u64) -> Result<Thread> {
        let (kernel, o) = (&self.kernel, self.offsets);
        let (tid, cpu) = (kernel.u32(address, o.pid)?, kernel.u32(address, o.cpu)?);
        Ok(Thread { task: self.task(address)?, tid, cpu, runtime: kernel.u64(address, o.runtime)? })
    }

    /// The address of the thread that each CPU runs just now.
    pub fn running(&self) -> impl Iterator<Item = u64> {
        let each = move |PerCpu { counters, bases, cpus }| {
            (0..u64::from(cpus)).filter_map(move |cpu| {
                self.kernel.u64(counters, self.kernel.u64(bases, 8 * cpu).ok()?).ok()
            })
        };
        self.offsets.current.into_iter().flat_map(each)
    }

    /// Two counts, of which one changes whenever a thread comes or goes.
    pub fn fork_and_thread_counts(&self) -> Result<(u64, u32)> {
        Ok((
            self.kernel.u64(self.offsets.total_forks, 0)?,
            self.kernel.u32(self.offsets.nr_threads, 0)?,
        ))
    }

    /// The CPU time of a process's threads that have ended, and of the children that it has reaped.
    pub fn past_runtime(&self, process: &Task) -> Result<(u64, u64)> {
        let signal = self.kernel.u64(process.address, self.offsets.signal)?;
        let [user, system] = self.offsets.reaped.map(|offset| self.kernel.u64(signal, offset));
        Ok((self.kernel.u64(signal, self.offsets.dead_runtime)?, user?.saturating_add(system?)))
    }

    pub fn is_kernel_thread(&self, task: &Task) -> Result<bool> {
        const PF_KTHREAD: u32 = 0x0020_0000;
        Ok(self.kernel.u32(task.address, self.offsets.flags)? & PF_KTHREAD != 0)
    }

    /// Visits a process's threads, some more than once.
    pub fn threads(&self, process: &Task, keep: impl FnMut(Thread) -> Result<()>) -> Result<()> {
        let (kernel, o) = (&self.kernel, self.offsets);
        let head = at(kernel.u64(process.address, o.signal)?, o.thread_head);
        let visit = |address| {
            let thread = self.thread(address)?;
            // The head is freed with the process, and may have been reused by now.
            if thread.task.pid == process.pid { Ok(thread) } else { Err(Fault::Broken(head)) }
        };
        let list = List { head, link: o.thread_node, stamp: o.start_time };
        list.walk(kernel, visit, keep)
    }

    /// A thread that has the process's memory, with its `mm_struct`. The main thread loses that if
    /// it ends before the others.
    pub fn with_memory(&self, process: &Task) -> Result<Option<(Task, u64)>> {
        let holder = |task: Task| {
            let mm = self.kernel.u64(task.address, self.offsets.mm).ok()?;
            (mm != 0).then_some((task, mm))
        };
        let mut found = holder(*process);
        if found.is_none() && process.state == b'Z' {
            none_if_raced(self.threads(process, |thread| {
                found = found.or(holder(thread.task));
                Ok(())
            }))?;
        }
        Ok(found)
    }

    /// Whether the task is still alive, and its `task_struct` has not been reused.
    pub fn is_current(&self, task: &Task) -> Result<bool> {
        let now = none_if_raced(self.task(task.address))?;
        Ok(now.is_some_and(|now| {
            (now.pid, now.start_time) == (task.pid, task.start_time) && now.state != b'X'
        }))
    }

    pub fn details(&self, task: &Task) -> Result<Details> {
        let (kernel, o, task) = (&self.kernel, self.offsets, task.address);
        let mm = kernel.u64(task, o.mm)?;
        Ok(Details {
            ppid: kernel.u32(kernel.u64(task, o.real_parent)?, o.tgid)?,
            uid: kernel.u32(kernel.u64(task, o.real_cred)?, o.uid)?,
            mm,
            rss_pages: if mm == 0 { 0 } else { none_if_raced(self.rss_pages(mm))?.unwrap_or(0) },
            dead_runtime: kernel.u64(kernel.u64(task, o.signal)?, o.dead_runtime)?,
        })
    }

    fn rss_pages(&self, mm: u64) -> Result<u64> {
        let (kernel, mut total) = (&self.kernel, 0u64);
        for offset in self.offsets.rss {
            let mut count = kernel.u64(mm, offset)? as i64;
            if let Some(PerCpu { counters, bases, cpus }) = self.offsets.rss_per_cpu {
                let counters = kernel.u64(mm, offset + counters)?;
                for cpu in (0..u64::from(cpus)).take_while(|_| counters != 0) {
                    kernel.memory.tick()?;
                    let share = kernel.u32(counters, kernel.u64(bases, 8 * cpu)?)? as i32;
                    count = count.wrapping_add(share.into());
                }
            }
            total = total.saturating_add(count.max(0) as u64);
        }
        Ok(total)
    }

    /// Runs `read` in a process's address space. `None` if it has none, or if that was replaced
    /// meanwhile.
    fn in_space<T>(
        &self,
        task: &Task,
        read: impl FnOnce(u64, PageTables) -> Result<T>,
    ) -> Result<Option<T>> {
        let (kernel, o) = (&self.kernel, self.offsets);
        // A freed `mm_struct` is soon reused, but its context id never is.
        let identify = || {
            let mm = kernel.u64(task.address, o.mm)?;
            let id = kernel.u64(mm, o.context_id)?;
            Ok((kernel.u64(task.address, o.mm)? == mm).then_some((mm, id)))
        };
        let Some(Some(space @ (mm, _))) = none_if_raced(identify())? else { return Ok(None) };
        let outcome = self.tables(mm).and_then(|tables| read(mm, tables));
        let same = none_if_raced(identify())? == Some(Some(space)) && self.is_current(task)?;
        same.then_some(outcome).transpose()
    }

    pub fn tables(&self, mm: u64) -> Result<PageTables> {
        let root = self.kernel.physical(self.kernel.u64(mm, self.offsets.pgd)?)?;
        Ok(PageTables { root, ..self.kernel.map.tables })
    }

    /// Reads a process's memory. Returns false if it has none any more.
    pub fn read(&self, task: &Task, address: u64, buffer: &mut [u8]) -> Result<bool> {
        let read = |_, tables: PageTables| tables.read(self.kernel.memory, address, buffer);
        Ok(self.in_space(task, read)?.is_some())
    }

    /// A process's arguments, each ended by a NUL. Empty if it has none, if they are swapped out,
    /// or if it is in the middle of an exec. As in /proc/PID/cmdline, a process that has written a
    /// title over their last NUL has that instead, which may run on into its environment.
    pub fn arguments<'b>(&self, task: &Task, buffer: &'b mut [u8]) -> Result<&'b [u8]> {
        let (kernel, o) = (&self.kernel, self.offsets);
        let read = |mm, tables: PageTables| {
            let (start, end) = (kernel.u64(mm, o.arg_start)?, kernel.u64(mm, o.arg_end)?);
            let mut last = [0];
            let has_title = start < end
                && tables.read(kernel.memory, end - 1, &mut last).is_ok_and(|()| last != [0]);
            let end = match has_title && kernel.u64(mm, o.env_start)? == end {
                true => kernel.u64(mm, o.env_end)?.max(end),
                false => end,
            };
            let len = end.saturating_sub(start).min(buffer.len() as u64) as usize;
            // A page that was copied on write meanwhile may belong to another process by now.
            let ends = || {
                [start, at(start, len.max(1) as u64 - 1)]
                    .map(|a| tables.translate(kernel.memory, a))
            };
            let before = ends();
            tables.read(kernel.memory, start, &mut buffer[..len])?;
            let title = || buffer[..len].iter().position(|&byte| byte == 0).filter(|_| has_title);
            Ok(if ends() == before { title().unwrap_or(len) } else { 0 })
        };
        let len = none_if_raced(self.in_space(task, read))?.flatten().unwrap_or(0);
        Ok(&buffer[..len])
    }

    /// A task's path in the unified cgroup hierarchy. A path that is too long is truncated at the
    /// front.
    pub fn cgroup<'b>(&self, task: &Task, buffer: &'b mut [u8]) -> Result<&'b [u8]> {
        let (kernel, Some(o)) = (&self.kernel, self.offsets.cgroups) else { return Ok(b"") };
        let mut node =
            o.to_node.iter().try_fold(task.address, |from, &field| kernel.u64(from, field))?;
        let mut start = buffer.len();
        while let parent @ 1.. = kernel.u64(node, o.parent)? {
            let mut name = [0; 255];
            let name = kernel.string(kernel.u64(node, o.name)?, &mut name)?;
            let Some(slash) = start.checked_sub(name.len() + 1) else { break };
            buffer[slash] = b'/';
            buffer[slash + 1..start].copy_from_slice(name);
            (start, node) = (slash, parent);
        }
        Ok(if start == buffer.len() { b"/" } else { &buffer[start..] })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn states_read_as_in_ps() {
        let letters = [0, 1, 0x102, 0x402, 0x104, 0x20 | 0x80, 0x1000].map(super::state_letter);
        assert_eq!(&letters, b"RSDITZD");
    }
}
