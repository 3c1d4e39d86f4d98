//! From virtual addresses to physical ones.

use core::ops::Range;

use crate::{Fault, Memory, PAGE, Result, at};

/// Where the kernel's image is mapped from.
pub const IMAGE_BASE: u64 = 0xffff_ffff_8000_0000;
/// The address bits of a page table entry, or of CR3.
pub const FRAME: u64 = 0x000f_ffff_ffff_f000;
const PRESENT: u64 = 1;
const HUGE: u64 = 1 << 7;
/// Set in a non-present user entry whose page is resident but inaccessible. Its frame bits are
/// inverted.
const PROT_NONE: u64 = 1 << 8;
const NO_EXECUTE: u64 = 1 << 63;

#[derive(Clone, Copy, Debug)]
pub struct PageTables {
    /// The physical address of the top table.
    pub root: u64,
    /// Four or five.
    pub levels: u32,
}

/// The page, of any size, or the unmapped gap that contains an address.
#[derive(Clone, Copy, Debug)]
pub struct Leaf {
    /// What the address translates to.
    pub physical: Option<u64>,
    /// How many bytes remain in this page or gap, from the address on.
    pub left: u64,
    pub executable: bool,
}

impl PageTables {
    pub fn leaf(&self, memory: &impl Memory, address: u64) -> Result<Leaf> {
        let top = 12 + 9 * self.levels;
        if !matches!(address as i64 >> (top - 1), 0 | -1) {
            return Err(Fault::Unmapped(address));
        }
        let (mut table, mut shift) = (self.root, top);
        loop {
            shift -= 9;
            let mut entry = memory.word(at(table, (address >> shift & 511) * 8))?;
            // NUMA balancing does that to idle pages.
            if entry & (PRESENT | PROT_NONE) == PROT_NONE && address >> 63 == 0 {
                entry ^= FRAME | PRESENT;
            }
            let within = address & ((1 << shift) - 1);
            table = entry & FRAME;
            if entry & PRESENT == 0 || shift == 12 || entry & HUGE != 0 {
                let physical = (entry & PRESENT != 0).then_some(table >> shift << shift | within);
                let (left, executable) = ((1 << shift) - within, entry & NO_EXECUTE == 0);
                return Ok(Leaf { physical, left, executable });
            }
        }
    }

    pub fn translate(&self, memory: &impl Memory, address: u64) -> Result<u64> {
        self.leaf(memory, address)?.physical.ok_or(Fault::Unmapped(address))
    }

    pub fn read(&self, memory: &impl Memory, address: u64, buffer: &mut [u8]) -> Result<()> {
        by_page(address, buffer, |address, part| {
            memory.read(self.translate(memory, address)?, part)
        })
    }

    /// Visits the physical ranges that are mapped executable within `range`.
    pub fn executable(
        &self,
        memory: &impl Memory,
        range: Range<u64>,
        mut visit: impl FnMut(Range<u64>),
    ) -> Result<()> {
        let mut address = range.start;
        while address < range.end {
            memory.tick()?;
            let leaf = self.leaf(memory, address)?;
            let len = leaf.left.min(range.end - address);
            if let Some(start) = leaf.physical.filter(|_| leaf.executable) {
                visit(start..start + len);
            }
            address += len;
        }
        Ok(())
    }
}

#[inline]
fn by_page(
    mut address: u64,
    mut buffer: &mut [u8],
    mut read: impl FnMut(u64, &mut [u8]) -> Result<()>,
) -> Result<()> {
    while !buffer.is_empty() {
        let (part, rest) = buffer.split_at_mut(buffer.len().min((PAGE - address % PAGE) as usize));
        read(address, part)?;
        (address, buffer) = (at(address, part.len() as u64), rest);
    }
    Ok(())
}

/// The kernel's address space. Its two linear parts need no walk.
#[derive(Clone, Copy, Debug)]
pub struct AddressMap {
    pub tables: PageTables,
    /// What to add to an offset from [`IMAGE_BASE`], and the length of the image mapping.
    pub phys_base: u64,
    pub image_len: u64,
    /// The start and length of the direct map of all RAM.
    pub direct_base: u64,
    pub direct_len: u64,
}

/// A kernel's memory, by virtual address.
pub struct Kernel<'a, M> {
    pub memory: &'a M,
    pub map: AddressMap,
}

impl<M: Memory> Kernel<'_, M> {
    #[inline(always)]
    pub fn physical(&self, address: u64) -> Result<u64> {
        let map = &self.map;
        let (direct, image) =
            (address.wrapping_sub(map.direct_base), address.wrapping_sub(IMAGE_BASE));
        if direct < map.direct_len {
            Ok(direct)
        } else if image < map.image_len {
            Ok(at(image, map.phys_base))
        } else {
            map.tables.translate(self.memory, address)
        }
    }

    pub fn read(&self, address: u64, buffer: &mut [u8]) -> Result<()> {
        by_page(address, buffer, |address, part| self.memory.read(self.physical(address)?, part))
    }

    /// The aligned `u64` at `offset` from `base`.
    #[inline(always)]
    pub fn u64(&self, base: u64, offset: u64) -> Result<u64> {
        self.memory.word(self.physical(at(base, offset) & !7)?)
    }

    #[inline(always)]
    pub fn u32(&self, base: u64, offset: u64) -> Result<u32> {
        Ok((self.u64(base, offset)? >> (8 * (at(base, offset) & 4))) as u32)
    }

    /// A C string, cut off at the buffer's length.
    pub fn string<'b>(&self, address: u64, buffer: &'b mut [u8]) -> Result<&'b [u8]> {
        let mut len = 0;
        while len < buffer.len() {
            let from = at(address, len as u64);
            let end = buffer.len().min(len + (64 - from % 64) as usize);
            self.read(from, &mut buffer[len..end])?;
            if let Some(nul) = buffer[len..end].iter().position(|&byte| byte == 0) {
                return Ok(&buffer[..len + nul]);
            }
            len = end;
        }
        Ok(buffer)
    }
}
