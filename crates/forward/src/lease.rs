//! The connection to the daemon, which grants a session, checks guest frames, and can end the
//! session.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{self, Shutdown};
use yagura_guest_ram::Extent;
use yagura_wire::VERSIONS;
use yagura_wire::fds::{self, RecvFlags};
use yagura_wire::frame::{self, FrameError, MAX_FRAME};
use yagura_wire::lease::{Answer, Ask, Attach, Keep, Pin, answer, ask};
use yagura_wire::session::Frames;

use crate::channel::Socket;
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
    pub calls: ShimFd,
    pub events: ShimFd,
    pub ram: Option<ShimFd>,
    pub spin_us: u32,
}

pub struct Lease {
    socket: ShimFd,
    /// Held from a request until its response.
    request_lock: Mutex<()>,
    /// The daemon sends the reason only once, in response to whichever request comes next.
    end_reason: OnceLock<String>,
}

impl Lease {
    pub fn attach(settings: &Settings) -> Result<(Self, Grant), LeaseError> {
        let (path, vm) = (&settings.socket, settings.vm.clone());
        let socket =
            UnixStream::connect(path).map_err(|e| LeaseError::Unreachable(path.into(), e))?;
        let socket = ShimFd::new(socket.into())?;
        let mut lease = Self { socket, request_lock: Mutex::new(()), end_reason: OnceLock::new() };
        lease.send_request(ask::Ask::Attach(Attach {
            version: *VERSIONS.end(),
            vm,
            copy: settings.copy,
        }));
        if settings.is_sandboxed {
            lease.socket = ShimFd::new(
                lease.receive_with_fds(&mut [0])?.pop().ok_or(LeaseError::Disconnected)?,
            )?;
        }

        let mut header = [0; frame::HEADER];
        let mut fds = lease.receive_with_fds(&mut header)?.into_iter().map(ShimFd::new);
        let answer: Answer = frame::read_body(Socket::new(&lease.socket), header, MAX_FRAME)?;
        let mut next = || fds.next().transpose();
        match (answer.answer, next()?, next()?, next()?) {
            (Some(answer::Answer::Granted(granted)), Some(calls), Some(events), ram) => {
                Ok((lease, Grant { calls, events, ram, spin_us: granted.spin_us }))
            }
            (Some(answer::Answer::Ended(why)), ..) => Err(LeaseError::Ended(why)),
            _ => Err(LeaseError::Descriptors(rustix::io::Errno::MFILE)),
        }
    }

    /// Returns the daemon's cache file for one version of a guest file.
    pub fn cached_file(&self, path: &[u8], version: u64) -> Result<OwnedFd, LeaseError> {
        let (_request, mut header) = (lock(&self.request_lock), [0; frame::HEADER]);
        self.send_request(ask::Ask::Keep(Keep { path: path.into(), version }));
        let file = self.receive_with_fds(&mut header)?.pop();
        match frame::read_body::<Answer>(Socket::new(&self.socket), header, MAX_FRAME)?.answer {
            Some(answer::Answer::Ended(why)) => Err(self.record_end(why)),
            _ => file.ok_or(LeaseError::Disconnected),
        }
    }

    fn record_end(&self, why: String) -> LeaseError {
        LeaseError::Ended(self.end_reason.get_or_init(|| why).clone())
    }

    fn receive_with_fds(&self, bytes: &mut [u8]) -> Result<Vec<OwnedFd>, LeaseError> {
        match fds::receive(&self.socket, bytes, RecvFlags::WAITALL) {
            Ok((len, fds)) if len == bytes.len() => Ok(fds),
            _ => Err(LeaseError::Disconnected),
        }
    }

    /// Ignores errors: a failure is reported, with its reason, when the response is read.
    fn send_request(&self, ask: ask::Ask) {
        let _ = frame::write(Socket::new(&self.socket), &Ask { ask: Some(ask) });
    }

    fn read_response(&self) -> Result<Vec<Extent>, LeaseError> {
        if let Some(why) = self.end_reason.get() {
            return Err(LeaseError::Ended(why.clone()));
        }
        match frame::read::<Answer>(Socket::new(&self.socket), MAX_FRAME)?.answer {
            Some(answer::Answer::Pinned(pinned)) => {
                let extents = pinned.offset.into_iter().zip(pinned.len);
                Ok(extents.map(|(offset, len)| Extent { offset, len }).collect())
            }
            Some(answer::Answer::Denied(why)) => Err(LeaseError::Denied(why)),
            Some(answer::Answer::Ended(why)) => Err(self.record_end(why)),
            _ => Err(LeaseError::Disconnected),
        }
    }

    /// Has the daemon check and pin frames that the guest named.
    pub fn pin(&self, id: u64, frames: Frames, writable: bool) -> Result<Vec<Extent>, LeaseError> {
        let _request = lock(&self.request_lock);
        self.send_request(ask::Ask::Pin(Pin { id, frames: Some(frames), writable }));
        self.read_response()
    }

    pub fn unpin(&self, id: u64) {
        let _request = lock(&self.request_lock);
        self.send_request(ask::Ask::Unpin(id));
    }

    pub fn ends_within(&self, timeout: Duration) -> bool {
        let timeout = Timespec::try_from(timeout).ok();
        poll(&mut [PollFd::new(self, PollFlags::RDHUP)], timeout.as_ref()) == Ok(1)
    }

    /// Returns why the daemon closed the connection. Blocks until it has.
    pub fn read_end_reason(&self) -> String {
        let _request = lock(&self.request_lock);
        self.read_response().err().unwrap_or(LeaseError::Disconnected).to_string()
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
        let socket = ShimFd::new(ours.into()).unwrap();
        let lease = Lease { socket, request_lock: Mutex::new(()), end_reason: OnceLock::new() };
        let ended = Answer { answer: Some(answer::Answer::Ended("it is over".into())) };
        frame::write(&mut daemon, &ended).unwrap();
        daemon.shutdown(std::net::Shutdown::Write).unwrap();
        assert!(lease.cached_file(b"/sys/kernel/btf/vmlinux", 1).is_err());
        assert_eq!(lease.read_end_reason(), "it is over");
    }
}
