//! The worker's end of a queue in a memfd, with which the daemon stands in for a worker whose own queue
//! a tool cannot map.

use std::io::{self, Read, Write};
use std::num::NonZeroU64;
use std::os::fd::OwnedFd;
use std::ptr::{self, NonNull};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use super::{Doorbell, GuestEnd, QUEUE_BYTES, prepare};

pub struct LocalEnd<B: Doorbell>(GuestEnd<B>);

impl<B: Doorbell> LocalEnd<B> {
    /// Also returns the file, for the tool to map.
    pub fn new(guard: NonZeroU64, doorbell: B) -> io::Result<(Self, OwnedFd)> {
        let file = memfd_create("yagura-queue", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&file, QUEUE_BYTES as u64)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let prot = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping of a zeroed file that cannot shrink. It lasts as long as the queue.
        unsafe {
            let area = mmap(ptr::null_mut(), QUEUE_BYTES, prot, MapFlags::SHARED, &file, 0)?;
            let area = NonNull::new(area.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
            prepare(area, guard);
            Ok((Self(GuestEnd::new(area, guard, doorbell)), file))
        }
    }

    pub fn next_request(&mut self) -> io::Result<()> {
        self.0.next_request()
    }
}

impl<B: Doorbell> Read for LocalEnd<B> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl<B: Doorbell> Write for LocalEnd<B> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl<B: Doorbell> Drop for LocalEnd<B> {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and the queue is not used again.
        let _ = unsafe { munmap(self.0.area.0.as_ptr().cast(), QUEUE_BYTES) };
    }
}
