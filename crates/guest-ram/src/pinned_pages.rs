//! Scattered pages, which the daemon reads and writes for a tool as if they lay side by side.

use std::sync::Arc;

use crate::{Backing, Error, Extent, GuestRam, PAGE, Pin, WriteDeadline};

pub struct PinnedPages {
    ram: Arc<GuestRam>,
    pin: Pin,
    /// Where each extent ends, counting all extents before it.
    ends: Vec<u64>,
}

impl PinnedPages {
    pub fn new(ram: Arc<GuestRam>, pin: Pin) -> Self {
        let ends = pin.extents().iter().scan(0, |end, extent| {
            *end += extent.len;
            Some(*end)
        });
        Self { ends: ends.collect(), ram, pin }
    }

    pub fn extents(&self) -> &[Extent] {
        self.pin.extents()
    }

    /// Where the byte at `offset` lies in the backing, and how many bytes from there are contiguous.
    fn locate(&self, offset: u64) -> Result<(u64, u64), Error> {
        let index = self.ends.partition_point(|&end| end <= offset);
        let left = self.ends.get(index).ok_or(Error::OutsidePin)? - offset;
        Ok((self.extents()[index].end() - left, left))
    }

    pub fn read(&self, mut offset: u64, mut buffer: &mut [u8]) -> Result<(), Error> {
        while !buffer.is_empty() {
            let (at, left) = self.locate(offset)?;
            let (part, rest) = buffer.split_at_mut(buffer.len().min(left as usize));
            self.ram.backing().read(at, part, true)?;
            (offset, buffer) = (offset + part.len() as u64, rest);
        }
        Ok(())
    }

    /// Writes bytes within one page of private RAM, which must be pinned for writing. Returns false
    /// if the deadline has passed.
    pub fn write(&self, offset: u64, bytes: &[u8], deadline: WriteDeadline) -> Result<bool, Error> {
        match self.ram.backing() {
            Backing::Private(ram) if offset % PAGE + bytes.len() as u64 <= PAGE => {
                ram.write_before(self.locate(offset)?.0, bytes, deadline)
            }
            _ => Err(Error::OutsidePin),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Access, GuestAddress, PrivateRam, Region};

    #[test]
    fn only_the_pinned_pages_are_reached_in_their_order() {
        let mut memory = memmap2::MmapMut::map_anon(3 * PAGE as usize).unwrap();
        memory.chunks_mut(PAGE as usize).zip(b'a'..).for_each(|(page, byte)| page.fill(byte));
        let extent = Extent { offset: 0, len: 3 * PAGE };
        let private = PrivateRam::open(std::process::id(), vec![(extent, memory.as_ptr() as u64)]);
        let all = Region { start: GuestAddress(0), extent };
        let ram = Arc::new(GuestRam::new(Backing::Private(private.unwrap()), vec![all]).unwrap());
        let pages =
            PinnedPages::new(ram.clone(), ram.pin([(2, 1), (0, 1)], Access::Write).unwrap());

        let write = |offset, bytes| pages.write(offset, bytes, WriteDeadline::soon().unwrap());
        while !write(PAGE, b"x").unwrap() {}
        let mut seam = [0; 3];
        pages.read(PAGE - 1, &mut seam).unwrap();
        assert_eq!(&seam, b"cxa");
        assert!(pages.read(2 * PAGE - 1, &mut seam).is_err() && write(2 * PAGE, b"x").is_err());
    }
}
