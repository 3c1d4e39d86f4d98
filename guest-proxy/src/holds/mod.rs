//! Holds processes for as long as the host keeps asking.
//!
//! A child of the proxy does that by ptrace. So no cgroup changes, no signal is sent, SIGKILL works as
//! ever, and the kernel releases everything if that child dies. It keeps the lease if the proxy is stuck.

mod holder;
mod process;
mod thread;

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use yagura_wire::frame::{self, FrameError, MAX_SMALL_FRAME};
use yagura_wire::link::{Processes, Welcome};

/// How long the holder stays after the last hold, since starting it takes longer than one.
const LINGER: Duration = Duration::from_secs(5);
const TIMEOUT: Duration = Duration::from_secs(5);

struct Holder {
    pid: Pid,
    socket: UnixStream,
    last_used: Instant,
    /// Whether its last order was to hold nothing.
    is_idle: bool,
}

#[derive(Default)]
pub struct Holds {
    holder: Option<Holder>,
    /// The fields that are about holds.
    pub report: Welcome,
}

impl Holder {
    /// Also has both processes run ahead of those that they are to hold.
    fn start() -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(TIMEOUT)).and(socket.set_write_timeout(Some(TIMEOUT)))?;
        // SAFETY: the other threads take no lock but the allocator's, which fork() handles. The child
        // uses none of the descriptors that it closes.
        let pid = unsafe {
            let (pid, first) = (libc::fork(), libc::sched_param { sched_priority: 1 });
            if pid >= 0 {
                libc::sched_setscheduler(0, libc::SCHED_FIFO | libc::SCHED_RESET_ON_FORK, &first);
            }
            if pid == 0 {
                let kept = theirs.as_raw_fd() as u32;
                libc::close_range(0, kept - 1, 0);
                libc::close_range(kept + 1, u32::MAX, 0);
                libc::setsid();
                let _ = holder::run(&theirs);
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
        self.holder.is_none()
    }

    fn order(&mut self, wanted: &Processes) -> Result<Welcome, FrameError> {
        let holder = self.holder.take().map_or_else(Holder::start, Ok)?;
        let holder = self.holder.insert(holder);
        (holder.last_used, holder.is_idle) = (Instant::now(), wanted.all.is_empty());
        frame::write(&holder.socket, wanted)?;
        frame::read(&holder.socket, MAX_SMALL_FRAME)
    }

    /// Holds just these. Returns whether the report has changed.
    pub fn set(&mut self, wanted: &Processes) -> bool {
        if wanted.all.is_empty() && self.is_idle() {
            return false;
        }
        let mut report = self.order(wanted).unwrap_or_else(|error| {
            self.holder.take().map(|stuck| kill_process(stuck.pid, Signal::KILL));
            let unheld = wanted.all.iter().map(|one| one.pid).take(holder::MOST).collect();
            Welcome {
                hold_problem: format!("the holding process has failed: {error}"),
                unheld,
                ..Welcome::default()
            }
        });
        report.hold_lapses += self.report.hold_lapses;
        std::mem::replace(&mut self.report, report) != self.report
    }

    /// A child has been reaped, so its pid may pass to another process.
    pub fn note_exit(&mut self, pid: Pid) {
        self.report.hold_lapses +=
            u64::from(self.holder.take_if(|holder| holder.pid == pid).is_some());
    }

    /// Ends the holder when it is no longer needed. Returns how long it is until then.
    pub fn tend(&mut self) -> Option<Duration> {
        let linger = if self.report.ending.is_empty() { LINGER } else { process::GRACE };
        self.holder.take_if(|holder| holder.last_used.elapsed() >= linger && holder.is_idle);
        Some(linger.saturating_sub(
            self.holder.as_ref().filter(|holder| holder.is_idle)?.last_used.elapsed(),
        ))
    }
}
