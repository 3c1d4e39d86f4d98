//! The RAM file that QEMU maps, by offset, coordinated with the pager that evicts its pages.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, Weak};

use rustix::fs::{FallocateFlags, SeekFrom, fallocate, seek};
use yagura_huge_pages::{HUGE_PAGE, PAGES_PER_HUGE_PAGE, Splitter, Writer};

use crate::file::{self, file_error, open};
use crate::pins::Pins;
use crate::view::View;
use crate::{Access, Error, Extent, MappingGrant, PAGE, Pin, grant};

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

/// The guest's own pages, in a file that QEMU maps shared. A hole is a page of zeros, or a remote one.
///
/// Migration, paging and mapping grants take this type:
///
/// ```
/// fn evict(ram: &yagura_guest_ram::SharedRam) {
///     let _ = ram.punch([0..1, 4..5]);
/// }
/// ```
///
/// They cannot be given private memory, where a hole of the mirror says nothing about the guest:
///
/// ```compile_fail,E0599
/// fn evict(ram: &yagura_guest_ram::PrivateRam) {
///     let _ = ram.punch([0..1, 4..5]);
/// }
/// ```
pub struct SharedRam {
    path: PathBuf,
    file: File,
    size: u64,
    view: View,
    writer: Writer,
    pub(crate) pins: Arc<Pins>,
    /// Whether the file may lack pages. If not, reads take no lock.
    paged: AtomicBool,
    /// Read-locked by whoever has found a page resident and is reading it.
    pager: RwLock<Option<Weak<dyn Pager>>>,
}

/// While it lives, no page that was resident is punched.
pub struct EvictionGuard<'a>(RwLockReadGuard<'a, Option<Weak<dyn Pager>>>);

impl EvictionGuard<'_> {
    fn pager(&self) -> Result<Option<Arc<dyn Pager>>, Error> {
        let gone = || {
            Error::Unavailable(
                "the VM is no longer being paged. Check its state \
                 with `yagura vm list`, and try again"
                    .into(),
            )
        };
        self.0.as_ref().map(|pager| pager.upgrade().ok_or_else(gone)).transpose()
    }
}

impl SharedRam {
    pub fn open(path: &Path) -> Result<Arc<Self>, Error> {
        Self::new(path, open(path))
    }

