//! Linux on x86-64: VMCOREINFO leads to kallsyms, kallsyms to BTF, and BTF to every offset.

pub mod btf;
mod discover;
pub mod kallsyms;
pub mod mailbox;
mod meter;
mod offsets;
mod processes;
mod survey;
mod vmcoreinfo;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

pub use discover::discover;
use yagura_guest_ram::{GuestAddress, GuestRam};
use yagura_walk::pages::{self, Class, Pages};
use yagura_walk::tasks::{self, Tasks};
use yagura_walk::{AddressMap, Kernel, Memory, PAGE, log};

use self::processes::leaders;
use crate::query::{Query, SparseReader};
use crate::{
    Description, Error, GuestOs, LogLine, Mailbox, Meter, PageClass, PageRun, PageUser, Process,
    ProcessSummary, Result, Survey, TargetTask,
};

/// The most memory that one answer may take up, so that a guest cannot exhaust the host's.
const MAX_BYTES: usize = 32 << 20;

struct Linux {
    ram: Arc<GuestRam>,
    release: String,
    map: AddressMap,
    signature: discover::BootSignature,
    /// VMCOREINFO's offset in the RAM file.
    hint: u64,
    /// The address of `max_pfn`, which grows when memory is hot-plugged.
    max_pfn: u64,
    /// The virtual ranges in which the kernel has code.
    code: [Range<u64>; 2],
    /// Whether the kernel poisons free pages, and complains if the pattern has changed.
    poisons_free_pages: bool,
    // Separate results, so that a field that is missing for one kind of query leaves the others
    // working.
    tasks: Result<tasks::Offsets>,
    pages: Result<pages::Offsets>,
    log: Result<log::Offsets>,
    signaller: Result<mailbox::Signaller>,
}

/// Counts the memory that an answer uses.
#[derive(Default)]
struct Budget(usize);

impl Budget {
    fn charge(&mut self, bytes: usize) -> bool {
        self.0 += bytes;
        self.0 <= MAX_BYTES
    }

    fn check(&self, what: &'static str) -> Result<()> {
        if self.0 <= MAX_BYTES { Ok(()) } else { Err(Error::TooMany(what)) }
    }
}

impl Linux {
    fn kernel<'a, M: Memory>(&self, memory: &'a M) -> Kernel<'a, M> {
        Kernel { memory, map: self.map }
    }

    fn tasks<'a>(&'a self, memory: &'a Query<'a>) -> Result<Tasks<'a, Query<'a>>> {
        Ok(Tasks {
            kernel: self.kernel(memory),
            offsets: self.tasks.as_ref().map_err(Clone::clone)?,
        })
    }

    fn page_walker<'a, M: Memory>(
        &'a self,
        memory: &'a M,
        code: &'a [Range<u64>],
    ) -> Result<Pages<'a, M>> {
        Ok(Pages::new(self.kernel(memory), self.pages.as_ref().map_err(Clone::clone)?, code))
    }
}

impl GuestOs for Linux {
    fn release(&self) -> &str {
        &self.release
    }

    fn hint(&self) -> u64 {
        self.hint
    }

    fn pages(&self) -> u64 {
        self.ram.with_hotplugged().regions().iter().map(|region| region.extent.len / PAGE).sum()
    }

    // Neither of these two methods loops, so they need no deadline.
    fn is_current(&self) -> bool {
        self.signature.is_current(&self.kernel(&Query::new(&self.ram, Instant::now())))
    }

    fn runs_on(&self, page_tables: GuestAddress) -> bool {
        let memory = Query::new(&self.ram, Instant::now());
        discover::maps_text(&self.kernel(&memory), page_tables.0, self.code[0].start)
    }

    fn walk(&self, deadline: Instant, visit: &mut dyn FnMut(ProcessSummary)) -> Result<()> {
        Ok(self.tasks(&Query::new(&self.ram, deadline))?.processes(|task| {
            visit(ProcessSummary { pid: task.pid, state: task.state.into(), name: task.name() });
            Ok(())
        })?)
    }

    fn processes(&self, deadline: Instant) -> Result<Vec<Process>> {
        processes::list(&self.tasks(&Query::new(&self.ram, deadline))?)
    }

    fn read_process(
        &self,
        pid: u32,
        address: u64,
        buffer: &mut [u8],
        deadline: Instant,
    ) -> Result<()> {
        let memory = Query::new(&self.ram, deadline);
        let tasks = self.tasks(&memory)?;
        let process = *leaders(&tasks)?.get(&pid).ok_or(Error::NoProcess(pid))?;
        match tasks.with_memory(&process)? {
            Some((thread, _)) if tasks.read(&thread, address, buffer)? => Ok(()),
            _ => Err(Error::NoProcess(pid)),
        }
    }

