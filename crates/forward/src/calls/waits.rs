//! epoll, poll and select. They run on the host unchanged, once the placeholder eventfds are up to
//! date.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, socket_timeout};
use rustix::thread::futex;
use yagura_wire::session::request::Op;

use super::with_description;
use crate::copies::Scope;
use crate::owners::is_guest;
use crate::reentrancy::run_as_tool;
use crate::session::Session;
use crate::settings::settings;
use crate::table::FILE_WAKES;
use crate::{Result, current};

const SHORT_WAIT: Timespec = Timespec { tv_sec: 0, tv_nsec: 30_000_000 };

thread_local! {
    /// Whether the hook has signals blocked, so that a wait must not be long.
    pub static SIGNALS_BLOCKED: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

pub fn before_wait() -> Option<Result<i64>> {
    let session = current::existing_session()?;
    {
        let mut table = session.table();
        table.tool_waits = true;
        if !table.has_wake_sources() {
            return None;
        }
    }
    // A tool that waits for a lost guest would wait for ever.
    prepare(&session).err().map(Err)
}

/// Before epoll_ctl(): another thread may be in epoll_wait() already.
pub fn before_add(fd: i32) -> Option<Result<i64>> {
    let session = is_guest(fd).then(current::existing_session)??;
    session.table().tool_waits = true;
    watch(&session, Some(fd)).err().map(Err)
}

fn prepare(session: &Session) -> Result<()> {
    session.check()?;
    watch(session, None)?;
    // The guest signals a ring again only once it learns how far the tool has read.
    if session.has_copies.load(Ordering::Relaxed) && !settings().refreshes_only_on_wakeup {
        // Another thread's slow call must not delay a wait.
        let scope = Scope::Urgent { polls_rings: session.polls_rings.load(Ordering::Relaxed) };
        match session.try_lock_copies()? {
            Some(mut copies) => _ = session.send_writes(&mut copies, scope)?,
            None => session.wake_event_thread(),
        }
    }
    session.table().refresh();
    Ok(())
}

/// Asks the guest for wake-ups: of every descriptor that can have any, or of `only`.
pub fn watch(session: &Session, only: Option<i32>) -> Result<()> {
    let watches = session.table().take_unwatched(only);
    for watch in watches {
        let readable = session.call_with_sync(Op::Watch(watch))?.result;
        session.table().wake(watch.token, readable != 1);
    }
    Ok(())
}

/// Blocks as a read of a guest file would. A futex, unlike poll(), obeys SA_RESTART.
pub fn until_readable(fd: i32) -> Result<()> {
    let session = current::session()?;
    watch(&session, Some(fd))?;
    let seen = FILE_WAKES.load(Ordering::SeqCst);
    let (is_readable, timeout) = with_description(&session, fd, |description| {
        (description.is_readable(), description.timeout)
    })?;
    if is_readable {
        return Ok(());
    }
    let limit = timeout.as_ref().or(SIGNALS_BLOCKED.get().then_some(&SHORT_WAIT));
    match run_as_tool(|| futex::wait(&FILE_WAKES, futex::Flags::PRIVATE, seen, limit)) {
        Err(Errno::AGAIN) => Ok(()),
        Err(Errno::TIMEDOUT) if timeout.is_some() => Err(Errno::AGAIN),
        Err(Errno::TIMEDOUT) => Err(Errno::RESTART),
        outcome => outcome,
    }
}

/// Must precede a call with these `flags` on a host socket. If signals are blocked and the call
/// would block, fails with ERESTART, so that the call does not delay a signal.
pub fn before_blocking(socket: BorrowedFd, ready: PollFlags, flags: u64) -> Result<()> {
    let side = if ready == PollFlags::IN { Timeout::Recv } else { Timeout::Send };
    let blocks = SIGNALS_BLOCKED.get()
        && flags as i32 & libc::MSG_DONTWAIT == 0
        && fcntl_getfl(socket).is_ok_and(|flags| !flags.contains(OFlags::NONBLOCK))
        && socket_timeout(socket, side) == Ok(None);
    match blocks.then(|| poll(&mut [PollFd::new(&socket, ready)], Some(&SHORT_WAIT))) {
        Some(Ok(0)) => Err(Errno::RESTART),
        _ => Ok(()),
    }
}
