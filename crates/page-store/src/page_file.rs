//! One space's pages, in one file.
//!
//! Format 1, in little-endian words:
//!
//! ```text
//! first 4096 bytes   magic, format, the segments that are reserved
//! then each segment  512 labels (a page's number plus one, or zero; its version), and 512 pages
//! ```
//!
//! A label is written after its page, and cleared before its slot is used again.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use rustc_hash::FxHashMap;
use rustix::fs::{FallocateFlags, fallocate};
use yagura_config::atomic::{AtomicFile, Durability};
use yagura_huge_pages::{HUGE_PAGE, Writer};

use crate::{Error, Key, PAGE, Result};

/// Pages in a segment, the unit in which room is allocated and freed.
pub const SLOTS: usize = 512;
const MAGIC: u64 = u64::from_le_bytes(*b"YAGURAST");
const FORMAT: u64 = 1;
const LABEL: usize = 16;
const SEGMENT: usize = SLOTS * (LABEL + PAGE);
/// A put of this many pages gets a segment to itself, so that it waits for no other.
const LARGE_PUT: usize = SLOTS / 16 * 15;

pub struct PageFile {
    file: File,
    pub reserved: AtomicU64,
    /// In segments, like `reserved`.
    pub used: AtomicU64,
    index: RwLock<Index>,
    writer: Writer,
    /// Write-locked to punch a hole, and read-locked to make a huge page. Some kernels drop all of a
    /// huge page that appears during a punch.
    punching: RwLock<()>,
}

#[derive(Default)]
struct Index {
    slots: FxHashMap<Key, usize>,
    /// The free slots of each segment.
    free: Vec<Vec<u16>>,
    /// The segments that are partly free, and those that take up no room.
    open: BTreeSet<usize>,
    vacant: BTreeSet<usize>,
}

impl Index {
    fn add_segment(&mut self) -> usize {
        let segment = self.vacant.pop_first().unwrap_or(self.free.len());
        self.free.resize_with(self.free.len().max(segment + 1), Vec::new);
        self.free[segment] = (0..SLOTS as u16).rev().collect();
        self.open.insert(segment);
        segment
    }
}

fn label_at(slot: usize) -> u64 {
    (PAGE + slot / SLOTS * SEGMENT + slot % SLOTS * LABEL) as u64
}

fn page_at(slot: usize) -> u64 {
    (PAGE + slot / SLOTS * SEGMENT + SLOTS * LABEL + slot % SLOTS * PAGE) as u64
}

/// Groups adjacent slots, but not across a multiple of `boundary`. Yields each group's first slot and
/// its index range in `slots`.
fn adjacent(slots: &[usize], boundary: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    slots.chunk_by(move |a, b| a + 1 == *b && b % boundary != 0).scan(0, |at, run| {
        *at += run.len();
        Some((run[0], *at - run.len()..*at))
    })
}

/// Groups slots whose labels are adjacent in one page.
fn runs(slots: &[usize]) -> impl Iterator<Item = (usize, Range<usize>)> {
    adjacent(slots, PAGE / LABEL)
}

/// What a page file has reserved but not filled. `None` for any other file.
pub fn unfilled_bytes(file: &File) -> Option<u64> {
    let mut header = [[0; 8]; 3];
    file.read_exact_at(header.as_flattened_mut(), 0).ok()?;
    let [MAGIC, FORMAT, segments] = header.map(u64::from_le_bytes) else { return None };
    let reserved = segments.saturating_mul((SLOTS * PAGE) as u64);
    Some(reserved.saturating_sub(file.metadata().ok()?.blocks() * 512))
}

pub fn store_error(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::StorageFull => Error::Full,
        _ => Error::Refused(format!(
            "I/O error in the store's directory: {error}. Check the file system of its --dir"
        )),
    }
}

