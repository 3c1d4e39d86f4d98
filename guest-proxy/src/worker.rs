//! A process that stands in for one host process, and owns that tool's descriptors under the same
//! numbers.
//!
//! ```text
//! serving --streams break--> waiting --new streams--> serving
//!    |                          '--RESUME_TIMEOUT--> hung up --> exits, once shared pages are safe
//!    '--SIGTERM, or the supervisor dies------------> hung up
//! ```
//!
//! The daemon's release kills it in any state. The main thread serves the first lane, since a tool
//! expects its calls to come from the process's own ID. A control thread takes new streams from the
//! supervisor, and starts a thread for each further lane.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::Shutdown;
use rustix::process::{Pid, getppid};
use yagura_wire::fds::{self, RecvFlags, SendFlags};
use yagura_wire::{MAX_LANES, RESUME_TIMEOUT};

use crate::clock::ClockWatch;
use crate::operations::Session;
use crate::options::Options;
use crate::transport::Stream;
use crate::{lane, sys};

/// How long a worker without a supervisor keeps its shared pages after hanging up, at least.
const ORPHAN_GRACE_PERIOD: Duration = Duration::from_secs(30);
/// Takes the place of a lane's number, for the EVENTS stream.
const EVENTS: u8 = u8::MAX;

/// The supervisor's handle on a worker.
pub struct Worker {
    pub pid: Pid,
    control: UnixStream,
}

impl Worker {
    pub fn spawn(id: u64, calls: Stream, events: Stream, options: &Options) -> io::Result<Self> {
        let (control, theirs) = UnixStream::pair()?;
        // SAFETY: the other threads take no lock but the allocator's, which fork() handles.
        match unsafe { libc::fork() } {
            0 => {
                let _ = run(id, [calls.as_fd(), events.as_fd(), theirs.as_fd()], options);
                exit()
            }
            pid => {
                let pid = Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)?;
                Ok(Self { pid, control })
            }
        }
    }

    /// Hands over a lane's CALLS stream, or without a lane the EVENTS stream.
    pub fn join(&self, lane: Option<u32>, stream: &Stream) -> io::Result<()> {
        let lane = lane.map_or(EVENTS, |lane| lane.min(MAX_LANES as u32) as u8);
        fds::send(&self.control, &[lane], &[stream.as_fd()], SendFlags::DONTWAIT).map(drop)
    }
}

fn exit() -> ! {
    // SAFETY: skips destructors, whose descriptors are closed or the tool's by now.
    unsafe { libc::_exit(0) }
}

fn run(id: u64, fds: [impl AsFd; 3], options: &Options) -> io::Result<()> {
    let [calls, events, control] = fds.map(sys::dup_above_tool_fds);
    let (calls, events, control) = (Stream(calls?), Arc::new(Stream(events?)), control?);
    sys::close_tool_fds();
    let signals = sys::signal_fd(&[libc::SIGTERM, libc::SIGINT, libc::SIGHUP])?;
    let signals = sys::move_above_tool_fds(signals)?;
    let (session, clock) = (Session::new(id, options, events), ClockWatch::new()?);

    let (sender, streams) = mpsc::channel();
    let mut first = LaneHandle { sender, stream: None };
    first.hand_over(calls);
    thread::scope(|scope| {
        let (lanes, session, supervisor) = ([(0, first)].into(), &session, getppid());
        let control_thread = move || {
            let mut controller = Controller { scope, session, lanes };
            let _ = controller.serve(&control, &signals, &clock);
            controller.hang_up(supervisor)
        };
        thread::Builder::new()
            .stack_size(128 << 10)
            .spawn_scoped::<_, ()>(scope, control_thread)?;
        lane::run(session, 0, &streams);
        Ok(())
    })
}

struct LaneHandle {
    sender: mpsc::Sender<Arc<Stream>>,
    stream: Option<Arc<Stream>>,
}

impl LaneHandle {
    /// The lane finishes its present call, and then finds that its old stream has ended.
    fn hand_over(&mut self, stream: Stream) {
        let stream = Arc::new(stream);
        self.stream.replace(stream.clone()).iter().for_each(|old| shut_down(old));
        let _ = self.sender.send(stream);
    }
}

fn shut_down(stream: &Stream) {
    let _ = rustix::net::shutdown(stream, Shutdown::Both);
}

struct Controller<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    session: &'env Session<'env>,
    lanes: BTreeMap<u8, LaneHandle>,
}

impl Controller<'_, '_> {
    /// Returns when the session is over.
    fn serve(
        &mut self,
        control: &OwnedFd,
        signals: &OwnedFd,
        clock: &ClockWatch,
    ) -> io::Result<()> {
        let mut deadline = None::<Instant>;
        while deadline.is_none_or(|deadline| Instant::now() < deadline) {
            // The host never writes to EVENTS, so it becomes readable only when it ends.
            let events = self.session.events.stream();
            let mut sources = [signals.as_fd(), control.as_fd(), clock.as_fd(), events.as_fd()]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let timeout = left.and_then(|left| Timespec::try_from(left).ok());
            let watched = &mut sources[..4 - usize::from(deadline.is_some())];
            rustix::io::retry_on_intr(|| poll(watched, timeout.as_ref()))?;
            let [is_signalled, has_stream, is_clock_due, has_broken] =
                sources.map(|fd| !fd.revents().is_empty());
            if is_signalled {
                break;
            }
            if has_broken {
                deadline = Some(Instant::now() + RESUME_TIMEOUT);
            }
            if is_clock_due {
                clock.restart()?;
                self.session.events.suggest_clock_check();
            }
            if has_stream && self.receive_stream(control)? == EVENTS {
                deadline = None;
            }
        }
        Ok(())
    }

    fn receive_stream(&mut self, control: &OwnedFd) -> io::Result<u8> {
        let mut number = [0];
        let stream = fds::receive(control, &mut number, RecvFlags::empty())?.1.pop();
        let stream = Stream(sys::move_above_tool_fds(stream.ok_or(io::ErrorKind::UnexpectedEof)?)?);
        let ([number], session) = (number, self.session);
        if number == EVENTS {
            shut_down(&session.events.stream());
            session.events.replace(stream);
        } else if let Some(lane) = self.lanes.get_mut(&number) {
            lane.hand_over(stream);
        } else if usize::from(number) < MAX_LANES {
            let (sender, streams) = mpsc::channel();
            let serve = move || lane::run(session, number, &streams);
            if thread::Builder::new().stack_size(256 << 10).spawn_scoped(self.scope, serve).is_ok()
            {
                let lane = self.lanes.entry(number).or_insert(LaneHandle { sender, stream: None });
                lane.hand_over(stream);
            }
        }
        Ok(number)
    }

    /// Tells the host that the session is over. It then unmaps our pages and releases this worker.
    fn hang_up(self, supervisor: Option<Pid>) -> ! {
        self.lanes.values().flat_map(|lane| &lane.stream).for_each(|stream| shut_down(stream));
        shut_down(&self.session.events.stream());
        sys::close_tool_fds();
        if self.session.has_shared_pages() {
            // Without the supervisor no release can arrive, so fall back on a timeout.
            while getppid() == supervisor {
                thread::sleep(ORPHAN_GRACE_PERIOD);
            }
            thread::sleep(ORPHAN_GRACE_PERIOD);
        }
        exit()
    }
}
