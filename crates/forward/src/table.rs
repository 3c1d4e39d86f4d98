//! The tool's forwarded descriptors and mappings, and whether each descriptor is readable.
//!
//! On the host, a forwarded descriptor is an eventfd, so epoll, poll and select can wait on it
//! along with all other descriptors. The event thread makes it readable when the guest reports a
//! wake-up. It is reset before each wait if its ring has been drained.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

use rustix::thread::futex;
use yagura_guest_ram::Window;
use yagura_wire::mirror::{PERF_HEAD, PERF_TAIL};
use yagura_wire::session::{Kind, Object, Watch};
use yagura_wire::tables::bpf::map_type;

use crate::Args;
use crate::owners::{Owner, ShimFd, set_owner};

/// A futex that is incremented whenever a guest file becomes readable.
pub static FILE_WAKES: AtomicU32 = AtomicU32::new(0);

/// Identifies one open file description in the guest.
pub type Token = u64;

/// An open file description, which one or more descriptors refer to.
#[derive(Default)]
pub struct Description {
    pub object: Object,
    /// For a file, its path in the guest.
    pub path: Vec<u8>,
    /// For a file, as F_GETFL gives them.
    pub flags: i32,
    /// For a socket, how long a receive waits.
    pub timeout: Option<rustix::time::Timespec>,
    /// The addresses of a mapped ring's positions.
    pub consumed: Option<usize>,
    pub produced: Option<usize>,
    fds: Vec<i32>,
    watched: bool,
    readable: bool,
}

impl Description {
    pub fn new(object: Object, path: Vec<u8>, flags: i32) -> Self {
        Self { object, path, flags, ..Self::default() }
    }

    pub fn is_ring_buffer(&self) -> bool {
        self.object.kind() == Kind::Map && self.object.subtype == map_type::RINGBUF
    }

    pub fn set_perf_ring(&mut self, start: usize) {
        (self.produced, self.consumed) = (Some(start + PERF_HEAD), Some(start + PERF_TAIL));
    }

    fn can_wake(&self) -> bool {
        self.is_ring_buffer() || self.produced.is_some() || self.object.kind() == Kind::File
    }

    /// For a mapped ring, whether it holds records.
    fn has_records(&self) -> Option<bool> {
        // SAFETY: both addresses are aligned and mapped; `Table::remove_range` forgets them before
        // they are unmapped.
        let load = |at: usize| unsafe { AtomicU64::from_ptr(at as _) }.load(Ordering::Relaxed);
        // The guest sends a wake-up only if it sees our latest position, so that store must be
        // visible first.
        fence(Ordering::SeqCst);
        Some(load(self.consumed?) != load(self.produced?))
    }

    pub fn is_readable(&self) -> bool {
        self.readable
    }

    fn set_readable(&mut self, readable: bool) {
        // SAFETY: a descriptor stays open for as long as it is in `fds`.
        let fd = unsafe { BorrowedFd::borrow_raw(self.fds[0]) };
        if readable {
            let _ = rustix::io::write(fd, &1u64.to_ne_bytes());
            if self.object.kind() == Kind::File {
                FILE_WAKES.fetch_add(1, Ordering::SeqCst);
                let _ = futex::wake(&FILE_WAKES, futex::Flags::PRIVATE, i32::MAX as u32);
            }
        } else if self.readable {
            let _ = rustix::io::read(fd, &mut [0; 8]);
        }
        self.readable = readable;
    }

    /// Forgets a file's readiness, so that the guest is asked again before the next wait.
    pub fn reset_readiness(&mut self) {
        if self.object.kind() == Kind::File {
            self.set_readable(false);
            self.watched = false;
        }
    }

    /// Updates the eventfd to match the ring. A perf buffer becomes readable only on a wake-up,
    /// because the tool may have asked for batched wake-ups.
    fn refresh(&mut self) {
        if self.readable && self.has_records() == Some(false) {
            self.set_readable(false);
        }
        if !self.readable && self.is_ring_buffer() && self.has_records() == Some(true) {
            self.set_readable(true);
        }
    }
}

