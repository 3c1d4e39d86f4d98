//! Access to a RAM file by offset, coordinated with the pager that evicts its pages.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, Weak};

use rustix::fs::{FallocateFlags, MemfdFlags, SeekFrom, fallocate, memfd_create, seek};
use rustix::io::Errno;

use crate::pins::Pins;
use crate::private::{Piece, ProcessMemory};
use crate::view::View;
use crate::{Access, Error, Extent, PAGE, Pin};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Resident,
    /// It holds zeros, and takes up no room anywhere.
    Zero,
    Remote,
}

/// Brings back pages that are not in the RAM file. It must not evict a page that is pinned, and must
/// mark a page as remote before it punches it.
pub trait Pager: Send + Sync {
    /// Asking counts as using the page.
    fn presence(&self, page: u64) -> Presence;

    /// Returns once every page of `extent` has been resident.
    fn fetch(&self, extent: Extent, access: Access) -> Result<(), Error>;

    /// How many bytes may be pinned, so that there is always something to evict.
    fn pin_limit(&self) -> u64;
}

pub struct RamFile {
    path: PathBuf,
    pub(crate) file: File,
    size: u64,
    view: View,
    pub(crate) pins: Arc<Pins>,
    private: Option<ProcessMemory>,
    /// The boot memory that precedes the private pieces, if those are hot-plugged memory.
    boot: Option<Arc<RamFile>>,
    /// How many pages the mirror of private memory may have before it is emptied. Zero until that is known.
    mirror_limit: AtomicU64,
    /// Whether the file may lack pages. If not, reads take no lock.
    paged: AtomicBool,
    /// Read-locked by whoever has found a page resident and is reading it.
    pager: RwLock<Option<Weak<dyn Pager>>>,
}

/// While it lives, no page that was resident is punched.
pub struct EvictionGuard<'a>(RwLockReadGuard<'a, Option<Weak<dyn Pager>>>);

impl EvictionGuard<'_> {
    fn pager(&self) -> Result<Option<Arc<dyn Pager>>, Error> {
        let gone = || Error::Unavailable("the VM is no longer being paged".into());
        self.0.as_ref().map(|pager| pager.upgrade().ok_or_else(gone)).transpose()
    }
}

pub(crate) fn file_error(path: &Path) -> impl Fn(io::Error) -> Error {
    move |source| Error::File { path: path.into(), source }
}

pub(crate) fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).open(path)
}

impl RamFile {
    pub fn open(path: &Path) -> Result<Arc<Self>, Error> {
        Self::new(path, open(path))
    }

    pub(crate) fn new(path: &Path, file: io::Result<File>) -> Result<Arc<Self>, Error> {
        Self::with(path, file, None, None)
    }

    /// For memory that only process `pid` maps.
    pub fn of_process(pid: u32, pieces: Vec<Piece>) -> Result<Arc<Self>, Error> {
        Self::mirror_of(None, pid, pieces)
    }

    /// The offsets within `boot` are that file's, and the others are those of the `pieces`.
    pub(crate) fn mirror_of(
        boot: Option<Arc<Self>>,
        pid: u32,
        pieces: Vec<Piece>,
    ) -> Result<Arc<Self>, Error> {
        let size = pieces.iter().map(|(extent, _)| extent.end()).max().unwrap_or(0);
        let private = ProcessMemory::open(pid, pieces).map_err(Error::Process)?;
        let mirror = memfd_create("yagura-mirror", MemfdFlags::CLOEXEC)
            .map_err(|errno| Error::Process(errno.into()))?;
        let (path, mirror) = (format!("/proc/self/fd/{}", mirror.as_raw_fd()), File::from(mirror));
        Self::with(path.as_ref(), mirror.set_len(size).map(|()| mirror), Some(private), boot)
    }

    /// Whether the guest's own pages can be mapped.
    pub fn is_shared(&self) -> bool {
        self.private.is_none()
    }

    /// Brings the mirror of private memory up to date, before it is read through a [`crate::ReadOnlyMapping`].
    pub fn refresh(&self) -> Result<(), Error> {
        const STEP: u64 = 64;
        if self.is_shared() {
            return Ok(());
        }
        let mut runs = Vec::new();
        self.filled(|run| runs.push(run))?;
        let pages: u64 = runs.iter().map(|run| run.end - run.start).sum();
        // By the time the mirror has doubled in size, much of it is no longer read.
        match self.mirror_limit.load(Ordering::Relaxed) {
            0 => self.mirror_limit.store(2 * pages, Ordering::Relaxed),
            limit if pages > limit => {
                self.mirror_limit.store(0, Ordering::Relaxed);
                return self.punch(runs);
            }
            _ => {}
        }
        let steps = |run: Range<u64>| {
            run.clone().step_by(STEP as usize).map(move |first| first..run.end.min(first + STEP))
        };
        let mut buffer = Vec::new();
        runs.into_iter()
            .flat_map(steps)
            .try_for_each(|run| self.mirror(Extent::of(run), &mut buffer))
    }

