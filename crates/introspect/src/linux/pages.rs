//! Classifies pages by their `struct page`.

use std::ops::Range;
use std::time::Instant;

use yagura_guest_ram::GuestAddress;
use yagura_walk::pages::Class;
use yagura_walk::{Memory, PAGE};

use super::Linux;
use crate::query::{Query, SparseReader};
use crate::{PageClass, PageRun, PageUsage, Result};

impl PageUsage for Linux {
    fn page_count(&self) -> u64 {
        self.ram.with_hotplugged().regions().iter().map(|region| region.extent.len / PAGE).sum()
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
}
