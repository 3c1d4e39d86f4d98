//! A session with the guest: its attachment, lanes, copies and table, and the calls that use them.
//!
//! ```text
//! live --the daemon interrupts it--> resuming --attached again--> live
//!   '------------------------------------'--the daemon, the guest or the link fails--> lost
//! ```
//!
//! Whichever thread first finds the attachment broken releases guest memory and resumes the session,
//! while other calls wait. A call that was cut off is then sent again, or only its response is. A lost
//! session maps no guest memory, and fails every call with ENOLINK.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};
use yagura_wire::MAX_LANES;
use yagura_wire::frame::{self, FrameError, MAX_FRAME};
use yagura_wire::session::request::Op;
use yagura_wire::session::{Facts, Request, Response};
use yagura_wire::tables::paths;
use yagura_wire::text::printable;

use crate::attachment::Attachment;
use crate::channel::Channel;
use crate::copies::Copies;
use crate::lanes::{Lane, Lanes, OpenedStream, request};
use crate::lease::LeaseError;
use crate::owners::ShimFd;
use crate::report::{explain, print_message};
use crate::settings::settings;
use crate::table::Table;
use crate::{Result, lock};

/// The errno of every call that cannot reach the guest.
pub const UNREACHABLE: Errno = Errno::NOLINK;
/// The kernel's own limit on x86-64.
const MAX_CPUS: u32 = 8192;
/// If the guest rebooted, stopped or migrated, the daemon reports that soon after a stream fails.
const REPORT_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Session {
    pub facts: Facts,
    pub possible_cpus: u32,
    /// The guest's boot clock minus the host's, in nanoseconds.
    pub boot_clock_shift: i64,
    /// Whether the proxy has lanes, and the other operations that came with resuming.
    pub can_resume: bool,
    /// An eventfd that makes the event thread refresh the copies soon.
    pub wake_fd: ShimFd,
    pub copies: Mutex<Copies>,
    /// Whether any copy needs to be kept up to date.
    pub has_copies: AtomicBool,
    /// Whether any copy is filled by the worker.
    pub has_relayed: AtomicBool,
    /// Whether the event thread polls the rings, and the guest holds back their wake-ups.
    pub polls_rings: AtomicBool,
    /// Locked throughout a resume.
    attachment: Mutex<Arc<Attachment>>,
    /// The attachment's generation. It goes up before guest memory is released.
    generation: AtomicU64,
    lanes: Lanes,
    table: Mutex<Table>,
    lost: AtomicBool,
}

