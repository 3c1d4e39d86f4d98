//! Packet and netlink sockets, and interface ioctls. All of them refer to the guest's network.

use rustix::io::Errno;
use yagura_wire::session::{Flow, Kind, Object};
use yagura_wire::tables::{sockets, u32_at, u64_at};

use super::guest_files::MAX_IO_BYTES;
use super::{
    calibration, descriptors, files, forward, forward_open, namespaces, waits, with_description,
};
use crate::marshal::{Marshal, Slot};
use crate::owners::is_guest;
use crate::report::fail;
use crate::table::Description;
use crate::{Args, Result, current, memory};

/// An address and a length.
type IoVec = (u64, usize);

const MAX_OPTION_BYTES: u32 = 4096;

pub fn route(number: i64, args: &Args) -> Option<Result<i64>> {
    if number == libc::SYS_socket {
        calibration::before_socket(args);
        return sockets::is_guest_socket(args[0] as i32, args[2] as i32).then(|| open(args));
    }
    let option = (args[1] as i32, args[2] as i32);
    if !is_guest(args[0] as i32) {
        let attaches = number == libc::SYS_setsockopt
            && matches!(
                option,
                (libc::SOL_SOCKET, libc::SO_ATTACH_BPF | libc::SO_ATTACH_REUSEPORT_EBPF)
            );
        let why = "cannot attach a guest's eBPF program to a host socket: only packet and \
             netlink sockets are opened in the guest. Run this tool in the guest.";
        return attaches.then(|| Err(fail(Errno::OPNOTSUPP, why)));
    }
    Some(match (number, option) {
        (libc::SYS_setsockopt, (libc::SOL_SOCKET, libc::SO_ATTACH_FILTER)) => attach_filter(args),
        (libc::SYS_setsockopt, (libc::SOL_SOCKET, libc::SO_RCVTIMEO)) => set_timeout(args),
        (libc::SYS_getsockopt, (libc::SOL_SOCKET, libc::SO_GET_FILTER)) => Err(Errno::NOPROTOOPT),
        (libc::SYS_getsockopt, _) => fetch(number, args, 3),
        (libc::SYS_getsockname, _) => fetch(number, args, 1),
        (libc::SYS_recvfrom, _) => receive(args),
        (libc::SYS_sendmsg, _) => send_message(args),
        (libc::SYS_recvmsg, _) => receive_message(args),
        _ => return files::route(number, args),
    })
}

fn open(args: &Args) -> Result<i64> {
    let (kind, session) = (args[1] as i32, current::session()?);
    let mut marshal =
        Marshal::new(libc::SYS_socket, &[args[0], (kind | libc::SOCK_NONBLOCK) as u64, args[2]]);
    marshal.call.thread = namespaces::thread_in(libc::CLONE_NEWNET);
    let object = Object { kind: Kind::File.into(), ..Object::default() };
    let flags = libc::O_RDWR | kind & libc::SOCK_NONBLOCK;
    let describe = |_| Description::new(object, Vec::new(), flags);
    forward_open(&session, marshal, kind & libc::SOCK_CLOEXEC != 0, describe)
}

/// The worker's socket never blocks, so the timeout is enforced on the host.
fn set_timeout(args: &Args) -> Result<i64> {
    files::route(libc::SYS_setsockopt, args).ok_or(Errno::BADF)??;
    let time = memory::read(args[3], size_of::<libc::timeval>())?;
    let [tv_sec, micros] = [0, 8].map(|at| u64_at(&time, at) as i64);
    let timeout =
        rustix::time::Timespec { tv_sec: tv_sec.max(0), tv_nsec: micros.wrapping_mul(1000) };
    let timeout = (tv_sec != 0 || micros != 0).then_some(timeout);
    with_description(&*current::session()?, args[0] as i32, |description| {
        description.timeout = timeout
    })
    .map(|()| 0)
}

/// An ioctl about an interface, whichever socket it is made on.
pub fn interface_ioctl(args: &Args) -> Result<i64> {
    let fd =
        open(&[libc::AF_NETLINK as u64, (libc::SOCK_RAW | libc::SOCK_CLOEXEC) as u64, 0, 0, 0, 0])?;
    let mut marshal = Marshal::new(libc::SYS_ioctl, &[fd as u64, args[1], args[2]]);
    let asked = (marshal.buffer(Slot::Argument(2), sockets::IFREQ_BYTES, Flow::InOut))
        .and_then(|_| forward(&*current::session()?, &marshal));
    descriptors::close(fd as i32);
    asked
}

