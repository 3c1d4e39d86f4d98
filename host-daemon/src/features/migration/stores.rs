//! The page stores that VMs use: listing them, adding one and draining one.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use async_trait::async_trait;
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use yagura_api::{Holding, Job};
use yagura_guest_ram::PAGE;
use yagura_migration::pager::{Pager, Split};
use yagura_migration::protocol::Journal;
use yagura_migration::protocol::PendingDeletes;
use yagura_migration::{MAX_STORES, Progress, Stores};
use yagura_page_store::without_secrets;

use crate::host::error::{About, Error};
use crate::host::stores;
use crate::host::sync::lock;
use crate::vm::events::Subscriber;
use crate::vm::feature::Feature;
use crate::vm::instance::Vm;
use crate::vm::machine::Machine;
use crate::vm::registry::Registry;

/// Refuses more replicas than there are stores.
pub fn check_replicas(replicas: u32, addresses: &[String]) -> Result<u32, Error> {
    match addresses.iter().filter(|address| !address.is_empty()).count() {
        count if (1..=count).contains(&(replicas as usize)) => Ok(replicas),
        count => Err(Error::InvalidRequest(format!(
            "--replicas must be from 1 to {count}, which is the number of stores"
        ))),
    }
}

/// Refuses stores that are on fewer machines than there are replicas.
pub fn check_machines(vm: &str, stores: &Stores, replicas: u32) -> Result<(), Error> {
    let machines = stores.machines(None);
    if machines >= replicas as usize {
        return Ok(());
    }
    let cause = stores.shared_machine().unwrap_or(format!("the stores are on only {machines}"));
    Err(Error::Refused(format!(
        "{vm}: {replicas} replicas of each page need stores on {replicas} \
         machines, but {cause}. Add a store on another machine, or pass --replicas {machines}"
    )))
}

pub fn warn_if_single_replica(split: &Split, progress: &Progress) {
    if split.replicas == 1 {
        progress.warn(
            "each remote page has only one replica: if a store loses its pages, the VM \
             is lost. See --replicas",
        );
    }
}

/// It blocks.
pub fn list(registry: &Registry) -> Vec<yagura_api::Store> {
    let config = &*registry.config;
    let mut all: BTreeMap<_, Vec<_>> =
        config.stores.get().values().map(|address| (address.clone(), Vec::new())).collect();
    for vm in registry.all_live() {
        let Some((pager, split)) = vm.pager().zip(vm.record().split.clone()) else {
            continue;
        };
        for (address, (pages, sole)) in split
            .stores
            .into_iter()
            .zip(pager.pages_per_store())
            .filter(|(address, _)| !address.is_empty())
        {
            all.entry(address).or_default().push(Holding {
                vm: vm.name().into(),
                bytes: pages * PAGE,
                sole_bytes: sole * PAGE,
            });
        }
    }
    let describe = |address: String, vms| {
        let store = stores::connect_one(config, &address).map_err(|error| error.to_string());
        let room =
            store.and_then(|(_, store)| store.room("none").map_err(|error| error.to_string()));
        let (free_bytes, problem) =
            (room.as_ref().ok().map(|pages| pages.saturating_mul(PAGE)), room.err());
        yagura_api::Store {
            name: config.store_name(&address),
            address: without_secrets(&address),
            free_bytes,
            problem,
            vms,
        }
    };
    // Query in parallel, so that all unresponsive stores together cost one timeout.
    thread::scope(|scope| {
        let asking: Vec<_> = all
            .into_iter()
            .map(|(address, vms)| scope.spawn(move || describe(address, vms)))
            .collect();
        asking.into_iter().filter_map(|asked| asked.join().ok()).collect()
    })
}

/// Refuses a store with a pending deletion, which would also delete the VM's new pages there.
pub fn check_no_pending_delete(
    registry: &Registry,
    split: &Split,
    address: &str,
) -> Result<(), Error> {
    let deletes = registry.journal().all::<PendingDeletes>();
    let in_space = deletes.iter().filter(|(_, pending)| pending.space == split.space);
    if in_space
        .flat_map(|(_, pending)| &pending.forget)
        .chain(&split.drained)
        .all(|store| store != address)
    {
        return Ok(());
    }
    Err(Error::Refused(format!(
        "store {} has not yet deleted the pages that were drained from it. Try \
         again once it is reachable",
        registry.config.store_name(address)
    )))
}

