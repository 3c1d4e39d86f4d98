//! Passes guest descriptors to another process: by fork, exec or a Unix socket.
//!
//! The sender's worker parks the descriptors in a small separate process, so that the sender can
//! close them or exit at once. The receiver's worker fetches them from there with a [`Ticket`].
//! Across exec or a socket, a memfd that contains the ticket is passed in place of the descriptor.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::event::PollFlags;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{Errno, FdFlags, fcntl_dupfd_cloexec, fcntl_getfd};
use yagura_wire::frame::{self, MAX_SMALL_FRAME};
use yagura_wire::session::request::Op;
use yagura_wire::session::{Borrow, Object, Park, Ticket};
use yagura_wire::tables::{u32_at, u64_at};

use super::{mapping, placeholder, read_ahead, waits, with_description, within_limit};
use crate::current::{self, is_vfork_child};
use crate::owners::{Owner, is_guest, owned_by, set_owner};
use crate::reentrancy::run_as_tool;
use crate::report::fail;
use crate::table::Description;
use crate::{Args, Result, check_errno, host_syscall, memory};

const NAME: &str = "yagura-ticket";

fn issue(fds: &[i32]) -> Result<Vec<Ticket>> {
    let session = current::session()?;
    let ticket = |&fd: &i32| {
        with_description(&session, fd, |Description { object, path, flags, .. }| Ticket {
            boot_id: session.facts.boot_id.clone(),
            holder: 0,
            fd,
            object: Some(Object { can_read_ahead: false, ..*object }),
            path: path.clone(),
            flags: *flags,
        })
    };
    let tickets = fds.iter().map(ticket).collect::<Result<Vec<_>>>()?;
    // The two processes will share each file's offset, so neither may read ahead.
    for &fd in fds {
        read_ahead::rewind(&session, fd)?;
        with_description(&session, fd, |description| description.read_ahead = None)?;
    }
    let parked = session.call(Op::Park(Park { fds: fds.into() }))?;
    let holder = check_errno(parked.result)? as u32;
    Ok(tickets.into_iter().map(|ticket| Ticket { holder, ..ticket }).collect())
}

/// Fetches the guest descriptor that a ticket names. `fd` must be a placeholder.
fn redeem(fd: i32, ticket: Ticket) -> Result<()> {
    let session = current::session()?;
    let borrow = Borrow { holder: ticket.holder, from: ticket.fd, to: within_limit(fd)? };
    if ticket.boot_id != session.facts.boot_id || session.call(Op::Borrow(borrow))?.result < 1 {
        return Err(fail(
            Errno::BADF,
            format!(
                "cannot receive guest file descriptor {fd}: it belongs to another guest, or it \
                 expired in transit. Restart the tool."
            ),
        ));
    }
    let description =
        Description::new(ticket.object.unwrap_or_default(), ticket.path, ticket.flags);
    session.table().insert(fd, description);
    Ok(())
}

fn as_file(ticket: &Ticket) -> Result<OwnedFd> {
    let mut file = File::from(memfd_create(NAME, MemfdFlags::CLOEXEC)?);
    file.write_all(&frame::encode(ticket)).map_err(|_| Errno::NOMEM)?;
    Ok(file.into())
}

fn borrowed(fd: i32) -> BorrowedFd<'static> {
    // SAFETY: not -1, and a closed one only gives EBADF.
    unsafe { BorrowedFd::borrow_raw(fd.max(0)) }
}

/// Puts `new` in the place of `fd`, which keeps its flags.
fn replace(fd: i32, new: &OwnedFd) -> Result<()> {
    let flags = if fcntl_getfd(borrowed(fd))?.is_empty() { 0 } else { libc::O_CLOEXEC };
    // SAFETY: it takes no pointer, and `fd` represents the same guest object afterwards.
    unsafe {
        host_syscall(libc::SYS_dup3, [new.as_raw_fd() as u64, fd as u64, flags as u64, 0, 0, 0])
    }
    .map(drop)
}

/// If `fd` contains a ticket, turns it into the guest descriptor that the ticket names.
fn redeem_if_ticket(fd: i32) -> Option<()> {
    let link = rustix::fs::readlink(format!("/proc/self/fd/{fd}"), Vec::new()).ok()?;
    link.as_bytes().strip_prefix(b"/memfd:")?.starts_with(NAME.as_bytes()).then_some(())?;
    let mut bytes = vec![0; 8192];
    rustix::io::pread(borrowed(fd), &mut bytes[..], 0).ok()?;
    let ticket = frame::read(&*bytes, MAX_SMALL_FRAME).ok()?;
    replace(fd, &placeholder(true).ok()?).ok()?;
    // If the ticket cannot be redeemed, calls on `fd` must fail rather than reach the placeholder.
    set_owner(fd, Owner::Guest);
    redeem(fd, ticket).ok()
}

/// Redeems the tickets that this program inherited across exec.
pub fn redeem_inherited() {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let fds: Vec<i32> =
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    fds.into_iter().for_each(|fd| _ = redeem_if_ticket(fd));
}

/// What a forked child needs to recreate its parent's guest descriptors and mappings.
#[derive(Default)]
pub struct ForkState {
    tickets: Vec<Ticket>,
    mappings: Vec<Args>,
}

