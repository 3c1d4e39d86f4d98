//! A read-only mapping of a whole RAM file, for code that is not trusted with it.
//!
//! Touching a hole through a mapping fills it with zeros, which on a split VM would take a remote page's
//! place. So on a split VM the mapping has a userfaultfd: a thread that touches a hole waits until the
//! daemon's [`HoleFaultHandler`] has fetched the page. The mapping keeps a copy of the userfaultfd, so if
//! the daemon dies the thread keeps waiting and never reads zeros.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use linux_raw_sys::general::{
    UFFD_API, UFFDIO_REGISTER_MODE_MISSING, uffd_msg, uffdio_api, uffdio_range, uffdio_register,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER, UFFDIO_WAKE};
use memmap2::{MmapOptions, MmapRaw};
use rustix::mm::{UserfaultfdFlags, userfaultfd};

use crate::{Backing, Error, PAGE};

pub struct ReadOnlyMapping {
    // In this order, so that the mapping is dropped first.
    map: MmapRaw,
    uffd: Option<OwnedFd>,
}

/// # Safety
///
/// `request` must take a `T` that contains no pointers.
unsafe fn ioctl<T>(fd: &OwnedFd, request: u32, mut argument: T) -> io::Result<()> {
    // SAFETY: guaranteed by the caller.
    let failed = unsafe { libc::ioctl(fd.as_raw_fd(), request.into(), &raw mut argument) } == -1;
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

impl ReadOnlyMapping {
    pub fn new(file: &File, is_paged: bool) -> io::Result<Self> {
        // Private, since a userfaultfd takes no shared mapping of a file that cannot be written. With
        // no write to it, it still shows the guest's own pages.
        // SAFETY: it is only used by pointer.
        let map = MmapRaw::from(unsafe {
            MmapOptions::new().no_reserve_swap().map_copy_read_only(file)?
        });
        let uffd = || {
            let range = uffdio_range { start: map.as_ptr() as u64, len: map.len() as u64 };
            let mode = UFFDIO_REGISTER_MODE_MISSING.into();
            // SAFETY: the requests' own types, and it only makes faults in our own mapping wait.
            unsafe {
                let fd = userfaultfd(UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK)?;
                ioctl(
                    &fd,
                    UFFDIO_API,
                    uffdio_api { api: UFFD_API.into(), features: 0, ioctls: 0 },
                )?;
                ioctl(&fd, UFFDIO_REGISTER, uffdio_register { range, mode, ioctls: 0 }).map(|()| fd)
            }
        };
        Ok(Self { uffd: is_paged.then(uffd).transpose()?, map })
    }

    pub fn start(&self) -> *const u8 {
        self.map.as_ptr()
    }

    pub fn size(&self) -> u64 {
        self.map.len() as u64
    }

    /// To be passed to [`HoleFaultHandler::new`], with [`Self::start`].
    pub fn userfaultfd(&self) -> Option<BorrowedFd<'_>> {
        self.uffd.as_ref().map(AsFd::as_fd)
    }
}

/// The daemon's side of a [`ReadOnlyMapping`]. Its descriptor is readable when a fault is pending.
pub struct HoleFaultHandler {
    uffd: OwnedFd,
    start: u64,
}

impl HoleFaultHandler {
    pub fn new(uffd: OwnedFd, start: u64) -> Self {
        Self { uffd, start }
    }

    /// Serves one fault, if there is one. The thread is woken even after a failure, and then faults again.
    pub fn serve(&self, ram: &Backing) -> Result<(), Error> {
        let mut message = [[0; 8]; size_of::<uffd_msg>() / 8];
        if rustix::io::read(&self.uffd, message.as_flattened_mut()).is_err() {
            return Ok(());
        }
        let start = u64::from_ne_bytes(message[2]) & !(PAGE - 1);
        let offset = start.wrapping_sub(self.start);
        let filled = if offset < ram.size() { ram.fill_hole(offset / PAGE) } else { Ok(()) };
        // SAFETY: the request's own type.
        let _ = unsafe { ioctl(&self.uffd, UFFDIO_WAKE, uffdio_range { start, len: PAGE }) };
        filled
    }
}

impl AsFd for HoleFaultHandler {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.uffd.as_fd()
    }
}
