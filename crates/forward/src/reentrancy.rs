//! Whether a thread is running the shim's code or the tool's.

use std::cell::Cell;

thread_local! {
    /// The kernel reads this too: see [`selector`].
    static IN_TOOL_CODE: Cell<bool> = const { Cell::new(true) };
    /// The tool's own setting for thread cancellation, while the shim has it turned off.
    static CANCELLATION: Cell<i32> = const { Cell::new(0) };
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
        IN_TOOL_CODE.set(true);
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
    IN_TOOL_CODE.set(true);
    set_cancellation(cancellation);
    Some(outcome)
}

/// Within [`run_as_shim`], runs a wait during which signal handlers and cancellation must work as
/// usual. No lock may be held.
pub fn run_as_tool<T>(wait: impl FnOnce() -> T) -> T {
    let cancellation = CANCELLATION.get();
    IN_TOOL_CODE.set(true);
    set_cancellation(cancellation);
    let outcome = wait();
    set_cancellation(CANCEL_DISABLE);
    IN_TOOL_CODE.set(false);
    CANCELLATION.set(cancellation);
    outcome
}
