//! Lets the caller return when the tool's first process exits, as it would without a sandbox, while a
//! daemon that the tool has left behind runs on.

use std::io::{self, PipeWriter, Read};
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::sys::signal::{SigSet, kill};
use nix::sys::signalfd::SignalFd;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use rustix::event::{PollFd, PollFlags, poll};

use crate::{Error, FORWARDED_SIGNALS, SetupContext, exit_with_status};

/// Returns in a child, with the pipe on which to report the tool's wait status. The calling process
/// forwards signals to that child, and exits with that status. It must have no other thread.
pub fn continue_in_child() -> Result<PipeWriter, Error> {
    let (mut reader, writer) = io::pipe().context("create a pipe")?;
    // SAFETY: there is no other thread.
    let ForkResult::Parent { child } = unsafe { fork() }.context("start the launcher")? else {
        return Ok(writer);
    };
    drop(writer);
    let forwarded = SigSet::from_iter(FORWARDED_SIGNALS);
    forwarded.thread_block().context("block signals")?;
    let signals = SignalFd::new(&forwarded).context("create a signalfd")?;
    loop {
        let mut sources =
            [reader.as_fd(), signals.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let _ = poll(&mut sources, None);
        let [has_ended, is_signalled] = sources.map(|fd| !fd.revents().is_empty());
        if has_ended {
            let mut status = [0; 4];
            exit_with_status(ExitStatus::from_raw(match reader.read_exact(&mut status) {
                Ok(()) => i32::from_le_bytes(status),
                Err(_) => match waitpid(child, None) {
                    Ok(WaitStatus::Exited(_, code)) => code << 8,
                    _ => libc::SIGKILL,
                },
            }));
        }
        // Signals from the terminal reach the child directly.
        if is_signalled
            && let Ok(Some(signal)) = signals.read_signal()
            && signal.ssi_code != libc::SI_KERNEL
        {
            let _ = kill(child, nix::sys::signal::Signal::try_from(signal.ssi_signo as i32).ok());
        }
    }
}
