//! Calls on the guest's files, driven by [`yagura_wire::tables::syscalls`].

use std::io::Write;
use std::os::fd::IntoRawFd;

use rustix::fs::MemfdFlags;
use rustix::io::Errno;
use yagura_wire::tables::syscalls::{self, Arg, Syscall};
use yagura_wire::tables::{paths, u64_at};
use yagura_wire::text::printable;

use super::guest_files::{marshal_buffers, on_descriptor, open_in_guest, read};
use super::paths::{Location, is_special, locate};
use super::{cached_files, forward, namespaces};
use crate::current::{self, is_vfork_child};
use crate::marshal::{Marshal, Slot};
use crate::owners::is_guest;
use crate::report::{fail, syscall_name};
use crate::session::Session;
use crate::{Args, Result, host_syscall, memory};

pub fn route(number: i64, args: &Args) -> Option<Result<i64>> {
    let on_guest_fd = is_guest(args[0] as i32);
    match number {
        libc::SYS_read => on_guest_fd.then(|| read(args)),
        libc::SYS_readv => on_guest_fd.then(|| vectored(libc::SYS_read, args)),
        libc::SYS_writev => on_guest_fd.then(|| vectored(libc::SYS_write, args)),
        // EINVAL makes the tool fall back to read() and write().
        libc::SYS_sendfile => {
            (on_guest_fd || is_guest(args[1] as i32)).then_some(Err(Errno::INVAL))
        }
        libc::SYS_splice | libc::SYS_copy_file_range => {
            (on_guest_fd || is_guest(args[2] as i32)).then_some(Err(Errno::INVAL))
        }
        _ => {
            let Some(call) = syscalls::find(number) else { return refuse(number, args) };
            match call.args[0] {
                Arg::Fd => on_guest_fd.then(|| on_descriptor(call, args)),
                Arg::Dir | Arg::Path => on_paths(call, args),
                _ => Some(
                    current::session()
                        .and_then(|session| forward(&session, &marshal_buffers(call, args)?)),
                ),
            }
        }
    }
}

/// Calls that are not forwarded, and must not touch the host's files instead. Each entry has the
/// index of the directory argument, if there is one, and of the path argument.
pub const REFUSED: &[(i64, Option<usize>, usize)] = &[
    (libc::SYS_creat, None, 0),
    (libc::SYS_lchown, None, 0),
    (libc::SYS_link, None, 1),
    (libc::SYS_linkat, Some(2), 3),
    (libc::SYS_mknodat, Some(0), 1),
    (libc::SYS_openat2, Some(0), 1),
    (libc::SYS_symlink, None, 1),
    (libc::SYS_symlinkat, Some(1), 2),
    (libc::SYS_truncate, None, 0),
    (libc::SYS_umount2, None, 0),
];

/// Whether a call is in [`REFUSED`] and names a special file. Neither allocates nor locks.
pub fn is_refused(number: i64, args: &Args) -> bool {
    let names_guest = |dir: Option<usize>, path: usize| {
        dir.is_some_and(|dir| is_guest(args[dir] as i32)) || is_special(args[path])
    };
    REFUSED.iter().any(|&(refused, dir, path)| refused == number && names_guest(dir, path))
}

fn refuse(number: i64, args: &Args) -> Option<Result<i64>> {
    let &(_, dir, path) = REFUSED.iter().find(|call| call.0 == number)?;
    let (name, dir) = (syscall_name(number), dir.map_or(libc::AT_FDCWD, |dir| args[dir] as i32));
    let path = match locate(name, dir, args[path], number != libc::SYS_openat2) {
        Location::Guest(path) => path,
        Location::Host => return None,
        Location::Hidden => return Some(Err(Errno::NOENT)),
    };
    let path = printable(&String::from_utf8_lossy(&path));
    let why = format!(
        "cannot call {name}() on {path}: the path is in the guest, and this call is not \
         forwarded. For a host file, use --host-path."
    );
    Some(Err(fail(Errno::NOSYS, why)))
}

