//! A read-only mapping of a whole RAM file, for code that is not trusted with it.
//!
//! Touching a hole through a mapping fills it with zeros, which on a split VM would take a remote page's
//! place. So on a split VM the mapping has a userfaultfd: a thread that touches a hole waits until the
//! daemon's [`HoleFaultHandler`] has fetched the page. The mapping keeps a copy of the userfaultfd, so if
//! the daemon dies the thread keeps waiting and never reads zeros.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use memmap2::{MmapOptions, MmapRaw};

use crate::{Backing, Error, Fault, Mode, PAGE, Uffd};

pub struct ReadOnlyMapping {
    // In this order, so that the mapping is dropped first.
    map: MmapRaw,
    uffd: Option<Uffd>,
}

impl ReadOnlyMapping {
    pub fn new(file: &File, is_paged: bool) -> io::Result<Self> {
        // Private, since a userfaultfd takes no shared mapping of a file that cannot be written. With
        // no write to it, it still shows the guest's own pages.
        // SAFETY: it is only used by pointer.
        let map = MmapRaw::from(unsafe {
            MmapOptions::new().no_reserve_swap().map_copy_read_only(file)?
        });
        let uffd = || -> io::Result<Uffd> {
            let uffd = Uffd::for_mapping(&map)?;
            uffd.register(Mode::Holes).map_err(|error| error.errno)?;
            Ok(uffd)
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
    uffd: Uffd,
    ram: Backing,
}

impl HoleFaultHandler {
    pub fn new(uffd: OwnedFd, start: u64, ram: Backing) -> Self {
        Self { uffd: Uffd::new(uffd, start, ram.size().div_ceil(PAGE)), ram }
    }

    /// Serves pending faults. Each thread is woken even after a failure, and then faults again.
    pub fn serve(&self) -> Result<(), Error> {
        let (mut faults, mut outcome) = (Vec::new(), Ok(()));
        self.uffd.read(&mut faults);
        for Fault { page, .. } in faults {
            outcome = outcome.and_then(|()| self.ram.fill_hole(page));
            self.uffd.wake(page..page + 1);
        }
        outcome
    }
}

impl AsFd for HoleFaultHandler {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.uffd.as_fd()
    }
}
