//! The destination's end of the page streams.

use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::time::{Duration, Instant};

use yagura_api::channel::{Channel, TIMEOUT};
use yagura_api::peer::{Pages, Reply, Request, reply, request};
use yagura_guest_ram::SharedRam;
use yagura_page_store::MAX_PAGES;
use yagura_vmm::IncomingStream;

use crate::pager::Pager;
use crate::{Error, HUGE, PAGE, PageKeys, Result, huge_page_of, lock, runs};

/// Where pages go.
pub enum Sink {
    File {
        file: Arc<SharedRam>,
        /// Set if the VM is split on this host.
        pager: Option<Arc<Pager>>,
    },
    /// For RAM that only the hypervisor can fill.
    Stream(Arc<dyn IncomingStream>),
}

pub struct Receiver {
    keys: PageKeys,
    /// The sender's.
    epoch: u32,
    sink: RwLock<Option<Sink>>,
    last_message: Mutex<Instant>,
}

impl Receiver {
    /// The hypervisor must not use the VM's memory before [`Self::finish`].
    pub fn new(keys: PageKeys, epoch: u32, sink: Sink) -> Result<Self> {
        if let Sink::File { pager: Some(pager), .. } = &sink {
            pager.start_receiving()?;
        }
        let (sink, last_message) = (Some(sink).into(), Instant::now().into());
        Ok(Self { keys, epoch, sink, last_message })
    }

    /// For how long no stream has had a message.
    pub fn idle_time(&self) -> Duration {
        lock(&self.last_message).elapsed()
    }

    /// Notes that something else has arrived, such as a part of a disk.
    pub fn note_activity(&self) {
        *lock(&self.last_message) = Instant::now();
    }

    /// When this returns, no stream changes the VM's memory any more.
    pub fn close(&self) {
        *self.sink.write().unwrap_or_else(PoisonError::into_inner) = None;
    }

    /// Like [`Self::close`], and makes the memory ready for the hypervisor.
    pub fn finish(&self) -> Result<()> {
        match self.sink.write().unwrap_or_else(PoisonError::into_inner).take() {
            Some(Sink::File { pager: Some(pager), .. }) => pager.finish_receiving(),
            _ => Ok(()),
        }
    }

    /// Serves one stream until it ends. The sender is told of a failure.
    pub fn serve(&self, mut channel: Channel) {
        let answer =
            |channel: &mut Channel, reply| channel.send(&Reply { reply: Some(reply) }, &[]);
        let mut buffer = Vec::new();
        let mut next = |channel: &mut Channel| match channel.receive::<Request>()?.request {
            Some(request::Request::Pages(pages)) if pages.carried.len() <= MAX_PAGES => {
                // The sink is locked meanwhile, so the wait needs a limit.
                channel.set_read_timeout(Some(TIMEOUT))?;
                self.install(&pages, channel, &mut buffer)?;
                Ok(channel.set_read_timeout(None)?)
            }
            Some(request::Request::Flush(_)) => Ok(answer(channel, reply::Reply::Ok(true))?),
            _ => Err(Error::Protocol("received an unexpected request on a page stream")),
        };
        let mut outcome = channel.set_read_timeout(None).map_err(Error::from);
        while outcome.is_ok() {
            outcome = next(&mut channel);
            self.note_activity();
        }
        if let Err(error) = outcome {
            let _ = answer(&mut channel, reply::Reply::Refused(error.to_string()));
        }
    }

    /// Reads and decrypts the message's bulk.
    fn read_pages(&self, pages: &Pages, channel: &mut Channel, into: &mut [u8]) -> Result<()> {
        channel.receive_bulk(into)?;
        let failed = self.keys.decrypt(&pages.carried, into);
        failed.first().map_or(Ok(()), |&index| Err(Error::Corrupted(pages.carried[index].number)))
    }

    fn install(&self, pages: &Pages, channel: &mut Channel, buffer: &mut Vec<u8>) -> Result<()> {
        let sink = self.sink.read().unwrap_or_else(PoisonError::into_inner);
        let sink = sink.as_ref().ok_or(Error::Link(yagura_api::channel::Error::Closed))?;
        if !pages.stored.is_empty() && !matches!(sink, Sink::File { pager: Some(_), .. }) {
            return Err(Error::Protocol("received stored pages for a VM that is not split"));
        }
        let carried: Vec<u64> = pages.carried.iter().map(|meta| meta.number).collect();
        buffer.resize(buffer.len().max(carried.len() * PAGE), 0);
        let contents = &mut buffer[..carried.len() * PAGE];
        let (file, pager) = match sink {
            Sink::File { file, pager } => (file, pager),
            Sink::Stream(stream) => {
                self.read_pages(pages, channel, contents)?;
                return Ok(stream.write_pages(&carried, contents, &pages.zero)?);
            }
        };
        let (stored, end) =
            (pages.stored.iter().map(|meta| &meta.number), file.size() / PAGE as u64);
        let mut all = carried.iter().chain(&pages.zero).chain(&pages.hot_pages).chain(stored);
        if all.any(|&page| page >= end) {
            return Err(Error::Protocol("received a page outside the VM's memory"));
        }
        // The memory may end within it.
        let huge_page =
            pages.huge_page.filter(|&first| first % HUGE == 0 && first / HUGE < end / HUGE);
        match (huge_page, pager) {
            (Some(first), Some(pager)) => pager.add_huge_page(first)?,
            (Some(first), None) => _ = file.make_huge(first),
            (None, _) => {}
        }
        // A page that fails its check ends the migration, so it does no harm in the file.
        let whole = huge_page.filter(|&first| huge_page_of(first).eq(carried.iter().copied()));
        let read = |memory: &mut [u8]| self.read_pages(pages, channel, memory);
        // SAFETY: the guest starts only after `finish`, and the source sends a page on another stream
        // only after a flush.
        match whole.and_then(|first| unsafe { file.fill_in_place(first, read) }) {
            Some(outcome) => outcome?,
            None => {
                self.read_pages(pages, channel, contents)?;
                for (at, run) in runs(&carried) {
                    let data = &contents[at * PAGE..][..(run.end - run.start) as usize * PAGE];
                    file.fill(run.start * PAGE as u64, data)?;
                }
            }
        }
        match pager {
            Some(pager) => pager.record_incoming(pages, self.epoch),
            None if pages.zero.is_empty() => Ok(()),
            None => Ok(file.punch(runs(&pages.zero).map(|(_, run)| run))?),
        }
    }
}
