//! Resolves path arguments to the host or the guest, and tracks the working directory.

use std::os::unix::ffi::OsStrExt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::io::Errno;
use yagura_wire::tables::paths;
use yagura_wire::text::printable;

use super::{guest_files, namespaces};
use crate::owners::is_guest;
use crate::path_routing::Stage;
use crate::report::{explain, print_message};
use crate::settings::{Side, settings};
use crate::{Args, Result, current, host_syscall, lock, memory, path_routing};

/// The working directory, while that is in the guest.
static GUEST_CWD: Mutex<Vec<u8>> = Mutex::new(Vec::new());
static HAS_GUEST_CWD: AtomicBool = AtomicBool::new(false);

/// The paths on which the tool has mounted a file system, and where the guest has that.
static ALIASES: Mutex<Vec<(Vec<u8>, &[u8])>> = Mutex::new(Vec::new());
static HAS_ALIASES: AtomicBool = AtomicBool::new(false);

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
#[inline]
pub fn is_obviously_host(dir: i32, pointer: u64, writes: impl FnOnce() -> bool) -> bool {
    let is_host = |path: &[u8]| match path.first() {
        _ if namespaces::is_in_use() || HAS_ALIASES.load(Relaxed) => false,
        Some(b'/') => path_routing::is_known_host_path(path),
        _ if is_guest(dir) || dir == libc::AT_FDCWD && HAS_GUEST_CWD.load(Relaxed) => false,
        _ => !writes(),
    };
    memory::with_string(pointer, is_host).unwrap_or(true)
}

/// Makes `path` stand for the guest's directory `target`.
pub fn add_alias(path: Vec<u8>, target: &'static [u8]) {
    lock(&ALIASES).push((path, target));
    HAS_ALIASES.store(true, Relaxed);
}

pub fn remove_alias(path: &[u8]) -> bool {
    lock(&ALIASES).extract_if(.., |alias| alias.0 == path).count() > 0
}

fn resolve_alias(path: &[u8]) -> Option<Vec<u8>> {
    let aliases = HAS_ALIASES.load(Relaxed).then(|| lock(&ALIASES))?;
    let (alias, target) = aliases.iter().rfind(|(alias, _)| paths::covers(alias, path))?;
    Some([target, &path[alias.len()..]].concat())
}

/// Where a path that is relative to a directory of the host lies.
fn on_host(dir: i32, path: &[u8]) -> Option<Vec<u8>> {
    let link = match dir {
        libc::AT_FDCWD => "/proc/self/cwd".into(),
        _ => format!("/proc/self/fd/{dir}"),
    };
    let base = rustix::fs::readlink(link, Vec::new()).ok()?;
    Some(paths::normalise(&[base.as_bytes(), b"/", path].concat()))
}

/// Tells the user if the files on an ordinary program's command line are on both machines, which its
/// output would not show.
fn report_mixed_arguments(path: &[u8], side: Side) {
    static FIRST: Mutex<[Option<Vec<u8>>; 2]> = Mutex::new([None, None]);
    if path_routing::stage() != Stage::NotATool
        || paths::is_kernel_interface(path)
        || path.starts_with(b"/dev/")
        || !std::env::args_os().skip(1).any(|argument| argument.as_bytes() == path)
    {
        return;
    }
    let mut first = lock(&FIRST);
    let is_first = first[usize::from(side == Side::Guest)].replace(path.into()).is_none();
    if let ([Some(host), Some(guest)], true) = (&*first, is_first) {
        let [host, guest] = [host, guest].map(|path| printable(&String::from_utf8_lossy(path)));
        print_message(format_args!(
            "{guest} is the guest's file, but {host} is the host's. The guest's is /proc/1/root{host}."
        ));
    }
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
    let Some(path) = absolute(dir, &given) else {
        let is_hidden = |path: Vec<u8>| path_routing::is_hidden_service_path(&path);
        return if writes && on_host(dir, &given).is_some_and(is_hidden) {
            Location::Hidden
        } else {
            Location::Host
        };
    };
    if let Some(path) = resolve_alias(&path).or_else(|| path_routing::own_system_entry(&path)) {
        return Location::Guest(path);
    }
    if namespaces::thread_in(libc::CLONE_NEWNS).is_some() {
        return Location::Guest(path);
    }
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
        _ if has_dot_dot && path_routing::stage() == Stage::ReadingEvents && !writes => {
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
    if !writes && decision.side != Side::Hidden {
        report_mixed_arguments(&given, decision.side);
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
