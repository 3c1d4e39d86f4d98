//! Holding all threads of one process, and letting it run when a signal asks it to exit.

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use yagura_wire::hold::{is_exempt, is_same_start};

use super::thread::{self, Event, InterruptedWaits};
use crate::stat;

/// How long a process that was asked to exit may run: as long as systemd gives it.
pub const EXIT_GRACE_PERIOD: Duration = Duration::from_secs(90);

const fn bits<const N: usize>(signals: [i32; N]) -> u64 {
    let (mut all, mut index) = (0, 0);
    while index < N {
        (all, index) = (all | 1 << (signals[index] - 1), index + 1);
    }
    all
}

/// Signals that ask a process to exit even if it has a handler.
/// The last two halt and power off a container's systemd.
const EXIT_REQUESTS: u64 = bits([libc::SIGTERM, libc::SIGINT, libc::SIGQUIT, libc::SIGPWR, 37, 38]);
const CONTINUE: u64 = bits([libc::SIGCONT]);
const STOPS: u64 = bits([libc::SIGSTOP, libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU]);
/// Signals whose default action does not terminate the process.
const NON_FATAL: u64 = CONTINUE | STOPS | bits([libc::SIGCHLD, libc::SIGURG, libc::SIGWINCH]);

pub struct HeldProcess {
    pid: u32,
    pub start_ticks: u64,
    /// The threads that we trace, and whether each has stopped.
    threads: BTreeMap<u32, bool>,
    is_wanted: bool,
    /// The signals that were pending at the last check.
    pending: u64,
    exiting_since: Option<Instant>,
}

impl HeldProcess {
    pub fn new(pid: u32, start_ticks: u64) -> Self {
        Self {
            pid,
            start_ticks,
            threads: BTreeMap::new(),
            is_wanted: false,
            pending: 0,
            exiting_since: None,
        }
    }

    pub fn has(&self, tid: u32) -> bool {
        self.threads.contains_key(&tid)
    }

    fn stat(&self) -> Option<stat::Stat> {
        stat::read(self.pid).filter(|stat| is_same_start(stat.start_ticks, self.start_ticks))
    }

    pub fn is_exiting(&self) -> bool {
        self.exiting_since.is_some_and(|since| since.elapsed() < EXIT_GRACE_PERIOD)
            && self.stat().is_some()
    }

    pub fn is_needed(&self) -> bool {
        !self.threads.is_empty() || self.is_exiting()
    }

    /// Succeeds without holding anything if the process has exited or its pid has been reused.
    pub fn hold(&mut self, start_ticks: u64) -> Result<(), String> {
        if start_ticks != self.start_ticks
            || self.is_wanted && !self.threads.is_empty()
            || self.is_exiting()
        {
            return Ok(());
        }
        let Some(stat) = self.stat() else { return Ok(()) };
        if stat.in_kernel || is_exempt(self.pid, &stat.name) {
            return Err(
                "init, kernel threads, qemu-ga and Yagura's own processes are never held".into()
            );
        }
        (self.is_wanted, self.pending, self.exiting_since) = (true, 0, None);
        let seized = self.seize_all();
        // The pid may have been reused just now. Then, or after an error, the seized threads are
        // released as they stop.
        self.is_wanted = seized.is_ok() && self.stat().is_some();
        seized
    }

    fn seize_all(&mut self) -> Result<(), String> {
        let tasks =
            fs::read_dir(format!("/proc/{}/task", self.pid)).into_iter().flatten().flatten();
        for tid in tasks.filter_map(|task| task.file_name().to_str()?.parse().ok()) {
            if self.has(tid) {
                continue;
            }
            match thread::seize(tid) {
                Ok(()) => _ = self.threads.insert(tid, false),
                Err(Errno::SRCH) => {}
                Err(errno) => match stat::status(tid, ["TracerPid", "VmSize"], 10) {
                    [Some(tracer), _] if tracer == u64::from(std::process::id()) => {
                        _ = self.threads.insert(tid, false)
                    }
                    [Some(tracer @ 1..), _] => {
                        return Err(format!(
                            "already traced by process {tracer}; detach that tracer"
                        ));
                    }
                    // The thread has no address space, so it is exiting.
                    [_, None] => {}
                    _ => {
                        return Err(format!(
                            "the guest forbids ptrace: {errno}; check kernel.yama.ptrace_scope"
                        ));
                    }
                },
            }
        }
        Ok(())
    }

    pub fn release(&mut self, waits: &mut InterruptedWaits) {
        self.is_wanted = false;
        self.threads
            .extract_if(.., |_, is_stopped| *is_stopped)
            .for_each(|(tid, _)| thread::detach(tid, waits));
    }

    pub fn handle_event(&mut self, tid: u32, event: Event, waits: &mut InterruptedWaits) {
        match event {
            Event::Ended => _ = self.threads.remove(&tid),
            Event::Signalled(signal) => {
                thread::deliver(tid, signal);
                self.release_if_terminating(bits([signal]), waits);
            }
            Event::Stopped => {
                waits.handle_stop(tid);
                self.threads.insert(tid, true);
            }
        }
        if !self.is_wanted {
            self.release(waits);
        } else if self.threads.values().all(|&is_stopped| is_stopped) {
            // A thread may have started another at the last moment.
            let _ = self.seize_all();
        }
    }

    pub fn check_signals(&mut self, waits: &mut InterruptedWaits) {
        // A thread that calls exec takes over its process's pid, and its own tid vanishes without an event.
        self.threads.retain(|&tid, is_stopped| {
            *is_stopped || fs::exists(format!("/proc/{tid}")).unwrap_or(true)
        });
        let Some((&tid, _)) = self.threads.iter().find(|(_, is_stopped)| **is_stopped) else {
            return;
        };
        let pending = thread::pending_signals(tid);
        if std::mem::replace(&mut self.pending, pending) != pending {
            self.release_if_terminating(pending, waits);
        }
    }

    /// Releases the process for the grace period if these signals are meant to terminate it.
    fn release_if_terminating(&mut self, signals: u64, waits: &mut InterruptedWaits) {
        let [ignored, caught, blocked] = stat::status(self.pid, ["SigIgn", "SigCgt", "SigBlk"], 16)
            .map(Option::unwrap_or_default);
        let effective = signals & !ignored;
        let is_fatal = effective & !(caught | blocked | NON_FATAL) != 0;
        // systemd follows whichever signal a unit is stopped with by SIGCONT.
        let is_stop_of_unit = signals & CONTINUE != 0
            && effective & bits([libc::SIGWINCH, libc::SIGHUP, libc::SIGUSR1, libc::SIGUSR2]) != 0;
        if self.is_wanted && (effective & EXIT_REQUESTS != 0 || is_fatal || is_stop_of_unit) {
            self.exiting_since = Some(Instant::now());
            self.release(waits);
        }
    }
}
