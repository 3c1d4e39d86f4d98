//! The shim's event thread. It turns the guest's wake-ups into readable descriptors, refreshes
//! copies, and releases guest memory when the daemon revokes it, whatever the tool is doing.
//!
//! A wake-up costs the guest far more than an event does. So while wake-ups come quickly, this thread
//! has the guest hold them back, and polls the rings instead.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{io, mem, ptr, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use yagura_wire::doorbell::Socket;
use yagura_wire::frame::{self, FrameError, MAX_SMALL_FRAME};
use yagura_wire::session::Ready;
use yagura_wire::session::request::Op;

use crate::attachment::Attachment;
use crate::copies::Scope;
use crate::reentrancy::ShimGuard;
use crate::session::Session;
use crate::settings::settings;
use crate::table::Token;
use crate::{Result, time_of_day};

/// Copies are refreshed this soon after activity, and at growing intervals while nothing changes.
/// That covers changes that raise no wake-up: arrays, and rings that the tool polls.
const MIN_REFRESH_INTERVAL: Duration = Duration::from_millis(2);
const MAX_REFRESH_INTERVAL: Duration = Duration::from_millis(500);
/// The maximum interval when a refresh needs no call to the guest.
const MAX_SHARED_REFRESH_INTERVAL: Duration = Duration::from_millis(25);
/// When copies are refreshed only on wake-ups: the delay from the last wake-up to one more refresh,
/// which collects records that raised none.
const TRAILING_REFRESH_DELAY: Duration = Duration::from_millis(150);

/// Rings are polled after this many wake-ups within [`BUSY_PERIOD`], and until they have been idle
/// for that long.
const BUSY_WAKE_UPS: u32 = 4;
const BUSY_PERIOD: Duration = Duration::from_millis(100);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

pub fn start(session: Arc<Session>) -> io::Result<()> {
    spawn(move || _ = EventThread::new(&session).run())
}

/// Starts a thread of the shim's own.
pub fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let body = move || {
        let _guard = ShimGuard::enter();
        work();
    };
    // SAFETY: both sets are initialised by the calls that take them. The thread inherits the full
    // mask, so that the tool's signals interrupt the tool's own threads.
    unsafe {
        let (mut all, mut old) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut old);
        let spawned = thread::Builder::new().name("yagura".into()).spawn(body);
        libc::pthread_sigmask(libc::SIG_SETMASK, &old, ptr::null_mut());
        spawned.map(drop)
    }
}

struct EventThread<'a> {
    session: &'a Session,
    interval: Duration,
    last_full_sync: Instant,
    /// A wake-up is useful only once its data has arrived, so it is kept until the copies have caught
    /// up.
    pending_tokens: Vec<Token>,
    /// When the present count of wake-ups began or, while polling, when a ring last had new records.
    busy_since: Instant,
    wake_ups: u32,
    positions_seen: u64,
}

impl<'a> EventThread<'a> {
    fn new(session: &'a Session) -> Self {
        let now = Instant::now();
        Self {
            session,
            interval: MIN_REFRESH_INTERVAL,
            last_full_sync: now,
            pending_tokens: Vec::new(),
            busy_since: now,
            wake_ups: 0,
            positions_seen: 0,
        }
    }

    fn run(&mut self) -> Result<()> {
        loop {
            let attachment = self.session.attachment();
            self.session.check()?;
            if attachment.generation > 1 {
                self.set_polling(false)?;
                // Wake-ups may have been lost with the old stream.
                self.pending_tokens = self.session.table().watched_tokens();
                self.session.wake_event_thread();
            }
            let error = self.follow(&attachment)?;
            self.session.recover(attachment.generation, error)?;
        }
    }

