//! Resolves path arguments to the host or the guest, and tracks the working directory.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::io::Errno;
use yagura_wire::tables::paths;
use yagura_wire::text::printable;

use super::guest_files;
use crate::owners::is_guest;
use crate::report::explain;
use crate::settings::{Side, settings};
use crate::{Args, Result, current, host_syscall, lock, memory, path_routing};

/// The working directory, while that is in the guest.
static GUEST_CWD: Mutex<Vec<u8>> = Mutex::new(Vec::new());
static HAS_GUEST_CWD: AtomicBool = AtomicBool::new(false);

/// The working directory if it is in the guest, and otherwise empty.
pub fn guest_cwd() -> Vec<u8> {
    if HAS_GUEST_CWD.load(Relaxed) { lock(&GUEST_CWD).clone() } else { Vec::new() }
}

pub fn set_guest_cwd(cwd: Vec<u8>) {
    HAS_GUEST_CWD.store(cwd.starts_with(b"/"), Relaxed);
    *lock(&GUEST_CWD) = cwd;
}

pub enum Location {
    Host,
    /// An empty path means the directory descriptor itself.
    Guest(Vec<u8>),
    Hidden,
}

/// The normalised form of a path that is absolute, or relative to a directory in the guest.
pub fn absolute(dir: i32, path: &[u8]) -> Option<Vec<u8>> {
    let base = match dir {
        _ if path.starts_with(b"/") => return Some(paths::normalise(path)),
        libc::AT_FDCWD => HAS_GUEST_CWD.load(Relaxed).then(|| lock(&GUEST_CWD).clone())?,
        _ => is_guest(dir).then(current::existing_session)??.table().get(dir)?.path.clone(),
    };
    Some(paths::normalise(&[&base, &b"/"[..], path].concat()))
}

/// The fast path: whether a path is already known to be the host's. Neither allocates nor locks.
pub fn is_obviously_host(dir: i32, pointer: u64) -> bool {
    memory::with_string(pointer, |path| match path.first() {
        Some(b'/') => path_routing::is_known_host_path(path),
        _ => !(is_guest(dir) || dir == libc::AT_FDCWD && HAS_GUEST_CWD.load(Relaxed)),
    })
    .unwrap_or(true)
}

/// Whether a path argument, as given, names a special file. Neither allocates nor locks.
pub fn is_special(pointer: u64) -> bool {
    memory::with_string(pointer, paths::is_kernel_interface).unwrap_or(false)
}

pub fn locate(call: &str, dir: i32, pointer: u64, writes: bool) -> Location {
    let Ok(given) = memory::with_string(pointer, <[u8]>::to_vec) else { return Location::Host };
    if given.is_empty() {
        return if is_guest(dir) { Location::Guest(given) } else { Location::Host };
    }
    let Some(path) = absolute(dir, &given) else { return Location::Host };
    if let Some((process, subdir, fd)) = paths::descriptor_entry(&path)
        && (matches!(process, "self" | "thread-self") || process.parse() == Ok(std::process::id()))
        && is_guest(fd)
    {
        return Location::Guest(format!("/proc/self/{subdir}/{fd}").into());
    }
    if !given.starts_with(b"/") {
        return Location::Guest(path);
    }
    let exists = || rustix::fs::lstat(&*path).err() != Some(Errno::NOENT);
    // The host would follow symlinks before each `..`, and could end up somewhere other than
    // `path`.
    let has_dot_dot = given.split(|&byte| byte == b'/').any(|part| part == b"..");
    let decision = match path_routing::is_known_host_path(&path) {
        _ if has_dot_dot
            && path_routing::stage() == path_routing::Stage::ReadingEvents
            && !writes =>
        {
            path_routing::MAYBE_FROM_EVENT
        }
        true => path_routing::Decision {
            side: Side::Host,
            reason: "the tool has used it on the host before",
            is_permanent: true,
        },
        false => path_routing::locate(&path, writes, exists),
    };
    if settings().explain {
        let path = printable(&String::from_utf8_lossy(&path));
        explain(format_args!(
            "{call}({path}): {}, since {}",
            decision.side.name(),
            decision.reason
        ));
    }
    if decision.is_permanent {
        [&given, &path].into_iter().for_each(|path| path_routing::remember_host_path(path));
    }
    match decision.side {
        Side::Host => Location::Host,
        Side::Guest => Location::Guest(path),
        Side::Hidden => Location::Hidden,
    }
}

/// chdir(), fchdir() and getcwd().
pub fn route_cwd(number: i64, args: &Args) -> Option<Result<i64>> {
    let location = match number {
        libc::SYS_getcwd => {
            let cwd = [&HAS_GUEST_CWD.load(Relaxed).then(|| lock(&GUEST_CWD).clone())?[..], &[0]]
                .concat();
            // SAFETY: within the buffer that the tool passed.
            let write = || unsafe { memory::write(args[0], &cwd) }.map(|()| cwd.len() as i64);
            return Some(if cwd.len() as u64 > args[1] { Err(Errno::RANGE) } else { write() });
        }
        libc::SYS_chdir => locate("chdir", libc::AT_FDCWD, args[0], false),
        _ => absolute(args[0] as i32, b".").map_or(Location::Host, Location::Guest),
    };
    match location {
        Location::Guest(path) => Some(guest_files::exists(path.clone()).map(|()| {
            set_guest_cwd(path);
            0
        })),
        Location::Host => {
            // SAFETY: the tool's own call.
            Some(unsafe { host_syscall(number, *args) }.inspect(|_| set_guest_cwd(Vec::new())))
        }
        Location::Hidden => Some(Err(Errno::NOENT)),
    }
}
