//! One VM's hold requests to its proxy, and its manual holds (from `yagura hold`).
//!
//! A manual hold lasts until it is released. So it is saved, migrates with the VM, and is renewed
//! while the scheduler cannot read the VM. Whenever the process runs despite the hold, the log says
//! why.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use yagura_config::atomic::Durability;
use yagura_scheduler::{ManualHoldChange, ProcessId};
use yagura_vmm::VmDir;
use yagura_vmm::spec::HoldBy;
use yagura_wire::link::{Process, Welcome};
use yagura_wire::text::printable;

use crate::host::error::Error;
use crate::host::stored;
use crate::host::sync::lock;
use crate::vm::events::{Intent, Subscriber, VmEvent};
use crate::vm::feature::{CarriedState, parse_offered};
use crate::vm::instance::Vm;
use crate::vm::machine::Machine;

const FORMAT: u32 = 1;
/// The scheduler repeats its requests more often than this.
const OVERDUE: Duration = Duration::from_millis(500);

#[derive(Default, Deserialize, Serialize)]
struct Stored {
    processes: Vec<HeldProcess>,
}

#[derive(Deserialize, Serialize)]
struct HeldProcess {
    pid: u32,
    start_ns: u64,
    name: String,
}

impl Stored {
    fn path(dir: &VmDir) -> PathBuf {
        dir.0.join("held-by-hand.json")
    }

    fn save(&self, dir: &VmDir) -> Result<(), Error> {
        if self.processes.is_empty() {
            let _ = std::fs::remove_file(Self::path(dir));
            return Ok(());
        }
        stored::save(&Self::path(dir), FORMAT, self, Durability::Process)
    }
}

struct HoldRequest {
    processes: Vec<(ProcessId, Process)>,
    issued: Instant,
    /// The VM's reset count, which identifies the boot that the request is for.
    resets: u64,
}

pub struct Holds {
    machine: Arc<Machine>,
    /// The manually held processes, with their names.
    manual: Mutex<BTreeMap<ProcessId, String>>,
    last_request: Mutex<Option<HoldRequest>>,
}

fn log_interruption(vm: &Machine, id: ProcessId, process: &str, cause: &str) {
    tracing::warn!(vm = vm.name(), pid = id.pid, process, cause, "a manual hold is interrupted");
}

/// Whether a VM's processes are held through its memory, and not by its proxy.
pub fn is_through_memory(vm: &Machine) -> bool {
    vm.record().spec.hold == HoldBy::Memory
}

impl Holds {
    pub fn new(machine: Arc<Machine>) -> Self {
        Self { machine, manual: Mutex::default(), last_request: Mutex::default() }
    }

    pub fn manual(&self) -> Vec<ProcessId> {
        lock(&self.manual).keys().copied().collect()
    }

    fn export(&self) -> Stored {
        let process = |(id, name): (&ProcessId, &String)| HeldProcess {
            pid: id.pid,
            start_ns: id.start_ns,
            name: name.clone(),
        };
        Stored { processes: lock(&self.manual).iter().map(process).collect() }
    }

    /// Loads the holds that were saved by an earlier daemon, an earlier run of the VM, or a
    /// migration's source.
    pub fn load(&self) {
        let vm = &self.machine;
        let file = Stored::path(&vm.dir);
        let loaded = file.exists().then(|| stored::load(&file, FORMAT)).transpose();
        let loaded =
            loaded.inspect_err(|error| tracing::error!(%error, "cannot load the saved manual holds, so they have ended. Run `yagura hold` again"));
        let Stored { processes } = loaded.ok().flatten().unwrap_or_default();
        let processes = processes
            .into_iter()
            .map(|one| (ProcessId { pid: one.pid, start_ns: one.start_ns }, printable(&one.name)));
        lock(&self.manual).extend(processes);
        self.log_interruptions(
            "no daemon has renewed the hold since a restart or a migration. It is applied again",
        );
    }

    fn save(&self) {
        let vm = &self.machine;
        if let Err(error) = self.export().save(&vm.dir) {
            tracing::warn!(%error, "cannot save the manual holds, so they will not survive a \
                 restart of the daemon. Check the free space in `state_dir`");
        }
    }

    pub fn record_change(&self, change: ManualHoldChange) {
        match change {
            ManualHoldChange::Held(all) => {
                lock(&self.manual).extend(all.iter().map(|one| (one.id, printable(&one.name))))
            }
            ManualHoldChange::Released(all) => {
                all.iter().for_each(|one| _ = lock(&self.manual).remove(&one.id))
            }
            ManualHoldChange::Gone(id) => {
                self.end(id, "the process has ended, or the guest has rebooted")
            }
        }
        self.save();
    }

