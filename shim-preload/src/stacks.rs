//! A stack and thread-local storage for the dispatcher, on threads that lack them.
//!
//! A call may trap on a tiny stack, as in Go, and on a thread that the shim's libc does not know.
//! So the dispatcher runs on one of the shim's stacks. On an unknown thread it also borrows the
//! thread pointer of a donor thread, which sleeps for ever. Signals must be blocked meanwhile.
//! Nothing in this module touches thread-local storage.

use std::arch::asm;
use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::gate::{self, host};

const STACK_BYTES: u64 = 512 << 10;
const TAKEN: usize = 1;

/// The top of each stack, or zero if it is not mapped yet.
static STACKS: [AtomicUsize; 64] = [const { AtomicUsize::new(0) }; _];
/// The thread pointers that are free to borrow.
static THREAD_POINTERS: [AtomicUsize; 16] = [const { AtomicUsize::new(0) }; _];
static DONOR_THREADS: AtomicUsize = AtomicUsize::new(0);

fn wait_for<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let pause = libc::timespec { tv_sec: 0, tv_nsec: 100_000 };
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        // SAFETY: it only reads the time.
        unsafe { host(libc::SYS_nanosleep, [&raw const pause as u64, 0, 0, 0, 0, 0]) };
    }
}

fn take_stack(slot: &AtomicUsize) -> Option<usize> {
    let top = Some(slot.swap(TAKEN, SeqCst)).filter(|&top| top != TAKEN)?;
    if top != 0 {
        return Some(top);
    }
    let (prot, flags) = (
        libc::PROT_READ | libc::PROT_WRITE,
        libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_STACK,
    );
    // SAFETY: fresh memory, whose first page becomes a guard.
    unsafe {
        let start = host(libc::SYS_mmap, [0, STACK_BYTES, prot as u64, flags as u64, u64::MAX, 0]);
        if start < 0 {
            slot.store(0, SeqCst);
            return None;
        }
        host(libc::SYS_mprotect, [start as u64, 4096, 0, 0, 0, 0]);
        Some(start as usize + STACK_BYTES as usize)
    }
}

/// Adds a thread pointer that its thread no longer uses to the pool.
pub fn donate_thread_pointer(thread_pointer: usize) {
    let _ = THREAD_POINTERS
        .iter()
        .any(|slot| slot.compare_exchange(0, thread_pointer, SeqCst, SeqCst).is_ok());
}

/// Starts a donor thread. Call it on a shim stack, before another thread comes to need a thread
/// pointer.
pub fn spawn_donor_thread() {
    extern "C" fn sleep(_: *mut c_void) -> *mut c_void {
        donate_thread_pointer(gate::thread_pointer());
        loop {
            // SAFETY: no pointers.
            unsafe { host(libc::SYS_pause, [0; 6]) };
        }
    }
    if DONOR_THREADS.fetch_add(1, SeqCst) < THREAD_POINTERS.len() - 1 {
        // SAFETY: the thread inherits our blocked signals, and takes no argument.
        unsafe { libc::pthread_create(&mut 0, std::ptr::null(), sleep, std::ptr::null_mut()) };
    }
}

/// Must be called after libc's own fork(), which reclaims the memory of the donor threads.
pub fn forget_donor_threads() {
    THREAD_POINTERS.iter().for_each(|slot| slot.store(0, SeqCst));
    DONOR_THREADS.store(0, SeqCst);
}

pub fn run_on_shim_stack<T>(work: impl FnOnce() -> T) -> T {
    extern "C" fn run(work: &mut &mut dyn FnMut()) {
        work();
    }
    let (slot, top) = wait_for(|| STACKS.iter().find_map(|slot| Some((slot, take_stack(slot)?))));
    let own = gate::thread_pointer();
    let free = || {
        THREAD_POINTERS
            .iter()
            .map(|slot| slot.swap(0, SeqCst))
            .find(|&thread_pointer| thread_pointer != 0)
    };
    let borrowed = (!gate::is_shim_libc_thread(own)).then(|| wait_for(free));

    let (mut work, mut outcome) = (Some(work), None);
    let mut once: &mut dyn FnMut() = &mut || outcome = work.take().map(|work| work());
    // SAFETY: the stack and the thread pointer are ours until they are returned to their pools, and
    // only `work` runs on them.
    unsafe {
        borrowed.inspect(|&thread_pointer| gate::set_thread_pointer(thread_pointer));
        asm!(
            "mov r12, rsp",
            "mov rsp, rsi",
            "call {run}",
            "mov rsp, r12",
            run = sym run,
            in("rdi") &raw mut once,
            in("rsi") top,
            out("r12") _,
            clobber_abi("C"),
        );
        if let Some(thread_pointer) = borrowed {
            gate::set_thread_pointer(own);
            donate_thread_pointer(thread_pointer);
        }
    }
    slot.store(top, SeqCst);
    outcome.expect("the work has run")
}
