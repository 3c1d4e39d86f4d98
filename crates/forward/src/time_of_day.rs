//! How far the guest's time of day is ahead of the host's.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{Duration, Instant};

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

/// By a system call, since libc and the vDSO give this process the guest's time.
fn host_time() -> i64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the kernel writes one timespec.
    unsafe { libc::syscall(libc::SYS_clock_gettime, libc::CLOCK_REALTIME, &raw mut now) };
    now.tv_sec * 1_000_000_000 + now.tv_nsec
}

/// Compares the two clocks, and changes the shift only if it is certainly wrong.
pub fn compare_clocks(session: &Session) -> Result<()> {
    for _ in (0..3).filter(|_| session.can_resume && settings().time_shift.is_some()) {
        let (started, guest) = (Instant::now(), session.call(Op::Clock(true))?.result);
        let (now, taken) = (host_time(), started.elapsed());
        let lowest = guest.saturating_sub(now);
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