impl PageFile {
    pub fn create(path: &Path) -> io::Result<Self> {
        let header = [MAGIC, FORMAT, 0].map(u64::to_le_bytes);
        AtomicFile::new(path, Durability::Process)
            .mode(0o600)
            .write(|file| file.write_all_at(header.as_flattened(), 0))?;
        Self::open(path)
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        let (file, mut header) = (File::options().read(true).write(true).open(path)?, [[0; 8]; 3]);
        file.read_exact_at(header.as_flattened_mut(), 0)?;
        let reserved = match header.map(u64::from_le_bytes) {
            [MAGIC, FORMAT, reserved] => reserved,
            [MAGIC, format, _] => {
                return Err(io::Error::other(format!(
                    "the page file has format {format}, but only format {FORMAT} is supported. \
                     Run the release of Yagura that wrote it"
                )));
            }
            _ => {
                return Err(io::Error::other(
                    "not a Yagura page file. Move it out of the store's --dir",
                ));
            }
        };
        let segments = (file.metadata()?.len() as usize)
            .saturating_sub(PAGE + SLOTS * LABEL)
            .div_ceil(SEGMENT);
        let (mut index, mut unused) =
            (Index { free: vec![Vec::new(); segments], ..Index::default() }, Vec::new());
        for first in (0..segments * SLOTS).step_by(SLOTS) {
            let mut labels = [[[0; 8]; 2]; SLOTS];
            file.read_exact_at(labels.as_flattened_mut().as_flattened_mut(), label_at(first))?;
            for (slot, label) in (first..).zip(labels) {
                let [number, version] = label.map(u64::from_le_bytes);
                unused.extend(match number.checked_sub(1) {
                    Some(page) => index.slots.insert(Key { page, version }, slot),
                    None => Some(slot),
                });
            }
        }
        let page_file = Self {
            writer: Writer::new(&file)?,
            file,
            reserved: reserved.into(),
            used: (segments as u64).into(),
            index: RwLock::default(),
            punching: RwLock::default(),
        };
        page_file.release(&mut index, unused)?;
        Ok(Self { index: index.into(), ..page_file })
    }

    pub fn reserve(&self, segments: u64) -> io::Result<()> {
        self.file
            .write_all_at(&segments.to_le_bytes(), 16)
            .map(|()| self.reserved.store(segments, Relaxed))
    }

    fn index(&self) -> RwLockReadGuard<'_, Index> {
        self.index.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn index_mut(&self) -> RwLockWriteGuard<'_, Index> {
        self.index.write().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn pages(&self) -> usize {
        self.index().slots.len()
    }

    /// Slots whose labels cannot be cleared are not used again.
    fn release(&self, index: &mut Index, mut slots: Vec<usize>) -> io::Result<()> {
        slots.sort_unstable();
        for (first, run) in runs(&slots) {
            let (segment, start) = (first / SLOTS, (first % SLOTS) as u16);
            if index.free[segment].len() + run.len() == SLOTS {
                let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                let _guard = self.punching.write();
                fallocate(&self.file, flags, label_at(segment * SLOTS), SEGMENT as u64)?;
                index.free[segment] = Vec::new();
                index.open.remove(&segment);
                index.vacant.insert(segment);
                self.used.fetch_sub(1, Relaxed);
            } else {
                match self.file.write_all_at(&[0; PAGE][..run.len() * LABEL], label_at(first)) {
                    // Then they lie in a hole, and are clear.
                    Err(error) if error.kind() == io::ErrorKind::StorageFull => {}
                    cleared => cleared?,
                }
                index.free[segment].extend((start..start + run.len() as u16).rev());
                index.open.insert(segment);
            }
        }
        Ok(())
    }

