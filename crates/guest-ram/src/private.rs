//! Guest memory that only QEMU maps: RAM that is not shared, and hot-plugged memory.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{MemfdFlags, memfd_create};

use crate::file::{self, file_error};
use crate::pins::Pins;
use crate::process::{PRESENT_OR_SWAPPED, Piece, ProcessMemory, SOFT_DIRTY};
use crate::{Access, Backing, Error, Extent, PAGE, Pin, WriteDeadline};

/// Memory in another process. It can be read and written, but not paged or granted to a tool.
pub struct PrivateRam {
    memory: ProcessMemory,
    size: u64,
    /// The boot memory that precedes the pieces, if those are hot-plugged memory.
    boot: Option<Backing>,
    /// Only counted and limited, since nothing evicts this memory.
    pub(crate) pins: Arc<Pins>,
    /// A copy of the pages that were touched through a [`crate::ReadOnlyMapping`]. The rest are holes.
    mirror: File,
    pub(crate) mirror_path: PathBuf,
    /// How many pages the mirror may have before it is emptied. Zero until that is known.
    mirror_limit: AtomicU64,
}

impl PrivateRam {
    pub fn open(pid: u32, pieces: Vec<Piece>) -> Result<Arc<Self>, Error> {
        Self::new(None, pid, pieces)
    }

    /// The offsets within `boot` are that memory's, and the others are those of the `pieces`.
    pub(crate) fn new(
        boot: Option<Backing>,
        pid: u32,
        pieces: Vec<Piece>,
    ) -> Result<Arc<Self>, Error> {
        let size = pieces.iter().map(|(extent, _)| extent.end()).max().unwrap_or(0);
        let memory = ProcessMemory::open(pid, pieces).map_err(Error::Process)?;
        let mirror = memfd_create("yagura-mirror", MemfdFlags::CLOEXEC)
            .map(File::from)
            .map_err(|errno| Error::Process(errno.into()))?;
        let mirror_path = PathBuf::from(format!("/proc/self/fd/{}", mirror.as_raw_fd()));
        mirror.set_len(size).map_err(file_error(&mirror_path))?;
        let (pins, mirror_limit) = Default::default();
        Ok(Arc::new(Self { memory, size, boot, pins, mirror, mirror_path, mirror_limit }))
    }

    /// Says where the pieces are, for a VM that was opened while it was being migrated to this host.
    pub fn set_addresses(&self, pieces: &[Piece]) {
        self.memory.set_addresses(pieces);
    }

    /// Starts the period that [`Self::written`] covers.
    pub fn forget_writes(&self) -> Result<(), Error> {
        self.memory.clear_soft_dirty().map_err(Error::Process)
    }

    /// Visits the runs of pages that were written. This is only a hint: a transparent huge page
    /// counts as a whole, and the kernel reports no write to hugetlbfs.
    pub fn written(&self, visit: impl FnMut(Range<u64>)) -> Result<(), Error> {
        self.memory.pages_with(SOFT_DIRTY, visit).map_err(Error::Process)
    }

    pub(crate) fn touched(&self, visit: impl FnMut(Range<u64>)) -> Result<(), Error> {
        self.memory.pages_with(PRESENT_OR_SWAPPED, visit).map_err(Error::Process)
    }

    pub(crate) fn size(&self) -> u64 {
        self.size
    }

    /// Only the boot memory can be mapped in this process.
    pub(crate) fn end_sweep(&self) {
        self.boot.iter().for_each(Backing::end_sweep);
    }

    fn boot_at(&self, offset: u64) -> Option<&Backing> {
        self.boot.as_ref().filter(|boot| offset < boot.size())
    }

    #[inline(never)]
    pub(crate) fn read(
        &self,
        mut offset: u64,
        mut buffer: &mut [u8],
        fetch: bool,
    ) -> Result<(), Error> {
        if let Some(boot) = self.boot_at(offset) {
            let (within, rest) =
                buffer.split_at_mut(buffer.len().min((boot.size() - offset) as usize));
            boot.read(offset, within, fetch)?;
            (offset, buffer) = (boot.size(), rest);
        }
        self.memory.read(offset, buffer).map_err(Error::Process)
    }

    pub(crate) fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        match self.boot_at(offset) {
            Some(boot) => boot.write(offset, bytes),
            None => self.memory.write(offset, bytes).map_err(Error::Process),
        }
    }

    /// Returns false if the deadline has passed. Hot-plugged memory cannot be written in this way.
    pub(crate) fn write_before(
        &self,
        offset: u64,
        bytes: &[u8],
        deadline: WriteDeadline,
    ) -> Result<bool, Error> {
        self.memory.write_before(offset, bytes, deadline).map_err(Error::Process)
    }

    pub(crate) fn pin(&self, extents: Arc<[Extent]>, access: Access) -> Result<Pin, Error> {
        let Some(boot) = &self.boot else {
            return self.pins.pin(extents, access, Pins::limit_for(self.size));
        };
        // Hot-plugged memory is never evicted.
        let within = extents.iter().copied().filter(|extent| extent.offset < boot.size());
        boot.pin(within.collect(), access)
    }

    pub(crate) fn next_touched(&self, offset: u64) -> Option<u64> {
        self.memory.next_touched(offset)
    }

    /// Brings the mirror up to date.
    pub(crate) fn refresh(&self) -> Result<(), Error> {
        const STEP: u64 = 64;
        let mut runs = Vec::new();
        file::filled(&self.mirror, 0..self.size / PAGE, |run| runs.push(run))
            .map_err(|errno| self.mirror_error(errno))?;
        let pages: u64 = runs.iter().map(|run| run.end - run.start).sum();
        // By the time the mirror has doubled in size, much of it is no longer read.
        match self.mirror_limit.load(Ordering::Relaxed) {
            0 => self.mirror_limit.store(2 * pages, Ordering::Relaxed),
            limit if pages > limit => {
                self.mirror_limit.store(0, Ordering::Relaxed);
                return file::punch(&self.mirror, runs).map_err(|errno| self.mirror_error(errno));
            }
            _ => {}
        }
        let steps = |run: Range<u64>| {
            run.clone().step_by(STEP as usize).map(move |first| first..run.end.min(first + STEP))
        };
        let mut buffer = Vec::new();
        runs.into_iter().flat_map(steps).try_for_each(|run| self.copy_to_mirror(run, &mut buffer))
    }

    pub(crate) fn copy_to_mirror(
        &self,
        pages: Range<u64>,
        buffer: &mut Vec<u8>,
    ) -> Result<(), Error> {
        let extent = Extent::of(pages);
        buffer.resize(extent.len as usize, 0);
        self.read(extent.offset, buffer, true)?;
        self.mirror.write_all_at(buffer, extent.offset).map_err(|error| self.mirror_error(error))
    }

    fn mirror_error(&self, error: impl Into<io::Error>) -> Error {
        file_error(&self.mirror_path)(error.into())
    }
}