fn attach_filter(args: &Args) -> Result<i64> {
    let mut marshal = Marshal::new(libc::SYS_setsockopt, &args[..5]);
    if let Some(program) = marshal.buffer(Slot::Argument(3), 16, Flow::In)? {
        let len = u64::from(u32_at(marshal.data(program), 0) as u16);
        marshal.buffer(Slot::Field(program, 8), 8 * len, Flow::In)?;
    }
    forward(&*current::session()?, &marshal)
}

/// Adds the buffer at `index`, whose size the next argument points to.
fn add_sized(marshal: &mut Marshal, index: usize) -> Result<()> {
    if marshal.call.args[index] != 0 {
        let len = memory::read_u32(marshal.call.args[index + 1])?;
        if len > MAX_OPTION_BYTES {
            return Err(Errno::INVAL);
        }
        marshal.buffer(Slot::Argument(index), len.into(), Flow::InOut)?;
    }
    marshal.buffer(Slot::Argument(index + 1), 4, Flow::InOut).map(drop)
}

fn fetch(number: i64, args: &Args, index: usize) -> Result<i64> {
    let mut marshal = Marshal::new(number, &args[..index + 2]);
    add_sized(&mut marshal, index)?;
    forward(&*current::session()?, &marshal)
}

fn receive(args: &Args) -> Result<i64> {
    let (session, fd, flags) = (current::session()?, args[0] as i32, args[3] as i32);
    loop {
        let mut marshal = Marshal::new(libc::SYS_recvfrom, args);
        marshal.call.args[2] = args[2].min(MAX_IO_BYTES);
        marshal.may_truncate = flags & libc::MSG_TRUNC != 0;
        marshal.buffer(Slot::Argument(1), marshal.call.args[2], Flow::Counted)?;
        add_sized(&mut marshal, 4)?;
        let blocks = with_description(&session, fd, |description| {
            description.reset_readiness();
            description.flags & libc::O_NONBLOCK == 0 && flags & libc::MSG_DONTWAIT == 0
        })?;
        match forward(&session, &marshal) {
            Err(Errno::AGAIN) if blocks => waits::until_readable(fd)?,
            outcome => return outcome,
        }
    }
}

/// Reads a `struct msghdr` and its iovecs.
fn message(address: u64) -> Result<(Vec<u8>, Vec<IoVec>)> {
    let header = memory::read(address, size_of::<libc::msghdr>())?;
    let count = usize::try_from(u64_at(&header, 24)).ok().filter(|&count| count <= 1024);
    let vectors = memory::read(u64_at(&header, 16), 16 * count.ok_or(Errno::MSGSIZE)?)?;
    let vector = |bytes: &[u8]| (u64_at(bytes, 0), u64_at(bytes, 8).min(MAX_IO_BYTES) as usize);
    Ok((header, vectors.chunks(16).map(vector).collect()))
}

fn send_message(args: &Args) -> Result<i64> {
    let ((header, vectors), mut data) = (message(args[1])?, Vec::new());
    for (base, len) in vectors {
        data.extend(memory::read(base, len)?);
    }
    let (to, to_len) = (u64_at(&header, 0), u32_at(&header, 8).into());
    let call = [args[0], data.as_ptr() as u64, data.len() as u64, args[2], to, to_len];
    files::route(libc::SYS_sendto, &call).ok_or(Errno::BADF)?
}

/// recvmsg(), without support for control messages.
fn receive_message(args: &Args) -> Result<i64> {
    let (header, vectors) = message(args[1])?;
    let room = vectors.iter().map(|(_, len)| len).sum::<usize>().min(MAX_IO_BYTES as usize);
    let (mut data, flags) = (vec![0u8; room], args[2] | libc::MSG_TRUNC as u64);
    let from = u64_at(&header, 0);
    let from_len = if from == 0 { 0 } else { args[1] + 8 };
    let whole = receive(&[args[0], data.as_mut_ptr() as u64, room as u64, flags, from, from_len])?;
    let (mut rest, is_truncated) = (&data[..room.min(whole as usize)], whole as usize > room);
    let flags = if is_truncated { libc::MSG_TRUNC } else { 0 };
    // SAFETY: the tool's buffers, and the two fields of its header that the kernel would write.
    unsafe {
        for (base, len) in vectors {
            memory::write(base, rest.split_off(..len.min(rest.len())).unwrap_or_default())?;
        }
        memory::write(args[1] + 40, &[&[0; 8][..], &flags.to_le_bytes()].concat())?;
    }
    Ok(if args[2] as i32 & libc::MSG_TRUNC == 0 { whole.min(room as i64) } else { whole })
}
