//! Classifies each page of RAM by its use. If in doubt, a page counts as in use.

use core::cell::Cell;
use core::ops::{ControlFlow, Range};

use crate::{Fault, Kernel, Memory, Offset, PAGE, Result, at, none_if_raced};

#[derive(Clone, Copy, Debug)]
pub struct Offsets {
    /// The address of the array of `struct page`, and the size of one.
    pub vmemmap: u64,
    pub size: u64,
    // In `struct page`.
    pub head: Offset,
    /// Whether `head` contains a mask for a tail page's address, rather than the head's address.
    pub head_is_mask: bool,
    pub mapping: Offset,
    pub index: Offset,
    pub private: Offset,
    pub mapcount: Offset,
    pub refcount: Offset,
    /// Flags of pages whose `mapping` means something else.
    pub kernel_flags: u64,
    /// What `mapcount` holds in the first page of a free block, and of a hugetlb page.
    pub buddy: u32,
    pub hugetlb: Option<u32>,
    /// The roots of the VMA interval trees in `address_space` and in `anon_vma`.
    pub file_root: Offset,
    pub anon_root: Offset,
    /// In `anon_vma_chain`.
    pub chain: Node,
    pub chain_area: Offset,
    // In `vm_area_struct`.
    pub area: Node,
    pub start: Offset,
    pub end: Offset,
    pub first_index: Offset,
    /// The low and high halves of the same for anonymous pages, which may be a field of its own.
    pub first_anon_index: [Offset; 2],
    pub flags: Offset,
    pub mm: Offset,
}

/// A member of an interval tree.
#[derive(Clone, Copy, Debug)]
pub struct Node {
    pub link: Offset,
    /// The greatest index below it.
    pub subtree_last: Offset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Free,
    KernelCode,
    /// A file's page that some process maps as executable.
    UserCode,
    PageCache,
    Anonymous,
    /// Everything else, and any page whose class is uncertain.
    Kernel,
}

/// A VMA of some process that covers a page.
#[derive(Clone, Copy, Debug)]
pub struct User {
    pub mm: u64,
    pub address: u64,
    /// Whether writes through it reach a file's page.
    pub shared: bool,
}

/// The buddy allocator's largest block on x86-64.
const MAX_ORDER: u64 = 10;
const ANONYMOUS: u64 = 1;
const MAPPING_KINDS: u64 = 3;
const VM_EXEC: u64 = 4;
const VM_SHARED: u64 = 8;

pub struct Pages<'a, M> {
    kernel: Kernel<'a, M>,
    offsets: &'a Offsets,
    /// The frames of the kernel's and its modules' code, sorted.
    code: &'a [Range<u64>],
    /// The last translated range of the page array: its start, length and physical address.
    last_translation: Cell<(u64, u64, u64)>,
    /// The last mapping that was found to have only one VMA, as most anonymous memory has.
    sole_area: Cell<Option<(u64, Area)>>,
}

/// What is read of a VMA.
#[derive(Clone, Copy)]
struct Area {
    first_index: u64,
    start: u64,
    end: u64,
    mm: u64,
    flags: u64,
}

impl Area {
    #[inline(always)]
    fn address_of(&self, index: u64) -> Option<u64> {
        let pages_in = index.checked_sub(self.first_index)?;
        Some(self.start.saturating_add(pages_in.saturating_mul(PAGE))).filter(|&it| it < self.end)
    }
}

/// Where a page lies in a file or in anonymous memory.
pub struct PageLocation {
    mapping: u64,
    /// The index of the large page that it is part of, and its own within that.
    index: u64,
    within: u64,
    large: bool,
    /// Whether a process may have it mapped.
    mapped: bool,
}

impl PageLocation {
    pub fn is_anonymous(&self) -> bool {
        self.mapping & ANONYMOUS != 0
    }
}

impl<'a, M: Memory> Pages<'a, M> {
    pub fn new(kernel: Kernel<'a, M>, offsets: &'a Offsets, code: &'a [Range<u64>]) -> Self {
        Self {
            kernel,
            offsets,
            code,
            last_translation: Cell::new((0, 0, 0)),
            sole_area: Cell::new(None),
        }
    }

    fn page(&self, frame: u64) -> u64 {
        at(self.offsets.vmemmap, frame.wrapping_mul(self.offsets.size))
    }

