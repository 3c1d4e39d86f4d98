//! A userfaultfd over a mapping of a RAM file, in this process or another.
//!
//! The `userfaultfd` crate is not used, because it needs libclang to build.

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::{
    UFFDIO_API, UFFDIO_COPY, UFFDIO_REGISTER, UFFDIO_UNREGISTER, UFFDIO_WAKE, UFFDIO_WRITEPROTECT,
    UFFDIO_ZEROPAGE,
};
use memmap2::MmapRaw;
use rustix::io::Errno;
use rustix::mm::{UserfaultfdFlags, userfaultfd};

use crate::PAGE;

const PAGEMAP_SCAN: u32 = 0xc060_6610;
const WRITEPROTECT_MODE_WP: u64 = 1;

#[derive(Debug, thiserror::Error)]
#[error("cannot {action}: {errno}")]
pub struct UffdError {
    pub action: &'static str,
    pub errno: Errno,
}

fn failed(action: &'static str) -> impl Fn(Errno) -> UffdError {
    move |errno| UffdError { action, errno }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// The kernel records writes by itself. Needs Linux 6.7.
    AsyncWrites,
    /// A write to a protected page waits for us.
    TrapWrites,
    /// Like `TrapWrites`, and any access to a hole also waits for us.
    Page,
    /// Any access to a hole waits for us, and writes are not tracked.
    Holes,
}

#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub page: u64,
    pub write: bool,
    /// Whether the page was there, but protected.
    pub protected: bool,
}

pub struct Uffd {
    fd: OwnedFd,
    base: u64,
    pages: u64,
}

/// # Safety
///
/// `request` must take a `T`, and whatever that points to must be valid for it.
unsafe fn ioctl<T>(fd: BorrowedFd, request: u32, argument: &mut T) -> Result<usize, Errno> {
    // SAFETY: guaranteed by the caller.
    match unsafe { libc::ioctl(fd.as_raw_fd(), request.into(), std::ptr::from_mut(argument)) } {
        -1 => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
        result => Ok(result as usize),
    }
}

impl Uffd {
    /// `base` is where the process that created the descriptor maps the file. Nothing is registered
    /// yet.
    pub fn new(fd: OwnedFd, base: u64, pages: u64) -> Self {
        Self { fd, base, pages }
    }

    /// Creates one for a mapping in this process. Nothing is registered yet.
    pub fn for_mapping(map: &MmapRaw) -> io::Result<Self> {
        // SAFETY: this type only makes faults in that mapping wait, and fills its holes.
        let fd = unsafe { userfaultfd(UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK)? };
        Ok(Self::new(fd, map.as_ptr() as u64, (map.len() as u64).div_ceil(PAGE)))
    }

    pub fn base(&self) -> u64 {
        self.base
    }

    pub fn pages(&self) -> u64 {
        self.pages
    }

    fn range(&self, pages: Range<u64>) -> uffdio_range {
        uffdio_range {
            start: self.base + pages.start * PAGE,
            len: (pages.end - pages.start) * PAGE,
        }
    }

    /// Call it once for each descriptor, though it may be retried after a failure.
    pub fn register(&self, mode: Mode) -> Result<(), UffdError> {
        self.enable(mode).and_then(|()| self.register_range(mode))
    }

    /// The first half of [`Self::register`], which agrees on features with the kernel and changes no memory.
    pub fn enable(&self, mode: Mode) -> Result<(), UffdError> {
        let (write_protect, action) = (
            UFFD_FEATURE_WP_HUGETLBFS_SHMEM,
            "write-protect shared memory, which needs Linux 5.19 or later",
        );
        let (features, action) = match mode {
            Mode::AsyncWrites => {
                (write_protect | UFFD_FEATURE_WP_ASYNC | UFFD_FEATURE_WP_UNPOPULATED, action)
            }
            Mode::TrapWrites | Mode::Page => (write_protect, action),
            Mode::Holes => (0, "enable userfaultfd"),
        };
        let mut api = uffdio_api { api: UFFD_API.into(), features: features.into(), ioctls: 0 };
        // SAFETY: the request's own type, which points to nothing of ours.
        unsafe { ioctl(self.as_fd(), UFFDIO_API, &mut api) }.map_err(failed(action)).map(drop)
    }

