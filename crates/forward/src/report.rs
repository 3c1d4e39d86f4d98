//! Messages that tell the tool's user why a call failed, which an errno alone cannot.

use std::fmt::Display;
use std::sync::Mutex;

use rustix::io::Errno;

/// Writes a line to standard error, unless it would repeat the last one.
pub fn print_message(message: impl Display) {
    static LAST: Mutex<String> = Mutex::new(String::new());
    let line = format!("yagura: {message}\n");
    // Never blocks: after a fork, the lock's owner may be a thread that no longer exists.
    if LAST.try_lock().is_ok_and(|mut last| std::mem::replace(&mut *last, line.clone()) == line) {
        return;
    }
    let args = [2, line.as_ptr() as u64, line.len() as u64, 0, 0, 0];
    // SAFETY: the buffer is as long as stated.
    let _ = unsafe { crate::host_syscall(libc::SYS_write, args) };
}

/// Prints `message`, and returns `errno` for the call to fail with.
pub fn fail(errno: Errno, message: impl Display) -> Errno {
    print_message(message);
    errno
}

/// Prints a line for `--explain`.
pub fn explain(message: impl Display) {
    let line = format!("yagura: [{}] {message}\n", rustix::process::getpid().as_raw_pid());
    // SAFETY: the buffer is as long as stated.
    let _ = unsafe {
        crate::host_syscall(libc::SYS_write, [2, line.as_ptr() as u64, line.len() as u64, 0, 0, 0])
    };
}

pub fn syscall_name(number: i64) -> &'static str {
    syscalls::Sysno::new(number as usize).map_or("?", |call| call.name())
}