/// The parts of one mmap() that are still mapped.
pub struct Mapping {
    pub id: u64,
    pub pieces: Vec<Window>,
    /// For guest RAM, how many VMAs it takes up; zero for a copy.
    pub vma_count: usize,
    /// What was mapped, and the call that would map it again in a forked child.
    pub origin: Option<(Token, Args)>,
}

#[derive(Default)]
pub struct Table {
    fds: BTreeMap<i32, Token>,
    descriptions: BTreeMap<Token, Description>,
    pub mappings: Vec<Mapping>,
    pub ram: Option<ShimFd>,
    /// The shim's own mappings of guest memory: the queue, and the source pages of each copy.
    pub shim_windows: BTreeMap<u64, Window>,
    /// Whether the tool waits on descriptors at all. Until then, wake-ups would be wasted.
    pub tool_waits: bool,
    is_released: bool,
    last_id: u64,
}

impl Table {
    /// Returns an id that no description or mapping has had. Zero is the queue's.
    pub fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn is_empty(&self) -> bool {
        self.fds.is_empty() && self.mappings.is_empty()
    }

    pub fn get(&mut self, fd: i32) -> Option<&mut Description> {
        self.descriptions.get_mut(self.fds.get(&fd)?)
    }

    pub fn fds(&self) -> impl Iterator<Item = i32> {
        self.fds.keys().copied()
    }

    pub fn token(&self, fd: i32) -> Option<Token> {
        self.fds.get(&fd).copied()
    }

    /// The mmap() calls that recreate each mapping that is still whole and whose descriptor is
    /// open.
    pub fn remap_calls(&self) -> Vec<Args> {
        let origin = |mapping: &Mapping| {
            let ((token, mut args), [window]) = (mapping.origin?, &mapping.pieces[..]) else {
                return None;
            };
            args[4] = self.descriptions.get(&token)?.fds[0] as u64;
            ((window.start as u64, window.len as u64) == (args[0], args[1])).then_some(args)
        };
        self.mappings.iter().filter_map(origin).collect()
    }

    pub fn insert(&mut self, fd: i32, description: Description) {
        let token = self.next_id();
        self.descriptions.insert(token, description);
        self.bind(fd, token);
    }

    /// Records that `to` is a duplicate of `from`.
    pub fn alias(&mut self, from: i32, to: i32) {
        if let Some(&token) = self.fds.get(&from) {
            self.bind(to, token);
        }
    }

    fn bind(&mut self, fd: i32, token: Token) {
        self.remove(fd);
        if let Some(description) = self.descriptions.get_mut(&token) {
            description.fds.push(fd);
            self.fds.insert(fd, token);
            set_owner(fd, Owner::Guest);
        }
    }

    /// Forgets a descriptor. Returns whether it was known.
    pub fn remove(&mut self, fd: i32) -> bool {
        set_owner(fd, Owner::Tool);
        let Some(token) = self.fds.remove(&fd) else { return false };
        if let Some(description) = self.descriptions.get_mut(&token) {
            description.fds.retain(|&other| other != fd);
            if description.fds.is_empty() {
                self.descriptions.remove(&token);
            }
        }
        true
    }

    /// Returns the watches that have not been requested from the guest yet: all of them, or just
    /// the one for `only`.
    pub fn take_unwatched(&mut self, only: Option<i32>) -> Vec<Watch> {
        let wanted = |description: &Description| {
            !description.watched
                && description.can_wake()
                && only.is_none_or(|fd| description.fds.contains(&fd))
        };
        let unwatched = self.descriptions.iter_mut().filter(|(_, description)| wanted(description));
        unwatched
            .map(|(&token, description)| {
                description.watched = true;
                Watch { fd: description.fds[0], token }
            })
            .collect()
    }

    /// Handles a wake-up from the guest. `is_speculative` means only that one could have been
    /// missed.
    pub fn wake(&mut self, token: Token, is_speculative: bool) {
        if let Some(description) = self.descriptions.get_mut(&token)
            && description.has_records().unwrap_or(!is_speculative)
        {
            description.set_readable(true);
        }
    }

