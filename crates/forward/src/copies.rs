//! The host copies of a session's mappings, and where each gets the guest's writes from.
//!
//! The tool's writes are sent to the worker and applied there, so none can land in a page that the
//! guest has reused. The guest's writes come from a [`Source`], which can change when the session is
//! resumed.

use std::collections::BTreeMap;
use std::ptr::NonNull;

use yagura_wire::mirror::{Mirror, OutOfBounds, PERF_CONTROL, PERF_HEAD, PERF_TAIL, SharedMemory};
use yagura_wire::session::{Changes, Map, Object, Shape};
use yagura_wire::tables::bpf::map_type;

use crate::host_copy::{HostCopy, memory_of};
use crate::lease::{Lease, LeaseError};

pub enum Source {
    /// The tool sees the guest's own pages, and writes to none.
    Direct,
    /// The guest's own pages, which the shim has mapped read-only.
    Mapped(SharedMemory),
    /// Pinned pages, which the daemon reads.
    Daemon,
    /// The worker sends the changes.
    Relayed,
}

pub struct MappingCopy {
    /// As it was first sent to the worker.
    pub map: Map,
    object: Object,
    mirror: Mirror,
    source: Source,
    /// The attachment that the source belongs to.
    generation: u64,
    /// Whether the copy has had its first contents.
    pub is_filled: bool,
    /// For a ring that the tool writes to, the position up to which the guest has the data.
    sent: u64,
    pub host: HostCopy,
}

/// How much of a mapping of this map is in use, if it is an array.
pub fn array_bytes(map: &Object) -> Option<usize> {
    let value_bytes = (map.value_size as usize).next_multiple_of(8);
    (map.subtype == map_type::ARRAY).then(|| value_bytes.saturating_mul(map.max_entries as usize))
}

impl MappingCopy {
    pub fn new(map: Map, object: Object, host: HostCopy) -> Self {
        // SAFETY: `host` is kept beside the mirror.
        let mirror = Mirror::new(unsafe { memory_of(host.window()) }, Shape::Ring);
        let (source, generation, sent) = (Source::Direct, 0, 0);
        Self { map, object, mirror, source, generation, is_filled: false, sent, host }
    }

    pub fn is_writable(&self) -> bool {
        self.map.prot as i32 & libc::PROT_WRITE != 0
    }

    fn is_relayed(&self) -> bool {
        matches!(self.source, Source::Relayed)
    }

    /// A ring buffer's consumer page.
    fn is_position(&self) -> bool {
        let is_ring = [map_type::RINGBUF, map_type::USER_RINGBUF].contains(&self.object.subtype);
        is_ring && self.map.shape() == Shape::Plain
    }

    /// Where a ring has its producer's position.
    fn head_offset(&self) -> Option<usize> {
        match self.map.shape() {
            Shape::Ring => Some(0),
            Shape::PerfRing => Some(PERF_HEAD),
            Shape::Plain | Shape::UserRing => None,
        }
    }

    /// The position up to which the copy has a ring's data.
    pub fn head(&self) -> u64 {
        self.head_offset().map_or(0, |offset| self.mirror.memory.load(offset))
    }

    /// Whether the source is out of date. One that only the worker can serve never is.
    pub fn is_stale(&self, generation: u64) -> bool {
        let is_final =
            self.is_relayed() && (self.map.shape() == Shape::UserRing || self.map.arena != 0);
        self.generation != generation && !is_final
    }

