//! Pre-copy: the source's end of the page streams.
//!
//! Each round takes the pages that were written, drains disk I/O, and sends them. A page that the
//! guest calls free is left out but stays tracked, and must still be free when the VM has stopped.
//! Pages go to the main host in the order of their rank until it is full, and the rest to stores.

mod free;
mod pace;
mod stream;

use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use yagura_api::channel::Channel;
use yagura_guest_ram::{GuestRam, SharedRam};
use yagura_introspect::GuestOs;

use self::free::PageScanner;
use self::pace::{Next, Pace, bytes};
use self::stream::{BATCH, Batch, Limiter, Placement, Round, Stream};
use crate::bitmap::Bitmap;
use crate::pager::Budget;
use crate::{
    Drain, Error, IoContext, PAGE, PageClassifier, PageEncryptor, Progress, ReadTracker, Result,
    Stores, Tracker, lock,
};

/// In pages. Classifying more than this maps a good part of the guest's records of them.
const LARGE_ROUND: u64 = 64 << 10;

/// What pre-copy needs of the VM.
pub trait Machine: Sync {
    /// Keeps the vCPUs from running for a while.
    fn pause_vcpus(&self, time: Duration) -> Result<()>;

    /// Returns once the host itself no longer writes to guest memory.
    fn quiesce(&self) -> Result<()>;

    /// Whether the first vCPU, which is the one that would be starting another, runs this system.
    fn runs(&self, os: &dyn GuestOs) -> bool;
}

pub struct Parts {
    pub ram: Arc<GuestRam>,
    /// The file behind `ram`.
    pub file: Arc<SharedRam>,
    pub os: Option<Arc<dyn GuestOs>>,
    pub tracker: Tracker,

    pub reads: Option<ReadTracker>,
    pub drain: Box<dyn Drain>,
    /// Whether the guest can have holes punched, which no tracker sees.
    pub balloon: bool,
    pub classifier: Arc<PageClassifier>,
    pub encryptor: PageEncryptor,
    /// Set if the VM is to be split on the destination.
    pub split: Option<(Stores, Budget)>,
    pub streams: Vec<Channel>,
    /// In bytes a second.
    pub bandwidth: Option<u64>,
    pub progress: Arc<Progress>,
}

pub struct Sender {
    parts: Parts,
    scanner: PageScanner,
    streams: Vec<Stream>,
    placement: Mutex<Placement>,
    limiter: Option<Limiter>,
    /// Left out as free, and not written since.
    skipped: Bitmap,
    /// The pages that the guest was seen to use, and its kernel and code pages.
    hot: Bitmap,
    essential: Bitmap,
    started: Instant,
}

/// How many bytes of a VM's memory are in use, and how many more were used and are free.
pub fn estimate(
    ram: Arc<GuestRam>,
    os: Option<Arc<dyn GuestOs>>,
    pager: Option<&crate::pager::Pager>,
) -> Result<(u64, u64)> {
    let touched = touched(ram.shared()?, pager)?;
    let free = PageScanner { ram, os }.sweep_free(&touched).count();
    Ok((bytes(touched.count() - free), bytes(free)))
}

fn touched(file: &SharedRam, pager: Option<&crate::pager::Pager>) -> Result<Bitmap> {
    if let Some(pager) = pager {
        return Ok(pager.touched());
    }
    let mut filled = Bitmap::new(file.size() / PAGE as u64);
    file.filled(|run| filled.add_run(run))?;
    Ok(filled)
}

impl Sender {
    pub fn new(mut parts: Parts) -> Self {
        let empty = || Bitmap::new(parts.ram.size() / PAGE as u64);

        parts.progress.update(|job| {
            job.tracking = Some(parts.tracker.name().into());
            job.history = parts.split.as_ref().map(|_| "writes".into());
        });
        Self {
            scanner: PageScanner { ram: parts.ram.clone(), os: parts.os.clone() },
            placement: Placement { main: empty(), stored: empty(), handed_over: empty(), used: 0 }
                .into(),
            limiter: parts
                .bandwidth
                .map(|bytes_a_second| Limiter { bytes_a_second, free_at: Instant::now().into() }),
            skipped: empty(),
            hot: empty(),
            essential: empty(),
            started: Instant::now(),
            streams: parts.streams.drain(..).map(Stream::new).collect(),
            parts,
        }
    }

