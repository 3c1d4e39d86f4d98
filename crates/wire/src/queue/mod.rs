//! A byte queue each way in pages that host and guest share.
//!
//! ```text
//! page 0:  the host's status word | the guest's
//! then:    RING bytes of requests, RING bytes of replies
//! status:  bytes written (32 bits), bytes read (upper 24 of 32), sleep count (8; odd while asleep)
//! ```
//!
//! A side that has nothing to do polls for a while, then marks itself asleep and blocks on its
//! doorbell. A side that advances a counter rings the doorbell of a sleeping peer. Each side keeps its
//! counters privately and only publishes them, so a hostile peer can corrupt bytes but cannot cause
//! an access outside the rings.
//!
//! These pages are the only guest memory that a tool ever writes, and the guest can reclaim them
//! without notice: by SIGKILL, kexec or a reset. So the host writes each word by compare-and-swap,
//! against a random *guard*. The guest keeps the free part of the request ring filled with the guard,
//! and the host's status is XORed with it. Once the guest has put anything else there, the swap fails and
//! changes nothing, however long the tool was stopped beforehand.
//!
//! QEMU's dirty log does not see the host's writes. A copy of the VM that lacks one has the guard in
//! its place, so the worker there refuses the request as one that never arrived.

mod local;
mod polling;
mod remote;

use std::io::{self, Read, Write};
use std::num::NonZeroU64;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering};

pub use self::local::LocalEnd;
pub use self::polling::PollingBackoff;
pub use self::remote::{RemoteEnd, RemotePages};
use crate::PAGE;

const RING: usize = 128 << 10;
/// The size of the shared area.
pub const QUEUE_BYTES: usize = PAGE + 2 * RING;
/// A writer only waits on a full ring, so free space is published in steps of this size.
const STEP: u32 = RING as u32 / 4;
/// The status words lie this far apart, so that they share no cache line or prefetched pair of lines.
const LINE: usize = 128;
const WORD: usize = 8;

#[inline(always)]
fn status_word(written: u32, read: u32, sleep_count: u8) -> u64 {
    u64::from(read & !(STEP - 1) | u32::from(sleep_count)) << 32 | u64::from(written)
}

/// The room in a ring for a side that has written this much, given its peer's status.
#[inline(always)]
fn free_bytes(written: u32, peer: u64) -> u32 {
    let read = (peer >> 32) as u32 & !(STEP - 1);
    (RING as u32).wrapping_sub(written.wrapping_sub(read))
}

/// How one side waits for the other, and wakes it.
pub trait Doorbell {
    /// Polls `ready` for as long as is worthwhile. Returns whether it came true.
    fn spin(&mut self, ready: impl Fn() -> bool) -> bool;
    /// Blocks until the peer rings. May return early.
    fn sleep(&mut self) -> io::Result<()>;
    /// Wakes the peer.
    fn ring(&mut self) -> io::Result<()>;
}

#[derive(Clone, Copy)]
struct Area(NonNull<u8>);

impl Area {
    #[inline(always)]
    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: callers pass aligned offsets within the area, which outlives the queue.
        unsafe { AtomicU64::from_ptr(self.0.as_ptr().add(offset).cast()) }
    }

    #[inline(always)]
    fn status(&self, of_host: bool) -> &AtomicU64 {
        self.word(if of_host { 0 } else { LINE })
    }

    /// The word of the request ring at an aligned position.
    #[inline(always)]
    fn request(&self, position: u32) -> &AtomicU64 {
        self.word(PAGE + position as usize % RING / WORD * WORD)
    }

    /// Up to `len` contiguous bytes of a ring, from `position` on.
    #[inline(always)]
    fn span(&self, of_host: bool, position: u32, len: usize) -> (*mut u8, usize) {
        let at = position as usize % RING;
        (self.0.as_ptr().wrapping_add(PAGE + usize::from(!of_host) * RING + at), len.min(RING - at))
    }

    fn free_requests(&self, first: u32, len: u32, guard: u64) {
        let (start, len) = self.span(true, first, len as usize);
        // SAFETY: within the ring, and the host leaves these bytes alone until they are announced.
        (0..len / WORD)
            .for_each(|index| unsafe { start.cast::<u64>().add(index).write_volatile(guard) });
    }
}

