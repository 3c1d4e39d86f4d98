//! Scattered pages, mapped side by side in a tool's process.

use std::os::fd::BorrowedFd;
use std::ptr;

use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};

use crate::Extent;

/// A range of addresses. It is not unmapped on drop, because it belongs to the tool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub start: usize,
    pub len: usize,
}

impl Window {
    /// Maps `len` bytes, a whole number of pages, from `extents` in turn. A child does not inherit
    /// them.
    ///
    /// # Safety
    ///
    /// With `fixed`, whatever is mapped there is replaced.
    pub unsafe fn map(
        file: BorrowedFd,
        extents: impl IntoIterator<Item = Extent>,
        fixed: Option<usize>,
        len: usize,
        prot: ProtFlags,
    ) -> Result<Self, Errno> {
        let mut flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        flags.set(MapFlags::FIXED, fixed.is_some());
        let hint = fixed.unwrap_or(0) as *mut _;
        // SAFETY: the caller gives up what lies at a fixed address.
        let start = unsafe { mm::mmap_anonymous(hint, len, ProtFlags::empty(), flags)? };

        let (flags, mut extents, mut done) =
            (MapFlags::SHARED | MapFlags::FIXED, extents.into_iter(), 0);
        let outcome = loop {
            if done == len {
                // SAFETY: changes nothing in this process.
                break unsafe { mm::madvise(start, len, Advice::LinuxDontFork) };
            }
            let Some(extent) = extents.next() else { break Err(Errno::INVAL) };
            let part = (extent.len as usize).min(len - done);
            // SAFETY: within the range reserved above.
            match unsafe { mm::mmap(start.byte_add(done), part, prot, flags, file, extent.offset) }
            {
                Ok(_) => done += part,
                Err(errno) => break Err(errno),
            }
        };
        if outcome.is_err() {
            // SAFETY: the range reserved above, which nobody has seen.
            let _ = unsafe { mm::munmap(start, len) };
        }
        outcome.map(|()| Self { start: start as usize, len })
    }

    pub fn end(&self) -> usize {
        self.start + self.len
    }

    /// Swaps the pages for a private copy, so that the program can go on touching them after the
    /// guest has taken them back.
    ///
    /// # Safety
    ///
    /// The window must still be mapped.
    pub unsafe fn detach(&self) {
        let (start, len) = (self.start as *mut _, self.len);
        let (prot, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE);
        // SAFETY: the copy is fresh, the window is made readable before it is read, and only the
        // window is replaced.
        unsafe {
            let swapped = mm::mmap_anonymous(ptr::null_mut(), len, prot, flags).and_then(|copy| {
                mm::mprotect(start, len, mm::MprotectFlags::READ | mm::MprotectFlags::WRITE)?;
                ptr::copy_nonoverlapping(start.cast::<u8>(), copy.cast(), len);
                mm::mremap_fixed(copy, len, len, MremapFlags::MAYMOVE, start)
            });
            // Releasing the guest's pages matters more than keeping the contents.
            if swapped.is_err() {
                let _ = mm::mmap_anonymous(start, len, prot, flags | MapFlags::FIXED);
            }
        }
    }
}