    /// `consumed` is the consumer's position in a new ring buffer.
    pub fn set_source(&mut self, source: Source, generation: u64, consumed: u64) {
        let len = self.host.window().len;
        self.mirror.track(match (self.map.shape(), &source) {
            (_, Source::Direct) => 0,
            (Shape::Ring | Shape::UserRing, _) => 8,
            (Shape::PerfRing, _) => PERF_CONTROL,
            (Shape::Plain, Source::Relayed) => len,
            (Shape::Plain, _) if self.is_position() => 8,
            (Shape::Plain, _) => array_bytes(&self.object)
                .map_or(len, |bytes| bytes.saturating_sub(self.map.offset as usize)),
        });
        let is_new_ring = !self.is_filled && self.map.shape() == Shape::Ring;
        if is_new_ring && matches!(source, Source::Daemon) {
            let _ = self.mirror.memory.add(0, consumed);
        }
        if matches!(self.source, Source::Direct) && (self.is_filled || is_new_ring) {
            self.mirror.assume_in_sync();
        }
        (self.source, self.generation) = (source, generation);
    }

    pub fn mark_filled(&mut self) {
        if !std::mem::replace(&mut self.is_filled, true) && self.map.shape() == Shape::UserRing {
            self.sent = self.mirror.memory.load(0);
        }
    }

    /// Whether the tool has consumed an eighth of a ring since the guest last learnt its position.
    fn has_freed_much(&self, offset: usize, ring_bytes: u64) -> bool {
        let position = self.mirror.memory.load(offset);
        position.wrapping_sub(self.mirror.peer_value(offset)) >= (ring_bytes / 8).max(1)
    }

    fn has_writes(&mut self, scope: Scope) -> bool {
        match scope {
            _ if !self.is_writable() => false,
            _ if self.is_relayed() => self.mirror.has_changes(),
            Scope::Urgent { .. } if self.map.shape() == Shape::PerfRing => {
                self.has_freed_much(PERF_TAIL, self.mirror.memory.ring_size())
            }
            Scope::Urgent { polls_rings: true } if self.is_position() => {
                self.has_freed_much(0, self.object.max_entries.into())
            }
            _ => scope.includes(self) && self.mirror.has_changes(),
        }
    }
}

/// Which copies to bring up to date, of those that the worker does not relay.
#[derive(Clone, Copy)]
pub enum Scope {
    All,
    /// Like `All`, but a ring's position is sent only once it frees an eighth of the ring, unless a
    /// wake-up depends on it. Each update costs the guest CPU time.
    Urgent {
        polls_rings: bool,
    },
    ArraysUpTo(usize),
}

impl Scope {
    fn includes(self, copy: &MappingCopy) -> bool {
        match self {
            Self::ArraysUpTo(max_bytes) => {
                copy.object.subtype == map_type::ARRAY && copy.mirror.tracked_bytes() <= max_bytes
            }
            _ => true,
        }
    }
}

#[derive(Default)]
pub struct Copies {
    pub all: BTreeMap<u64, MappingCopy>,
    /// The attachment for which every source was last checked.
    pub generation: u64,
    /// The worker has more data for the copies than fitted in its last response.
    pub has_backlog: bool,
}

impl Copies {
    pub fn any_needs_updates(&self) -> bool {
        self.all.values().any(|copy| !matches!(copy.source, Source::Direct))
    }

    pub fn has_relayed(&self) -> bool {
        self.all.values().any(MappingCopy::is_relayed)
    }

    /// Whether the tool has written to a copy.
    #[inline]
    pub fn has_writes(&mut self, scope: Scope) -> bool {
        self.all.values_mut().any(|copy| copy.has_writes(scope))
    }

    /// Returns the tool's writes since the last call, and whether more remain.
    pub fn collect_writes(&mut self) -> (Vec<Changes>, bool) {
        let (mut room, mut more, mut all) = (1 << 19, false, Vec::new());
        for (&id, copy) in self.all.iter_mut().filter(|(_, it)| it.is_writable() && it.is_filled) {
            let mut changes = Changes::for_mapping(id);
            more |= match (copy.is_relayed(), copy.map.shape()) {
                (true, Shape::UserRing) => {
                    copy.mirror.collect_ring(&mut copy.sent, 4 << 20, &mut changes)
                }
                (true, _) => copy.mirror.collect(room, &mut changes),
                (false, _) => copy.mirror.collect_additions(room, &mut changes),
            };
            room = room.saturating_sub(changes.index.len());
            if !changes.is_empty() {
                all.push(changes);
            }
        }
        (all, more)
    }

