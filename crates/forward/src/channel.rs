//! The transport for one lane's calls: a queue if there is one, else the stream.

use std::io::{self, Read, Write};
use std::sync::Arc;

use yagura_wire::doorbell::{HostDoorbell, Socket};
use yagura_wire::queue::HostEnd;

use crate::owners::ShimFd;

pub enum Channel {
    Stream(Socket<Arc<ShimFd>>),
    Queue(HostEnd<HostDoorbell<Arc<ShimFd>>>),
}

impl Channel {
    /// Fails if the guest has reused the session's pages, which invalidates what was read from
    /// them.
    #[inline]
    pub fn check(&self) -> io::Result<()> {
        match self {
            Self::Stream(_) => Ok(()),
            Self::Queue(queue) => queue.check(),
        }
    }

    /// Resets the timeout for a new call.
    pub fn begin(&mut self) -> &mut Self {
        match self {
            Self::Stream(stream) => stream.reset_timeout(),
            Self::Queue(queue) => queue.doorbell().stream.reset_timeout(),
        }
        self
    }
}

impl Read for Channel {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Stream(stream) => stream.read(buffer),
            Self::Queue(queue) => queue.read(buffer).and_then(|len| queue.check().map(|()| len)),
        }
    }
}

impl Write for Channel {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Stream(stream) => stream.write(bytes),
            Self::Queue(queue) => queue.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
