//! The pages of a lane's queue.
//!
//! mlock() does not stop compaction from moving a page, but an extra reference does, so the pages
//! sit in a pipe that nobody reads. A BPF array would stay put too, but show up in map listings.
//!
//! A host that cannot write by compare-and-swap asks for pages that outlive the worker. Those are in a
//! file, which only the release of the session removes.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::num::NonZeroU64;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;

use rustix::mm::{MapFlags, ProtFlags};
use rustix::pipe::{IoSliceRaw, PipeFlags, SpliceFlags};
use yagura_wire::queue::{self, QUEUE_BYTES};

use crate::sys::{self, Region};

/// Has a folder for each session, with a file for each lane.
pub const DIR: &str = "/run/yagura-queues";

pub struct QueuePages {
    pub region: Region,
    pub guard: NonZeroU64,
    _pinning_pipe: OwnedFd,
}

impl QueuePages {
    /// With a session and a lane, the pages outlive the worker.
    pub fn new(guard: NonZeroU64, name: Option<(u64, u8)>) -> io::Result<Self> {
        let region = match name {
            Some((session, lane)) => map_file(session, lane)?,
            None => Region::anonymous(QUEUE_BYTES)?,
        };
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

fn map_file(session: u64, lane: u8) -> io::Result<Region> {
    const RAMFS_MAGIC: i64 = 0x8584_58f6;
    // On a disk's file system, the pages could be dropped as soon as the worker has died.
    if ![libc::TMPFS_MAGIC, RAMFS_MAGIC].contains(&rustix::fs::statfs("/run")?.f_type) {
        return Err(io::ErrorKind::Unsupported.into());
    }
    DirBuilder::new().recursive(true).mode(0o700).create(format!("{DIR}/{session}"))?;
    let path = format!("{DIR}/{session}/{lane}");
    let _ = fs::remove_file(&path);
    let mut file = File::create_new(path)?;
    // Written rather than extended, so that a full /run gives an error and not SIGBUS.
    io::Write::write_all(&mut file, &vec![0; QUEUE_BYTES])?;
    let (prot, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::POPULATE);
    Ok(Region::map(file.as_fd(), 0, QUEUE_BYTES, prot, flags)?)
}

pub fn remove_files(session: u64) {
    let _ = fs::remove_dir_all(format!("{DIR}/{session}"));
}

/// The sessions that have files, including those of an earlier proxy.
pub fn sessions_with_files() -> impl Iterator<Item = u64> {
    let entries = fs::read_dir(DIR).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}
