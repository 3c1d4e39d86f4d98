//! kill(), tgkill(), pidfd_open() and the like, which must not reach a host process by a guest PID.

use rustix::io::Errno;
use rustix::process::getppid;

use super::guest_files;
use crate::path_routing::{self, Stage};
use crate::pids::is_tool_process;
use crate::report::fail;
use crate::settings::settings;
use crate::{Args, Result};

/// Handles a call that signals or opens the process in its first argument. `signal` is the index of
/// the argument that holds the signal number.
pub fn route(args: &Args, signal: Option<usize>) -> Option<Result<i64>> {
    let pid = args[0] as i32;
    // In an event, PID 0 is the idle task and -1 is no process. On the host they would name process
    // groups.
    let is_tool = path_routing::stage() >= Stage::Tool;
    let is_parent = is_tool && getppid().is_some_and(|parent| parent.as_raw_pid() == pid);
    match pid {
        ..=0 if !is_tool || is_tool_process(pid.wrapping_neg()) => return None,
        ..=0 => {
            return Some(Err(fail(
                Errno::PERM,
                "a tool cannot signal a process group other than its own",
            )));
        }
        _ if is_tool_process(pid) && (settings().is_sandboxed || !is_parent) => return None,
        _ => {}
    }
    let exists = guest_files::exists(format!("/proc/{pid}").into()).map_err(|_| Errno::SRCH);
    Some(exists.and_then(|()| match signal.map(|index| args[index] as i32) {
        Some(0) => Ok(0),
        Some(_) => Err(fail(
            Errno::PERM,
            format!(
                "process {pid} runs in the guest, so a tool cannot signal it. Signal it from \
                 inside the guest."
            ),
        )),
        None => Err(Errno::NOSYS),
    }))
}
