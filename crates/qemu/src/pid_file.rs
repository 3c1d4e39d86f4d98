//! Detached processes, and telling for certain whether they still run.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};

/// A file that contains a process's PID, and is locked through that process's standard input. The
/// lock shows whether that same process is alive, so a reused PID is never mistaken for it.
pub struct PidFile(pub PathBuf);

impl PidFile {
    /// Starts `command` in a session of its own, out of reach of the terminal's signals.
    pub fn spawn(&self, mut command: Command) -> io::Result<Child> {
        let file = File::options().write(true).create(true).truncate(false).open(&self.0)?;
        file.lock()?;
        file.set_len(0)?;
        // The child writes its own PID, so that it is recorded even if the parent crashes.
        let announce = || {
            let mut text = io::Cursor::new([0; 10]);
            write!(text, "{}", std::process::id())?;
            // SAFETY: standard input is the file by now.
            let file = unsafe { BorrowedFd::borrow_raw(0) };
            rustix::io::write(file, &text.get_ref()[..text.position() as usize])?;
            Ok(rustix::process::setsid().map(drop)?)
        };
        // SAFETY: between fork and exec it neither allocates nor locks.
        unsafe { command.pre_exec(announce) };
        command.stdin(file).current_dir("/").spawn()
    }

    /// The process's PID, or `None` if it has exited.
    pub fn pid(&self) -> io::Result<Option<u32>> {
        let file = match File::open(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        match file.try_lock_shared() {
            Ok(()) => Ok(None),
            Err(_) => fs::read_to_string(&self.0)?.parse().map(Some).map_err(io::Error::other),
        }
    }
}
