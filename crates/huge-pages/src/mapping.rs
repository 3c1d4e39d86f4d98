//! A mapping of a part of a file, aligned so that it can map huge pages.

use std::ffi::c_void;
use std::fs::File;
use std::ops::Range;
use std::{io, ptr};

use rustix::mm::{self, MapFlags, ProtFlags};

use crate::{HUGE_PAGE, PAGE};

#[derive(Clone, Copy)]
#[repr(i32)]
pub enum Advice {
    PopulateRead = libc::MADV_POPULATE_READ,
    PopulateWrite = libc::MADV_POPULATE_WRITE,
    Collapse = libc::MADV_COLLAPSE,
    Cold = libc::MADV_COLD,
    /// The pages stay in the file, and no longer count as this process's memory.
    Unmap = libc::MADV_DONTNEED,
}

pub struct Mapping {
    /// The addresses that it has reserved, with room to align it.
    reserved: (*mut c_void, usize),
    start: *mut c_void,
    /// The offsets in the file that are mapped.
    bytes: Range<u64>,
}

// SAFETY: the addresses belong to the whole process, and no method changes a field.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps the whole huge pages that overlap `bytes`, which may reach past the end of the file.
    pub fn new(file: &File, bytes: Range<u64>) -> io::Result<Self> {
        let bytes = bytes.start / HUGE_PAGE * HUGE_PAGE..bytes.end.next_multiple_of(HUGE_PAGE);
        let len = (bytes.end - bytes.start) as usize;
        let (room, flags) = (len + HUGE_PAGE as usize, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: a new mapping, wherever there is room.
        let first =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), room, ProtFlags::empty(), flags)? };
        let start = first.map_addr(|address| address.next_multiple_of(HUGE_PAGE as usize));
        let mapping = Self { reserved: (first, room), start, bytes };
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: within the addresses that were just reserved.
        unsafe { mm::mmap(start, len, access, flags, file, mapping.bytes.start)? };
        Ok(mapping)
    }

    pub fn contains(&self, bytes: &Range<u64>) -> bool {
        self.bytes.start <= bytes.start && bytes.start <= bytes.end && bytes.end <= self.bytes.end
    }

    pub fn address(&self, bytes: &Range<u64>) -> *mut c_void {
        assert!(self.contains(bytes));
        self.start.wrapping_byte_add((bytes.start - self.bytes.start) as usize)
    }

    pub fn advise(&self, bytes: Range<u64>, advice: Advice) -> io::Result<()> {
        let bytes = bytes.start / PAGE * PAGE..bytes.end;
        let (start, len) = (self.address(&bytes), (bytes.end - bytes.start) as usize);
        // SAFETY: within the mapping, and no `Advice` changes what the file contains.
        match unsafe { libc::madvise(start, len, advice as i32) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the addresses are ours, and no pointer to them is used any more.
        let _ = unsafe { mm::munmap(self.reserved.0, self.reserved.1) };
    }
}
