//! All that the source can check and decide before it asks the destination. It changes nothing.

use std::sync::Arc;

use yagura_api::peer::Offer;
use yagura_guest_ram::PAGE;
use yagura_migration::pager::{Budget, Split};
use yagura_migration::policy::{Protect, Who};
use yagura_migration::switchover::Departure;
use yagura_migration::{Progress, Secret, Stores, random_name, send};
use yagura_qemu::accel::Accel;
use yagura_qemu::files::Size;
use yagura_qemu::spec::{Link, LinkKind};

use super::domain::Traveller;
use super::ledger::{Leftovers, Outgoing};
use super::{Order, disks};
use crate::error::{About, Error};
use crate::vm::Vm;
use crate::{block_on, preflight, stores};

/// For copies that are about to be deleted.
const SLACK_PAGES: u64 = 4096;

pub struct Plan {
    pub offer: Offer,
    pub secret: Secret,
    pub protect: Protect,
    pub balloon: bool,
    /// Whether its link's device must first give way to one that can migrate.
    pub swaps_link: bool,
    pub split: Option<Storage>,
    pub note: Outgoing,
    /// For a libvirt domain, as it is offered.
    pub xml: Option<String>,
}

pub struct Storage {
    pub stores: Stores,
    pub budget: Budget,
    /// How many pages each store is to set aside.
    pub shares: Vec<u64>,
    /// Which instance each store was before it got any page of this migration.
    instances: Vec<u64>,
    /// How many of them it has already, if it is split.
    inherited: Option<usize>,
}

impl Plan {
    pub fn new(vm: &Arc<Vm>, order: &Order, progress: &Progress) -> Result<Self, Error> {
        let (name, record) = (vm.name(), vm.record());
        let unfit = |why: String| Error::Unfit(name.into(), why);
        let traveller = block_on(Traveller::of(vm))?;
        let makeup = block_on(vm.qmp.makeup(&record.spec.qemu_args)).about(name)?;
        let paused = !is_running(vm)?;
        let swaps_link = record.spec.link.kind == LinkKind::VhostUser;
        let obstacle =
            (record.moving.is_some().then(|| "its last migration is not settled yet".into()))
                .or(record
                    .has_rival
                    .then(|| "another copy of it has run, and shares its stored pages".into()))
                .or(makeup.obstacle)
                .or(makeup.split_obstacle.filter(|_| order.keep_bytes.is_some()))
                .or(preflight::ram_dir_obstacle(&record.ram_file, false)?
                    .map(|why| format!("{why}. See `yagura doctor {name}`")))
                .or(preflight::nameless(&record.ram_file, makeup.version))
                .or((swaps_link && paused).then(|| {
                    "while it is paused, it cannot give up its vhost-user vsock device".into()
                }));
        obstacle.map_or(Ok(()), |why| Err(unfit(why)))?;

        let protect = bind_pids(vm, order.protect.clone())?;
        if protect == Protect::None {
            progress.warn("--protect none: whoever is on the network or runs a store can read and change this VM's memory");
        }
        // Pages that stay in their stores need the secret that they were sealed with.
        let inherited =
            vm.paging.pager().zip(record.split.as_ref()).filter(|_| order.keep_bytes.is_some());
        let (secret, space, epoch) = match &inherited {
            Some((pager, old)) => {
                if old.protect != Protect::All && old.protect != protect {
                    progress.warn(format!("pages that are in stores stay as --protect {} left them. `yagura unsplit` brings them home", old.protect.name()));
                }
                (pager.table().secret(), old.space.clone(), pager.table().new_epoch(0).about(name)?)
            }
            None => (Secret::random(), random_name(), 1),
        };
        let split = order.keep_bytes.map(|keep_bytes| Split {
            space: space.clone(),
            stores: order.stores.clone(),
            drained: inherited.as_ref().map(|(_, old)| old.drained.clone()).unwrap_or_default(),
            replicas: order.replicas,
            keep_bytes,
            protect: protect.clone(),
            random_eviction: order.random_eviction,
        });
        split.iter().for_each(|split| stores::warn_of_one_copy(split, progress));
        // It may be carried out long after, when a space that the VM goes on using is in those stores.
        let sent = split.as_ref().map(|split| match inherited {
            Some((_, old)) => Leftovers {
                space: space.clone(),
                forget: split.stores[old.stores.len()..].into(),
                purge: Some((epoch, old.stores.clone())),
            },
            None => Leftovers::all(split),
        });

        let mut spec = record.spec.clone();
        if swaps_link {
            spec.link = Link { kind: LinkKind::Serial, ..Link::default() };
        }
        let follows_host = record.accel == Accel::Kvm
            && spec
                .cpu
                .as_deref()
                .is_none_or(|cpu| cpu.starts_with("host") || cpu.starts_with("max"));
        let json = |error| Error::Serve(std::io::Error::other(error));
        let offer = Offer {
            id: random_name(),
            spec: serde_json::to_string(&spec).map_err(json)?,
            accel: record.accel.name().into(),
            machine_type: makeup.machine_type,
            qemu_major: makeup.version.0,
            qemu_minor: makeup.version.1,
            cpu_flags: if follows_host { preflight::cpu_flags() } else { Vec::new() },
            disks: disks::describe_all(name, makeup.disks)?,
            secret: secret.0.into(),
            epoch,
            space,
            split: split.as_ref().map(serde_json::to_string).transpose().map_err(json)?,
            paused,
            observe_ms: order.observe.as_millis() as u64,
            domain: traveller.as_ref().map(serde_json::to_string).transpose().map_err(json)?,
            watch: block_on(vm.watch.export(vm))?
                .as_ref()
                .map(serde_json::to_string)
                .transpose()
                .map_err(json)?,
        };
        let note = Outgoing {
            vm: name.into(),
            phase: Departure::Copying,
            to: order.to.clone(),
            awaited: false,
            resume: false,
            sent,
            had: record.split.as_ref().map(Leftovers::all),
            hands_over: inherited.is_some(),
        };
        let split = split.map(|split| Storage::new(vm, &split)).transpose()?;
        let xml = traveller.map(|traveller| traveller.passport.xml);
        Ok(Self { offer, secret, protect, balloon: makeup.balloon, swaps_link, split, note, xml })
    }
}

