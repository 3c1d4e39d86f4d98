//! Adjusts what a program reads from the vDSO, with no system call: the kernel's version, the time
//! of day and, outside a sandbox, the boot clock.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use yagura_forward::{names, time_shift};

use crate::vdso::Vdso;

type ClockGettime = unsafe extern "C" fn(libc::clockid_t, *mut libc::timespec) -> i32;

static LIBC_CLOCK_GETTIME: AtomicUsize = AtomicUsize::new(0);
static VDSO_CLOCK_GETTIME: AtomicUsize = AtomicUsize::new(0);

pub fn init() -> Option<()> {
    const CLOCK_GETTIME: &str = "__vdso_clock_gettime";
    let vdso = Vdso::open()?;
    std::env::var(names::KERNEL).ok().and_then(|release| vdso.set_version(&release));
    let functions = [
        (CLOCK_GETTIME, vdso_clock_gettime as *const () as usize),
        ("__vdso_gettimeofday", shifted_gettimeofday as *const () as usize),
        ("__vdso_time", shifted_time as *const () as usize),
    ];
    // So that the last two need not look it up on a thread that libc does not know.
    time_of_day();
    vdso.redirect(&functions, |name, original| {
        if name == CLOCK_GETTIME {
            VDSO_CLOCK_GETTIME.store(original, Relaxed);
        }
    })
}

/// # Safety
///
/// `function` must be a clock_gettime(), and `time` valid for it.
unsafe fn read_shifted(
    function: usize,
    clock: libc::clockid_t,
    time: *mut libc::timespec,
    shift: i64,
) -> i32 {
    const SECOND: i64 = 1_000_000_000;
    // SAFETY: passed on to the caller.
    unsafe {
        let result = std::mem::transmute::<usize, ClockGettime>(function)(clock, time);
        if result == 0 && shift != 0 {
            let now = ((*time).tv_sec * SECOND + (*time).tv_nsec).saturating_add(shift).max(0);
            *time = libc::timespec { tv_sec: now / SECOND, tv_nsec: now % SECOND };
        }
        result
    }
}

fn time_of_day_shift(clock: libc::clockid_t) -> i64 {
    if matches!(clock, libc::CLOCK_REALTIME | libc::CLOCK_REALTIME_COARSE) {
        time_shift()
    } else {
        0
    }
}

/// Touches no thread-local storage, since any runtime's threads may call it.
unsafe extern "C" fn vdso_clock_gettime(clock: libc::clockid_t, time: *mut libc::timespec) -> i32 {
    // SAFETY: the original was stored before this function could be found.
    unsafe { read_shifted(VDSO_CLOCK_GETTIME.load(Relaxed), clock, time, time_of_day_shift(clock)) }
}

fn libc_clock_gettime() -> usize {
    if LIBC_CLOCK_GETTIME.load(Relaxed) == 0 {
        // SAFETY: a lookup by a valid name.
        let next = unsafe { libc::dlsym(libc::RTLD_NEXT, c"clock_gettime".as_ptr()) };
        LIBC_CLOCK_GETTIME.store(next as usize, Relaxed);
    }
    LIBC_CLOCK_GETTIME.load(Relaxed)
}

/// # Safety
///
/// As for libc's.
#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, expect(dead_code))]
pub unsafe extern "C" fn clock_gettime(clock: libc::clockid_t, time: *mut libc::timespec) -> i32 {
    let shift = match clock {
        libc::CLOCK_BOOTTIME => yagura_forward::boot_clock_shift().unwrap_or(0),
        _ => time_of_day_shift(clock),
    };
    // SAFETY: libc has this function, and the rest is passed on to the caller.
    unsafe { read_shifted(libc_clock_gettime(), clock, time, shift) }
}

fn time_of_day() -> libc::timespec {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: libc has this function, and the clock and the pointer are valid.
    unsafe { read_shifted(libc_clock_gettime(), libc::CLOCK_REALTIME, &raw mut now, time_shift()) };
    now
}

extern "C" fn shifted_gettimeofday(
    time: Option<&mut libc::timeval>,
    zone: Option<&mut [i32; 2]>,
) -> i32 {
    let now = time_of_day();
    time.into_iter()
        .for_each(|time| (time.tv_sec, time.tv_usec) = (now.tv_sec, now.tv_nsec / 1000));
    zone.into_iter().for_each(|zone| *zone = [0; 2]);
    0
}

extern "C" fn shifted_time(copy: Option<&mut libc::time_t>) -> libc::time_t {
    let now = time_of_day().tv_sec;
    copy.into_iter().for_each(|copy| *copy = now);
    now
}

#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, expect(dead_code))]
pub extern "C" fn gettimeofday(
    time: Option<&mut libc::timeval>,
    zone: Option<&mut [i32; 2]>,
) -> i32 {
    shifted_gettimeofday(time, zone)
}

#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, expect(dead_code))]
pub extern "C" fn time(copy: Option<&mut libc::time_t>) -> libc::time_t {
    shifted_time(copy)
}
