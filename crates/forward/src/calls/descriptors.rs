//! close, dup and fcntl, done on both sides so that the numbers stay the same.

use rustix::io::Errno;
use yagura_wire::session::Dup;
use yagura_wire::session::request::Op;

use super::{with_description, within_limit};
use crate::current::{self, is_vfork_child};
use crate::owners::{Owner, is_guest, owned_by, owner, set_owner};
use crate::report::fail;
use crate::{Args, Result, check_errno, host_syscall};

pub fn route(number: i64, args: &Args) -> Option<Result<i64>> {
    let (fd, second) = (args[0] as i32, args[1] as i32);
    let target = matches!(number, libc::SYS_dup2 | libc::SYS_dup3).then_some(second);
    let involved = owner(fd) != Owner::Tool || target.is_some_and(|to| owner(to) != Owner::Tool);
    if !(involved || number == libc::SYS_close_range) || target == Some(fd) || is_vfork_child() {
        return None;
    }
    let copies = number == libc::SYS_dup
        || target.is_some()
        || number == libc::SYS_fcntl && matches!(second, libc::F_DUPFD | libc::F_DUPFD_CLOEXEC);
    Some(match number {
        libc::SYS_close_range => return close_range(args),
        // To the tool, the shim's descriptors are not open.
        _ if owner(fd) == Owner::Shim => Err(Errno::BADF),
        _ if target.is_some_and(|to| owner(to) == Owner::Shim) => Err(fail(
            Errno::BUSY,
            format!(
                "cannot replace file descriptor {second}: Yagura's shim is using it. Use another \
                 number."
            ),
        )),
        libc::SYS_close => {
            release(fd);
            return None;
        }
        _ if copies && is_guest(fd) => duplicate(number, args, target),
        _ if copies => overwrite(number, args),
        _ => return status_flags(fd, second, args[2] as i32),
    })
}

/// Closes a guest descriptor that the tool has never seen.
pub fn close(fd: i32) {
    release(fd);
    // SAFETY: the caller owns the descriptor.
    unsafe { rustix::io::close(fd) };
}

/// Closes a descriptor in the guest, and forgets it. The caller must close its placeholder.
fn release(fd: i32) {
    match current::existing_session() {
        Some(session) => {
            let was_known = session.table().remove(fd);
            if was_known {
                let _ = session.call(Op::Close(fd));
            }
        }
        None => set_owner(fd, Owner::Tool),
    }
}

/// Duplicates a guest descriptor.
fn duplicate(number: i64, args: &Args, target: Option<i32>) -> Result<i64> {
    let (session, from) = (current::session()?, args[0] as i32);
    with_description(&session, from, |_| ())?;
    target.map(within_limit).transpose()?;
    session.check()?;
    let to = {
        let mut table = session.table();
        // SAFETY: the tool's own call, which takes no pointer.
        let to = unsafe { host_syscall(number, *args)? } as i32;
        // SAFETY: the descriptor was just created, and the tool has not seen it.
        within_limit(to).inspect_err(|_| unsafe { rustix::io::close(to) })?;
        table.alias(from, to);
        to
    };
    check_errno(session.call(Op::Dup(Dup { from, to }))?.result).map(|_| to.into())
}

/// Duplicates a host descriptor over a guest one. The guest's is closed only if that can succeed.
fn overwrite(number: i64, args: &Args) -> Result<i64> {
    if number == libc::SYS_dup3 && args[2] as i32 & !libc::O_CLOEXEC != 0 {
        return Err(Errno::INVAL);
    }
    // SAFETY: neither call takes a pointer, and the second is the tool's own.
    unsafe {
        host_syscall(libc::SYS_fcntl, [args[0], libc::F_GETFD as u64, 0, 0, 0, 0])?;
        release(args[1] as i32);
        host_syscall(number, *args)
    }
}

/// F_GETFL and F_SETFL. The worker's descriptors never block, so O_NONBLOCK is tracked on the host.
fn status_flags(fd: i32, command: i32, flags: i32) -> Option<Result<i64>> {
    matches!(command, libc::F_GETFL | libc::F_SETFL).then(|| {
        with_description(&*current::session()?, fd, |description| {
            if command == libc::F_GETFL {
                return description.flags.into();
            }
            description.flags = description.flags & !libc::O_NONBLOCK | flags & libc::O_NONBLOCK;
            0
        })
    })
}

/// Closes a range of descriptors, except for the shim's own.
fn close_range(args: &Args) -> Option<Result<i64>> {
    let (mut first, last, flags) = (args[0] as u32, args[1] as u32, args[2] as u32);
    if first > last || flags & !libc::CLOSE_RANGE_UNSHARE != 0 {
        return None;
    }
    owned_by(Owner::Guest, first, last).for_each(release);
    let close = |first: u32, last: u32| {
        // SAFETY: part of the tool's own call.
        unsafe {
            host_syscall(libc::SYS_close_range, [first.into(), last.into(), flags.into(), 0, 0, 0])
        }
    };
    for kept in owned_by(Owner::Shim, first, last).map(|fd| fd as u32) {
        if first < kept {
            let _ = close(first, kept - 1);
        }
        first = kept + 1;
    }
    Some(if first <= last { close(first, last) } else { Ok(0) })
}