/// Deletes the VM's space from a drained store, if that is still pending and no other host may be
/// using the pages. It blocks.
fn delete_drained(vm: &Vm, address: &str) -> Result<(), Error> {
    let (_guard, record) = (lock(&vm.subscriber::<StoreChanges>().0), vm.record());
    let is_pending = |split: &&Split| split.drained.iter().any(|store| store == address);
    let is_ours = record.migration.is_none() && !record.has_duplicate;
    let Some(split) = record.split.as_ref().filter(is_pending).filter(|_| is_ours) else {
        return Ok(());
    };
    stores::connect(&vm.config, &split.space, &[address.into()], 1)?.forget().about(vm.name())?;
    vm.change_record(|record| {
        record.split.iter_mut().for_each(|split| split.drained.retain(|store| store != address))
    })
}

/// Empties a VM's drained stores whenever they can be reached.
pub struct DrainedStores;

/// Locked while a drained store deletes the VM's pages, and while a store is added.
#[derive(Default)]
struct StoreChanges(Mutex<()>);

impl Subscriber for StoreChanges {}

#[async_trait]
impl Feature for DrainedStores {
    async fn subscribe(&self, _: &Arc<Machine>) -> Result<Vec<Arc<dyn Subscriber>>, Error> {
        Ok(vec![Arc::new(StoreChanges::default())])
    }

    async fn run(&self, vm: &Arc<Vm>) {
        loop {
            let pending = vm.record().split.as_ref().map(|split| split.drained.clone());
            for address in pending.unwrap_or_default() {
                let vm = vm.clone();
                let _ = spawn_blocking(move || delete_drained(&vm, &address)).await;
            }
            sleep(Duration::from_secs(2)).await;
        }
    }
}

/// `action` completes "cannot ..." in the error.
pub fn require_stable_split(vm: &Vm, action: &str) -> Result<(Arc<Pager>, Split), Error> {
    let refuse = |why| Error::Refused(format!("{}: cannot {action}: {why}", vm.name()));
    let record = vm.record();
    if record.migration.is_some() {
        return Err(refuse(
            "the VM's previous migration has not finished yet. Bring the other host's daemon \
             back. If that host has rebooted or is gone for good, see `yagura vm resolve --help`",
        ));
    }
    vm.pager()
        .zip(record.split.clone())
        .ok_or_else(|| refuse("the VM is not split. Split it with `yagura migrate --keep`"))
}

/// Adds a store to a split VM. If the VM already uses the store, only the number of replicas
/// changes.
pub fn add(
    registry: &Registry,
    vm: &Vm,
    address: &str,
    replicas: Option<u32>,
    progress: &Progress,
) -> Result<(), Error> {
    // If this fails, the store is refused below.
    let _ = delete_drained(vm, address);
    let _guard = lock(&vm.subscriber::<StoreChanges>().0);
    let (pager, mut split) = require_stable_split(vm, "change stores")?;
    let is_new = !split.stores.iter().any(|store| store == address);
    let place = split.stores.iter().position(String::is_empty).unwrap_or(split.stores.len());
    if is_new {
        check_no_pending_delete(registry, &split, address)?;
        if place == MAX_STORES {
            return Err(Error::Refused(format!(
                "a VM can have at most {MAX_STORES} stores. Remove one with `yagura store drain`"
            )));
        }
        split.stores.resize(split.stores.len().max(place + 1), String::new());
        split.stores[place] = address.into();
    }
    split.replicas =
        replicas.map_or(Ok(split.replicas), |replicas| check_replicas(replicas, &split.stores))?;
    warn_if_single_replica(&split, progress);
    if is_new {
        let new = stores::connect(&vm.config, &split.space, &[address.into()], 1)?;
        new.room().and_then(|_| new.check_new(0)).about(vm.name())?;
    }
    if replicas.is_some_and(|replicas| replicas > 1) {
        let all = stores::connect(&vm.config, &split.space, &split.stores, split.replicas)?;
        // A store that is down counts as a separate machine.
        let _ = all.identify();
        check_machines(vm.name(), &all, split.replicas)?;
    }
    // Save the record before the store receives anything. If the store cannot create the space now,
    // the pager retries later.
    let (space, replicas, (name, store)) =
        (split.space.clone(), split.replicas, stores::connect_one(&vm.config, address)?);
    vm.change_record(|record| record.split = Some(split))?;
    pager.stores().set_replicas(replicas);
    if is_new {
        let _ = store.reserve(&space, 0);
        pager.stores().set(place, Some((name, store))).about(vm.name())?;
    }
    Ok(())
}

