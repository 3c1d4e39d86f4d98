//! Whether a thread is running the shim's code or the tool's.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering, compiler_fence};

thread_local! {
    /// The kernel reads this too: see [`selector`].
    static IN_TOOL_CODE: Cell<bool> = const { Cell::new(true) };
    /// The tool's own setting for thread cancellation, while the shim has it turned off.
    static CANCELLATION: Cell<i32> = const { Cell::new(0) };
    /// The signals that are blocked until the tool's code runs again.
    static DEFERRED_SIGNALS: AtomicU64 = const { AtomicU64::new(0) };
}

const CANCEL_DISABLE: i32 = 1;

unsafe extern "C" {
    safe fn pthread_setcancelstate(state: i32, old: &mut i32) -> i32;
}

/// Returns the previous setting.
fn set_cancellation(state: i32) -> i32 {
    let mut old = 0;
    pthread_setcancelstate(state, &mut old);
    old
}

/// This thread's selector byte for Syscall User Dispatch. The kernel traps calls while it is set,
/// which is whenever the tool's code runs.
pub fn selector() -> *const bool {
    IN_TOOL_CODE.with(|in_tool_code| in_tool_code.as_ptr().cast_const())
}

/// For a signal handler: if it has interrupted the shim, records that the signals in this set must be
/// unblocked afterwards, and returns true.
pub fn defer_if_in_shim(signals: u64) -> bool {
    let is_in_shim = !IN_TOOL_CODE.get();
    DEFERRED_SIGNALS
        .with(|all| all.fetch_or(if is_in_shim { signals } else { 0 }, Ordering::Relaxed));
    is_in_shim
}

#[inline]
fn return_to_tool() {
    compiler_fence(Ordering::SeqCst);
    IN_TOOL_CODE.set(true);
    compiler_fence(Ordering::SeqCst);
    if DEFERRED_SIGNALS.with(|all| all.load(Ordering::Relaxed)) != 0 {
        let signals = DEFERRED_SIGNALS.with(|all| all.swap(0, Ordering::Relaxed));
        let args = [libc::SIG_UNBLOCK as u64, &raw const signals as u64, 0, 8, 0, 0];
        // SAFETY: the set has the kernel's size.
        unsafe { yagura_wire::syscall(libc::SYS_rt_sigprocmask, args) };
    }
}

/// While one exists, this thread's system calls are the shim's own.
pub struct ShimGuard(());

impl ShimGuard {
    /// Returns `None` if the thread is already running the shim's code.
    pub fn enter() -> Option<Self> {
        if IN_TOOL_CODE.replace(false) { Some(Self(())) } else { None }
    }
}

impl Drop for ShimGuard {
    fn drop(&mut self) {
        return_to_tool();
    }
}

/// Runs `work` as the shim, or returns `None` if the thread is already running the shim's code.
/// Preserves the tool's errno, and disables thread cancellation, since `work` may take locks.
pub fn run_as_shim<T>(work: impl FnOnce() -> T) -> Option<T> {
    if !IN_TOOL_CODE.get() {
        return None;
    }
    let cancellation = set_cancellation(CANCEL_DISABLE);
    IN_TOOL_CODE.set(false);
    CANCELLATION.set(cancellation);
    // SAFETY: errno is this thread's own, and lives as long as it.
    let (errno, saved) = unsafe { (libc::__errno_location(), *libc::__errno_location()) };
    let outcome = work();
    // SAFETY: as above.
    unsafe { *errno = saved };
    return_to_tool();
    set_cancellation(cancellation);
    Some(outcome)
}

/// Within [`run_as_shim`], runs a wait during which signal handlers and cancellation must work as
/// usual. No lock may be held.
pub fn run_as_tool<T>(wait: impl FnOnce() -> T) -> T {
    let cancellation = CANCELLATION.get();
    return_to_tool();
    set_cancellation(cancellation);
    let outcome = wait();
    set_cancellation(CANCEL_DISABLE);
    IN_TOOL_CODE.set(false);
    CANCELLATION.set(cancellation);
    outcome
}
