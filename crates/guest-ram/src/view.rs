//! Fast reads of a RAM file.
//!
//! Reading a hole of a tmpfs file through a mapping would allocate it. So only pages that are known
//! to be there are read through the mapping, and the rest with pread(), which gives zeros.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};

use crate::{Extent, PAGE};

pub(crate) struct View {
    map: MmapRaw,
    /// A bit for each page that has been seen to be in memory.
    present: Box<[AtomicU64]>,
}

impl View {
    pub fn new(file: &File) -> io::Result<Self> {
        let map = MmapOptions::new().map_raw_read_only(file)?;
        let present =
            (0..map.len().div_ceil(64 * PAGE as usize)).map(|_| AtomicU64::new(0)).collect();
        Ok(Self { map, present })
    }

    #[inline(always)]
    pub fn is_present(&self, page: u64) -> bool {
        let has = |bits: u64| bits >> (page % 64) & 1 == 1;
        has(self.present[page as usize / 64].load(Ordering::Relaxed))
            || has(self.query_residency(page / 64))
    }

    pub fn unmap(&self) {
        self.unmap_extent(Extent { offset: 0, len: self.map.len() as u64 });
    }

    pub fn unmap_extent(&self, extent: Extent) {
        assert!(extent.end() <= self.map.len() as u64);
        let (advice, Extent { offset, len }) = (UncheckedAdvice::DontNeed, extent);
        // SAFETY: within the mapping, which is shared, so reading it again gives the same.
        let _ = unsafe { self.map.unchecked_advise_range(advice, offset as usize, len as usize) };
    }

    #[cold]
    fn query_residency(&self, group: u64) -> u64 {
        let (start, mut pages) = ((group * 64 * PAGE) as usize, [0u8; 64]);
        let len = (self.map.len() - start).min(64 * PAGE as usize);
        // SAFETY: the range is mapped, and has at most 64 pages. On failure none counts as present.
        unsafe { libc::mincore(self.map.as_mut_ptr().add(start).cast(), len, pages.as_mut_ptr()) };
        let bits = pages.iter().rfold(0, |bits, page| bits << 1 | u64::from(page & 1));
        self.present[group as usize].store(bits, Ordering::Relaxed);
        bits
    }

    #[inline(always)]
    pub fn read(&self, file: &File, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let extent = Extent { offset, len: buffer.len() as u64 };
        assert!(extent.end() <= self.map.len() as u64);
        if offset % PAGE + extent.len > PAGE || buffer.is_empty() || !self.is_present(offset / PAGE)
        {
            return file.read_exact_at(buffer, offset);
        }
        // SAFETY: within the mapping, by the assertion. The guest may write meanwhile, so an aligned
        // word is read in one piece.
        unsafe {
            let from = self.map.as_ptr().add(offset as usize);
            match <&mut [u8; 8]>::try_from(&mut *buffer) {
                Ok(word) if offset.is_multiple_of(8) => {
                    *word = from.cast::<u64>().read_volatile().to_ne_bytes()
                }
                _ => std::ptr::copy_nonoverlapping(from, buffer.as_mut_ptr(), buffer.len()),
            }
        }
        Ok(())
    }
}
