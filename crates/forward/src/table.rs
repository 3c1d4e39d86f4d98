//! The tool's forwarded descriptors and mappings, and whether each descriptor is readable.
//!
//! On the host, a forwarded descriptor is an eventfd, so epoll, poll and select can wait on it
//! along with all other descriptors. The event thread makes it readable when the guest reports a
//! wake-up. It is reset before each wait if its ring has been drained.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
use std::sync::{Arc, Mutex};

use rustix::io::Errno;
use rustix::thread::futex;
use yagura_guest_ram::Window;
use yagura_wire::mirror::{PERF_HEAD, PERF_TAIL};
use yagura_wire::session::{Kind, Map, Object, Shape, Watch};
use yagura_wire::tables::bpf::map_type;

use crate::host_copy::View;
use crate::owners::{Owner, ShimFd, set_owner};
use crate::{Args, Result};

/// A futex that is incremented whenever a guest file becomes readable.
pub static FILE_WAKES: AtomicU32 = AtomicU32::new(0);

/// Identifies one open file description in the guest.
pub type Token = u64;

/// What has been read from a guest file beyond the tool's offset.
#[derive(Default)]
pub struct ReadAhead {
    pub buffer: Vec<u8>,
    /// How much of the buffer the tool has read.
    pub taken: usize,
    /// How much to read next, if the last read filled its buffer. Otherwise zero.
    pub window: usize,
}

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
    consumed: Option<usize>,
    produced: Option<usize>,
    ring_bytes: usize,
    /// Whether it has ever been mapped.
    pub is_mapped: bool,
    /// For /proc, whether the sandbox's own processes have been listed.
    pub has_listed_host: bool,
    pub read_ahead: Option<Arc<Mutex<ReadAhead>>>,
    fds: Vec<i32>,
    watched: bool,
    readable: bool,
}

fn load(position: usize) -> u64 {
    // SAFETY: a description's positions are aligned and mapped; `Table::remove_range` forgets them
    // before they are unmapped.
    unsafe { AtomicU64::from_ptr(position as _) }.load(Ordering::Relaxed)
}

impl Description {
    pub fn new(object: Object, path: Vec<u8>, flags: i32) -> Self {
        let is_read_only = flags & libc::O_ACCMODE == libc::O_RDONLY;
        let read_ahead = (object.can_read_ahead && is_read_only).then(Arc::default);
        Self { object, path, flags, read_ahead, ..Self::default() }
    }

    pub fn is_ring_buffer(&self) -> bool {
        self.object.kind() == Kind::Map && self.object.subtype == map_type::RINGBUF
    }

    fn is_ring(&self) -> bool {
        self.is_ring_buffer() || self.produced.is_some()
    }

    fn can_wake(&self) -> bool {
        self.is_ring() || self.object.kind() == Kind::File
    }

    /// For a mapped ring, whether it holds records.
    fn has_records(&self) -> Option<bool> {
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
    /// While the tool sees the guest's own pages, how many VMAs they take up. Otherwise zero.
    pub vma_count: usize,
    /// An arena has none.
    view: Option<View>,
    /// What was mapped, and the call that would map it again in a forked child.
    origin: Option<(Token, Args)>,
}

#[derive(Default)]
pub struct Table {
    fds: BTreeMap<i32, Token>,
    descriptions: BTreeMap<Token, Description>,
    pub mappings: Vec<Mapping>,
    /// With the generation of the attachment that it came with.
    ram: Option<(u64, ShimFd)>,
    /// The shim's own mappings of guest memory: the queues, and the source pages of copies.
    pub shim_windows: BTreeMap<u64, Window>,
    /// Whether the tool waits on descriptors at all. Until then, wake-ups would be wasted.
    pub tool_waits: bool,
    is_lost: bool,
    last_id: u64,
}

impl Table {
    /// Returns an id that no description or mapping has had.
    pub fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn is_empty(&self) -> bool {
        self.fds.is_empty() && self.mappings.is_empty()
    }

    pub fn set_ram_file(&mut self, generation: u64, file: Option<ShimFd>) {
        self.ram = file.map(|file| (generation, file));
    }

    /// Fails if the attachment with this generation has no RAM file, or has had to release it.
    pub fn ram_file(&self, generation: u64) -> Result<BorrowedFd<'_>> {
        let ram = self.ram.as_ref().filter(|ram| ram.0 == generation);
        ram.map(|(_, file)| file.as_fd()).ok_or(Errno::NOLINK)
    }

    /// # Safety
    ///
    /// Nothing may point into the window any more.
    pub unsafe fn unmap_shim_window(&mut self, id: u64) {
        if let Some(window) = self.shim_windows.remove(&id) {
            // SAFETY: passed on to the caller.
            let _ = unsafe { rustix::mm::munmap(window.start as *mut _, window.len) };
        }
    }

