//! Where guest-physical addresses lie in the RAM file.

use std::ops::Range;

use vm_memory::{Address, GuestAddress};

use crate::{Error, PAGE};

/// A range of bytes in the RAM file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub offset: u64,
    pub len: u64,
}

impl Extent {
    /// The file's pages of these numbers.
    pub fn of(pages: Range<u64>) -> Self {
        Self { offset: pages.start * PAGE, len: (pages.end - pages.start) * PAGE }
    }

    /// The numbers of the file's pages that it touches.
    pub fn pages(&self) -> Range<u64> {
        self.offset / PAGE..self.end().div_ceil(PAGE)
    }

    pub fn end(&self) -> u64 {
        self.offset + self.len
    }
}

/// Guest-physical addresses that are backed by one extent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    pub start: GuestAddress,
    pub extent: Extent,
}

/// All of a guest's RAM. What lies between regions, such as the PCI hole, is not RAM.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    regions: Vec<Region>,
}

impl Layout {
    /// Checks that the regions are whole pages of a file of `file_len` bytes.
    pub fn new(regions: Vec<Region>, file_len: u64) -> Result<Self, Error> {
        let fits = |&Region { start, extent }: &Region| {
            (start.0 | extent.offset | extent.len).is_multiple_of(PAGE)
                && extent.offset.checked_add(extent.len).is_some_and(|end| end <= file_len)
        };
        if regions.is_empty() || !regions.iter().all(fits) {
            return Err(Error::BadLayout);
        }
        Ok(Self { regions })
    }

    pub fn regions(&self) -> &[Region] {
        &self.regions
    }

    /// The extent behind a range that lies within one region.
    #[inline(always)]
    pub fn extent(&self, address: GuestAddress, len: u64) -> Result<Extent, Error> {
        let within = |region: &Region| {
            let skip = address.checked_offset_from(region.start)?;
            (skip.checked_add(len)? <= region.extent.len)
                .then(|| Extent { offset: region.extent.offset + skip, len })
        };
        // Most of what the kernel allocates lies in the last region.
        match self.regions.iter().rev().find_map(within) {
            Some(extent) => Ok(extent),
            None => Err(Error::NotRam { address: address.0, len }),
        }
    }

    /// The extent behind `count` page frames from number `first` on.
    pub fn frames(&self, first: u64, count: u64) -> Result<Extent, Error> {
        self.extent(GuestAddress(first.saturating_mul(PAGE)), count.saturating_mul(PAGE))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    fn q35_4gib() -> Vec<Region> {
        let half = |start, offset| Region {
            start: GuestAddress(start),
            extent: Extent { offset, len: 2 * GIB },
        };
        vec![half(0, 0), half(4 * GIB, 2 * GIB)]
    }

    #[test]
    fn ram_above_the_hole_follows_ram_below_it() {
        let layout = Layout::new(q35_4gib(), 4 * GIB).unwrap();
        let extent = layout.frames(4 * GIB / PAGE + 1, 2).unwrap();
        assert_eq!(extent, Extent { offset: 2 * GIB + PAGE, len: 2 * PAGE });
    }

    #[test]
    fn frames_outside_ram_are_refused() {
        let layout = Layout::new(q35_4gib(), 4 * GIB).unwrap();
        let (hole, end) = (2 * GIB / PAGE, 6 * GIB / PAGE);
        for (first, count) in [(hole, 1), (hole - 1, 2), (end, 1), (1 << 52, 1), (1, u64::MAX)] {
            assert!(matches!(layout.frames(first, count), Err(Error::NotRam { .. })), "{first}");
        }
    }

    #[test]
    fn a_layout_larger_than_its_file_is_refused() {
        assert!(matches!(Layout::new(q35_4gib(), 3 * GIB), Err(Error::BadLayout)));
    }
}
