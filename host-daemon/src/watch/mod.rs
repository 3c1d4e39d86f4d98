//! Connects a VM to its watcher, and saves the watcher's findings.

mod machine;

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub use machine::{end_pause, has_paused};
use tokio::task::block_in_place;
use tokio::time::sleep;
use yagura_api::StartWatchRequest;
use yagura_config::atomic::Durability;
use yagura_qemu::accel::Accel;
use yagura_qemu::args::VmDir;
use yagura_watchdog::monitor::Launcher;
use yagura_watchdog::{
    BASELINE_FILE, History, Isolation, MonitorRequest, Response, Settings, Status, Watcher,
};

use crate::Config;
use crate::error::{About, Error};
use crate::lock;
use crate::stored;
use crate::users::Role;
use crate::vm::Vm;

const FORMAT: u32 = 1;

/// A command that calls [`yagura_watchdog::monitor::serve_process`].
pub type MonitorCommand = fn() -> Command;

#[derive(Default)]
pub struct Watch {
    watcher: Mutex<Option<Watcher>>,
    /// Locked while the watch is started, stopped or exported for a migration.
    changing: tokio::sync::Mutex<()>,
}

fn file(dir: &VmDir) -> PathBuf {
    dir.0.join("watch.json")
}

fn load(dir: &VmDir) -> Result<Option<History>, Error> {
    file(dir).exists().then(|| stored::load(&file(dir), FORMAT)).transpose()
}

pub fn save(dir: &VmDir, history: &History) -> Result<(), Error> {
    stored::save(&file(dir), FORMAT, history, Durability::Host)
}

pub fn baseline(dir: &VmDir) -> PathBuf {
    dir.0.join(BASELINE_FILE)
}

/// Tests whether a monitor can be started at the requested isolation level. It blocks.
pub fn probe(
    config: &Config,
    vm: &str,
    settings: &Settings,
    command: MonitorCommand,
) -> Result<(), Error> {
    let user_id = config.user_id(vm, Role::Monitor)?;
    Launcher { level: settings.isolation, command, user_id }.probe().about(vm)
}

fn settings(request: &StartWatchRequest, asked_by: u32) -> Result<Settings, String> {
    fn choose<T>(
        given: &Option<String>,
        find: fn(&str) -> Option<T>,
        names: &[&str],
    ) -> Result<Option<T>, String> {
        let unknown = |name| format!("{name:?} is not one of {}", names.join(", "));
        given.as_ref().map(|name| find(name).ok_or_else(|| unknown(name))).transpose()
    }
    let defaults = Settings::default();
    let settings = Settings {
        on_anomaly: choose(&request.on_anomaly, Response::from_name, Response::NAMES)?
            .unwrap_or(defaults.on_anomaly),
        isolation: choose(&request.isolation, Isolation::from_name, Isolation::NAMES)?
            .unwrap_or(defaults.isolation),
        period_ms: request.period_ms.unwrap_or(defaults.period_ms),
        stall_ms: request.stall_ms.unwrap_or(defaults.stall_ms),
        budget_percent: request.budget_percent.unwrap_or(defaults.budget_percent),
        max_reboots: request.max_reboots.unwrap_or(defaults.max_reboots),
        asked_by: Some(asked_by),
    };
    settings.check().map(|()| settings).map_err(Into::into)
}

impl Watch {
    /// Resumes the watch that an earlier daemon or a migration's source has saved. Never returns.
    pub async fn run(&self, vm: &Arc<Vm>, command: MonitorCommand) -> std::convert::Infallible {
        while vm.is_incoming() {
            sleep(Duration::from_millis(50)).await;
        }
        let guard = self.changing.lock().await;
        let resume = || load(&vm.dir)?.map_or(Ok(()), |history| self.begin(vm, command, history));
        if self.status().is_none()
            && let Err(error) = resume()
        {
            tracing::error!(%error, "cannot resume the saved watch");
        }
        drop(guard);
        std::future::pending().await
    }

    /// Drops the watcher, once the VM is gone.
    pub fn forget(&self) {
        lock(&self.watcher).take();
    }

    fn begin(&self, vm: &Arc<Vm>, command: MonitorCommand, history: History) -> Result<(), Error> {
        let user_id = vm.config.user_id(vm.name(), Role::Monitor)?;
        let launcher = Launcher { level: history.settings.isolation, command, user_id };
        let watcher = Watcher::start(Box::new(machine::WatchedVm::new(vm)), launcher, history);
        watcher.map(|watcher| *lock(&self.watcher) = Some(watcher)).about(vm.name())
    }

    fn status(&self) -> Option<Status> {
        lock(&self.watcher).as_ref().map(Watcher::status)
    }

    fn end(&self) -> Option<Status> {
        let watcher = lock(&self.watcher).take();
        watcher.map(|watcher| block_in_place(|| watcher.stop()))
    }

    async fn lock_unless_migrating(&self, vm: &Vm) -> Result<impl Sized, Error> {
        let guard = self.changing.lock().await;
        match vm.signals.is_suspended(vm) {
            true => Err(Error::NotRunning { vm: vm.name().into(), state: "migrating".into() }),
            false => Ok(guard),
        }
    }

