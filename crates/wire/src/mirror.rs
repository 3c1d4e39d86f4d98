//! Keeping two copies of a mapping in sync, where the pages themselves cannot be shared.

use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::PAGE;
use crate::session::{Changes, Shape, Span};

/// The offsets of `data_head` and `data_tail` in a perf buffer's control page.
pub const PERF_HEAD: usize = 1024;
pub const PERF_TAIL: usize = 1032;
/// How much of that page is in use.
pub const PERF_CONTROL: usize = 1088;

/// A change lay outside its mapping.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a change lies outside its mapping")]
pub struct OutOfBounds;

/// Memory that another process or the kernel reads and writes concurrently.
pub struct SharedMemory {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the memory is not tied to a thread, and is only accessed by atomics and raw copies.
unsafe impl Send for SharedMemory {}

impl SharedMemory {
    /// # Safety
    ///
    /// `start` must be aligned to 8 and stay readable for `len` bytes while this value is used, and
    /// writable too if [`Mirror::apply`] is called. No Rust reference may point into it.
    pub unsafe fn new(start: NonNull<u8>, len: usize) -> Self {
        Self { start, len }
    }

    #[expect(clippy::len_without_is_empty, reason = "a mapping is never empty")]
    pub fn len(&self) -> usize {
        self.len
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8) && offset + 8 <= self.len);
        // SAFETY: aligned and in bounds, by the assertion and the contract of `new`.
        unsafe { AtomicU64::from_ptr(self.start.as_ptr().add(offset).cast()) }
    }

    /// The aligned word at `offset`; later reads are not moved before it.
    pub fn load(&self, offset: usize) -> u64 {
        // Only a relaxed load is defined on read-only memory.
        let value = self.word(offset).load(Ordering::Relaxed);
        std::sync::atomic::fence(Ordering::Acquire);
        value
    }

    /// Adds to the aligned word at `offset`. The memory must be writable.
    pub fn add(&self, offset: usize, amount: u64) -> Result<(), OutOfBounds> {
        if offset + 8 > self.len {
            return Err(OutOfBounds);
        }
        self.word(offset).fetch_add(amount, Ordering::SeqCst);
        Ok(())
    }

    /// Compares the start of the memory with `known`. For each word that differs, calls `visit` with
    /// its index, its value and its entry in `known`. Stops and returns false if `visit` does.
    fn compare(
        &self,
        known: &mut [u64],
        mut visit: impl FnMut(usize, u64, &mut u64) -> bool,
    ) -> bool {
        const CHUNK: usize = 128;
        assert!(size_of_val(known) <= self.len);
        known.chunks_mut(CHUNK).zip((0..).step_by(CHUNK)).all(|(chunk, first)| {
            // SAFETY: in bounds, by the assertion. A change meanwhile is found the next time.
            let is_same = unsafe {
                libc::memcmp(
                    self.start.as_ptr().add(first * 8).cast(),
                    chunk.as_ptr().cast(),
                    size_of_val(chunk),
                ) == 0
            };
            is_same
                || chunk.iter_mut().zip(first..).all(|(known, index)| {
                    let value = self.load(index * 8);
                    value == *known || visit(index, value, known)
                })
        })
    }

    /// Overwrites some bytes. The memory must be writable.
    pub fn write(&self, offset: u64, data: &[u8]) -> Result<(), OutOfBounds> {
        if offset.checked_add(data.len() as u64).ok_or(OutOfBounds)? > self.len as u64 {
            return Err(OutOfBounds);
        }
        // SAFETY: in bounds, as just checked, and writable by the contract of `new`.
        unsafe {
            let to = self.start.as_ptr().add(offset as usize);
            ptr::copy_nonoverlapping(data.as_ptr(), to, data.len());
        }
        Ok(())
    }

    /// The size of the data of a ring, which follows its first page.
    pub fn ring_size(&self) -> u64 {
        (self.len - PAGE) as u64
    }

    /// The header of the record at a ring position.
    pub fn header(&self, position: u64) -> u64 {
        self.load(PAGE + (position % self.ring_size()) as usize / 8 * 8)
    }

    /// Where the data between two ring positions lies, at most one full ring: offsets and lengths.
    pub fn ring_ranges(&self, from: u64, to: u64) -> impl Iterator<Item = (usize, usize)> + use<> {
        let size = self.ring_size();
        let len = to.wrapping_sub(from).min(size);
        let at = to.wrapping_sub(len).checked_rem(size).unwrap_or(0);
        let parts = [(at, len.min(size - at)), (0, len.saturating_sub(size - at))];
        let parts = parts.into_iter().filter(|&(_, len)| len > 0);
        parts.map(|(at, len)| (PAGE + at as usize, len as usize))
    }

    /// For a ring buffer, the position after the last complete record that starts in `from..to`.
    pub fn end_of_committed(&self, from: u64, to: u64) -> u64 {
        const BUSY: u32 = 1 << 31;
        const DISCARDED: u32 = 1 << 30;
        let (mut end, to) = (from, to.min(from.saturating_add(self.ring_size())));
        while end < to {
            let len = self.header(end) as u32;
            if len & BUSY != 0 {
                break;
            }
            end = end.saturating_add((u64::from(len & !DISCARDED) + 8).next_multiple_of(8));
        }
        end
    }

    /// A copy of some bytes.
    pub fn span(&self, offset: usize, len: usize) -> Span {
        assert!(offset + len <= self.len);
        let mut data = vec![0; len];
        // SAFETY: in bounds, by the assertion.
        unsafe {
            ptr::copy_nonoverlapping(self.start.as_ptr().add(offset), data.as_mut_ptr(), len);
        }
        Span { offset: offset as u64, data }
    }
}

