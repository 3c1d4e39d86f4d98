//! The connection to the daemon, which grants a session, checks and reads guest frames, and can
//! interrupt or end the session.

use std::io;
use std::num::NonZeroU64;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{self, Shutdown};
use yagura_guest_ram::Extent;
use yagura_wire::doorbell::Socket;
use yagura_wire::fds::{self, RecvFlags};
use yagura_wire::frame::{self, FrameError, MAX_FRAME};
use yagura_wire::lease::answer::Answer as Reply;
use yagura_wire::lease::{Answer, Ask, Attach, Granted, Keep, Pin, Read, ServeQueue, ask};
use yagura_wire::session::Frames;
use yagura_wire::{MAX_READ_BYTES, VERSIONS};

use crate::lock;
use crate::owners::ShimFd;
use crate::settings::Settings;

#[derive(Debug, thiserror::Error)]
pub enum LeaseError {
    #[error(
        "cannot reach the daemon at {0}: {1}. Check that the daemon is running, and that you are \
         in its `group` or have a grant."
    )]
    Unreachable(PathBuf, io::Error),
    /// The reason, as the daemon gave it.
    #[error("{0}")]
    Ended(String),
    /// The worker lives on, and the session can be resumed.
    #[error("{0}")]
    Interrupted(String),
    #[error("{0}")]
    Denied(String),
    #[error("the daemon closed the connection. Check that it is running, and restart the tool.")]
    Disconnected,
    #[error(
        "cannot receive the session's file descriptors from the daemon: {0}. Raise the limit on \
         open files with `ulimit -n`, and restart the tool."
    )]
    Descriptors(#[from] rustix::io::Errno),
}

impl From<FrameError> for LeaseError {
    fn from(_: FrameError) -> Self {
        Self::Disconnected
    }
}

pub struct Grant {
    pub terms: Granted,
    /// The first lane's stream.
    pub calls: ShimFd,
    pub events: ShimFd,
    pub ram: Option<ShimFd>,
}

/// Some bytes of a pin: its id, an offset and a length.
pub type PinRange = (u64, usize, usize);

pub struct Lease {
    socket: ShimFd,
    /// Held from a request until its response.
    request_lock: Mutex<()>,
    /// The daemon sends this only once, in response to whichever request comes next.
    last_reply: OnceLock<Reply>,
}

impl Lease {
    fn new(socket: OwnedFd) -> Result<Self, LeaseError> {
        let socket = ShimFd::new(socket)?;
        Ok(Self { socket, request_lock: Mutex::new(()), last_reply: OnceLock::new() })
    }

    /// `resume` is the session to continue, or zero for a new one.
    pub fn attach(settings: &Settings, resume: u64) -> Result<(Self, Grant), LeaseError> {
        let (path, vm) = (&settings.socket, settings.vm.clone());
        let socket =
            UnixStream::connect(path).map_err(|e| LeaseError::Unreachable(path.into(), e))?;
        let mut lease = Self::new(socket.into())?;
        let attach = Attach { version: *VERSIONS.end(), vm, copy: settings.copy, resume };
        lease.send_request(ask::Ask::Attach(attach));
        if settings.is_sandboxed {
            lease = Self::new(lease.receive_fds(&mut [0])?.pop().ok_or(LeaseError::Disconnected)?)?;
        }

        let (reply, fds) = lease.read_response()?;
        let mut fds = fds.into_iter().map(ShimFd::new);
        let mut next = || fds.next().transpose();
        match (reply, next()?, next()?, next()?) {
            (Reply::Granted(terms), Some(calls), Some(events), ram) => {
                Ok((lease, Grant { terms, calls, events, ram }))
            }
            _ => Err(LeaseError::Descriptors(rustix::io::Errno::MFILE)),
        }
    }

    fn receive_fds(&self, bytes: &mut [u8]) -> Result<Vec<OwnedFd>, LeaseError> {
        match fds::receive(&self.socket, bytes, RecvFlags::WAITALL) {
            Ok((len, fds)) if len == bytes.len() => Ok(fds),
            _ => Err(LeaseError::Disconnected),
        }
    }

    /// Ignores errors: a failure is reported, with its reason, when the response is read.
    fn send_request(&self, ask: ask::Ask) {
        let _ = frame::write(Socket::new(&self.socket), &Ask { ask: Some(ask) });
    }

    fn read_response(&self) -> Result<(Reply, Vec<OwnedFd>), LeaseError> {
        let (reply, fds) = match self.last_reply.get() {
            Some(reply) => (Some(reply.clone()), Vec::new()),
            None => {
                let mut header = [0; frame::HEADER];
                let fds = self.receive_fds(&mut header)?;
                let socket = Socket::new(&self.socket);
                (frame::read_body::<Answer>(socket, header, MAX_FRAME)?.answer, fds)
            }
        };
        let reply = reply.ok_or(LeaseError::Disconnected)?;
        let end = match &reply {
            Reply::Ended(why) => LeaseError::Ended(why.clone()),
            Reply::Interrupted(why) => LeaseError::Interrupted(why.clone()),
            Reply::Denied(why) => return Err(LeaseError::Denied(why.clone())),
            _ => return Ok((reply, fds)),
        };
        let _ = self.last_reply.set(reply);
        Err(end)
    }

