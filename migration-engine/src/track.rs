//! Which pages the guest writes, and which it reads.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{PipeReader, PipeWriter};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use rustix::event::{PollFd, PollFlags, poll};
use yagura_guest_ram::{Mode, SharedRam, Uffd};

use crate::bitmap::{BLOCK, Bitmap};
use crate::pager::Pager;
use crate::{IoContext, PAGE, Result, lock};

/// The dirty log: records every write from its creation on. Dropping it leaves the VM as it was,
/// provided that QEMU has no copy of the descriptor.
pub struct Tracker(Backend);

enum Backend {
    Async { uffd: Uffd, pagemap: File, blocks: Blocks },
    Sync { trap: Arc<Trap>, blocks: Blocks, handler: Option<(PipeWriter, JoinHandle<()>)> },
    Paged(Arc<Pager>),
}

/// The parts of memory that hold anything. Only those are protected, since that takes page tables.
struct Blocks {
    file: Arc<SharedRam>,
    /// By their first pages.
    protected: Mutex<BTreeSet<u64>>,
}

impl Blocks {
    fn new(file: Arc<SharedRam>, uffd: &Uffd) -> Result<Self> {
        let blocks = Self { file, protected: Mutex::default() };
        blocks.protect_new(uffd).map(|_| blocks)
    }

    fn range(&self, first: u64) -> Range<u64> {
        first..(first + BLOCK).min(self.file.size() / PAGE as u64)
    }

    fn protect_new(&self, uffd: &Uffd) -> Result<Vec<Range<u64>>> {
        let (mut protected, mut new, mut from) = (lock(&self.protected), Vec::new(), 0);
        while let Some(first) = self.file.next_filled(from)?.map(|page| page / BLOCK * BLOCK) {
            if protected.insert(first) {
                uffd.protect(self.range(first), true)?;
                new.push(self.range(first));
            }
            from = first + BLOCK;
        }
        Ok(new)
    }

    /// Adds all that is in blocks which were empty at the last look.
    fn add_new(&self, uffd: &Uffd, mut written: Bitmap) -> Result<Bitmap> {
        for block in self.protect_new(uffd)? {
            self.file.filled_within(block, |run| written.add_run(run))?;
        }
        Ok(written)
    }

    fn all(&self) -> Vec<Range<u64>> {
        lock(&self.protected).iter().map(|&first| self.range(first)).collect()
    }
}