    fn take_written(&mut self) -> Result<Bitmap> {
        let mut written = self.parts.tracker.take()?;
        self.hot = self.hot.take().or(&written);
        written.extend(self.parts.file.take_host_writes());
        Ok(written)
    }

    /// Runs pre-copy until the rest would fit in `downtime`. If the VM is throttled by then,
    /// `pause` is called, since it would dirty too many pages again before QEMU stopped it.
    pub fn copy(
        &mut self,
        machine: &dyn Machine,
        downtime: Duration,
        pause: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        thread::scope(|scope| {
            let (throttle, shares) = mpsc::channel();
            let throttler = thread::Builder::new().name("throttle".into());
            let throttler = throttler
                .spawn_scoped(scope, move || throttle_by(&shares, machine))
                .io_context("start a thread")?;
            let copied =
                self.rounds(machine, downtime, pause, &move |share| throttle.send(share).is_ok());
            throttler.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(copied)
        })
    }

    fn rounds(
        &mut self,
        machine: &dyn Machine,
        downtime: Duration,
        pause: &mut dyn FnMut() -> Result<()>,
        throttle: &dyn Fn(f64) -> bool,
    ) -> Result<()> {
        let progress = self.parts.progress.clone();
        let (mut pace, mut quiet, mut last) = (Pace::new(downtime), false, false);
        let mut pending =
            self.take_written()?.or(&touched(&self.parts.file, self.parts.tracker.pager())?);
        self.started = Instant::now();
        if let Some(&(_, budget)) = self.parts.split.as_ref() {
            self.essential = self.scanner.essential();
            // A VM that is split already has its cold pages in stores.
            if self.parts.tracker.pager().is_none() {
                pending = self.spill(&pending, budget)?;
            }
        }
        let mut number = 0;
        loop {
            number += 1;
            let (began, before) = (Instant::now(), progress.report().bytes_sent);
            progress.update(|job| {
                (job.rounds, job.phase) = (number, format!("copying, round {number}"))
            });
            self.live_round(&pending, number)?;
            // Between a reset and the next kernel's start, the old kernel's records of free pages
            // are invalid.
            let is_stale = |os: &mut Arc<dyn GuestOs>| !machine.runs(&**os);
            if last && self.scanner.os.take_if(is_stale).is_none() {
                return if pace.share < 1.0 { pause() } else { Ok(()) };
            }
            last = false;
            let (sent, time) =
                ((progress.report().bytes_sent - before) / PAGE as u64, began.elapsed());
            pending = self.take_written()?;
            let next = pace.next(sent, time, pending.count());
            progress.update(|job| {
                job.dirty_rate = (bytes(pending.count()) as f64 / time.as_secs_f64()) as u64;
                job.throttle_percent = 100.0 * (1.0 - pace.share);
            });
            match next {
                Next::Again if pace.share < 1.0 && !throttle(pace.share) => {
                    return Err(Error::NotConverging);
                }
                Next::Again => {}
                Next::GiveUp => return Err(Error::NotConverging),
                Next::SwitchOver if quiet => last = true,
                // Quiescing may take a while, so convergence is checked once more afterwards.
                Next::SwitchOver => quiet = machine.quiesce().map(|()| true)?,
            }
        }
    }

    /// Drains disk I/O, and returns those of the `written` and the skipped pages that are in use.
    /// Whether a page stays free is known only when the VM has stopped, but pages found to be in
    /// use before then need not be sent during the downtime.
    fn in_use(&mut self, written: &Bitmap) -> Result<Bitmap> {
        if self.parts.drain.is_needed()? {
            self.parts.drain.wait()?;
        }
        let candidates = self.skipped.take().or(written);
        self.skipped = match written.count() > LARGE_ROUND {
            true => self.scanner.sweep_free(&candidates),
            false => self.scanner.free(&candidates),
        };
        Ok(candidates.without(&self.skipped))
    }

