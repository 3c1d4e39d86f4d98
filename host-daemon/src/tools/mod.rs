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
use yagura_qemu::spec::{NAME_RULE, is_valid_name};
use yagura_scheduler::Pattern;

use self::record::{Record, now_ms};
use crate::lock;
use crate::registry::Registry;
use crate::stored::{self, Durability};
use crate::vm::Vm;
use crate::vm::heartbeat::NO_ANSWER;

const FORMAT: u32 = 1;
/// So a gap that a crash of the daemon begins is dated at most this much too early.
const SAVING: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tool {
    pub(crate) name: String,
    vm: Option<Pattern>,
    command: Vec<String>,
    /// Those of `yagura bpf`.
    #[serde(default)]
    options: Vec<String>,
    /// In a second, so that one guest cannot fill the journal at the speed of its tool.
    #[serde(default = "usual_max_lines")]
    max_lines: u32,
}

impl Tool {
    /// The arguments of the `yagura` that runs it.
    pub(crate) fn line(&self, vm: &str) -> Vec<String> {
        let start = ["bpf", vm, "--syslog"].map(String::from);
        [&start[..], &self.options, &["--".into()], &self.command].concat()
    }
}

fn usual_max_lines() -> u32 {
    2000
}

pub fn check(tools: &[Tool]) -> Result<(), String> {
    for (index, Tool { name, command, .. }) in tools.iter().enumerate() {
        let problem = match () {
            () if !is_valid_name(name) => NAME_RULE,
            () if command.is_empty() => "its command is empty",
            () if tools[..index].iter().any(|other| other.name == *name) => "another has this name",
            () => continue,
        };
        return Err(format!("[[tool]] {name:?}: {problem}"));
    }
    Ok(())
}

impl Tool {
    fn is_for(&self, vm: &str) -> bool {
        self.vm.as_ref().is_none_or(|pattern| pattern.matches(vm))
    }
}

#[derive(Clone, Default, Deserialize, Serialize)]
struct Book {
    /// When the records were last known to be true.
    saved_ms: u64,
    /// By VM, and then by tool.
    records: BTreeMap<String, BTreeMap<String, Record>>,
}

pub struct Tools {
    file: PathBuf,
    book: Mutex<Book>,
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

/// Dropped, it kills its command.
struct Keeping {
    vm: Arc<Vm>,
    tool: Tool,
    task: JoinHandle<Infallible>,
}

impl Drop for Keeping {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Tools {
    pub fn open(state_dir: &Path) -> Self {
        let file = state_dir.join("tools.json");
        let loaded = file.exists().then(|| stored::load(&file, FORMAT)).transpose();
        let loaded =
            loaded.inspect_err(|error| tracing::error!(%error, "the tools' gaps are forgotten"));
        let mut book: Book = loaded.ok().flatten().unwrap_or_default();
        for record in book.records.values_mut().flat_map(BTreeMap::values_mut) {
            record.uncover(book.saved_ms, "the daemon was not running");
        }
        Self { file, book: book.into(), sessions: Mutex::default() }
    }

    /// For a session that the process with this pid has opened.
    pub fn attached(&self, pid: u32) -> Option<Attached> {
        let count = lock(&self.sessions).get(&pid)?.clone();
        count.send_modify(|count| *count += 1);
        Some(Attached(count))
    }

    /// Does nothing once the tool or the VM has been removed.
    fn change<T>(&self, vm: &str, tool: &str, change: impl FnOnce(&mut Record) -> T) -> Option<T> {
        lock(&self.book).records.get_mut(vm)?.get_mut(tool).map(change)
    }

    fn uncover(&self, vm: &str, tool: &str, since_ms: u64, why: &str) {
        if self.change(vm, tool, |record| record.uncover(since_ms, why)) == Some(true) {
            tracing::warn!(vm, tool, why, "a gap begins");
        }
    }

