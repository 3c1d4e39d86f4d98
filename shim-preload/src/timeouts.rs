//! Converts a timeout that the program has computed from the guest's time of day into the host's.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use yagura_forward::{memory, time_shift};

use crate::Args;

const SECOND: i64 = 1_000_000_000;

/// A wait must run at the program's own call site, so its converted timeout has to outlive the hook. A
/// timeout's address selects its slot, which has room for a `struct itimerspec`.
static SLOTS: [[AtomicI64; 4]; 4093] = [const { [const { AtomicI64::new(0) }; 4] }; _];

/// Which argument points to a time of day, and how many words precede that time.
fn absolute_timeout(number: i64, args: &Args) -> Option<(usize, usize)> {
    match (number, args[1] as i32) {
        (libc::SYS_futex, op) => {
            let command = op & libc::FUTEX_CMD_MASK;
            let is_realtime = op & libc::FUTEX_CLOCK_REALTIME != 0 && command != libc::FUTEX_WAIT;
            (is_realtime || command == libc::FUTEX_LOCK_PI).then_some((3, 0))
        }
        (libc::SYS_clock_nanosleep, flags) => (args[0] as i32 == libc::CLOCK_REALTIME
            && flags & libc::TIMER_ABSTIME != 0)
            .then_some((2, 0)),
        (libc::SYS_timerfd_settime, flags) => (flags & libc::TFD_TIMER_ABSTIME != 0
            && is_realtime_timer(args[0] as i32))
        .then_some((2, 2)),
        (libc::SYS_timer_settime, flags) => (flags & libc::TIMER_ABSTIME != 0
            && is_realtime_posix_timer(args[0] as i32))
        .then_some((2, 2)),
        (libc::SYS_mq_timedreceive | libc::SYS_mq_timedsend, _) => Some((4, 0)),
        _ => None,
    }
}

fn is_realtime_timer(fd: i32) -> bool {
    let read = || std::fs::read_to_string(format!("/proc/self/fdinfo/{fd}")).ok();
    yagura_forward::run_as_shim(read).flatten().is_some_and(|info| info.contains("clockid: 0\n"))
}

fn is_realtime_posix_timer(id: i32) -> bool {
    let read = || {
        let (timers, heading) =
            (std::fs::read_to_string("/proc/self/timers").ok()?, format!("ID: {id}"));
        let mut lines = timers.lines().skip_while(|line| *line != heading);
        Some(lines.find_map(|line| line.strip_prefix("ClockID: "))? == "0")
    };
    yagura_forward::run_as_shim(read) == Some(Some(true))
}

/// Whether [`convert`] may have to change a call. Touches no thread-local storage.
#[inline]
pub fn may_need_conversion(number: i64, args: &Args) -> bool {
    let is_timed = match number {
        // Finding a timer's clock means reading a file.
        libc::SYS_timer_settime | libc::SYS_timerfd_settime => true,
        _ => absolute_timeout(number, args).is_some_and(|(index, _)| args[index] != 0),
    };
    is_timed && time_shift() != 0
}

/// Returns the index of the argument to replace, and its new value.
pub fn convert(number: i64, args: &Args) -> Option<(usize, u64)> {
    let (index, at) = absolute_timeout(number, args)?;
    // A call that is repeated may still have our pointer in its register.
    if SLOTS.as_ptr_range().contains(&(args[index] as *const _)) {
        return None;
    }
    let mut words = [[0; 8]; 4];
    memory::read_into(args[index], words[..at + 2].as_flattened_mut()).ok()?;
    let mut words = words.map(i64::from_le_bytes);
    // An invalid time must fail, and a zero stops a timer.
    if !(0..SECOND).contains(&words[at + 1]) || words[at] < 0 || words[at..at + 2] == [0, 0] {
        return None;
    }
    let time = words[at]
        .checked_mul(SECOND)?
        .checked_add(words[at + 1])?
        .checked_sub(time_shift())?
        .max(1);
    (words[at], words[at + 1]) = (time / SECOND, time % SECOND);
    let slot = &SLOTS[args[index] as usize % SLOTS.len()];
    slot.iter().zip(words).for_each(|(word, value)| word.store(value, Relaxed));
    Some((index, slot.as_ptr() as u64))
}