/// Initialises zeroed pages in the guest, before the host learns where they are.
///
/// # Safety
///
/// As for [`Queue::new`].
pub unsafe fn prepare(area: NonNull<u8>, guard: NonZeroU64) {
    Area(area).free_requests(0, RING as u32, guard.get());
    Area(area).status(true).store(guard.get(), Ordering::Release);
}

/// Each request must be written in one call, since it is padded to whole words.
pub type HostEnd<B> = Queue<B, true>;
pub type GuestEnd<B> = Queue<B, false>;

/// One end of the queue.
pub struct Queue<B, const IS_HOST: bool> {
    area: Area,
    guard: u64,
    doorbell: B,
    written: u32,
    read: u32,
    sleep_count: u8,
    /// The status that we last published.
    published: u64,
    /// The peer's sleep count when we last checked it, so that we ring only once for each sleep.
    last_peer_sleep_count: u8,
    /// What the peer's counters last allowed; refreshed only when used up.
    writable: usize,
    readable: usize,
}

// SAFETY: the area is not tied to a thread, and `&mut self` orders this end's accesses.
unsafe impl<B: Send, const IS_HOST: bool> Send for Queue<B, IS_HOST> {}

impl<B: Doorbell, const IS_HOST: bool> Queue<B, IS_HOST> {
    /// # Safety
    ///
    /// `area` must be page-aligned, and stay readable and writable for [`QUEUE_BYTES`] as long as the
    /// queue lives. No Rust reference may point into it.
    pub unsafe fn new(area: NonNull<u8>, guard: NonZeroU64, doorbell: B) -> Self {
        let (area, guard) = (Area(area), guard.get());
        Self {
            area,
            guard,
            doorbell,
            written: 0,
            read: 0,
            sleep_count: 0,
            published: 0,
            last_peer_sleep_count: 0,
            writable: RING,
            readable: 0,
        }
    }

    pub fn doorbell(&mut self) -> &mut B {
        &mut self.doorbell
    }

    #[inline(always)]
    fn peer(area: Area, guard: u64) -> u64 {
        area.status(!IS_HOST).load(Ordering::Acquire) ^ if IS_HOST { 0 } else { guard }
    }

    /// Publishes our status. Later loads are not reordered before it.
    #[inline(always)]
    fn publish(&mut self) -> io::Result<()> {
        let status = status_word(self.written, self.read, self.sleep_count);
        let (word, before) =
            (self.area.status(IS_HOST), std::mem::replace(&mut self.published, status));
        if IS_HOST {
            return compare_and_swap(word, before ^ self.guard, status ^ self.guard);
        }
        word.store(status, Ordering::Release);
        barrier();
        Ok(())
    }

    /// Waits until `amount`, computed from the peer's status, is not zero.
    #[inline(always)]
    fn wait(&mut self, amount: impl Fn(u64) -> u32) -> io::Result<usize> {
        let (area, guard) = (self.area, self.guard);
        let amount = || amount(Self::peer(area, guard));
        loop {
            match amount() as usize {
                0 => {}
                bytes @ ..=RING => return Ok(bytes),
                _ if !IS_HOST && becomes_valid(amount) => continue,
                _ => return Err(corrupt()),
            }
            if !self.doorbell.spin(|| amount() != 0) {
                self.sleep_count = self.sleep_count.wrapping_add(1);
                self.publish()?;
                if amount() == 0 {
                    self.doorbell.sleep()?;
                }
                self.sleep_count = self.sleep_count.wrapping_add(1);
                self.publish()?;
            }
        }
    }

