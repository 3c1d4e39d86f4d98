//! Standing tools: commands from the config, kept running under the shim for each VM that matches.
//!
//! When a VM is migrated, its running tools carry on from the source, so that no event is missed or
//! reported twice. The destination starts a tool of the same name only once the source's has ended.

mod coverage;
mod record;
mod run;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::{JoinHandle, block_in_place};

use self::record::now_ms;
use crate::host::commands::SelfCommand;
use crate::host::tool_config::Tool;
use crate::vm::registry::Registry;

pub use self::coverage::Tools;

/// A gap caused by a crash of the daemon is dated at most this much too early.
const SAVE_INTERVAL: Duration = Duration::from_secs(5);

/// Kills the tool's command when dropped.
struct ToolTask {
    vm: String,
    tool: Tool,
    task: JoinHandle<()>,
}

impl Drop for ToolTask {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Starts and stops tools as the VMs and the config change.
pub async fn run(
    registry: &Arc<Registry>,
    history: &Arc<Tools>,
    yagura: SelfCommand,
) -> Infallible {
    let (mut tasks, mut saved) = (Vec::<ToolTask>::new(), Instant::now());
    loop {
        let (tools, vms) = (registry.config.tools.get(), registry.all_live());
        history
            .sync_records(registry.records().iter().map(|record| record.spec.name.clone()), &tools);
        tasks.retain(|ToolTask { vm, tool, task }| {
            let why = match (tools.contains(tool), task.is_finished()) {
                (true, false) => return true,
                (false, _) => "the tool's config has changed",
                (true, true) => "the VM stopped",
            };
            history.begin_gap(vm, &tool.name, now_ms(), why);
            false
        });
        for vm in vms.iter().filter(|vm| !vm.is_incoming() && !vm.sessions.has_departed()) {
            for tool in tools.iter().filter(|tool| tool.matches_vm(vm.name())) {
                if !tasks.iter().any(|one| one.vm == vm.name() && one.tool == *tool) {
                    let (vm, tool) = (vm.name().to_owned(), tool.clone());
                    let (tools, registry) = (history.clone(), registry.clone());
                    let run =
                        run::Run { tools, yagura, registry, vm: vm.clone(), tool: tool.clone() };
                    tasks.push(ToolTask { vm, tool, task: tokio::spawn(run.supervise()) });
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
