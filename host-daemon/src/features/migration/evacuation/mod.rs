//! Plans the evacuation of this host.
//!
//! `yagura evacuate` carries the plan out with ordinary migrations. So an evacuation has no state of
//! its own, and running it again continues it.

mod candidates;
mod peers;
mod planner;

use std::path::PathBuf;
use std::sync::Arc;

use tokio::task::block_in_place;
use yagura_api::migrate_request::Keep;
use yagura_api::peer::Capacity;
use yagura_api::{
    EvacuatedVm, Evacuation, ListRunningVmsResponse, MigrateRequest, PlanEvacuationRequest,
};
use yagura_config::Size;

use self::candidates::Candidate;
use self::peers::{Destination, UsableStore};
use self::planner::{Decision, Guest, Host, Room, USEFUL_PERCENT};
use super::options::DEFAULT_REPLICAS;
use super::options::MigrateOptions;
use super::running::{self, Running};
use crate::host::config::Config;
use crate::host::error::Error;
use crate::vm::record::Record;
use crate::vm::registry::Registry;

pub async fn remaining(registry: &Registry) -> ListRunningVmsResponse {
    let Running { vms, problem, .. } = running::list(registry).await;
    let names = vms.into_iter().map(|vm| vm.name).collect();
    ListRunningVmsResponse { names, problem: problem.map(|error| error.to_string()) }
}

/// It changes nothing.
pub async fn plan(
    registry: &Arc<Registry>,
    request: PlanEvacuationRequest,
) -> Result<Evacuation, Error> {
    let (config, options) = (&*registry.config, request.options.unwrap_or_default());
    if request.to.is_empty() || options.replicas == Some(0) {
        return Err(Error::InvalidRequest("--to needs a host, and --replicas at least 1".into()));
    }
    let Running { vms, shut_off, problem } = running::list(registry).await;
    let mut plan = Evacuation {
        shut_off: shut_off
            .iter()
            .map(|domain| yagura_wire::text::printable(&domain.name))
            .collect(),
        problem: problem.map(|error| error.to_string()),
        ..Evacuation::default()
    };
    let mut examinations = Vec::new();
    for vm in vms {
        let (name, memory_bytes) = (vm.name.clone(), vm.memory_bytes);
        plan.vms.push(EvacuatedVm { name, memory_bytes, ..EvacuatedVm::default() });
        examinations.push(tokio::spawn(candidates::examine(registry.clone(), vm)));
    }
    let mut candidates = Vec::new();
    for examination in examinations {
        candidates.push(examination.await?);
    }
    // After the VMs, so that a migration that ends in between is counted on its destination.
    let destinations = block_in_place(|| peers::destinations(config, &request.to))?;
    let (stores, problems) = block_in_place(|| peers::stores(config, &options.stores))?;
    plan.warnings = problems;

    let (names, mut hosts) = usable_hosts(&destinations, &mut plan)?;
    let mut movable = Vec::new();
    for (vm, candidate) in plan.vms.iter_mut().zip(candidates) {
        match candidate {
            Candidate::Movable { guest, record, disks, job } => {
                vm.awaited_job = job;
                movable.push((guest, (vm, record, disks)));
            }
            Candidate::Leaving(job) => {
                // Its destination counts it only once it has started a QEMU for it.
                let host = names.iter().position(|name| *name == job.to()).map(|at| &mut hosts[at]);
                if let Some(Host { room, .. }) = host.filter(|it| !it.running.contains(&vm.name)) {
                    room.memory = room.memory.saturating_sub(vm.memory_bytes);
                    room.ram_dir = room.ram_dir.saturating_sub(vm.memory_bytes);
                }
                (vm.action, vm.awaited_job, vm.to) = ("wait".into(), Some(job.id), job.to);
            }
            Candidate::Stuck(why) => stay(vm, why),
        }
    }

    let (guests, entries): (Vec<Guest>, Vec<_>) = movable.into_iter().unzip();
    let replicas = options.replicas.unwrap_or(DEFAULT_REPLICAS) as usize;
    let room: Vec<_> = stores.iter().map(|usable| usable.store).collect();
    let decisions = block_in_place(|| planner::plan(&guests, &hosts, &room, replicas));
    let context = Context { config, options: &options, hosts: &names, stores: &stores };
    for ((vm, record, disks), decision) in entries.into_iter().zip(decisions) {
        block_in_place(|| context.apply(vm, &record, &disks, decision));
    }
    plan.warnings.extend(context.warnings(&plan.vms));
    let staying = plan.vms.iter().filter(|vm| vm.problem.is_some());
    plan.remaining = staying.map(|vm| vm.name.clone()).collect();
    Ok(plan)
}