    fn mirror(&self, extent: Extent, buffer: &mut Vec<u8>) -> Result<(), Error> {
        buffer.resize(extent.len as usize, 0);
        self.read(extent.offset, buffer, true)?;
        self.file.write_all_at(buffer, extent.offset).map_err(|error| self.error(error))
    }

    fn with(
        path: &Path,
        file: io::Result<File>,
        private: Option<ProcessMemory>,
        boot: Option<Arc<Self>>,
    ) -> Result<Arc<Self>, Error> {
        let parts = file.and_then(|file| Ok((file.metadata()?.len(), View::new(&file)?, file)));
        let (size, view, file) = parts.map_err(file_error(path))?;
        let ((pins, mirror_limit, pager), paged) = (Default::default(), private.is_some().into());
        Ok(Arc::new(Self {
            path: path.into(),
            file,
            size,
            view,
            pins,
            private,
            boot,
            mirror_limit,
            paged,
            pager,
        }))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub(crate) fn error(&self, error: impl Into<io::Error>) -> Error {
        file_error(&self.path)(error.into())
    }

    /// With a pager, every access asks it first. It must be set before anyone reads.
    pub fn set_pager(&self, pager: Option<Weak<dyn Pager>>) {
        let mut slot = self.pager.write().unwrap_or_else(PoisonError::into_inner);
        self.paged.store(pager.is_some(), Ordering::SeqCst);
        *slot = pager;
    }

    pub fn is_paged(&self) -> bool {
        self.paged.load(Ordering::SeqCst)
    }

    /// Reopens the file, for a [`crate::ReadOnlyMapping`].
    pub fn open_read_only(&self) -> Result<File, Error> {
        File::open(&self.path).map_err(|error| self.error(error))
    }

    /// Fills a hole with what belongs there.
    pub(crate) fn fill_hole(&self, page: u64) -> Result<(), Error> {
        let (extent, pager) = (Extent::of(page..page + 1), self.suspend_eviction().pager()?);
        match (pager, &self.private) {
            (Some(pager), _) => pager.fetch(extent, Access::Read),
            (_, Some(_)) => self.mirror(extent, &mut Vec::new()),
            _ => fallocate(&self.file, FallocateFlags::KEEP_SIZE, extent.offset, extent.len)
                .map_err(|errno| self.error(errno)),
        }
    }

    pub fn suspend_eviction(&self) -> EvictionGuard<'_> {
        EvictionGuard(self.pager.read().unwrap_or_else(PoisonError::into_inner))
    }

    /// Reads what is in the file: a hole gives zeros, even if its page is remote.
    pub fn load(&self, offset: u64, buffer: &mut [u8]) -> Result<(), Error> {
        self.file.read_exact_at(buffer, offset).map_err(|error| self.error(error))
    }

    /// Writes to the file, without telling the pager or the dirty log.
    pub fn fill(&self, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        if let Some(boot) = self.boot.as_ref().filter(|boot| offset < boot.size) {
            return boot.fill(offset, bytes);
        }
        match &self.private {
            Some(private) => private.write(offset, bytes).map_err(Error::Process),
            None => self.file.write_all_at(bytes, offset).map_err(|error| self.error(error)),
        }
    }

    /// Frees pages, once those who found them resident have finished reading.
    pub fn punch(&self, runs: impl IntoIterator<Item = Range<u64>>) -> Result<(), Error> {
        drop(self.pager.write());
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let mut extents = runs.into_iter().map(Extent::of);
        let punched = extents.try_for_each(|e| fallocate(&self.file, flags, e.offset, e.len));
        punched.map_err(|errno| self.error(errno))
    }

    /// Visits the runs of pages that are not holes.
    pub fn filled(&self, visit: impl FnMut(Range<u64>)) -> Result<(), Error> {
        self.filled_within(0..self.size / PAGE, visit)
    }

