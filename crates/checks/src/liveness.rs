//! Samples the kernel's liveness counters. The daemon interprets them by comparing successive
//! samples.

use yagura_walk::{Kernel, Memory, Result};

use crate::input::LivenessOffsets;
use crate::report::{Cpu, LivenessSample};

pub fn sample<M: Memory>(
    kernel: &Kernel<M>,
    o: &LivenessOffsets,
    sample: &mut LivenessSample,
) -> Result<()> {
    sample.is_up = (u64::from(kernel.u32(o.system_state, 0)?) == o.running).into();
    sample.has_panicked = (kernel.u32(o.panic_cpu, 0)? != u32::MAX).into();
    sample.has_kdump = (o.crash_image != 0 && kernel.u64(o.crash_image, 0)? != 0).into();
    sample.is_kdump = (o.core_header != 0 && kernel.u64(o.core_header, 0)? != u64::MAX).into();
    sample.oopses = kernel.u32(o.die_counter, 0)?.into();
    sample.jiffies = kernel.u64(o.jiffies, 0)?;
    sample.cpu_count = o.cpu_count.min(sample.cpus.len() as u64);
    let mut wakes_at = if o.last_tick == 0 { 0 } else { u64::MAX };
    for (index, cpu) in (0..sample.cpu_count).zip(&mut sample.cpus) {
        let base = kernel.u64(o.cpu_bases, 8 * index)?;
        let queue = base.wrapping_add(o.run_queue);
        let task = kernel.u64(queue, o.current)?;
        let is_idle = task == kernel.u64(queue, o.idle)?;
        // A task starts with its flags.
        let needs_resched = match is_idle {
            true => kernel.u32(queue, o.runnable)? > 0,
            false => kernel.u64(task, 0)? & o.need_resched != 0,
        };
        // A CPU that has never been online has no timer.
        let next_event = || kernel.u64(kernel.u64(base, o.timer)?, o.next_event);
        wakes_at = wakes_at.min(if is_idle && !needs_resched {
            next_event().unwrap_or(u64::MAX)
        } else {
            0
        });
        *cpu = Cpu {
            task: if is_idle { 0 } else { task },
            needs_resched: needs_resched.into(),
            clock: kernel.u64(queue, o.clock)?,
            switches: kernel.u64(queue, o.switches)?,
        };
    }
    sample.sleep_ns = wakes_at.saturating_sub(kernel.u64(o.last_tick, 0).unwrap_or(0));
    Ok(())
}