    /// A field of a `struct page`, and whatever follows it in the same word.
    #[inline(always)]
    fn field(&self, page: u64, offset: Offset) -> Result<u64> {
        let address = at(page, offset);
        let (mut start, len, mut physical) = self.last_translation.get();
        if address.wrapping_sub(start) >= len {
            start = address & !(PAGE - 1);
            let leaf = self.kernel.map.tables.leaf(self.kernel.memory, start)?;
            physical = leaf.physical.ok_or(Fault::Unmapped(address))?;
            self.last_translation.set((start, leaf.left, physical));
        }
        Ok(self.kernel.memory.word((physical + (address - start)) & !7)? >> (8 * (address & 4)))
    }

    /// The length of the free block that starts at `frame`, or zero.
    #[inline(always)]
    fn free_block(&self, frame: u64) -> Result<u64> {
        let (o, page) = (self.offsets, self.page(frame));
        let is_buddy = || Ok(self.field(page, o.mapcount)? as u32 == o.buddy);
        if !is_buddy()? {
            return Ok(0);
        }
        // `private` is the order only while the page is marked, and unreferenced.
        let order = self.field(page, o.private)?;
        let is_valid = order <= MAX_ORDER && frame.trailing_zeros() >= order as u32;
        Ok(if is_valid && self.field(page, o.refcount)? as u32 == 0 && is_buddy()? {
            1 << order
        } else {
            0
        })
    }

    /// For an unreferenced frame, how many frames of its free block remain from it on.
    #[inline(always)]
    fn unused(&self, frame: u64) -> Result<Option<u64>> {
        let (o, page) = (self.offsets, self.page(frame));
        if self.field(page, o.refcount)? as u32 != 0 || self.field(page, o.head)? & 1 != 0 {
            return Ok(None);
        }
        // Only a block's first page is marked, and blocks are aligned to their size.
        for first in (0..=MAX_ORDER).map(|order| frame >> order << order) {
            if let len @ 1.. = self.free_block(first)? {
                return Ok(Some((first + len).saturating_sub(frame)));
            }
        }
        Ok(Some(0))
    }

    /// How many frames from this one on are certainly free.
    #[inline]
    pub fn free_from(&self, frame: u64) -> Result<u64> {
        Ok(none_if_raced(self.unused(frame))?.flatten().unwrap_or(0))
    }

    /// The class of a frame, and how many frames from it on certainly share it.
    #[inline]
    pub fn classify(&self, frame: u64) -> Result<(Class, u64)> {
        Ok(none_if_raced(self.try_classify(frame))?.unwrap_or((Class::Kernel, 1)))
    }

    #[inline(always)]
    fn try_classify(&self, frame: u64) -> Result<(Class, u64)> {
        if let Some(left) = self.unused(frame)? {
            return Ok(if left > 0 { (Class::Free, left) } else { (Class::Kernel, 1) });
        }
        let page = self.page(frame);
        let class = match self.location(page)? {
            Some(location) if location.is_anonymous() => Class::Anonymous,
            Some(location) if self.is_executable(&location)? => Class::UserCode,
            Some(_) => Class::PageCache,
            None => match self.code.get(self.code.partition_point(|code| code.end <= frame)) {
                Some(code) if code.start <= frame => {
                    return Ok((Class::KernelCode, code.end - frame));
                }
                _ => Class::Kernel,
            },
        };
        Ok((class, 1))
    }

    #[inline(always)]
    fn location(&self, page: u64) -> Result<Option<PageLocation>> {
        let o = self.offsets;
        let head = match self.field(page, o.head)? {
            info if info & 1 == 0 => page,
            mask if o.head_is_mask => page & mask,
            pointer => pointer - 1,
        };
        let mapping = self.field(head, o.mapping)?;
        // Kind 2 is a driver's movable page.
        if mapping >> 63 == 0 || mapping & MAPPING_KINDS == 2 {
            return Ok(None);
        }
        // Below -1, the count is a page type: a slab, a page table and the like.
        let mapcount = self.field(head, o.mapcount)? as i32;
        let typed = mapcount < -1 && Some(mapcount as u32) != o.hugetlb;
        if typed || self.field(head, 0)? & o.kernel_flags != 0 {
            return Ok(None);
        }
        let index = self.field(head, o.index)?;
        let within = if head == page { 0 } else { page.wrapping_sub(head) / o.size.max(1) };
        // A large page counts its mappings elsewhere too.
        let large =
            head != page || self.field(page, o.size + o.head).is_ok_and(|next| next & 1 == 1);
        Ok(Some(PageLocation { mapping, index, within, large, mapped: mapcount != -1 || large }))
    }

