//! The system call dispatcher that all hooks share.
//!
//! A hook intercepts a system call and passes its number and arguments to [`dispatch`], which
//! either runs it in the guest or leaves it to the host. To skip most calls cheaply, a hook first
//! consults [`INTEREST`] and [`OWNERS`].
//!
//! ```text
//! dispatch -> calls/* -> Session -> Lanes        -- queues or CALLS streams ->  worker
//!                           |  \--> Lease        -- pins, reads, revocation -->  daemon
//!                         Table <-- event thread <- EVENTS stream ------------  worker
//! ```
//!
//! A process gets its [`session::Session`] on the first call that needs the guest. Locks are taken
//! in the order copies, lane, attachment, lease, table. Only the first two are held while waiting for
//! the guest, so guest memory can be released at any moment.
//!
//! This code runs wherever the program makes a system call, also inside malloc() and in signal
//! handlers. The hook's crate must therefore give it an allocator of its own.
//!
//! # Layers
//!
//! Each module imports only from the layers below its own, and from the helpers in this file:
//!
//! 1. `dispatch`, `process`: the entry points for hooks
//! 2. `calls`: the handlers for each family of system calls, which have an order of their own
//! 3. `own_probes`, `arena`, `current`: this process's session, attached on first use
//! 4. `event_thread`
//! 5. `synchronise`, `time_of_day`
//! 6. `session`
//! 7. `copies`, `lanes`
//! 8. `attachment`, `marshal`, `path_routing`
//! 9. `channel`, `installation`, `lease`, `memory`, `pids`, `table`
//! 10. `backstop`, `host_copy`, `owners`, `reentrancy`, `report`, `settings`

mod arena;
mod attachment;
pub mod backstop;
mod calls;
mod channel;
mod copies;
mod current;
mod dispatch;
mod event_thread;
mod host_copy;
mod installation;
mod lanes;
mod lease;
pub mod marshal;
pub mod memory;
pub mod own_probes;
mod owners;
mod path_routing;
mod pids;
mod process;
mod reentrancy;
mod report;
mod session;
mod settings;
mod synchronise;
mod table;
mod time_of_day;

pub use calls::paths::guest_cwd;
pub use calls::tickets::{ForkState, InheritedFds};
pub use current::is_vfork_child;
pub use dispatch::{
    INTEREST, Interest, RESTART_CALL, TIMED_WAITS, boot_clock_shift, dispatch,
    dispatch_with_signals_blocked,
};
pub use installation::program as own_program;
pub use owners::{OWNERS, has_guest_descriptors};
pub use process::{after_failed_exec, after_fork, before_exec, before_fork, init, record_library};
pub use reentrancy::{ShimGuard, defer_if_in_shim, run_as_shim, selector};
pub use report::print_message;
pub use settings::{CARRIER, names};
pub use time_of_day::time_shift;

type Result<T, E = rustix::io::Errno> = std::result::Result<T, E>;
type Args = [u64; 6];

/// Locks a mutex. The shim aborts on panic, so none is ever poisoned.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Converts a kernel-style result, in which a negative value is an errno.
fn check_errno(result: i64) -> Result<i64> {
    match result {
        -4095..0 => Err(rustix::io::Errno::from_raw_os_error(-result as i32)),
        _ => Ok(result),
    }
}

/// Runs a call on the host.
///
/// # Safety
///
/// As for the call itself.
unsafe fn host_syscall(number: i64, args: Args) -> Result<i64> {
    // SAFETY: passed on to the caller.
    check_errno(unsafe { yagura_wire::syscall(number, args) })
}
