//! Detects panics, oopses and stalls from successive samples. Only time in which the guest could
//! run counts.

use std::time::Duration;

use yagura_checks::report::{Cpu, LivenessSample};

/// How long an oops may take to be printed and to start kdump, which a reboot must not prevent.
const KDUMP_START: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LivenessFailure {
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
    /// The oops count from before the watch.
    oopses: u64,
    /// The time since the first new oops.
    oops_age: Duration,
    /// Each value, and for how long it has not changed although it should have.
    jiffies: (u64, Duration),
    /// A CPU's clock, and its count of switches.
    cpus: Vec<[(u64, Duration); 2]>,
}

fn age(
    (last, stalled_for): &mut (u64, Duration),
    now: u64,
    is_due: bool,
    time: Duration,
) -> Duration {
    *stalled_for = if std::mem::replace(last, now) == now && is_due {
        *stalled_for + time
    } else {
        Duration::ZERO
    };
    *stalled_for
}

impl Liveness {
    pub fn after(oopses: u64) -> Self {
        Self { oopses, ..Self::default() }
    }

    /// `time` is how long the guest could run since the last call.
    pub fn observe(
        &mut self,
        sample: &LivenessSample,
        time: Duration,
        stall: Duration,
    ) -> Vec<LivenessFailure> {
        if sample.has_panicked != 0 {
            return vec![LivenessFailure::Panic];
        }
        self.oops_age += if sample.oopses > self.oopses { time } else { Duration::ZERO };
        let is_settled = self.oops_age >= KDUMP_START || sample.has_kdump == 0;
        let mut failures = Vec::from_iter(
            (sample.oopses > self.oopses && is_settled)
                .then_some(LivenessFailure::Oops(sample.oopses)),
        );
        // A kernel that is shutting down may stop its clock on purpose.
        let is_up = sample.is_up != 0;
        let clock = age(&mut self.jiffies, sample.jiffies, is_up, time);
        let clock = clock.saturating_sub(Duration::from_nanos(sample.sleep_ns));
        self.cpus.resize(sample.cpus().len(), Default::default());
        for (cpu, (&Cpu { task, needs_resched, clock: ticks, switches }, [a, b])) in
            sample.cpus().iter().zip(&mut self.cpus).enumerate()
        {
            let stalled_for = age(a, ticks, is_up && task != 0, time).max(age(
                b,
                switches,
                is_up && needs_resched != 0,
                time,
            ));
            // If the clock has stalled too, only that is reported.
            failures.extend(
                (stalled_for >= stall && clock < stall / 2)
                    .then_some(LivenessFailure::StuckCpu { cpu, task }),
            );
        }
        failures.extend((clock >= stall).then_some(LivenessFailure::StalledClock));
        failures
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;

    #[test]
    fn only_time_in_which_the_guest_could_run_counts_towards_a_stall() {
        let (mut liveness, mut sample) = (Liveness::default(), LivenessSample::zeroed());
        (sample.is_up, sample.jiffies) = (1, 5);
        let mut after = |sample: &LivenessSample, seconds| {
            liveness.observe(sample, Duration::from_secs(seconds), Duration::from_secs(20))
        };
        assert!([99, 19, 0, 0].iter().all(|&seconds| after(&sample, seconds).is_empty()));
        assert_eq!(after(&sample, 1), [LivenessFailure::StalledClock]);
        sample.sleep_ns = 30_000_000_000;
        assert_eq!((after(&sample, 29).len(), after(&sample, 1).len()), (0, 1));
        sample.is_up = 0;
        assert_eq!(after(&sample, 99), []);
    }
}