/// Emulates mmap() of a guest file with a private copy.
pub fn map(&[address, len, prot, flags, fd, offset]: &Args) -> Result<i64> {
    if flags as i32 & libc::MAP_SHARED != 0 && prot as i32 & libc::PROT_WRITE != 0 {
        return Err(Errno::ACCESS);
    }
    let fixed_flags = flags & (libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE) as u64;
    let flags = fixed_flags | (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64;
    let writable = (libc::PROT_READ | libc::PROT_WRITE) as u64;
    // SAFETY: the tool's own call without the file. The later calls touch only the new mapping.
    unsafe {
        let start =
            host_syscall(libc::SYS_mmap, [address, len, writable, flags, u64::MAX, 0])? as u64;
        let mut done = 0;
        let filled = loop {
            match route(libc::SYS_pread64, &[fd, start + done, len - done, offset + done, 0, 0]) {
                Some(Ok(more @ 1..)) => done += more as u64,
                end => break end.unwrap_or(Err(Errno::BADF)),
            }
        };
        let prot = prot & !(libc::PROT_EXEC as u64);
        let placed =
            filled.and_then(|_| host_syscall(libc::SYS_mprotect, [start, len, prot, 0, 0, 0]));
        if placed.is_err() {
            let _ = host_syscall(libc::SYS_munmap, [start, len, 0, 0, 0, 0]);
        }
        placed.map(|_| start as i64)
    }
}

/// One buffer at a time. A read stops after the first, since the next might block.
fn vectored(number: i64, args: &Args) -> Result<i64> {
    if args[2] > libc::UIO_MAXIOV as u64 {
        return Err(Errno::INVAL);
    }
    let mut total = 0;
    for vector in memory::read(args[1], 16 * args[2] as usize)?.chunks(16) {
        let (base, len) = (u64_at(vector, 0), u64_at(vector, 8));
        if len == 0 {
            continue;
        }
        let done = match route(number, &[args[0], base, len, 0, 0, 0]).ok_or(Errno::BADF)? {
            Err(_) if total > 0 => break,
            outcome => outcome?,
        };
        total += done;
        if number == libc::SYS_read || (done as u64) < len {
            break;
        }
    }
    Ok(total)
}

fn dir_of(call: &Syscall, path: usize) -> Option<usize> {
    path.checked_sub(1).filter(|&dir| call.args[dir] == Arg::Dir)
}

/// The index of each path argument, with the directory descriptor that it is relative to.
#[inline]
pub fn path_arguments(call: &Syscall, args: &Args) -> impl Iterator<Item = (usize, i32)> {
    let paths = (0..call.args.len()).filter(|&index| call.args[index] == Arg::Path);
    paths.map(|index| (index, dir_of(call, index).map_or(libc::AT_FDCWD, |dir| args[dir] as i32)))
}

fn on_paths(call: &Syscall, args: &Args) -> Option<Result<i64>> {
    let (name, writes) = (syscall_name(call.number), call.writes(args));
    let resolve = |(index, dir)| (index, locate(name, dir, args[index], writes));
    let resolved: Vec<_> = path_arguments(call, args).map(resolve).collect();
    if resolved.iter().all(|(_, location)| matches!(location, Location::Host)) {
        return None;
    }
    if resolved.iter().any(|(_, location)| matches!(location, Location::Hidden)) {
        return Some(Err(Errno::NOENT));
    }
    let run = || {
        if is_vfork_child() {
            let why = "cannot use a guest file in a vfork() or posix_spawn() child before exec. \
                 Use fork().";
            return Err(fail(Errno::OPNOTSUPP, why));
        }
        let session = current::session()?;
        let (mut marshal, mut guest_path) = (marshal_buffers(call, args)?, Vec::new());
        for (index, location) in resolved {
            let Location::Guest(path) = location else { return Err(Errno::XDEV) };
            guest_path = path;
            if let Some(dir) = dir_of(call, index).filter(|_| !guest_path.is_empty()) {
                marshal.call.args[dir] = libc::AT_FDCWD as u64;
            }
            marshal.text(Slot::Argument(index), Ok(guest_path.clone()));
        }
        marshal.call.thread = namespaces::thread_in(!0);
        match call.open_flags() {
            Some(index) => open(&session, marshal, index, guest_path),
            None => forward(&session, &marshal),
        }
    };
    Some(run())
}

fn open(session: &Session, marshal: Marshal, flags_at: usize, path: Vec<u8>) -> Result<i64> {
    let flags = marshal.call.args[flags_at] as i32;
    if path == paths::POSSIBLE_CPUS.as_bytes() {
        return possible_cpus(session, flags & libc::O_CLOEXEC != 0);
    }
    cached_files::open(session, &path, flags)
        .unwrap_or_else(|| open_in_guest(session, marshal, flags_at, path))
}

/// Serves the list of possible CPUs from the session's facts. The tool sizes per-CPU values by this
/// file and the shim by the facts, so the guest must not be able to make them disagree.
fn possible_cpus(session: &Session, close_on_exec: bool) -> Result<i64> {
    let flags = if close_on_exec { MemfdFlags::CLOEXEC } else { MemfdFlags::empty() };
    let mut file = std::fs::File::from(rustix::fs::memfd_create("possible", flags)?);
    file.write_all(session.facts.possible_cpus.as_bytes()).map_err(|_| Errno::NOMEM)?;
    rustix::fs::seek(&file, rustix::fs::SeekFrom::Start(0))?;
    Ok(file.into_raw_fd().into())
}