    fn record_reads(&mut self, among: &Bitmap) -> Result<()> {
        if let Some(reads) =
            self.parts.reads.as_mut().and_then(|reads| reads.wait().then_some(reads))
        {
            self.hot = self.hot.take().or(&reads.mapped(among)?);
            self.parts.progress.update(|job| job.history = Some("reads and writes".into()));
        }
        Ok(())
    }

    /// Sends to the stores as many pages as must go there anyway, and returns the others. That buys
    /// time in which to see what the guest uses, and a page that it uses after all is sent again.
    fn spill(&mut self, pending: &Bitmap, budget: Budget) -> Result<Bitmap> {
        self.parts.progress.phase("copying cold pages");
        let used = self.in_use(pending)?;
        if !self.parts.reads.as_ref().is_some_and(ReadTracker::is_pending) {
            self.record_reads(&used)?;
        }
        let excess = used.count().saturating_sub(room_for_cold(budget.eviction_threshold()));
        let (cold, mut first) =
            (used.clone().without(&self.hot).without(&self.essential), used.like());
        first.extend(cold.pages().take(excess as usize));
        let rest = used.without(&first);
        self.round(&first, Pass::Spill { after: rest.count() })?;
        Ok(rest.or(&self.take_written()?))
    }

    fn live_round(&mut self, written: &Bitmap, number: u32) -> Result<()> {
        let mut pages = self.in_use(written)?;
        if let Some(&(_, budget)) = self.parts.split.as_ref() {
            let placement = lock(&self.placement);
            let stored =
                placement.stored.clone().without(&placement.handed_over).without(&self.skipped);
            let main = placement.main.clone();
            drop(placement);
            // The first two rounds cover nearly all of the time, and later ones must be quick.
            if number <= 2 {
                self.record_reads(&stored.clone().or(&pages))?;
            }
            let room = budget
                .eviction_threshold()
                .saturating_sub(pages.clone().and(&self.hot).or(&main).count());
            pages.extend(stored.and(&self.hot).pages().take(room as usize));
        }
        self.round(&pages, Pass::Live)
    }

    /// With the VM stopped: the pages that were left out and turn out not to be free.
    pub fn confirm(&self) -> Unconfirmed {
        Unconfirmed(self.skipped.clone().without(&self.scanner.free(&self.skipped)))
    }

    /// With the devices saved: sends the rest.
    pub fn finish(&mut self, Unconfirmed(unconfirmed): Unconfirmed) -> Result<()> {
        let mut rest = self.take_written()?.or(&unconfirmed);
        if self.parts.balloon && self.parts.tracker.pager().is_none() {
            let (filled, placement) = (touched(&self.parts.file, None)?, lock(&self.placement));
            rest = rest.or(&placement.main.clone().or(&placement.stored).without(&filled));
        }
        self.skipped = self.skipped.take().without(&rest);
        self.round(&rest, Pass::Last)
    }

    /// After an already split VM has migrated and is still split: deletes the replicas that were
    /// not handed over, and reserves the new `shares` in the stores.
    pub fn clean_up_stores(&self, shares: &[u64]) {
        if let Some((pager, (stores, _))) =
            self.parts.tracker.pager().zip(self.parts.split.as_ref())
        {
            if let Err(error) = stores.reserve(|store_index| shares.get(store_index).copied()) {
                self.parts.progress.warn(format!(
                    "cannot reserve all the room that the VM may need in its stores: {error}"
                ));
            }
            pager.stop();
            pager.discard_all_but(&lock(&self.placement).handed_over);
        }
    }

