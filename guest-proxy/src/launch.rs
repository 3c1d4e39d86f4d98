//! The ways in which the host starts the proxy, or replaces it.

use std::ffi::{CString, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::ffi::OsStringExt;

use rustix::fs::{FlockOperation, MemfdFlags, Mode, OFlags, memfd_create};

const LOCK: &str = "/run/yagura-proxy.lock";

/// Runs a program in this process's place, and so returns only an error. `execute` is given the arguments.
pub fn become_(
    words: impl Iterator<Item = OsString>,
    execute: impl FnOnce(*const *const libc::c_char),
) -> io::Error {
    let words: Vec<_> = words.filter_map(|word| CString::new(word.into_vec()).ok()).collect();
    let pointers: Vec<_> =
        words.iter().map(|word| word.as_ptr()).chain([std::ptr::null()]).collect();
    execute(pointers.as_ptr());
    io::Error::last_os_error()
}

/// Returns only if that fails. The file on disk stays as it is.
pub fn upgrade(program: &[u8], arguments: &[String]) -> io::Error {
    let file =
        memfd_create("yagura-proxy", MemfdFlags::CLOEXEC).map(File::from).map_err(io::Error::from);
    let file = match file.and_then(|mut file| file.write_all(program).map(|()| file)) {
        Ok(file) => file,
        Err(error) => return error,
    };
    let words = std::env::args_os().take(1).chain(arguments.iter().map(Into::into));
    become_(words, |words| {
        let (nothing, call) = ([std::ptr::null::<u8>()], libc::SYS_execveat);
        // SAFETY: the path and both lists end in null.
        unsafe {
            libc::syscall(
                call,
                file.as_raw_fd(),
                c"".as_ptr(),
                words,
                nothing.as_ptr(),
                libc::AT_EMPTY_PATH,
            )
        };
    })
}

/// Goes into the background, unless another has done so. Returns whether this process is to serve.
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

/// For one that has detached, at its end.
pub fn vanish() {
    let _ = fs::remove_dir(crate::announce::DIR);
    let _ = fs::remove_file(LOCK);
}
