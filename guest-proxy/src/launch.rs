//! The ways in which the host starts the proxy, or replaces it.

use std::ffi::{CString, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::ffi::OsStringExt;

use rustix::fs::{FlockOperation, MemfdFlags, Mode, OFlags, memfd_create};

const LOCK: &str = "/run/yagura-proxy.lock";

/// Builds an argv and passes it to `execute`, which must call exec. Returns only if that fails.
pub fn exec_with(
    args: impl Iterator<Item = OsString>,
    execute: impl FnOnce(*const *const libc::c_char),
) -> io::Error {
    let args: Vec<_> = args.filter_map(|arg| CString::new(arg.into_vec()).ok()).collect();
    let pointers: Vec<_> = args.iter().map(|arg| arg.as_ptr()).chain([std::ptr::null()]).collect();
    execute(pointers.as_ptr());
    io::Error::last_os_error()
}

/// Replaces this process with `program`, leaving the file on disk as it is. Returns only on failure.
pub fn upgrade(program: &[u8], arguments: &[String]) -> io::Error {
    let file =
        memfd_create("yagura-proxy", MemfdFlags::CLOEXEC).map(File::from).map_err(io::Error::from);
    let file = match file.and_then(|mut file| file.write_all(program).map(|()| file)) {
        Ok(file) => file,
        Err(error) => return error,
    };
    let args = std::env::args_os().take(1).chain(arguments.iter().map(Into::into));
    exec_with(args, |args| {
        let (empty_env, call) = ([std::ptr::null::<u8>()], libc::SYS_execveat);
        // SAFETY: the path and both lists end in null.
        unsafe {
            libc::syscall(
                call,
                file.as_raw_fd(),
                c"".as_ptr(),
                args,
                empty_env.as_ptr(),
                libc::AT_EMPTY_PATH,
            )
        };
    })
}

/// Goes into the background, unless another proxy already has. Returns whether this process is to serve.
pub fn detach() -> io::Result<bool> {
    // It stays open through an upgrade.
    let lock = rustix::fs::open(LOCK, OFlags::CREATE | OFlags::RDONLY, Mode::RUSR)?;
    if rustix::fs::flock(&lock, FlockOperation::NonBlockingLockExclusive).is_err() {
        return Ok(false);
    }
    let _ = lock.into_raw_fd();
    // SAFETY: there is no other thread yet.
    match unsafe { libc::daemon(0, 0) } {
        0 => Ok(true),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Removes the files of a detached proxy when it exits.
pub fn remove_runtime_files() {
    let _ = fs::remove_dir(crate::announce::DIR);
    let _ = fs::remove_dir(crate::queue_pages::DIR);
    let _ = fs::remove_file(LOCK);
}
