//! This process's standing with its guest.
//!
//! ```text
//! none --first call--> live --daemon, guest or link gives out--> lost --tool closes all--> none
//! ```
//!
//! A lost session holds no guest memory, and fails every call with ENOLINK. A forked child starts
//! with none, and fetches what it has inherited: see [`crate::calls::tickets`].

use std::fmt::Display;
use std::io;
use std::num::NonZeroU64;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use rustix::mm::ProtFlags;
use rustix::time::{ClockId, clock_gettime};
use yagura_guest_ram::{Extent, Window};
use yagura_wire::frame::{self, FrameError, MAX_FRAME, MAX_SMALL_FRAME};
use yagura_wire::queue::{HostEnd, QUEUE_BYTES};
use yagura_wire::session::request::Op;
use yagura_wire::session::{Facts, Frames, Request, Response, Start, UseQueue};
use yagura_wire::tables::paths;
use yagura_wire::text::printable;

use crate::channel::{self, Channel, HostBell, Socket};
use crate::copies::{Copies, Scope};
use crate::lease::{Lease, LeaseError};
use crate::owners::{self, Owner, ShimFd};
use crate::report::{fail, say};
use crate::settings::{Settings, names, settings};
use crate::table::Table;
use crate::{Result, lock, memory, pump};

/// The errno of every call that cannot reach the guest.
pub const UNREACHABLE: Errno = Errno::NOLINK;
const START_PATIENCE: Duration = Duration::from_secs(20);
/// The kernel's own limit on x86-64.
const MAX_CPUS: u32 = 8192;

#[derive(Default)]
struct Process {
    session: Mutex<Option<Arc<Session>>>,
    /// Held while attaching, so that calls which stay on the host need not wait for that.
    attaching: Mutex<()>,
}

/// Replaced in a forked child, whose copy may be locked by threads that it does not have.
static PROCESS: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());
static PID: AtomicI32 = AtomicI32::new(0);

pub fn start_afresh() {
    settings();
    PID.store(rustix::process::getpid().as_raw_pid(), Ordering::Relaxed);
    PROCESS.store(Box::leak(Box::default()), Ordering::Release);
}

pub fn leave_to_parent() {
    for fd in owners::owned_by(Owner::Shim, 0, u32::MAX) {
        owners::set_owner(fd, Owner::Tool);
        // SAFETY: its owner is leaked below, and never used again.
        unsafe { rustix::io::close(fd) };
    }
    start_afresh();
}

/// Whether this is a vfork() child, which has descriptors of its own but its parent's memory.
pub fn in_borrowed_memory() -> bool {
    let _inside = crate::Inside::enter();
    rustix::process::getpid().as_raw_pid() != PID.load(Ordering::Relaxed)
}

pub fn is_ready() -> bool {
    !PROCESS.load(Ordering::Acquire).is_null()
}

fn process() -> &'static Process {
    // SAFETY: null before `init`, and leaked after.
    unsafe { PROCESS.load(Ordering::Acquire).as_ref() }.expect("init() has been called")
}

/// What needs the channel's lock.
pub struct Line {
    pub channel: Channel,
    pub copies: Copies,
    /// The guest has more copied data than the last answer held.
    pub behind: bool,
}

pub struct Session {
    vm: &'static str,
    pub facts: Facts,
    pub possible_cpus: u32,
    /// The guest's boot clock less the host's, in nanoseconds.
    pub boot_clock_shift: i64,
    pub lease: Lease,
    pub events: ShimFd,
    /// Makes the pump look at the copies soon.
    pub nudge: ShimFd,
    pub has_copies: AtomicBool,
    /// Whether the worker fills any of them.
    pub has_relayed: AtomicBool,
    calls: Arc<ShimFd>,
    line: Mutex<Line>,
    table: Mutex<Table>,
    lost: AtomicBool,
}

impl Session {
    pub fn existing() -> Option<Arc<Self>> {
        lock(&process().session).clone()
    }

    /// Looks at the table, if that takes no waiting.
    pub fn peek<T>(look: impl FnOnce(&Table) -> T) -> Option<T> {
        let session = process().session.try_lock().ok()?;
        let table = session.as_ref()?.table.try_lock().ok()?;
        Some(look(&table))
    }

    /// The session, attaching if there is none, or only a lost one that the tool is done with.
    pub fn get() -> Result<Arc<Self>> {
        let usable = || Self::existing().filter(|s| !s.is_lost() || !s.table().is_empty());
        if let Some(session) = usable() {
            return Ok(session);
        }
        let _attaching = lock(&process().attaching);
        if let Some(session) = usable() {
            return Ok(session);
        }
        let session = Self::attach().map_err(|why| fail(UNREACHABLE, why))?;
        *lock(&process().session) = Some(session.clone());
        Ok(session)
    }