/// Starts a job for each VM that uses the store.
pub fn drain_all(
    registry: &Arc<Registry>,
    store: &str,
    replicas: Option<u32>,
) -> Result<Vec<Job>, Error> {
    let config = &registry.config;
    // Addresses are displayed, and therefore compared, without their passwords.
    let wanted = without_secrets(&config.store_address(store)?);
    let is_user =
        |vm: &yagura_api::Vm| vm.paging.iter().any(|paging| paging.stores.contains(&wanted));
    if let Some(vm) = registry.list().into_iter().find(|vm| vm.state == "unknown" && is_user(vm)) {
        return Err(Error::NotRunning {
            vm: vm.name,
            state:
                "using that store, but the daemon has not reconnected to it yet. Try again later"
                    .into(),
        });
    }
    let start = |vm: Arc<Vm>| {
        let address =
            vm.record().stores().find(|address| without_secrets(address) == wanted)?.to_owned();
        let job = Job {
            kind: "drain".into(),
            vm: vm.name().into(),
            to: Some(config.store_name(&address)),
            ..Job::default()
        };
        Some(registry.jobs.start(job, move |progress| drain(&vm, &address, replicas, progress)))
    };
    let jobs: Vec<_> =
        registry.all_live().into_iter().filter_map(start).collect::<Result<_, _>>()?;
    if jobs.is_empty() && !config.stores.get().contains_key(store) {
        return Err(Error::InvalidRequest(format!(
            "no VM on this host uses a store at {wanted}. Give the address as `yagura \
             store list` shows it"
        )));
    }
    Ok(jobs)
}

fn drain(vm: &Vm, address: &str, replicas: Option<u32>, progress: &Progress) -> Result<(), Error> {
    let (pager, split) = require_stable_split(vm, "change stores")?;
    let Some(place) = split.stores.iter().position(|store| store == address) else { return Ok(()) };
    let (others, name) = (vm.record().stores().count() - 1, vm.name());
    if others == 0 {
        return Err(Error::Refused(format!(
            "{name}: cannot drain the store: the VM has no other store. Add one with \
             `yagura store add`, or run `yagura unsplit`"
        )));
    }
    let (machines, wanted) =
        (pager.stores().machines(Some(place)), replicas.unwrap_or(split.replicas));
    if replicas.is_some_and(|replicas| !(1..=machines).contains(&(replicas as usize))) {
        return Err(Error::InvalidRequest(format!(
            "{name}: --replicas must be from 1 to {machines}, which is the number of machines that \
             the VM's other stores are on"
        )));
    }
    if machines == 1 && wanted > 1 {
        return Err(Error::Refused(format!(
            "{name}: cannot drain the store: all of the VM's remote pages would be \
             left on one machine. Add a store on another machine with `yagura store add`, or \
             pass --replicas 1"
        )));
    }
    if machines < wanted as usize {
        progress.warn(format!(
            "{name} should have {wanted} replicas of each page, but will have only \
             {machines} until a store is added"
        ));
    }
    warn_if_single_replica(&Split { replicas: wanted, ..split }, progress);
    progress.phase("copying");
    pager.drain(place, progress).about(name)?;
    vm.change_record(|record| {
        for split in record.split.iter_mut() {
            split.drained.push(std::mem::take(&mut split.stores[place]));
            split.replicas = wanted;
        }
    })?;
    pager.stores().set_replicas(wanted);
    pager.stores().set(place, None).about(name)
}