    fn classify(&self, deadline: Instant, visit: &mut dyn FnMut(PageRun)) -> Result<()> {
        let (memory, mut code) = (Query::new(&self.ram, deadline), Vec::new());
        for range in self.code.clone() {
            // Both lie in the last 2 GiB, unless the guest lies.
            let range = range.start.max(yagura_walk::space::IMAGE_BASE)..range.end;
            let add = |bytes: Range<u64>| code.push(bytes.start / PAGE..bytes.end.div_ceil(PAGE));
            self.map.tables.executable(&memory, range, add)?;
        }
        code.sort_unstable_by_key(|frames| frames.start);

        let pages = self.page_walker(&memory, &code)?;
        let max_pfn = self.kernel(&memory).u64(self.max_pfn, 0)?;
        for region in self.ram.with_hotplugged().regions() {
            let (mut frame, end) =
                (region.start.0 / PAGE, (region.start.0 + region.extent.len) / PAGE);
            while frame < end {
                memory.tick()?;
                // The kernel has no `struct page` for memory that it was told not to use.
                let is_known = frame < max_pfn;
                let (class, count) =
                    if is_known { pages.classify(frame)? } else { (Class::Kernel, end - frame) };
                let class = match class {
                    Class::Free => PageClass::Free,
                    Class::KernelCode => PageClass::KernelCode,
                    Class::UserCode => PageClass::UserCode,
                    Class::PageCache => PageClass::PageCache,
                    Class::Anonymous => PageClass::Anonymous,
                    Class::Kernel => PageClass::Kernel,
                };
                let pages = count.min(end - frame);
                visit(PageRun { start: GuestAddress(frame * PAGE), pages, class });
                frame += pages;
            }
        }
        Ok(())
    }

    fn page_users(&self, page: GuestAddress, deadline: Instant) -> Result<Vec<PageUser>> {
        let (memory, frame) = (Query::new(&self.ram, deadline), page.0 / PAGE);
        let (tasks, mut spaces) = (self.tasks(&memory)?, BTreeMap::new());
        let pages = self.page_walker(&memory, &[])?;
        let mut search = || {
            pages.users(frame, |pages::User { mm, address, .. }| {
                let mapped = tasks.tables(mm).and_then(|tables| tables.translate(&memory, address));
                if mapped == Ok(frame * PAGE) {
                    spaces.entry(mm).or_insert(address);
                }
                Ok(())
            })
        };
        // A concurrent unmap can change the tree during the walk, so retry.
        search().or_else(|_| search()).or_else(|_| search())?;
        let mut users = Vec::new();
        for (pid, task) in leaders(&tasks)? {
            let address = tasks.with_memory(&task)?.and_then(|(_, mm)| spaces.get(&mm));
            users.extend(address.map(|&address| PageUser { pid, address }));
        }
        Ok(users)
    }

    fn meter(self: Arc<Self>) -> Box<dyn Meter> {
        Box::new(meter::LinuxMeter::new(self))
    }

    fn mailbox(&self) -> Result<&Mailbox> {
        Ok(&self.signaller.as_ref().map_err(Clone::clone)?.mailbox)
    }

    fn find_targets(
        &self,
        wanted: &BTreeSet<(u32, u64)>,
        deadline: Instant,
    ) -> Result<Vec<(TargetTask, bool)>> {
        let memory = Query::new(&self.ram, deadline);
        self.signaller.as_ref().map_err(Clone::clone)?.find(&self.tasks(&memory)?, wanted)
    }

    fn ignores_free_pages(&self) -> bool {
        !self.poisons_free_pages
    }

    fn free_runs(
        &self,
        start: GuestAddress,
        pages: u64,
        deadline: Instant,
        visit: &mut dyn FnMut(PageRun),
    ) -> Result<()> {
        let memory = Query::new(&self.ram, deadline);
        let sparse = SparseReader::new(&memory);
        let (mapped_walker, sparse_walker) =
            (self.page_walker(&memory, &[])?, self.page_walker(&sparse, &[])?);
        let (mut frame, end) = (start.0 / PAGE, start.0 / PAGE + pages);
        while frame < end {
            memory.tick()?;
            // A large free block needs only its first `struct page` to be read.
            let may_be_large = frame.is_multiple_of(512) && end - frame >= 512;
            let free = if may_be_large {
                sparse_walker.free_from(frame)?
            } else {
                mapped_walker.free_from(frame)?
            };
            let pages = free.min(end - frame);
            if pages > 0 {
                visit(PageRun { start: GuestAddress(frame * PAGE), pages, class: PageClass::Free });
            }
            frame += pages.max(1);
        }
        Ok(())
    }

    fn survey(&self, deadline: Instant, work: &mut dyn FnMut(&dyn Survey)) -> Result<()> {
        work(&survey::ResidentSurvey::new(self, &Query::resident(&self.ram, deadline))?);
        Ok(())
    }

    fn prepare_survey(&self, deadline: Instant) -> Result<()> {
        survey::ResidentSurvey::new(self, &Query::new(&self.ram, deadline)).map(drop)
    }

    fn describe(&self, deadline: Instant) -> Result<Description> {
        self.signature.describe(&self.kernel(&Query::new(&self.ram, deadline)))
    }

    fn log(&self, deadline: Instant) -> Result<Vec<LogLine>> {
        let (memory, offsets) = (Query::new(&self.ram, deadline), self.log.clone()?);
        let (mut lines, mut budget) = (Vec::new(), Budget::default());
        log::records(&self.kernel(&memory), &offsets, |log::Record { time_ns, level, text }| {
            if budget.charge(size_of::<LogLine>() + text.len()) {
                lines.push(LogLine { time_ns, level, text: text.into() });
            }
        })?;
        budget.check("log lines").map(|()| lines)
    }
}
