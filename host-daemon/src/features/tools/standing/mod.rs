//! Standing tools: commands from the config, kept running under the shim for each VM that matches.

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
use crate::vm::instance::Vm;
use crate::vm::registry::Registry;

pub use self::coverage::Tools;

/// A gap caused by a crash of the daemon is dated at most this much too early.
const SAVE_INTERVAL: Duration = Duration::from_secs(5);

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

/// Starts and stops tools as the VMs and the config change.
pub async fn run(registry: &Registry, history: &Arc<Tools>, yagura: SelfCommand) -> Infallible {
    let (mut tasks, mut saved) = (Vec::<ToolTask>::new(), Instant::now());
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
                    let run = run::Run {
                        tools: history.clone(),
                        yagura,
                        vm: vm.clone(),
                        tool: tool.clone(),
                    };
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
