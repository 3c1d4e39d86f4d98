//! Runs the checks in a thread, a process or a micro-VM. All three use the same protocol, over a
//! packet socket:
//!
//! ```text
//! daemon                                          monitor
//!   level, paged, user; RAM, input, state ------>   maps them
//!                                         <------   its mapping, thread, priority; its userfaultfd
//!                                         <------   DONE, once it is confined
//!   a request                             ------>
//!                                         <------   DONE, or FAILED and why
//! ```

mod confine;
mod micro_vm;
mod packet;
mod priority;
mod server;

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
pub(crate) use priority::take_priority;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
pub use server::serve_process;
use yagura_checks::MonitorRequest;
use yagura_checks::report::Report;
use yagura_guest_ram::{Backing, HoleFaultHandler, PAGE};
use yagura_wire::text::printable;

use self::packet::DONE;
use crate::error::{Context, Error, Result};
use crate::history::Isolation;

/// The CPU time allowed for one request. Beyond it, the monitor is assumed to be stuck in a loop.
const MAX_CPU_TIME: Duration = Duration::from_secs(2);
const START_TIMEOUT: Duration = Duration::from_secs(30);

/// Creates a memfd whose size is sealed.
pub(crate) fn shared_file(name: &str, len: u64) -> Result<File> {
    let make = || {
        let file = File::from(memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        file.set_len(len)?;
        fcntl_add_seals(&file, SealFlags::GROW | SealFlags::SHRINK)
            .map(|()| file)
            .map_err(io::Error::from)
    };
    make().context("create a shared memory file")
}

/// The shared file to which a monitor writes its state and report. It can outlive a monitor.
pub struct StateFile(File);

impl StateFile {
    pub fn new() -> Result<Self> {
        shared_file("yagura-desk", size_of::<yagura_checks::CheckState>() as u64).map(Self)
    }

    /// Returns a copy, which the monitor cannot change while we read it.
    pub fn report(&self) -> Result<Box<Report>> {
        let mut report = Box::new(Report::zeroed());
        self.0
            .read_exact_at(bytemuck::bytes_of_mut(&mut *report), 0)
            .context("read the monitor's report")
            .map(|()| report)
    }
}

#[derive(Clone, Copy)]
pub struct Launcher {
    pub level: Isolation,
    /// A command that calls [`serve_process`].
    pub command: fn() -> Command,
    /// The user and group id that a monitor's process takes, if it starts as root.
    pub user_id: u32,
}

pub struct Monitor {
    socket: OwnedFd,
    child: Option<Child>,
    thread: u64,
    has_priority: bool,
    /// The last value read, since the CPU time of a dead monitor cannot be read.
    cpu_time: Duration,
    /// The monitor's page faults are served for as long as this, or a monitor thread's copy of it,
    /// is open.
    _alive: PipeWriter,
}

impl Launcher {
    /// Fails, naming the isolation level, if that level cannot work on this host.
    pub fn probe(&self) -> Result<()> {
        let [ram, input] = [(); 2].map(|()| shared_file("yagura-probe", PAGE));
        let probed = self.launch(&ram?, None, &input?, &StateFile::new()?);
        let woken =
            probed.and_then(|mut monitor| monitor.request(MonitorRequest::Wake, START_TIMEOUT));
        woken.map_err(|error| {
            // The path is /dev/kvm, which the operator did not choose.
            let why = error.to_string().replace(". Check the path", "");
            Error::IsolationUnavailable(self.level.name(), why)
        })
    }

    pub fn start(&self, ram: &Backing, input: &File, state: &StateFile) -> Result<Monitor> {
        self.launch(&ram.open_read_only()?, ram.is_paged().then_some(ram), input, state)
    }

    fn launch(
        &self,
        ram: &File,
        paged: Option<&Backing>,
        input: &File,
        state: &StateFile,
    ) -> Result<Monitor> {
        let pair =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None);
        let ((socket, theirs), (ended, alive)) = (
            pair.context("create a socket for the monitor")?,
            io::pipe().context("create a pipe for the monitor")?,
        );
        let child = match self.level {
            Isolation::Thread => {
                let alive = alive.try_clone().context("create a pipe for the monitor")?;
                spawn("monitor", move || {
                    server::serve(theirs.as_fd(), &[]);
                    drop(alive);
                })
                .map(|()| None)?
            }
            _ => {
                let mut command = (self.command)();
                command
                    .env_clear()
                    .process_group(0)
                    .stdin(theirs)
                    .stdout(Stdio::null())
                    .stderr(Stdio::null());
                Some(command.spawn().context("start the monitor process")?)
            }
        };
        let mut monitor = Monitor {
            socket,
            child,
            thread: 0,
            has_priority: false,
            cpu_time: Duration::ZERO,
            _alive: alive,
        };
        let files = [ram.as_fd(), input.as_fd(), state.0.as_fd()];
        let message =
            [&[self.level as u8, paged.is_some().into()][..], &self.user_id.to_le_bytes()];
        packet::send(monitor.socket.as_fd(), &message.concat(), &files)
            .context("send the setup message to the monitor")?;

        // The monitor has not read guest memory yet, so this reply can be trusted.
        let (hello, mut fds) = monitor.reply(START_TIMEOUT)?;
        let [start, thread, has_priority]: [u64; 3] = bytemuck::try_pod_read_unaligned(&hello)
            .map_err(|_| {
                Error::Monitor(
                    "is a different version of Yagura than the daemon. Restart the daemon".into(),
                )
            })?;
        (monitor.thread, monitor.has_priority) = (thread, has_priority != 0);
        if let Some((uffd, ram)) = fds.pop().zip(paged.cloned()) {
            spawn("holes", move || {
                serve_page_faults(&HoleFaultHandler::new(uffd, start, ram), &ended)
            })?;
        }
        monitor.reply(START_TIMEOUT).map(|_| monitor)
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    thread::Builder::new().name(name.into()).spawn(work).map(drop).context("start a thread")
}

fn serve_page_faults(holes: &HoleFaultHandler, ended: &PipeReader) {
    loop {
        let mut waits = [PollFd::new(holes, PollFlags::IN), PollFd::new(ended, PollFlags::IN)];
        let _ = poll(&mut waits, None);
        if !waits[1].revents().is_empty() {
            return;
        }
        if holes.serve().is_err() {
            thread::sleep(Duration::from_millis(200));
        }
    }
}

impl Monitor {
    /// After an error, the monitor must not be used again.
    pub fn request(&mut self, request: MonitorRequest, timeout: Duration) -> Result<()> {
        // If the monitor has exited, reading the reply reports how.
        let _ = packet::send(self.socket.as_fd(), &[request as u8], &[]);
        self.reply(timeout).map(drop)
    }

    fn reply(&mut self, timeout: Duration) -> Result<(Vec<u8>, Vec<OwnedFd>)> {
        const POLL_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };
        let (start, mut before, failed) =
            (Instant::now(), None, |how: String| Err(Error::Monitor(how)));
        while poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&POLL_INTERVAL)) != Ok(1) {
            self.cpu_time = self.cpu_time();
            if self.cpu_time.saturating_sub(*before.get_or_insert(self.cpu_time)) > MAX_CPU_TIME {
                return failed(
                    "is stuck in a loop: it exceeded the CPU time limit for one request. If \
                     this recurs outside a drill, report a bug with the daemon's log"
                        .into(),
                );
            }
            if start.elapsed() > timeout {
                return failed(
                    "did not reply in time, and may be waiting for a remote page. If the VM \
                     is split, check its stores with `yagura store list`"
                        .into(),
                );
            }
        }
        let (message, fds) = packet::receive(self.socket.as_fd()).unwrap_or_default();
        match (message.split_first(), &mut self.child) {
            (Some((&DONE, rest)), _) => Ok((rest.into(), fds)),
            (Some((_, why)), _) => failed(printable(&String::from_utf8_lossy(why))),
            (None, None) => failed(
                "has panicked. If this recurs outside a drill, report a \
                 bug with the daemon's log"
                    .into(),
            ),
            (None, Some(child)) => {
                let status = child.kill().and_then(|()| child.wait());
                failed(status.map_or_else(
                    |error| {
                        format!(
                            "has exited, and its status is unknown: {error}. If this \
                             recurs outside a drill, report a bug with the daemon's log"
                        )
                    },
                    |status| {
                        format!(
                            "has exited ({status}). If this recurs outside a drill, \
                             report a bug with the daemon's log"
                        )
                    },
                ))
            }
        }
    }

    pub fn pid(&self) -> Option<u32> {
        self.child.as_ref().map(Child::id)
    }

    pub fn thread_id(&self) -> u64 {
        self.thread
    }

    pub fn has_priority(&self) -> bool {
        self.has_priority
    }

    pub fn cpu_time(&self) -> Duration {
        let counts =
            std::fs::read_to_string(format!("/proc/{}/schedstat", self.thread)).unwrap_or_default();
        counts
            .split(' ')
            .next()
            .and_then(|ns| ns.parse().ok())
            .map_or(self.cpu_time, Duration::from_nanos)
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}
