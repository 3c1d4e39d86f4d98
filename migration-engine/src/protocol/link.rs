//! A connection between two daemons.

use std::time::Duration;

use prost::Message;
use yagura_api::channel::{self, Channel};
use yagura_api::peer::{Reply, Request, reply, request};

use crate::{Error, Result};

pub trait Link {
    fn send(&mut self, message: &impl Message, bulk: &[u8]) -> Result<(), channel::Error>;

    fn receive<M: Message + Default>(&mut self) -> Result<M, channel::Error>;

    /// Also true if the connection has closed, which [`Self::receive`] then reports.
    fn has_message_within(&self, timeout: Duration) -> bool;
}

impl Link for Channel {
    fn send(&mut self, message: &impl Message, bulk: &[u8]) -> Result<(), channel::Error> {
        Channel::send(self, message, bulk)
    }

    fn receive<M: Message + Default>(&mut self) -> Result<M, channel::Error> {
        Channel::receive(self)
    }

    fn has_message_within(&self, timeout: Duration) -> bool {
        Channel::has_message_within(self, timeout)
    }
}

/// Sends a request to another daemon. If that daemon has closed the connection, the error is the
/// reason that it gave.
pub fn send_request(link: &mut impl Link, request: request::Request, bulk: &[u8]) -> Result<()> {
    match link.send(&Request { request: Some(request) }, bulk) {
        Err(channel::Error::Closed) => {
            Err(receive_reply(link).err().unwrap_or(channel::Error::Closed.into()))
        }
        sent => Ok(sent?),
    }
}

/// Receives another daemon's reply. A refusal becomes an error.
pub fn receive_reply(link: &mut impl Link) -> Result<reply::Reply> {
    match link.receive::<Reply>()?.reply {
        Some(reply::Reply::Refused(why)) => Err(Error::Refused(why)),
        Some(reply::Reply::OtherImage(other)) => Err(Error::OtherImage(other)),
        reply => reply.ok_or(Error::Protocol("received a reply of an unknown type")),
    }
}
