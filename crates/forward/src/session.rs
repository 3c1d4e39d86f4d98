//! A session with the guest: its channel, lease and table, and the calls that use them.
//!
//! A session is live until the daemon, the guest or the link fails. It is then lost: it maps no
//! guest memory, and fails every call with ENOLINK.

use std::fmt::Display;
use std::io;
use std::num::NonZeroU64;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};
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

use crate::channel::{self, Channel, HostDoorbell, Socket};
use crate::copies::{Copies, Scope};
use crate::lease::{Lease, LeaseError};
use crate::owners::ShimFd;
use crate::report::{fail, print_message};
use crate::settings::{Settings, settings};
use crate::table::Table;
use crate::{Result, lock};

/// The errno of every call that cannot reach the guest.
pub const UNREACHABLE: Errno = Errno::NOLINK;
const START_TIMEOUT: Duration = Duration::from_secs(20);
/// The kernel's own limit on x86-64.
const MAX_CPUS: u32 = 8192;

/// The state that the channel's lock protects.
pub struct Connection {
    pub channel: Channel,
    pub copies: Copies,
    /// The guest has more data for the copies than fitted in the last response.
    pub has_backlog: bool,
}

/// The shared queue that the worker has offered to a new session.
pub struct QueueOffer {
    frames: Frames,
    guard: NonZeroU64,
    spin_us: u32,
}

pub struct Session {
    vm: &'static str,
    pub facts: Facts,
    pub possible_cpus: u32,
    /// The guest's boot clock minus the host's, in nanoseconds.
    pub boot_clock_shift: i64,
    pub lease: Lease,
    pub events: ShimFd,
    /// An eventfd that makes the event thread refresh the copies soon.
    pub wake_fd: ShimFd,
    pub has_copies: AtomicBool,
    /// Whether any copy is filled by the worker.
    pub has_relayed: AtomicBool,
    calls: Arc<ShimFd>,
    connection: Mutex<Connection>,
    table: Mutex<Table>,
    lost: AtomicBool,
}

