//! The loop for one VM, in a thread of its own.
//!
//! ```text
//! waiting for a kernel --baseline--> watching --reset--> waiting for a kernel
//!                                    |      ^
//!                         paused, migrating, or waiting for a store
//! ```

use std::fmt::Write;
use std::fs;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use yagura_checks::MonitorRequest;
use yagura_introspect::Error::NoKernel;
use yagura_introspect::linux::Linux;
use yagura_introspect::{GuestOs, SystemLog};
use yagura_wire::text::escaped;

use crate::baseline;
use crate::checker::{Checker, Confirmed, RepairState, Round};
use crate::describe::Description;
use crate::error::{Context, Error, Result};
use crate::history::{self, Action, History, Key, Record, Response, Settings};
use crate::machine::{Condition, Machine};
use crate::monitor::{self, Launcher};
use crate::profile::{Profile, deadline};

/// How much CPU time can be saved up, or owed, in seconds.
const BURST: f64 = 2.0;
const SAVED_LOGS: usize = 8;
const LOST: Key = (105, 0);

#[derive(Clone, Default)]
pub struct Status {
    pub history: History,
    /// Whether the loop has completed an iteration yet.
    pub has_tried: bool,
    /// Why the last pass was skipped or failed.
    pub waiting_reason: Option<String>,
    pub passes: u64,
    pub last_round: Duration,
    pub guarded_bytes: u64,
    pub monitor_pid: Option<u32>,
    pub has_priority: bool,
    pub restarts: u64,
    pub last_failure: Option<String>,
}

enum Control {
    Drill(MonitorRequest),
    Change(Settings, Sender<()>),
}

pub struct Watcher {
    status: Arc<Mutex<Status>>,
    controls: Sender<Control>,
    thread: JoinHandle<()>,
}

impl Watcher {
    /// The thread exits soon after the `Watcher` is dropped.
    pub fn start(machine: Box<dyn Machine>, launcher: Launcher, history: History) -> Result<Self> {
        let (settings, (controls, receiver)) = (history.settings, mpsc::channel());
        let status = Arc::new(Mutex::new(Status { history, ..Status::default() }));
        let shared = status.clone();
        let run = move || {
            let (resets, lost, spent) = (machine.resets(), Duration::ZERO, Duration::ZERO);
            WatchLoop {
                machine,
                launcher,
                settings,
                status: shared,
                checker: None,
                resets,
                lost,
                spent,
            }
            .run(&receiver)
        };
        let thread =
            thread::Builder::new().name("watcher".into()).spawn(run).context("start a thread")?;
        Ok(Self { status, controls, thread })
    }

    pub fn status(&self) -> Status {
        let status = lock(&self.status).clone();
        let died =
            self.thread.is_finished().then(|| "the watcher thread has panicked. Run `yagura watch stop` and then `yagura watch start`".into());
        Status {
            has_tried: status.has_tried || died.is_some(),
            waiting_reason: died.or(status.waiting_reason.clone()),
            ..status
        }
    }

    pub fn drill(&self, request: MonitorRequest) {
        let _ = self.controls.send(Control::Drill(request));
    }

    /// Changes the settings, and keeps the baseline and history. The receiver is closed once the
    /// change is made.
    pub fn change(&self, settings: Settings) -> Receiver<()> {
        let (done, receiver) = mpsc::channel();
        let _ = self.controls.send(Control::Change(settings, done));
        receiver
    }

    /// Returns once the thread has stopped acting on the VM.
    pub fn stop(self) -> Status {
        drop(self.controls);
        let _ = self.thread.join();
        lock(&self.status).clone()
    }
}

fn lock(status: &Mutex<Status>) -> MutexGuard<'_, Status> {
    status.lock().unwrap_or_else(PoisonError::into_inner)
}

struct WatchLoop {
    machine: Box<dyn Machine>,
    launcher: Launcher,
    settings: Settings,
    status: Arc<Mutex<Status>>,
    checker: Option<Checker>,
    /// The VM's reset count for the boot that `checker` covers.
    resets: u64,
    /// For how long the guarded kernel has not been found.
    lost: Duration,
    /// CPU time that other threads have used in this iteration.
    spent: Duration,
}

