//! Work that goes on until it succeeds.

use std::time::Duration;

use yagura_wire::backoff::Backoff;

use super::error::Result;

pub trait Background: Sized {
    /// Runs `work` on another thread. If that fails, the next daemon finds the work in the journal.
    fn spawn(&self, work: impl FnOnce(&Self) + Send + 'static);

    fn sleep(&self, time: Duration);
}

/// Retries `attempt` with exponential back-off until it succeeds.
pub(super) fn retry<T>(
    clock: &impl Background,
    what: &str,
    mut attempt: impl FnMut() -> Result<T>,
) -> T {
    let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(2));
    let mut failures = 0u64;
    loop {
        match attempt() {
            Ok(done) => return done,
            // The first failure is often a connection that has just closed.
            Err(error) if failures.is_power_of_two() => {
                tracing::warn!(%error, "cannot {what} yet; retrying")
            }
            Err(_) => {}
        }
        failures += 1;
        clock.sleep(backoff.next_delay());
    }
}
