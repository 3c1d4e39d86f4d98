//! One connection of a session to its worker. A session that is interrupted, as by a migration,
//! replaces its attachment.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::net::{self, Shutdown};
use yagura_wire::lease::Granted;

use crate::lease::{Grant, Lease, LeaseError};
use crate::lock;
use crate::owners::ShimFd;
use crate::settings::settings;

pub struct Attachment {
    /// Counts the session's attachments, from 1.
    pub generation: u64,
    pub terms: Granted,
    pub lease: Lease,
    pub events: ShimFd,
    /// Whether the RAM file came with it. Otherwise, pinned pages are read through the daemon.
    pub can_map: bool,
    /// The first lane's stream, until that lane takes it.
    first_stream: Mutex<Option<Arc<ShimFd>>>,
    /// Every socket on which a call may wait.
    sockets: Mutex<Vec<Arc<ShimFd>>>,
}

impl Attachment {
    /// Also returns the RAM file. `resume` is the session to continue, or zero for a new one.
    pub fn open(generation: u64, resume: u64) -> Result<(Arc<Self>, Option<ShimFd>), LeaseError> {
        let (lease, Grant { mut terms, calls, events, ram }) = Lease::attach(settings(), resume)?;
        let (calls, can_map) = (Arc::new(calls), ram.is_some());
        terms.may_pin |= can_map;
        let (first_stream, sockets) = (Some(calls.clone()).into(), vec![calls].into());
        let attachment = Self { generation, terms, lease, events, can_map, first_stream, sockets };
        Ok((attachment.into(), ram))
    }

    /// Roughly the time that it takes to wake the worker.
    pub fn wake_time(&self) -> Duration {
        Duration::from_micros(self.terms.spin_us.into())
    }

    pub fn stream_for(&self, lane: u32) -> Result<Arc<ShimFd>, LeaseError> {
        match lock(&self.first_stream).take_if(|_| lane == 0) {
            Some(stream) => Ok(stream),
            None => self.lease.open_lane(lane).map(|stream| self.register(stream)),
        }
    }

    pub fn register(&self, socket: ShimFd) -> Arc<ShimFd> {
        let socket = Arc::new(socket);
        lock(&self.sockets).push(socket.clone());
        socket
    }

    /// Makes every present and future wait fail.
    pub fn close(&self) {
        lock(&self.sockets).iter().for_each(|socket| _ = net::shutdown(socket, Shutdown::Both));
        self.lease.close();
    }
}
