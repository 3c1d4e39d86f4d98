//! Pre-copy from the hypervisor's own migration stream, for RAM that it cannot leave out of that.
//!
//! The hypervisor tracks the writes, and makes passes over the dirty pages until it decides to stop the
//! guest. It is read only a little ahead of what has been sent, so that decision rests on the real rate.
//!
//! A page is found free only after the hypervisor has read it. If the guest writes to it later, it
//! comes again.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use yagura_guest_ram::Backing;
use yagura_vmm::{RamChunk, RamStream};

use super::batches::{Ranks, room_for_cold};
use super::checksums::Checksums;
use super::pace::{Next, Pace, bytes};
use super::router::{Route, Router, Shipment};
use super::stream::Contents;
use super::{Machine, touched, with_throttle};
use crate::bitmap::Bitmap;
use crate::{Error, IoContext, ReadTracker, Result, lock};

const MIN_CHUNK_BYTES: usize = 64 << 10;
const MAX_CHUNK_BYTES: usize = 4 << 20;
/// The two chunks that are on their way when the guest stops take up a quarter of the downtime.
const CHUNKS_IN_DOWNTIME: u32 = 8;

/// What a [`StreamSender`] needs of the VM besides its stream. No method may wait for the hypervisor's
/// monitor, which does not answer while the stopped guest's stream is not read.
pub trait StreamSource {
    /// Passes on a piece of [`RamChunk::device_memory`].
    fn send_device_memory(&mut self, piece: Vec<u8>) -> Result<()>;

    /// Sets the time in which the hypervisor must expect to send the rest before it stops the guest.
    fn set_downtime_limit(&mut self, limit: Duration);

    /// Whether the guest has been reset, which voids its kernel's records of free pages.
    fn was_reset(&self) -> bool;
}

#[derive(Clone, Copy, Default)]
struct Pass {
    pages: u64,
    time: Duration,
    /// The longest wait for a chunk. The hypervisor collects its dirty log once in a pass, which a
    /// throttled vCPU can hold up, and that says nothing of the rate.
    wait: Duration,
}

pub struct StreamSender {
    router: Router,
    /// Left out as free, and not written since.
    skipped: Bitmap,
    /// The pages that the guest was seen to use before the first pass.
    hot: Bitmap,
    /// The pages for which the main host has no room in the first pass.
    excess: Bitmap,
    /// How many passes have ended.
    passes: u32,
    last_pass: Pass,
    pace: Pace,
    downtime: Duration,
    /// The hypervisor's downtime limit after the first pass.
    limit: Duration,
    checksums: Option<Checksums>,
}

impl StreamSender {
    /// Decides where pages go, since they come in the order of their addresses and not of their rank.
    /// It must be called before the hypervisor reads them, which `reads` would take for their use.
    /// If its dirty log `misses_writes`, all pages are checked once the guest has stopped.
    pub fn new(
        route: Route,
        reads: Option<ReadTracker>,
        downtime: Duration,
        misses_writes: bool,
    ) -> Result<Self> {
        let router = Router::new(route, "qemu");
        let (Route { ram, progress, .. }, scanner) = (&router.route, &router.scanner);
        let [skipped, mut hot, mut excess] = [(); 3].map(|()| scanner.empty());
        let touched = touched(ram, None)?;
        let mut left = touched.count();
        if let Some(room) = router.room() {
            let used = touched.clone().without(&scanner.sweep_free(&touched));
            if let Backing::Private(ram) = ram.backing() {
                ram.written(|run| hot.add_run(run))?;
            } else if let Some(reads) = reads {
                hot = reads.mapped(&used)?;
                progress.update(|job| job.history = Some("reads and writes".into()));
            }
            let (idle, essential) = (used.clone().without(&hot), scanner.essential());
            let ranks =
                [idle.clone().without(&essential), idle.and(&essential), used.clone().and(&hot)];
            left = used.count();
            let count = left.saturating_sub(room_for_cold(room));
            excess.extend(ranks.iter().flat_map(Bitmap::pages).take(count as usize));
        }
        progress.update(|job| job.bytes_left = bytes(left));
        ram.backing().take_host_writes();
        Ok(Self {
            router,
            skipped,
            hot,
            excess,
            passes: 0,
            last_pass: Pass::default(),
            pace: Pace::new(downtime),
            downtime,
            // The other half is for the pages that are on their way, and for the devices.
            limit: downtime / 2,
            checksums: misses_writes.then(Checksums::default),
        })
    }