    /// Records a new mapping at `tool`.
    pub fn add_mapping(&mut self, map: &Map, tool: Window, view: Option<View>) {
        let flags = u64::from(map.flags) | libc::MAP_FIXED as u64;
        let again = [tool.start as u64, map.len, map.prot.into(), flags, 0, map.offset];
        // The kernel does not let a child inherit a perf buffer either.
        let token = self.token(map.fd).filter(|_| map.shape() != Shape::PerfRing);
        let origin = token.map(|token| (token, again));
        self.mappings.push(Mapping { id: map.id, pieces: vec![tool], vma_count: 0, view, origin });
        let Some(description) = self.get(map.fd) else { return };
        description.is_mapped = true;
        match map.shape() {
            Shape::PerfRing => {
                description.produced = Some(tool.start + PERF_HEAD);
                description.consumed = Some(tool.start + PERF_TAIL);
                description.ring_bytes = tool.len - yagura_wire::PAGE;
            }
            _ if !description.is_ring_buffer() => {}
            Shape::Ring => {
                description.produced = Some(tool.start);
                description.ring_bytes = description.object.max_entries as usize;
            }
            Shape::Plain if map.offset == 0 => description.consumed = Some(tool.start),
            Shape::Plain | Shape::UserRing => {}
        }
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
                Watch { fd: description.fds[0], token, is_ring: description.is_ring() }
            })
            .collect()
    }

    pub fn watched_tokens(&self) -> Vec<Token> {
        self.descriptions.iter().filter(|(_, it)| it.watched).map(|(&token, _)| token).collect()
    }

    /// A ring that is not mapped cannot be read, so its wake-ups can wait.
    fn watched_rings(&mut self) -> impl Iterator<Item = &mut Description> {
        self.descriptions.values_mut().filter(|it| it.watched && it.has_records().is_some())
    }

    /// Whether there are rings, and all are too large to overflow between two polls.
    pub fn can_poll_rings(&mut self) -> bool {
        let can_poll = |ring: &mut Description| ring.ring_bytes >= 64 << 10;
        self.watched_rings().map(can_poll).reduce(|all, one| all && one) == Some(true)
    }

    /// Makes every ring that has records readable. The result changes when a ring gets new ones.
    pub fn wake_rings_with_records(&mut self) -> u64 {
        self.watched_rings().fold(0, |sum, ring| {
            if ring.has_records() == Some(true) {
                ring.set_readable(true);
            }
            ring.produced.map_or(0, load).wrapping_add(sum)
        })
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
        if !self.is_lost {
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

    /// Whether the tool's writes to any of a range would not reach the guest by way of a copy.
    pub fn has_read_only_pages(&self, range: Window) -> bool {
        let is_read_only = |mapping: &&Mapping| {
            mapping.vma_count > 0 || mapping.view.is_some_and(|view| !view.writable)
        };
        let mut pieces = self.mappings.iter().filter(is_read_only).flat_map(|it| &it.pieces);
        pieces.any(|piece| piece.start < range.end() && range.start < piece.end())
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

    /// Replaces every mapping of guest memory with a copy.
    pub fn release_guest_memory(&mut self) {
        for mapping in self.mappings.iter_mut().filter(|mapping| mapping.vma_count > 0) {
            let whole = mapping.view.filter(|view| mapping.pieces == [view.tool]);
            let has_taken_over = whole.is_some_and(|view| {
                let ring =
                    self.descriptions.values().find(|it| it.produced == Some(view.tool.start));
                // SAFETY: `remove_range` removes whatever the tool unmaps, before the copy is dropped.
                unsafe { view.take_over(ring.and_then(|ring| ring.consumed).map(load)) }.is_ok()
            });
            if !has_taken_over {
                // SAFETY: as above.
                mapping.pieces.iter().for_each(|piece| unsafe { piece.detach() });
            }
            mapping.vma_count = 0;
        }
        // SAFETY: a window is removed from the table when it is unmapped.
        self.shim_windows.values().for_each(|window| unsafe { window.detach() });
        self.ram = None;
    }

    pub fn end_all_waits(&mut self) {
        self.is_lost = true;
        self.descriptions.values_mut().for_each(|description| description.set_readable(true));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mapping_lives_until_its_last_piece_is_unmapped() {
        let window = |start, len| Window { start, len };
        let mut table = Table::default();
        table.add_mapping(&Map::default(), window(100, 30), None);
        assert!(table.remove_range(window(110, 10)).is_empty());
        assert_eq!(table.mappings[0].pieces, [window(100, 10), window(120, 10)]);
        assert!(!table.overlaps(window(110, 10)) && table.overlaps(window(110, 11)));
        assert_eq!(table.remove_range(window(0, 200)).len(), 1);
    }
}
