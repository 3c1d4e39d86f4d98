//! Which VMs the standing tools cover, and when they did not.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use yagura_api::Coverage;
use yagura_config::atomic::Durability;

use super::record::{Record, now_ms};
use crate::host::stored;
use crate::host::sync::lock;
use crate::host::tool_config::Tool;
use crate::vm::heartbeat::NO_ANSWER;
use crate::vm::registry::Registry;

const FORMAT: u32 = 1;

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
    pub(super) sessions: Mutex<BTreeMap<u32, watch::Sender<u32>>>,
    /// The VMs and tools that an earlier host of the VM still runs.
    claims: Mutex<BTreeSet<(String, String)>>,
}

/// Keeps this host from starting a tool that another host runs, for as long as it lives.
pub struct Claim<'a>(&'a Tools, (String, String));

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let (tools, key @ (vm, tool)) = (self.0, &self.1);
        lock(&tools.claims).remove(key);
        tools.begin_gap(vm, tool, now_ms(), "the tool ended on the host that the VM came from");
    }
}

/// Counts as a session of a standing tool for as long as it lives.
pub struct Attached(watch::Sender<u32>);

impl Drop for Attached {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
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
        Self { file, history: history.into(), sessions: Mutex::default(), claims: Mutex::default() }
    }

    /// Counts a session that the process with this pid has opened, if that is a standing tool.
    pub fn attached(&self, pid: u32) -> Option<Attached> {
        let count = lock(&self.sessions).get(&pid)?.clone();
        count.send_modify(|count| *count += 1);
        Some(Attached(count))
    }

    /// Fails if this host already runs the tool.
    pub fn claim(&self, vm: &str, tool: &str) -> Option<Claim<'_>> {
        if self.change(vm, tool, |record| record.pid.is_some()) == Some(true) {
            return None;
        }
        lock(&self.claims).insert((vm.into(), tool.into()));
        self.ensure_covered(vm, tool);
        Some(Claim(self, (vm.into(), tool.into())))
    }

    pub(super) fn is_claimed(&self, vm: &str, tool: &str) -> bool {
        lock(&self.claims).contains(&(vm.into(), tool.into()))
    }

    /// Records that a tool has been running since before the VM arrived on this host.
    pub(super) fn ensure_covered(&self, vm: &str, tool: &str) {
        let mut history = lock(&self.history);
        let record = history.records.entry(vm.into()).or_default().entry(tool.into()).or_default();
        record.withdraw_gap(NOT_YET);
        record.end_gap(now_ms());
    }

    /// Does nothing once the tool or the VM has been removed.
    pub(super) fn change<T>(
        &self,
        vm: &str,
        tool: &str,
        change: impl FnOnce(&mut Record) -> T,
    ) -> Option<T> {
        lock(&self.history).records.get_mut(vm)?.get_mut(tool).map(change)
    }

    pub(super) fn begin_gap(&self, vm: &str, tool: &str, since_ms: u64, why: &str) {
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
            tracing::warn!(%error, "cannot save the coverage history of the standing tools. \
                 Check the free space in `state_dir`");
        }
    }

    /// Keeps exactly one record for each VM and each tool that matches it.
    pub(super) fn sync_records(&self, vms: impl Iterator<Item = String>, tools: &[Tool]) {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_history_of_format_1_loads_and_a_gap_begins_at_its_last_save() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(
            dir.path().join("tools.json"),
            include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/tools-format-1.json")),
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