    /// Returns once the guest has stopped, and all of its pages are in place. `timeout` applies to each
    /// read of the stream.
    pub fn copy(
        &mut self,
        machine: &dyn Machine,
        (stream, source): (&mut dyn RamStream, &mut dyn StreamSource),
        timeout: Duration,
    ) -> Result<()> {
        thread::scope(|scope| {
            let ((requests, to_fill), (filled, chunks)) = (mpsc::channel(), mpsc::channel());
            let read = move || {
                for (mut chunk, bytes) in to_fill {
                    let read = stream.next_chunk(&mut chunk, bytes, timeout).map(|()| chunk);
                    let has_more = read.as_ref().is_ok_and(|chunk| !chunk.is_last);
                    if filled.send(read).is_err() || !has_more {
                        return;
                    }
                }
            };
            let reader = thread::Builder::new().name("ram-stream".into());
            reader.spawn_scoped(scope, read).io_context("start a thread")?;
            let first = (RamChunk::default(), MIN_CHUNK_BYTES);
            requests.send(first).map_err(|_| Error::Cancelled)?;
            let mut next = move |spent: RamChunk, bytes| {
                let _ = requests.send((spent, bytes));
                Ok(chunks.recv().map_err(|_| Error::Cancelled)??)
            };
            with_throttle(machine, |throttle| self.passes(&mut next, source, throttle))
        })?;
        let unconfirmed = self.skipped.clone().without(&self.router.scanner.free(&self.skipped));
        let mut rest = if source.was_reset() { self.skipped.clone() } else { unconfirmed };
        let ram = &self.router.route.ram;
        rest.extend(ram.backing().take_host_writes());
        if let Some(checksums) = &self.checksums {
            let sent = touched(ram, None)?.without(&self.skipped);
            rest = rest.or(&checksums.changed(ram.backing(), &sent)?);
        }
        self.send_from_memory(&rest, true)?;
        self.router.report(&self.skipped);
        Ok(())
    }

    /// `next` takes a chunk to refill with so many bytes, and returns the oldest one that is filled.
    fn passes(
        &mut self,
        next: &mut dyn FnMut(RamChunk, usize) -> Result<RamChunk>,
        source: &mut dyn StreamSource,
        throttle: &dyn Fn(f64) -> bool,
    ) -> Result<()> {
        let progress = self.router.route.progress.clone();
        let (mut chunk, mut size) = (RamChunk::default(), MIN_CHUNK_BYTES);
        let (mut began, mut before, mut device_bytes) = (Instant::now(), 0, 0);
        let mut wait = Duration::ZERO;
        self.router.started = began;
        progress.update(|job| (job.rounds, job.phase) = (1, "copying, round 1".into()));
        loop {
            let asked = Instant::now();
            chunk = next(chunk, size)?;
            wait = wait.max(asked.elapsed());
            progress.check()?;
            if chunk.is_stopped {
                progress.phase("switching over");
            }
            if source.was_reset() && self.router.scanner.os.take().is_some() {
                self.send_from_memory(&self.skipped.clone(), false)?;
            }
            for piece in chunk.device_memory.drain(..) {
                device_bytes += piece.len() as u64;
                source.send_device_memory(piece)?;
            }
            self.checksums.iter_mut().for_each(|checksums| checksums.record(&chunk));
            self.send_chunk(&chunk)?;
            if chunk.is_last {
                return Ok(());
            }
            let sent = progress.memory_bytes() + device_bytes;
            let rate = sent as f64 / self.router.started.elapsed().as_secs_f64();
            let rate = self.router.route.bandwidth.map_or(rate, |limit| rate.min(limit as f64));
            size = (rate * (self.downtime / CHUNKS_IN_DOWNTIME).as_secs_f64()) as usize;
            size = size.clamp(MIN_CHUNK_BYTES, MAX_CHUNK_BYTES);
            if chunk.ends_pass {
                self.router.flush()?;
            }
            if chunk.ends_pass && !chunk.is_stopped {
                let pass = Pass { pages: (sent - before) / bytes(1), time: began.elapsed(), wait };
                self.end_pass(pass, source, throttle)?;
                (began, before, wait) = (Instant::now(), sent, Duration::ZERO);
            }
        }
    }

