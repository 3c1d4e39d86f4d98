//! Mapping grants, by which the kernel tells whether any tool can still touch guest memory.
//!
//! Each grant is an open file description of its own, with a lock on the byte whose offset is the
//! grant's number. The kernel drops that lock only when the last descriptor *and the last mapping*
//! are gone, in whatever process, so it survives a crash of either the tool or the daemon.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

/// The RAM file, opened for one tool to map.
pub struct MappingGrant(File);

impl MappingGrant {
    pub(crate) fn new(file: File, number: u64) -> io::Result<Self> {
        lock(&file, libc::F_OFD_SETLK, libc::F_RDLCK, Some(number))?;
        Ok(Self(file))
    }
}

impl AsFd for MappingGrant {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Whether grant `number`, or with `None` any grant, is still open or mapped.
pub(crate) fn is_open(file: &File, number: Option<u64>) -> io::Result<bool> {
    Ok(lock(file, libc::F_OFD_GETLK, libc::F_WRLCK, number)? != libc::F_UNLCK)
}

fn lock(file: &File, command: i32, kind: i32, number: Option<u64>) -> io::Result<i32> {
    // QEMU locks low bytes of the files that it opens as disks; stay clear of those.
    const BASE: u64 = 1 << 62;
    let mut lock = libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: (BASE + number.unwrap_or(0) % BASE) as i64,
        l_len: number.is_some().into(),
        l_pid: 0,
    };
    // SAFETY: both commands take a `struct flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(lock.l_type.into()),
    }
}
