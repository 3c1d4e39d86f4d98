//! Decides whether a side polls the queue before it sleeps.
//!
//! Polling pays only while the peer runs on another core and answers soon. If the two share a core,
//! polling keeps the peer from running at all. Neither side can see that directly, so each backs off
//! after polls that found nothing, and tries again from time to time.

/// At most one wait in `1 << MAX_FAILURES` is spent on a poll that fails.
const MAX_FAILURES: u32 = 6;

#[derive(Default)]
pub struct PollingBackoff {
    consecutive_failures: u32,
    waits_to_skip: u32,
}

impl PollingBackoff {
    /// Must be called once for each wait.
    #[inline(always)]
    pub fn should_poll(&mut self) -> bool {
        let should_poll = self.waits_to_skip == 0;
        self.waits_to_skip = self.waits_to_skip.saturating_sub(1);
        should_poll
    }

    /// Records whether the peer answered within the polling time.
    #[inline(always)]
    pub fn record(&mut self, has_succeeded: bool) {
        if has_succeeded {
            self.consecutive_failures = 0;
        } else {
            // Every burst of calls ends in one failure, which must not slow down the next burst.
            self.waits_to_skip = (1 << self.consecutive_failures) - 1;
            self.consecutive_failures = MAX_FAILURES.min(self.consecutive_failures + 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn polls_in(backoff: &mut PollingBackoff, waits: usize, has_succeeded: bool) -> usize {
        let mut wait = || backoff.should_poll().then(|| backoff.record(has_succeeded));
        (0..waits).filter_map(|_| wait()).count()
    }

    #[test]
    fn polling_backs_off_while_it_fails_and_resumes_when_it_succeeds() {
        let mut backoff = PollingBackoff::default();
        assert_eq!(polls_in(&mut backoff, 1, false) + polls_in(&mut backoff, 9, true), 10);
        polls_in(&mut backoff, 100, false);
        assert_eq!(polls_in(&mut backoff, 640, false), 10);
        polls_in(&mut backoff, 64, true);
        assert_eq!(polls_in(&mut backoff, 100, true), 100);
    }
}