/// Lists the destinations in the plan, and returns the names and the room of the usable ones.
fn usable_hosts<'a>(
    destinations: &'a [Destination],
    plan: &mut Evacuation,
) -> Result<(Vec<&'a str>, Vec<Host>), Error> {
    let (mut usable, mut problems) = (Vec::new(), Vec::new());
    for Destination { name, capacity } in destinations {
        plan.destinations.push(yagura_api::Destination {
            name: name.clone(),
            free_bytes: capacity.as_ref().ok().map(|capacity| capacity.memory_bytes),
            problem: capacity.as_ref().err().cloned(),
        });
        match capacity.clone() {
            Ok(Capacity {
                memory_bytes, huge_page_bytes, ram_dir_bytes, vms, shut_off, ..
            }) => {
                let room = Room {
                    memory: memory_bytes,
                    huge_pages: huge_page_bytes,
                    ram_dir: ram_dir_bytes,
                };
                let shut_off = shut_off.into_iter().collect();
                usable.push((&**name, Host { room, running: vms, shut_off }));
            }
            Err(why) => problems.push(format!("destination {name} is not used: {why}")),
        }
    }
    if usable.is_empty() && !plan.vms.is_empty() {
        return Err(Error::Refused(format!(
            "cannot evacuate this host: --to names no usable destination\n{}",
            problems.join("\n")
        )));
    }
    plan.warnings.extend(problems);
    Ok(usable.into_iter().unzip())
}

fn stay(vm: &mut EvacuatedVm, why: String) {
    (vm.action, vm.awaited_job) = ("stay".into(), None);
    vm.problem = Some(yagura_wire::text::about_vm(&vm.name, why));
}

/// What turns the planner's decisions into requests.
struct Context<'a> {
    config: &'a Config,
    options: &'a MigrateRequest,
    hosts: &'a [&'a str],
    stores: &'a [UsableStore],
}

impl Context<'_> {
    fn apply(&self, vm: &mut EvacuatedVm, record: &Record, disks: &[PathBuf], decision: Decision) {
        let mut request = MigrateRequest { name: vm.name.clone(), ..self.options.clone() };
        request.overwrite_disks.retain(|path| disks.contains(&path.into()));
        let (action, host) = match decision {
            Decision::Stay(why) => return stay(vm, why),
            Decision::Whole { host } => {
                (request.keep, request.stores, request.replicas) = (None, Vec::new(), None);
                ("whole", host)
            }
            Decision::Split { host, keep, stores } => {
                // A VM that is split already keeps its stores, and gains only those of --store.
                let gains = record.split.is_some() && !self.options.stores.is_empty();
                let is_used = |(at, usable): &(usize, &UsableStore)| {
                    stores.contains(at) || gains && !usable.store.is_local
                };
                let used = self.stores.iter().enumerate().filter(is_used);
                request.stores = used.map(|(_, usable)| usable.given.clone()).collect();
                request.keep = Some(Keep::KeepBytes(keep.min(record.spec.memory_bytes())));
                ("split", host)
            }
        };
        request.to = self.hosts[host].into();
        let checked = match MigrateOptions::new(request.clone(), self.config, record) {
            Ok(checked) => checked,
            Err(error) => return stay(vm, error.to_string()),
        };
        if checked.keep_bytes.is_some() {
            let stores = checked.stores.iter().filter(|address| !address.is_empty());
            vm.stores = stores.map(|address| self.config.store_name(address)).collect();
        }
        (vm.action, vm.to) = (action.into(), Some(request.to.clone()));
        (vm.keep_bytes, vm.request) = (checked.keep_bytes, Some(request));
    }

    fn warnings(&self, vms: &[EvacuatedVm]) -> Vec<String> {
        let mut warnings = Vec::new();
        for vm in vms {
            let is_little = |&keep: &u64| keep < vm.memory_bytes * USEFUL_PERCENT / 100;
            warnings.extend(vm.keep_bytes.filter(is_little).map(|keep| {
                format!(
                    "{} will keep only {} of its {}, and may run slowly. Raise that with `yagura \
                     keep` once its destination has room",
                    vm.name,
                    Size(keep),
                    Size(vm.memory_bytes)
                )
            }));
        }
        let requests = || vms.iter().flat_map(|vm| &vm.request);
        for path in &self.options.overwrite_disks {
            if requests().all(|request| !request.overwrite_disks.contains(path)) {
                warnings.push(format!("--overwrite-disk {path}: no VM that leaves has this disk"));
            }
        }
        for local in self.stores.iter().filter(|usable| usable.store.is_local) {
            let name = self.config.store_name(&local.address);
            let users = vms.iter().filter(|vm| vm.stores.contains(&name));
            let users = match users.map(|vm| &*vm.name).collect::<Vec<_>>().join(", ") {
                users if users.is_empty() => "other hosts' VMs may have pages in it".into(),
                users => format!("will have pages of {users}"),
            };
            warnings.push(format!(
                "store {name} runs on this host, and {users}. Before you shut this host down, run \
                 `yagura store drain {name}` on the other hosts"
            ));
        }
        warnings
    }
}