    fn round(&mut self, pages: &Bitmap, pass: Pass) -> Result<()> {
        let Parts { file, tracker, split, progress, .. } = &self.parts;
        let (known, had_room) = {
            let placement = &mut *lock(&self.placement);
            let known = placement.main.clone().or(&placement.stored);
            let (had_room, changed) =
                (placement.main.clone().and(pages), self.skipped.clone().or(pages));
            for set in [&mut placement.main, &mut placement.stored, &mut placement.handed_over] {
                *set = set.take().without(&changed);
            }
            placement.used = placement.main.count();
            (known, had_room)
        };
        // With init_on_free the guest relies on a free page being zero.
        let freed = known.clone().and(&self.skipped);
        let mut freed = freed.pages();
        while let zero @ [_, ..] = &freed.by_ref().take(16 << 10).collect::<Vec<_>>()[..] {
            self.streams[0].clear(zero.into())?;
        }

        let (room, after) = match pass {
            Pass::Spill { after } => (0, after),
            _ => (split.as_ref().map_or(u64::MAX, |(_, budget)| budget.eviction_threshold()), 0),
        };
        let hot = pages.clone().and(&self.hot).without(&had_room);
        let rest = pages.clone().without(&self.hot).without(&had_room);
        let (essential, cold) = (rest.clone().and(&self.essential), rest.without(&self.essential));
        let ranks = [
            (&had_room, true, room),
            (&hot, true, room),
            (&essential, false, room_for_cold(room)),
            (&cold, false, room_for_cold(room)),
        ];
        let batches = Mutex::new(ranks.into_iter().flat_map(|(pages, hot, limit)| {
            let mut pages = pages.pages();
            std::iter::from_fn(move || {
                let pages: Vec<_> = pages.by_ref().take(BATCH).collect();
                (!pages.is_empty()).then_some(Batch { pages, hot, limit })
            })
        }));
        progress.update(|job| job.bytes_left = bytes(pages.count() + after));

        let round = Round {
            file,
            pager: tracker.pager(),
            stores: split.as_ref().map(|(stores, _)| stores),
            placement: &self.placement,
            known: &known,
            limiter: self.limiter.as_ref().filter(|_| pass != Pass::Last),
            started: self.started,
            classifier: &self.parts.classifier,
            encryptor: &self.parts.encryptor,
            progress,
        };
        let failure = Mutex::new(None);
        let work = |stream: &mut Stream| {
            let mut next =
                std::iter::from_fn(|| lock(&batches).next().filter(|_| lock(&failure).is_none()));
            if let Err(error) =
                next.try_for_each(|batch| stream.send(&round, batch)).and_then(|()| stream.flush())
            {
                lock(&failure).get_or_insert(error);
            }
        };
        thread::scope(|scope| {
            let (first, others) = self.streams.split_first_mut().expect("there is a stream");
            // One that cannot be started leaves more for the others.
            for stream in others.iter_mut().take(pages.count() as usize / BATCH) {
                let _ = thread::Builder::new()
                    .name("stream".into())
                    .spawn_scoped(scope, || work(stream));
            }
            work(first);
        });

        let placement = lock(&self.placement);
        progress.update(|job| {
            (job.main_bytes, job.store_bytes) =
                (bytes(placement.used), bytes(placement.stored.count()));
            job.free_bytes = bytes(self.skipped.count());
        });
        lock(&failure).take().map_or(Ok(()), Err)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pass {
    /// To stores only, with so many pages to come after it.
    Spill {
        after: u64,
    },
    Live,
    /// With the VM stopped, and so as fast as can be.
    Last,
}

/// Some of the main host's room is left for pages that turn out to be hot later.
fn room_for_cold(room: u64) -> u64 {
    room - room / 16
}

/// From [`Sender::confirm`], for [`Sender::finish`].
pub struct Unconfirmed(Bitmap);

/// Lets the vCPUs run for the latest share of the time, until the sender of `shares` is dropped.
fn throttle_by(shares: &mpsc::Receiver<f64>, machine: &dyn Machine) -> Result<()> {
    let Ok(mut share) = shares.recv() else { return Ok(()) };
    loop {
        let (on, off) = pace::duty(share);
        machine.pause_vcpus(off)?;
        match shares.recv_timeout(on) {
            Ok(next) => share = shares.try_iter().last().unwrap_or(next),
            Err(mpsc::RecvTimeoutError::Timeout) => {}
            Err(mpsc::RecvTimeoutError::Disconnected) => return Ok(()),
        }
    }
}