impl Session {
    /// The caller must start the event thread before [`Self::connect_first_lane`] maps guest memory.
    pub fn start() -> Result<(Arc<Self>, OpenedStream), String> {
        let with_vm_name = |why: &dyn Display| format!("{}: {why}", settings().vm);
        let (attachment, ram, mut opened) = loop {
            let (attachment, ram) = Attachment::open(1, 0).map_err(|error| match error {
                LeaseError::Ended(why) => why,
                error => with_vm_name(&error),
            })?;
            match Lanes::new(1).acquire().open_stream(&attachment, Op::Start) {
                Ok(opened) => break (attachment, ram, opened),
                Err(error) => match attachment.lease.end_within(REPORT_TIMEOUT) {
                    Some(LeaseError::Interrupted(_)) => {}
                    _ => return Err(with_vm_name(&describe(&error))),
                },
            };
        };
        let now = clock_gettime(ClockId::Boottime);
        let facts = opened.response.facts.take();
        let facts = facts.ok_or_else(|| with_vm_name(&printable(&opened.response.refusal)))?;
        let possible_cpus =
            paths::count_cpus(&facts.possible_cpus).filter(|&count| count <= MAX_CPUS).ok_or_else(
                || with_vm_name(&"cannot count the guest's CPUs. Mount /sys in the guest."),
            )?;
        let wake_fd =
            eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).and_then(ShimFd::new);
        let can_resume = attachment.terms.can_resume;
        let session = Self {
            possible_cpus,
            boot_clock_shift: (facts.boottime_ns as i64)
                .wrapping_sub(now.tv_sec * 1_000_000_000 + now.tv_nsec),
            facts,
            can_resume,
            wake_fd: wake_fd.map_err(|errno| with_vm_name(&errno))?,
            copies: Mutex::default(),
            has_copies: false.into(),
            has_relayed: false.into(),
            polls_rings: false.into(),
            generation: attachment.generation.into(),
            lanes: Lanes::new(if can_resume { MAX_LANES } else { 1 }),
            table: Mutex::default(),
            lost: false.into(),
            attachment: attachment.into(),
        };
        session.table().set_ram_file(1, ram);
        Ok((session.into(), opened))
    }

    /// Runs `start_thread` while no call can be made.
    pub fn connect_first_lane(
        &self,
        opened: OpenedStream,
        start_thread: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let (mut lane, attachment) = (self.lanes.acquire(), self.attachment());
        start_thread()?;
        if let Err(error) = lane.connect(opened, &attachment, &self.table) {
            let _ = self.recover(attachment.generation, error.into());
        }
        Ok(())
    }

    /// Waits while the session is resuming.
    pub fn attachment(&self) -> Arc<Attachment> {
        lock(&self.attachment).clone()
    }

    #[inline]
    pub fn generation(&self) -> u64 {
        self.generation.load(Ordering::SeqCst)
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

    /// Fails if the session is lost, but only after the reason has been printed.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.is_lost() { Err(UNREACHABLE) } else { Ok(()) }
    }

    fn release_guest_memory(&self) {
        self.generation.fetch_add(1, Ordering::SeqCst);
        self.table().release_guest_memory();
    }

    /// The attachment must be locked, and guest memory released.
    fn mark_lost(&self, attachment: &Attachment, is_in_call: bool, why: impl Display) -> Errno {
        let mut table = self.table();
        // A tool with no guest descriptors, mappings or calls loses nothing, and attaches again when
        // needed.
        if is_in_call || !table.is_empty() {
            print_message(format_args!("{}: {why}", settings().vm));
        }
        self.lost.store(true, Ordering::Release);
        table.end_all_waits();
        attachment.close();
        UNREACHABLE
    }

    /// Ends the session because the guest sent a response that no kernel would.
    pub fn on_invalid_response(&self) -> Errno {
        let attachment = lock(&self.attachment);
        if self.is_lost() {
            return UNREACHABLE;
        }
        self.release_guest_memory();
        let why = "the guest proxy sent an invalid response. Restart the proxy and the tool.";
        self.mark_lost(&attachment, true, why)
    }

    /// Handles a failure of the attachment with this generation. Succeeds once the session has been
    /// resumed, by this thread or another.
    #[cold]
    pub fn recover(&self, generation: u64, error: FrameError) -> Result<()> {
        let mut attachment = lock(&self.attachment);
        if self.is_lost() || attachment.generation != generation {
            return self.check();
        }
        self.release_guest_memory();
        let is_in_call = self.lanes.is_any_busy();
        let why = match attachment.lease.end_within(REPORT_TIMEOUT) {
            Some(LeaseError::Interrupted(why)) => why,
            Some(end) => return Err(self.mark_lost(&attachment, is_in_call, end)),
            None => return Err(self.mark_lost(&attachment, is_in_call, describe(&error))),
        };
        attachment.close();
        if settings().explain {
            explain(format_args!("resuming the session, since {why}"));
        }
        match Attachment::open(self.generation(), attachment.terms.session) {
            Ok((resumed, ram)) => {
                self.table().set_ram_file(resumed.generation, ram);
                *attachment = resumed;
                self.wake_event_thread();
                Ok(())
            }
            Err(error) => {
                let why = format_args!("{why}, and the tool cannot continue: {error}");
                Err(self.mark_lost(&attachment, is_in_call, why))
            }
        }
    }

    /// Fails if the guest has reused the session's pages, and so invalidated what is read from them.
    #[inline]
    pub fn check_pages(&self) -> Result<()> {
        let Some(lane) = self.lanes.try_first() else { return Ok(()) };
        let checked = lane.channel.as_ref().map_or(Ok(()), Channel::check);
        checked.or_else(|error| self.recover(lane.generation, error.into()))
    }

    /// Connects a lane to the attachment. Returns whether the worker has carried out the request that
    /// the lane was waiting for.
    #[cold]
    fn reconnect(&self, lane: &mut Lane, attachment: &Attachment) -> Result<bool, FrameError> {
        let opened = lane.open_stream(attachment, Op::Resume)?;
        let unanswered = (opened.response.result as u64).wrapping_sub(lane.answered);
        if unanswered > 1 {
            return Err(io::Error::other("the worker has lost count of the tool's calls").into());
        }
        lane.connect(opened, attachment, &self.table)?;
        Ok(unanswered == 1)
    }

    /// Has the worker carry out a request exactly once. `read_reply` may be called several times.
    #[inline]
    pub fn exchange<T>(
        &self,
        encoded: &[u8],
        mut read_reply: impl FnMut(&mut Channel) -> Result<T, FrameError>,
    ) -> Result<T> {
        self.check()?;
        let mut lane = self.lanes.acquire();
        loop {
            let mut repeat = None;
            if lane.generation != self.generation() {
                let attachment = self.attachment();
                self.check()?;
                match self.reconnect(&mut lane, &attachment) {
                    Ok(has_run) => {
                        repeat = has_run.then(|| frame::encode(&request(Op::Repeat(true))))
                    }
                    Err(error) => {
                        self.recover(attachment.generation, error)?;
                        continue;
                    }
                }
            }
            let channel = lane.channel.as_mut().ok_or(UNREACHABLE)?.begin();
            let sent = channel.write_all(repeat.as_deref().unwrap_or(encoded));
            match sent.map_err(FrameError::from).and_then(|()| read_reply(channel)) {
                // Otherwise it may have been read from a queue that was being released.
                Ok(reply) if lane.generation == self.generation() => {
                    lane.answered += 1;
                    return Ok(reply);
                }
                Ok(_) => {}
                Err(error) => self.recover(lane.generation, error)?,
            }
        }
    }

    pub fn round_trip(&self, request: &Request) -> Result<Response> {
        let read = |channel: &mut Channel| Response::read_untrusted(channel, MAX_FRAME);
        let response = self.exchange(&frame::encode(request), read)?;
        if !response.refusal.is_empty() {
            print_message(format_args!("{}: {}", settings().vm, printable(&response.refusal)));
        }
        if response.result < -4095 { Err(self.on_invalid_response()) } else { Ok(response) }
    }

    /// Runs one operation in the worker.
    pub fn call(&self, op: Op) -> Result<Response> {
        self.round_trip(&request(op))
    }

    /// Fails unless the proxy is new enough for `what`.
    pub fn require_current_proxy(&self, what: &str) -> Result<()> {
        if self.can_resume {
            return Ok(());
        }
        let vm = &settings().vm;
        print_message(format_args!(
            "{vm}: the guest proxy is too old to {what}. Upgrade the proxy."
        ));
        Err(Errno::OPNOTSUPP)
    }

    pub fn wake_event_thread(&self) {
        let _ = rustix::io::write(&self.wake_fd, &1u64.to_ne_bytes());
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let mut table = self.table();
        while let Some(&id) = table.shim_windows.keys().next() {
            // SAFETY: only the queues and the copies point there, and they are dropped with the
            // session.
            unsafe { table.unmap_shim_window(id) };
        }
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
