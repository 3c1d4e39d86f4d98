//! Lets the caller return when the tool's first process exits, as it would without a sandbox, while a
//! daemon that the tool has left behind runs on.

use std::io::{self, PipeWriter, Read};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};

use crate::{Error, SetupContext, exit_with_status, forward_signals_until_readable};

/// Returns in a child, with the pipe on which to report the tool's wait status. The calling process
/// forwards signals to that child, and exits with that status. It must have no other thread.
pub fn continue_in_child() -> Result<PipeWriter, Error> {
    let (mut reader, writer) = io::pipe().context("create a pipe")?;
    // SAFETY: there is no other thread.
    let ForkResult::Parent { child } = unsafe { fork() }.context("start the launcher")? else {
        return Ok(writer);
    };
    drop(writer);
    forward_signals_until_readable(&reader, |signal| {
        // Signals from the terminal reach the child directly.
        if signal.ssi_code != libc::SI_KERNEL {
            let _ = kill(child, Signal::try_from(signal.ssi_signo as i32).ok());
        }
    })?;
    let mut status = [0; 4];
    exit_with_status(ExitStatus::from_raw(match reader.read_exact(&mut status) {
        Ok(()) => i32::from_le_bytes(status),
        Err(_) => match waitpid(child, None) {
            Ok(WaitStatus::Exited(_, code)) => code << 8,
            _ => libc::SIGKILL,
        },
    }))
}
