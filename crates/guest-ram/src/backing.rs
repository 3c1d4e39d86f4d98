//! What can be done with either kind of guest memory.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use crate::file::file_error;
use crate::pins::Pins;
use crate::{Access, Error, Extent, Pin, PrivateRam, SharedRam};

/// The memory behind a [`crate::GuestRam`]. Its public methods are what a watch's monitor and a
/// migration need.
#[derive(Clone)]
pub enum Backing {
    Shared(Arc<SharedRam>),
    Private(Arc<PrivateRam>),
}

impl Backing {
    /// Fails for private memory.
    pub fn shared(&self) -> Result<&Arc<SharedRam>, Error> {
        match self {
            Self::Shared(ram) => Ok(ram),
            Self::Private(_) => Err(Error::NotShared),
        }
    }

    /// Whether pages are brought in on demand: from a store, or from QEMU's process. If so, reads can
    /// be slow, and a [`crate::ReadOnlyMapping`] needs a [`crate::HoleFaultHandler`].
    pub fn is_paged(&self) -> bool {
        match self {
            Self::Shared(ram) => ram.is_paged(),
            Self::Private(_) => true,
        }
    }

    /// Opens the file for a [`crate::ReadOnlyMapping`]: the RAM file, or the mirror of private memory.
    pub fn open_read_only(&self) -> Result<File, Error> {
        let path = match self {
            Self::Shared(ram) => ram.path(),
            Self::Private(ram) => &ram.mirror_path,
        };
        File::open(path).map_err(file_error(path))
    }

    /// Brings that file up to date. Call it before each pass over the mapping.
    pub fn refresh(&self) -> Result<(), Error> {
        match self {
            Self::Shared(_) => Ok(()),
            Self::Private(ram) => ram.refresh(),
        }
    }

    /// Reads what is on this host. Unlike other reads, it fetches no page and maps none.
    pub fn load(&self, offset: u64, buffer: &mut [u8]) -> Result<(), Error> {
        match self {
            Self::Shared(ram) => ram.load(offset, buffer),
            Self::Private(ram) => ram.read(offset, buffer, false),
        }
    }

    /// Visits the runs of pages that take up memory on this host.
    pub fn touched(&self, visit: impl FnMut(Range<u64>)) -> Result<(), Error> {
        match self {
            Self::Shared(ram) => ram.filled(visit),
            Self::Private(ram) => ram.touched(visit),
        }
    }

    /// The pages that the host may have written since the last call. Tracking QEMU's writes sees none
    /// of these.
    pub fn take_host_writes(&self) -> Vec<u64> {
        self.pins().take_writes()
    }

    /// Fills a hole of that file with what belongs there.
    pub(crate) fn fill_hole(&self, page: u64) -> Result<(), Error> {
        match self {
            Self::Shared(ram) => ram.fill_hole(page),
            Self::Private(ram) => ram.copy_to_mirror(page..page + 1, &mut Vec::new()),
        }
    }

    pub(crate) fn end_sweep(&self) {
        match self {
            Self::Shared(ram) => ram.end_sweep(),
            Self::Private(ram) => ram.end_sweep(),
        }
    }

    pub(crate) fn size(&self) -> u64 {
        match self {
            Self::Shared(ram) => ram.size(),
            Self::Private(ram) => ram.size(),
        }
    }

    #[inline(always)]
    pub(crate) fn read(&self, offset: u64, buffer: &mut [u8], fetch: bool) -> Result<(), Error> {
        match self {
            Self::Shared(ram) => ram.read(offset, buffer, fetch),
            Self::Private(ram) => ram.read(offset, buffer, fetch),
        }
    }

    /// The caller must have pinned the bytes for writing.
    pub(crate) fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        match self {
            Self::Shared(ram) => ram.fill(offset, bytes),
            Self::Private(ram) => ram.write(offset, bytes),
        }
    }

    pub(crate) fn pin(&self, extents: Arc<[Extent]>, access: Access) -> Result<Pin, Error> {
        match self {
            Self::Shared(ram) => ram.pin(extents, access),
            Self::Private(ram) => ram.pin(extents, access),
        }
    }

    pub(crate) fn pins(&self) -> &Pins {
        match self {
            Self::Shared(ram) => &ram.pins,
            Self::Private(ram) => &ram.pins,
        }
    }

    pub(crate) fn next_touched(&self, offset: u64) -> Option<u64> {
        match self {
            Self::Shared(ram) => ram.next_touched(offset),
            Self::Private(ram) => ram.next_touched(offset),
        }
    }
}
