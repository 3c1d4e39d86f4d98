//! Connects a VM to its watcher.

use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use tokio::task::block_in_place;
use tokio::time::sleep;
use yagura_api::StartWatchRequest;
use yagura_vmm::Accel;
use yagura_watchdog::monitor::Launcher;
use yagura_watchdog::{History, Isolation, MonitorRequest, Response, Settings, Status, Watcher};

use super::files::{baseline, file, load, save};
use super::watched_vm::WatchedVm;
use crate::host::commands::MonitorCommand;
use crate::host::config::Config;
use crate::host::error::{About, Error};
use crate::host::sync::{block_on, lock};
use crate::host::users::Role;
use crate::vm::events::{Intent, Subscriber, VmEvent};
use crate::vm::feature::{CarriedState, Feature, parse_offered, to_offered};
use crate::vm::instance::Vm;
use crate::vm::machine::Machine;

/// The feature, which gives each VM a [`Watch`].
pub struct Watches(pub MonitorCommand);

/// One VM's watch, which may be off.
pub struct Watch {
    machine: Arc<Machine>,
    command: MonitorCommand,
    watcher: Mutex<Option<Watcher>>,
    /// Locked while the watch is started, stopped or exported for a migration.
    changing: tokio::sync::Mutex<()>,
}

/// Tests whether a monitor can be started at the requested isolation level. It blocks.
fn probe(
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
    fn begin(&self, vm: &Arc<Vm>, history: History) -> Result<(), Error> {
        let user_id = vm.config.user_id(vm.name(), Role::Monitor)?;
        let launcher =
            Launcher { level: history.settings.isolation, command: self.command, user_id };
        let watcher = Watcher::start(Box::new(WatchedVm::new(vm)), launcher, history);
        watcher.map(|watcher| *lock(&self.watcher) = Some(watcher)).about(vm.name())
    }

    fn status(&self) -> Option<Status> {
        lock(&self.watcher).as_ref().map(Watcher::status)
    }

    fn end(&self) -> Option<Status> {
        let watcher = lock(&self.watcher).take();
        watcher.map(|watcher| block_in_place(|| watcher.stop()))
    }

    async fn lock_unless_migrating(&self) -> Result<impl Sized, Error> {
        let vm = &self.machine;
        let guard = self.changing.lock().await;
        match vm.is_migrating() {
            true => Err(Error::NotRunning {
                vm: vm.name().into(),
                state: "migrating. Try again after the migration".into(),
            }),
            false => Ok(guard),
        }
    }

    /// Returns once there is a baseline, or a reason why there is none yet.
    pub async fn start(
        vm: Arc<Vm>,
        request: StartWatchRequest,
        asked_by: u32,
    ) -> Result<yagura_api::Watch, Error> {
        vm.require_readable()?;
        let (watch, settings) =
            (vm.subscriber::<Self>(), settings(&request, asked_by).map_err(Error::InvalidRequest)?);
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
        let guard = watch.lock_unless_migrating().await?;
        block_in_place(|| {
            probe(&vm.config, vm.name(), &settings, watch.command)?;
            let changed = lock(&watch.watcher).as_ref().map(|watcher| watcher.change(settings));
            if let Some(changed) = changed {
                let _ = changed.recv();
                return Ok(());
            }
            let mut history = load(&vm.dir)?.unwrap_or_default();
            history.settings = settings;
            save(&vm.dir, &history).and_then(|()| watch.begin(&vm, history))
        })?;
        drop(guard);
        let deadline = Instant::now() + Duration::from_secs(30);
        while watch.status().is_some_and(|status| !status.has_tried) && Instant::now() < deadline {
            sleep(Duration::from_millis(10)).await;
        }
        Ok(watch.report())
    }

    pub async fn stop(&self) -> Result<yagura_api::Watch, Error> {
        let (_guard, dir) = (self.lock_unless_migrating().await?, &self.machine.dir);
        let status = self.end();
        [file(dir), baseline(dir)].into_iter().for_each(|path| _ = fs::remove_file(path));
        Ok(report(self.machine.name(), status.unwrap_or_default(), false))
    }

    pub fn drill(&self, drill: &str) -> Result<yagura_api::Watch, Error> {
        let vm = &self.machine;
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
        Ok(self.report())
    }

    pub fn report(&self) -> yagura_api::Watch {
        let vm = &self.machine;
        let status = self.status();
        let is_on = status.is_some();
        report(vm.name(), status.unwrap_or_default(), is_on)
    }
}

#[async_trait]
impl Feature for Watches {
    async fn subscribe(&self, vm: &Arc<Machine>) -> Result<Vec<Arc<dyn Subscriber>>, Error> {
        let (watcher, changing) = Default::default();
        Ok(vec![Arc::new(Watch { machine: vm.clone(), command: self.0, watcher, changing })])
    }

    /// Resumes the watch that an earlier daemon or a migration's source has saved.
    async fn run(&self, vm: &Arc<Vm>) {
        while vm.is_incoming() {
            sleep(Duration::from_millis(50)).await;
        }
        let watch = vm.subscriber::<Watch>();
        let _guard = watch.changing.lock().await;
        let resume = || load(&vm.dir)?.map_or(Ok(()), |history| watch.begin(vm, history));
        if watch.status().is_none()
            && let Err(error) = resume()
        {
            tracing::error!(%error, "cannot resume the saved watch. Run `yagura watch start` again");
        }
    }
}

#[async_trait]
impl Subscriber for Watch {
    fn notify(&self, event: VmEvent) {
        if matches!(event, VmEvent::Stopped(_) | VmEvent::Released) {
            lock(&self.watcher).take();
        }
    }

    async fn prepare(&self, intent: Intent) -> Result<(), Error> {
        if intent == Intent::Forget { self.stop().await.map(drop) } else { Ok(()) }
    }
}

/// The baseline migrates too, so that the destination does not take a modified kernel as its
/// baseline.
impl CarriedState for Watches {
    /// The history no longer changes, since a watcher does nothing while its VM is migrating.
    fn export(&self, vm: &Vm) -> Result<Option<String>, Error> {
        let watch = vm.subscriber::<Watch>();
        let _guard = block_on(watch.changing.lock());
        let history = watch.status().map_or_else(|| load(&vm.dir), |it| Ok(Some(it.history)))?;
        history.as_ref().map(to_offered).transpose()
    }

    fn check(&self, config: &Config, vm: &str, json: &str) -> Result<(), Error> {
        probe(config, vm, &parse_offered::<History>(json)?.settings, self.0)
    }

    fn import(&self, vm: &Vm, json: &str) -> Result<(), Error> {
        save(&vm.dir, &parse_offered(json)?)
    }

    fn file(&self, vm: &Vm) -> Option<PathBuf> {
        Some(baseline(&vm.dir))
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
        let history =
            crate::host::stored::load(file.as_ref(), super::super::files::FORMAT).unwrap();
        let watch = report("web", Status { history, ..Status::default() }, true);
        assert_eq!((&*watch.isolation, &*watch.findings[0].action), ("kvm", "repaired"));
    }
}
