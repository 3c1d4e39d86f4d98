//! Accepts the host's streams, and forks a worker for each session.
//!
//! A worker outlives its streams, because its tool may resume, or may still read its pages. The
//! daemon's `release` ends it. On SIGTERM the supervisor asks its workers to hang up, and stays
//! until they have been released.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Resource, Rlimit, Signal, WaitOptions, kill_process};
use rustix::time::ClockId;
use vsock::{VMADDR_CID_ANY, VsockListener};
use yagura_wire::endpoints::VSOCK_PORT;
use yagura_wire::frame::{self, FrameError, MAX_SMALL_FRAME};
use yagura_wire::link::{Hello, Order, Processes, Program, Purpose, Welcome, order};
use yagura_wire::{FD_LIMIT, VERSIONS, common_version};

use crate::holds::Holds;
use crate::options::Options;
use crate::transport::Stream;
use crate::worker::Worker;
use crate::{announce, cpus, execute, launch, listeners, queue_pages, sys};

/// One contiguous string, so that the version can be found by searching the binary.
const NAME: &str = concat!("yagura-proxy/", env!("CARGO_PKG_VERSION"));
const MAX_PROGRAM: usize = 16 << 20;
const MAX_WORKERS: usize = 256;
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);

struct Supervisor<'a> {
    options: &'a Options,
    control: Option<Stream>,
    /// CALLS streams whose EVENTS stream is still to come.
    pending_sessions: BTreeMap<u64, Stream>,
    workers: BTreeMap<u64, Worker>,
    stopping: bool,
    holds: Holds,
    confirmed: u64,
    cpu_onlinings: u64,
}

pub fn run(options: &Options) -> io::Result<()> {
    let context = |what: &'static str| move |e: io::Error| io::Error::other(format!("{what}: {e}"));
    // After an upgrade, the process is named after the descriptor that it was executed from.
    let _ = rustix::thread::set_name(c"yagura-proxy");
    let files = Some(FD_LIMIT as u64 + 1024);
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files })
        .map_err(io::Error::from)
        .map_err(context("cannot raise the descriptor limit (the proxy must run as root)"))?;
    // Kernels before 5.11 charge maps to this limit.
    let _ = rustix::process::setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None });
    // Killing a worker would free pages that the host still maps.
    let _ = std::fs::write("/proc/self/oom_score_adj", "-1000");

    let signals = sys::signal_fd(&[libc::SIGCHLD, libc::SIGTERM, libc::SIGINT])?;
    let listener = (options.vsock)
        .then(|| VsockListener::bind_with_cid_port(VMADDR_CID_ANY, VSOCK_PORT))
        .transpose()
        .map_err(context("cannot listen on vsock"))?;
    let (mut doorbell, streams) = listeners::start(options).map_err(context("cannot listen"))?;
    let announcements = announce::watch()
        .inspect_err(|error| {
            eprintln!("yagura-proxy: cannot watch for announced processes: {error}")
        })
        .ok();
    let devices = cpus::watch()
        .inspect_err(|error| {
            eprintln!("yagura-proxy: cannot watch for CPUs that come online: {error}")
        })
        .ok();

    let (pending_sessions, workers, holds) = Default::default();
    let mut state = Supervisor {
        options,
        control: None,
        pending_sessions,
        workers,
        stopping: false,
        holds,
        confirmed: 0,
        cpu_onlinings: 0,
    };
    while !(state.stopping && state.workers.is_empty()) {
        let timeout = state.holds.stop_idle_tracer().and_then(|time| Timespec::try_from(time).ok());
        let ready = {
            let sources = [
                Some(signals.as_fd()),
                state.control.as_ref().map(AsFd::as_fd),
                listener.as_ref().map(AsFd::as_fd),
                (options.serial || options.tcp.is_some()).then(|| doorbell.as_fd()),
                announcements.as_ref().map(AsFd::as_fd),
                devices.as_ref().map(AsFd::as_fd),
            ];
            let watch = |fd| PollFd::from_borrowed_fd(fd, PollFlags::IN);
            let mut fds: Vec<_> = sources.into_iter().flatten().map(watch).collect();
            rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
            let mut fired = fds.iter().map(|fd| !fd.revents().is_empty());
            sources.map(|source| source.is_some() && fired.next() == Some(true))
        };
        if ready[0] {
            state.handle_signal(&signals)?;
        }
        if ready[1] {
            state.handle_order();
        }
        if ready[2]
            && let Some(Ok((stream, peer))) = listener.as_ref().map(VsockListener::accept)
            && options.accepts_peer(peer.cid(), peer.port())
        {
            state.accept(Stream(stream.into()));
        }
        if ready[3] {
            doorbell.read_exact(&mut [0])?;
            if let Ok(stream) = streams.try_recv() {
                state.accept(Stream(stream));
            }
        }
        if let Some(announcements) = announcements.as_ref().filter(|_| ready[4]) {
            rustix::io::read(announcements, &mut [0; 4096])?;
            state.send_status();
        }
        if ready[5] && devices.as_ref().is_some_and(cpus::has_come_online) {
            state.cpu_onlinings += 1;
            state.send_status();
        }
    }
    drop(state);
    if options.transient {
        launch::remove_runtime_files();
    }
    Ok(())
}