    /// Returns when the attachment has failed.
    fn follow(&mut self, attachment: &Attachment) -> Result<FrameError> {
        let session = self.session;
        // The first comparison waits a moment, so as not to delay the tool's own first calls.
        let mut compare_clocks_at = Some(Instant::now() + 10 * MIN_REFRESH_INTERVAL);
        loop {
            let mut fds = [
                PollFd::new(&attachment.lease, PollFlags::RDHUP),
                PollFd::new(&attachment.events, PollFlags::IN),
                PollFd::new(&session.wake_fd, PollFlags::IN),
            ];
            let timeout = match session.polls_rings.load(Relaxed) {
                true => Some(POLL_INTERVAL),
                false if session.has_copies.load(Relaxed) => Some(self.interval),
                false => compare_clocks_at.map(|at| at.saturating_duration_since(Instant::now())),
            };
            let _ = poll(&mut fds, timeout.and_then(|time| Timespec::try_from(time).ok()).as_ref());
            let [is_revoked, has_event, has_wake_request] = fds.map(|fd| !fd.revents().is_empty());
            if is_revoked {
                return Ok(FrameError::Closed);
            }
            if has_wake_request {
                let _ = rustix::io::read(&session.wake_fd, &mut [0; 8]);
            }
            let mut ready = Ready::default();
            if has_event {
                let events = Socket::new(&attachment.events).with_timeout(Duration::from_secs(5));
                match frame::read(events, MAX_SMALL_FRAME) {
                    Ok(read) => ready = read,
                    Err(error) => return Ok(error),
                }
            }
            if compare_clocks_at.take_if(|at| *at <= Instant::now()).is_some() || ready.check_clock
            {
                time_of_day::compare_clocks(session)?;
            }
            let is_woken = !ready.tokens.is_empty();
            self.pending_tokens.extend(ready.tokens);
            self.pending_tokens.sort_unstable();
            self.pending_tokens.dedup();
            self.pending_tokens.truncate(yagura_wire::FD_LIMIT as usize);

            let is_caught_up = self.refresh_copies(is_woken, has_wake_request)?;
            let mut table = session.table();
            self.pending_tokens.iter().for_each(|&token| table.wake(token, false));
            drop(table);
            if is_caught_up {
                self.pending_tokens.clear();
            }
            self.adapt_polling(is_woken)?;
        }
    }

    /// Returns whether the copies have caught up with the guest.
    fn refresh_copies(&mut self, is_woken: bool, has_wake_request: bool) -> Result<bool> {
        let (session, started) = (self.session, Instant::now());
        if !session.has_copies.load(Relaxed) && !has_wake_request {
            return Ok(true);
        }
        let polls_rings = session.polls_rings.load(Relaxed);
        let scope = match polls_rings || started - self.last_full_sync < MAX_REFRESH_INTERVAL {
            true => Scope::Urgent { polls_rings },
            false => Scope::All,
        };
        // Blocking on the copies would keep this thread from noticing a revocation.
        let Some(mut copies) = session.try_lock_copies()? else {
            self.interval = MIN_REFRESH_INTERVAL;
            return Ok(false);
        };
        let is_active = session.synchronise(&mut copies, scope)? || is_woken || has_wake_request;
        if matches!(scope, Scope::All) {
            self.last_full_sync = started;
        }
        self.interval = match !copies.has_backlog && settings().refreshes_only_on_wakeup {
            true if is_woken => TRAILING_REFRESH_DELAY,
            false if is_active => MIN_REFRESH_INTERVAL,
            _ if copies.has_relayed() => MAX_REFRESH_INTERVAL.min(2 * self.interval),
            // Refreshing a large array is slow, so the interval grows with the time taken.
            _ => (2 * self.interval)
                .min(MAX_SHARED_REFRESH_INTERVAL.max(100 * started.elapsed()))
                .min(MAX_REFRESH_INTERVAL),
        };
        Ok(!copies.has_backlog)
    }

    fn adapt_polling(&mut self, is_woken: bool) -> Result<()> {
        let (session, is_period_over) = (self.session, self.busy_since.elapsed() > BUSY_PERIOD);
        let can_poll = || {
            session.can_resume
                && !session.has_relayed.load(Relaxed)
                && session.table().can_poll_rings()
        };
        if session.polls_rings.load(Relaxed) {
            let positions = session.table().wake_rings_with_records();
            if mem::replace(&mut self.positions_seen, positions) != positions {
                self.busy_since = Instant::now();
            } else if is_period_over {
                return self.set_polling(false);
            }
            return if can_poll() { Ok(()) } else { self.set_polling(false) };
        }
        if is_woken && is_period_over {
            (self.busy_since, self.wake_ups) = (Instant::now(), 0);
        }
        self.wake_ups += u32::from(is_woken);
        if self.wake_ups >= BUSY_WAKE_UPS && can_poll() { self.set_polling(true) } else { Ok(()) }
    }

    fn set_polling(&mut self, is_polling: bool) -> Result<()> {
        (self.busy_since, self.wake_ups) = (Instant::now(), 0);
        self.session.polls_rings.store(is_polling, Relaxed);
        self.session.call(Op::MuteRings(is_polling))?;
        // The next refresh sends the positions that were held back, on which wake-ups depend.
        self.session.wake_event_thread();
        Ok(())
    }
}
