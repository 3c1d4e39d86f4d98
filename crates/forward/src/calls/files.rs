//! Calls on the guest's files, driven by [`yagura_wire::tables::syscalls`].

use std::io::Write;
use std::os::fd::IntoRawFd;

use rustix::fs::MemfdFlags;
use rustix::io::Errno;
use yagura_wire::session::{Flow, Kind, Object};
use yagura_wire::tables::syscalls::{self, Arg, Syscall};
use yagura_wire::tables::{paths, u64_at};
use yagura_wire::text::printable;

use super::paths::{Location, is_special, locate};
use super::{cached_files, descriptors, forward, forward_open, waits, with_description};
use crate::dispatch::syscall_name;
use crate::marshal::{Marshal, Slot};
use crate::owners::is_guest;
use crate::report::fail;
use crate::session::{Session, is_vfork_child};
use crate::table::Description;
use crate::{Args, Result, host_syscall, memory};

/// One read or write transfers at most this much, and then returns a short count.
pub const MAX_IO_BYTES: u64 = 1 << 20;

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
                    Session::get()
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
    let Location::Guest(path) = locate(name, dir, args[path], number != libc::SYS_openat2) else {
        return None;
    };
    let path = printable(&String::from_utf8_lossy(&path));
    let why = format!(
        "cannot call {name}() on {path}: the path is in the guest, and this call is not forwarded"
    );
    Some(Err(fail(Errno::NOSYS, why)))
}

/// Succeeds if the path exists in the guest.
pub fn exists(path: Vec<u8>) -> Result<()> {
    let mut marshal = Marshal::new(libc::SYS_access, &[0, libc::F_OK as u64]);
    marshal.text(Slot::Argument(0), Ok(path));
    forward(&*Session::get()?, &marshal).map(drop)
}

/// Reads a whole guest file.
pub fn read_all(path: &[u8], max_bytes: usize) -> Result<Vec<u8>> {
    let mut marshal = Marshal::new(libc::SYS_open, &[0, libc::O_CLOEXEC as u64, 0]);
    marshal.text(Slot::Argument(0), Ok(path.into()));
    let (fd, mut contents) =
        (open_in_guest(&*Session::get()?, marshal, 1, path.into())?, Vec::<u8>::new());
    let outcome = loop {
        // Start small: most files are tiny, and the guest must zero the whole buffer.
        let (len, room) =
            (contents.len(), if contents.is_empty() { 1 << 13 } else { MAX_IO_BYTES });
        contents.resize(len + room as usize, 0);
        let done = read(&[fd as u64, contents[len..].as_mut_ptr() as u64, room, 0, 0, 0]);
        contents.truncate(len + done.unwrap_or(0) as usize);
        match done {
            Ok(done) if (done as u64) < room => break Ok(contents),
            Ok(_) if contents.len() <= max_bytes => {}
            failed => break failed.and(Err(Errno::FBIG)),
        }
    };
    descriptors::close(fd as i32);
    outcome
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

/// Marshals a call's buffers, but not its paths.
fn marshal_buffers(call: &Syscall, args: &Args) -> Result<Marshal> {
    let mut marshal = Marshal::new(call.number, &args[..call.args.len()]);
    for (index, &arg) in call.args.iter().enumerate() {
        let (len, flow) = match arg {
            Arg::Out(len) => (len.into(), Flow::Out),
            Arg::In | Arg::Counted => {
                let len = args[index + 1].min(MAX_IO_BYTES);
                marshal.call.args[index + 1] = len;
                (len, if arg == Arg::In { Flow::In } else { Flow::Counted })
            }
            // A handle starts with its length. Newer flags would make the mount's id longer.
            Arg::Nested if call.number == libc::SYS_name_to_handle_at => {
                let len = memory::read_u32(args[index])?;
                if len > 128
                    || args[4] as i32 & !(libc::AT_EMPTY_PATH | libc::AT_SYMLINK_FOLLOW) != 0
                {
                    return Err(Errno::INVAL);
                }
                (8 + u64::from(len), Flow::InOut)
            }
            _ => continue,
        };
        marshal.buffer(Slot::Argument(index), len, flow)?;
    }
    Ok(marshal)
}

fn on_descriptor(call: &Syscall, args: &Args) -> Result<i64> {
    let session = Session::get()?;
    let mut marshal = marshal_buffers(call, args)?;
    marshal.call.fill = with_description(&session, args[0] as i32, |description| {
        if call.number == libc::SYS_read {
            description.reset_readiness();
        }
        !description.path.is_empty()
    })?;
    let done = forward(&session, &marshal)?;
    if call.args.get(1) == Some(&Arg::In) && done as u64 > args[2] {
        return Err(session.on_invalid_response());
    }
    Ok(done)
}

/// The worker's descriptors never block, so a read that would is retried here.
fn read(args: &Args) -> Result<i64> {
    let (call, fd) = (syscalls::find(libc::SYS_read).ok_or(Errno::NOSYS)?, args[0] as i32);
    loop {
        let outcome = on_descriptor(call, args);
        let blocks = |description: &mut Description| {
            description.object.kind() == Kind::File && description.flags & libc::O_NONBLOCK == 0
        };
        if outcome != Err(Errno::AGAIN) || !with_description(&*Session::get()?, fd, blocks)? {
            return outcome;
        }
        waits::until_readable(fd)?;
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
            let why = "cannot use a guest file in a vfork() or posix_spawn() child before exec";
            return Err(fail(Errno::OPNOTSUPP, why));
        }
        let session = Session::get()?;
        let (mut marshal, mut guest_path) = (marshal_buffers(call, args)?, Vec::new());
        for (index, location) in resolved {
            let Location::Guest(path) = location else { return Err(Errno::XDEV) };
            guest_path = path;
            if let Some(dir) = dir_of(call, index).filter(|_| !guest_path.is_empty()) {
                marshal.call.args[dir] = libc::AT_FDCWD as u64;
            }
            marshal.text(Slot::Argument(index), Ok(guest_path.clone()));
        }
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

fn open_in_guest(
    session: &Session,
    mut marshal: Marshal,
    flags_at: usize,
    path: Vec<u8>,
) -> Result<i64> {
    let flags = marshal.call.args[flags_at] as i32;
    let close_on_exec = flags & libc::O_CLOEXEC != 0;
    marshal.call.args[flags_at] |= (libc::O_NONBLOCK | libc::O_NOCTTY) as u64;
    let object = Object { kind: Kind::File.into(), ..Object::default() };
    let status = flags & !(libc::O_CLOEXEC | libc::O_CREAT | libc::O_EXCL | libc::O_TRUNC);
    forward_open(session, marshal, close_on_exec, |_| Description::new(object, path, status))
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