    pub fn report(&self, registry: &Registry) -> Vec<Coverage> {
        let (book, tools, mut all) =
            (lock(&self.book).clone(), registry.config.tools.get(), Vec::new());
        for vm in registry.records().iter().map(|record| &record.spec.name) {
            let bare = |tool, why: &str| Coverage {
                vm: vm.clone(),
                tool,
                detail: Some(why.into()),
                ..Coverage::default()
            };
            // This is no gap yet: if the guest answers again, its tools have missed nothing.
            let is_silent = registry.live(vm).is_ok_and(|vm| vm.heartbeat.silent_since().is_some());
            let report =
                |Tool { name, .. }: &Tool| match book.records.get(vm).and_then(|its| its.get(name))
                {
                    Some(record) => match record.report(vm, name) {
                        report if report.covered && is_silent => {
                            Coverage { covered: false, detail: Some(NO_ANSWER.into()), ..report }
                        }
                        report => report,
                    },
                    None => bare(Some(name.clone()), NOT_YET),
                };
            let its: Vec<_> = tools.iter().filter(|tool| tool.is_for(vm)).map(report).collect();
            all.extend(its.is_empty().then(|| bare(None, "no [[tool]] is for it")));
            all.extend(its);
        }
        all
    }

    pub fn save(&self) {
        let book = Book { saved_ms: now_ms(), ..lock(&self.book).clone() };
        if book.records.is_empty() {
            let _ = std::fs::remove_file(&self.file);
        } else if let Err(error) = stored::save(&self.file, FORMAT, &book, Durability::Daemon) {
            tracing::warn!(%error, "cannot store the tools' gaps");
        }
    }

    /// Leaves a record for each VM and each tool that is for it, and no other.
    fn list(&self, vms: impl Iterator<Item = String>, tools: &[Tool]) {
        let records = &mut lock(&self.book).records;
        let mut before = std::mem::take(records);
        for vm in vms {
            let mut its = before.remove(&vm).unwrap_or_default();
            for Tool { name, .. } in tools.iter().filter(|tool| tool.is_for(&vm)) {
                let record = its.remove(name).unwrap_or_else(|| {
                    let mut record = Record::default();
                    record.uncover(now_ms(), NOT_YET);
                    record
                });
                records.entry(vm.clone()).or_default().insert(name.clone(), record);
            }
        }
    }
}

const NOT_YET: &str = "the tool had not been started yet";

/// Follows the VMs and the config.
pub async fn tend(registry: &Arc<Registry>) -> Infallible {
    let (book, mut kept, mut saved) = (&registry.tools, Vec::<Keeping>::new(), Instant::now());
    loop {
        let (tools, vms) = (registry.config.tools.get(), registry.all_live());
        book.list(registry.records().iter().map(|record| record.spec.name.clone()), &tools);
        kept.retain(|Keeping { vm, tool, .. }| {
            let why = match vms.iter().any(|live| Arc::ptr_eq(live, vm)) {
                true if tools.contains(tool) => return true,
                true => "its config has changed",
                false => "the VM stopped",
            };
            book.uncover(vm.name(), &tool.name, now_ms(), why);
            false
        });
        for vm in vms.iter().filter(|vm| !vm.is_arriving()) {
            for tool in tools.iter().filter(|tool| tool.is_for(vm.name())) {
                if !kept.iter().any(|one| Arc::ptr_eq(&one.vm, vm) && one.tool == *tool) {
                    let run =
                        run::Run { registry: registry.clone(), vm: vm.clone(), tool: tool.clone() };
                    kept.push(Keeping {
                        vm: vm.clone(),
                        tool: tool.clone(),
                        task: tokio::spawn(run.keep()),
                    });
                }
            }
        }
        if saved.elapsed() >= SAVING {
            block_in_place(|| book.save());
            saved = Instant::now();
        }
        tokio::time::sleep(Duration::from_millis(if tools.is_empty() { 1000 } else { 100 })).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_book_of_format_1_opens_and_a_gap_begins_where_it_ends() {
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
