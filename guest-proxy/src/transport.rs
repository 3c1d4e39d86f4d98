//! The worker's end of a stream, and of the shared queue.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::retry_on_intr;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use yagura_wire::queue::{Doorbell, PollingBackoff};

/// A vsock connection, or a stream of the serial port.
pub struct Stream(pub OwnedFd);

impl Stream {
    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        Ok(set_socket_timeout(&self.0, Timeout::Recv, timeout)?)
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Read for &Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(retry_on_intr(|| rustix::io::read(&self.0, &mut *buffer))?)
    }
}

impl Write for &Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(retry_on_intr(|| rustix::io::write(&self.0, bytes))?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Waits for the host by polling, and then on the CALLS stream.
pub struct GuestDoorbell<'a> {
    stream: &'a Stream,
    spin: Duration,
    backoff: PollingBackoff,
}

impl<'a> GuestDoorbell<'a> {
    pub fn new(stream: &'a Stream, spin: Duration) -> Self {
        Self { stream, spin, backoff: PollingBackoff::default() }
    }
}

impl Doorbell for GuestDoorbell<'_> {
    #[inline(always)]
    fn spin(&mut self, ready: impl Fn() -> bool) -> bool {
        // No PAUSE and few clock readings: under emulation either costs more than a call.
        const POLLS_PER_CLOCK_READ: usize = 2000;
        if !self.backoff.should_poll() {
            return false;
        }
        let mut started = None::<Instant>;
        let is_in_time = loop {
            let is_ready = (0..POLLS_PER_CLOCK_READ).any(|_| ready());
            // A call that arrives only because this vCPU was preempted is no success.
            let is_in_time = started.is_none_or(|started| started.elapsed() < self.spin);
            if is_ready || !is_in_time {
                break is_in_time;
            }
            started.get_or_insert_with(Instant::now);
        };
        self.backoff.record(is_in_time);
        is_in_time
    }

    fn sleep(&mut self) -> io::Result<()> {
        match self.stream.read(&mut [0; 64])? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(()),
        }
    }

    fn ring(&mut self) -> io::Result<()> {
        self.stream.write_all(&[1])
    }
}
