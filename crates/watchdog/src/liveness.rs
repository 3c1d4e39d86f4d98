//! What the history of a kernel's pulse says. Only time in which the guest could run counts.

use std::time::Duration;

use yagura_checks::report::{Cpu, Pulse};

/// How long an oops may take to print itself and start kdump, which a reboot must not forestall.
const KDUMP_START: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ailment {
    Panic,
    /// How many there have been in this boot.
    Oops(u64),
    StalledClock,
    StuckCpu {
        cpu: usize,
        task: u64,
    },
}

#[derive(Default)]
pub struct Liveness {
    /// Those from before the watch.
    oopses: u64,
    /// Since the first of the others.
    oops_age: Duration,
    /// Each value, and for how long it has not changed although it should have.
    jiffies: (u64, Duration),
    /// A CPU's clock, and its count of switches.
    cpus: Vec<[(u64, Duration); 2]>,
}

fn age((last, still): &mut (u64, Duration), now: u64, is_due: bool, time: Duration) -> Duration {
    *still =
        if std::mem::replace(last, now) == now && is_due { *still + time } else { Duration::ZERO };
    *still
}

impl Liveness {
    pub fn after(oopses: u64) -> Self {
        Self { oopses, ..Self::default() }
    }

    /// `time` is how long the guest has had since the last call.
    pub fn observe(&mut self, pulse: &Pulse, time: Duration, stall: Duration) -> Vec<Ailment> {
        if pulse.has_panicked != 0 {
            return vec![Ailment::Panic];
        }
        self.oops_age += if pulse.oopses > self.oopses { time } else { Duration::ZERO };
        let is_settled = self.oops_age >= KDUMP_START || pulse.has_kdump == 0;
        let mut ailments = Vec::from_iter(
            (pulse.oopses > self.oopses && is_settled).then_some(Ailment::Oops(pulse.oopses)),
        );
        // One that is shutting down may stop on purpose.
        let is_up = pulse.is_up != 0;
        let clock = age(&mut self.jiffies, pulse.jiffies, is_up, time);
        let clock = clock.saturating_sub(Duration::from_nanos(pulse.sleep_ns));
        self.cpus.resize(pulse.cpus().len(), Default::default());
        for (cpu, (&Cpu { task, is_wanted, clock: ticks, switches }, [a, b])) in
            pulse.cpus().iter().zip(&mut self.cpus).enumerate()
        {
            let still = age(a, ticks, is_up && task != 0, time).max(age(
                b,
                switches,
                is_up && is_wanted != 0,
                time,
            ));
            // While the clock stands still too, that is the finding.
            ailments.extend(
                (still >= stall && clock < stall / 2).then_some(Ailment::StuckCpu { cpu, task }),
            );
        }
        ailments.extend((clock >= stall).then_some(Ailment::StalledClock));
        ailments
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;

    #[test]
    fn only_time_that_the_guest_had_counts_towards_a_stall() {
        let (mut liveness, mut pulse) = (Liveness::default(), Pulse::zeroed());
        (pulse.is_up, pulse.jiffies) = (1, 5);
        let mut after = |pulse: &Pulse, seconds| {
            liveness.observe(pulse, Duration::from_secs(seconds), Duration::from_secs(20))
        };
        assert!([99, 19, 0, 0].iter().all(|&seconds| after(&pulse, seconds).is_empty()));
        assert_eq!(after(&pulse, 1), [Ailment::StalledClock]);
        pulse.sleep_ns = 30_000_000_000;
        assert_eq!((after(&pulse, 29).len(), after(&pulse, 1).len()), (0, 1));
        pulse.is_up = 0;
        assert_eq!(after(&pulse, 99), []);
    }
}
