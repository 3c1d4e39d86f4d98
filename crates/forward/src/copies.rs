//! Host-side copies of guest mappings. A mapping is copied if the tool may write to it, or if its
//! pages are not shared with the host.
//!
//! Each copy is a memfd that the tool maps in place of the guest's memory. The tool's writes are
//! sent along with calls and applied by the worker, so none can land in a page that the guest has
//! reused. The guest's writes are read from its pages where those are shared, and are otherwise
//! relayed by the worker. The event thread does both when the guest signals, and periodically.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;

use memmap2::MmapRaw;
use rustix::fs::MemfdFlags;
use rustix::io::Errno;
use yagura_wire::mirror::{Mirror, OutOfBounds, PERF_TAIL, SharedMemory};
use yagura_wire::session::{Changes, Shape};

use crate::Result;

/// What the shared pages behind a copy contain.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Content {
    Array {
        bytes: usize,
    },
    /// A ring buffer's consumer page.
    Position,
    /// A perf buffer's control page.
    PerfControl {
        ring_bytes: u64,
    },
}

enum Source {
    /// Filled by the worker. `sent` is `Some` for a ring that the tool writes to, and holds the
    /// position up to which the guest has the data, once that is known.
    Relayed { sent: Option<Option<u64>> },
    /// The guest's own pages, read-only.
    Shared(SharedMemory, Content),
}

struct MappingCopy {
    mirror: Mirror,
    writable: bool,
    source: Source,
    /// Keeps the mirror's memory mapped, whatever the tool does with its own view.
    _view: MmapRaw,
}

/// Which copies of shared pages to bring up to date.
#[derive(Clone, Copy)]
pub enum Scope {
    All,
    /// Like `All`, but a perf buffer's position is sent only once it frees an eighth of the buffer.
    /// No wake-up depends on it, and each update costs the guest CPU time.
    Urgent,
    ArraysUpTo(usize),
}

impl Scope {
    fn includes(self, content: Content) -> bool {
        match self {
            Self::ArraysUpTo(max_bytes) => {
                matches!(content, Content::Array { bytes } if bytes <= max_bytes)
            }
            _ => true,
        }
    }
}

#[derive(Default)]
pub struct Copies(BTreeMap<u64, MappingCopy>);

impl Copies {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has_relayed(&self) -> bool {
        self.0.values().any(|copy| matches!(copy.source, Source::Relayed { .. }))
    }

    fn insert(
        &mut self,
        id: u64,
        shape: Shape,
        len: usize,
        writable: bool,
        source: Source,
    ) -> Result<OwnedFd> {
        let file = rustix::fs::memfd_create("yagura-copy", MemfdFlags::CLOEXEC)?;
        rustix::fs::ftruncate(&file, len as u64)?;
        let view = MmapRaw::map_raw(&file).map_err(|_| Errno::NOMEM)?;
        let start = NonNull::new(view.as_mut_ptr()).ok_or(Errno::NOMEM)?;
        // SAFETY: a writable mapping of `len` bytes, kept beside the mirror.
        let mut mirror = Mirror::new(unsafe { SharedMemory::new(start, len) }, shape);
        if let Source::Shared(pages, content) = &source {
            if let Content::Array { bytes } = *content {
                mirror.track_at_most(bytes);
            }
            mirror.pull_from(pages);
        }
        self.0.insert(id, MappingCopy { mirror, writable, source, _view: view });
        Ok(file)
    }

    /// Adds a zeroed copy of `len` bytes that the worker fills, and returns its file.
    pub fn add_relayed(
        &mut self,
        id: u64,
        shape: Shape,
        len: usize,
        writable: bool,
    ) -> Result<OwnedFd> {
        self.insert(
            id,
            shape,
            len,
            writable,
            Source::Relayed { sent: (shape == Shape::UserRing).then_some(None) },
        )
    }

    /// Adds a writable copy of the guest's `pages`, and returns its file.
    pub fn add_shared(
        &mut self,
        id: u64,
        pages: SharedMemory,
        content: Content,
    ) -> Result<OwnedFd> {
        let shape = match content {
            Content::Array { .. } => Shape::Plain,
            Content::Position => Shape::Ring,
            Content::PerfControl { .. } => Shape::PerfRing,
        };
        self.insert(id, shape, pages.len(), true, Source::Shared(pages, content))
    }

    /// Records that the copy has received its initial contents.
    pub fn mark_filled(&mut self, id: u64) {
        if let Some(MappingCopy { source: Source::Relayed { sent: Some(sent) }, mirror, .. }) =
            self.0.get_mut(&id)
        {
            *sent = Some(mirror.peer_value(0));
        }
    }

    pub fn remove(&mut self, id: u64) {
        self.0.remove(&id);
    }

    /// Whether the tool has written to a copy.
    #[inline]
    pub fn has_writes(&mut self, scope: Scope) -> bool {
        self.0.values_mut().filter(|copy| copy.writable).any(
            |MappingCopy { mirror, source, .. }| match (scope, source) {
                (Scope::Urgent, Source::Shared(_, Content::PerfControl { ring_bytes })) => {
                    mirror.memory.load(PERF_TAIL).wrapping_sub(mirror.peer_value(PERF_TAIL))
                        >= *ring_bytes / 8
                }
                (_, Source::Shared(_, content)) => scope.includes(*content) && mirror.has_changes(),
                (_, Source::Relayed { .. }) => mirror.has_changes(),
            },
        )
    }

    /// Returns the tool's writes since the last call, and whether more remain.
    pub fn collect_writes(&mut self) -> (Vec<Changes>, bool) {
        let (mut room, mut more, mut all) = (1 << 19, false, Vec::new());
        for (&id, copy) in self.0.iter_mut().filter(|(_, copy)| copy.writable) {
            let mut changes = Changes::for_mapping(id);
            more |= match &mut copy.source {
                Source::Relayed { sent: Some(Some(sent)) } => {
                    copy.mirror.collect_ring(sent, 4 << 20, &mut changes)
                }
                Source::Relayed { sent: Some(None) } => false,
                Source::Relayed { sent: None } => copy.mirror.collect(room, &mut changes),
                Source::Shared(..) => copy.mirror.collect_additions(room, &mut changes),
            };
            room = room.saturating_sub(changes.index.len());
            if !changes.is_empty() {
                all.push(changes);
            }
        }
        (all, more)
    }

    /// Reads the guest's changes from shared pages, and returns whether there were any. The guest
    /// must have applied all writes that were collected.
    #[inline]
    pub fn refresh_shared(&mut self, scope: Scope) -> bool {
        self.0.values_mut().fold(false, |has_changed, copy| match &copy.source {
            Source::Shared(pages, content) if scope.includes(*content) => {
                copy.mirror.pull_from(pages) | has_changed
            }
            _ => has_changed,
        })
    }

    pub fn apply(&mut self, pulled: &[Changes]) -> Result<(), OutOfBounds> {
        pulled.iter().try_for_each(|changes| match self.0.get_mut(&changes.id) {
            Some(copy) => copy.mirror.apply(changes),
            None => Ok(()),
        })
    }
}