    /// Returns once there is a baseline, or a reason why there is none yet.
    pub async fn start(
        vm: Arc<Vm>,
        request: StartWatchRequest,
        asked_by: u32,
        command: MonitorCommand,
    ) -> Result<yagura_api::Watch, Error> {
        vm.require_readable()?;
        let (watch, settings) =
            (&vm.watch, settings(&request, asked_by).map_err(Error::InvalidRequest)?);
        if settings.on_anomaly == Response::Reboot && vm.record().spec.never_reboots() {
            return Err(Error::Refused(format!(
                "{}: cannot use --on-anomaly reboot: the VM is configured to power off \
                 instead of rebooting. Use --on-anomaly repair or report",
                vm.name()
            )));
        }
        let record = vm.record();
        let emulated = (record.accel == Accel::Tcg)
            .then(|| "the VM runs under an emulator that Yagura did not start".into());
        let obstacle = record.unshared().map(|why| why.to_string()).or(emulated);
        if let Some(why) =
            obstacle.filter(|_| record.adopted.is_some() && settings.on_anomaly != Response::Report)
        {
            return Err(Error::Unsupported {
                vm: vm.name().into(),
                action: "use --on-anomaly repair or reboot",
                why: format!("{why}. Use --on-anomaly report"),
            });
        }
        let guard = watch.lock_unless_migrating(&vm).await?;
        block_in_place(|| {
            probe(&vm.config, vm.name(), &settings, command)?;
            let changed = lock(&watch.watcher).as_ref().map(|watcher| watcher.change(settings));
            if let Some(changed) = changed {
                let _ = changed.recv();
                return Ok(());
            }
            let mut history = load(&vm.dir)?.unwrap_or_default();
            history.settings = settings;
            save(&vm.dir, &history).and_then(|()| watch.begin(&vm, command, history))
        })?;
        drop(guard);
        let deadline = Instant::now() + Duration::from_secs(30);
        while watch.status().is_some_and(|status| !status.has_tried) && Instant::now() < deadline {
            sleep(Duration::from_millis(10)).await;
        }
        Ok(watch.report(&vm))
    }

    pub async fn stop(vm: Arc<Vm>) -> Result<yagura_api::Watch, Error> {
        let _guard = vm.watch.lock_unless_migrating(&vm).await?;
        let status = vm.watch.end();
        [file(&vm.dir), baseline(&vm.dir)].into_iter().for_each(|path| _ = fs::remove_file(path));
        Ok(report(vm.name(), status.unwrap_or_default(), false))
    }

    pub fn drill(&self, vm: &Vm, drill: &str) -> Result<yagura_api::Watch, Error> {
        let refuse =
            |why: &str| Err(Error::Refused(format!("{}: cannot run a drill: {why}", vm.name())));
        let order = match drill {
            "crash" => MonitorRequest::Crash,
            "spin" => MonitorRequest::Spin,
            "write" => MonitorRequest::Write,
            _ => {
                let why = format!("{}: the drill must be crash, spin or write", vm.name());
                return Err(Error::InvalidRequest(why));
            }
        };
        match lock(&self.watcher).as_ref() {
            None => return refuse("the VM is not watched. Run `yagura watch start` first"),
            Some(watcher) if watcher.status().history.settings.isolation == Isolation::Thread => {
                return refuse(
                    "the monitor is a thread of the daemon, which would not survive it. Start \
                     the watch with --isolation process or kvm",
                );
            }
            Some(watcher) => watcher.drill(order),
        }
        Ok(self.report(vm))
    }

    pub fn report(&self, vm: &Vm) -> yagura_api::Watch {
        let status = self.status();
        let is_on = status.is_some();
        report(vm.name(), status.unwrap_or_default(), is_on)
    }

    /// Exports the history for a migration's destination. Signals must be suspended, so that the
    /// history no longer changes.
    pub async fn export(&self, vm: &Vm) -> Result<Option<History>, Error> {
        let _guard = self.changing.lock().await;
        self.status().map_or_else(|| load(&vm.dir), |status| Ok(Some(status.history)))
    }
}

fn report(vm: &str, status: Status, is_on: bool) -> yagura_api::Watch {
    let History { settings, findings, total, .. } = status.history;
    let finding = |record: yagura_watchdog::Record| yagura_api::Finding {
        check: record.check,
        detail: record.detail,
        action: record.action.name().into(),
        time: record.time,
    };
    let detail =
        if status.has_tried { status.waiting_reason } else { Some("the watch is starting".into()) };
    yagura_api::Watch {
        vm: vm.into(),
        state: if is_on { detail.as_ref().map_or("watching", |_| "waiting") } else { "off" }.into(),
        detail: detail.filter(|_| is_on),
        on_anomaly: settings.on_anomaly.name().into(),
        isolation: settings.isolation.name().into(),
        period_ms: settings.period_ms,
        stall_ms: settings.stall_ms,
        budget_percent: settings.budget_percent,
        max_reboots: settings.max_reboots,
        findings: findings.into_iter().map(finding).collect(),
        total_findings: total,
        passes: status.passes,
        last_pass_us: status.last_round.as_micros() as u64,
        guarded_bytes: status.guarded_bytes,
        monitor_pid: status.monitor_pid.filter(|_| is_on),
        has_priority: status.has_priority,
        restarts: status.restarts,
        last_failure: status.last_failure,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_watch_of_format_1_loads() {
        let file = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/watch-format-1.json");
        let history = stored::load(file.as_ref(), FORMAT).unwrap();
        let watch = report("web", Status { history, ..Status::default() }, true);
        assert_eq!((&*watch.isolation, &*watch.findings[0].action), ("kvm", "repaired"));
    }
}