    pub fn refresh(&mut self) {
        if !self.is_released {
            self.descriptions.values_mut().for_each(Description::refresh);
        }
    }

    /// Whether the tool could be waiting for something in the guest.
    pub fn has_wake_sources(&self) -> bool {
        self.descriptions.values().any(Description::can_wake)
    }

    pub fn overlaps(&self, range: Window) -> bool {
        let mut pieces = self.mappings.iter().flat_map(|mapping| &mapping.pieces);
        pieces.any(|piece| piece.start < range.end() && range.start < piece.end())
    }

    /// Whether any of a range is the guest's own memory, as opposed to a copy.
    pub fn has_guest_pages(&self, range: Window) -> bool {
        let shared = self.mappings.iter().filter(|mapping| mapping.vma_count > 0);
        shared
            .flat_map(|mapping| &mapping.pieces)
            .any(|piece| piece.start < range.end() && range.start < piece.end())
    }

    /// Forgets a range that is about to be unmapped. Returns the mappings that it removes entirely.
    pub fn remove_range(&mut self, range: Window) -> Vec<Mapping> {
        for description in self.descriptions.values_mut() {
            for position in [&mut description.consumed, &mut description.produced] {
                position.take_if(|at| (range.start..range.end()).contains(at));
            }
        }
        let remains = |piece: &Window| {
            let before = (piece.start, piece.end().min(range.start));
            let after = (piece.start.max(range.end()), piece.end());
            let parts = [before, after].into_iter().filter(|(start, end)| start < end);
            parts.map(|(start, end)| Window { start, len: end - start })
        };
        for mapping in &mut self.mappings {
            mapping.pieces = mapping.pieces.iter().flat_map(remains).collect();
        }
        self.mappings.extract_if(.., |mapping| mapping.pieces.is_empty()).collect()
    }

    /// Releases all guest memory, and ends every wait.
    pub fn release_guest_memory(&mut self) {
        let shared = self.mappings.iter().filter(|mapping| mapping.vma_count > 0);
        for window in shared.flat_map(|mapping| &mapping.pieces).chain(self.shim_windows.values()) {
            // SAFETY: `remove_range` removes whatever the tool unmaps.
            unsafe { window.detach() };
        }
        let is_detached = |at: usize| {
            let mut pieces = self
                .mappings
                .iter()
                .filter(|mapping| mapping.vma_count > 0)
                .flat_map(|mapping| &mapping.pieces);
            pieces.any(|piece| (piece.start..piece.end()).contains(&at))
        };
        for ring in self.descriptions.values().filter(|description| description.is_ring_buffer()) {
            if let Some(positions) = ring.consumed.zip(ring.produced.filter(|&at| is_detached(at)))
            {
                // SAFETY: both are aligned and mapped, and a detached window is writable.
                let [consumed, produced] =
                    <[usize; 2]>::from(positions).map(|at| unsafe { AtomicU64::from_ptr(at as _) });
                // The guest has reused the page, and the tool must not mistake its contents for
                // records.
                let position = consumed.load(Ordering::Relaxed);
                if produced.load(Ordering::Relaxed).wrapping_sub(position)
                    > ring.object.max_entries.into()
                {
                    produced.store(position, Ordering::Relaxed);
                }
            }
        }
        (self.ram, self.is_released) = (None, true);
        self.descriptions.values_mut().for_each(|description| description.set_readable(true));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mapping_lives_until_its_last_piece_is_unmapped() {
        let window = |start, len| Window { start, len };
        let mapping = Mapping { id: 1, pieces: vec![window(100, 30)], vma_count: 1, origin: None };
        let mut table = Table { mappings: vec![mapping], ..Table::default() };
        assert!(table.remove_range(window(110, 10)).is_empty());
        assert_eq!(table.mappings[0].pieces, [window(100, 10), window(120, 10)]);
        assert!(!table.overlaps(window(110, 10)) && table.overlaps(window(110, 11)));
        assert_eq!(table.remove_range(window(0, 200)).len(), 1);
    }
}
