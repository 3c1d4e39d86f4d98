//! The transport for calls to the worker: the shared queue if there is one, else the stream.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, Shutdown};
use yagura_wire::queue::{Doorbell, HostEnd};

use crate::owners::ShimFd;

/// The timeout of one call. It is long because the eBPF verifier can be slow.
const CALL_TIMEOUT: Duration = Duration::from_secs(120);

/// A socket that never raises SIGPIPE. All of its waits share one deadline, so that a guest cannot
/// prolong them by sending one byte at a time.
pub struct Socket<F> {
    fd: F,
    timeout: Duration,
    /// Set at the first wait.
    deadline: Option<Instant>,
}

impl<F: AsFd> Socket<F> {
    pub fn new(fd: F) -> Self {
        Self { fd, timeout: CALL_TIMEOUT, deadline: None }
    }

    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    fn time_left(&mut self, now: Instant) -> io::Result<Duration> {
        let left = self.deadline.get_or_insert(now + self.timeout).checked_duration_since(now);
        Ok(left.ok_or(io::ErrorKind::TimedOut)?)
    }

    fn retry(
        &mut self,
        flags: PollFlags,
        mut io: impl FnMut(BorrowedFd) -> Result<usize, Errno>,
    ) -> io::Result<usize> {
        loop {
            let left = Timespec::try_from(self.time_left(Instant::now())?).ok();
            match io(self.fd.as_fd()) {
                Err(Errno::AGAIN | Errno::INTR) => {
                    let _ = poll(&mut [PollFd::new(&self.fd, flags)], left.as_ref());
                }
                outcome => return Ok(outcome?),
            }
        }
    }
}

impl<F: AsFd> Read for Socket<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry(PollFlags::IN, |fd| Ok(net::recv(fd, &mut *buffer, RecvFlags::DONTWAIT)?.0))
    }
}

impl<F: AsFd> Write for Socket<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        self.retry(PollFlags::OUT, |fd| net::send(fd, bytes, flags))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Makes every present and future wait on a stream fail.
pub fn shut_down(stream: &ShimFd) {
    let _ = net::shutdown(stream, Shutdown::Both);
}

/// Waits for the worker: first by spinning, then by sleeping on the CALLS stream.
pub struct HostDoorbell {
    stream: Socket<Arc<ShimFd>>,
    spin: Duration,
}

impl HostDoorbell {
    /// `guest_spin` is roughly the time that it takes to wake the worker.
    pub fn new(stream: Arc<ShimFd>, guest_spin: Duration) -> Self {
        Self { stream: Socket::new(stream), spin: 4 * guest_spin }
    }
}

impl Doorbell for HostDoorbell {
    #[inline]
    fn spin(&mut self, ready: impl Fn() -> bool) -> bool {
        // After this long the worker is busy or waking, and QEMU may need our core for that.
        const BUSY_SPIN: Duration = Duration::from_micros(25);
        let mut started = None;
        loop {
            // Mostly PAUSE, which leaves the core to a vCPU on the sibling hyperthread.
            for _ in 0..64 {
                if ready() {
                    return true;
                }
                std::hint::spin_loop();
            }
            let now = Instant::now();
            match now - *started.get_or_insert(now) {
                _ if self.stream.time_left(now).is_err() => return false,
                waited if waited < BUSY_SPIN => {}
                waited if waited < self.spin => rustix::thread::sched_yield(),
                _ => return false,
            }
        }
    }

    fn sleep(&mut self) -> io::Result<()> {
        // An emulator may drop the memory barriers of a single vCPU, and then either side can miss
        // that the other is asleep. Ringing again and rechecking recovers from both cases.
        const RECHECK_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
        if poll(&mut [PollFd::new(&self.stream.fd, PollFlags::IN)], Some(&RECHECK_INTERVAL))
            != Ok(1)
        {
            return self.ring();
        }
        match self.stream.read(&mut [0; 64])? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(()),
        }
    }

    fn ring(&mut self) -> io::Result<()> {
        self.stream.write_all(&[1])
    }
}

pub enum Channel {
    Stream(Socket<Arc<ShimFd>>),
    Queue(HostEnd<HostDoorbell>),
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
            Self::Stream(stream) => stream.deadline = None,
            Self::Queue(queue) => queue.doorbell().stream.deadline = None,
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
