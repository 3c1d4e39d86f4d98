//! The process that holds others: it takes the proxy's orders, and answers each with a report.

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use yagura_wire::frame::{self, FrameError, MAX_SMALL_FRAME};
use yagura_wire::hold::LEASE;
use yagura_wire::link::{Process, Processes, Welcome};

use super::process::Held;
use super::thread::{self, Waits};
use crate::sys;

pub const MOST: usize = 4096;
/// How often held processes are checked for signals, of which a tracer is not told.
const PERIOD: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Holder {
    held: BTreeMap<u32, Held>,
    waits: Waits,
    /// Whether the lease has run out since the last report.
    has_lapsed: bool,
}

impl Holder {
    fn set(&mut self, wanted: &[Process]) -> Welcome {
        let starts: BTreeMap<_, _> = wanted.iter().map(|one| (one.pid, one.start_ticks)).collect();
        for (pid, held) in &mut self.held {
            if starts.get(pid) != Some(&held.start_ticks) {
                held.release(&mut self.waits);
            }
        }
        self.held.retain(|_, held| held.is_needed());
        let mut report = Welcome {
            hold_lapses: std::mem::take(&mut self.has_lapsed).into(),
            ..Welcome::default()
        };
        for (index, &Process { pid, start_ticks }) in wanted.iter().enumerate() {
            let held = match index < MOST {
                true => self
                    .held
                    .entry(pid)
                    .or_insert_with(|| Held::new(pid, start_ticks))
                    .hold(start_ticks),
                false => Err("too many are held".into()),
            };
            if let Err(why) = held {
                report.hold_problem = format!("process {pid}: {why}");
                report.unheld.push(pid);
            }
        }
        report.unheld.truncate(MOST);
        report.ending =
            self.held.iter().filter(|(_, held)| held.is_ending()).map(|(&pid, _)| pid).collect();
        report
    }

    fn take_events(&mut self) {
        while let Some((tid, event)) = thread::next_event() {
            let pid = if self.held.contains_key(&tid) {
                Some(tid)
            } else {
                self.held.iter().find(|(_, held)| held.has(tid)).map(|(&pid, _)| pid)
            };
            match pid.and_then(|pid| self.held.get_mut(&pid)) {
                Some(held) => held.note(tid, event, &mut self.waits),
                None => thread::detach(tid, &mut self.waits),
            }
        }
    }
}

/// Returns when the proxy hangs up.
pub fn run(orders: &UnixStream) -> Result<(), FrameError> {
    let (events, mut holder) = (sys::signal_fd(&[libc::SIGCHLD])?, Holder::default());
    let (mut checked, mut unrenewed) = (Instant::now(), None::<Duration>);
    loop {
        let mut sources = [PollFd::new(orders, PollFlags::IN), PollFd::new(&events, PollFlags::IN)];
        let timeout = unrenewed
            .and_then(|_| Timespec::try_from(PERIOD.saturating_sub(checked.elapsed())).ok());
        let _ = poll(&mut sources, timeout.as_ref());
        let [has_order, has_events] = sources.map(|source| !source.revents().is_empty());
        if has_events {
            let _ = rustix::io::read(&events, &mut [0; size_of::<libc::signalfd_siginfo>()]);
            holder.take_events();
        }
        if has_order {
            let Processes { all } = frame::read(orders, MAX_SMALL_FRAME)?;
            frame::write(orders, &holder.set(&all))?;
            unrenewed = (!all.is_empty()).then_some(Duration::ZERO);
        }
        if checked.elapsed() >= PERIOD {
            holder.held.values_mut().for_each(|held| held.check_signals(&mut holder.waits));
            checked = Instant::now();
            // In periods, since the guest's clock may have run on while the whole VM was paused.
            unrenewed = unrenewed.map(|time| time + PERIOD);
            if unrenewed.take_if(|time| *time > LEASE).is_some() {
                holder.set(&[]);
                holder.has_lapsed = true;
            }
        }
    }
}
