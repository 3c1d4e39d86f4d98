//! Adjusts what a program reads from the vDSO, with no system call: the kernel's version, the time
//! of day and, outside a sandbox, the boot clock.

use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering};

type ClockGettime = unsafe extern "C" fn(libc::clockid_t, *mut libc::timespec) -> i32;

static NEXT: AtomicUsize = AtomicUsize::new(0);
static TIME_SHIFT: AtomicI64 = AtomicI64::new(0);

pub fn init() {
    let shift = std::env::var(yagura_forward::names::TIME_SHIFT).ok();
    TIME_SHIFT.store(shift.and_then(|ns| ns.parse().ok()).unwrap_or(0), Ordering::Relaxed);
    patch_vdso_version();
}

/// # Safety
///
/// As for libc's.
#[cfg_attr(not(test), unsafe(no_mangle))]
pub unsafe extern "C" fn clock_gettime(clock: libc::clockid_t, time: *mut libc::timespec) -> i32 {
    const SECOND: i64 = 1_000_000_000;
    if NEXT.load(Ordering::Relaxed) == 0 {
        // SAFETY: a lookup by a valid name.
        let next = unsafe { libc::dlsym(libc::RTLD_NEXT, c"clock_gettime".as_ptr()) };
        NEXT.store(next as usize, Ordering::Relaxed);
    }
    let shift = match clock {
        libc::CLOCK_BOOTTIME => yagura_forward::boot_clock_shift(),
        libc::CLOCK_REALTIME | libc::CLOCK_REALTIME_COARSE => {
            Some(TIME_SHIFT.load(Ordering::Relaxed)).filter(|&shift| shift != 0)
        }
        _ => None,
    };
    // SAFETY: libc has this function, and `time` is valid if it succeeds.
    unsafe {
        let next = std::mem::transmute::<usize, ClockGettime>(NEXT.load(Ordering::Relaxed));
        let result = next(clock, time);
        if let (0, Some(shift)) = (result, shift) {
            let now = ((*time).tv_sec * SECOND + (*time).tv_nsec).saturating_add(shift).max(0);
            *time = libc::timespec { tv_sec: now / SECOND, tv_nsec: now % SECOND };
        }
        result
    }
}

fn time_of_day() -> libc::timespec {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: a valid clock and pointer.
    unsafe { clock_gettime(libc::CLOCK_REALTIME, &raw mut now) };
    now
}

#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, expect(dead_code))]
pub extern "C" fn gettimeofday(
    time: Option<&mut libc::timeval>,
    zone: Option<&mut [i32; 2]>,
) -> i32 {
    let now = time_of_day();
    time.into_iter()
        .for_each(|time| (time.tv_sec, time.tv_usec) = (now.tv_sec, now.tv_nsec / 1000));
    zone.into_iter().for_each(|zone| *zone = [0; 2]);
    0
}

#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, expect(dead_code))]
pub extern "C" fn time(copy: Option<&mut libc::time_t>) -> libc::time_t {
    let now = time_of_day().tv_sec;
    copy.into_iter().for_each(|copy| *copy = now);
    now
}

/// Puts the guest's version into this process's copy of the vDSO, where cilium/ebpf looks for it.
fn patch_vdso_version() -> Option<()> {
    const NOTE: &[u8] = b"\x06\0\0\0\x04\0\0\0\0\0\0\0Linux\0\0\0";
    let release = std::env::var(yagura_forward::names::KERNEL).ok()?;
    let mut numbers =
        release.split(['.', '-', '+']).map(|number| number.parse().unwrap_or(0u32).min(255));
    let version = numbers.next()? << 16 | numbers.next()? << 8 | numbers.next().unwrap_or(0);
    // SAFETY: it takes no pointer.
    let start = unsafe { libc::getauxval(libc::AT_SYSINFO_EHDR) };
    let (memory, mut page) =
        (std::fs::File::options().read(true).write(true).open("/proc/self/mem").ok()?, [0; 4096]);
    memory.read_exact_at(&mut page, start).ok()?;
    let at = memchr::memmem::find(&page, NOTE)? + NOTE.len();
    memory.write_all_at(&version.to_le_bytes(), start + at as u64).ok()
}