    /// The pages that were dirtied during a pass are known only once the next one has ended.
    fn end_pass(
        &mut self,
        pass: Pass,
        source: &mut dyn StreamSource,
        throttle: &dyn Fn(f64) -> bool,
    ) -> Result<()> {
        let Pass { pages: sent, time, wait } = std::mem::replace(&mut self.last_pass, pass);
        let dirty = pass.pages;
        self.passes += 1;
        let next = (self.passes > 1).then(|| self.pace.next(sent, time - wait, dirty));
        // Short passes are all latency, which the hypervisor takes for a low rate.
        if next == Some(Next::SwitchOver) {
            self.limit = self.limit.saturating_mul(2);
        }
        if matches!(next, None | Some(Next::SwitchOver)) {
            source.set_downtime_limit(self.limit);
        }
        if next == Some(Next::GiveUp) || self.pace.share < 1.0 && !throttle(self.pace.share) {
            return Err(Error::NotConverging);
        }
        self.router.report(&self.skipped);
        self.router.route.progress.update(|job| {
            (job.rounds, job.bytes_left) = (self.passes + 1, 0);
            job.phase = format!("copying, round {}", job.rounds);
            job.throttle_percent = 100.0 * (1.0 - self.pace.share);
            if self.passes > 1 {
                job.dirty_rate = (bytes(dirty) as f64 / time.as_secs_f64()) as u64;
            }
        });
        Ok(())
    }

    /// Forgets where these pages went. Returns those that the destination has, and those of them that
    /// it has on the main host.
    fn withdraw(&mut self, pages: impl Iterator<Item = u64>) -> [Bitmap; 2] {
        let [mut known, mut had_room] = [(); 2].map(|()| self.skipped.like());
        let mut placement = lock(&self.router.placement);
        for page in pages {
            self.skipped.remove(page);
            if placement.main.remove(page) {
                placement.used -= u64::from(!placement.huge.has(page));
                had_room.add(page);
            }
            if placement.stored.remove(page) || had_room.has(page) {
                known.add(page);
            }
        }
        [known, had_room]
    }

    fn send_chunk(&mut self, chunk: &RamChunk) -> Result<()> {
        let pages = || chunk.pages.iter().map(|&(page, _)| page);
        let [known, had_room] = self.withdraw(pages().chain(chunk.zero.iter().copied()));
        let mut all = known.like();
        all.extend(pages());
        // Whether a page stays free is checked when the guest has stopped, so by then it saves nothing.
        let free = if chunk.is_stopped { all.like() } else { self.router.scanner.free(&all) };
        free.runs().for_each(|run| self.skipped.add_run(run));
        // With init_on_free the guest relies on a free page being zero.
        let zero = chunk.zero.iter().copied().chain(free.pages());
        self.router.clear(zero.filter(|&page| known.has(page)))?;

        let mut ranks = Ranks::empty(&all);
        for page in pages().filter(|&page| !free.has(page)) {
            let rank = match () {
                () if had_room.has(page) => &mut ranks.had_room,
                () if self.passes > 0 => &mut ranks.hot,
                () if self.excess.has(page) => &mut ranks.excess,
                () if self.hot.has(page) => &mut ranks.hot,
                () => &mut ranks.cold,
            };
            rank.add(page);
        }
        if self.passes == 0 && self.router.room().is_none() {
            let progress = &self.router.route.progress;
            progress
                .update(|job| job.bytes_left = job.bytes_left.saturating_sub(bytes(free.count())));
        }
        let (contents, is_stopped) = (Contents::Chunk(chunk), chunk.is_stopped);
        // For a whole VM, the destination's hypervisor allocates the memory itself.
        let makes_huge_pages = self.passes == 0 && !is_stopped && self.router.room().is_some();
        self.router.send(Shipment {
            contents,
            known: &known,
            ranks,
            makes_huge_pages,
            is_stopped,
            flushes: false,
        })
    }

    /// Sends pages that the stream has passed, and returns once all pages are in place.
    fn send_from_memory(&mut self, pages: &Bitmap, is_stopped: bool) -> Result<()> {
        self.router.flush()?;
        let ([known, had_room], ram) =
            (self.withdraw(pages.pages()), self.router.route.ram.clone());
        let (contents, cold) = (Contents::Memory(ram.backing()), pages.clone().without(&had_room));
        let ranks = Ranks { had_room, cold, ..Ranks::empty(pages) };
        self.router.send(Shipment {
            contents,
            known: &known,
            ranks,
            makes_huge_pages: false,
            is_stopped,
            flushes: true,
        })
    }
}
