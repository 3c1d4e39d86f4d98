//! setns() with a descriptor of a guest's namespace.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use yagura_wire::session::EnterNamespace;
use yagura_wire::session::request::Op;

use crate::report::print_message;
use crate::{Args, Result, check_errno, current, lock};

/// For each thread that is not in the worker's namespaces, the CLONE_NEW flags of those that differ.
/// By thread ID, since threads that libc does not know share the shim's thread-local storage.
static ENTERED: Mutex<BTreeMap<u32, i32>> = Mutex::new(BTreeMap::new());
static IS_IN_USE: AtomicBool = AtomicBool::new(false);

fn thread_id() -> u32 {
    rustix::thread::gettid().as_raw_pid() as u32
}

pub fn enter(args: &Args) -> Result<i64> {
    let (session, thread) = (current::session()?, thread_id());
    session.require_current_proxy("enter a namespace")?;
    let request = EnterNamespace { thread, fd: args[0] as i32, r#type: args[1] as i32 };
    let flags = check_errno(session.call(Op::EnterNamespace(request))?.result)? as i32 & !1;
    let mut entered = lock(&ENTERED);
    match flags {
        0 => entered.remove(&thread),
        _ => entered.insert(thread, flags),
    };
    IS_IN_USE.store(!entered.is_empty(), Relaxed);
    Ok(0)
}

/// Whether any thread has entered a namespace. Neither allocates nor locks.
#[inline]
pub fn is_in_use() -> bool {
    IS_IN_USE.load(Relaxed)
}

/// This thread's ID, if it has entered one of the guest's namespaces of these kinds.
pub fn thread_in(kinds: i32) -> Option<u32> {
    let thread = is_in_use().then(thread_id)?;
    lock(&ENTERED).get(&thread).is_some_and(|flags| flags & kinds != 0).then_some(thread)
}

/// A child or a new program has a new worker, and so starts in that worker's namespaces.
pub fn warn_if_entered() {
    if thread_in(!0).is_some() {
        print_message(
            "a new process does not inherit the guest namespaces that were entered with setns()",
        );
    }
}

pub fn reset_after_fork() {
    IS_IN_USE.store(false, Relaxed);
}