    pub fn filled_within(
        &self,
        pages: Range<u64>,
        mut visit: impl FnMut(Range<u64>),
    ) -> Result<(), Error> {
        let mut end = pages.start;
        while let Some(start) = self.next_filled(end)?.filter(|&start| start < pages.end) {
            end = seek(&self.file, SeekFrom::Hole(start * PAGE))
                .map_err(|errno| self.error(errno))?
                .div_ceil(PAGE);
            visit(start..end.min(pages.end));
        }
        Ok(())
    }

    /// The first page from this one on that is not a hole.
    pub fn next_filled(&self, page: u64) -> Result<Option<u64>, Error> {
        match seek(&self.file, SeekFrom::Data(page * PAGE)) {
            Err(Errno::NXIO) => Ok(None),
            start => start.map(|start| Some(start / PAGE)).map_err(|errno| self.error(errno)),
        }
    }

    /// After a sweep over much of the file, keeps its pages from counting as this process's memory.
    pub fn end_sweep(&self) {
        self.view.unmap();
    }

    /// The extents that are pinned now, in no particular order.
    pub fn pinned(&self) -> Vec<Extent> {
        self.pins.extents()
    }

    /// The pages that the host may have written since the last call. Tracking QEMU's writes sees none
    /// of these.
    pub fn take_host_writes(&self) -> Vec<u64> {
        self.pins.take_writes()
    }

    pub(crate) fn pin(&self, extents: Arc<[Extent]>, access: Access) -> Result<Pin, Error> {
        if let Some(boot) = &self.boot {
            // Hot-plugged memory is never evicted.
            let within = extents.iter().copied().filter(|extent| extent.offset < boot.size);
            return boot.pin(within.collect(), access);
        }
        let pager = self.suspend_eviction().pager()?;
        // Several tools may pin the same ring, so the limit can be above the RAM's size.
        let limit = pager.as_ref().map_or(self.size.saturating_mul(4), |pager| pager.pin_limit());
        let pin = self.pins.pin(extents, access, limit)?;
        // Pinned first and fetched second, so that no eviction can come between.
        if let Some(pager) = pager {
            pin.extents().iter().try_for_each(|&extent| pager.fetch(extent, access))?;
        }
        Ok(pin)
    }

    pub(crate) fn next_touched(&self, offset: u64) -> Option<u64> {
        if offset >= self.size {
            return None;
        }
        if let Some(private) = &self.private {
            return private.next_touched(offset);
        }
        if self.paged.load(Ordering::Relaxed) || self.view.is_present(offset / PAGE) {
            return Some(offset);
        }
        seek(&self.file, SeekFrom::Data(offset)).ok().map(|data| data / PAGE * PAGE)
    }

    #[inline(always)]
    pub(crate) fn read(&self, offset: u64, buffer: &mut [u8], fetch: bool) -> Result<(), Error> {
        if self.paged.load(Ordering::Relaxed) {
            return self.read_paged(offset, buffer, fetch);
        }
        self.view.read(&self.file, offset, buffer).map_err(|error| self.error(error))
    }

    #[inline(never)]
    fn read_paged(&self, mut offset: u64, mut buffer: &mut [u8], fetch: bool) -> Result<(), Error> {
        if let Some(boot) = self.boot.as_ref().filter(|boot| offset < boot.size) {
            let (within, rest) =
                buffer.split_at_mut(buffer.len().min((boot.size - offset) as usize));
            boot.read(offset, within, fetch)?;
            (offset, buffer) = (boot.size, rest);
        }
        if let Some(private) = &self.private {
            return private.read(offset, buffer).map_err(Error::Process);
        }
        while !buffer.is_empty() {
            let (len, steady) =
                (buffer.len().min((PAGE - offset % PAGE) as usize), self.suspend_eviction());
            let pager = steady.pager()?;
            match pager.map(|pager| (pager.presence(offset / PAGE), pager)) {
                Some((Presence::Remote, _)) if !fetch => return Err(Error::Remote),
                Some((Presence::Remote, pager)) => {
                    drop(steady);
                    pager.fetch(Extent { offset, len: len as u64 }, Access::Read)?;
                    continue;
                }
                // The view may remember it as present, and would fill the hole.
                Some((Presence::Zero, _)) => self.load(offset, &mut buffer[..len])?,
                _ => (self.view.read(&self.file, offset, &mut buffer[..len]))
                    .map_err(|error| self.error(error))?,
            }
            (offset, buffer) = (offset + len as u64, &mut buffer[len..]);
        }
        Ok(())
    }
}