    /// Whether some process maps a file's page as executable.
    pub fn is_executable(&self, location: &PageLocation) -> Result<bool> {
        if !location.mapped {
            return Ok(false);
        }
        let mut found = false;
        self.areas(location.mapping, at(location.index, location.within), |area, _| {
            found = area.flags & VM_EXEC != 0;
            Ok(if found { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        Ok(found)
    }

    /// Where a frame lies in a file or in anonymous memory, if it is in use as either.
    #[inline]
    pub fn locate(&self, frame: u64) -> Result<Option<PageLocation>> {
        let page = self.page(frame);
        let is_used = self.field(page, self.offsets.refcount)? as u32 != 0
            || self.field(page, self.offsets.head)? & 1 != 0;
        if is_used { self.location(page) } else { Ok(None) }
    }

    /// Visits each address at which a page may be mapped. Only page tables can tell whether it is,
    /// since a forked process may have made its own copy.
    #[inline]
    pub fn users(
        &self,
        location: &PageLocation,
        mut visit: impl FnMut(User) -> Result<()>,
    ) -> Result<()> {
        // A page that KSM has merged is in no tree.
        if location.mapping & MAPPING_KINDS == MAPPING_KINDS {
            return Ok(());
        }
        // Some kernels count a hugetlb page's index in pages of its own size.
        for &shift in &[0, 9, 18][..if location.large { 3 } else { 1 }] {
            let index = at(location.index << shift, location.within);
            self.areas(location.mapping, index, |area, address| {
                visit(User { mm: area.mm, address, shared: area.flags & VM_SHARED != 0 })
                    .map(ControlFlow::Continue)
            })?;
        }
        Ok(())
    }

    fn area(&self, area: u64, anonymous: bool) -> Result<Area> {
        let (kernel, o) = (&self.kernel, self.offsets);
        let half = |which: usize| kernel.u32(area, o.first_anon_index[which]).map(u64::from);
        let first_index =
            if anonymous { half(0)? | half(1)? << 32 } else { kernel.u64(area, o.first_index)? };
        let [start, end, mm, flags] =
            [o.start, o.end, o.mm, o.flags].map(|it| kernel.u64(area, it));
        Ok(Area { first_index, start: start?, end: end?, mm: mm?, flags: flags? })
    }

    /// Visits the VMAs that cover an index of a mapping, each with the index's address in that VMA.
    #[inline(always)]
    fn areas(
        &self,
        mapping: u64,
        index: u64,
        mut visit: impl FnMut(&Area, u64) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        match self.sole_area.get().filter(|&(last, _)| last == mapping) {
            Some((_, area)) => {
                area.address_of(index).map_or(Ok(()), |at| visit(&area, at).map(drop))
            }
            None => self.search_areas(mapping, index, &mut visit),
        }
    }

    fn search_areas(
        &self,
        mapping: u64,
        index: u64,
        visit: &mut dyn FnMut(&Area, u64) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        const RIGHT: Offset = 8;
        const LEFT: Offset = 16;
        let (kernel, o, anonymous) = (&self.kernel, self.offsets, mapping & ANONYMOUS != 0);
        let (root, node) = if anonymous { (o.anon_root, o.chain) } else { (o.file_root, o.area) };
        // A red-black tree of any real size is shallower than this.
        let (mut pending, mut depth) = ([0; 64], 0);
        let top = kernel.u64(mapping & !MAPPING_KINDS, root)?;
        let mut link = top;
        for _ in 0..1 << 20 {
            kernel.memory.tick()?;
            let member = link.wrapping_sub(node.link);
            if link == 0 || kernel.u64(member, node.subtree_last)? < index {
                let Some(last) = usize::checked_sub(depth, 1) else { return Ok(()) };
                (link, depth) = (pending[last], last);
                continue;
            }
            let area = if anonymous { kernel.u64(member, o.chain_area)? } else { member };
            let area = self.area(area, anonymous)?;
            let (left, right) = (kernel.u64(link, LEFT)?, kernel.u64(link, RIGHT)?);
            if (link, left, right) == (top, 0, 0) {
                self.sole_area.set(Some((mapping, area)));
            }
            if let Some(address) = area.address_of(index)
                && visit(&area, address)?.is_break()
            {
                return Ok(());
            }
            if index >= area.first_index {
                *pending.get_mut(depth).ok_or(Fault::Broken(link))? = right;
                depth += 1;
            }
            link = left;
        }
        Err(Fault::Cycle(link))
    }
}
