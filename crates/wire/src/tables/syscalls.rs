//! The system calls that a worker runs for its tool.

use self::Arg::*;

/// The meaning of one argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arg {
    Int,
    /// A forwarded descriptor.
    Fd,
    /// The folder that the next argument is relative to.
    Dir,
    Path,
    /// Bytes that the kernel reads; the next argument counts them.
    In,
    /// Room for as many bytes as the call returns; the next argument is its size.
    Counted,
    /// A structure of this size that the kernel fills.
    Out(u32),
    /// A pointer that [`super::bpf`] or [`super::perf`] describes, or the like.
    Nested,
}

#[derive(Debug)]
pub struct Syscall {
    pub number: i64,
    pub args: &'static [Arg],
}

const STAT: Arg = Out(144);
const STATFS: Arg = Out(120);

const fn call(number: i64, args: &'static [Arg]) -> Syscall {
    Syscall { number, args }
}

pub const SYSCALLS: &[Syscall] = &[
    call(libc::SYS_bpf, &[Int, Nested, Int]),
    call(libc::SYS_perf_event_open, &[Nested, Int, Int, Int, Int]),
    call(libc::SYS_ioctl, &[Fd, Int, Nested]),
    call(libc::SYS_uname, &[Out(390)]),
    // On a descriptor.
    call(libc::SYS_read, &[Fd, Counted, Int]),
    call(libc::SYS_pread64, &[Fd, Counted, Int, Int]),
    call(libc::SYS_write, &[Fd, In, Int]),
    call(libc::SYS_pwrite64, &[Fd, In, Int, Int]),
    call(libc::SYS_lseek, &[Fd, Int, Int]),
    call(libc::SYS_getdents64, &[Fd, Counted, Int]),
    call(libc::SYS_fstat, &[Fd, STAT]),
    call(libc::SYS_fstatfs, &[Fd, STATFS]),
    call(libc::SYS_ftruncate, &[Fd, Int]),
    call(libc::SYS_fchmod, &[Fd, Int]),
    call(libc::SYS_flock, &[Fd, Int]),
    call(libc::SYS_fadvise64, &[Fd, Int, Int, Int]),
    // On a socket.
    call(libc::SYS_socket, &[Int, Int, Int]),
    call(libc::SYS_bind, &[Fd, In, Int]),
    call(libc::SYS_connect, &[Fd, In, Int]),
    call(libc::SYS_getsockname, &[Fd, Nested, Nested]),
    call(libc::SYS_setsockopt, &[Fd, Int, Int, In, Int]),
    call(libc::SYS_getsockopt, &[Fd, Int, Int, Nested, Nested]),
    call(libc::SYS_sendto, &[Fd, In, Int, Int, In, Int]),
    call(libc::SYS_recvfrom, &[Fd, Counted, Int, Int, Nested, Nested]),
    // On a path.
    call(libc::SYS_open, &[Path, Int, Int]),
    call(libc::SYS_openat, &[Dir, Path, Int, Int]),
    call(libc::SYS_stat, &[Path, STAT]),
    call(libc::SYS_lstat, &[Path, STAT]),
    call(libc::SYS_newfstatat, &[Dir, Path, STAT, Int]),
    call(libc::SYS_statx, &[Dir, Path, Int, Int, Out(256)]),
    call(libc::SYS_statfs, &[Path, STATFS]),
    call(libc::SYS_name_to_handle_at, &[Dir, Path, Nested, Out(4), Int]),
    call(libc::SYS_access, &[Path, Int]),
    call(libc::SYS_faccessat, &[Dir, Path, Int]),
    call(libc::SYS_faccessat2, &[Dir, Path, Int, Int]),
    call(libc::SYS_readlink, &[Path, Counted, Int]),
    call(libc::SYS_readlinkat, &[Dir, Path, Counted, Int]),
    call(libc::SYS_mkdir, &[Path, Int]),
    call(libc::SYS_mkdirat, &[Dir, Path, Int]),
    call(libc::SYS_rmdir, &[Path]),
    call(libc::SYS_unlink, &[Path]),
    call(libc::SYS_unlinkat, &[Dir, Path, Int]),
    call(libc::SYS_rename, &[Path, Path]),
    call(libc::SYS_renameat, &[Dir, Path, Dir, Path]),
    call(libc::SYS_renameat2, &[Dir, Path, Dir, Path, Int]),
    call(libc::SYS_chmod, &[Path, Int]),
    call(libc::SYS_fchmodat, &[Dir, Path, Int]),
    call(libc::SYS_chown, &[Path, Int, Int]),
    call(libc::SYS_fchownat, &[Dir, Path, Int, Int, Int]),
];

pub fn find(number: i64) -> Option<&'static Syscall> {
    static INDEX: [u8; 512] = {
        let (mut index, mut at) = ([u8::MAX; 512], 0);
        while at < SYSCALLS.len() {
            index[SYSCALLS[at].number as usize] = at as u8;
            at += 1;
        }
        index
    };
    SYSCALLS.get(usize::from(*INDEX.get(number as usize)?))
}

impl Syscall {
    /// Whether a call on paths may change anything.
    pub fn writes(&self, args: &[u64]) -> bool {
        let write_flags = libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC;
        let only_reads =
            matches!(self.number, libc::SYS_access | libc::SYS_faccessat | libc::SYS_faccessat2)
                || self.args.iter().any(|arg| matches!(arg, Out(_) | Counted));
        self.open_flags().map_or(!only_reads, |at| args[at] as i32 & write_flags != 0)
    }

    /// For a call that opens a path, the index of its flags.
    pub fn open_flags(&self) -> Option<usize> {
        match self.number {
            libc::SYS_open => Some(1),
            libc::SYS_openat => Some(2),
            _ => None,
        }
    }
}
