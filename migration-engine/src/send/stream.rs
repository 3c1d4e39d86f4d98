//! One of the parallel streams: read, classify, encrypt, send.

use std::mem::take;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use yagura_api::channel::Channel;
use yagura_api::peer::{Pages, Protection, request};
use yagura_guest_ram::Backing;
use yagura_vmm::RamChunk;

use super::batches::{Batch, MIN_BATCH, Placement};
use super::pace::bytes;
use crate::bitmap::Bitmap;
use crate::pager::{PageLocation, Pager};
use crate::protocol::{receive_reply, send_request};
use crate::{
    HUGE, PAGE, PageClassifier, PageEncryptor, PageMeta, Progress, Result, Stores, is_zero,
    load_with, lock, retain,
};

/// A store has only a second to answer a put, so a slow network gets smaller ones.
const PUT_TIME: Duration = Duration::from_millis(20);

/// Where the contents of pages are read.
#[derive(Clone, Copy)]
pub enum Contents<'a> {
    Memory(&'a Backing),
    Pager(&'a Pager),
    Chunk(&'a RamChunk),
}

impl Contents<'_> {
    /// Only a pager says where it has found the pages. It fetches remote ones if it `must_fetch`.
    fn read(self, pages: &[u64], buffer: &mut [u8], must_fetch: bool) -> Result<Vec<PageLocation>> {
        match self {
            Self::Pager(pager) => return pager.read(pages, buffer, must_fetch),
            Self::Memory(ram) => load_with(|offset, part| ram.load(offset, part), pages, buffer)?,
            Self::Chunk(chunk) => {
                for (page, contents) in pages.iter().zip(buffer.chunks_exact_mut(PAGE)) {
                    let index = chunk.pages.binary_search_by_key(page, |&(page, _)| page);
                    let (_, at) = chunk.pages[index.expect("the page is from this chunk")];
                    contents.copy_from_slice(&chunk.bytes[at..at + PAGE]);
                }
            }
        }
        Ok(Vec::new())
    }
}

/// What the streams share in one round.
pub struct Round<'a> {
    pub contents: Contents<'a>,
    /// Without stores, the destination gets all of the VM's memory.
    pub stores: Option<&'a Stores>,
    pub classifier: &'a PageClassifier,
    pub encryptor: &'a PageEncryptor,
    pub progress: &'a Progress,
    pub placement: &'a Mutex<Placement>,
    /// The pages that the destination does not believe to be zero.
    pub known: &'a Bitmap,
    pub limiter: Option<&'a Limiter>,
    pub started: Instant,
}

pub struct Limiter {
    pub bytes_a_second: u64,
    pub free_at: Mutex<Instant>,
}

impl Limiter {
    /// How long to wait before sending so much.
    fn delay(&self, bytes: u64) -> Duration {
        let (mut free_at, now) = (lock(&self.free_at), Instant::now());
        *free_at =
            now.max(*free_at) + Duration::from_secs_f64(bytes as f64 / self.bytes_a_second as f64);
        *free_at - now
    }
}

pub struct Stream {
    channel: Channel,
    buffer: Vec<u8>,
    /// How many pages go to a store at a time.
    put_pages: usize,
    unflushed: bool,
}

impl Stream {
    pub fn new(channel: Channel) -> Self {
        let buffer = vec![0; HUGE as usize * PAGE];
        Self { channel, buffer, put_pages: MIN_BATCH as usize, unflushed: false }
    }

