//! Splits huge pages of a tmpfs file, and tells which pages are certainly small.
//!
//! To punch a hole in a part of a huge page, the kernel zeroes that part and then tries to split the
//! page. If anything holds a reference to it, the zeros stay, and the call still succeeds. Checking
//! afterwards is too late for whoever has read them. So the page must be split and checked first.
//!
//! Linux has no call that only splits a page, but two that do so on the side. Each can fail silently.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, fallocate};

use crate::mapping::{Advice, Mapping};
use crate::{HUGE_PAGE, PAGE};

/// In an entry of `/proc/PID/pagemap`.
const PRESENT: u64 = 1 << 63;
const FRAME: u64 = (1 << 55) - 1;
/// `KPF_COMPOUND_HEAD` and `KPF_COMPOUND_TAIL` in `/proc/kpageflags`.
const COMPOUND: u64 = 1 << 15 | 1 << 16;

pub struct Splitter {
    file: File,
    pagemap: File,
    flags: File,
}

fn read_words(file: &File, first: u64, count: usize) -> io::Result<Vec<u64>> {
    let mut words = vec![[0; 8]; count];
    file.read_exact_at(words.as_flattened_mut(), 8 * first)?;
    Ok(words.into_iter().map(u64::from_ne_bytes).collect())
}

fn bytes(pages: &Range<u64>) -> Range<u64> {
    pages.start * PAGE..pages.end * PAGE
}

impl Splitter {
    /// Fails unless this process may see page frames and their flags, which needs `CAP_SYS_ADMIN`.
    pub fn new(file: &File) -> io::Result<Self> {
        let (pagemap, flags) = (File::open("/proc/self/pagemap")?, File::open("/proc/kpageflags")?);
        let splitter = Self { file: file.try_clone()?, pagemap, flags };
        let on_stack = std::ptr::from_ref(&splitter).addr() as u64;
        match splitter.frames(on_stack, 1)?[..] {
            [Some(frame)] => read_words(&splitter.flags, frame, 1).map(|_| splitter),
            _ => Err(io::ErrorKind::PermissionDenied.into()),
        }
    }

    fn frames(&self, address: u64, count: usize) -> io::Result<Vec<Option<u64>>> {
        let frame = |entry: u64| Some(entry & FRAME).filter(|&it| entry & PRESENT != 0 && it != 0);
        Ok(read_words(&self.pagemap, address / PAGE, count)?.into_iter().map(frame).collect())
    }

    /// Those of `pages` that may be part of a larger page. It fills any hole among them.
    pub fn large_pages(&self, pages: Range<u64>) -> io::Result<Vec<u64>> {
        let mapping = Mapping::new(&self.file, bytes(&pages))?;
        mapping.advise(bytes(&pages), Advice::PopulateRead)?;
        let (address, count) = (mapping.address(&bytes(&pages)) as u64, pages.clone().count());
        let (before, mut flags) = (self.frames(address, count)?, Vec::new());
        for run in before.chunk_by(|a, b| a.is_some() && a.map(|frame| frame + 1) == *b) {
            flags.extend(match run[0] {
                Some(first) => read_words(&self.flags, first, run.len())?,
                None => vec![COMPOUND],
            });
        }
        // The flags of a frame from which the kernel has moved the page say nothing about it.
        let after = self.frames(address, count)?;
        let is_large = |at: usize| flags[at] & COMPOUND != 0 || before[at] != after[at];
        Ok((0..count).filter(|&at| is_large(at)).map(|at| pages.start + at as u64).collect())
    }

    /// Tries to split the huge page that contains `page`, which must not be a hole. That works if no
    /// process maps it, or only `process`, whose mapping of the file starts at `base`.
    pub fn split(&self, page: u64, (process, base): (BorrowedFd, u64)) -> io::Result<()> {
        // Advice for all of a huge page would not split it.
        let range = libc::iovec {
            iov_base: (base + page * PAGE / HUGE_PAGE * HUGE_PAGE) as *mut _,
            iov_len: (HUGE_PAGE - PAGE) as usize,
        };
        let (call, advice) = (libc::SYS_process_madvise, Advice::Cold as i32);
        // SAFETY: it reads one `iovec`, and the advice changes no memory.
        unsafe { libc::syscall(call, process.as_raw_fd(), &raw const range, 1usize, advice, 0u32) };

        let bytes = bytes(&(page..page + 1));
        let mapping = Mapping::new(&self.file, bytes.clone())?;
        mapping.advise(bytes.clone(), Advice::PopulateRead)?;
        mapping.advise(bytes, Advice::Cold)
    }

    /// Tries to split `page` off its huge page, whoever maps that, by punching out a byte that is
    /// zero already. Nothing may write to `page` meanwhile.
    pub fn split_unchanging(&self, page: u64) -> io::Result<()> {
        let mut contents = [0; PAGE as usize];
        self.file.read_exact_at(&mut contents, page * PAGE)?;
        let Some(at) = contents.iter().position(|&byte| byte == 0) else { return Ok(()) };
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(fallocate(&self.file, flags, page * PAGE + at as u64, 1)?)
    }
}
