//! Guest RAM as the walkers see it, for the length of one query.

use std::cell::Cell;
use std::time::Instant;

use yagura_guest_ram::{Error, GuestAddress, GuestRam};
use yagura_walk::{Fault, Memory, Result};

pub struct Query<'a> {
    ram: &'a GuestRam,
    deadline: Instant,
    ticks: Cell<u32>,
    fetches: bool,
}

impl<'a> Query<'a> {
    pub fn new(ram: &'a GuestRam, deadline: Instant) -> Self {
        Self { ram, deadline, ticks: Cell::new(0), fetches: true }
    }

    /// A query that does not fetch: reading a remote page fails with `Fault::Unavailable`.
    pub fn resident(ram: &'a GuestRam, deadline: Instant) -> Self {
        Self { fetches: false, ..Self::new(ram, deadline) }
    }
}

#[inline(always)]
fn fault(error: Error, address: u64) -> Fault {
    match error {
        Error::NotRam { .. } => Fault::NotRam(address),
        _ => Fault::Unavailable(address),
    }
}

impl Memory for Query<'_> {
    #[inline(always)]
    fn read(&self, address: u64, buffer: &mut [u8]) -> Result<()> {
        let read = match self.fetches {
            true => self.ram.read(GuestAddress(address), buffer),
            false => self.ram.read_resident(GuestAddress(address), buffer),
        };
        read.map_err(|error| fault(error, address))
    }

    #[inline(always)]
    fn word(&self, address: u64) -> Result<u64> {
        let mut bytes = [0; 8];
        self.read(address, &mut bytes).map(|()| u64::from_le_bytes(bytes))
    }

    #[inline(always)]
    fn tick(&self) -> Result<()> {
        // Reading the clock costs as much as several steps.
        if self.ticks.get().is_multiple_of(256) && Instant::now() >= self.deadline {
            return Err(Fault::Deadline);
        }
        self.ticks.set(self.ticks.get().wrapping_add(1));
        Ok(())
    }
}

const LINE: usize = 64;

/// Reads a few scattered words without the mapping, through which each read would fault 64 KiB into
/// this process.
pub struct SparseReader<'a> {
    query: &'a Query<'a>,
    /// The last line that was read, with its address.
    line: Cell<Option<(u64, [u8; LINE])>>,
}

impl<'a> SparseReader<'a> {
    pub fn new(query: &'a Query<'a>) -> Self {
        Self { query, line: Cell::new(None) }
    }
}

impl Memory for SparseReader<'_> {
    fn read(&self, address: u64, buffer: &mut [u8]) -> Result<()> {
        let (start, within) = (address - address % LINE as u64, address as usize % LINE);
        if within + buffer.len() > LINE {
            return self.query.read(address, buffer);
        }
        let line = match self.line.get() {
            Some((at, line)) if at == start => line,
            _ => {
                let mut line = [0; LINE];
                let read = self.query.ram.read_unmapped(GuestAddress(start), &mut line);
                read.map_err(|error| fault(error, address))?;
                self.line.set(Some((start, line)));
                line
            }
        };
        buffer.copy_from_slice(&line[within..][..buffer.len()]);
        Ok(())
    }

    fn tick(&self) -> Result<()> {
        self.query.tick()
    }
}