impl ForkState {
    pub(crate) fn prepare() -> Self {
        let Some(session) = current::existing_session().filter(|session| !session.is_lost()) else {
            return Self::default();
        };
        let (fds, mappings) = {
            let table = session.table();
            (table.fds().collect::<Vec<_>>(), table.remap_calls())
        };
        let tickets = if fds.is_empty() { Vec::new() } else { issue(&fds).unwrap_or_default() };
        Self { tickets, mappings }
    }

    pub(crate) fn restore_in_child(self) {
        self.tickets.into_iter().for_each(|ticket| _ = redeem(ticket.fd, ticket));
        self.mappings.iter().for_each(|args| _ = mapping::route(libc::SYS_mmap, args));
    }
}

/// The placeholders that were replaced by tickets for an exec, kept in case the exec fails.
#[derive(Default)]
pub struct InheritedFds(Vec<(i32, OwnedFd)>);

impl InheritedFds {
    pub(crate) fn prepare() -> Self {
        let survives = |&fd: &i32| {
            fcntl_getfd(borrowed(fd)).is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC))
        };
        let fds: Vec<_> = owned_by(Owner::Guest, 0, u32::MAX).filter(survives).collect();
        if fds.is_empty() {
            return Self::default();
        }
        if is_vfork_child() {
            fail(
                Errno::BADF,
                "cannot pass a guest file descriptor through posix_spawn(). Use fork() and exec.",
            );
            return Self::default();
        }
        let swap = |ticket: Ticket| {
            let placeholder = fcntl_dupfd_cloexec(borrowed(ticket.fd), 0).ok()?;
            replace(ticket.fd, &as_file(&ticket).ok()?).ok().map(|()| (ticket.fd, placeholder))
        };
        Self(issue(&fds).unwrap_or_default().into_iter().filter_map(swap).collect())
    }

    /// Puts the placeholders back after a failed exec.
    pub(crate) fn restore(self) {
        self.0.iter().for_each(|(fd, placeholder)| _ = replace(*fd, placeholder));
    }
}

/// The control messages of a `struct msghdr`, with the offsets of the descriptors in them.
fn rights(header: &[u8]) -> Option<(Vec<u8>, Vec<usize>)> {
    let len = Some(u64_at(header, 40)).filter(|len| (1..1 << 16).contains(len))?;
    let (control, mut offsets, mut at) =
        (memory::read(u64_at(header, 32), len as usize).ok()?, Vec::new(), 0);
    while at + 16 <= control.len() {
        let end = at + (u64_at(&control, at) as usize).clamp(16, control.len() - at);
        if [8, 12].map(|field| u32_at(&control, at + field) as i32)
            == [libc::SOL_SOCKET, libc::SCM_RIGHTS]
        {
            offsets.extend((at + 16..end - 3).step_by(4));
        }
        at = end.next_multiple_of(8);
    }
    Some((control, offsets))
}

/// sendmsg() on a host socket: replaces guest descriptors with tickets.
pub fn send(args: &Args) -> Option<Result<i64>> {
    let mut header = memory::read(args[1], size_of::<libc::msghdr>()).ok()?;
    let (mut control, mut offsets) = rights(&header)?;
    offsets.retain(|&at| is_guest(u32_at(&control, at) as i32));
    let fds: Vec<_> = offsets.iter().map(|&at| u32_at(&control, at) as i32).collect();
    (!fds.is_empty()).then(|| {
        waits::before_blocking(borrowed(args[0] as i32), PollFlags::OUT, args[2])?;
        let files = issue(&fds)?.iter().map(as_file).collect::<Result<Vec<_>>>()?;
        for (at, file) in offsets.into_iter().zip(&files) {
            control[at..at + 4].copy_from_slice(&file.as_raw_fd().to_le_bytes());
        }
        header[32..40].copy_from_slice(&(control.as_ptr() as u64).to_le_bytes());
        let args = [args[0], header.as_ptr() as u64, args[2], 0, 0, 0];
        // SAFETY: the tool's own call, except for the descriptors in a copy of its control
        // messages.
        run_as_tool(|| unsafe { host_syscall(libc::SYS_sendmsg, args) })
    })
}

/// recvmsg() on a host socket: redeems any tickets that arrive.
pub fn receive(args: &Args) -> Option<Result<i64>> {
    let header = || memory::read(args[1], size_of::<libc::msghdr>()).ok();
    if u64_at(&header()?, 40) == 0
        || rustix::net::sockopt::socket_domain(borrowed(args[0] as i32))
            != Ok(rustix::net::AddressFamily::UNIX)
    {
        return None;
    }
    if let Err(errno) = waits::before_blocking(borrowed(args[0] as i32), PollFlags::IN, args[2]) {
        return Some(Err(errno));
    }
    // SAFETY: the tool's own call.
    let received = run_as_tool(|| unsafe { host_syscall(libc::SYS_recvmsg, *args) });
    if let Some((control, offsets)) = received.ok().and_then(|_| rights(&header()?)) {
        offsets.into_iter().for_each(|at| _ = redeem_if_ticket(u32_at(&control, at) as i32));
    }
    Some(received)
}
