//! The shim's one thread. It turns the guest's wake-ups into readable descriptors, keeps copies
//! fresh, and lets go of guest memory when the daemon says so, whatever the tool is doing.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};
use std::{io, mem, ptr, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use yagura_wire::frame::{self, MAX_SMALL_FRAME};
use yagura_wire::session::Ready;

use crate::channel::Socket;
use crate::copies::Scope;
use crate::session::Session;
use crate::settings::settings;
use crate::{Inside, Result};

/// Copies are refreshed this soon after activity, and ever more rarely while nothing changes. That
/// serves what no wake-up announces: arrays, and rings that the tool polls.
const SOONEST: Duration = Duration::from_millis(2);
const LATEST: Duration = Duration::from_millis(500);
/// The same where no call is needed for it.
const LATEST_IF_SHARED: Duration = Duration::from_millis(25);
/// When sparing, this long after the last wake-up, for what has come since without one.
const STRAGGLERS: Duration = Duration::from_millis(150);

pub fn start(session: Arc<Session>) -> io::Result<()> {
    let body = move || {
        let _inside = Inside::enter();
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
    let (mut pause, mut woken, mut flushed) = (SOONEST, Vec::new(), Instant::now());
    while !session.is_lost() {
        let copying = session.has_copies.load(Ordering::Relaxed);
        let mut fds = [
            PollFd::new(&session.lease, PollFlags::RDHUP),
            PollFd::new(&session.events, PollFlags::IN),
            PollFd::new(&session.nudge, PollFlags::IN),
        ];
        let timeout = Timespec::try_from(pause).ok().filter(|_| copying);
        let _ = poll(&mut fds, timeout.as_ref());
        let [revoked, event, nudged] = fds.map(|fd| !fd.revents().is_empty());
        if revoked {
            return Err(session.lose(|| session.lease.parting_words()));
        }
        if nudged {
            let _ = rustix::io::read(&session.nudge, &mut [0; 8]);
        }
        if event {
            let events = Socket::new(&session.events).with_patience(Duration::from_secs(5));
            let ready: Ready =
                frame::read(events, MAX_SMALL_FRAME).map_err(|e| session.broke(e))?;
            woken.extend(ready.tokens);
            woken.sort_unstable();
            woken.dedup();
            woken.truncate(yagura_wire::FD_LIMIT as usize);
        }

        let mut settled = true;
        if session.has_copies.load(Ordering::Relaxed) {
            let (mut active, started) = (event || nudged, Instant::now());
            let is_relayed = session.has_relayed.load(Ordering::Relaxed);
            let scope = if started - flushed < LATEST { Scope::Urgent } else { Scope::All };
            // Waiting for the channel would make us deaf to the daemon.
            match session.idle_line() {
                Some(mut line) => {
                    active |= session.synchronise(&mut line, scope)?;
                    if matches!(scope, Scope::All) {
                        flushed = started;
                    }
                    settled = !line.behind;
                }
                None => (active, settled) = (true, false),
            }
            pause = match settled && settings().is_sparing {
                true if event => STRAGGLERS,
                false if active => SOONEST,
                _ if is_relayed => LATEST.min(2 * pause),
                // Large arrays take their time.
                _ => (2 * pause).min(LATEST_IF_SHARED.max(100 * started.elapsed())).min(LATEST),
            };
        }
        // A wake-up counts once its data is here, so it is kept until the copies have caught up.
        let mut table = session.table();
        woken.iter().for_each(|&token| table.wake(token, false));
        if settled {
            woken.clear();
        }
    }
    Ok(())
}