/// Runs [`Uffd::take_written`] over all blocks, on several threads.
fn take_written(uffd: &Uffd, pagemap: &File, blocks: &[Range<u64>]) -> Result<Bitmap> {
    // The last scan is part of the downtime, and its length follows the size of the blocks.
    const MIN_BLOCKS_PER_THREAD: usize = 4;
    static CORES: LazyLock<usize> =
        LazyLock::new(|| thread::available_parallelism().map_or(1, |cores| cores.get().min(8)));
    let mut parts = blocks.chunks(blocks.len().div_ceil(*CORES).max(MIN_BLOCKS_PER_THREAD));
    let written = Mutex::new(Bitmap::new(uffd.pages()));
    let scan = |part: &[Range<u64>]| {
        part.iter().try_for_each(|block| -> Result<()> {
            let runs = uffd.take_written(pagemap, block.clone())?;
            let mut written = lock(&written);
            runs.into_iter().for_each(|run| written.add_run(run));
            Ok(())
        })
    };
    thread::scope(|scope| {
        let first = parts.next().unwrap_or_default();
        let others: Vec<_> = parts
            .map(|part| thread::Builder::new().spawn_scoped(scope, move || scan(part)))
            .collect();
        scan(first)?;
        others.into_iter().try_for_each(|other| {
            other
                .io_context("start a thread")?
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    })?;
    Ok(written.into_inner().unwrap_or_else(PoisonError::into_inner))
}

struct Trap {
    uffd: Uffd,
    written: Mutex<Bitmap>,
}

impl Trap {
    fn serve(&self, stop: PipeReader) {
        let mut faults = Vec::new();
        loop {
            let mut fds =
                [PollFd::new(&stop, PollFlags::IN), PollFd::new(&self.uffd, PollFlags::IN)];
            if poll(&mut fds, None).is_ok() && !fds[0].revents().is_empty() {
                return;
            }
            self.uffd.read(&mut faults);
            for fault in faults.drain(..) {
                // Under one lock, or the page could be taken and protected in between.
                let mut written = lock(&self.written);
                written.add(fault.page);
                let _ = self.uffd.protect(fault.page..fault.page + 1, false);
            }
        }
    }
}

impl Tracker {
    /// `trap` forces synchronous write faults, even where Linux 6.7's asynchronous tracking is
    /// available.
    pub fn new(file: Arc<SharedRam>, uffd: Uffd, pagemap: File, trap: bool) -> Result<Self> {
        let pages = uffd.pages();
        if !trap && uffd.register(Mode::AsyncWrites).is_ok() {
            let blocks = Blocks::new(file, &uffd)?;
            return Ok(Self(Backend::Async { uffd, pagemap, blocks }));
        }
        uffd.register(Mode::TrapWrites)?;
        let trap = Arc::new(Trap { uffd, written: Bitmap::new(pages).into() });
        let blocks = Blocks::new(file, &trap.uffd)?;
        let ((stopped, stop), theirs) =
            (std::io::pipe().io_context("create a pipe")?, trap.clone());
        let handler =
            thread::Builder::new().name("write-trap".into()).spawn(move || theirs.serve(stopped));
        Ok(Self(Backend::Sync {
            trap,
            blocks,
            handler: Some((stop, handler.io_context("start a thread")?)),
        }))
    }

    /// A split VM has its pager's userfaultfd, and can have no other.
    pub fn paged(pager: Arc<Pager>) -> Result<Self> {
        let tracker = Self(Backend::Paged(pager.clone()));
        pager.start_dirty_log().map(|()| tracker)
    }

    pub(crate) fn name(&self) -> &'static str {
        match self.0 {
            Backend::Async { .. } => "async",
            Backend::Sync { .. } => "sync",
            Backend::Paged(_) => "pager",
        }
    }

    pub(crate) fn pager(&self) -> Option<&Pager> {
        if let Backend::Paged(pager) = &self.0 { Some(pager) } else { None }
    }

    /// The pages that were written since the last call. A write that this call misses, a later one
    /// reports.
    pub(crate) fn take(&self) -> Result<Bitmap> {
        match &self.0 {
            Backend::Async { uffd, pagemap, blocks } => {
                blocks.add_new(uffd, take_written(uffd, pagemap, &blocks.all())?)
            }
            Backend::Sync { trap, blocks, .. } => {
                let written = lock(&trap.written).take();
                written.runs().try_for_each(|run| trap.uffd.protect(run, true))?;
                blocks.add_new(&trap.uffd, written)
            }
            Backend::Paged(pager) => pager.take_dirty_log(),
        }
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        match &mut self.0 {
            Backend::Async { .. } => {}
            Backend::Sync { handler, .. } => {
                if let Some((stop, handler)) = handler.take() {
                    drop(stop);
                    let _ = handler.join();
                }
            }
            Backend::Paged(pager) => pager.stop_dirty_log(),
        }
    }
}

/// Finds the pages that the guest uses: QEMU unmaps all pages, and those mapped again are in use.
pub struct ReadTracker {
    pagemap: File,
    base: u64,
}

impl ReadTracker {
    /// QEMU must just have unmapped the pages. That has to come before a [`Tracker`] starts: the kernel
    /// frees a page table whose pages have all been written and unmapped, and with it their record.
    pub fn new(pagemap: File, base: u64) -> Self {
        Self { pagemap, base }
    }

    /// The pages of `among` that QEMU has mapped.
    pub(crate) fn mapped(&self, among: &Bitmap) -> Result<Bitmap> {
        const WINDOW: u64 = 4096;
        let (mut mapped, mut entries) = (among.like(), vec![0; 8 * WINDOW as usize]);
        let mut window = 0..0;
        for page in among.pages() {
            if !window.contains(&page) {
                window = page..page + WINDOW;
                // Past the end of the address space there is nothing to read.
                self.pagemap
                    .read_at(&mut entries, 8 * (self.base / PAGE as u64 + page))
                    .io_context("read QEMU's page map")?;
            }
            if entries[8 * (page - window.start) as usize + 7] & 0x80 != 0 {
                mapped.add(page);
            }
        }
        Ok(mapped)
    }
}
