//! Tells a worker when its tool should compare the guest's time of day with the host's again.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::time::{
    ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, clock_gettime,
    timerfd_create, timerfd_settime,
};

use crate::sys;

/// NTP changes a clock's rate by at most 0.05%, which is 2.5 ms in this time.
const INTERVAL: Timespec = Timespec { tv_sec: 5, tv_nsec: 0 };

/// Becomes readable when the clock is set, and otherwise after [`INTERVAL`].
pub struct ClockWatch(OwnedFd);

impl ClockWatch {
    pub fn new() -> Result<Self, Errno> {
        let timer = timerfd_create(TimerfdClockId::Realtime, TimerfdFlags::NONBLOCK)?;
        let watch = Self(sys::move_above_tool_fds(timer)?);
        watch.restart().map(|()| watch)
    }

    pub fn restart(&self) -> Result<(), Errno> {
        let it_value = clock_gettime(ClockId::Realtime) + INTERVAL;
        let time = Itimerspec { it_interval: Timespec::default(), it_value };
        let flags = TimerfdTimerFlags::ABSTIME | TimerfdTimerFlags::CANCEL_ON_SET;
        match timerfd_settime(&self.0, flags, &time) {
            // The clock was set, and the timer has been restarted all the same.
            Ok(_) | Err(Errno::CANCELED) => Ok(()),
            Err(errno) => Err(errno),
        }
    }
}

impl AsFd for ClockWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
