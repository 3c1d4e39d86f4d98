//! Spreads batches of pages over the parallel streams, and remembers where each page has gone.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Instant;

use yagura_api::channel::Channel;
use yagura_guest_ram::GuestRam;
use yagura_introspect::GuestOs;

use super::batches::{Batches, MIN_BATCH, Placement, Ranks};
use super::free::PageScanner;
use super::pace::bytes;
use super::stream::{Contents, Limiter, Round, Stream};
use crate::bitmap::Bitmap;
use crate::pager::Budget;
use crate::{HUGE, PAGE, PageClassifier, PageEncryptor, Progress, Result, Stores, lock};

/// What every sender needs.
pub struct Route {
    pub ram: Arc<GuestRam>,
    pub os: Option<Arc<dyn GuestOs>>,
    pub classifier: Arc<PageClassifier>,
    pub encryptor: PageEncryptor,
    /// Set if the VM is to be split on the destination.
    pub split: Option<(Stores, Budget)>,
    pub streams: Vec<Channel>,
    /// In bytes a second.
    pub bandwidth: Option<u64>,
    pub progress: Arc<Progress>,
}

pub struct Router {
    pub route: Route,
    pub scanner: PageScanner,
    pub placement: Mutex<Placement>,
    pub started: Instant,
    streams: Vec<Stream>,
    limiter: Option<Limiter>,
}

/// What to send at one go.
pub struct Shipment<'a> {
    pub contents: Contents<'a>,
    /// The pages that the destination does not believe to be zero.
    pub known: &'a Bitmap,
    pub ranks: Ranks,
    /// If so, no message about an earlier version of any page may still be on its way.
    pub makes_huge_pages: bool,
    /// With the VM stopped, the bandwidth is not limited.
    pub is_stopped: bool,
    /// Whether to wait until the pages are in place.
    pub flushes: bool,
}

/// How many of its pages a huge page must get. A split VM pays for the others with its `--keep`.
const DENSE_IF_SPLIT: u64 = HUGE / 8 * 7;
const DENSE_IF_WHOLE: u64 = HUGE / 2;
/// In bytes a second. Below this, large batches would leave the destination waiting for too long.
const MIN_BANDWIDTH_FOR_LARGE_BATCHES: u64 = 4 << 20;

impl Router {
    pub fn new(mut route: Route, tracking: &str) -> Self {
        route.progress.update(|job| {
            job.tracking = Some(tracking.into());
            job.history = route.split.as_ref().map(|_| "writes".into());
        });
        let limiter = |bytes_a_second| Limiter { bytes_a_second, free_at: Instant::now().into() };
        Self {
            scanner: PageScanner { ram: route.ram.clone(), os: route.os.clone() },
            placement: Placement::new(route.ram.size() / PAGE as u64).into(),
            limiter: route.bandwidth.map(limiter),
            started: Instant::now(),
            streams: route.streams.drain(..).map(Stream::new).collect(),
            route,
        }
    }

    /// How many pages the main host may be given, if the VM is split.
    pub fn room(&self) -> Option<u64> {
        self.route.split.as_ref().map(|(_, budget)| budget.eviction_threshold())
    }

    /// Tells the destination to drop pages that it has.
    pub fn clear(&mut self, mut pages: impl Iterator<Item = u64>) -> Result<()> {
        while let zero @ [_, ..] = &pages.by_ref().take(16 << 10).collect::<Vec<_>>()[..] {
            self.streams[0].clear(zero.into())?;
        }
        Ok(())
    }

    /// Until this returns, the streams may overtake each other, so no page may be sent again.
    pub fn flush(&mut self) -> Result<()> {
        self.streams.iter_mut().try_for_each(Stream::flush)
    }

    pub fn send(
        &mut self,
        Shipment { contents, known, ranks, makes_huge_pages, is_stopped, flushes }: Shipment,
    ) -> Result<()> {
        let is_fast = self.route.bandwidth.is_none_or(|it| it >= MIN_BANDWIDTH_FOR_LARGE_BATCHES);
        let dense = if self.room().is_some() { DENSE_IF_SPLIT } else { DENSE_IF_WHOLE };
        let dense = (makes_huge_pages && is_fast).then_some(dense);
        let (count, room) = (ranks.count(), self.room().unwrap_or(u64::MAX));
        let batches = Batches::new(ranks, &lock(&self.placement), known, room, dense);
        // Several batches for each stream, so that the destination works while the source does.
        let size = if is_fast { count / (4 * self.streams.len() as u64) } else { 0 };
        let batches = batches.iter(size.clamp(MIN_BATCH, HUGE) as usize);
        let round = Round {
            contents,
            stores: self.route.split.as_ref().map(|(stores, _)| stores),
            placement: &self.placement,
            known,
            limiter: self.limiter.as_ref().filter(|_| !is_stopped),
            started: self.started,
            classifier: &self.route.classifier,
            encryptor: &self.route.encryptor,
            progress: &self.route.progress,
        };
        let (batches, failure) = (Mutex::new(batches), Mutex::new(None));
        let work = |stream: &mut Stream| {
            let mut next =
                std::iter::from_fn(|| lock(&batches).next().filter(|_| lock(&failure).is_none()));
            let sent = next.try_for_each(|batch| stream.send(&round, batch));
            if let Err(error) = sent.and_then(|()| if flushes { stream.flush() } else { Ok(()) }) {
                lock(&failure).get_or_insert(error);
            }
        };
        thread::scope(|scope| {
            let (first, others) = self.streams.split_first_mut().expect("there is a stream");
            // One that cannot be started leaves more for the others.
            for stream in others.iter_mut().take((count / MIN_BATCH) as usize) {
                let _ = thread::Builder::new()
                    .name("stream".into())
                    .spawn_scoped(scope, || work(stream));
            }
            work(first);
        });
        lock(&failure).take().map_or(Ok(()), Err)
    }

    /// Reports where the memory is, given the pages that were left out as free.
    pub fn report(&self, skipped: &Bitmap) {
        let placement = lock(&self.placement);
        let (main, stored) = (bytes(placement.used), bytes(placement.stored.count()));
        self.route.progress.update(|job| {
            (job.main_bytes, job.store_bytes, job.free_bytes) =
                (main, stored, bytes(skipped.count()))
        });
    }
}
