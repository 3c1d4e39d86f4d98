//! The raw system calls that the proxy needs, behind small wrappers.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::{self, NonNull};

use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags};
use yagura_wire::mirror::SharedMemory;
use yagura_wire::{FD_LIMIT, syscall};

/// One of the tool's descriptors. Those below [`FD_LIMIT`] belong to no Rust value.
pub fn tool_fd(fd: i32) -> Result<BorrowedFd<'static>, Errno> {
    if !(0..FD_LIMIT).contains(&fd) {
        return Err(Errno::BADF);
    }
    // SAFETY: not -1, and a closed one only makes the kernel answer EBADF.
    Ok(unsafe { BorrowedFd::borrow_raw(fd) })
}

/// Makes the tool's descriptor `to` a copy of `from`.
pub fn dup_tool_fd(from: i32, to: i32) -> Result<(), Errno> {
    tool_fd(from).and(tool_fd(to))?;
    // SAFETY: no pointers, and no Rust value owns `to`.
    match unsafe { syscall(libc::SYS_dup2, [from as u64, to as u64, 0, 0, 0, 0]) } {
        errno @ ..0 => Err(Errno::from_raw_os_error(-errno as i32)),
        _ => Ok(()),
    }
}

/// Gives a new descriptor the number that it has in the tool.
pub fn move_tool_fd(from: i32, to: i32) -> Result<(), Errno> {
    if from == to { Ok(()) } else { dup_tool_fd(from, to).and(close_tool_fd(from)) }
}

pub fn clock_ns(clock: rustix::time::ClockId) -> u64 {
    let now = rustix::time::clock_gettime(clock);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

pub fn close_tool_fd(fd: i32) -> Result<(), Errno> {
    tool_fd(fd)?;
    // SAFETY: no pointers, and no Rust value owns `fd`.
    unsafe { syscall(libc::SYS_close, [fd as u64, 0, 0, 0, 0, 0]) };
    Ok(())
}

/// Closes every descriptor below [`FD_LIMIT`]. The caller must not use or drop any of them again.
pub fn close_tool_fds() {
    // SAFETY: no pointers.
    if unsafe { syscall(libc::SYS_close_range, [0, FD_LIMIT as u64 - 1, 0, 0, 0, 0]) } < 0 {
        (0..FD_LIMIT).for_each(|fd| _ = close_tool_fd(fd));
    }
}

/// Duplicates `fd` to a number above the range that the tool's descriptors use.
pub fn dup_above_tool_fds(fd: impl AsFd) -> Result<OwnedFd, Errno> {
    rustix::io::fcntl_dupfd_cloexec(fd, FD_LIMIT)
}

/// Blocks `signals`, and returns a descriptor to read them from.
pub fn signal_fd(signals: &[i32]) -> io::Result<OwnedFd> {
    // SAFETY: the set is initialised before use, and the new descriptor is ours alone.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        for &signal in signals {
            libc::sigaddset(&mut set, signal);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &set, ptr::null_mut());
        match libc::signalfd(-1, &set, libc::SFD_CLOEXEC) {
            -1 => Err(io::Error::last_os_error()),
            fd => Ok(OwnedFd::from_raw_fd(fd)),
        }
    }
}

/// A mapping, unmapped when dropped.
pub struct Region {
    pub start: NonNull<u8>,
    pub len: usize,
}

impl Region {
    pub fn map(
        fd: BorrowedFd,
        offset: u64,
        len: usize,
        prot: ProtFlags,
        flags: MapFlags,
    ) -> Result<Self, Errno> {
        let flags = flags & (MapFlags::SHARED_VALIDATE | MapFlags::POPULATE);
        // SAFETY: without MAP_FIXED the kernel picks an unused address.
        let start = unsafe { rustix::mm::mmap(ptr::null_mut(), len, prot, flags, fd, offset)? };
        Self::from_mmap(start, len)
    }

    /// Zeroed, resident memory.
    pub fn anonymous(len: usize) -> Result<Self, Errno> {
        let prot = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::POPULATE | MapFlags::LOCKED;
        // SAFETY: without MAP_FIXED the kernel picks an unused address.
        let start = unsafe { rustix::mm::mmap_anonymous(ptr::null_mut(), len, prot, flags)? };
        Self::from_mmap(start, len)
    }

    /// Marks the mapping MADV_DONTFORK: otherwise, after a fork, copy-on-write would move it to other frames.
    fn from_mmap(start: *mut std::ffi::c_void, len: usize) -> Result<Self, Errno> {
        // SAFETY: changes nothing in this process.
        let _ = unsafe { rustix::mm::madvise(start, len, rustix::mm::Advice::LinuxDontFork) };
        Ok(Self { start: NonNull::new(start.cast()).ok_or(Errno::NOMEM)?, len })
    }

    /// # Safety
    ///
    /// The region must be readable, and outlive every use of the view.
    pub unsafe fn view(&self) -> SharedMemory {
        // SAFETY: page-aligned, and the caller guarantees the rest.
        unsafe { SharedMemory::new(self.start, self.len) }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no view outlives it.
        let _ = unsafe { rustix::mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