impl WatchLoop {
    fn status(&self) -> MutexGuard<'_, Status> {
        lock(&self.status)
    }

    fn run(mut self, controls: &Receiver<Control>) {
        monitor::take_priority();
        let own_time =
            || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        let (mut credit, mut last, mut drill) = (BURST, Instant::now(), None);
        loop {
            let (start, before) = (Instant::now(), own_time());
            let interval = start - std::mem::replace(&mut last, start);
            let obstacle =
                self.run_once(interval, drill.take()).err().map(|error| error.to_string());
            let mut status = self.status();
            if obstacle != status.waiting_reason || !status.has_tried {
                tracing::info!(
                    vm = self.machine.name(),
                    "{}",
                    obstacle.as_ref().map_or("watching the guest kernel".into(), |why| format!(
                        "not watching the guest kernel: {why}"
                    ))
                );
            }
            status.passes += u64::from(obstacle.is_none());
            (status.waiting_reason, status.has_tried) = (obstacle, true);
            status.monitor_pid =
                self.checker.as_ref().and_then(|checker| checker.monitor.as_ref()?.pid());
            drop(status);

            let share = f64::from(self.settings.budget_percent) / 100.0;
            let spent = own_time() - before + std::mem::take(&mut self.spent);
            credit = (credit + share * interval.as_secs_f64() - spent.as_secs_f64())
                .clamp(-BURST, BURST);
            let rest =
                self.settings.period().max(Duration::from_secs_f64((-credit / share).max(0.0)));
            match controls.recv_timeout(rest.saturating_sub(start.elapsed())) {
                Ok(Control::Drill(request)) => drill = Some(request),
                Ok(Control::Change(settings, _done)) => self.change(settings),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn change(&mut self, settings: Settings) {
        (self.settings, self.launcher.level) = (settings, settings.isolation);
        self.checker.iter_mut().for_each(|checker| checker.monitor = None);
        let mut status = self.status();
        status.history.apply_settings(settings);
        *status = Status { history: std::mem::take(&mut status.history), ..Status::default() };
        drop(status);
        self.save_history();
    }

    fn run_once(&mut self, interval: Duration, drill: Option<MonitorRequest>) -> Result<()> {
        if std::mem::replace(&mut self.resets, self.machine.resets()) != self.resets {
            self.checker = None;
            let _ = fs::remove_file(self.machine.folder().join(baseline::FILE));
        }
        let time = match self.machine.condition() {
            Condition::Unavailable(why) => return Err(Error::Machine(why)),
            // A long interval may mean that the whole host was stalled.
            Condition::Running(delay) => delay.map_or(Duration::ZERO, |delay| {
                interval.saturating_sub(delay).min(2 * self.settings.period())
            }),
        };
        let outcome = self.find_kernel().and_then(|()| self.check(time, drill));
        let is_lost = self.checker.is_some() && matches!(outcome, Err(Error::Introspect(NoKernel)));
        self.lost = if is_lost { self.lost + time } else { Duration::ZERO };
        if self.lost >= self.settings.stall() && !self.status().history.ongoing.contains(&LOST) {
            self.status().history.mark_ongoing(LOST);
            self.record(
                (
                    "identity",
                    "the kernel can no longer be found, although the VM was not reset".into(),
                ),
                Action::Reported,
            );
        }
        outcome
    }

    fn find_kernel(&mut self) -> Result<()> {
        let is_current = |checker: &Checker| {
            checker.os.is_current() && Arc::ptr_eq(&checker.ram, &self.machine.ram())
        };
        if self.lost.is_zero() && self.checker.as_ref().is_some_and(is_current) {
            return Ok(());
        }
        let start = Instant::now();
        let os = self.machine.os().inspect_err(|_| self.spent += start.elapsed())?;
        let os = Linux::require(os, "checking the kernel")?;
        let ram = self.machine.ram();
        let profile = Profile::new(&os, &ram)?;
        if let Some(checker) =
            self.checker.as_mut().filter(|checker| checker.profile.boot == profile.boot)
        {
            checker.os = os;
            let is_same = Arc::ptr_eq(&checker.ram, &ram);
            return if is_same { Ok(()) } else { checker.change_memory(ram, profile) };
        }
        let (checker, is_new) = Checker::new(&*self.machine, (os, ram), profile)?;
        if is_new {
            self.status().history.ongoing.clear();
        }
        if self.checker.replace(checker).is_some() && self.machine.resets() == self.resets {
            self.record(
                (
                    "identity",
                    "another kernel has started without a VM reset, and is now the baseline".into(),
                ),
                Action::Reported,
            );
        }
        Ok(())
    }

    fn check(&mut self, time: Duration, drill: Option<MonitorRequest>) -> Result<()> {
        // Findings for which a reboot was refused are handled again once a reboot is allowed.
        let may_reboot = self.status().history.may_reboot(history::now()) && !self.is_dumping();
        let known = if may_reboot { Vec::new() } else { self.status().history.ongoing.clone() };
        let Some(checker) = &mut self.checker else { return Ok(()) };
        let monitor = checker.start_monitor(&self.launcher)?;
        let (start, before, has_priority) =
            (Instant::now(), monitor.cpu_time(), monitor.has_priority());
        let mut round = Round::default();
        let mut outcome = (drill
            .map_or(Ok(()), |request| monitor.request(request, Duration::from_secs(10))))
        .and_then(|()| checker.check(&*self.machine, &self.settings, (&known, time), &mut round));
        self.spent += checker
            .monitor
            .as_ref()
            .map_or(before, |monitor| monitor.cpu_time())
            .saturating_sub(before);

        let mut status = lock(&self.status);
        match &outcome {
            Ok(()) => {
                status.last_round = start.elapsed();
                (status.guarded_bytes, status.has_priority) =
                    (checker.baseline.check_input().bytes.len() as u64, has_priority);
            }
            Err(error @ Error::Monitor(_)) => {
                tracing::warn!(vm = self.machine.name(), %error, "restarting the monitor");
                (status.restarts, status.last_failure) =
                    (status.restarts + 1, Some(error.to_string()));
                outcome = checker.discard_monitor().and(outcome);
            }
            Err(_) => {}
        }
        if let Some(anomalies) = &round.anomalies {
            status.history.ongoing.retain(|key| anomalies.contains(key));
        }
        drop(status);
        if round.modules_changed && round.confirmed.is_empty() && outcome.is_ok() {
            outcome = checker.take_new_modules(&*self.machine);
        }
        self.act(round.confirmed);
        outcome
    }

    fn act(&mut self, confirmed: Vec<Confirmed>) {
        if confirmed.is_empty() {
            return;
        }
        let left = confirmed
            .iter()
            .filter(|found| found.repair_state == RepairState::Unrepaired)
            .map(|found| found.key);
        let left: Vec<_> = left.collect();
        let (action, remark) =
            match self.settings.on_anomaly == Response::Reboot && !left.is_empty() {
                false => (Action::Reported, String::new()),
                true => match self.reboot() {
                    Ok(log) => (Action::Rebooted, format!("; {log}")),
                    Err(error) => (Action::Reported, format!("; not rebooted: {error}")),
                },
            };
        if action == Action::Reported {
            left.into_iter().for_each(|key| self.status().history.mark_ongoing(key));
        }
        for Confirmed { description: (check, detail), repair_state, .. } in confirmed {
            match repair_state {
                RepairState::Repaired => self.add_finding((check, detail), Action::Repaired),
                RepairState::Unverified => {
                    self.audit("an unverified repair", check);
                    let detail = detail + "; a repair was written but could not be verified";
                    self.add_finding((check, detail), Action::Reported)
                }
                RepairState::Unrepaired => self.add_finding((check, detail + &remark), action),
            }
        }
        self.save_history();
    }

    fn is_dumping(&self) -> bool {
        self.checker.as_ref().is_some_and(|checker| checker.is_dumping)
    }

    /// Returns a message that says where the kernel log was saved, or why it was not.
    fn reboot(&mut self) -> Result<String> {
        if self.is_dumping() {
            return Err(Error::Machine("the guest's kdump kernel is saving a crash dump".into()));
        }
        if !self.status().history.try_count_reboot(history::now()) {
            let why = format!(
                "the limit of {} reboots per hour (--max-reboots) has been reached",
                self.settings.max_reboots
            );
            return Err(Error::Machine(why));
        }
        // Save first, so that reboots are counted even if each one kills the daemon.
        self.save_history();
        let log = match self.save_log() {
            Ok(path) => format!("the kernel log was saved to {}", path.display()),
            Err(error) => format!("the kernel log could not be saved: {error}"),
        };
        self.machine.reboot().map(|()| log)
    }

    fn save_log(&self) -> Result<PathBuf> {
        let mut text = String::new();
        for line in self.checker.as_ref().ok_or(NoKernel)?.os.lines(deadline())? {
            let (time, line) =
                (Duration::from_nanos(line.time_ns), escaped(&String::from_utf8_lossy(&line.text)));
            let _ = writeln!(text, "[{:12.6}] {line}", time.as_secs_f64());
        }
        let folder = self.machine.folder().join("kernel-logs");
        let path = folder.join(format!("{}.log", history::now()));
        fs::create_dir_all(&folder)
            .and_then(|()| fs::write(&path, text))
            .context("write the log file")?;
        let mut all: Vec<_> =
            fs::read_dir(folder).into_iter().flatten().flatten().map(|log| log.path()).collect();
        all.sort();
        all.iter().rev().skip(SAVED_LOGS).for_each(|old| _ = fs::remove_file(old));
        Ok(path)
    }

    fn add_finding(&self, (check, detail): Description, action: Action) {
        tracing::warn!(vm = self.machine.name(), check, action = action.name(), "{detail}");
        if action != Action::Reported {
            self.audit(action.name(), check);
        }
        self.status().history.add(Record {
            time: history::now(),
            check: check.into(),
            detail,
            action,
        });
    }

    fn audit(&self, action: &str, check: &str) {
        let (vm, uid) = (self.machine.name(), self.status().history.settings.asked_by);
        tracing::info!(target: "audit", vm, uid, what = format!("{action} after a finding: {check}"), "audit");
    }

    fn record(&self, description: Description, action: Action) {
        self.add_finding(description, action);
        self.save_history();
    }

    fn save_history(&self) {
        let history = self.status().history.clone();
        self.machine.save_history(&history);
    }
}