/// One side's copy of a mapping, with a shadow: the peer's last known values of the tracked words.
///
/// Words that differ from the shadow are sent, and the difference is added to the peer's word. So each
/// side may write its own variables, even within one word, and a counter that one side resets loses
/// nothing that the other has counted meanwhile.
pub struct Mirror {
    pub memory: SharedMemory,
    shadow: Vec<u64>,
    /// The peer's values of the words from this index on are not known.
    known_words: usize,
}

impl Mirror {
    /// The peer's copy is assumed to start as zeros. Of a ring, only the positions are
    /// tracked; its data travels in spans.
    pub fn new(memory: SharedMemory, shape: Shape) -> Self {
        let tracked = match shape {
            Shape::Plain => memory.len,
            Shape::Ring | Shape::UserRing => 8,
            Shape::PerfRing => PERF_CONTROL,
        };
        Self { memory, shadow: vec![0; tracked / 8], known_words: usize::MAX }
    }

    /// The peer's last known value of a tracked word.
    pub fn peer_value(&self, offset: usize) -> u64 {
        self.shadow[offset / 8]
    }

    /// Makes every tracked word be reported again, because the peer's copy is out of date.
    pub fn forget_peer_values(&mut self) {
        self.known_words = 0;
    }

    /// Takes the memory's contents for the peer's.
    pub fn assume_in_sync(&mut self) {
        self.memory.compare(&mut self.shadow, |_, value, known| {
            *known = value;
            true
        });
    }

    /// Records that a tracked word is `value`, if that differs from the shadow. Words must be
    /// reported in ascending order.
    pub fn report(&mut self, offset: usize, value: u64, changes: &mut Changes) {
        let mut differing = std::mem::replace(&mut self.shadow[offset / 8], value) ^ value;
        if offset / 8 >= self.known_words {
            (differing, self.known_words) = (u64::MAX, offset / 8 + 1);
        }
        if differing != 0 {
            let bytes = differing.to_le_bytes();
            changes.index.push((offset / 8) as u32);
            changes.value.push(value);
            changes.mask.push((0..8).fold(0, |mask, i| mask | u8::from(bytes[i] != 0) << i));
        }
    }

    /// Records up to `limit` changed words. Returns whether there may be more.
    pub fn collect(&mut self, limit: usize, changes: &mut Changes) -> bool {
        for offset in (0..self.shadow.len() * 8).step_by(8) {
            let value = self.memory.load(offset);
            if value != self.peer_value(offset) || offset / 8 >= self.known_words {
                if changes.index.len() >= limit {
                    return true;
                }
                self.report(offset, value, changes);
            }
        }
        false
    }

    /// Sets how much of the memory is tracked, to leave out padding.
    pub fn track(&mut self, bytes: usize) {
        self.shadow.resize(bytes.min(self.memory.len).div_ceil(8), 0);
    }

    pub fn tracked_bytes(&self) -> usize {
        size_of_val(&*self.shadow)
    }

    pub fn has_changes(&mut self) -> bool {
        !self.memory.compare(&mut self.shadow, |_, _, _| false)
    }

    /// Like [`Self::collect`], for a side that keeps no shadow.
    pub fn collect_additions(&mut self, limit: usize, changes: &mut Changes) -> bool {
        !self.memory.compare(&mut self.shadow, |index, value, known| {
            if changes.index.len() >= limit {
                return false;
            }
            changes.index.push(index as u32);
            changes.added.push(value.wrapping_sub(std::mem::replace(known, value)));
            true
        })
    }

    /// Applies the peer's changes by reading its memory directly. All of our changes must already
    /// have been applied there. Returns whether there were any.
    pub fn pull_from(&mut self, other: &SharedMemory) -> bool {
        let mut has_changed = false;
        other.compare(&mut self.shadow, |index, value, known| {
            has_changed = true;
            self.memory.add(index * 8, value.wrapping_sub(std::mem::replace(known, value))).is_ok()
        });
        has_changed
    }