    /// Registers the range for a descriptor that has been through [`Self::register`].
    pub fn register_range(&self, mode: Mode) -> Result<(), UffdError> {
        let mode = u64::from(match mode {
            Mode::AsyncWrites | Mode::TrapWrites => UFFDIO_REGISTER_MODE_WP,
            Mode::Page => UFFDIO_REGISTER_MODE_MISSING | UFFDIO_REGISTER_MODE_WP,
            Mode::Holes => UFFDIO_REGISTER_MODE_MISSING,
        });
        let mut register = uffdio_register { range: self.range(0..self.pages), mode, ioctls: 0 };
        // SAFETY: as above.
        unsafe { ioctl(self.as_fd(), UFFDIO_REGISTER, &mut register) }
            .map_err(failed("register QEMU's memory with userfaultfd"))
            .map(drop)
    }

    pub fn unregister(&self) -> Result<(), UffdError> {
        // SAFETY: as above.
        unsafe { ioctl(self.as_fd(), UFFDIO_UNREGISTER, &mut self.range(0..self.pages)) }
            .map_err(failed("unregister QEMU's memory from userfaultfd"))
            .map(drop)
    }

    /// Wakes the threads that wait for these pages, so that they retry.
    pub fn wake(&self, pages: Range<u64>) {
        // SAFETY: as above.
        let _ = unsafe { ioctl(self.as_fd(), UFFDIO_WAKE, &mut self.range(pages)) };
    }

    /// Lifting the protection also wakes.
    pub fn protect(&self, pages: Range<u64>, on: bool) -> Result<(), UffdError> {
        let mode = if on { WRITEPROTECT_MODE_WP } else { 0 };
        let mut protect = uffdio_writeprotect { range: self.range(pages), mode };
        // SAFETY: as above.
        unsafe { ioctl(self.as_fd(), UFFDIO_WRITEPROTECT, &mut protect) }
            .map_err(failed("write-protect guest memory"))
            .map(drop)
    }

    /// Fills holes from `first` on, and wakes. Returns how many, which is at least one.
    pub fn copy(&self, first: u64, data: &[u8], protected: bool) -> Result<u64, Errno> {
        let mode = if protected { UFFDIO_COPY_MODE_WP.into() } else { 0 };
        let (dst, src, len) = (self.base + first * PAGE, data.as_ptr() as u64, data.len() as u64);
        let mut copy = uffdio_copy { dst, src, len, mode, copy: 0 };
        // SAFETY: it only reads `data`, and fills holes in the registered range.
        let outcome = unsafe { ioctl(self.as_fd(), UFFDIO_COPY, &mut copy) };
        filled(outcome, copy.copy)
    }

    /// Like [`Self::copy`] with zeros, and never write-protected.
    pub fn zero(&self, pages: Range<u64>) -> Result<u64, Errno> {
        let mut zero = uffdio_zeropage { range: self.range(pages), mode: 0, zeropage: 0 };
        // SAFETY: it only fills holes in the registered range.
        let outcome = unsafe { ioctl(self.as_fd(), UFFDIO_ZEROPAGE, &mut zero) };
        filled(outcome, zero.zeropage)
    }