impl Session {
    /// Starts a session that makes its calls over the stream. The caller must start the event
    /// thread before anything maps guest memory, as [`Self::use_queue`] does.
    pub fn connect() -> Result<(Arc<Self>, Option<QueueOffer>), String> {
        let Settings { vm, .. } = settings();
        let with_vm_name = |why: &dyn Display| format!("{vm}: {why}");
        let (lease, grant) = Lease::attach(settings()).map_err(|error| match error {
            LeaseError::Ended(why) => why,
            error => with_vm_name(&error),
        })?;

        let guard = grant.ram.as_ref().and_then(|_| random_guard());
        let start = Op::Start(Start { queue_guard: guard.map_or(0, NonZeroU64::get) });
        let mut stream = Socket::new(&grant.calls).with_timeout(START_TIMEOUT);
        let started = exchange(&mut stream, &request(start), MAX_SMALL_FRAME)
            .map_err(|error| with_vm_name(&describe(&error)))?;
        let now = clock_gettime(ClockId::Boottime);
        let facts = started.facts.ok_or_else(|| with_vm_name(&printable(&started.refusal)))?;
        let possible_cpus =
            paths::count_cpus(&facts.possible_cpus).filter(|&count| count <= MAX_CPUS).ok_or_else(
                || with_vm_name(&"cannot count the guest's CPUs. Mount /sys in the guest."),
            )?;

        let calls = Arc::new(grant.calls);
        let wake_fd =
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
            wake_fd: wake_fd.map_err(|errno| with_vm_name(&errno))?,
            has_copies: AtomicBool::new(false),
            has_relayed: AtomicBool::new(false),
            calls,
            connection: Mutex::new(Connection {
                channel,
                copies: Copies::default(),
                has_backlog: false,
            }),
            table: Mutex::default(),
            lost: AtomicBool::new(false),
        });
        session.table().ram = grant.ram;
        let spin_us = grant.spin_us;
        let offer =
            started.frames.zip(guard).map(|(frames, guard)| QueueOffer { frames, guard, spin_us });
        Ok((session, offer))
    }

    /// Switches calls from the stream to the shared queue.
    pub fn use_queue(&self, QueueOffer { frames, guard, spin_us }: QueueOffer) -> Result<()> {
        let mut connection = self.lock_connection()?;
        let extents = self.pin(0, frames, true)?;
        let start = {
            let mut table = self.table();
            let ram = table.ram.as_ref().ok_or(UNREACHABLE)?.as_fd();
            let prot = ProtFlags::READ | ProtFlags::WRITE;
            // SAFETY: no fixed address.
            let window = unsafe { Window::map(ram, extents, None, QUEUE_BYTES, prot)? };
            table.shim_windows.insert(0, window);
            window.start
        };
        let switch = request(Op::UseQueue(UseQueue { spin_us }));
        frame::write(connection.channel.begin(), &switch)
            .map_err(|error| self.on_stream_error(error))?;
        let doorbell = HostDoorbell::new(self.calls.clone(), Duration::from_micros(spin_us.into()));
        let area = NonNull::new(start as *mut u8).ok_or(Errno::NOMEM)?;
        // SAFETY: the window is unmapped only when the session, and the queue with it, is dropped.
        connection.channel = Channel::Queue(unsafe { HostEnd::new(area, guard, doorbell) });
        Ok(())
    }

    /// Has the daemon check frames that the guest named, and pin them.
    pub fn pin(&self, id: u64, frames: Frames, writable: bool) -> Result<Vec<Extent>> {
        self.lease.pin(id, frames, writable).map_err(|error| match error {
            LeaseError::Denied(why) => fail(Errno::FAULT, format!("{}: {why}", self.vm)),
            error => self.mark_lost(|| error),
        })
    }

    pub fn is_lost(&self) -> bool {
        self.lost.load(Ordering::Acquire)
    }

    pub fn table(&self) -> MutexGuard<'_, Table> {
        lock(&self.table)
    }

    /// Locks the table, unless that would block.
    pub fn try_table(&self) -> Option<MutexGuard<'_, Table>> {
        self.table.try_lock().ok()
    }

    /// Locks the channel, for one call or a few that belong together.
    pub fn lock_connection(&self) -> Result<MutexGuard<'_, Connection>> {
        let connection = lock(&self.connection);
        self.check().map(|()| connection)
    }

    /// Locks the channel if no call is in progress.
    pub fn try_lock_connection(&self) -> Option<MutexGuard<'_, Connection>> {
        self.connection.try_lock().ok().filter(|_| !self.is_lost())
    }

    /// Ends the session. The first caller releases guest memory, and then prints the reason.
    pub fn mark_lost<D: Display>(&self, why: impl FnOnce() -> D) -> Errno {
        let mut table = self.table();
        if !self.lost.swap(true, Ordering::AcqRel) {
            table.release_guest_memory();
            // A tool with no guest descriptors or mappings loses nothing, and attaches again when
            // needed.
            if !table.is_empty() || self.connection.try_lock().is_err() {
                print_message(format_args!("{}: {}", self.vm, why()));
            }
            channel::shut_down(&self.calls);
            self.lease.close();
        }
        UNREACHABLE
    }

    /// Fails if the session is lost, but only after the reason has been printed.
    pub fn check(&self) -> Result<()> {
        if self.is_lost() { Err(self.mark_lost(|| "")) } else { Ok(()) }
    }

    /// Ends the session because a stream failed.
    pub fn on_stream_error(&self, error: impl Into<FrameError>) -> Errno {
        // If the guest rebooted or stopped, the daemon is about to report that.
        self.mark_lost(|| match self.lease.ends_within(Duration::from_millis(500)) {
            true => self.lease.read_end_reason(),
            false => describe(&error.into()),
        })
    }

    /// Ends the session because the guest sent a response that no kernel would.
    pub fn on_invalid_response(&self) -> Errno {
        self.mark_lost(
            || "the guest proxy sent an invalid response. Restart the proxy and the tool.",
        )
    }

    /// Runs one operation in the worker.
    pub fn call(&self, connection: &mut Connection, op: Op) -> Result<Response> {
        self.round_trip(connection, request(op))
    }

    /// Runs an operation that may read or write mapped memory, and synchronises the copies before
    /// and after it. If `op` is `None`, only synchronises them.
    pub fn call_with_sync(&self, connection: &mut Connection, op: Option<Op>) -> Result<Response> {
        loop {
            let (push, more) = connection.copies.collect_writes();
            if !more {
                return self.round_trip(
                    connection,
                    Request { op, push, pull: !connection.copies.is_empty() },
                );
            }
            self.round_trip(connection, Request { op: None, push, pull: false })?;
        }
    }

    /// Brings copies up to date, calling the guest only if there is data to send or fetch. Returns
    /// whether anything has changed.
    pub fn synchronise(&self, connection: &mut Connection, scope: Scope) -> Result<bool> {
        let has_writes = connection.copies.has_writes(scope);
        if has_writes || connection.copies.has_relayed() {
            let has_guest_changes = self.refresh_shared(connection, scope)?;
            return Ok(!self.call_with_sync(connection, None)?.pulled.is_empty()
                || has_writes
                || has_guest_changes);
        }
        self.refresh_shared(connection, scope)
    }

    /// Reads the guest's changes from shared pages.
    #[inline]
    pub fn refresh_shared(&self, connection: &mut Connection, scope: Scope) -> Result<bool> {
        connection.channel.check().map_err(|error| self.on_stream_error(error))?;
        Ok(connection.copies.refresh_shared(scope))
    }

    /// Must be called after a copy is added or removed.
    pub fn update_copy_flags(&self, connection: &Connection) {
        self.has_copies.store(!connection.copies.is_empty(), Ordering::Relaxed);
        self.has_relayed.store(connection.copies.has_relayed(), Ordering::Relaxed);
    }

    fn round_trip(&self, connection: &mut Connection, request: Request) -> Result<Response> {
        let response = exchange(connection.channel.begin(), &request, MAX_FRAME)
            .map_err(|error| self.on_stream_error(error))?;
        if !response.refusal.is_empty() {
            print_message(format_args!("{}: {}", self.vm, printable(&response.refusal)));
        }
        if response.result < -4095 {
            return Err(self.on_invalid_response());
        }
        if request.pull {
            connection.copies.apply(&response.pulled).map_err(|_| self.on_invalid_response())?;
            self.refresh_shared(connection, Scope::All)?;
            connection.has_backlog = response.more;
            if response.more {
                self.wake_event_thread();
            }
            self.table().refresh();
        }
        Ok(response)
    }

    pub fn wake_event_thread(&self) {
        let _ = rustix::io::write(&self.wake_fd, &1u64.to_ne_bytes());
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        for window in self.table().shim_windows.values() {
            // SAFETY: only the queue and the copies point there, and they are dropped with the
            // session.
            let _ = unsafe { rustix::mm::munmap(window.start as *mut _, window.len) };
        }
    }
}

/// Creates the placeholder for a guest descriptor, with the lowest free number.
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
    // A proxy that refuses a session responds and disconnects, so read even if writing failed.
    let sent = frame::write(&mut *pipe, request);
    match sent {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Response::read_untrusted(pipe, limit),
    }
}

fn describe(error: &FrameError) -> String {
    match error {
        FrameError::Closed => {
            "the guest proxy closed the connection: the proxy was stopped, or the guest is no \
             longer running. Restart the tool once the proxy is back."
                .into()
        }
        FrameError::Io(error) if error.kind() == io::ErrorKind::TimedOut => {
            "timed out waiting for the guest proxy: the guest may be paused or hung. Check \
             `yagura vm show`, and restart the tool."
                .into()
        }
        error => format!("the link to the guest proxy failed: {error}. Restart the tool."),
    }
}
