//! Pre-copy from a shared RAM file, whose writes the daemon tracks itself.
//!
//! Each round takes the pages that were written, drains disk I/O, and sends them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use yagura_guest_ram::GuestRam;
use yagura_introspect::GuestOs;

use super::batches::{Ranks, room_for_cold};
use super::free::PageScanner;
use super::pace::{Next, Pace, bytes};
use super::router::{Route, Router, Shipment};
use super::stream::Contents;
use super::{Machine, touched, with_throttle};
use crate::bitmap::Bitmap;
use crate::{Drain, Error, PAGE, ReadTracker, Result, Tracker, lock};

/// In pages. Classifying more than this maps a good part of the guest's records of them.
const LARGE_ROUND: u64 = 64 << 10;

pub struct Tracking {
    pub tracker: Tracker,
    pub reads: Option<ReadTracker>,
    pub drain: Box<dyn Drain>,
    /// Whether the guest can have holes punched, which no tracker sees.
    pub balloon: bool,
    pub essential: EssentialPages,
}

/// The guest's kernel and code pages, which a split keeps on the main host if it can. Finding them
/// takes a while, and needs nothing of the destination.
pub struct EssentialPages(Bitmap);

impl EssentialPages {
    /// Without `os`, there are none.
    pub fn find(ram: Arc<GuestRam>, os: Option<Arc<dyn GuestOs>>) -> Self {
        Self(PageScanner { ram, os }.essential())
    }
}

pub struct Sender {
    router: Router,
    tracking: Tracking,
    /// Left out as free, and not written since.
    skipped: Bitmap,
    /// The pages that the guest was seen to use.
    hot: Bitmap,
}

impl Sender {
    pub fn new(route: Route, tracking: Tracking) -> Self {
        let router = Router::new(route, tracking.tracker.name());
        let [skipped, hot] = [(); 2].map(|()| router.scanner.empty());
        Self { router, tracking, skipped, hot }
    }

    fn take_written(&mut self) -> Result<Bitmap> {
        let mut written = self.tracking.tracker.take()?;
        self.hot = self.hot.take().or(&written);
        written.extend(self.router.route.ram.backing().take_host_writes());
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
        with_throttle(machine, |throttle| self.rounds(machine, downtime, pause, throttle))
    }

