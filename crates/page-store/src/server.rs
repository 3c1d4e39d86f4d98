//! Serves a store to enrolled hosts.

use std::net::TcpListener;
use std::sync::Arc;

use yagura_api::channel::{self, Channel};
use yagura_api::identity::Identity;
use yagura_api::peer::store_reply::Failure;
use yagura_api::peer::store_request::Request;
use yagura_api::peer::{Keys, StoreReply, StoreRequest};

use crate::{Error, Instance, Key, MAX_PAGES, PAGE, Store};

pub fn serve(listener: &TcpListener, identity: &Identity, store: Arc<dyn Store>) -> ! {
    channel::serve(listener, identity, move |channel, peer| {
        match serve_connection(channel, &*store) {
            Ok(()) | Err(channel::Error::Closed) => {}
            Err(error) => tracing::warn!(%peer, %error, "closed a connection after an error"),
        }
    })
}

fn unpack(keys: Keys) -> Vec<Key> {
    keys.pages.into_iter().zip(keys.versions).map(|(page, version)| Key { page, version }).collect()
}

/// Returns a part of `buffer` that fits the pages of `keys`.
fn buffer_for<'a>(keys: &[Key], buffer: &'a mut Vec<u8>) -> Result<&'a mut [u8], channel::Error> {
    if keys.len() > MAX_PAGES {
        return Err(channel::Error::Malformed);
    }
    buffer.resize(buffer.len().max(keys.len() * PAGE), 0);
    Ok(&mut buffer[..keys.len() * PAGE])
}

/// Serves one connection until it ends.
pub fn serve_connection(mut channel: Channel, store: &dyn Store) -> Result<(), channel::Error> {
    channel.set_read_timeout(None)?;
    let mut buffer = Vec::new();
    loop {
        let StoreRequest { space, request } = channel.receive()?;
        let (mut reply, mut bulk) = (StoreReply::default(), 0);
        let outcome = match request {
            Some(Request::Room(_)) => store.room(&space).and_then(|pages| {
                let Instance { id, machine } = store.instance()?;
                (reply.room, reply.instance) = (pages, id.get());
                reply.boot_id = machine.boot_id.unwrap_or_default();
                Ok(())
            }),
            Some(Request::Reserve(pages)) => store.reserve(&space, pages),
            Some(Request::Put(keys)) => {
                let keys = unpack(keys);
                let data = buffer_for(&keys, &mut buffer)?;
                match channel.receive_bulk(data) {
                    Err(damaged @ channel::Error::Damaged) => Err(damaged.into()),
                    received => received.map(|()| store.put(&space, &keys, data))?,
                }
            }
            Some(Request::Get(keys)) => {
                let keys = unpack(keys);
                let data = buffer_for(&keys, &mut buffer)?;
                store.get(&space, &keys, data).map(|()| bulk = data.len())
            }
            Some(Request::Delete(keys)) => store.delete(&space, &unpack(keys)),
            Some(Request::Purge(versions)) => store.purge(&space, versions.first..=versions.last),
            Some(Request::Forget(_)) => store.forget(&space),
            None => Err(Error::Refused(
                "the store's version of Yagura is too old for this request. Upgrade the store"
                    .into(),
            )),
        };
        reply.failure = outcome.err().map(|error| match error {
            Error::Full => Failure::Full(true),
            Error::Unknown => Failure::Unknown(true),
            Error::Missing(mut pages) => {
                reply.also_missing = pages.split_off(pages.len().min(1));
                Failure::Missing(pages.pop().unwrap_or_default())
            }
            Error::Unreachable(channel::Error::Damaged) => Failure::Damaged(true),
            error => Failure::Refused(error.to_string()),
        });
        channel.send(&reply, &buffer[..bulk])?;
    }
}
