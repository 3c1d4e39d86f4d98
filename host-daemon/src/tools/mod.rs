//! Standing tools: commands from the config, kept running under the shim for each VM that matches.

mod record;
mod run;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::{JoinHandle, block_in_place};
use yagura_api::Coverage;
use yagura_config::atomic::Durability;
use yagura_qemu::spec::{NAME_RULE, is_valid_name};
use yagura_scheduler::Pattern;

use self::record::{Record, now_ms};
use crate::lock;
use crate::registry::Registry;
use crate::stored;
use crate::vm::Vm;
use crate::vm::heartbeat::NO_ANSWER;

const FORMAT: u32 = 1;
/// A gap caused by a crash of the daemon is dated at most this much too early.
const SAVE_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tool {
    pub(crate) name: String,
    vm: Option<Pattern>,
    command: Vec<String>,
    /// Options for `yagura bpf`.
    #[serde(default)]
    options: Vec<String>,
    /// Lines per second, so that one guest cannot flood the system journal through its tool.
    #[serde(default = "default_max_lines")]
    max_lines: u32,
}

impl Tool {
    /// The arguments of the `yagura` that runs it.
    pub(crate) fn line(&self, vm: &str) -> Vec<String> {
        let start = ["bpf", vm, "--syslog"].map(String::from);
        [&start[..], &self.options, &["--".into()], &self.command].concat()
    }
}

fn default_max_lines() -> u32 {
    2000
}

pub fn check(tools: &[Tool]) -> Result<(), String> {
    for (index, Tool { name, command, .. }) in tools.iter().enumerate() {
        let problem = match () {
            () if !is_valid_name(name) => NAME_RULE,
            () if command.is_empty() => "its command is empty",
            () if tools[..index].iter().any(|other| other.name == *name) => {
                "another [[tool]] has the same name"
            }
            () => continue,
        };
        return Err(format!("[[tool]] {name:?}: {problem}"));
    }
    Ok(())
}

impl Tool {
    fn matches_vm(&self, vm: &str) -> bool {
        self.vm.as_ref().is_none_or(|pattern| pattern.matches(vm))
    }
}

#[derive(Clone, Default, Deserialize, Serialize)]
struct CoverageHistory {
    /// When the records were last known to be true.
    saved_ms: u64,
    /// By VM, and then by tool.
    records: BTreeMap<String, BTreeMap<String, Record>>,
}

pub struct Tools {
    file: PathBuf,
    history: Mutex<CoverageHistory>,
    /// How many sessions each running command has, by its pid.
    sessions: Mutex<BTreeMap<u32, watch::Sender<u32>>>,
}

/// Counts as a session of a standing tool for as long as it lives.
pub struct Attached(watch::Sender<u32>);

impl Drop for Attached {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

/// Kills the tool's command when dropped.
struct ToolTask {
    vm: Arc<Vm>,
    tool: Tool,
    task: JoinHandle<Infallible>,
}

impl Drop for ToolTask {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Tools {
    pub fn open(state_dir: &Path) -> Self {
        let file = state_dir.join("tools.json");
        let loaded = file.exists().then(|| stored::load(&file, FORMAT)).transpose();
        let loaded =
            loaded.inspect_err(|error| tracing::error!(%error, "cannot load the coverage history of the standing tools, so it starts empty"));
        let mut history: CoverageHistory = loaded.ok().flatten().unwrap_or_default();
        for record in history.records.values_mut().flat_map(BTreeMap::values_mut) {
            record.begin_gap(history.saved_ms, "the daemon was not running");
        }
        Self { file, history: history.into(), sessions: Mutex::default() }
    }

    /// Counts a session that the process with this pid has opened, if that is a standing tool.
    pub fn attached(&self, pid: u32) -> Option<Attached> {
        let count = lock(&self.sessions).get(&pid)?.clone();
        count.send_modify(|count| *count += 1);
        Some(Attached(count))
    }

    /// Does nothing once the tool or the VM has been removed.
    fn change<T>(&self, vm: &str, tool: &str, change: impl FnOnce(&mut Record) -> T) -> Option<T> {
        lock(&self.history).records.get_mut(vm)?.get_mut(tool).map(change)
    }

    fn begin_gap(&self, vm: &str, tool: &str, since_ms: u64, why: &str) {
        if self.change(vm, tool, |record| record.begin_gap(since_ms, why)) == Some(true) {
            tracing::warn!(vm, tool, why, "a gap in a standing tool's coverage begins");
        }
    }

