//! Rebuilds a forwarded system call in this process, runs it, and reports what it wrote.

use rustix::io::Errno;
use yagura_wire::frame::MAX_PAYLOAD;
use yagura_wire::session::{Block, Flow, Kind, Object, Patch, Response, Syscall};
use yagura_wire::tables::syscalls::{self, Arg};
use yagura_wire::tables::{bpf, paths, perf, sockets, u32_at, u64_at};

use crate::namespaces::Namespaces;
use crate::options::Options;
use crate::sys;

/// An address at which every access faults.
const BAD_POINTER: u64 = 8;
/// Put at the start of a log, to tell an empty one from an untouched one.
const UNTOUCHED: u8 = 0xff;

/// The proxy's own refusal, with a reason for the tool's user.
pub fn refuse(errno: Errno, refusal: String) -> Response {
    Response { refusal, ..answer(Err(errno)) }
}

pub fn answer(result: Result<i64, Errno>) -> Response {
    let result = result.unwrap_or_else(|errno| -i64::from(errno.raw_os_error()));
    Response { result, ..Response::default() }
}

pub fn run(call: &Syscall, options: &Options, namespaces: &Namespaces) -> Response {
    if let Err(refusal) = check(call, options) {
        return refusal;
    }
    let outcome = match call.thread {
        Some(thread) => namespaces.run_in(thread, || execute(call)).flatten(),
        None => execute(call),
    };
    outcome.unwrap_or_else(|errno| answer(Err(errno)))
}

/// Allows only calls from the tables, on the tool's own descriptors and on allowed paths.
#[expect(clippy::result_large_err, reason = "the error is the response itself")]
fn check(call: &Syscall, options: &Options) -> Result<(), Response> {
    let unknown = || refuse(Errno::NOSYS, "the guest proxy is too old to support this call".into());
    let table = syscalls::find(call.number.into()).ok_or_else(unknown)?;
    if call.args.len() != table.args.len() {
        return Err(unknown());
    }
    let writes = table.writes(&call.args);
    let denied = |path: &[u8]| {
        let path = String::from_utf8_lossy(path);
        refuse(
            Errno::ACCESS,
            format!("the guest proxy does not allow {path}; see its --allow option"),
        )
    };
    // A file that was opened for reading must not be changed by way of its descriptor.
    let check_change = |fd: i32| match rustix::fs::readlink(format!("/proc/self/fd/{fd}"), []) {
        Ok(file) if file.as_bytes().starts_with(b"/") && !options.allows(file.as_bytes(), true) => {
            Err(denied(file.as_bytes()))
        }
        _ => Ok(()),
    };
    let check_path = |parent: Option<u32>, at: usize| {
        let block = call.blocks.iter().rfind(|b| b.parent == parent && b.at as usize == at);
        let path = block.map_or(&[][..], |block| &block.data);
        match paths::descriptor_entry(path) {
            _ if path.is_empty() && writes && parent.is_none() => check_change(call.args[0] as i32),
            _ if path.is_empty() => Ok(()),
            _ if !options.allows(path, writes) => Err(denied(path)),
            Some((_, _, fd)) if writes => check_change(fd),
            _ => Ok(()),
        }
    };
    for (at, (&arg, &value)) in table.args.iter().zip(&call.args).enumerate() {
        match arg {
            Arg::Dir if value as i32 == libc::AT_FDCWD => {}
            Arg::Fd | Arg::Dir => _ = sys::tool_fd(value as i32).map_err(|e| answer(Err(e)))?,
            Arg::Path => check_path(None, at)?,
            _ => {}
        }
    }
    let request = call.args.get(1).map_or(0, |&request| request as u32);
    match (table.number, call.args[0] as u32) {
        (libc::SYS_socket, family)
            if !sockets::is_guest_socket(family as i32, call.args[2] as i32) =>
        {
            Err(unknown())
        }
        (libc::SYS_fchmod, fd) => check_change(fd as i32),
        (libc::SYS_bpf, bpf::OBJ_PIN | bpf::OBJ_GET) => check_path(Some(0), 0),
        (libc::SYS_bpf, command) if command as usize >= bpf::COMMANDS.len() => Err(unknown()),
        (libc::SYS_ioctl, _)
            if perf::ioctl(request).is_none() && !sockets::is_interface_query(request) =>
        {
            Err(unknown())
        }
        _ => Ok(()),
    }
}

