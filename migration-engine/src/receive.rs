//! The destination's end of the page streams.

use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::time::{Duration, Instant};

use yagura_api::channel::Channel;
use yagura_api::peer::{Pages, Reply, Request, reply, request};
use yagura_guest_ram::SharedRam;
use yagura_page_store::MAX_PAGES;
use yagura_vmm::IncomingStream;

use crate::pager::Pager;
use crate::{Error, PAGE, PageKeys, Result, lock, runs};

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
    /// The kernel allows one writer to a tmpfs file at a time, and makes the others spin.
    writing: Mutex<()>,
    last_message: Mutex<Instant>,
}

impl Receiver {
    pub fn new(keys: PageKeys, epoch: u32, sink: Sink) -> Self {
        let (sink, last_message) = (Some(sink).into(), Instant::now().into());
        Self { keys, epoch, sink, writing: Mutex::default(), last_message }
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

    /// Serves one stream until it ends. The sender is told of a failure.
    pub fn serve(&self, mut channel: Channel) {
        let answer =
            |channel: &mut Channel, reply| channel.send(&Reply { reply: Some(reply) }, &[]);
        let mut buffer = Vec::new();
        let mut next = |channel: &mut Channel| match channel.receive::<Request>()?.request {
            Some(request::Request::Pages(pages)) if pages.carried.len() <= MAX_PAGES => {
                buffer.resize(buffer.len().max(pages.carried.len() * PAGE), 0);
                let contents = &mut buffer[..pages.carried.len() * PAGE];
                channel.receive_bulk(contents)?;
                self.install(pages, contents)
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

    fn install(&self, pages: Pages, contents: &mut [u8]) -> Result<()> {
        let sink = self.sink.read().unwrap_or_else(PoisonError::into_inner);
        let sink = sink.as_ref().ok_or(Error::Link(yagura_api::channel::Error::Closed))?;
        let carried: Vec<u64> = pages.carried.iter().map(|meta| meta.number).collect();
        if let Some(&index) = self.keys.decrypt(&pages.carried, contents).first() {
            return Err(Error::Corrupted(carried[index]));
        }
        if !pages.stored.is_empty() && !matches!(sink, Sink::File { pager: Some(_), .. }) {
            return Err(Error::Protocol("received stored pages for a VM that is not split"));
        }
        let (file, pager) = match sink {
            Sink::File { file, pager } => (file, pager),
            Sink::Stream(stream) => {
                return Ok(stream.write_pages(&carried, contents, &pages.zero)?);
            }
        };
        let mut all =
            carried.iter().chain(&pages.zero).chain(pages.stored.iter().map(|meta| &meta.number));
        if all.any(|&page| page >= file.size() / PAGE as u64) {
            return Err(Error::Protocol("received a page outside the VM's memory"));
        }
        for (at, run) in runs(&carried) {
            let _guard = lock(&self.writing);
            file.fill(run.start * PAGE as u64, &contents[at * PAGE..][..run.count() * PAGE])?;
        }
        match pager {
            Some(pager) => pager.record_incoming(&pages, self.epoch),
            None if pages.zero.is_empty() => Ok(()),
            None => Ok(file.punch(runs(&pages.zero).map(|(_, run)| run))?),
        }
    }
}
