//! Holds processes for as long as the host keeps asking.
//!
//! A child of the proxy, the tracer, does that by ptrace. So no cgroup changes, no signal is sent,
//! SIGKILL works as usual, and the kernel releases everything if the tracer dies. The tracer enforces
//! the lease even if the proxy is stuck.

mod process;
mod thread;
mod tracer;

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use yagura_wire::frame::{self, FrameError, MAX_SMALL_FRAME};
use yagura_wire::link::{Processes, Welcome};

/// How long the tracer keeps running after the last hold, since starting it takes longer than a hold.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
const TIMEOUT: Duration = Duration::from_secs(5);

struct Tracer {
    pid: Pid,
    socket: UnixStream,
    last_used: Instant,
    /// Whether its last order was to hold nothing.
    is_idle: bool,
}

#[derive(Default)]
pub struct Holds {
    tracer: Option<Tracer>,
    /// Only the fields about holds are set.
    pub report: Welcome,
}

impl Tracer {
    /// Also gives the proxy and the tracer real-time priority, above the processes that they hold.
    fn start() -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(TIMEOUT)).and(socket.set_write_timeout(Some(TIMEOUT)))?;
        // SAFETY: the other threads take no lock but the allocator's, which fork() handles. The child
        // uses none of the descriptors that it closes.
        let pid = unsafe {
            let (pid, priority) = (libc::fork(), libc::sched_param { sched_priority: 1 });
            if pid >= 0 {
                libc::sched_setscheduler(
                    0,
                    libc::SCHED_FIFO | libc::SCHED_RESET_ON_FORK,
                    &priority,
                );
            }
            if pid == 0 {
                let kept = theirs.as_raw_fd() as u32;
                libc::close_range(0, kept - 1, 0);
                libc::close_range(kept + 1, u32::MAX, 0);
                libc::setsid();
                let _ = tracer::run(&theirs);
                libc::_exit(0);
            }
            pid
        };
        let pid = Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { pid, socket, last_used: Instant::now(), is_idle: true })
    }
}

impl Holds {
    pub fn is_idle(&self) -> bool {
        self.tracer.is_none()
    }

    fn send_order(&mut self, wanted: &Processes) -> Result<Welcome, FrameError> {
        let tracer = self.tracer.take().map_or_else(Tracer::start, Ok)?;
        let tracer = self.tracer.insert(tracer);
        (tracer.last_used, tracer.is_idle) = (Instant::now(), wanted.all.is_empty());
        frame::write(&tracer.socket, wanted)?;
        frame::read(&tracer.socket, MAX_SMALL_FRAME)
    }

    /// Holds exactly these processes. Returns whether the report has changed.
    pub fn set(&mut self, wanted: &Processes) -> bool {
        if wanted.all.is_empty() && self.is_idle() {
            return false;
        }
        let mut report = self.send_order(wanted).unwrap_or_else(|error| {
            self.tracer.take().map(|stuck| kill_process(stuck.pid, Signal::KILL));
            let unheld =
                wanted.all.iter().map(|process| process.pid).take(tracer::MAX_HELD).collect();
            Welcome {
                hold_problem: format!(
                    "the proxy's helper that holds processes failed: {error}. If this persists, \
                     restart yagura-proxy in the guest"
                ),
                unheld,
                ..Welcome::default()
            }
        });
        report.hold_lapses += self.report.hold_lapses;
        std::mem::replace(&mut self.report, report) != self.report
    }

    /// Called when a child has been reaped, after which its pid may be reused.
    pub fn handle_exit(&mut self, pid: Pid) {
        self.report.hold_lapses +=
            u64::from(self.tracer.take_if(|tracer| tracer.pid == pid).is_some());
    }

    /// Stops the tracer if it has been idle long enough. If it is idle but stays, returns the time left.
    pub fn stop_idle_tracer(&mut self) -> Option<Duration> {
        let linger =
            if self.report.ending.is_empty() { IDLE_TIMEOUT } else { process::EXIT_GRACE_PERIOD };
        self.tracer.take_if(|tracer| tracer.last_used.elapsed() >= linger && tracer.is_idle);
        Some(linger.saturating_sub(
            self.tracer.as_ref().filter(|tracer| tracer.is_idle)?.last_used.elapsed(),
        ))
    }
}