    pub fn send(&mut self, round: &Round, mut batch: Batch) -> Result<()> {
        let (mut pages, hot_pages) = (take(&mut batch.pages), take(&mut batch.hot_pages));
        let mut message = Pages { hot: batch.hot, hot_pages, ..Pages::default() };
        let mut copies = Vec::new();
        let must_fetch = batch.must_fetch || round.stores.is_none();
        let found = round.contents.read(&pages, &mut self.buffer, must_fetch)?;
        let (all, mut found) = (pages.len() as u64, found.into_iter());
        retain(&mut pages, &mut self.buffer, |page, data| {
            match found.next().unwrap_or(PageLocation::Contents(None)) {
                PageLocation::Stored(copy) => message.stored.push(copy),
                PageLocation::Contents(copy) if !is_zero(data) => {
                    copies.push(copy);
                    return true;
                }
                _ => message.zero.extend(round.known.has(page).then_some(page)),
            }
            false
        });

        // Pages that stay in their stores leave no room for a huge page.
        batch.dense.take_if(|_| !message.stored.is_empty());
        let carried = {
            let mut placement = lock(round.placement);
            let carried;
            (carried, message.huge_page) = placement.admit(&pages, &batch);
            // Of the others, those that a store has already need not go there again.
            copies[..carried].fill(None);
            message.stored.extend(copies.iter().flatten());
            let handed_over = || message.stored.iter().map(|copy| copy.number);
            placement.handed_over.extend(handed_over());
            placement.stored.extend(handed_over().chain(pages[carried..].iter().copied()));
            carried
        };
        let mut copies = copies.into_iter();
        retain(&mut pages, &mut self.buffer, |_, _| copies.next().flatten().is_none());

        let contents = &mut self.buffer[..pages.len() * PAGE];
        let protections = round.classifier.protections(&pages, contents);
        message.carried = round.encryptor.encrypt(&pages, &protections, contents);
        let delay = round.limiter.map(|limiter| limiter.delay(contents.len() as u64));
        round.progress.sleep(delay.unwrap_or_default())?;
        let (for_main, for_store) = contents.split_at(carried * PAGE);
        if let Some(stores) = round.stores.filter(|_| !for_store.is_empty()) {
            let mut metas = message.carried.split_off(carried);
            put(stores, &mut metas, for_store, &mut self.put_pages)?;
            message.stored.extend(metas);
        }
        if message.carried.len() + message.stored.len() + message.zero.len() > 0 {
            self.unflushed = true;
            send_request(&mut self.channel, request::Request::Pages(message), for_main)?;
        }

        let unsealed =
            protections.iter().filter(|&&protection| protection != Protection::Sealed).count();
        round.progress.update(|job| {
            job.unsealed_bytes += bytes(unsealed as u64);
            job.bytes_sent += bytes(pages.len() as u64);
            job.bytes_left = job.bytes_left.saturating_sub(bytes(all));
            crate::progress::update_rate(job, round.started.elapsed());
        });
        Ok(())
    }

    /// Tells the destination to drop pages that it has.
    pub fn clear(&mut self, zero: Vec<u64>) -> Result<()> {
        self.unflushed = true;
        send_request(
            &mut self.channel,
            request::Request::Pages(Pages { zero, ..Pages::default() }),
            &[],
        )
    }

    /// Waits until all that was sent is in place.
    pub fn flush(&mut self) -> Result<()> {
        if take(&mut self.unflushed) {
            send_request(&mut self.channel, request::Request::Flush(true), &[])?;
            receive_reply(&mut self.channel)?;
        }
        Ok(())
    }
}

/// Stores pages, `size` at a time, and adapts that to the time that it takes.
fn put(
    stores: &Stores,
    mut metas: &mut [PageMeta],
    mut data: &[u8],
    size: &mut usize,
) -> Result<()> {
    while !metas.is_empty() {
        let (count, started) = (metas.len().min(*size), Instant::now());
        let (part, contents);
        ((part, metas), (contents, data)) =
            (metas.split_at_mut(count), data.split_at(count * PAGE));
        // The source still has the pages, so fail rather than leave them with one replica.
        stores.put(part, contents, stores.replicas().min(2))?;
        let fitting = count as f64 * PUT_TIME.div_duration_f64(started.elapsed());
        *size = (fitting as u64).clamp(MIN_BATCH, HUGE).min(4 * *size as u64) as usize;
    }
    Ok(())
}
