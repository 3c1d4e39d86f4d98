//! Runs the checks somewhere else. All three levels speak alike, over a packet socket:
//!
//! ```text
//! daemon                                          monitor
//!   level, paged, user; RAM, brief, desk  ------>   maps them
//!                                         <------   its mapping, thread, priority; its userfaultfd
//!                                         <------   DONE, once it is confined
//!   an order                              ------>
//!                                         <------   DONE, or FAILED and why
//! ```

mod confine;
mod inside;
mod micro_vm;
mod packet;

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
pub use inside::serve_process;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use yagura_checks::report::Report;
use yagura_guest_ram::{Holes, PAGE, RamFile};
use yagura_wire::text::printable;

use crate::{Doing, Error, Isolation, Order, Result};

const DONE: u8 = 0;
const FAILED: u8 = 1;
/// Of one order. Past this, the monitor is taken to spin.
const MOST_CPU: Duration = Duration::from_secs(2);
const START_PATIENCE: Duration = Duration::from_secs(30);

/// Puts this thread ahead of any vCPU, if it may. Returns whether.
pub(crate) fn take_priority() -> bool {
    rustix::process::setpriority_process(Some(rustix::thread::gettid()), -15).is_ok()
}

/// Of a size that nobody can change.
pub(crate) fn shared_file(name: &str, len: u64) -> Result<File> {
    let make = || {
        let file = File::from(memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        file.set_len(len)?;
        fcntl_add_seals(&file, SealFlags::GROW | SealFlags::SHRINK)
            .map(|()| file)
            .map_err(io::Error::from)
    };
    make().doing("make shared memory")
}

/// What a monitor writes to. It can outlast one.
pub struct Desk(File);

impl Desk {
    pub fn new() -> Result<Self> {
        shared_file("yagura-desk", size_of::<yagura_checks::Desk>() as u64).map(Self)
    }

    /// A copy, which the monitor cannot change under us.
    pub fn report(&self) -> Result<Box<Report>> {
        let mut report = Box::new(Report::zeroed());
        self.0
            .read_exact_at(bytemuck::bytes_of_mut(&mut *report), 0)
            .doing("read a report")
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
    /// As last read, since that of a dead one cannot be.
    cpu_time: Duration,
    /// Its holes are served for as long as this, or a thread's own copy, is open.
    _alive: PipeWriter,
}

impl Launcher {
    /// Fails, by name, if this level cannot work on this host.
    pub fn probe(&self) -> Result<()> {
        let [ram, brief] = [(); 2].map(|()| shared_file("yagura-probe", PAGE));
        let probed = self.launch(&ram?, None, &brief?, &Desk::new()?);
        let woken = probed.and_then(|mut monitor| monitor.order(Order::Wake, START_PATIENCE));
        woken.map_err(|error| Error::Level(self.level.name(), error.to_string()))
    }

    pub fn start(&self, ram: &Arc<RamFile>, brief: &File, desk: &Desk) -> Result<Monitor> {
        self.launch(&ram.open_read_only()?, ram.is_paged().then_some(ram), brief, desk)
    }

    fn launch(
        &self,
        ram: &File,
        paged: Option<&Arc<RamFile>>,
        brief: &File,
        desk: &Desk,
    ) -> Result<Monitor> {
        let pair =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None);
        let ((socket, theirs), (ended, alive)) =
            (pair.doing("make a socket")?, io::pipe().doing("make a pipe")?);
        let child = match self.level {
            Isolation::Thread => {
                let alive = alive.try_clone().doing("make a pipe")?;
                spawn("monitor", move || {
                    inside::serve(theirs.as_fd(), &[]);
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
                Some(command.spawn().doing("start a monitor")?)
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
        let files = [ram.as_fd(), brief.as_fd(), desk.0.as_fd()];
        let message =
            [&[self.level as u8, paged.is_some().into()][..], &self.user_id.to_le_bytes()];
        packet::send(monitor.socket.as_fd(), &message.concat(), &files).doing("brief a monitor")?;

        // It has read nothing of the guest's yet, so this much can be believed.
        let (hello, mut fds) = monitor.answer(START_PATIENCE)?;
        let [start, thread, has_priority]: [u64; 3] = bytemuck::try_pod_read_unaligned(&hello)
            .map_err(|_| Error::Monitor("is of another version".into()))?;
        (monitor.thread, monitor.has_priority) = (thread, has_priority != 0);
        if let Some((guard, file)) = fds.pop().zip(paged.cloned()) {
            spawn("holes", move || serve_holes(&Holes::new(guard, start), &file, &ended))?;
        }
        monitor.answer(START_PATIENCE).map(|_| monitor)
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    thread::Builder::new().name(name.into()).spawn(work).map(drop).doing("start a thread")
}

fn serve_holes(holes: &Holes, file: &RamFile, ended: &PipeReader) {
    loop {
        let mut waits = [PollFd::new(holes, PollFlags::IN), PollFd::new(ended, PollFlags::IN)];
        let _ = poll(&mut waits, None);
        if !waits[1].revents().is_empty() {
            return;
        }
        if holes.serve(file).is_err() {
            thread::sleep(Duration::from_millis(200));
        }
    }
}

impl Monitor {
    /// After an error, it is of no more use.
    pub fn order(&mut self, order: Order, patience: Duration) -> Result<()> {
        // If it has gone, the answer says how.
        let _ = packet::send(self.socket.as_fd(), &[order as u8], &[]);
        self.answer(patience).map(drop)
    }

    fn answer(&mut self, patience: Duration) -> Result<(Vec<u8>, Vec<OwnedFd>)> {
        const LOOK: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };
        let (start, mut before, failed) =
            (Instant::now(), None, |how: String| Err(Error::Monitor(how)));
        while poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&LOOK)) != Ok(1) {
            self.cpu_time = self.cpu_time();
            if self.cpu_time.saturating_sub(*before.get_or_insert(self.cpu_time)) > MOST_CPU {
                return failed("spins".into());
            }
            if start.elapsed() > patience {
                return failed("does not answer, and may be waiting for a page".into());
            }
        }
        let (message, fds) = packet::receive(self.socket.as_fd()).unwrap_or_default();
        match (message.split_first(), &mut self.child) {
            (Some((&DONE, rest)), _) => Ok((rest.into(), fds)),
            (Some((_, why)), _) => failed(printable(&String::from_utf8_lossy(why))),
            (None, None) => failed("has panicked".into()),
            (None, Some(child)) => {
                let status = child.kill().and_then(|()| child.wait());
                failed(status.map_or_else(
                    |error| format!("has ended: {error}"),
                    |status| format!("has ended ({status})"),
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