    #[inline(always)]
    fn notify_peer(&mut self) -> io::Result<()> {
        self.publish()?;
        let sleep_count = (Self::peer(self.area, self.guard) >> 32) as u8;
        if std::mem::replace(&mut self.last_peer_sleep_count, sleep_count) == sleep_count
            || sleep_count & 1 == 0
        {
            return Ok(());
        }
        self.doorbell.ring()
    }

    /// Advances past `len` bytes, which must be readable and contiguous.
    #[inline(always)]
    fn consume(&mut self, len: usize) -> io::Result<()> {
        let (first, read) = (self.read & !(STEP - 1), self.read.wrapping_add(len as u32));
        (self.read, self.readable) = (read, self.readable - len);
        let freed = (read & !(STEP - 1)).wrapping_sub(first);
        if freed == 0 {
            return Ok(());
        }
        if !IS_HOST {
            self.area.free_requests(first, freed, self.guard);
        }
        self.notify_peer()
    }
}

impl<B: Doorbell> HostEnd<B> {
    /// Fails if the guest has reused the queue's first page.
    #[inline(always)]
    pub fn check(&self) -> io::Result<()> {
        std::sync::atomic::fence(Ordering::Acquire);
        let is_ours = self.area.status(true).load(Ordering::Relaxed) == self.published ^ self.guard;
        if is_ours { Ok(()) } else { Err(pages_reclaimed()) }
    }
}

impl<B: Doorbell> GuestEnd<B> {
    /// Skips the padding after the last request.
    #[inline(always)]
    pub fn next_request(&mut self) -> io::Result<()> {
        self.consume(self.readable % WORD)
    }
}

/// Every write by the host goes through this.
#[inline(always)]
fn compare_and_swap(word: &AtomicU64, expected: u64, new: u64) -> io::Result<()> {
    word.compare_exchange(expected, new, Ordering::SeqCst, Ordering::Relaxed)
        .map(drop)
        .map_err(|_| pages_reclaimed())
}

/// Keeps a store ahead of a later load. The compiler's own fence is a locked instruction, which QEMU
/// makes an ordinary one when it emulates a single vCPU.
#[inline(always)]
fn barrier() {
    // SAFETY: it only orders memory accesses.
    unsafe { std::arch::asm!("mfence", options(nostack, preserves_flags)) };
}

/// Like `ptr::copy_nonoverlapping`, but without a call for the sizes of most keys and values.
#[inline(always)]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's contract. Each arm covers `len` with two pieces that may overlap.
    unsafe {
        let ends = |piece: usize| {
            ptr::copy_nonoverlapping(from, to, piece);
            ptr::copy_nonoverlapping(from.add(len - piece), to.add(len - piece), piece);
        };
        match len {
            4..8 => ends(4),
            8..16 => ends(8),
            16..=32 => ends(16),
            // libc would use `rep movsb`, which an emulator runs a byte at a time.
            2048.. => {
                let [from, to] = [from.cast_mut(), to].map(<*mut u8>::cast::<[u64; 8]>);
                for index in 0..len / 64 {
                    let words = from.add(index).read_unaligned();
                    to.add(index).write_unaligned(words);
                    std::sync::atomic::compiler_fence(Ordering::SeqCst);
                }
                to.byte_add(len - 64).write_unaligned(from.byte_add(len - 64).read_unaligned());
            }
            _ => ptr::copy_nonoverlapping(from, to, len),
        }
    }
}

/// A [`RemoteEnd`] may write its status a byte at a time, and a counter then seems to go backwards.
#[cold]
fn becomes_valid(amount: impl Fn() -> u32) -> bool {
    (0..1000).any(|_| {
        std::thread::sleep(std::time::Duration::from_millis(1));
        amount() as usize <= RING
    })
}

#[cold]
fn corrupt() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the shared queue is corrupt")
}

#[cold]
fn pages_reclaimed() -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        "the guest has reclaimed the pages of the shared queue",
    )
}

