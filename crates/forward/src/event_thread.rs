//! The shim's only thread. It turns the guest's wake-ups into readable descriptors, refreshes
//! copies, and releases guest memory when the daemon revokes it, whatever the tool is doing.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};
use std::{io, mem, ptr, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use yagura_wire::frame::{self, MAX_SMALL_FRAME};
use yagura_wire::session::Ready;

use crate::Result;
use crate::channel::Socket;
use crate::copies::Scope;
use crate::reentrancy::ShimGuard;
use crate::session::Session;
use crate::settings::settings;

/// Copies are refreshed this soon after activity, and at growing intervals while nothing changes.
/// That covers changes that raise no wake-up: arrays, and rings that the tool polls.
const MIN_REFRESH_INTERVAL: Duration = Duration::from_millis(2);
const MAX_REFRESH_INTERVAL: Duration = Duration::from_millis(500);
/// The maximum interval when a refresh needs no call to the guest.
const MAX_SHARED_REFRESH_INTERVAL: Duration = Duration::from_millis(25);
/// When copies are refreshed only on wake-ups: the delay from the last wake-up to one more refresh,
/// which collects records that raised none.
const TRAILING_REFRESH_DELAY: Duration = Duration::from_millis(150);

pub fn start(session: Arc<Session>) -> io::Result<()> {
    let body = move || {
        let _guard = ShimGuard::enter();
        let _ = run(&session);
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

fn run(session: &Session) -> Result<()> {
    let (mut interval, mut pending_tokens, mut last_full_sync) =
        (MIN_REFRESH_INTERVAL, Vec::new(), Instant::now());
    while !session.is_lost() {
        let copying = session.has_copies.load(Ordering::Relaxed);
        let mut fds = [
            PollFd::new(&session.lease, PollFlags::RDHUP),
            PollFd::new(&session.events, PollFlags::IN),
            PollFd::new(&session.wake_fd, PollFlags::IN),
        ];
        let timeout = Timespec::try_from(interval).ok().filter(|_| copying);
        let _ = poll(&mut fds, timeout.as_ref());
        let [revoked, event, has_wake_request] = fds.map(|fd| !fd.revents().is_empty());
        if revoked {
            return Err(session.mark_lost(|| session.lease.read_end_reason()));
        }
        if has_wake_request {
            let _ = rustix::io::read(&session.wake_fd, &mut [0; 8]);
        }
        if event {
            let events = Socket::new(&session.events).with_timeout(Duration::from_secs(5));
            let ready: Ready =
                frame::read(events, MAX_SMALL_FRAME).map_err(|e| session.on_stream_error(e))?;
            pending_tokens.extend(ready.tokens);
            pending_tokens.sort_unstable();
            pending_tokens.dedup();
            pending_tokens.truncate(yagura_wire::FD_LIMIT as usize);
        }

        let mut is_caught_up = true;
        if session.has_copies.load(Ordering::Relaxed) {
            let (mut active, started) = (event || has_wake_request, Instant::now());
            let is_relayed = session.has_relayed.load(Ordering::Relaxed);
            let scope = if started - last_full_sync < MAX_REFRESH_INTERVAL {
                Scope::Urgent
            } else {
                Scope::All
            };
            // Blocking on the channel would keep this thread from noticing a revocation.
            match session.try_lock_connection() {
                Some(mut connection) => {
                    active |= session.synchronise(&mut connection, scope)?;
                    if matches!(scope, Scope::All) {
                        last_full_sync = started;
                    }
                    is_caught_up = !connection.has_backlog;
                }
                None => (active, is_caught_up) = (true, false),
            }
            interval = match is_caught_up && settings().refreshes_only_on_wakeup {
                true if event => TRAILING_REFRESH_DELAY,
                false if active => MIN_REFRESH_INTERVAL,
                _ if is_relayed => MAX_REFRESH_INTERVAL.min(2 * interval),
                // Refreshing a large array is slow, so the interval grows with the time taken.
                _ => (2 * interval)
                    .min(MAX_SHARED_REFRESH_INTERVAL.max(100 * started.elapsed()))
                    .min(MAX_REFRESH_INTERVAL),
            };
        }
        // A wake-up is useful only once its data has arrived, so it is kept until the copies have
        // caught up.
        let mut table = session.table();
        pending_tokens.iter().for_each(|&token| table.wake(token, false));
        if is_caught_up {
            pending_tokens.clear();
        }
    }
    Ok(())
}
