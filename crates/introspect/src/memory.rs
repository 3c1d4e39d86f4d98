//! Reading the virtual memory of a process.

use std::time::Instant;

use crate::Result;

pub trait ProcessMemory {
    /// Reads a process's memory, where it is resident.
    fn read_process(
        &self,
        pid: u32,
        address: u64,
        buffer: &mut [u8],
        deadline: Instant,
    ) -> Result<()>;
}
