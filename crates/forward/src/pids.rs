//! Tells host PIDs from guest PIDs. A tool learns guest PIDs from events, and must not use them on
//! the host.

use rustix::io::Errno;
use rustix::process::{Pid, WaitId, WaitIdOptions, getpid, getppid, test_kill_process, waitid};

use crate::settings::settings;

/// Whether `pid` is a host process that the tool may refer to.
pub fn is_tool_process(pid: i32) -> bool {
    let Some(pid) = Pid::from_raw(pid.max(0)).filter(|pid| !pid.is_init()) else { return false };
    if settings().is_sandboxed {
        return test_kill_process(pid) != Err(Errno::SRCH);
    }
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    [Some(getpid()), getppid(), Some(rustix::thread::gettid())].contains(&Some(pid))
        || waitid(WaitId::Pid(pid), options).is_ok()
}