fn execute(call: &Syscall) -> Result<Response, Errno> {
    let mut args = [0; 6];
    args[..call.args.len()].copy_from_slice(&call.args);
    let mut memory = match &call.blocks[..] {
        // A read ahead is long, and clearing its buffer would take as long as filling it.
        [block] if i64::from(call.number) == libc::SYS_read && block.flow() == Flow::Counted => {
            vec![reserve(block.len as usize)?]
        }
        blocks => blocks.iter().map(allocate).collect::<Result<Vec<_>, _>>()?,
    };
    let addresses: Vec<u64> = (call.blocks.iter().zip(&mut memory))
        .map(|(block, bytes)| match block.flow() {
            Flow::Fault => BAD_POINTER,
            _ => bytes.as_mut_ptr() as u64,
        })
        .collect();
    for (block, &address) in call.blocks.iter().zip(&addresses) {
        match block.parent {
            None => *args.get_mut(block.at as usize).ok_or(Errno::INVAL)? = address,
            Some(parent) => *slot(&mut memory, parent, block.at)? = address.to_le_bytes(),
        }
    }

    let number = i64::from(call.number);
    // SAFETY: the host gave each pointer a block of the size that the kernel will use.
    let mut result = unsafe { yagura_wire::syscall(number, args) };
    while call.fill && number == libc::SYS_read && (1..args[2] as i64).contains(&result) {
        let done = result as u64;
        // SAFETY: the rest of the same block.
        match unsafe {
            yagura_wire::syscall(number, [args[0], args[1] + done, args[2] - done, 0, 0, 0])
        } {
            ..=0 => break,
            more => result += more,
        }
    }

    if let (libc::SYS_read, [block], [bytes], 0..) =
        (number, &call.blocks[..], &mut memory[..], result)
        && bytes.len() < block.len as usize
    {
        // SAFETY: the kernel has filled that much of the capacity.
        unsafe { bytes.set_len((result as usize).min(block.len as usize)) };
    }

    // Our addresses mean nothing to the tool. The kernel may have cleared a pointer, though.
    for (block, &address) in call.blocks.iter().zip(&addresses) {
        if let Some(parent) = block.parent {
            let slot = slot(&mut memory, parent, block.at)?;
            if *slot == address.to_le_bytes() {
                *slot = u64_at(&call.blocks[parent as usize].data, block.at as usize).to_le_bytes();
            }
        }
    }
    let mut response = answer(Ok(result));
    for (index, (block, bytes)) in call.blocks.iter().zip(memory).enumerate() {
        let patch = written(block, bytes, result).filter(|(_, data)| !data.is_empty());
        let block = index as u32;
        response.patches.extend(patch.map(|(at, data)| Patch { block, offset: at as u32, data }));
    }
    if let (Some(wanted), 0..) = (call.install, result) {
        response.object = Some(install(number, result as i32, wanted)?);
        response.result = wanted.into();
    }
    Ok(response)
}

fn reserve(len: usize) -> Result<Vec<u8>, Errno> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len).map(|()| bytes).map_err(|_| Errno::NOMEM)
}

fn allocate(block: &Block) -> Result<Vec<u8>, Errno> {
    let len = block.len as usize;
    // A verifier log may be far larger than what is written to it, so its pages stay untouched.
    reserve(len)?;
    let mut bytes = vec![0; len];
    bytes.get_mut(..block.data.len()).ok_or(Errno::INVAL)?.copy_from_slice(&block.data);
    if let (Flow::Text, Some(first)) = (block.flow(), bytes.first_mut()) {
        *first = UNTOUCHED;
    }
    Ok(bytes)
}

fn slot(memory: &mut [Vec<u8>], parent: u32, at: u32) -> Result<&mut [u8; 8], Errno> {
    let bytes = memory.get_mut(parent as usize).and_then(|bytes| bytes.get_mut(at as usize..));
    bytes.and_then(<[u8]>::first_chunk_mut).ok_or(Errno::INVAL)
}

/// The part of a block that goes back to the tool, and its offset.
fn written(block: &Block, mut bytes: Vec<u8>, result: i64) -> Option<(usize, Vec<u8>)> {
    let end = match block.flow() {
        Flow::In | Flow::Fault => return None,
        Flow::Out => (result >= 0).then_some(bytes.len())?,
        Flow::Counted => usize::try_from(result).ok()?,
        Flow::Text if *bytes.first()? == UNTOUCHED => return None,
        Flow::Text => {
            let room = bytes.len().min(MAX_PAYLOAD) - 1;
            let end = bytes[..room].iter().position(|&byte| byte == 0).unwrap_or(room);
            bytes[end] = 0;
            end + 1
        }
        Flow::InOut => {
            let (sent, zeros) = bytes.split_at(block.data.len());
            let differs = |(now, before): (&u8, &u8)| now != before;
            let start = sent.iter().zip(&block.data).position(differs).unwrap_or(sent.len());
            let last = match zeros.iter().rposition(|&byte| byte != 0) {
                Some(last) => sent.len() + last,
                None => sent.iter().zip(&block.data).rposition(differs)?,
            };
            return Some((start, bytes[start..=last].to_vec()));
        }
    };
    bytes.truncate(end);
    Some((0, bytes))
}

