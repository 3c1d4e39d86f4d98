//! How far the guest's time of day is ahead of the host's.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use yagura_wire::session::request::Op;

use crate::Result;
use crate::session::Session;
use crate::settings::settings;

/// A slower comparison is too inexact, and is tried again.
const MAX_ROUND_TRIP: Duration = Duration::from_millis(10);

static SHIFT: AtomicI64 = AtomicI64::new(0);

/// What to add to the host's time of day, in nanoseconds. Touches no thread-local storage.
#[inline]
pub fn time_shift() -> i64 {
    SHIFT.load(Relaxed)
}

pub fn init() {
    SHIFT.store(settings().time_shift.unwrap_or(0), Relaxed);
}

/// Compares the two clocks, and changes the shift only if it is certainly wrong.
pub fn compare_clocks(session: &Session) -> Result<()> {
    for _ in (0..3).filter(|_| session.can_resume && settings().time_shift.is_some()) {
        let (started, guest) = (Instant::now(), session.call(Op::Clock(true))?.result);
        let (now, taken) = (clock_gettime(ClockId::Realtime), started.elapsed());
        let lowest = guest.saturating_sub(now.tv_sec * 1_000_000_000 + now.tv_nsec);
        let highest = lowest.saturating_add(taken.as_nanos() as i64);
        if guest > 0 {
            SHIFT.store(time_shift().clamp(lowest, highest), Relaxed);
        }
        if taken < MAX_ROUND_TRIP {
            break;
        }
    }
    Ok(())
}