    fn end(&self, id: ProcessId, cause: &str) {
        let vm = &self.machine;
        if let Some(process) = lock(&self.manual).remove(&id) {
            tracing::warn!(vm = vm.name(), pid = id.pid, process, cause, "a manual hold has ended");
        }
    }

    pub fn end_all(&self, cause: &str) {
        self.manual().into_iter().for_each(|id| self.end(id, cause));
        self.save();
    }

    pub fn log_interruptions(&self, cause: &str) {
        let vm = &self.machine;
        lock(&self.manual).iter().for_each(|(&id, name)| log_interruption(vm, id, name, cause));
    }

    /// Tells the proxy to hold exactly these processes.
    pub fn request(&self, resets: u64, processes: Vec<(ProcessId, Process)>) {
        let vm = &self.machine;
        // A paused guest reads nothing, and its link would fill up. Its lease does not run
        // meanwhile.
        if let Some(link) = vm.link.as_ref().filter(|_| vm.is_running()) {
            link.hold(processes.iter().map(|(_, process)| *process).collect());
        }
        *lock(&self.last_request) = Some(HoldRequest { processes, issued: Instant::now(), resets });
    }

    fn renew(&self) {
        let vm = &self.machine;
        let manual = self.manual();
        let is_overdue = |request: &mut HoldRequest| request.issued.elapsed() > OVERDUE;
        let Some(HoldRequest { mut processes, resets, .. }) =
            lock(&self.last_request).take_if(is_overdue)
        else {
            return;
        };
        processes.retain(|(id, _)| manual.contains(id));
        if !processes.is_empty() && resets == vm.resets() {
            self.request(resets, processes);
        }
    }

    /// Renews hold requests and logs the proxy's failures to apply them, for as long as the VM
    /// lives.
    pub async fn follow(&self) -> Infallible {
        let vm = &self.machine;
        let Some(link) = vm.link.as_ref().filter(|_| !is_through_memory(vm)) else {
            return std::future::pending().await;
        };
        let (mut status, mut last, mut running) = (link.status(), None, BTreeSet::new());
        loop {
            let _ = timeout(OVERDUE / 2, status.changed()).await;
            self.renew();
            let welcome = status.borrow_and_update().clone().ok();
            match (
                std::mem::replace(&mut last, welcome.as_ref().map(|welcome| welcome.hold_lapses)),
                last,
            ) {
                (Some(_), None) => self.log_interruptions("the link to the proxy is lost"),
                (Some(before), Some(now)) if before != now => self.log_interruptions(
                    "the proxy's lease was not renewed in time, or its holding process was killed",
                ),
                _ => {}
            }
            let Some(Welcome { ending, unheld, hold_problem, .. }) = welcome.as_deref() else {
                continue;
            };
            let earlier = std::mem::take(&mut running);
            for (&id, name) in lock(&self.manual).iter() {
                let cause = match (ending.contains(&id.pid), unheld.contains(&id.pid)) {
                    (true, _) => {
                        "the process was sent a signal to terminate, and may run for 90 s to handle it"
                    }
                    (_, true) => hold_problem,
                    _ => continue,
                };
                running.insert(id);
                if !earlier.contains(&id) {
                    log_interruption(vm, id, name, cause);
                }
            }
        }
    }
}

#[async_trait]
impl Subscriber for Holds {
    fn notify(&self, event: VmEvent) {
        let vm = &self.machine;
        match event {
            VmEvent::Stopped(_) if vm.record().migration.is_some() => self.log_interruptions(
                "the VM has migrated, and the destination applies the hold again",
            ),
            // A domain may have been saved, and its processes may come back.
            VmEvent::Stopped(why) if vm.vmm.domain().is_some() => self.log_interruptions(why),
            VmEvent::Stopped(why) => self.end_all(why),
            VmEvent::Released => self.end_all("the VM is no longer adopted"),
            VmEvent::Reset | VmEvent::MigrationAttemptEnded => {}
        }
    }

    async fn prepare(&self, intent: Intent) -> Result<(), Error> {
        if intent == Intent::Migrate && is_through_memory(&self.machine) {
            self.log_interruptions("nothing is held through memory during a migration");
        }
        Ok(())
    }
}

/// The manual holds, which migrate with their VM.
pub struct CarriedHolds;

impl CarriedState for CarriedHolds {
    fn export(&self, vm: &Vm) -> Result<Option<String>, Error> {
        Ok(serde_json::to_string(&vm.subscriber::<Holds>().export()).ok())
    }

    fn import(&self, vm: &Vm, json: &str) -> Result<(), Error> {
        parse_offered::<Stored>(json)?.save(&vm.dir)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holds_of_format_1_load() {
        let file = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/held-by-hand-format-1.json");
        let Stored { processes } = stored::load(file.as_ref(), FORMAT).unwrap();
        assert_eq!((processes[0].pid, &*processes[0].name), (412, "indexer"));
    }
}