    pub fn report(&self, registry: &Registry) -> Vec<Coverage> {
        let (history, tools, mut all) =
            (lock(&self.history).clone(), registry.config.tools.get(), Vec::new());
        for vm in registry.records().iter().map(|record| &record.spec.name) {
            let bare = |tool, why: &str| Coverage {
                vm: vm.clone(),
                tool,
                detail: Some(why.into()),
                ..Coverage::default()
            };
            // This is no gap yet: if the guest answers again, its tools have missed nothing.
            let is_silent = registry.live(vm).is_ok_and(|vm| vm.heartbeat.silent_since().is_some());
            let report = |Tool { name, .. }: &Tool| match history
                .records
                .get(vm)
                .and_then(|by_tool| by_tool.get(name))
            {
                Some(record) => match record.report(vm, name) {
                    report if report.covered && is_silent => {
                        Coverage { covered: false, detail: Some(NO_ANSWER.into()), ..report }
                    }
                    report => report,
                },
                None => bare(Some(name.clone()), NOT_YET),
            };
            let reports: Vec<_> =
                tools.iter().filter(|tool| tool.matches_vm(vm)).map(report).collect();
            all.extend(reports.is_empty().then(|| bare(None, "no [[tool]] matches this VM")));
            all.extend(reports);
        }
        all
    }

    pub fn save(&self) {
        let history = CoverageHistory { saved_ms: now_ms(), ..lock(&self.history).clone() };
        if history.records.is_empty() {
            let _ = std::fs::remove_file(&self.file);
        } else if let Err(error) = stored::save(&self.file, FORMAT, &history, Durability::Process) {
            tracing::warn!(%error, "cannot save the coverage history of the standing tools");
        }
    }

    /// Keeps exactly one record for each VM and each tool that matches it.
    fn sync_records(&self, vms: impl Iterator<Item = String>, tools: &[Tool]) {
        let records = &mut lock(&self.history).records;
        let mut before = std::mem::take(records);
        for vm in vms {
            let mut by_tool = before.remove(&vm).unwrap_or_default();
            for Tool { name, .. } in tools.iter().filter(|tool| tool.matches_vm(&vm)) {
                let record = by_tool.remove(name).unwrap_or_else(|| {
                    let mut record = Record::default();
                    record.begin_gap(now_ms(), NOT_YET);
                    record
                });
                records.entry(vm.clone()).or_default().insert(name.clone(), record);
            }
        }
    }
}

const NOT_YET: &str = "the tool had not been started yet";

/// Starts and stops tools as the VMs and the config change.
pub async fn run(registry: &Arc<Registry>) -> Infallible {
    let (history, mut tasks, mut saved) = (&registry.tools, Vec::<ToolTask>::new(), Instant::now());
    loop {
        let (tools, vms) = (registry.config.tools.get(), registry.all_live());
        history
            .sync_records(registry.records().iter().map(|record| record.spec.name.clone()), &tools);
        tasks.retain(|ToolTask { vm, tool, .. }| {
            let why = match vms.iter().any(|live| Arc::ptr_eq(live, vm)) {
                true if tools.contains(tool) => return true,
                true => "the tool's config has changed",
                false => "the VM stopped",
            };
            history.begin_gap(vm.name(), &tool.name, now_ms(), why);
            false
        });
        for vm in vms.iter().filter(|vm| !vm.is_incoming()) {
            for tool in tools.iter().filter(|tool| tool.matches_vm(vm.name())) {
                if !tasks.iter().any(|one| Arc::ptr_eq(&one.vm, vm) && one.tool == *tool) {
                    let run =
                        run::Run { registry: registry.clone(), vm: vm.clone(), tool: tool.clone() };
                    tasks.push(ToolTask {
                        vm: vm.clone(),
                        tool: tool.clone(),
                        task: tokio::spawn(run.supervise()),
                    });
                }
            }
        }
        if saved.elapsed() >= SAVE_INTERVAL {
            block_in_place(|| history.save());
            saved = Instant::now();
        }
        tokio::time::sleep(Duration::from_millis(if tools.is_empty() { 1000 } else { 100 })).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_history_of_format_1_loads_and_a_gap_begins_at_its_last_save() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(
            dir.path().join("tools.json"),
            include_str!("../../fixtures/tools-format-1.json"),
        )
        .unwrap();
        let report = Tools::open(dir.path())
            .change("web", "sysmon", |record| record.report("web", "sysmon"))
            .unwrap();
        assert_eq!((report.covered, report.total_gaps, report.lost_events), (false, 2, 7));
        assert_eq!(
            (report.gaps[1].start_ms, &*report.gaps[1].why),
            (9000, "the daemon was not running")
        );
    }
}