    fn request(&self, ask: ask::Ask) -> Result<(Reply, Vec<OwnedFd>), LeaseError> {
        let _request = lock(&self.request_lock);
        self.send_request(ask);
        self.read_response()
    }

    fn request_fds<const N: usize>(&self, ask: ask::Ask) -> Result<[OwnedFd; N], LeaseError> {
        let fds = self.request(ask)?.1;
        fds.try_into().map_err(|_| LeaseError::Descriptors(rustix::io::Errno::MFILE))
    }

    /// Returns the daemon's cache file for one version of a guest file.
    pub fn cached_file(&self, path: &[u8], version: u64) -> Result<OwnedFd, LeaseError> {
        self.request_fds(ask::Ask::Keep(Keep { path: path.into(), version })).map(|[file]| file)
    }

    /// Returns a new stream to the worker.
    pub fn open_lane(&self, lane: u32) -> Result<ShimFd, LeaseError> {
        let [stream] = self.request_fds(ask::Ask::OpenLane(lane))?;
        Ok(ShimFd::new(stream)?)
    }

    /// Returns the file and the socket of a queue whose calls the daemon relays to these frames.
    pub fn serve_queue(
        &self,
        lane: u32,
        frames: Frames,
        guard: NonZeroU64,
    ) -> Result<[OwnedFd; 2], LeaseError> {
        let request = ServeQueue { lane, frames: Some(frames), guard: guard.get() };
        self.request_fds(ask::Ask::ServeQueue(request))
    }

    /// Has the daemon check and pin frames that the guest named.
    pub fn pin(&self, id: u64, frames: Frames, writable: bool) -> Result<Vec<Extent>, LeaseError> {
        match self.request(ask::Ask::Pin(Pin { id, frames: Some(frames), writable }))?.0 {
            Reply::Pinned(pinned) => {
                let extents = pinned.offset.into_iter().zip(pinned.len);
                Ok(extents.map(|(offset, len)| Extent { offset, len }).collect())
            }
            _ => Err(LeaseError::Disconnected),
        }
    }

    pub fn unpin(&self, id: u64) {
        let _request = lock(&self.request_lock);
        self.send_request(ask::Ask::Unpin(id));
    }

    /// Has the daemon read pinned pages. `visit` gets the bytes in pieces, with their pin and offset.
    pub fn read(
        &self,
        ranges: impl IntoIterator<Item = PinRange>,
        has_counters: bool,
        mut visit: impl FnMut(u64, usize, &[u8]),
    ) -> Result<(), LeaseError> {
        const MAX_PIECES: usize = 4096;
        let split = |(id, offset, len): PinRange| {
            let starts = (0..len).step_by(MAX_READ_BYTES);
            starts.map(move |at| (id, offset + at, MAX_READ_BYTES.min(len - at)))
        };
        let mut pieces = ranges.into_iter().flat_map(split).peekable();
        while pieces.peek().is_some() {
            let (mut read, mut total) = (Read { has_counters, ..Read::default() }, 0);
            while let Some((id, offset, len)) = pieces
                .next_if(|piece| total + piece.2 <= MAX_READ_BYTES && read.id.len() < MAX_PIECES)
            {
                read.id.push(id);
                read.offset.push(offset as u64);
                read.len.push(len as u32);
                total += len;
            }
            let Reply::Data(data) = self.request(ask::Ask::Read(read.clone()))?.0 else {
                return Err(LeaseError::Disconnected);
            };
            let mut rest = &data[..];
            for ((id, offset), len) in read.id.into_iter().zip(read.offset).zip(read.len) {
                let bytes = rest.split_off(..len as usize).ok_or(LeaseError::Disconnected)?;
                visit(id, offset as usize, bytes);
            }
        }
        Ok(())
    }

    /// Returns why the daemon closed the connection, if it does so within `timeout`.
    pub fn end_within(&self, timeout: Duration) -> Option<LeaseError> {
        let timeout = Timespec::try_from(timeout).ok();
        let wait = || poll(&mut [PollFd::new(self, PollFlags::RDHUP)], timeout.as_ref());
        (rustix::io::retry_on_intr(wait) == Ok(1)).then(|| {
            let _request = lock(&self.request_lock);
            self.read_response().err().unwrap_or(LeaseError::Disconnected)
        })
    }

    /// Tells the daemon that the session is over.
    pub fn close(&self) {
        let _ = net::shutdown(&self.socket, Shutdown::Both);
    }
}

impl AsFd for Lease {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn end_reason_is_kept_when_another_request_reads_it_first() {
        let (ours, mut daemon) = UnixStream::pair().unwrap();
        let lease = Lease::new(ours.into()).unwrap();
        let ended = Answer { answer: Some(Reply::Ended("it is over".into())) };
        frame::write(&mut daemon, &ended).unwrap();
        daemon.shutdown(std::net::Shutdown::Write).unwrap();
        assert!(lease.cached_file(b"/sys/kernel/btf/vmlinux", 1).is_err());
        assert_eq!(lease.end_within(Duration::ZERO).unwrap().to_string(), "it is over");
    }
}
