//! A store on another machine.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use yagura_api::channel::{self, Channel};
use yagura_api::identity::{Identity, Role};
use yagura_api::peer::store_reply::Failure;
use yagura_api::peer::store_request::Request;
use yagura_api::peer::{Keys, StoreReply, StoreRequest, Versions};
use yagura_wire::text::printable;

use crate::{ATTEMPTS, Error, Instance, Key, Machine, PAGE, Result, Store, lock};

/// Each call has a connection to itself, so a fault never waits behind an eviction.
pub struct Remote {
    address: String,
    identity: Identity,
    timeout: Duration,
    /// Idle connections: one pool for short calls, and one for calls that send pages.
    idle: [Mutex<Vec<(Channel, SocketAddr)>>; 2],
}

fn pack(keys: &[Key]) -> Keys {
    let (pages, versions) = keys.iter().map(|key| (key.page, key.version)).unzip();
    Keys { pages, versions }
}

impl Remote {
    /// It connects when first used.
    pub fn new(address: &str, identity: &Identity) -> Self {
        Self {
            address: address.into(),
            identity: identity.clone(),
            timeout: channel::TIMEOUT,
            idle: Default::default(),
        }
    }

    /// Returns the reply, and the address that it came from.
    fn exchange(
        &self,
        request: &StoreRequest,
        request_bulk: &[u8],
        reply_bulk: &mut [u8],
    ) -> Result<(StoreReply, SocketAddr), channel::Error> {
        let idle = &self.idle[usize::from(request_bulk.len() > PAGE)];
        let pooled = lock(idle).pop();
        let (mut channel, peer) = match pooled {
            Some(pooled) => pooled,
            None => {
                let new = Channel::connect_with_timeout(
                    &self.address,
                    &self.identity,
                    Role::Store,
                    self.timeout,
                )?;
                new.peer().map(|peer| (new, peer))?
            }
        };
        let mut round_trip = || {
            channel.send_authenticated(request, request_bulk)?;
            let reply: StoreReply = channel.receive()?;
            channel.receive_bulk(if reply.failure.is_none() { reply_bulk } else { &mut [] })?;
            Ok::<_, channel::Error>(reply)
        };
        // After a failure, the other idle connections are probably broken too.
        let reply = round_trip().inspect_err(|_| lock(idle).clear())?;
        lock(idle).push((channel, peer));
        Ok((reply, peer))
    }

    fn call(
        &self,
        space: &str,
        request: Request,
        request_bulk: &[u8],
        reply_bulk: &mut [u8],
    ) -> Result<(StoreReply, SocketAddr)> {
        use channel::Error::{Closed, Damaged, Io, Malformed, Tls};
        let (request, mut attempts) =
            (StoreRequest { space: space.into(), request: Some(request) }, 1);
        let (mut reply, peer) = loop {
            match self.exchange(&request, request_bulk, reply_bulk) {
                // An idle connection was closed meanwhile, or data was corrupted in transit.
                Err(Closed | Malformed | Tls(_))
                | Ok((StoreReply { failure: Some(Failure::Damaged(_)), .. }, _))
                    if attempts < ATTEMPTS =>
                {
                    attempts += 1
                }
                Err(Io(_)) if attempts == 1 => attempts += 1,
                outcome => break outcome?,
            }
        };
        match reply.failure.take() {
            None => Ok((reply, peer)),
            Some(Failure::Full(_)) => Err(Error::Full),
            Some(Failure::Unknown(_)) => Err(Error::Unknown),
            Some(Failure::Damaged(_)) => Err(Damaged.into()),
            Some(Failure::Missing(page)) => {
                Err(Error::Missing([vec![page], reply.also_missing].concat()))
            }
            Some(Failure::Refused(why)) => {
                Err(Error::Refused(printable(&why).chars().take(200).collect()))
            }
        }
    }

    fn call_without_bulk(&self, space: &str, request: Request) -> Result<()> {
        self.call(space, request, &[], &mut []).map(drop)
    }
}

impl Store for Remote {
    fn instance(&self) -> Result<Instance> {
        let (reply, peer) = self.call("none", Request::Room(true), &[], &mut [])?;
        let boot_id = Some(reply.boot_id).filter(|id| !id.is_empty());
        Ok(Instance::new(reply.instance, Machine::at(vec![peer.ip()], boot_id)))
    }

    fn room(&self, space: &str) -> Result<u64> {
        self.call(space, Request::Room(true), &[], &mut []).map(|(reply, _)| reply.room)
    }

    fn reserve(&self, space: &str, pages: u64) -> Result<()> {
        self.call_without_bulk(space, Request::Reserve(pages))
    }

    fn put(&self, space: &str, keys: &[Key], data: &[u8]) -> Result<()> {
        self.call(space, Request::Put(pack(keys)), data, &mut []).map(drop)
    }

    fn get(&self, space: &str, keys: &[Key], data: &mut [u8]) -> Result<()> {
        self.call(space, Request::Get(pack(keys)), &[], data).map(drop)
    }

    fn delete(&self, space: &str, keys: &[Key]) -> Result<()> {
        // In parts that each fit a message.
        keys.chunks(16 << 10)
            .try_for_each(|keys| self.call_without_bulk(space, Request::Delete(pack(keys))))
    }

    fn purge(&self, space: &str, versions: RangeInclusive<u64>) -> Result<()> {
        let (first, last) = versions.into_inner();
        self.call_without_bulk(space, Request::Purge(Versions { first, last }))
    }

    fn forget(&self, space: &str) -> Result<()> {
        self.call_without_bulk(space, Request::Forget(true))
    }

    fn with_timeout(&self, timeout: Duration) -> Option<Arc<dyn Store>> {
        Some(Arc::new(Self { timeout, ..Self::new(&self.address, &self.identity) }))
    }
}