    fn rounds(
        &mut self,
        machine: &dyn Machine,
        downtime: Duration,
        pause: &mut dyn FnMut() -> Result<()>,
        throttle: &dyn Fn(f64) -> bool,
    ) -> Result<()> {
        let progress = self.router.route.progress.clone();
        let (mut pace, mut quiet, mut last) = (Pace::new(downtime), false, false);
        let mut pending = self
            .take_written()?
            .or(&touched(&self.router.route.ram, self.tracking.tracker.pager())?);
        self.router.started = Instant::now();
        // A VM that is split already has its cold pages in stores.
        if let (Some(room), None) = (self.router.room(), self.tracking.tracker.pager()) {
            pending = self.spill(&pending, room)?;
        }
        let mut number = 0;
        loop {
            number += 1;
            let (began, before) = (Instant::now(), progress.memory_bytes());
            progress.update(|job| {
                (job.rounds, job.phase) = (number, format!("copying, round {number}"))
            });
            self.live_round(&pending, number)?;
            // Between a reset and the next kernel's start, the old kernel's records of free pages
            // are invalid.
            let is_stale = |os: &mut Arc<dyn GuestOs>| !machine.runs(&**os);
            if last && self.router.scanner.os.take_if(is_stale).is_none() {
                return if pace.share < 1.0 { pause() } else { Ok(()) };
            }
            last = false;
            let (sent, time) = ((progress.memory_bytes() - before) / PAGE as u64, began.elapsed());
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
        if self.tracking.drain.is_needed()? {
            self.tracking.drain.wait()?;
        }
        let candidates = self.skipped.take().or(written);
        self.skipped = match written.count() > LARGE_ROUND {
            true => self.router.scanner.sweep_free(&candidates),
            false => self.router.scanner.free(&candidates),
        };
        Ok(candidates.without(&self.skipped))
    }

    fn record_reads(&mut self, among: &Bitmap) -> Result<()> {
        if let Some(reads) = &self.tracking.reads {
            self.hot = self.hot.take().or(&reads.mapped(among)?);
            self.router.route.progress.update(|job| job.history = Some("reads and writes".into()));
        }
        Ok(())
    }

    /// Sends to the stores as many pages as must go there anyway, and returns the others. That buys
    /// time in which to see what the guest uses, and a page that it uses after all is sent again.
    fn spill(&mut self, pending: &Bitmap, room: u64) -> Result<Bitmap> {
        self.router.route.progress.phase("copying cold pages");
        let used = self.in_use(pending)?;
        self.record_reads(&used)?;
        let excess = used.count().saturating_sub(room_for_cold(room));
        let (cold, mut first) =
            (used.clone().without(&self.hot).without(&self.tracking.essential.0), used.like());
        first.extend(cold.pages().take(excess as usize));
        let rest = used.without(&first);
        self.round(&first, Pass::Spill { after: rest.count() })?;
        Ok(rest.or(&self.take_written()?))
    }

    fn live_round(&mut self, written: &Bitmap, number: u32) -> Result<()> {
        let mut pages = self.in_use(written)?;
        if let Some(room) = self.router.room() {
            let placement = lock(&self.router.placement);
            let stored =
                placement.stored.clone().without(&placement.handed_over).without(&self.skipped);
            let main = placement.main.clone().or(&placement.huge);
            drop(placement);
            // The first two rounds cover nearly all of the time, and later ones must be quick.
            if number <= 2 {
                self.record_reads(&stored.clone().or(&pages))?;
            }
            let room = room.saturating_sub(pages.clone().and(&self.hot).or(&main).count());
            pages.extend(stored.and(&self.hot).pages().take(room as usize));
        }
        self.round(&pages, Pass::Live)
    }

    /// With the VM stopped: the pages that were left out and turn out not to be free.
    pub fn confirm(&self) -> Unconfirmed {
        Unconfirmed(self.skipped.clone().without(&self.router.scanner.free(&self.skipped)))
    }

    /// With the devices saved: sends the rest.
    pub fn finish(&mut self, Unconfirmed(unconfirmed): Unconfirmed) -> Result<()> {
        let mut rest = self.take_written()?.or(&unconfirmed);
        if self.tracking.balloon && self.tracking.tracker.pager().is_none() {
            let (filled, placement) =
                (touched(&self.router.route.ram, None)?, lock(&self.router.placement));
            rest = rest.or(&placement.main.clone().or(&placement.stored).without(&filled));
        }
        self.skipped = self.skipped.take().without(&rest);
        self.round(&rest, Pass::Last)
    }

    /// After an already split VM has migrated and is still split: deletes the replicas that were
    /// not handed over, and reserves the new `shares` in the stores.
    pub fn clean_up_stores(&self, shares: &[u64]) {
        if let Some((pager, (stores, _))) =
            self.tracking.tracker.pager().zip(self.router.route.split.as_ref())
        {
            if let Err(error) = stores.reserve(|store_index| shares.get(store_index).copied()) {
                self.router.route.progress.warn(format!(
                    "cannot reserve all the room that the VM may need in its stores: {error}"
                ));
            }
            pager.stop();
            pager.discard_all_but(&lock(&self.router.placement).handed_over);
        }
    }

    fn round(&mut self, pages: &Bitmap, pass: Pass) -> Result<()> {
        let (known, had_room) = {
            let placement = &mut *lock(&self.router.placement);
            let known = placement.main.clone().or(&placement.stored);
            let (had_room, changed) =
                (placement.main.clone().and(pages), self.skipped.clone().or(pages));
            for set in [&mut placement.main, &mut placement.stored, &mut placement.handed_over] {
                *set = set.take().without(&changed);
            }
            placement.used = placement.main.clone().or(&placement.huge).count();
            (known, had_room)
        };
        // With init_on_free the guest relies on a free page being zero.
        self.router.clear(known.clone().and(&self.skipped).pages())?;

        let (ranks, after) = match pass {
            Pass::Spill { after } => {
                (Ranks { excess: pages.clone(), ..Ranks::empty(pages) }, after)
            }
            _ => {
                let rest = pages.clone().without(&had_room);
                let (hot, rest) = (rest.clone().and(&self.hot), rest.without(&self.hot));
                let (essential, cold) = (
                    rest.clone().and(&self.tracking.essential.0),
                    rest.without(&self.tracking.essential.0),
                );
                (Ranks { had_room, hot, essential, cold, excess: pages.like() }, 0)
            }
        };
        self.router.route.progress.update(|job| job.bytes_left = bytes(pages.count() + after));

        let ram = self.router.route.ram.clone();
        let contents =
            self.tracking.tracker.pager().map_or(Contents::Memory(ram.backing()), Contents::Pager);
        let is_stopped = pass == Pass::Last;
        let sent = self.router.send(Shipment {
            contents,
            known: &known,
            ranks,
            makes_huge_pages: !is_stopped,
            is_stopped,
            flushes: true,
        });
        self.router.report(&self.skipped);
        sent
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

/// From [`Sender::confirm`], for [`Sender::finish`].
pub struct Unconfirmed(Bitmap);
