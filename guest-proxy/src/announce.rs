//! The guest's root declares which processes have no secrets, so that their pages need not be encrypted.
//!
//! Each is a file in a folder that only root can write to, named by its pid and start time. So the
//! list survives a restart of the proxy, and ends with the boot.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use yagura_wire::link::Process;

pub const DIR: &str = "/run/yagura-announced";
const MAX_ANNOUNCED: usize = 1024;

fn start_ticks(pid: u32) -> Option<u64> {
    crate::stat::read(pid).map(|stat| stat.start_ticks)
}

fn make_dir() -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(DIR)?;
    let dir = fs::symlink_metadata(DIR)?;
    if !dir.is_dir() || dir.uid() != 0 || dir.mode() & 0o022 != 0 {
        return Err(io::Error::other(format!(
            "{DIR} must be a directory that root owns and that only root can write to. \
             Run `chown root {DIR}` and `chmod 700 {DIR}`"
        )));
    }
    Ok(())
}

/// `yagura-proxy announce PID`.
pub fn announce(pid: &str) -> Result<(), String> {
    if !rustix::process::geteuid().is_root() {
        return Err("only root can announce a process".into());
    }
    let process = pid.parse().ok().and_then(|pid| Some((pid, start_ticks(pid)?)));
    let (pid, ticks) = process.ok_or(format!("cannot announce process {pid}: no such process"))?;
    make_dir()
        .and_then(|()| fs::write(format!("{DIR}/{pid}-{ticks}"), ""))
        .map_err(|error| error.to_string())
}

/// Becomes readable when the list changes.
pub fn watch() -> io::Result<OwnedFd> {
    make_dir()?;
    let watcher = inotify::init(CreateFlags::CLOEXEC)?;
    inotify::add_watch(&watcher, DIR, WatchFlags::CREATE | WatchFlags::DELETE)?;
    Ok(watcher)
}

/// The announced processes that are still running. Removes the files of those that have exited.
pub fn list() -> Vec<Process> {
    let if_running = |file: fs::DirEntry| {
        let name = file.file_name().into_string().ok()?;
        let (pid, ticks) = name.split_once('-')?;
        let process = Process { pid: pid.parse().ok()?, start_ticks: ticks.parse().ok()? };
        if start_ticks(process.pid) == Some(process.start_ticks) {
            return Some(process);
        }
        let _ = fs::remove_file(file.path());
        None
    };
    let files = make_dir().and_then(|()| fs::read_dir(DIR));
    files.into_iter().flatten().flatten().filter_map(if_running).take(MAX_ANNOUNCED).collect()
}
