//! Finds the physical page frames that back our mappings.

use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use rustix::pipe::{IoSliceRaw, PipeFlags, SpliceFlags};
use yagura_wire::PAGE;
use yagura_wire::queue::{self, QUEUE_BYTES};
use yagura_wire::session::Frames;

use crate::sys::{self, Region};

/// The frames of a populated region, or `None` if the kernel does not reveal them.
pub fn of(region: &Region) -> Option<Frames> {
    const PRESENT: u64 = 1 << 63;
    const FRAME: u64 = (1 << 55) - 1;
    let mut entries = vec![[0; 8]; region.len.div_ceil(PAGE)];
    let at = (region.start.addr().get() / PAGE * 8) as u64;
    File::open("/proc/self/pagemap").ok()?.read_exact_at(entries.as_flattened_mut(), at).ok()?;

    let (mut frames, mut next) = (Frames::default(), 0);
    for entry in entries.into_iter().map(u64::from_le_bytes) {
        let frame = entry & FRAME;
        if entry & PRESENT == 0 || frame == 0 {
            return None;
        }
        match frames.count.last_mut() {
            Some(count) if frame == next => *count += 1,
            _ => {
                frames.first.push(frame);
                frames.count.push(1);
            }
        }
        next = frame + 1;
    }
    Some(frames)
}

/// The pages of the call queue.
///
/// mlock() does not stop compaction from moving a page, but an extra reference does, so the pages
/// sit in a pipe that nobody reads. A BPF array would stay put too, but show up in map listings.
pub struct QueuePages {
    pub region: Region,
    pub guard: NonZeroU64,
    _pinning_pipe: OwnedFd,
}

impl QueuePages {
    pub fn new(guard: NonZeroU64) -> io::Result<Self> {
        let region = Region::anonymous(QUEUE_BYTES)?;
        // SAFETY: the region is new, and of that size.
        unsafe { queue::prepare(region.start, guard) };
        let (read, write) = rustix::pipe::pipe_with(PipeFlags::NONBLOCK)?;
        rustix::pipe::fcntl_setpipe_size(&write, QUEUE_BYTES)?;
        // SAFETY: the region is initialised, and shared with nobody while this slice lives.
        let spliced = unsafe {
            let bytes = std::slice::from_raw_parts(region.start.as_ptr(), region.len);
            rustix::pipe::vmsplice(&write, &[IoSliceRaw::from_slice(bytes)], SpliceFlags::NONBLOCK)?
        };
        if spliced != region.len {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        Ok(Self { region, guard, _pinning_pipe: sys::dup_above_tool_fds(read)? })
    }
}
