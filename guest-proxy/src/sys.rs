//! The raw system calls that the proxy needs, behind small wrappers.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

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

/// Which numbers are the tool's. Any other that is open belongs to a call on another lane, which is
/// about to move or close it.
static IS_INSTALLED: [AtomicBool; FD_LIMIT as usize] = [const { AtomicBool::new(false) }; _];

/// Makes the tool's descriptor `to` a copy of `from`.
pub fn dup_tool_fd(from: i32, to: i32) -> Result<(), Errno> {
    let source = tool_fd(to).and(tool_fd(from))?;
    if !IS_INSTALLED[to as usize].load(Ordering::Relaxed) {
        return install(source, to);
    }
    // SAFETY: no pointers, and no Rust value owns `to`.
    match unsafe { syscall(libc::SYS_dup2, [from as u64, to as u64, 0, 0, 0, 0]) } {
        errno @ ..0 => Err(Errno::from_raw_os_error(-errno as i32)),
        _ => Ok(()),
    }
}

/// Copies `fd` to a number that is not the tool's yet, once that is free.
fn install(fd: BorrowedFd, to: i32) -> Result<(), Errno> {
    while !try_install(fd, to)? {
        std::thread::sleep(Duration::from_micros(100));
    }
    Ok(())
}

fn try_install(fd: BorrowedFd, to: i32) -> Result<bool, Errno> {
    let copy = rustix::io::fcntl_dupfd_cloexec(fd, to)?;
    let is_in_place = copy.as_raw_fd() == to;
    if is_in_place {
        IS_INSTALLED[copy.into_raw_fd() as usize].store(true, Ordering::Relaxed);
    }
    Ok(is_in_place)
}

/// Gives a new descriptor the number that it has in the tool.
pub fn move_tool_fd(from: i32, to: i32) -> Result<(), Errno> {
    // SAFETY: the caller has just been given it by the kernel.
    let new = unsafe { OwnedFd::from_raw_fd(from) };
    tool_fd(to)?;
    if from == to {
        IS_INSTALLED[new.into_raw_fd() as usize].store(true, Ordering::Relaxed);
        return Ok(());
    }
    // The tool has closed its descriptor with a call that the shim did not see.
    close_tool_fd(to)?;
    if try_install(new.as_fd(), to)? {
        return Ok(());
    }
    // The other lane may be waiting for the number that ours has.
    install(move_above_tool_fds(new)?.as_fd(), to)
}

pub fn clock_ns(clock: rustix::time::ClockId) -> u64 {
    let now = rustix::time::clock_gettime(clock);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

pub fn close_tool_fd(fd: i32) -> Result<(), Errno> {
    tool_fd(fd)?;
    if IS_INSTALLED[fd as usize].swap(false, Ordering::Relaxed) {
        close(fd);
    }
    Ok(())
}

fn close(fd: i32) {
    // SAFETY: no pointers, and no Rust value owns `fd`.
    unsafe { syscall(libc::SYS_close, [fd as u64, 0, 0, 0, 0, 0]) };
}

/// Locks a mutex. The proxy aborts on panic, so none is ever poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Closes every descriptor below [`FD_LIMIT`]. The caller must not use or drop any of them again.
pub fn close_tool_fds() {
    // SAFETY: no pointers.
    if unsafe { syscall(libc::SYS_close_range, [0, FD_LIMIT as u64 - 1, 0, 0, 0, 0]) } < 0 {
        (0..FD_LIMIT).for_each(close);
    }
}

/// Duplicates `fd` to a number above the range that the tool's descriptors use.
pub fn dup_above_tool_fds(fd: impl AsFd) -> Result<OwnedFd, Errno> {
    rustix::io::fcntl_dupfd_cloexec(fd, FD_LIMIT)
}

pub fn move_above_tool_fds(fd: OwnedFd) -> Result<OwnedFd, Errno> {
    dup_above_tool_fds(fd)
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

// SAFETY: a mapping is not tied to a thread.
unsafe impl Send for Region {}
// SAFETY: its own fields never change.
unsafe impl Sync for Region {}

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

    /// Maps an arena, whose pointers are valid only at the address that it has in the tool.
    pub fn map_at(address: u64, fd: BorrowedFd, len: usize) -> Result<Self, Errno> {
        let prot = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::SHARED | MapFlags::FIXED_NOREPLACE;
        // SAFETY: it replaces nothing.
        let start = unsafe { rustix::mm::mmap(address as *mut _, len, prot, flags, fd, 0)? };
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

    /// Faults in every page. The region must be readable.
    pub fn populate(&self) {
        let (start, len) = (self.start.as_ptr().cast(), self.len);
        // SAFETY: locking changes no contents. Unlike MADV_POPULATE_READ, old kernels have it.
        let _ = unsafe { rustix::mm::mlock(start, len) };
    }

    /// Faults in some pages of an arena, and fails where the tool would have got SIGSEGV.
    pub fn fault_in(&self, range: std::ops::Range<usize>) -> Result<(), Errno> {
        let (_reader, writer) = rustix::pipe::pipe_with(rustix::pipe::PipeFlags::NONBLOCK)?;
        range.step_by(yagura_wire::PAGE).try_for_each(|offset| {
            let args =
                [writer.as_raw_fd() as u64, (self.start.addr().get() + offset) as u64, 1, 0, 0, 0];
            // SAFETY: the kernel only reads a byte, and reports a fault as an error.
            if unsafe { syscall(libc::SYS_write, args) } == 1 { Ok(()) } else { Err(Errno::FAULT) }
        })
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
