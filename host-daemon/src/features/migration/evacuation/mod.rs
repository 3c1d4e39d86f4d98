//! Plans the evacuation of this host.
//!
//! `yagura evacuate` carries the plan out with ordinary migrations. So an evacuation has no state of
//! its own, and running it again continues it.

mod candidates;
mod peers;
mod planner;
mod store_plan;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use tokio::task::block_in_place;
use yagura_api::migrate_request::Keep;
use yagura_api::{
    EvacuatedVm, Evacuation, ListRunningVmsResponse, MigrateRequest, PlanEvacuationRequest,
};
use yagura_config::Size;
use yagura_migration::pager::Split;

use self::candidates::Candidate;
use self::peers::{Destination, OwnStores, UsableStore};
use self::planner::{Decision, Guest, Host, Room, USEFUL_PERCENT};
use self::store_plan::Existing;
use super::options::{DEFAULT_REPLICAS, MigrateOptions};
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
    let splits = candidates.iter().filter_map(|candidate| match candidate {
        Candidate::Movable { record, .. } => record.split.as_ref(),
        _ => None,
    });
    let splits: Vec<_> = splits.collect();
    let peers::Stores { usable: stores, own, problems } =
        block_in_place(|| peers::stores(config, &options.stores, &splits, &destinations))?;
    plan.warnings = problems;

    let (names, mut hosts) = usable_hosts(&destinations, &stores, &mut plan)?;
    let context = Context { config, options: &options, hosts: &names, stores: &stores };
    let mut own = own.into_iter();
    let mut movable = Vec::new();
    for (vm, candidate) in plan.vms.iter_mut().zip(candidates) {
        match candidate {
            Candidate::Movable { mut guest, record, disks, job } => {
                vm.awaited_job = job;
                let split = record.split.as_ref().and_then(|split| Some((split, own.next()?)));
                let gained = split.map(|(split, own)| context.inherit(&mut guest, split, own));
                movable.push((guest, (vm, record, disks, gained)));
            }
            Candidate::Leaving(job) => {
                // Its destination counts it only once it has started a QEMU for it.
                let host = names.iter().position(|name| *name == job.to()).map(|at| &mut hosts[at]);
                let host = host.filter(|it| !it.running.contains(&vm.name));
                if let Some(Host { room, real_memory, .. }) = host {
                    *real_memory = real_memory.saturating_sub(vm.memory_bytes);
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
    for ((vm, record, disks, gained), mut decision) in entries.into_iter().zip(decisions) {
        if let (Decision::Split { stores, .. }, Some(gained)) = (&mut decision, gained) {
            *stores = gained;
        }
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
    stores: &[UsableStore],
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
            Ok(capacity) => {
                let room = Room {
                    memory: capacity.memory_bytes,
                    huge_pages: capacity.huge_page_bytes,
                    gib_pages: capacity.gib_page_bytes,
                    ram_dir: capacity.ram_dir_bytes,
                };
                let host = Host {
                    room,
                    stores: (0..stores.len())
                        .filter(|&it| stores[it].hosts.contains(name))
                        .collect(),
                    real_memory: capacity.real_memory_bytes.max(room.memory),
                    stores_share_ram_dir: capacity.stores_share_ram_dir,
                    running: capacity.vms,
                    shut_off: capacity.shut_off.into_iter().collect(),
                };
                usable.push((&**name, host));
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
    /// A VM that is split already keeps its stores, and gains only those of --store. Returns these.
    fn inherit(&self, guest: &mut Guest, split: &Split, own: OwnStores) -> Vec<usize> {
        let mut stores = own.unwrap_or_else(|why| {
            guest.split_blocker.get_or_insert(why);
            Vec::new()
        });
        let is_gained = |&at: &usize| {
            let store = self.stores[at].store;
            let is_named = store.is_offered && !self.options.stores.is_empty();
            is_named && !store.is_local && stores.iter().all(|(own, _)| *own != at)
        };
        let gained: Vec<_> = (0..self.stores.len()).filter(is_gained).collect();
        stores.extend(gained.iter().map(|&at| (at, 0)));
        let replicas = self.options.replicas.unwrap_or(split.replicas);
        guest.split = Some(Existing {
            keep: split.keep_bytes,
            stores,
            replicas: replicas as usize,
            gains_replicas: replicas > split.replicas,
        });
        gained
    }

    /// As the config or the operator names it, since an address may contain a password.
    fn given(&self, address: &str) -> String {
        let name = self.config.store_name(address);
        if self.config.stores.get().contains_key(&name) { name } else { address.into() }
    }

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
                request.stores =
                    stores.iter().map(|&it| self.given(&self.stores[it].address)).collect();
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

    /// On how many machines other than this one the VM's stores are.
    fn lasting_machines(&self, vm: &EvacuatedVm) -> usize {
        let is_used = |it: &&UsableStore| vm.stores.contains(&self.config.store_name(&it.address));
        let lasting = self.stores.iter().filter(is_used).filter(|it| !it.store.is_local);
        lasting.map(|it| it.store.machine).collect::<BTreeSet<_>>().len()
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
            let exposed = users.clone().filter(|vm| self.lasting_machines(vm) == 1);
            let exposed = match exposed.map(|vm| &*vm.name).collect::<Vec<_>>().join(", ") {
                none if none.is_empty() => none,
                vms => format!(
                    ". That leaves the pages of {vms} on one machine, so pass --replicas 1 to that \
                     command, or first add a store on a machine other than the VM's destination"
                ),
            };
            let users = match users.map(|vm| &*vm.name).collect::<Vec<_>>().join(", ") {
                users if users.is_empty() => "other hosts' VMs may have pages in it".into(),
                users => format!("will have pages of {users}"),
            };
            warnings.push(format!(
                "store {name} runs on this host, and {users}. Before you shut this host down, run \
                 `yagura store drain {name}` on the other hosts{exposed}"
            ));
        }
        warnings
    }
}
