//! Reads the signs of life. Only their history, which the daemon keeps, says what they mean.

use yagura_walk::{Kernel, Memory, Result};

use crate::brief::Vitals;
use crate::report::{Cpu, Pulse};

pub fn take<M: Memory>(kernel: &Kernel<M>, o: &Vitals, pulse: &mut Pulse) -> Result<()> {
    pulse.is_up = (u64::from(kernel.u32(o.system_state, 0)?) == o.running).into();
    pulse.has_panicked = (kernel.u32(o.panic_cpu, 0)? != u32::MAX).into();
    pulse.has_kdump = (o.crash_image != 0 && kernel.u64(o.crash_image, 0)? != 0).into();
    pulse.is_kdump = (o.core_header != 0 && kernel.u64(o.core_header, 0)? != u64::MAX).into();
    pulse.oopses = kernel.u32(o.die_counter, 0)?.into();
    pulse.jiffies = kernel.u64(o.jiffies, 0)?;
    pulse.cpu_count = o.cpu_count.min(pulse.cpus.len() as u64);
    let mut wakes_at = if o.last_tick == 0 { 0 } else { u64::MAX };
    for (index, cpu) in (0..pulse.cpu_count).zip(&mut pulse.cpus) {
        let base = kernel.u64(o.cpu_bases, 8 * index)?;
        let queue = base.wrapping_add(o.run_queue);
        let task = kernel.u64(queue, o.current)?;
        let is_idle = task == kernel.u64(queue, o.idle)?;
        // A task starts with its flags.
        let is_wanted = match is_idle {
            true => kernel.u32(queue, o.runnable)? > 0,
            false => kernel.u64(task, 0)? & o.need_resched != 0,
        };
        // A CPU that has never been online has no timer.
        let next_event = || kernel.u64(kernel.u64(base, o.timer)?, o.next_event);
        wakes_at =
            wakes_at.min(if is_idle && !is_wanted { next_event().unwrap_or(u64::MAX) } else { 0 });
        *cpu = Cpu {
            task: if is_idle { 0 } else { task },
            is_wanted: is_wanted.into(),
            clock: kernel.u64(queue, o.clock)?,
            switches: kernel.u64(queue, o.switches)?,
        };
    }
    pulse.sleep_ns = wakes_at.saturating_sub(kernel.u64(o.last_tick, 0).unwrap_or(0));
    Ok(())
}
