//! Spreads batches of pages over the parallel streams, and remembers where each page has gone.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Instant;

use yagura_api::channel::Channel;
use yagura_guest_ram::GuestRam;
use yagura_introspect::GuestOs;

use super::free::PageScanner;
use super::pace::bytes;
use super::stream::{BATCH, Batch, Contents, Limiter, Placement, Round, Stream};
use crate::bitmap::Bitmap;
use crate::pager::Budget;
use crate::{PAGE, PageClassifier, PageEncryptor, Progress, Result, Stores, lock};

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
    pub count: u64,
    /// With the VM stopped, the bandwidth is not limited.
    pub is_stopped: bool,
    /// Whether to wait until the pages are in place.
    pub flushes: bool,
}

/// Cuts sorted pages of one rank into batches.
pub fn batches(
    mut pages: impl Iterator<Item = u64>,
    hot: bool,
    limit: u64,
) -> impl Iterator<Item = Batch> {
    std::iter::from_fn(move || {
        let pages: Vec<_> = pages.by_ref().take(BATCH).collect();
        (!pages.is_empty()).then_some(Batch { pages, hot, limit })
    })
}

/// Some of the main host's room is left for pages that turn out to be hot later.
pub fn room_for_cold(room: u64) -> u64 {
    room - room / 16
}

impl Router {
    pub fn new(mut route: Route, tracking: &str) -> Self {
        route.progress.update(|job| {
            job.tracking = Some(tracking.into());
            job.history = route.split.as_ref().map(|_| "writes".into());
        });
        let empty = || Bitmap::new(route.ram.size() / PAGE as u64);
        let limiter = |bytes_a_second| Limiter { bytes_a_second, free_at: Instant::now().into() };
        Self {
            scanner: PageScanner { ram: route.ram.clone(), os: route.os.clone() },
            placement: Placement { main: empty(), stored: empty(), handed_over: empty(), used: 0 }
                .into(),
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
        Shipment { contents, known, count, is_stopped, flushes }: Shipment,
        batches: impl Iterator<Item = Batch> + Send,
    ) -> Result<()> {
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
            for stream in others.iter_mut().take(count as usize / BATCH) {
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
