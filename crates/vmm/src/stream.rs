//! The hypervisor's migration stream, where it carries guest memory.

use std::time::Duration;

use crate::error::Result;

/// A part of the stream in which no page occurs twice. Pages have their numbers in the RAM file.
#[derive(Default)]
pub struct RamChunk {
    pub bytes: Vec<u8>,
    /// Sorted pages, each with the offset of its contents in `bytes`.
    pub pages: Vec<(u64, usize)>,
    /// The pages that hold only zeros.
    pub zero: Vec<u64>,
    /// The memory of devices, such as ROMs and DIMMs, as pieces that the destination can load between
    /// any two pages.
    pub device_memory: Vec<Vec<u8>>,
    /// Whether the hypervisor goes back to lower addresses after this chunk.
    pub ends_pass: bool,
    /// Whether the guest has stopped.
    pub is_stopped: bool,
    /// Whether only the state of the devices follows.
    pub is_last: bool,
}

/// An outgoing stream. The hypervisor stops the guest by itself, once the dirty pages would fit in
/// the downtime at the rate at which they are read here. Every method blocks.
pub trait RamStream: Send {
    /// Refills `chunk` with about `bytes` of the stream.
    fn next_chunk(&mut self, chunk: &mut RamChunk, bytes: usize, timeout: Duration) -> Result<()>;

    /// After the last chunk: the rest of the stream, and whether the guest had been running until the
    /// hypervisor stopped it.
    fn device_state(&mut self, timeout: Duration) -> Result<(Vec<u8>, bool)>;
}

/// The stream that a waiting hypervisor loads. Every method blocks.
pub trait IncomingStream: Send + Sync {
    /// Writes whole sections of the source's stream.
    fn write_state(&self, bytes: &[u8]) -> Result<()>;

    /// Writes `pages`, whose `contents` lie end to end, and clears the pages in `zero`.
    fn write_pages(&self, pages: &[u64], contents: &[u8], zero: &[u64]) -> Result<()>;
}
