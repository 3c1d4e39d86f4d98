//! Connections from the source to the destination, which can be reset or fall silent.

use std::collections::VecDeque;
use std::time::Duration;

use prost::Message;
use yagura_api::channel::Error;

use super::daemon::Daemon;
use super::scheduler::{call, spawn, wait};
use super::world::{DESTINATION, SOURCE, World, require, world};
use crate::protocol::{self, Link, serve_peer};

const READ_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Connection {
    /// By the host that receives them.
    pub messages: [VecDeque<Vec<u8>>; 2],
    pub is_closed_by: [bool; 2],
    /// Until then neither messages nor a close arrive.
    pub silent_until: Duration,
}

/// One host's end of a connection.
pub struct Socket {
    index: usize,
    host: usize,
}

impl World {
    /// Whether a host can tell that a connection has closed.
    pub fn is_closed(&self, index: usize, host: usize) -> bool {
        let Connection { is_closed_by, silent_until, .. } = &self.connections[index];
        is_closed_by[host] || is_closed_by[1 - host] && *silent_until <= self.now
    }

    fn has_message(&self, index: usize, host: usize) -> bool {
        let Connection { messages, silent_until, .. } = &self.connections[index];
        !messages[host].is_empty() && *silent_until <= self.now
    }
}

pub fn connect() -> protocol::Result<Socket> {
    call(SOURCE, "connect", |w| {
        require(w.cut_until <= w.now && w.hosts[DESTINATION].is_listening, "cannot connect")?;
        let index = w.connections.len();
        w.connections.push(Connection::default());
        let accepted = Socket { index, host: DESTINATION };
        spawn(DESTINATION, || _ = serve_peer(&Daemon(DESTINATION), accepted));
        Ok(Socket { index, host: SOURCE })
    })
}

impl Link for Socket {
    fn send(&mut self, message: &impl Message, _: &[u8]) -> Result<(), Error> {
        call(self.host, "send", |w| {
            if w.is_closed(self.index, self.host) {
                return Err(Error::Closed);
            }
            w.connections[self.index].messages[1 - self.host].push_back(message.encode_to_vec());
            Ok(())
        })
    }

    fn receive<M: Message + Default>(&mut self) -> Result<M, Error> {
        if !self.has_message_within(READ_TIMEOUT) {
            return Err(Error::TimedOut);
        }
        call(self.host, "receive", |w| {
            let message = w.connections[self.index].messages[self.host].pop_front();
            M::decode(&*message.ok_or(Error::Closed)?).map_err(|_| Error::Malformed)
        })
    }

    fn has_message_within(&self, timeout: Duration) -> bool {
        let &Self { index, host } = self;
        wait(timeout, move |w| w.has_message(index, host) || w.is_closed(index, host))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        world(|w| w.connections[self.index].is_closed_by[self.host] = true);
    }
}