    fn attach() -> Result<Arc<Self>, String> {
        let Settings { vm, .. } = settings();
        if vm.is_empty() {
            return Err(format!("{} is not set, so there is no guest to ask", names::VM));
        }
        if !memory::is_supported() {
            return Err("forwarding needs Linux 5.14 or later on the host".into());
        }
        if in_borrowed_memory() {
            return Err("a child made without fork() cannot reach the guest before exec".into());
        }
        let named = |why: &dyn Display| format!("{vm}: {why}");
        let (lease, grant) = Lease::attach(settings()).map_err(|error| match error {
            LeaseError::Ended(why) => why,
            error => named(&error),
        })?;

        let guard = grant.ram.as_ref().and_then(|_| random_guard());
        let start = Op::Start(Start { queue_guard: guard.map_or(0, NonZeroU64::get) });
        let mut stream = Socket::new(&grant.calls).with_patience(START_PATIENCE);
        let started = exchange(&mut stream, &request(start), MAX_SMALL_FRAME)
            .map_err(|error| named(&describe(&error)))?;
        let now = clock_gettime(ClockId::Boottime);
        let facts = started.facts.ok_or_else(|| named(&printable(&started.refusal)))?;
        let possible_cpus =
            paths::count_cpus(&facts.possible_cpus).filter(|&count| count <= MAX_CPUS).ok_or_else(
                || named(&"the guest does not say how many CPUs it has; is /sys mounted?"),
            )?;

        let calls = Arc::new(grant.calls);
        let nudge =
            eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).and_then(ShimFd::new);
        let channel = Channel::Stream(Socket::new(calls.clone()));
        let session = Arc::new(Self {
            vm,
            possible_cpus,
            boot_clock_shift: (facts.boottime_ns as i64)
                .wrapping_sub(now.tv_sec * 1_000_000_000 + now.tv_nsec),
            facts,
            lease,
            events: grant.events,
            nudge: nudge.map_err(|errno| named(&errno))?,
            has_copies: AtomicBool::new(false),
            has_relayed: AtomicBool::new(false),
            calls,
            line: Mutex::new(Line { channel, copies: Copies::default(), behind: false }),
            table: Mutex::default(),
            lost: AtomicBool::new(false),
        });
        session.table().ram = grant.ram;
        pump::start(session.clone()).map_err(|error| named(&error))?;
        if let Some((frames, guard)) = started.frames.zip(guard) {
            // Without the queue, calls take the stream.
            let _ = session.use_queue(frames, guard, grant.spin_us);
        }
        Ok(session)
    }

    fn use_queue(&self, frames: Frames, guard: NonZeroU64, spin_us: u32) -> Result<()> {
        let mut line = self.line()?;
        let extents = self.pin(0, frames, true)?;
        let start = {
            let mut table = self.table();
            let ram = table.ram.as_ref().ok_or(UNREACHABLE)?.as_fd();
            let prot = ProtFlags::READ | ProtFlags::WRITE;
            // SAFETY: no fixed address.
            let window = unsafe { Window::map(ram, extents, None, QUEUE_BYTES, prot)? };
            table.own.insert(0, window);
            window.start
        };
        let switch = request(Op::UseQueue(UseQueue { spin_us }));
        frame::write(line.channel.begin(), &switch).map_err(|error| self.broke(error))?;
        let bell = HostBell::new(self.calls.clone(), Duration::from_micros(spin_us.into()));
        let area = NonNull::new(start as *mut u8).ok_or(Errno::NOMEM)?;
        // SAFETY: the window is unmapped only when the session, and the queue with it, is dropped.
        line.channel = Channel::Queue(unsafe { HostEnd::new(area, guard, bell) });
        Ok(())
    }

    /// Has the daemon check frames that the guest named, and pin them.
    pub fn pin(&self, id: u64, frames: Frames, writable: bool) -> Result<Vec<Extent>> {
        self.lease.pin(id, frames, writable).map_err(|error| match error {
            LeaseError::Denied(why) => fail(Errno::FAULT, format!("{}: {why}", self.vm)),
            error => self.lose(|| error),
        })
    }

    pub fn is_lost(&self) -> bool {
        self.lost.load(Ordering::Acquire)
    }

    pub fn table(&self) -> MutexGuard<'_, Table> {
        lock(&self.table)
    }

    /// Takes the channel, for one call or a few that belong together.
    pub fn line(&self) -> Result<MutexGuard<'_, Line>> {
        let line = lock(&self.line);
        self.check().map(|()| line)
    }

    /// Takes the channel if no call is under way.
    pub fn idle_line(&self) -> Option<MutexGuard<'_, Line>> {
        self.line.try_lock().ok().filter(|_| !self.is_lost())
    }

    /// Ends the session. The first to do so says why, after letting go of guest memory.
    pub fn lose<D: Display>(&self, why: impl FnOnce() -> D) -> Errno {
        let mut table = self.table();
        if !self.lost.swap(true, Ordering::AcqRel) {
            table.abandon();
            // A tool that holds nothing of the guest's loses nothing, and attaches again if need be.
            if !table.is_empty() || self.line.try_lock().is_err() {
                say(format_args!("{}: {}", self.vm, why()));
            }
            channel::hang_up(&self.calls);
            self.lease.surrender();
        }
        UNREACHABLE
    }

    /// Fails if the session is lost, though not before the reason has been said.
    pub fn check(&self) -> Result<()> {
        if self.is_lost() { Err(self.lose(|| "")) } else { Ok(()) }
    }

    /// Ends the session because a stream failed.
    pub fn broke(&self, error: impl Into<FrameError>) -> Errno {
        // If the guest rebooted or stopped, the daemon is about to say so.
        self.lose(|| match self.lease.ends_within(Duration::from_millis(500)) {
            true => self.lease.parting_words(),
            false => describe(&error.into()),
        })
    }

    /// Ends the session because the guest answered what no kernel would.
    pub fn lied(&self) -> Errno {
        self.lose(|| "the guest's proxy gave an impossible answer")
    }

    /// Runs one operation in the worker.
    pub fn call(&self, line: &mut Line, op: Op) -> Result<Response> {
        self.round_trip(line, request(op))
    }

    /// Runs an operation that may read or write mapped memory, bringing copies up to date around
    /// it. Without one, only does the latter.
    pub fn call_in_step(&self, line: &mut Line, op: Option<Op>) -> Result<Response> {
        loop {
            let (push, more) = line.copies.collect();
            if !more {
                return self.round_trip(line, Request { op, push, pull: !line.copies.is_empty() });
            }
            self.round_trip(line, Request { op: None, push, pull: false })?;
        }
    }

    /// Brings copies up to date, with no call if the guest need not be told or asked. Returns whether
    /// anything has changed.
    pub fn synchronise(&self, line: &mut Line, scope: Scope) -> Result<bool> {
        let has_writes = line.copies.has_writes(scope);
        if has_writes || line.copies.has_relayed() {
            let has_news = self.follow(line, scope)?;
            return Ok(!self.call_in_step(line, None)?.pulled.is_empty() || has_writes || has_news);
        }
        self.follow(line, scope)
    }

    /// Reads the guest's changes from shared pages.
    #[inline]
    pub fn follow(&self, line: &mut Line, scope: Scope) -> Result<bool> {
        line.channel.check().map_err(|error| self.broke(error))?;
        Ok(line.copies.follow(scope))
    }

    /// After a copy has come or gone.
    pub fn note_copies(&self, line: &Line) {
        self.has_copies.store(!line.copies.is_empty(), Ordering::Relaxed);
        self.has_relayed.store(line.copies.has_relayed(), Ordering::Relaxed);
    }

    fn round_trip(&self, line: &mut Line, request: Request) -> Result<Response> {
        let response = exchange(line.channel.begin(), &request, MAX_FRAME)
            .map_err(|error| self.broke(error))?;
        if !response.refusal.is_empty() {
            say(format_args!("{}: {}", self.vm, printable(&response.refusal)));
        }
        if response.result < -4095 {
            return Err(self.lied());
        }
        if request.pull {
            line.copies.apply(&response.pulled).map_err(|_| self.lied())?;
            self.follow(line, Scope::All)?;
            line.behind = response.more;
            if response.more {
                self.nudge_pump();
            }
            self.table().refresh();
        }
        Ok(response)
    }

    pub fn nudge_pump(&self) {
        let _ = rustix::io::write(&self.nudge, &1u64.to_ne_bytes());
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        for window in self.table().own.values() {
            // SAFETY: only the queue and the copies point there, and they go with us.
            let _ = unsafe { rustix::mm::munmap(window.start as *mut _, window.len) };
        }
    }
}