    /// For a ring buffer that the peer consumes, records about `budget` bytes from `sent` on.
    /// The producer's position stops before a record that is still being written. Returns whether more is waiting.
    pub fn collect_ring(&mut self, sent: &mut u64, budget: u64, changes: &mut Changes) -> bool {
        let produced = self.memory.load(0);
        let end = self.memory.end_of_committed(*sent, produced.min(sent.saturating_add(budget)));
        let end = end.min(produced.max(*sent));
        let more = end - *sent >= budget;
        self.copy(std::mem::replace(sent, end), end, changes);
        self.report(0, end, changes);
        more
    }

    /// Copies the data between two ring positions, at most one full ring.
    pub fn copy(&self, from: u64, to: u64, changes: &mut Changes) {
        let ranges = self.memory.ring_ranges(from, to);
        changes.spans.extend(ranges.map(|(offset, len)| self.memory.span(offset, len)));
    }

    /// Applies the peer's changes.
    pub fn apply(&mut self, changes: &Changes) -> Result<(), OutOfBounds> {
        for Span { offset, data } in &changes.spans {
            self.memory.write(*offset, data)?;
        }
        for ((&index, &value), &mask) in changes.index.iter().zip(&changes.value).zip(&changes.mask)
        {
            let mask = u64::from_le_bytes(std::array::from_fn(|i| (mask >> i & 1) * 0xff));
            let known = self.shadow.get_mut(index as usize).ok_or(OutOfBounds)?;
            let new = *known & !mask | value & mask;
            self.memory.add(index as usize * 8, new.wrapping_sub(std::mem::replace(known, new)))?;
        }
        Ok(())
    }
}

impl Changes {
    /// An empty set of changes for mapping `id`.
    pub fn for_mapping(id: u64) -> Self {
        Self { id, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.spans.is_empty() && self.index.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mirror() -> Mirror {
        let start = NonNull::from(Box::leak(Box::new([0u64; 4]))).cast();
        // SAFETY: leaked, aligned and 32 bytes long.
        Mirror::new(unsafe { SharedMemory::new(start, 32) }, Shape::Plain)
    }

    fn send(from: &mut Mirror, to: &mut Mirror) -> usize {
        let mut changes = Changes::default();
        from.collect(usize::MAX, &mut changes);
        to.apply(&changes).unwrap();
        changes.index.len()
    }

    #[test]
    fn writes_to_different_bytes_of_one_word_are_both_kept() {
        let (mut host, mut guest) = (mirror(), mirror());
        host.memory.word(8).store(0x0000_0000_0000_0007, Ordering::Relaxed);
        guest.memory.word(8).store(0x0000_0009_0000_0000, Ordering::Relaxed);
        assert_eq!((send(&mut host, &mut guest), send(&mut guest, &mut host)), (1, 1));
        assert_eq!(host.memory.load(8), 0x0000_0009_0000_0007);
        assert_eq!(guest.memory.load(8), 0x0000_0009_0000_0007);
        assert_eq!((send(&mut host, &mut guest), send(&mut guest, &mut host)), (0, 0));
    }

    #[test]
    fn resetting_a_counter_loses_nothing_that_was_counted_meanwhile() {
        for is_read_directly in [false, true] {
            let (mut host, mut guest) = (mirror(), mirror());
            let mut exchange = |host: &mut Mirror, count| {
                guest.memory.add(0, count).unwrap();
                if !is_read_directly {
                    send(host, &mut guest);
                    send(&mut guest, host);
                    return;
                }
                let mut changes = Changes::default();
                host.collect_additions(usize::MAX, &mut changes);
                changes.added.iter().for_each(|&amount| guest.memory.add(0, amount).unwrap());
                host.pull_from(&guest.memory);
            };
            exchange(&mut host, 255);
            assert_eq!(host.memory.word(0).swap(0, Ordering::Relaxed), 255);
            exchange(&mut host, 2);
            assert_eq!([host.memory.load(0), guest.memory.load(0)], [2, 2]);
        }
    }

    #[test]
    fn a_copy_that_is_out_of_date_catches_up_and_keeps_its_own_writes() {
        let (mut host, mut guest) = (mirror(), mirror());
        host.memory.add(0, 0x0105).and(host.memory.add(16, 9)).unwrap();
        host.assume_in_sync();
        host.memory.add(8, 7).and(guest.memory.add(0, 0x0200)).unwrap();
        guest.forget_peer_values();
        assert_eq!((send(&mut guest, &mut host), send(&mut guest, &mut host)), (4, 0));
        assert_eq!([0, 8, 16].map(|at| host.memory.load(at)), [0x0200, 7, 0]);
        assert_eq!((send(&mut host, &mut guest), guest.memory.load(8)), (1, 7));
    }

    #[test]
    fn changes_outside_the_mapping_are_refused() {
        for offset in [31, u64::MAX] {
            let spans = vec![Span { offset, data: vec![1, 2] }];
            assert_eq!(
                mirror().apply(&Changes { spans, ..Changes::for_mapping(0) }),
                Err(OutOfBounds)
            );
        }
        let word =
            Changes { index: vec![4], value: vec![1], mask: vec![1], ..Changes::for_mapping(0) };
        assert_eq!(mirror().apply(&word), Err(OutOfBounds));
    }
}
