//! When to end pre-copy, and when to throttle the guest.

use std::time::Duration;

use crate::PAGE;

/// So few that another round would take longer than sending them.
const FEW_PAGES: u64 = 256;
const MIN_SHARE: f64 = 1.0 / 256.0;
/// How many rounds may make too little progress at the maximum throttle.
const MAX_FUTILE_ROUNDS: u32 = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    Again,
    SwitchOver,
    GiveUp,
}

pub struct Pace {
    /// The part of the downtime that may go to pages. The rest is for the devices.
    allowance: Duration,
    pages: u64,
    time: Duration,
    /// The share of the time in which the vCPUs run.
    pub share: f64,
    rounds_left: u32,
}

impl Pace {
    pub fn new(downtime: Duration) -> Self {
        Self {
            allowance: downtime / 2,
            pages: 0,
            time: Duration::ZERO,
            share: 1.0,
            rounds_left: MAX_FUTILE_ROUNDS,
        }
    }

    /// After a round that sent `sent` pages in `time`, during which `dirty` were written.
    pub fn next(&mut self, sent: u64, time: Duration, dirty: u64) -> Next {
        // A small round is all latency, and says nothing of the rate.
        if sent > FEW_PAGES || self.pages == 0 {
            (self.pages, self.time) = (self.pages / 2 + sent, self.time / 2 + time);
        }
        let fits = self.time.as_secs_f64() * dirty as f64
            <= self.allowance.as_secs_f64() * self.pages as f64;
        let converges = 2 * dirty < sent;
        match (fits, converges) {
            (true, true) if dirty > FEW_PAGES => Next::Again,
            (true, _) => Next::SwitchOver,
            (false, true) => Next::Again,
            (false, false) if self.share > MIN_SHARE => {
                // A guest that rewrote nearly everything may be far faster than that shows.
                self.share =
                    MIN_SHARE.max(self.share / if 4 * dirty > 3 * sent { 4.0 } else { 2.0 });
                Next::Again
            }
            (false, false) => {
                self.rounds_left -= 1;
                if self.rounds_left == 0 { Next::GiveUp } else { Next::Again }
            }
        }
    }
}

/// How long the vCPUs run and then pause, to run for a `share` of the time.
pub fn duty(share: f64) -> (Duration, Duration) {
    let on = Duration::from_millis(20).mul_f64(share).max(Duration::from_millis(1));
    (on, on.mul_f64((1.0 - share) / share))
}

pub fn bytes(pages: u64) -> u64 {
    pages * PAGE as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A guest that rewrites up to 50,000 pages, over a link of 25,000 a second.
    fn simulate(pages_a_second: f64) -> (Next, f64, u64) {
        let (mut pace, mut sent) = (Pace::new(Duration::from_millis(50)), 500_000);
        loop {
            let time = sent as f64 / 25_000.0;
            let dirty = 50_000.min((time * pages_a_second * pace.share) as u64);
            match pace.next(sent, Duration::from_secs_f64(time), dirty) {
                Next::Again => sent = dirty,
                end => return (end, pace.share, dirty),
            }
        }
    }

    #[test]
    fn only_a_guest_that_writes_faster_than_the_link_is_throttled() {
        let (end, share, left) = simulate(5_000.0);
        assert!(end == Next::SwitchOver && share == 1.0 && left <= 625);
        let (end, share, left) = simulate(500_000.0);
        assert!(end == Next::SwitchOver && share < 0.05 && left <= 625, "{share} {left}");
        assert_eq!(simulate(1e9).0, Next::GiveUp);
    }
}