/// A new descriptor, with the lowest free number, to stand for one in the guest.
pub fn placeholder(close_on_exec: bool) -> Result<OwnedFd> {
    let mut flags = EventfdFlags::NONBLOCK;
    flags.set(EventfdFlags::CLOEXEC, close_on_exec);
    eventfd(0, flags)
}

fn random_guard() -> Option<NonZeroU64> {
    let mut bytes = [0; 8];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()).ok()?;
    NonZeroU64::new(u64::from_ne_bytes(bytes))
}

fn request(op: Op) -> Request {
    Request { op: Some(op), ..Request::default() }
}

fn exchange(
    pipe: &mut (impl io::Read + io::Write),
    request: &Request,
    limit: usize,
) -> Result<Response, FrameError> {
    // A proxy that refuses a session answers and hangs up, so read even if writing failed.
    let sent = frame::write(&mut *pipe, request);
    match sent {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Response::read_untrusted(pipe, limit),
    }
}

fn describe(error: &FrameError) -> String {
    match error {
        FrameError::Closed => {
            "the guest's proxy hung up; it was stopped or the guest is gone".into()
        }
        FrameError::Io(error) if error.kind() == io::ErrorKind::TimedOut => {
            "the guest's proxy does not answer; the guest may be paused or hung".into()
        }
        error => format!("the link to the guest's proxy failed: {error}"),
    }
}
