//! For a tool that gives its eBPF program its own thread ID, creates a socket, and expects the event.
//! A thread in the guest stands in for it.

use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use yagura_wire::session::request::Op;
use yagura_wire::tables::tools;

use crate::path_routing::{self, Stage};
use crate::{Args, Result, check_errno, current, installation};

const NOT_STARTED: i32 = 0;
const FINISHED: i32 = -1;
/// In between, the ID of the tool's thread.
static STATE: AtomicI32 = AtomicI32::new(NOT_STARTED);

/// Only the first gettid() after the tool has mapped a ring gets the guest's answer.
pub fn thread_id() -> Option<Result<i64>> {
    let is_due = path_routing::stage() == Stage::ReadingEvents
        && STATE.load(Relaxed) == NOT_STARTED
        && tools::find(installation::program()).is_some_and(|tool| tool.calibrates_with_socket);
    (is_due && advance(NOT_STARTED, own_id())).then(|| call(false))
}

/// The tool's socket itself is still the host's.
pub fn before_socket(args: &Args) {
    if args[0] as i32 == libc::AF_INET && advance(own_id(), FINISHED) {
        let _ = call(true);
    }
}

fn own_id() -> i32 {
    rustix::thread::gettid().as_raw_pid()
}

fn advance(from: i32, to: i32) -> bool {
    STATE.compare_exchange(from, to, Relaxed, Relaxed).is_ok()
}

fn call(creates_socket: bool) -> Result<i64> {
    let session = current::session()?;
    session.require_current_proxy("run this tool")?;
    check_errno(session.call_with_sync(Op::Calibrate(creates_socket))?.result)
}