// The `_exact` and `_all` methods are spelled out so that they inline: under emulation, each call
// and return in the guest costs as much as dozens of instructions.
impl<B: Doorbell, const IS_HOST: bool> Read for Queue<B, IS_HOST> {
    #[inline(always)]
    fn read_exact(&mut self, mut buffer: &mut [u8]) -> io::Result<()> {
        while !buffer.is_empty() {
            let len = self.read(buffer)?;
            buffer = &mut buffer[len..];
        }
        Ok(())
    }

    #[inline(always)]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.read;
        if self.readable == 0 && !buffer.is_empty() {
            let readable = self.wait(|peer| (peer as u32).wrapping_sub(read))?;
            let mut offset = 0;
            while !IS_HOST && offset < readable as u32 {
                if self.area.request(read.wrapping_add(offset)).load(Ordering::Relaxed)
                    == self.guard
                {
                    return Err(corrupt());
                }
                offset += WORD as u32;
            }
            self.readable = readable;
        }
        let (from, len) = self.area.span(!IS_HOST, read, buffer.len().min(self.readable));
        // SAFETY: `span` stays inside the ring, and `len` fits the buffer.
        unsafe { copy(from, buffer.as_mut_ptr(), len) };
        self.consume(len).map(|()| len)
    }
}

impl<B: Doorbell, const IS_HOST: bool> Write for Queue<B, IS_HOST> {
    #[inline(always)]
    fn write_all(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            bytes = &bytes[self.write(bytes)?..];
        }
        Ok(())
    }

    #[inline(always)]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.written;
        if self.writable == 0 {
            self.writable = self.wait(|peer| free_bytes(written, peer))?;
        }
        let (to, len) = self.area.span(IS_HOST, written, bytes.len().min(self.writable));
        let taken = if IS_HOST {
            for (index, part) in (0..).zip(bytes[..len].chunks(WORD)) {
                let mut word = [0; WORD];
                word[..part.len()].copy_from_slice(part);
                let place = self.area.request(written.wrapping_add(index * WORD as u32));
                compare_and_swap(place, self.guard, u64::from_ne_bytes(word))?;
            }
            len.next_multiple_of(WORD)
        } else {
            // SAFETY: `span` stays inside the ring, and `len` fits `bytes`.
            unsafe { copy(bytes.as_ptr(), to, len) };
            len
        };
        self.writable -= taken;
        self.written = written.wrapping_add(taken as u32);
        self.notify_peer().map(|()| len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::os::unix::net::UnixStream;
    use std::thread;
    use std::time::Duration;

    use proptest::prelude::*;

    use super::*;

    /// Never polls, so that every wait depends on a wake-up.
    struct BlockingDoorbell(UnixStream);

    impl Doorbell for BlockingDoorbell {
        fn spin(&mut self, _: impl Fn() -> bool) -> bool {
            false
        }
        fn sleep(&mut self) -> io::Result<()> {
            self.0.set_read_timeout(Some(Duration::from_secs(30)))?;
            self.0.read(&mut [0; 64]).map(drop)
        }
        fn ring(&mut self) -> io::Result<()> {
            self.0.write_all(&[1])
        }
    }

    const GUARD: NonZeroU64 = NonZeroU64::new(0x9e37_79b9_7f4a_7c15).unwrap();

    fn pair() -> (HostEnd<BlockingDoorbell>, GuestEnd<BlockingDoorbell>) {
        #[repr(align(4096))]
        struct Pages(#[expect(dead_code)] [u8; QUEUE_BYTES]);
        let area = NonNull::from(Box::leak(Box::new(Pages([0; QUEUE_BYTES])))).cast();
        let (a, b) = UnixStream::pair().unwrap();
        // SAFETY: the area is aligned, zeroed and leaked.
        unsafe {
            prepare(area, GUARD);
            (
                Queue::new(area, GUARD, BlockingDoorbell(a)),
                Queue::new(area, GUARD, BlockingDoorbell(b)),
            )
        }
    }

    /// Allows three writes after each check.
    struct CopiedPages(Area, Cell<u32>);

    // SAFETY: the area is leaked.
    unsafe impl Send for CopiedPages {}

    impl RemotePages for CopiedPages {
        fn read(&self, offset: usize, buffer: &mut [u8]) -> io::Result<()> {
            // SAFETY: the queue stays within its area.
            unsafe { copy(self.0.0.as_ptr().add(offset), buffer.as_mut_ptr(), buffer.len()) };
            Ok(())
        }
        fn allow_writes(&mut self) {
            self.1.set(3);
        }
        fn write(&self, offset: usize, bytes: &[u8]) -> io::Result<bool> {
            let is_allowed = self.1.replace(self.1.get().saturating_sub(1)) > 0;
            for (&byte, at) in bytes.iter().zip(offset..).filter(|_| is_allowed) {
                // SAFETY: as above.
                unsafe { self.0.0.add(at).write_volatile(byte) };
            }
            Ok(is_allowed)
        }
    }

    fn remote_pair() -> (impl Read + Write, GuestEnd<BlockingDoorbell>) {
        let (host, guest) = pair();
        (RemoteEnd::new(CopiedPages(host.area, Cell::new(0)), GUARD, host.doorbell), guest)
    }

    fn check_echo(
        (mut host, mut guest): (impl Read + Write, GuestEnd<BlockingDoorbell>),
        sizes: Vec<usize>,
    ) {
        let expected = sizes.clone();
        let echo = thread::spawn(move || {
            for size in expected {
                let mut message = vec![0; size];
                guest.next_request().and_then(|()| guest.read_exact(&mut message)).unwrap();
                guest.write_all(&message).unwrap();
            }
            guest
        });
        for size in sizes {
            let message: Vec<u8> = (0..size).map(|i| (i % 251 + size) as u8).collect();
            host.write_all(&message).unwrap();
            let mut back = vec![0; size];
            host.read_exact(&mut back).unwrap();
            assert!(back == message);
        }
        echo.join().unwrap();
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 24, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn messages_of_any_size_echo_back(
            sizes in prop::collection::vec(prop_oneof![1..64usize, 1..3 * RING], 1..24),
        ) {
            check_echo(pair(), sizes.clone());
            check_echo(remote_pair(), sizes);
        }
    }

    #[test]
    fn an_out_of_range_counter_is_an_error() {
        let (mut host, guest) = pair();
        guest.area.status(false).store(RING as u64 + 1, Ordering::Release);
        assert_eq!(host.read(&mut [0; 8]).unwrap_err().kind(), io::ErrorKind::InvalidData);
    }

    #[test]
    fn the_host_changes_no_page_that_the_guest_has_reused() {
        for (page, filling) in [(0, 0), (0, 7), (1, 0), (2, u64::MAX)] {
            let (mut host, guest) = pair();
            let words =
                || (page * PAGE..(page + 1) * PAGE).step_by(WORD).map(|at| guest.area.word(at));
            words().for_each(|word| word.store(filling, Ordering::Relaxed));
            assert!(host.write_all(&[1; 2 * PAGE]).is_err());
            assert!(words().all(|word| word.load(Ordering::Relaxed) == filling));
            assert_eq!(host.check().is_err(), page == 0);
        }
    }

    #[test]
    fn a_remote_end_changes_no_page_that_the_guest_has_reused() {
        for page in 0..3 {
            let (mut host, guest) = remote_pair();
            let words =
                || (page * PAGE..(page + 1) * PAGE).step_by(WORD).map(|at| guest.area.word(at));
            words().for_each(|word| word.store(0, Ordering::Relaxed));
            assert!(host.write_all(&[1; 2 * PAGE]).is_err());
            assert!(words().all(|word| word.load(Ordering::Relaxed) == 0));
        }
    }

    #[test]
    fn a_request_that_is_partly_missing_from_a_copy_is_refused() {
        let (mut host, mut guest) = pair();
        host.write_all(&[1; 64]).unwrap();
        guest.area.request(56).store(GUARD.get(), Ordering::Relaxed);
        assert_eq!(guest.read(&mut [0; 4]).unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
}
