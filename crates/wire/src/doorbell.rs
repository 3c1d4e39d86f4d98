//! How the host waits for a worker: on a socket with a timeout, and by polling the queue.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

use crate::queue::{Doorbell, PollingBackoff};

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

    /// Starts the timeout anew.
    pub fn reset_timeout(&mut self) {
        self.deadline = None;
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

/// Waits for the other end of a queue: first by polling, then by sleeping on a stream.
pub struct HostDoorbell<F> {
    pub stream: Socket<F>,
    /// How long to poll without offering the core to another thread.
    busy_time: Duration,
    polling_time: Duration,
    backoff: PollingBackoff,
    /// The peer is waking up, and may need this core for that.
    has_rung: bool,
}

impl<F: AsFd> HostDoorbell<F> {
    /// For a queue to a worker. `wake_time` is roughly the time that it takes to wake the worker.
    pub fn for_worker(stream: F, wake_time: Duration) -> Self {
        Self { busy_time: Duration::from_micros(25), ..Self::for_thread(stream, 4 * wake_time) }
    }

    /// For a queue to a thread on the host, which may share this one's core.
    pub fn for_thread(stream: F, polling_time: Duration) -> Self {
        Self {
            stream: Socket::new(stream),
            busy_time: Duration::ZERO,
            polling_time,
            backoff: PollingBackoff::default(),
            has_rung: false,
        }
    }
}

impl<F: AsFd> Doorbell for HostDoorbell<F> {
    #[inline]
    fn spin(&mut self, ready: impl Fn() -> bool) -> bool {
        let busy_time =
            if std::mem::take(&mut self.has_rung) { Duration::ZERO } else { self.busy_time };
        if !self.backoff.should_poll() {
            return false;
        }
        let (started, mut waited) = (Instant::now(), Duration::ZERO);
        if self.stream.time_left(started).is_err() {
            return false;
        }
        // If others use this core for long meanwhile, sleeping would have served them better.
        const MAX_TIME_AWAY: Duration = Duration::from_micros(50);
        let mut is_core_shared = false;
        while waited < self.polling_time {
            if waited >= busy_time {
                rustix::thread::sched_yield();
            }
            // PAUSE leaves the core to a vCPU on the sibling hyperthread.
            std::hint::spin_loop();
            let is_ready = ready();
            if is_ready && waited < busy_time {
                break;
            }
            let before = std::mem::replace(&mut waited, started.elapsed());
            is_core_shared |= waited - before > MAX_TIME_AWAY;
            if is_ready {
                break;
            }
        }
        self.backoff.record(waited < self.polling_time && !is_core_shared);
        waited < self.polling_time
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
        self.has_rung = true;
        self.stream.write_all(&[1])
    }
}