/// Moves a new descriptor to the number that it has in the tool, and describes what it refers to.
fn install(syscall: i64, fd: i32, wanted: i32) -> Result<Object, Errno> {
    sys::move_tool_fd(fd, wanted)?;
    let kind = match syscall {
        libc::SYS_perf_event_open => Kind::Perf,
        libc::SYS_bpf => {
            let link = rustix::fs::readlink(format!("/proc/self/fd/{wanted}"), Vec::new());
            match link.unwrap_or_default().as_bytes() {
                b"anon_inode:bpf-map" => Kind::Map,
                b"anon_inode:bpf-prog" => Kind::Prog,
                b"anon_inode:btf" => Kind::Btf,
                b"anon_inode:bpf_link" | b"anon_inode:bpf-link" => Kind::Link,
                _ => Kind::Other,
            }
        }
        _ => Kind::File,
    };
    let plain = Object { kind: kind.into(), ..Object::default() };
    Ok(match kind {
        Kind::Map => bpf::described_map(&info::<20>(wanted)),
        Kind::Link => Object { subtype: u32_at(&info::<4>(wanted), 0), ..plain },
        Kind::File => Object { can_read_ahead: can_read_ahead(wanted) == Ok(true), ..plain },
        _ => plain,
    })
}

/// Reading from tracefs, debugfs or /proc/kmsg may take data away from other readers. The files of a
/// process's memory are read at scattered offsets, and reading more would fault in its pages.
fn can_read_ahead(fd: i32) -> Result<bool, Errno> {
    let file = sys::tool_fd(fd)?;
    let stat = rustix::fs::fstat(file)?;
    if stat.st_mode & libc::S_IFMT != libc::S_IFREG {
        return Ok(false);
    }
    Ok(match rustix::fs::fstatfs(file)?.f_type {
        libc::TRACEFS_MAGIC | libc::DEBUGFS_MAGIC | libc::BPF_FS_MAGIC => false,
        // Of the files in /proc, those that anyone may read are plain listings.
        libc::PROC_SUPER_MAGIC => stat.st_mode & libc::S_IROTH != 0,
        _ => true,
    })
}

/// The start of an object's info structure; zeros if it has none.
pub fn info<const LEN: usize>(fd: i32) -> [u8; LEN] {
    let mut info = [0; LEN];
    let mut attr = [u64::from(fd as u32) | (LEN as u64) << 32, info.as_mut_ptr() as u64];
    let args = [bpf::OBJ_GET_INFO_BY_FD.into(), attr.as_mut_ptr() as u64, 16, 0, 0, 0];
    // SAFETY: the kernel writes at most LEN bytes, and the zeroed info holds no pointer.
    unsafe { yagura_wire::syscall(libc::SYS_bpf, args) };
    info
}

#[cfg(test)]
mod tests {
    use super::*;

    fn block(flow: Flow, data: &[u8]) -> Block {
        Block { flow: flow.into(), data: data.into(), ..Block::default() }
    }

    #[test]
    fn only_what_the_kernel_wrote_goes_back() {
        let sent = block(Flow::InOut, &[1, 2, 3]);
        assert_eq!(written(&sent, vec![1, 2, 3, 0, 0], 0), None);
        assert_eq!(written(&sent, vec![1, 0, 3, 0, 0], -1), Some((1, vec![0])));
        assert_eq!(written(&sent, vec![1, 0, 3, 9, 0], 0), Some((1, vec![0, 3, 9])));
        assert_eq!(written(&block(Flow::Out, &[]), vec![0, 0], -2), None);
        assert_eq!(
            written(&block(Flow::Text, &[]), b"no\0x".into(), -1),
            Some((0, b"no\0".into()))
        );
    }

    #[test]
    fn calls_outside_the_tables_are_refused() {
        let options = Options::parse(vec!["--serial".into()]).unwrap();
        let execve = Syscall { number: libc::SYS_execve as u32, ..Syscall::default() };
        assert_eq!(run(&execve, &options, &Namespaces::default()).result, -i64::from(libc::ENOSYS));

        let path = Block { len: 12, ..block(Flow::In, b"/etc/passwd") };
        let (number, args) = (libc::SYS_rmdir as u32, vec![0]);
        let rmdir = Syscall { number, args, blocks: vec![path], ..Syscall::default() };
        let response = run(&rmdir, &options, &Namespaces::default());
        assert!(response.refusal.contains("does not allow /etc/passwd"));
    }
}
