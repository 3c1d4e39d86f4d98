//! The tracer process, which holds other processes by ptrace. It takes the proxy's orders, and answers each with a report.

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use yagura_wire::frame::{self, FrameError, MAX_SMALL_FRAME};
use yagura_wire::hold::LEASE;
use yagura_wire::link::{Process, Processes, Welcome};

use super::process::HeldProcess;
use super::thread::{self, InterruptedWaits};
use crate::sys;

pub const MAX_HELD: usize = 4096;
/// How often held processes are checked for signals, of which a tracer is not told.
const SIGNAL_CHECK_PERIOD: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Tracer {
    held: BTreeMap<u32, HeldProcess>,
    waits: InterruptedWaits,
    /// Whether the lease has run out since the last report.
    lease_expired: bool,
}

impl Tracer {
    fn set(&mut self, wanted: &[Process]) -> Welcome {
        let starts: BTreeMap<_, _> =
            wanted.iter().map(|process| (process.pid, process.start_ticks)).collect();
        for (pid, held) in &mut self.held {
            if starts.get(pid) != Some(&held.start_ticks) {
                held.release(&mut self.waits);
            }
        }
        self.held.retain(|_, held| held.is_needed());
        let mut report = Welcome {
            hold_lapses: std::mem::take(&mut self.lease_expired).into(),
            ..Welcome::default()
        };
        for (index, &Process { pid, start_ticks }) in wanted.iter().enumerate() {
            let held = match index < MAX_HELD {
                true => self
                    .held
                    .entry(pid)
                    .or_insert_with(|| HeldProcess::new(pid, start_ticks))
                    .hold(start_ticks),
                false => Err(format!("at most {MAX_HELD} processes can be held")),
            };
            if let Err(why) = held {
                report.hold_problem = format!("process {pid}: {why}");
                report.unheld.push(pid);
            }
        }
        report.unheld.truncate(MAX_HELD);
        report.ending =
            self.held.iter().filter(|(_, held)| held.is_exiting()).map(|(&pid, _)| pid).collect();
        report
    }

    fn handle_events(&mut self) {
        while let Some((tid, event)) = thread::next_event() {
            let pid = if self.held.contains_key(&tid) {
                Some(tid)
            } else {
                self.held.iter().find(|(_, held)| held.has(tid)).map(|(&pid, _)| pid)
            };
            match pid.and_then(|pid| self.held.get_mut(&pid)) {
                Some(held) => held.handle_event(tid, event, &mut self.waits),
                None => thread::detach(tid, &mut self.waits),
            }
        }
    }
}

/// Returns when the proxy hangs up.
pub fn run(orders: &UnixStream) -> Result<(), FrameError> {
    let (events, mut tracer) = (sys::signal_fd(&[libc::SIGCHLD])?, Tracer::default());
    let (mut checked, mut since_renewal) = (Instant::now(), None::<Duration>);
    loop {
        let mut sources = [PollFd::new(orders, PollFlags::IN), PollFd::new(&events, PollFlags::IN)];
        let timeout = since_renewal.and_then(|_| {
            Timespec::try_from(SIGNAL_CHECK_PERIOD.saturating_sub(checked.elapsed())).ok()
        });
        let _ = poll(&mut sources, timeout.as_ref());
        let [has_order, has_events] = sources.map(|source| !source.revents().is_empty());
        if has_events {
            let _ = rustix::io::read(&events, &mut [0; size_of::<libc::signalfd_siginfo>()]);
            tracer.handle_events();
        }
        if has_order {
            let Processes { all } = frame::read(orders, MAX_SMALL_FRAME)?;
            frame::write(orders, &tracer.set(&all))?;
            since_renewal = (!all.is_empty()).then_some(Duration::ZERO);
        }
        if checked.elapsed() >= SIGNAL_CHECK_PERIOD {
            tracer.held.values_mut().for_each(|held| held.check_signals(&mut tracer.waits));
            checked = Instant::now();
            // Counted in periods, since the guest's clock may have run on while the whole VM was paused.
            since_renewal = since_renewal.map(|time| time + SIGNAL_CHECK_PERIOD);
            if since_renewal.take_if(|time| *time > LEASE).is_some() {
                tracer.set(&[]);
                tracer.lease_expired = true;
            }
        }
    }
}