impl Supervisor<'_> {
    fn stop(&mut self) {
        self.stopping = true;
        self.holds.set(&Processes::default());
        self.workers.values().for_each(|worker| _ = kill_process(worker.pid, Signal::TERM));
    }

    fn handle_signal(&mut self, signals: &OwnedFd) -> io::Result<()> {
        let mut info = [0; size_of::<libc::signalfd_siginfo>()];
        rustix::io::read(signals, &mut info)?;
        if i32::from(info[0]) != libc::SIGCHLD {
            self.stop();
        }
        while let Ok(Some((pid, _))) = rustix::process::wait(WaitOptions::NOHANG) {
            self.workers.retain(|_, worker| worker.pid != pid);
            self.holds.handle_exit(pid);
        }
        Ok(())
    }

    fn handle_order(&mut self) {
        let Some(control) = &self.control else { return };
        match frame::read::<Order>(control, MAX_SMALL_FRAME) {
            Ok(Order { order: Some(order::Order::Release(session)) }) => {
                self.pending_sessions.remove(&session);
                if let Some(worker) = self.workers.get(&session) {
                    let _ = kill_process(worker.pid, Signal::KILL);
                }
                queue_pages::remove_files(session);
            }
            Ok(Order { order: Some(order::Order::Hold(processes)) }) => {
                if self.holds.set(&processes) {
                    self.send_status();
                }
            }
            Ok(Order { order: Some(order::Order::Confirm(number)) }) => {
                self.confirmed = number;
                self.send_status();
            }
            Ok(Order { order: Some(order::Order::Dismiss(_)) }) if self.options.transient => {
                self.stop()
            }
            Ok(_) => {}
            Err(_) => {
                self.holds.set(&Processes::default());
                self.control = None;
                self.pending_sessions.clear();
            }
        }
    }

    fn accept(&mut self, stream: Stream) {
        match self.try_accept(stream) {
            Ok(()) | Err(FrameError::Closed) => {}
            Err(error) => eprintln!("yagura-proxy: dropped a connection: {error}"),
        }
    }

    fn try_accept(&mut self, stream: Stream) -> Result<(), FrameError> {
        stream.set_read_timeout(Some(HELLO_TIMEOUT))?;
        let hello: Hello = frame::read(&stream, MAX_SMALL_FRAME)?;
        let is_compatible = common_version(hello.oldest_version, hello.newest_version).is_some();
        match Purpose::try_from(hello.purpose) {
            Ok(Purpose::Control) => {
                // Answered even without a common version, so that the host can say what is wrong.
                frame::write(&stream, &self.welcome())?;
                if is_compatible {
                    self.holds.set(&Processes::default());
                    self.control = Some(stream);
                }
            }
            _ if !is_compatible || self.stopping => {}
            Ok(Purpose::Calls)
                if self.workers.len() + self.pending_sessions.len() < MAX_WORKERS =>
            {
                self.pending_sessions.insert(hello.session, stream);
            }
            Ok(Purpose::Calls) => {
                let refusal = format!(
                    "the guest proxy already serves {MAX_WORKERS} host processes, which is its \
                     limit; stop another tool"
                );
                frame::write(&stream, &execute::refuse(rustix::io::Errno::AGAIN, refusal))?;
            }
            Ok(Purpose::Events) => {
                if let Some(calls) = self.pending_sessions.remove(&hello.session) {
                    calls.set_read_timeout(None)?;
                    let worker = Worker::spawn(hello.session, calls, stream, self.options)?;
                    self.workers.insert(hello.session, worker);
                }
            }
            Ok(Purpose::Join) => {
                if let Some(worker) = self.workers.get(&hello.session) {
                    stream.set_read_timeout(None)?;
                    worker.join(hello.lane, &stream)?;
                }
            }
            Ok(Purpose::Upgrade)
                if self.options.can_upgrade()
                    && self.workers.is_empty()
                    && self.pending_sessions.is_empty()
                    && self.holds.is_idle() =>
            {
                let Program { file } = frame::read(&stream, MAX_PROGRAM)?;
                return Err(FrameError::Io(launch::upgrade(&file, &self.options.arguments)));
            }
            Ok(Purpose::Upgrade) | Err(_) => {}
        }
        Ok(())
    }

    /// Sends a new `Welcome`. A failed stream is noticed when it is next read.
    fn send_status(&self) {
        self.control.iter().for_each(|control| _ = frame::write(control, &self.welcome()));
    }

    fn welcome(&self) -> Welcome {
        Welcome {
            oldest_version: *VERSIONS.start(),
            newest_version: *VERSIONS.end(),
            proxy_version: std::hint::black_box(NAME).trim_start_matches("yagura-proxy/").into(),
            can_upgrade: self.options.can_upgrade(),
            is_transient: self.options.transient,
            kernel: rustix::system::uname().release().to_string_lossy().into(),
            sessions: self
                .workers
                .keys()
                .copied()
                .chain(queue_pages::sessions_with_files())
                .collect(),
            announced: announce::list(),
            can_hold: true,
            can_resume: true,
            confirmed: self.confirmed,
            cpu_onlinings: self.cpu_onlinings,
            needs_program: false,
            monotonic_ns: sys::clock_ns(ClockId::Monotonic),
            boottime_ns: sys::clock_ns(ClockId::Boottime),
            realtime_ns: sys::clock_ns(ClockId::Realtime),
            ..self.holds.report.clone()
        }
    }
}
