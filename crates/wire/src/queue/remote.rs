//! The host's end of a queue whose pages cannot be mapped, but only read and written by system calls.
//!
//! There is no compare-and-swap then. Instead, this end checks that the words which it is about to
//! write still hold the guard, and writes only within a short time of that check. The guest keeps such
//! a queue in pages that outlive its worker, so it cannot reuse them within that time.

use std::io::{self, Read, Write};
use std::num::NonZeroU64;

use super::{Doorbell, LINE, RING, STEP, WORD, corrupt, free_bytes, pages_reclaimed, status_word};
use crate::PAGE;

/// The queue's pages. An access may be split into bytes, in ascending order.
pub trait RemotePages {
    fn read(&self, offset: usize, buffer: &mut [u8]) -> io::Result<()>;
    /// Allows writes for a short time from now.
    fn allow_writes(&mut self);
    /// Writes within one page. Returns false, and writes nothing, if that time is over.
    fn write(&self, offset: usize, bytes: &[u8]) -> io::Result<bool>;
}

/// Each request must be written in one call, or in pieces of whole words.
pub struct RemoteEnd<P, B> {
    pages: P,
    doorbell: B,
    guard: u64,
    written: u32,
    read: u32,
    sleep_count: u8,
    published: u64,
    peer: u64,
    last_peer_sleep_count: u8,
    /// How many bytes of the request ring, from `written` on, held the guard at the last check.
    checked: usize,
    readable: usize,
}

fn read_word(pages: &impl RemotePages, offset: usize) -> io::Result<u64> {
    let mut word = [0; WORD];
    pages.read(offset, &mut word).map(|()| u64::from_ne_bytes(word))
}

impl<P: RemotePages, B: Doorbell> RemoteEnd<P, B> {
    pub fn new(pages: P, guard: NonZeroU64, doorbell: B) -> Self {
        Self {
            pages,
            doorbell,
            guard: guard.get(),
            written: 0,
            read: 0,
            sleep_count: 0,
            published: 0,
            peer: 0,
            last_peer_sleep_count: 0,
            checked: 0,
            readable: 0,
        }
    }

    pub fn doorbell(&mut self) -> &mut B {
        &mut self.doorbell
    }

    /// How many bytes can be written to the request ring in one piece, within one page.
    fn room(&self) -> usize {
        let free = free_bytes(self.written, self.peer) as usize;
        free.min(PAGE - self.written as usize % PAGE)
    }

    /// Fails if the guest has reused the status word, or the place of the next write.
    fn check(&mut self) -> io::Result<()> {
        self.pages.allow_writes();
        let mut words = [[0; WORD]; PAGE / WORD];
        let words = &mut words[..self.room() / WORD];
        self.pages.read(PAGE + self.written as usize % RING, words.as_flattened_mut())?;
        if read_word(&self.pages, 0)? != self.published ^ self.guard
            || words.iter().any(|word| *word != self.guard.to_ne_bytes())
        {
            return Err(pages_reclaimed());
        }
        self.checked = size_of_val(words);
        Ok(())
    }

    fn write_checked(&mut self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        while !self.pages.write(offset, bytes)? {
            self.check()?;
        }
        Ok(())
    }

    fn publish(&mut self) -> io::Result<()> {
        let status = status_word(self.written, self.read, self.sleep_count);
        self.write_checked(0, &(status ^ self.guard).to_ne_bytes())?;
        self.published = status;
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        Ok(())
    }

    fn load_peer(&mut self) -> io::Result<()> {
        for _ in 0..1000 {
            let before = std::mem::replace(&mut self.peer, read_word(&self.pages, LINE)?);
            // A change in more than the lowest byte may have been seen in part.
            if (before ^ self.peer) >> 8 == 0 {
                return Ok(());
            }
        }
        Err(corrupt())
    }

    fn notify_peer(&mut self) -> io::Result<()> {
        self.publish()?;
        self.load_peer()?;
        let sleep_count = (self.peer >> 32) as u8;
        let is_new = std::mem::replace(&mut self.last_peer_sleep_count, sleep_count) != sleep_count;
        if is_new && sleep_count & 1 == 1 { self.doorbell.ring() } else { Ok(()) }
    }

    /// Waits until `amount`, computed from the peer's status, is not zero.
    fn wait(&mut self, amount: impl Fn(u64) -> u32) -> io::Result<usize> {
        while amount(self.peer) == 0 {
            let pages = &self.pages;
            let seen = std::cell::Cell::new(None);
            let is_ready = || {
                seen.set(read_word(pages, LINE).ok());
                seen.get().is_none_or(|peer| amount(peer) != 0)
            };
            if !self.doorbell.spin(is_ready) {
                self.sleep_count = self.sleep_count.wrapping_add(1);
                self.publish()?;
                self.load_peer()?;
                if amount(self.peer) == 0 {
                    self.doorbell.sleep()?;
                }
                self.sleep_count = self.sleep_count.wrapping_add(1);
                self.publish()?;
            }
            match seen.get().filter(|peer| (peer ^ self.peer) >> 8 == 0 && amount(*peer) != 0) {
                Some(peer) => self.peer = peer,
                None => self.load_peer()?,
            }
        }
        Some(amount(self.peer) as usize).filter(|&bytes| bytes <= RING).ok_or_else(corrupt)
    }
}

impl<P: RemotePages, B: Doorbell> Read for RemoteEnd<P, B> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.read;
        if self.readable == 0 && !buffer.is_empty() {
            self.readable = self.wait(|peer| (peer as u32).wrapping_sub(read))?;
        }
        let at = read as usize % RING;
        let len = buffer.len().min(self.readable).min(RING - at);
        self.pages.read(PAGE + RING + at, &mut buffer[..len])?;
        (self.read, self.readable) = (read.wrapping_add(len as u32), self.readable - len);
        if (self.read ^ read) >= STEP {
            self.notify_peer()?;
        }
        Ok(len)
    }
}

impl<P: RemotePages, B: Doorbell> Write for RemoteEnd<P, B> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.checked == 0 {
            let written = self.written;
            self.wait(|peer| free_bytes(written, peer))?;
            self.check()?;
        }
        let len = bytes.len().min(self.checked);
        let mut padded = [0; PAGE];
        padded[..len].copy_from_slice(&bytes[..len]);
        let padded = &padded[..len.next_multiple_of(WORD)];
        self.write_checked(PAGE + self.written as usize % RING, padded)?;
        self.checked = self.checked.checked_sub(padded.len()).ok_or_else(corrupt)?;
        self.written = self.written.wrapping_add(padded.len() as u32);
        self.notify_peer().map(|()| len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
