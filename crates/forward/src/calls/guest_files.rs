//! Operations on files that are known to be in the guest, for both the tool and the shim.

use rustix::io::Errno;
use yagura_wire::session::{Flow, Kind, Object};
use yagura_wire::tables::syscalls::{self, Arg, Syscall};

use super::{
    descriptors, forward, forward_open, process_list, read_ahead, waits, with_description,
};
use crate::marshal::{Marshal, Slot};
use crate::session::Session;
use crate::table::Description;
use crate::{Args, Result, current, memory};

/// One read or write transfers at most this much, and then returns a short count.
pub const MAX_IO_BYTES: u64 = 1 << 20;

/// Succeeds if the path exists in the guest.
pub fn exists(path: Vec<u8>) -> Result<()> {
    let mut marshal = Marshal::new(libc::SYS_access, &[0, libc::F_OK as u64]);
    marshal.text(Slot::Argument(0), Ok(path));
    forward(&*current::session()?, &marshal).map(drop)
}

/// Reads a whole guest file.
pub fn read_all(path: &[u8], max_bytes: usize) -> Result<Vec<u8>> {
    let mut marshal = Marshal::new(libc::SYS_open, &[0, libc::O_CLOEXEC as u64, 0]);
    marshal.text(Slot::Argument(0), Ok(path.into()));
    let (fd, mut contents) =
        (open_in_guest(&*current::session()?, marshal, 1, path.into())?, Vec::<u8>::new());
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

pub fn open_in_guest(
    session: &Session,
    mut marshal: Marshal,
    flags_at: usize,
    path: Vec<u8>,
) -> Result<i64> {
    let flags = marshal.call.args[flags_at] as i32;
    let close_on_exec = flags & libc::O_CLOEXEC != 0;
    marshal.call.args[flags_at] |= (libc::O_NONBLOCK | libc::O_NOCTTY) as u64;
    let status = flags & !(libc::O_CLOEXEC | libc::O_CREAT | libc::O_EXCL | libc::O_TRUNC);
    forward_open(session, marshal, close_on_exec, |Object { can_read_ahead, .. }| {
        let object = Object { kind: Kind::File.into(), can_read_ahead, ..Object::default() };
        Description::new(object, path, status)
    })
}

/// Marshals a call's buffers, but not its paths.
pub fn marshal_buffers(call: &Syscall, args: &Args) -> Result<Marshal> {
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

pub fn on_descriptor(call: &Syscall, args: &Args) -> Result<i64> {
    let session = current::session()?;
    if call.number == libc::SYS_lseek {
        read_ahead::rewind(&session, args[0] as i32)?;
    }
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
    if call.number == libc::SYS_getdents64 && done == 0 {
        return process_list::append_own_processes(&session, args);
    }
    Ok(done)
}

/// The worker's descriptors never block, so a read that would is retried here.
pub fn read(args: &Args) -> Result<i64> {
    let (call, fd) = (syscalls::find(libc::SYS_read).ok_or(Errno::NOSYS)?, args[0] as i32);
    if let Some(count) = read_ahead::read(&*current::session()?, args)? {
        return Ok(count);
    }
    loop {
        let outcome = on_descriptor(call, args);
        let blocks = |description: &mut Description| {
            description.object.kind() == Kind::File && description.flags & libc::O_NONBLOCK == 0
        };
        if outcome != Err(Errno::AGAIN) || !with_description(&*current::session()?, fd, blocks)? {
            return outcome;
        }
        waits::until_readable(fd)?;
    }
}