    /// Takes free slots. Also returns the segments that it has added at the end of the file.
    fn take_slots(
        &self,
        count: usize,
        grow: impl Fn() -> bool,
    ) -> Result<(Vec<usize>, Range<usize>)> {
        let (mut slots, mut index) = (Vec::with_capacity(count), self.index_mut());
        let end = index.free.len();
        while let left @ 1.. = count - slots.len() {
            let is_large =
                left >= LARGE_PUT && self.used.load(Relaxed) < self.reserved.load(Relaxed);
            let segment = match index.open.first().copied() {
                open if (is_large || open.is_none()) && grow() => index.add_segment(),
                Some(segment) => segment,
                None => {
                    let released = self.release(&mut index, slots);
                    return released.map_err(store_error).and(Err(Error::Full));
                }
            };
            let free = &mut index.free[segment];
            let taken = free.drain(free.len().saturating_sub(left)..).rev();
            slots.extend(taken.map(|slot| segment * SLOTS + usize::from(slot)));
            if free.is_empty() {
                *free = Vec::new();
                index.open.remove(&segment);
            }
        }
        Ok((slots, end..index.free.len()))
    }

    /// Tries to give huge pages to segments at the end of the file. Elsewhere, one would also fill a
    /// part of a vacant segment, whose room may have gone to another space.
    fn make_huge(&self, segments: Range<usize>) {
        let [start, end] = [segments.start, segments.end].map(|segment| label_at(segment * SLOTS));
        let is_after_vacant = self.index().vacant.contains(&segments.start.wrapping_sub(1));
        let first = if is_after_vacant { start.div_ceil(HUGE_PAGE) } else { start / HUGE_PAGE };
        let _guard = self.punching.read();
        // Backwards, since the put that has the previous segment is probably making the first.
        for number in (first..end.div_ceil(HUGE_PAGE)).rev() {
            let _ = self.writer.make_huge(number * HUGE_PAGE);
        }
    }

    /// `grow` must count one more segment as used, or say that there is no room.
    pub fn put(&self, keys: &[Key], data: &[u8], grow: impl Fn() -> bool) -> Result<()> {
        let (mut slots, added) = self.take_slots(keys.len(), grow)?;
        if !added.is_empty() {
            self.make_huge(added);
        }
        let labels: Vec<_> = keys
            .iter()
            .map(|key| [key.page.wrapping_add(1), key.version].map(u64::to_le_bytes))
            .collect();
        let written = adjacent(&slots, SLOTS).try_for_each(|(first, run)| {
            self.writer.write(page_at(first), &data[run.start * PAGE..run.end * PAGE])
        });
        let written = written.and_then(|()| {
            runs(&slots).try_for_each(|(first, run)| {
                self.writer.write(label_at(first), labels[run].as_flattened().as_flattened())
            })
        });
        let index = &mut *self.index_mut();
        if written.is_ok() {
            // A repeated put replaces its first attempt.
            slots = keys
                .iter()
                .zip(slots)
                .filter_map(|(&key, slot)| index.slots.insert(key, slot))
                .collect();
        }
        written.and(self.release(index, slots)).map_err(store_error)
    }

    pub fn get(&self, keys: &[Key], data: &mut [u8]) -> Result<()> {
        let index = self.index();
        let slots: Vec<_> = keys.iter().map_while(|key| index.slots.get(key).copied()).collect();
        if slots.len() < keys.len() {
            let missing = keys.iter().filter(|key| !index.slots.contains_key(key));
            return Err(Error::Missing(missing.map(|key| key.page).collect()));
        }
        let read = runs(&slots).try_for_each(|(first, run)| {
            self.file.read_exact_at(&mut data[run.start * PAGE..run.end * PAGE], page_at(first))
        });
        read.map_err(store_error)
    }

    /// Frees the slots that `choose` takes out of the index.
    pub fn remove(
        &self,
        choose: impl FnOnce(&mut FxHashMap<Key, usize>) -> Vec<usize>,
    ) -> Result<()> {
        let index = &mut *self.index_mut();
        let slots = choose(&mut index.slots);
        self.release(index, slots).map_err(store_error)
    }
}
