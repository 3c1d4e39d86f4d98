//! Writes to a file from many threads at once.

use std::collections::btree_map::{BTreeMap, Entry};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{io, ptr, slice};

use rustix::fs::{FallocateFlags, fallocate, fstatfs};

use crate::mapping::{Advice, Mapping};
use crate::{HUGE_PAGE, PAGE};

/// For less, mapping the pages costs more than it saves.
const MIN_MAPPED_BYTES: usize = 256 << 10;
/// A mapping is kept for each part of the file of this size, since making one holds up all threads.
const WINDOW: u64 = 1 << 30;
const OVERLAP: u64 = 2 * HUGE_PAGE;
const STRIPES: usize = 32;

pub struct Writer {
    file: File,
    is_tmpfs: bool,
    /// By their offsets.
    windows: Mutex<BTreeMap<u64, Arc<Mapping>>>,
    /// The kernel allows one `write()` to a tmpfs file at a time, and makes the others spin.
    writing: Mutex<()>,
    /// The offset that was last made huge in each stripe. Two attempts at once would both fail.
    collapsed: [Mutex<Option<u64>>; STRIPES],
}

impl Writer {
    pub fn new(file: &File) -> io::Result<Self> {
        let is_tmpfs = fstatfs(file)?.f_type == libc::TMPFS_MAGIC;
        let (windows, writing, collapsed) = Default::default();
        Ok(Self { file: file.try_clone()?, is_tmpfs, windows, writing, collapsed })
    }

    /// Runs `work` on a mapping that has `bytes`, and unmaps their pages afterwards.
    fn with_mapping<T>(
        &self,
        bytes: Range<u64>,
        work: impl FnOnce(&Mapping) -> io::Result<T>,
    ) -> io::Result<T> {
        let start = bytes.start / WINDOW * WINDOW;
        if !self.is_tmpfs || bytes.end > start + WINDOW + OVERLAP {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let window = match lock(&self.windows).entry(start) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => new
                .insert(Mapping::new(&self.file, start..start + WINDOW + OVERLAP)?.into())
                .clone(),
        };
        let outcome = work(&window);
        let _ = window.advise(bytes, Advice::Unmap);
        outcome
    }

    /// Runs `work` with the address of `bytes`. It fails, where a plain access would raise SIGBUS, if
    /// the file is too short or has no space.
    fn with_address<T>(&self, bytes: Range<u64>, work: impl FnOnce(*mut u8) -> T) -> io::Result<T> {
        self.with_mapping(bytes.clone(), |mapping| {
            mapping.advise(bytes.clone(), Advice::PopulateWrite)?;
            Ok(work(mapping.address(&bytes).cast()))
        })
    }

    /// A long write to a tmpfs goes through a mapping, for which the kernel does not lock the file.
    pub fn write(&self, offset: u64, data: &[u8]) -> io::Result<()> {
        // SAFETY: that many bytes are mapped there. It is by pointer, since others may use the file.
        let copy = |to| unsafe { ptr::copy_nonoverlapping(data.as_ptr(), to, data.len()) };
        let bytes = offset..offset + data.len() as u64;
        // A mapping cannot extend the file, and does not say why it has failed.
        if data.len() >= MIN_MAPPED_BYTES && self.with_address(bytes, copy).is_ok() {
            return Ok(());
        }
        let _guard = lock(&self.writing);
        self.file.write_all_at(data, offset)
    }

    /// Lends `fill` the 2 MiB at `offset` themselves, which saves a copy. Returns `None` if they cannot
    /// be mapped.
    ///
    /// # Safety
    ///
    /// Nothing else may use these bytes of the file meanwhile.
    pub unsafe fn fill_in_place<T>(
        &self,
        offset: u64,
        fill: impl FnOnce(&mut [u8]) -> T,
    ) -> Option<T> {
        // SAFETY: that many bytes are mapped there, and the caller guarantees that they have no other user.
        let lend = |start| fill(unsafe { slice::from_raw_parts_mut(start, HUGE_PAGE as usize) });
        self.with_address(offset..offset + HUGE_PAGE, lend).ok()
    }

    /// Tries to back the 2 MiB at an aligned `offset` with one huge page, and extends the file to cover
    /// them. Their contents stay, but holes are filled with zeros, some of them even after a failure.
    ///
    /// From Linux 6.4 on, it fails while a userfaultfd handles those holes in any process.
    pub fn make_huge(&self, offset: u64) -> io::Result<()> {
        let mut last = lock(&self.collapsed[(offset / HUGE_PAGE) as usize % STRIPES]);
        if *last == Some(offset) {
            return Ok(());
        }
        let (bytes, seed) = (offset..offset + HUGE_PAGE, offset + HUGE_PAGE - PAGE);
        self.with_mapping(bytes.clone(), |mapping| {
            // The kernel collapses no range that is all holes.
            fallocate(&self.file, FallocateFlags::empty(), seed, PAGE)?;
            mapping.advise(seed..bytes.end, Advice::PopulateRead)?;
            mapping.advise(bytes, Advice::Collapse).map(|()| *last = Some(offset))
        })
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
