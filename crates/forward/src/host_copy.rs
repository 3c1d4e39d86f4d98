//! The host's memory behind a tool's mapping, and how the tool's addresses come to show it.
//!
//! Every mapping has a host copy, which takes no memory while the tool sees the guest's own pages
//! instead. When those must be released, what the tool has yet to read is copied, and the copy takes
//! their place at the same addresses.

use std::ptr::{self, NonNull};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};
use yagura_guest_ram::Window;
use yagura_wire::PAGE;
use yagura_wire::mirror::{PERF_HEAD, PERF_TAIL, SharedMemory};
use yagura_wire::session::Shape;

use crate::Result;

/// Shared anonymous memory, unmapped when dropped. A ring's data is in it once.
pub struct HostCopy(Window);

/// How a mapping's host copy appears in the tool. It is valid as long as the [`HostCopy`].
#[derive(Clone, Copy)]
pub struct View {
    copy: Window,
    pub tool: Window,
    pub shape: Shape,
    pub writable: bool,
}

/// # Safety
///
/// The window must stay mapped while the result is used.
pub unsafe fn memory_of(window: Window) -> SharedMemory {
    let start = NonNull::new(window.start as *mut u8).expect("nothing is mapped at zero");
    // SAFETY: a window is page-aligned, and the caller guarantees the rest.
    unsafe { SharedMemory::new(start, window.len) }
}

impl HostCopy {
    pub fn new(len: usize) -> Result<Self> {
        let (prot, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::NORESERVE);
        // SAFETY: no fixed address, and the advice changes nothing in this process.
        unsafe {
            let start = mm::mmap_anonymous(ptr::null_mut(), len, prot, flags)?;
            let copy = Self(Window { start: start as usize, len });
            mm::madvise(start, len, Advice::LinuxDontFork).map(|()| copy)
        }
    }

    pub fn window(&self) -> Window {
        self.0
    }

    pub fn view(&self, tool: Window, shape: Shape, writable: bool) -> View {
        View { copy: self.0, tool, shape, writable }
    }
}

impl Drop for HostCopy {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours. The tool's own mappings of it are separate.
        let _ = unsafe { mm::munmap(self.0.start as *mut _, self.0.len) };
    }
}

impl View {
    /// Makes `len` bytes of the copy from `from` on appear in the tool at `to`, in one step.
    unsafe fn show_part(&self, from: usize, to: usize, len: usize) -> Result<()> {
        let len = len.min(self.tool.len.saturating_sub(to));
        if len == 0 {
            return Ok(());
        }
        let (from, to) = ((self.copy.start + from) as *mut _, (self.tool.start + to) as *mut _);
        // SAFETY: with an old length of zero, mremap() maps shared pages once more. The caller owns
        // the range that this replaces.
        unsafe {
            mm::mremap_fixed(from, 0, len, MremapFlags::MAYMOVE, to)?;
            if self.writable { Ok(()) } else { mm::mprotect(to, len, MprotectFlags::READ) }
        }
    }

    /// # Safety
    ///
    /// As for [`Self::show`].
    pub unsafe fn show_first_page(&self) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.show_part(0, 0, PAGE) }
    }

    /// # Safety
    ///
    /// The tool's range must be this mapping's, and the copy must exist.
    pub unsafe fn show(&self) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe {
            self.show_part(0, 0, self.copy.len)?;
            match self.shape {
                Shape::Ring | Shape::UserRing => {
                    self.show_part(PAGE, self.copy.len, self.copy.len - PAGE)
                }
                Shape::Plain | Shape::PerfRing => Ok(()),
            }
        }
    }

    /// Replaces the guest's pages with the copy while the tool may be reading them. `consumed` is a
    /// ring buffer's consumer position.
    ///
    /// # Safety
    ///
    /// As for [`Self::show`].
    pub unsafe fn take_over(&self, consumed: Option<u64>) -> Result<()> {
        if self.tool.len < self.copy.len {
            return Err(Errno::INVAL);
        }
        // SAFETY: both stay mapped, by the caller's guarantee.
        let [copy, guest] = [self.copy, Window { len: self.copy.len, ..self.tool }]
            .map(|window| unsafe { memory_of(window) });
        let copy_range = |(offset, len)| {
            // SAFETY: within both mappings.
            unsafe {
                let [from, to] = [self.tool, self.copy].map(|it| (it.start + offset) as *mut u8);
                ptr::copy_nonoverlapping(from, to, len);
            }
        };
        match (self.shape, consumed) {
            // The control page is a copy already, so the tool reads nothing beyond its head.
            (Shape::PerfRing, _) if self.writable => {
                copy.ring_ranges(copy.load(PERF_TAIL), copy.load(PERF_HEAD)).for_each(copy_range)
            }
            (Shape::Ring, Some(consumed)) => {
                // SAFETY: passed on to the caller.
                let produced = unsafe { self.freeze_producer_page()? };
                // A tool must not take a record's header from the guest and its body from the copy.
                let deadline = Instant::now() + Duration::from_millis(20);
                let mut end = consumed;
                // If the distance is impossible, the guest has reused the page.
                while end < produced && produced - consumed <= guest.ring_size() {
                    end = guest.end_of_committed(end, produced).min(produced);
                    if Instant::now() > deadline {
                        break;
                    }
                }
                if end > consumed || produced.wrapping_sub(consumed) <= guest.ring_size() {
                    guest.ring_ranges(consumed, produced).for_each(copy_range);
                }
                let _ = copy.add(0, end.wrapping_sub(copy.load(0)));
            }
            _ => copy_range((0, self.copy.len)),
        }
        // SAFETY: passed on to the caller.
        unsafe { self.show() }
    }

    /// Stops the producer position that the tool sees. Returns one that is at least as late as any
    /// that it has seen.
    unsafe fn freeze_producer_page(&self) -> Result<u64> {
        // SAFETY: the guest's page is shared, so it can be mapped once more. The rest is passed on to
        // the caller.
        unsafe {
            let again = mm::mremap(self.tool.start as *mut _, 0, PAGE, MremapFlags::MAYMOVE)?;
            let guest = memory_of(Window { start: again as usize, len: PAGE });
            let _ = memory_of(self.copy).add(0, guest.load(0));
            let produced = self.show_first_page().map(|()| guest.load(0));
            mm::munmap(again, PAGE).and(produced)
        }
    }
}