    /// Reads the guest's changes from mapped pages, and returns whether there were any. The guest
    /// must have applied all writes that were collected before `generation` was read.
    #[inline]
    pub fn refresh_mapped(&mut self, scope: Scope, generation: u64) -> bool {
        self.all.values_mut().fold(false, |has_changed, copy| match &copy.source {
            Source::Mapped(pages) if copy.generation == generation && scope.includes(copy) => {
                copy.mirror.pull_from(pages) | has_changed
            }
            _ => has_changed,
        })
    }

    pub fn any_through_daemon(&self) -> bool {
        self.all.values().any(|copy| matches!(copy.source, Source::Daemon))
    }

    /// The same for pages that the daemon reads. A ring's data is copied before its position.
    pub fn refresh_through_daemon(
        &mut self,
        scope: Scope,
        generation: u64,
        lease: &Lease,
    ) -> Result<bool, LeaseError> {
        let is_due = |copy: &MappingCopy| {
            matches!(copy.source, Source::Daemon)
                && copy.generation == generation
                && scope.includes(copy)
        };
        let mut words: BTreeMap<u64, Vec<u64>> =
            self.all.iter().filter(|(_, copy)| is_due(copy)).map(|(&id, _)| (id, vec![])).collect();
        let ranges: Vec<_> =
            words.keys().map(|id| (*id, 0, self.all[id].mirror.tracked_bytes())).collect();
        lease.read(ranges, true, |id, _, bytes| {
            let read = bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
            words.entry(id).or_default().extend(read);
        })?;

        // Each ring, with the positions between which it has new data.
        let mut rings = Vec::new();
        for (&id, words) in &words {
            let copy = &self.all[&id];
            let Some(head) = copy.head_offset().map(|offset| words[offset / 8]) else { continue };
            let is_backward = (head.wrapping_sub(copy.head()) as i64) < 0;
            match copy.map.shape() {
                Shape::PerfRing if is_backward => rings.push((id, head, copy.head())),
                _ if is_backward => rings.push((id, copy.head(), copy.head())),
                _ => rings.push((id, copy.head(), head)),
            }
        }
        self.read_rings(&rings, lease)?;
        // A ring buffer's records may have been incomplete. Those that are complete now are read again.
        rings.retain(|(id, ..)| self.all[id].map.shape() == Shape::Ring);
        for (id, from, to) in &mut rings {
            let end = self.all[id].mirror.memory.end_of_committed(*from, *to);
            *to = if end <= *to { end } else { *from };
            words.entry(*id).and_modify(|words| words[0] = *to);
        }
        self.read_rings(&rings, lease)?;

        Ok(words.into_iter().fold(false, |has_changed, (id, mut words)| {
            let (len, start) = (size_of_val(&*words), NonNull::from(&mut *words).cast());
            // SAFETY: the words outlive this view, and are not touched meanwhile.
            let read = unsafe { SharedMemory::new(start, len) };
            self.all.get_mut(&id).is_some_and(|copy| copy.mirror.pull_from(&read)) | has_changed
        }))
    }

    fn read_rings(&self, rings: &[(u64, u64, u64)], lease: &Lease) -> Result<(), LeaseError> {
        let memory = |id| &self.all[&id].mirror.memory;
        let ranges = rings.iter().flat_map(|&(id, from, to)| {
            memory(id).ring_ranges(from, to).map(move |(offset, len)| (id, offset, len))
        });
        lease.read(ranges, false, |id, offset, bytes| _ = memory(id).write(offset as u64, bytes))
    }

    pub fn apply(&mut self, pulled: &[Changes]) -> Result<(), OutOfBounds> {
        pulled.iter().try_for_each(|changes| match self.all.get_mut(&changes.id) {
            Some(copy) if copy.is_relayed() => copy.mirror.apply(changes),
            _ => Ok(()),
        })
    }
}
