//! This process's current session, which is attached on first use.
//!
//! ```text
//! none --first call--> live --daemon, guest or link fails--> lost --tool closes all--> none
//! ```
//!
//! A forked child starts with no session, and redeems tickets for the descriptors that it has
//! inherited.

use std::ptr;
use std::sync::atomic::{AtomicI32, AtomicPtr, Ordering};
use std::sync::{Arc, Mutex};

use crate::owners::{self, Owner};
use crate::reentrancy::ShimGuard;
use crate::report::fail;
use crate::session::{Session, UNREACHABLE};
use crate::settings::{names, settings};
use crate::table::Table;
use crate::{Result, event_thread, lock, memory};

#[derive(Default)]
struct Process {
    session: Mutex<Option<Arc<Session>>>,
    /// Held while attaching, so that calls which stay on the host need not wait for that.
    attaching: Mutex<()>,
}

/// Replaced in a forked child, whose copy may be locked by threads that it does not have.
static PROCESS: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());
static PID: AtomicI32 = AtomicI32::new(0);

pub fn init_process() {
    settings();
    PID.store(rustix::process::getpid().as_raw_pid(), Ordering::Relaxed);
    PROCESS.store(Box::leak(Box::default()), Ordering::Release);
}

pub fn reset_after_fork() {
    for fd in owners::owned_by(Owner::Shim, 0, u32::MAX) {
        owners::set_owner(fd, Owner::Tool);
        // SAFETY: its owner is leaked below, and never used again.
        unsafe { rustix::io::close(fd) };
    }
    init_process();
}

/// Whether this is a vfork() child, which has descriptors of its own but its parent's memory.
pub fn is_vfork_child() -> bool {
    let _guard = ShimGuard::enter();
    rustix::process::getpid().as_raw_pid() != PID.load(Ordering::Relaxed)
}

pub fn is_initialised() -> bool {
    !PROCESS.load(Ordering::Acquire).is_null()
}

fn process() -> &'static Process {
    // SAFETY: null before `init`, and leaked after.
    unsafe { PROCESS.load(Ordering::Acquire).as_ref() }.expect("init() has been called")
}

pub fn existing_session() -> Option<Arc<Session>> {
    lock(&process().session).clone()
}

/// Calls `f` on the table, unless that would block.
pub fn try_with_table<T>(f: impl FnOnce(&Table) -> T) -> Option<T> {
    let session = process().session.try_lock().ok()?;
    let table = session.as_ref()?.try_table()?;
    Some(f(&table))
}

/// Returns the session. Attaches if there is none, or only a lost one that the tool no longer
/// uses.
pub fn session() -> Result<Arc<Session>> {
    let usable = || existing_session().filter(|s| !s.is_lost() || !s.table().is_empty());
    if let Some(session) = usable() {
        return Ok(session);
    }
    let _attaching = lock(&process().attaching);
    if let Some(session) = usable() {
        return Ok(session);
    }
    let session = attach().map_err(|why| fail(UNREACHABLE, why))?;
    *lock(&process().session) = Some(session.clone());
    Ok(session)
}

fn attach() -> Result<Arc<Session>, String> {
    let vm = &settings().vm;
    if vm.is_empty() {
        return Err(format!("{} is not set. Set it to the name of the VM.", names::VM));
    }
    if !memory::is_supported() {
        return Err("cannot forward calls to a guest: the host needs Linux 5.14 or later".into());
    }
    if is_vfork_child() {
        return Err(
            "cannot reach the guest before exec in a child not created by fork(). Use fork()."
                .into(),
        );
    }
    let (session, stream) = Session::start()?;
    let connected = session.connect_first_lane(stream, || event_thread::start(session.clone()));
    connected.map(|()| session).map_err(|error| format!("{vm}: {error}"))
}
