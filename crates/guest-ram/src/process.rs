//! Reads and writes another process's memory, through /proc.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::{Extent, PAGE, WriteDeadline, read_cache};

/// Flags of an entry in the page map.
pub(crate) const PRESENT_OR_SWAPPED: u64 = 3 << 62;
pub(crate) const SOFT_DIRTY: u64 = 1 << 55;

/// A part of the memory, and its address in the process. That is zero until it is known.
pub type Piece = (Extent, u64);

/// Its open files keep referring to the same process, even if the PID is reused.
pub(crate) struct ProcessMemory {
    memory: File,
    pagemap: File,
    pid: u32,
    pieces: Vec<(Extent, AtomicU64)>,
}

impl ProcessMemory {
    pub fn open(pid: u32, pieces: Vec<Piece>) -> io::Result<Self> {
        let memory = crate::file::open(format!("/proc/{pid}/mem").as_ref())?;
        let pieces = pieces.into_iter().map(|(extent, address)| (extent, address.into())).collect();
        Ok(Self { memory, pagemap: File::open(format!("/proc/{pid}/pagemap"))?, pid, pieces })
    }

    pub fn set_addresses(&self, pieces: &[Piece]) {
        for (extent, address) in &self.pieces {
            let known = pieces.iter().find(|(other, _)| other == extent);
            address.store(known.map_or(0, |(_, address)| *address), Relaxed);
        }
    }

    /// Clears [`SOFT_DIRTY`] for all of the process's pages.
    pub fn clear_soft_dirty(&self) -> io::Result<()> {
        std::fs::write(format!("/proc/{}/clear_refs", self.pid), "4")
    }

    /// Visits the runs of pages that have any of these flags.
    pub fn pages_with(&self, flags: u64, mut visit: impl FnMut(Range<u64>)) -> io::Result<()> {
        let mut entries = vec![[0; 8]; 4096];
        for (extent, _) in &self.pieces {
            for mut page in extent.pages().step_by(entries.len()) {
                let (address, left) = self.locate(page * PAGE)?;
                let count = entries.len().min(left / PAGE as usize);
                let entries = &mut entries[..count];
                self.pagemap.read_exact_at(entries.as_flattened_mut(), address / PAGE * 8)?;
                let is_match = |entry: &[u8; 8]| u64::from_le_bytes(*entry) & flags != 0;
                for run in entries.chunk_by(|a, b| is_match(a) == is_match(b)) {
                    let end = page + run.len() as u64;
                    if is_match(&run[0]) {
                        visit(page..end);
                    }
                    page = end;
                }
            }
        }
        Ok(())
    }

    /// The address for an offset, and how many bytes from there on are in one piece.
    fn locate(&self, offset: u64) -> io::Result<(u64, usize)> {
        let piece =
            self.pieces.iter().find(|(extent, _)| (extent.offset..extent.end()).contains(&offset));
        let (extent, address) = piece.ok_or(io::ErrorKind::UnexpectedEof)?;
        match address.load(Relaxed) {
            0 => Err(io::Error::other("the VM is still being migrated to this host")),
            address => Ok((address + offset - extent.offset, (extent.end() - offset) as usize)),
        }
    }

    pub fn read(&self, mut offset: u64, mut buffer: &mut [u8]) -> io::Result<()> {
        while !buffer.is_empty() {
            let (address, left) = self.locate(offset)?;
            let (part, rest) = buffer.split_at_mut(left.min(buffer.len()));
            read_cache::read(address, part, |buffer, at| self.memory.read_exact_at(buffer, at))?;
            (offset, buffer) = (offset + part.len() as u64, rest);
        }
        Ok(())
    }

    /// Writes bytes that lie within one piece.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        match self.locate(offset)? {
            (address, left) if bytes.len() <= left => self.memory.write_all_at(bytes, address),
            _ => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }

    /// The same, unless the deadline has passed. Returns whether it wrote.
    pub fn write_before(
        &self,
        offset: u64,
        bytes: &[u8],
        deadline: WriteDeadline,
    ) -> io::Result<bool> {
        match self.locate(offset)? {
            (address, left) if bytes.len() <= left => {
                deadline.write_at(self.memory.as_fd(), bytes, address)
            }
            _ => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }

    /// The next page that is present or swapped. Reading any other would allocate it, or at least its page tables.
    pub fn next_touched(&self, mut offset: u64) -> Option<u64> {
        let mut batch = 1;
        loop {
            let (address, left) = self.locate(offset).ok()?;
            let mut entries = vec![[0; 8]; batch.min(left.div_ceil(PAGE as usize))];
            self.pagemap.read_exact_at(entries.as_flattened_mut(), address / PAGE * 8).ok()?;
            match entries
                .iter()
                .position(|entry| u64::from_le_bytes(*entry) & PRESENT_OR_SWAPPED != 0)
            {
                Some(skipped) => return Some(offset + skipped as u64 * PAGE),
                None => (offset, batch) = (offset + entries.len() as u64 * PAGE, 4096),
            }
        }
    }
}
