//! Reads and writes another process's memory, through /proc.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::{Extent, PAGE};

/// A part of the memory, and its address in the process.
pub type Piece = (Extent, u64);

/// Its open files keep referring to the same process, even if the PID is reused.
pub(crate) struct ProcessMemory {
    memory: File,
    pagemap: File,
    pieces: Vec<Piece>,
}

impl ProcessMemory {
    pub fn open(pid: u32, pieces: Vec<Piece>) -> io::Result<Self> {
        let memory = crate::file::open(format!("/proc/{pid}/mem").as_ref())?;
        Ok(Self { memory, pagemap: File::open(format!("/proc/{pid}/pagemap"))?, pieces })
    }

    /// The address for an offset, and how many bytes from there on are in one piece.
    fn locate(&self, offset: u64) -> io::Result<(u64, usize)> {
        let piece =
            self.pieces.iter().find(|(extent, _)| (extent.offset..extent.end()).contains(&offset));
        let (extent, address) = piece.ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok((address + offset - extent.offset, (extent.end() - offset) as usize))
    }

    pub fn read(&self, mut offset: u64, mut buffer: &mut [u8]) -> io::Result<()> {
        while !buffer.is_empty() {
            let (address, left) = self.locate(offset)?;
            let (part, rest) = buffer.split_at_mut(left.min(buffer.len()));
            self.memory.read_exact_at(part, address)?;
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

    /// The next page that is present or swapped. Reading any other would allocate it, or at least its page tables.
    pub fn next_touched(&self, mut offset: u64) -> Option<u64> {
        const PRESENT_OR_SWAPPED: u8 = 0xc0;
        let mut batch = 1;
        loop {
            let (address, left) = self.locate(offset).ok()?;
            let mut entries = vec![[0; 8]; batch.min(left.div_ceil(PAGE as usize))];
            self.pagemap.read_exact_at(entries.as_flattened_mut(), address / PAGE * 8).ok()?;
            match entries.iter().position(|entry| entry[7] & PRESENT_OR_SWAPPED != 0) {
                Some(skipped) => return Some(offset + skipped as u64 * PAGE),
                None => (offset, batch) = (offset + entries.len() as u64 * PAGE, 4096),
            }
        }
    }
}
