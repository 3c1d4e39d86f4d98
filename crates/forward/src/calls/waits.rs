//! epoll, poll and select. They run on the host as they are, once our eventfds tell the truth.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, socket_timeout};
use rustix::thread::futex;
use yagura_wire::session::request::Op;

use super::inspect;
use crate::Result;
use crate::copies::Scope;
use crate::inside::as_tool;
use crate::owners::is_guest;
use crate::session::Session;
use crate::settings::settings;
use crate::table::FILE_WAKES;

const BRIEFLY: Timespec = Timespec { tv_sec: 0, tv_nsec: 30_000_000 };

thread_local! {
    /// Whether the hook has signals blocked, so that a wait must not be long.
    pub static IS_DEAF: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

pub fn before_wait() -> Option<Result<i64>> {
    let session = Session::existing()?;
    {
        let mut table = session.table();
        table.waits = true;
        if !table.has_wakers() {
            return None;
        }
    }
    // A tool that waits for a lost guest would wait for ever.
    prepare(&session).err().map(Err)
}

/// Before epoll_ctl(): another thread may be in epoll_wait() already.
pub fn before_add(fd: i32) -> Option<Result<i64>> {
    let session = is_guest(fd).then(Session::existing)??;
    session.table().waits = true;
    watch(&session, Some(fd)).err().map(Err)
}

fn prepare(session: &Session) -> Result<()> {
    session.check()?;
    watch(session, None)?;
    // The guest signals a ring again only once it learns how far the tool has read.
    if session.has_copies.load(Ordering::Relaxed) && !settings().is_sparing {
        // Another thread's slow call must not hold up a wait.
        if let Some(mut line) = session.idle_line() {
            if line.copies.has_writes(Scope::Urgent) {
                session.call_in_step(&mut line, None)?;
            }
        } else {
            session.nudge_pump();
        }
    }
    session.table().refresh();
    Ok(())
}

/// Asks the guest for wake-ups: of every descriptor that can have any, or of `only`.
pub fn watch(session: &Session, only: Option<i32>) -> Result<()> {
    let watches = session.table().take_unwatched(only);
    for watch in watches {
        let readable = session.call_in_step(&mut *session.line()?, Some(Op::Watch(watch)))?.result;
        session.table().wake(watch.token, readable != 1);
    }
    Ok(())
}

/// Blocks as a read of a guest file would. A futex, unlike poll(), obeys SA_RESTART.
pub fn until_readable(fd: i32) -> Result<()> {
    let session = Session::get()?;
    watch(&session, Some(fd))?;
    let seen = FILE_WAKES.load(Ordering::SeqCst);
    let (is_raised, timeout) = inspect(&session, fd, |its| (its.is_raised(), its.timeout))?;
    if is_raised {
        return Ok(());
    }
    let patience = timeout.as_ref().or(IS_DEAF.get().then_some(&BRIEFLY));
    match as_tool(|| futex::wait(&FILE_WAKES, futex::Flags::PRIVATE, seen, patience)) {
        Err(Errno::AGAIN) => Ok(()),
        Err(Errno::TIMEDOUT) if timeout.is_some() => Err(Errno::AGAIN),
        Err(Errno::TIMEDOUT) => Err(Errno::RESTART),
        outcome => outcome,
    }
}

/// Before we make a call with these `flags` on a socket of the host's, so that it keeps no signal waiting.
pub fn before_blocking(socket: BorrowedFd, ready: PollFlags, flags: u64) -> Result<()> {
    let side = if ready == PollFlags::IN { Timeout::Recv } else { Timeout::Send };
    let blocks = IS_DEAF.get()
        && flags as i32 & libc::MSG_DONTWAIT == 0
        && fcntl_getfl(socket).is_ok_and(|flags| !flags.contains(OFlags::NONBLOCK))
        && socket_timeout(socket, side) == Ok(None);
    match blocks.then(|| poll(&mut [PollFd::new(&socket, ready)], Some(&BRIEFLY))) {
        Some(Ok(0)) => Err(Errno::RESTART),
        _ => Ok(()),
    }
}
