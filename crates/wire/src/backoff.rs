//! Exponential back-off for loops that retry or poll, on the host and in the guest.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// An endless series of growing delays, without jitter, that can start over.
#[derive(Debug)]
pub struct Backoff {
    builder: ExponentialBuilder,
    later: ExponentialBackoff,
    delay: Duration,
}

impl Backoff {
    /// The delay doubles from `min` up to `max`.
    pub fn new(min: Duration, max: Duration) -> Self {
        Self::with_factor(min, max, 2.0)
    }

    /// The delay grows by `factor` from `min` up to `max`.
    pub fn with_factor(min: Duration, max: Duration, factor: f32) -> Self {
        let builder = ExponentialBuilder::new().with_min_delay(min).with_max_delay(max);
        Self::start(builder.with_factor(factor).without_max_times())
    }

    fn start(builder: ExponentialBuilder) -> Self {
        let mut backoff = Self { builder, later: builder.build(), delay: Duration::ZERO };
        backoff.increase();
        backoff
    }

    /// The current delay.
    pub fn delay(&self) -> Duration {
        self.delay
    }

    pub fn increase(&mut self) {
        self.delay = self.later.next().unwrap_or(self.delay);
    }

    /// Returns the current delay, and increases it for the next call.
    pub fn next_delay(&mut self) -> Duration {
        let delay = self.delay;
        self.increase();
        delay
    }

    /// Returns to the minimum delay.
    pub fn reset(&mut self) {
        *self = Self::start(self.builder);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds<const N: usize>(backoff: &mut Backoff) -> [f64; N] {
        std::array::from_fn(|_| backoff.next_delay().as_secs_f64())
    }

    #[test]
    fn the_delay_doubles_up_to_the_maximum_until_it_is_reset() {
        let mut backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(3));
        assert_eq!(seconds(&mut backoff), [0.25, 0.5, 1.0, 2.0, 3.0, 3.0]);
        backoff.reset();
        assert_eq!(backoff.delay(), Duration::from_millis(250));
        assert_eq!(seconds(&mut backoff), [0.25, 0.5]);
    }

    #[test]
    fn the_delay_grows_by_the_given_factor() {
        let mut backoff = Backoff::with_factor(Duration::from_secs(3), Duration::from_secs(9), 1.5);
        assert_eq!(seconds(&mut backoff), [3.0, 4.5, 6.75, 9.0]);
    }
}