impl Storage {
    /// A VM that keeps its stores relies on their reservations until it has left, so its new shares
    /// wait until then, and only the new stores hear of it now.
    pub fn reserve(&self) -> yagura_migration::Result<()> {
        match self.inherited {
            Some(count) => self.stores.open(count, |_| 0),
            None => self.stores.open(0, |place| self.shares[place]),
        }
    }

    /// The instances of the stores that are new to the VM, by their places.
    pub fn new_instances(&self) -> Vec<(usize, u64)> {
        self.instances.iter().copied().enumerate().skip(self.inherited.unwrap_or(0)).collect()
    }

    /// The stores must be able to hold all that the guest may ever use beyond its budget.
    fn new(vm: &Vm, split: &Split) -> Result<Self, Error> {
        let (record, budget) = (vm.record(), Budget::new(split.keep_bytes));
        let stores = stores::connect(&vm.config, &split.space, &split.stores, split.replicas)?;
        let room = stores.room().about(vm.name())?;
        record
            .split
            .iter()
            .try_for_each(|old| stores.check_new(old.stores.len()))
            .about(vm.name())?;
        let instances = stores.identify().about(vm.name())?;
        // A VM that has lost one of three stores is no worse off elsewhere.
        let is_as_before = record.split.as_ref().is_some_and(|old| old.replicas == split.replicas);
        let least = if is_as_before { split.replicas.min(2) } else { split.replicas };
        stores::check_machines(vm.name(), &stores, least)?;
        let used =
            if record.spec.overcommit { estimate(vm)?.0 } else { record.spec.memory_bytes() };
        let needed = (used / PAGE).saturating_sub(budget.steady()) + SLACK_PAGES;
        // No store needs more than one copy of each page.
        let room: Vec<_> = room.into_iter().map(|room| room.min(needed)).collect();
        let count = split.stores.iter().filter(|address| !address.is_empty()).count();
        let needed = needed * count.min(split.replicas as usize) as u64;
        let total = room.iter().fold(0, |sum: u64, &room| sum.saturating_add(room));
        if total < needed {
            let (needed, total) = (Size(needed * PAGE), Size(total * PAGE));
            let why = format!(
                "its stores must hold up to {needed}, and have room for {total}. Add a --store, raise --keep, or lower --replicas"
            );
            return Err(Error::Unfit(vm.name().into(), why));
        }
        let share = |&room| (u128::from(needed) * u128::from(room)).div_ceil(total.into()) as u64;
        let inherited = record.split.as_ref().map(|old| old.stores.len());
        Ok(Self { stores, budget, shares: room.iter().map(share).collect(), instances, inherited })
    }
}

/// Whether it runs, rather than is paused. No other state can be moved.
pub fn is_running(vm: &Vm) -> Result<bool, Error> {
    let state =
        vm.qmp.domain().map(|domain| block_on(domain.state())).transpose().about(vm.name())?;
    if state == Some(yagura_libvirt::State::InTransit) {
        return Err(Error::Unfit(vm.name().into(), "libvirt is saving or migrating it".into()));
    }
    match &*block_on(vm.qmp.status()).about(vm.name())? {
        "running" => Ok(true),
        "paused" => Ok(false),
        state => Err(Error::Unfit(
            vm.name().into(),
            format!("QEMU has it in the state {state}, and it must run first"),
        )),
    }
}

/// How many bytes are in use, and how many more were and are free.
pub fn estimate(vm: &Vm) -> Result<(u64, u64), Error> {
    let os = block_on(vm.sight.os(vm)).ok();
    send::estimate(vm.ram.clone(), os, vm.paging.pager().as_deref()).about(vm.name())
}

/// Ties each pid in the rules to the process that has it now.
fn bind_pids(vm: &Vm, mut protect: Protect) -> Result<Protect, Error> {
    let Protect::Selective(rules) = &mut protect else { return Ok(protect) };
    for rule in &mut rules.exempt {
        if let Who::Pid { pid, start_ns } = &mut rule.who {
            let processes = block_on(vm.sight.ask(vm, |os, deadline| os.processes(deadline)))?;
            let process = processes.iter().find(|process| process.pid == *pid);
            let missing = || {
                Error::BadOrder(format!(
                    "the policy names pid {pid}, and {} has no such process",
                    vm.name()
                ))
            };
            *start_ns = Some(process.ok_or_else(missing)?.start_ns);
        }
    }
    Ok(protect)
}