    /// Adds some of the faults that wait. Returns whether there may be more.
    pub fn read(&self, faults: &mut Vec<Fault>) -> bool {
        const MESSAGE: usize = size_of::<uffd_msg>();
        let mut buffer = [MaybeUninit::uninit(); 16 * MESSAGE];
        let Ok((messages, room)) = rustix::io::read(&self.fd, &mut buffer) else { return false };
        for message in messages.as_chunks::<MESSAGE>().0 {
            let word = |index: usize| u64::from_ne_bytes(message.as_chunks().0[index]);
            let (flags, page) = (word(1) as u32, word(2).wrapping_sub(self.base) / PAGE);
            if u32::from(message[0]) == UFFD_EVENT_PAGEFAULT && page < self.pages {
                let [write, protected] = [UFFD_PAGEFAULT_FLAG_WRITE, UFFD_PAGEFAULT_FLAG_WP]
                    .map(|flag| flags & flag != 0);
                faults.push(Fault { page, write, protected });
            }
        }
        room.is_empty()
    }

    /// Under [`Mode::AsyncWrites`]: the runs of `pages` that were written, which it protects again in
    /// one step. `pagemap` is that of the process which has the mapping.
    pub fn take_written(
        &self,
        pagemap: &File,
        pages: Range<u64>,
    ) -> Result<Vec<Range<u64>>, UffdError> {
        let (mut start, end) = (self.base + pages.start * PAGE, self.base + pages.end * PAGE);
        let mut regions = [page_region { start: 0, end: 0, categories: 0 }; 1024];
        let (mut written, failed) = (Vec::new(), failed("scan for written pages"));
        while start < end {
            let mut scan = pm_scan_arg {
                size: size_of::<pm_scan_arg>() as u64,
                flags: (PM_SCAN_WP_MATCHING | PM_SCAN_CHECK_WPASYNC).into(),
                start,
                end,
                walk_end: 0,
                vec: regions.as_mut_ptr() as u64,
                vec_len: regions.len() as u64,
                max_pages: 0,
                category_inverted: 0,
                category_mask: PAGE_IS_WRITTEN.into(),
                category_anyof_mask: 0,
                return_mask: PAGE_IS_WRITTEN.into(),
            };
            // SAFETY: the request's own type, and it writes no more than `regions` holds.
            let found =
                unsafe { ioctl(pagemap.as_fd(), PAGEMAP_SCAN, &mut scan) }.map_err(&failed)?;
            for region in &regions[..found] {
                written.push((region.start - self.base) / PAGE..(region.end - self.base) / PAGE);
            }
            if scan.walk_end <= start {
                return Err(failed(Errno::SRCH));
            }
            start = scan.walk_end;
        }
        Ok(written)
    }
}

/// A partial fill is reported as `EAGAIN`, with the count beside it.
fn filled(outcome: Result<usize, Errno>, bytes: i64) -> Result<u64, Errno> {
    if bytes > 0 { Ok(bytes as u64 / PAGE) } else { Err(outcome.err().unwrap_or(Errno::IO)) }
}

impl AsFd for Uffd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn only_page_faults_within_the_mapping_are_reported() {
        const BASE: u64 = 1 << 30;
        let (reader, mut kernel) = io::pipe().unwrap();
        let write_to_protected = UFFD_PAGEFAULT_FLAG_WRITE | UFFD_PAGEFAULT_FLAG_WP;
        for (event, flags, address) in [
            (UFFD_EVENT_PAGEFAULT, 0, BASE + 7),
            (UFFD_EVENT_PAGEFAULT, 0, BASE - 1),
            (UFFD_EVENT_PAGEFAULT, 0, BASE + 4 * PAGE),
            (UFFD_EVENT_REMOVE, 0, BASE),
            (UFFD_EVENT_PAGEFAULT, write_to_protected, BASE + 3 * PAGE),
        ] {
            let message = [event.into(), flags.into(), address, 0].map(u64::to_ne_bytes);
            kernel.write_all(message.as_flattened()).unwrap();
        }
        let mut faults = Vec::new();
        assert!(!Uffd::new(reader.into(), BASE, 4).read(&mut faults));
        let faults: Vec<_> = faults.iter().map(|f| (f.page, f.write, f.protected)).collect();
        assert_eq!(faults, [(0, false, false), (3, true, true)]);
    }
}