    pub(crate) fn new(path: &Path, file: io::Result<File>) -> Result<Arc<Self>, Error> {
        let new = |file: File| {
            let (size, view, writer) =
                (file.metadata()?.len(), View::new(&file)?, Writer::new(&file)?);
            let (pins, paged, pager) = Default::default();
            Ok(Arc::new(Self { path: path.into(), file, size, view, writer, pins, paged, pager }))
        };
        file.and_then(new).map_err(file_error(path))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    fn error(&self, error: impl Into<io::Error>) -> Error {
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

    /// Opens the file for a tool, which maps only what has been pinned for it.
    pub fn grant_mapping(&self, number: u64) -> Result<MappingGrant, Error> {
        open(&self.path).and_then(|file| MappingGrant::new(file, number)).map_err(|e| self.error(e))
    }

    /// Whether grant `number`, or with `None` any grant, is still open or mapped in any process.
    pub fn has_open_grant(&self, number: Option<u64>) -> Result<bool, Error> {
        grant::is_open(&self.file, number).map_err(|error| self.error(error))
    }

    /// Fills a hole with what belongs there.
    pub(crate) fn fill_hole(&self, page: u64) -> Result<(), Error> {
        let (extent, pager) = (Extent::of(page..page + 1), self.suspend_eviction().pager()?);
        match pager {
            Some(pager) => pager.fetch(extent, Access::Read),
            None => self.allocate(page..page + 1),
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
        self.writer.write(offset, bytes).map_err(|error| self.error(error))
    }

    /// Lends `fill` the 2 MiB from an aligned page on. Returns `None` if they cannot be mapped.
    ///
    /// # Safety
    ///
    /// The guest must not have started, and no other thread may use these pages meanwhile.
    pub unsafe fn fill_in_place<T>(
        &self,
        first: u64,
        fill: impl FnOnce(&mut [u8]) -> T,
    ) -> Option<T> {
        // SAFETY: guaranteed by the caller.
        unsafe { self.writer.fill_in_place(first * PAGE, fill) }
    }

    /// Tries to turn the 2 MiB from an aligned page on into a huge page. Any of their holes may be
    /// filled, even after a failure.
    pub fn make_huge(&self, first: u64) -> bool {
        first * PAGE + HUGE_PAGE <= self.size && self.writer.make_huge(first * PAGE).is_ok()
    }

    /// Fills the holes among these pages with zeros.
    pub fn allocate(&self, pages: Range<u64>) -> Result<(), Error> {
        let Extent { offset, len } = Extent::of(pages);
        fallocate(&self.file, FallocateFlags::KEEP_SIZE, offset, len).map_err(|it| self.error(it))
    }

    pub fn allocated_pages(&self) -> Result<u64, Error> {
        Ok(self.file.metadata().map_err(|error| self.error(error))?.blocks() * 512 / PAGE)
    }

    /// Whether its file system has the space for all of it. If not, a split VM stalls rather than exceed
    /// its limit, so that it cannot fill the host at the expense of other VMs.
    pub fn can_be_filled(&self) -> bool {
        let growth = self.size.saturating_sub(self.allocated_pages().unwrap_or(0) * PAGE);
        crate::free_bytes(&self.path).is_ok_and(|free| free >= growth)
    }

    /// Turns each aligned 2 MiB that has no hole into a huge page, if it can. It must not be paged.
    pub fn make_full_ranges_huge(&self) -> Result<(), Error> {
        self.filled(|run| {
            let numbers = run.start.div_ceil(PAGES_PER_HUGE_PAGE)..run.end / PAGES_PER_HUGE_PAGE;
            numbers.for_each(|number| _ = self.make_huge(number * PAGES_PER_HUGE_PAGE));
        })
    }

    /// Without one, no part of a huge page can be punched safely.
    pub fn splitter(&self) -> Result<Splitter, Error> {
        Splitter::new(&self.file).map_err(|error| self.error(error))
    }

    /// Drops this process's own page table entries, which would keep a huge page from being split.
    pub fn unmap(&self, pages: Range<u64>) {
        self.view.unmap_extent(Extent::of(pages));
    }

    /// Frees pages, once those who found them resident have finished reading. A part of a huge page may
    /// only be zeroed: see [`Self::splitter`].
    pub fn punch(&self, runs: impl IntoIterator<Item = Range<u64>>) -> Result<(), Error> {
        drop(self.pager.write());
        file::punch(&self.file, runs).map_err(|errno| self.error(errno))
    }

    /// Visits the runs of pages that are not holes.
    pub fn filled(&self, visit: impl FnMut(Range<u64>)) -> Result<(), Error> {
        self.filled_within(0..self.size / PAGE, visit)
    }

    pub fn filled_within(
        &self,
        pages: Range<u64>,
        visit: impl FnMut(Range<u64>),
    ) -> Result<(), Error> {
        file::filled(&self.file, pages, visit).map_err(|errno| self.error(errno))
    }

    /// The first page from this one on that is not a hole.
    pub fn next_filled(&self, page: u64) -> Result<Option<u64>, Error> {
        file::next_filled(&self.file, page).map_err(|errno| self.error(errno))
    }

    /// After a sweep over much of the file, keeps its pages from counting as this process's memory.
    pub fn end_sweep(&self) {
        self.view.unmap();
    }

    /// The extents that are pinned now, in no particular order.
    pub fn pinned(&self) -> Vec<Extent> {
        self.pins.extents()
    }

    pub(crate) fn pin(&self, extents: Arc<[Extent]>, access: Access) -> Result<Pin, Error> {
        let pager = self.suspend_eviction().pager()?;
        let limit = pager.as_ref().map_or(Pins::limit_for(self.size), |pager| pager.pin_limit());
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
