//! Keeps descriptors for the worker of another process, which does not exist yet.

use std::os::fd::{AsRawFd, IntoRawFd};

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use yagura_wire::session::Borrow;

use crate::sys;

/// How long descriptors that nobody fetches stay open.
const FETCH_TIMEOUT: libc::timespec = libc::timespec { tv_sec: 30, tv_nsec: 0 };
/// A real-time signal, since those are queued rather than merged.
const FETCHED: i32 = 40;

/// Forks a process that keeps only `fds` open, until each has been fetched. Returns its pid.
pub fn park(mut fds: Vec<i32>) -> Result<i64, Errno> {
    fds.iter().try_for_each(|&fd| sys::tool_fd(fd).map(drop))?;
    fds.sort_unstable();
    // SAFETY: the set is initialised before use, and the child only makes system calls.
    unsafe {
        let mut fetched = std::mem::zeroed();
        libc::sigaddset(&mut fetched, FETCHED);
        libc::pthread_sigmask(libc::SIG_BLOCK, &fetched, std::ptr::null_mut());
        libc::signal(libc::SIGCHLD, libc::SIG_IGN);
        match libc::fork() {
            0 => {}
            -1 => return Err(Errno::AGAIN),
            pid => return Ok(pid.into()),
        }
        let mut first = 0;
        for kept in fds.iter().map(|&fd| fd as u32).chain([u32::MAX]) {
            if first < kept {
                libc::close_range(first, kept - 1, 0);
            }
            first = kept.saturating_add(1);
        }
        let _ = fds
            .iter()
            .all(|_| libc::sigtimedwait(&fetched, std::ptr::null_mut(), &FETCH_TIMEOUT) > 0);
        libc::_exit(0)
    }
}

/// Copies a parked descriptor. Returns 1, which a proxy too old for this operation never does.
pub fn borrow(Borrow { holder, from, to }: Borrow) -> Result<i64, Errno> {
    let pid = Pid::from_raw((holder as i32).max(0)).ok_or(Errno::SRCH)?;
    let process = sys::dup_above_tool_fds(pidfd_open(pid, PidfdFlags::empty())?)?;
    let program = |process: &str| {
        rustix::fs::stat(format!("/proc/{process}/exe")).map(|s| (s.st_dev, s.st_ino))
    };
    if program(&holder.to_string())? != program("self")? {
        return Err(Errno::SRCH);
    }
    let fd = pidfd_getfd(&process, sys::tool_fd(from)?.as_raw_fd(), PidfdGetfdFlags::empty())?;
    sys::move_tool_fd(fd.into_raw_fd(), to)?;
    // SAFETY: no pointers.
    unsafe {
        yagura_wire::syscall(
            libc::SYS_pidfd_send_signal,
            [process.as_raw_fd() as u64, FETCHED as u64, 0, 0, 0, 0],
        )
    };
    Ok(1)
}
