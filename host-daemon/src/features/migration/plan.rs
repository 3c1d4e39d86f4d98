//! The checks and decisions that the source makes before it sends its offer. They change nothing.

use std::path::PathBuf;
use std::sync::Arc;

use yagura_api::peer::Offer;
use yagura_migration::pager::{Budget, Split};
use yagura_migration::policy::{ProcessSelector, Protect};
use yagura_migration::protocol::{self, Outgoing};
use yagura_migration::{Progress, Secret, Stores, random_name, send};
use yagura_vmm::spec::{Link, LinkKind};
use yagura_vmm::{Accel, DiskFile, DiskRole};

use super::domain::{DomainOffer, OutgoingDomain};
use super::migrating_vm::is_running;
use super::options::MigrateOptions;
use super::stores::{check_machines, warn_if_single_replica};
use super::{disks, reservation};
use crate::host::error::{About, Error};
use crate::host::sync::block_on;
use crate::host::{preflight, stores};
use crate::vm::feature::{CarriedState, to_offered};
use crate::vm::instance::Vm;
use crate::vm::migration_method::Method;

pub const UNFINISHED_MIGRATION: &str = "the VM's previous migration has not finished yet. Bring the \
    other host's daemon back. If that host has rebooted or is gone for good, see `yagura vm resolve \
    --help`";
pub const HAS_DUPLICATE: &str =
    "a second copy of the VM has run and shares its stored pages. Run `yagura unsplit` first";

pub struct Plan {
    pub secret: Secret,
    pub protect: Protect,
    pub balloon: bool,
    /// Whether the link's device must first be replaced by one that can be migrated.
    pub swaps_link: bool,
    pub split: Option<Storage>,
    pub domain: Option<OutgoingDomain>,
    /// Whether the pages come from the hypervisor's own stream, and not from the RAM file.
    pub is_streamed: bool,
    pub misses_writes: bool,
    /// In the order of the offer's disks and NVRAM.
    pub disks: Vec<DiskFile>,
    /// Whether QEMU's arguments may set a backing file, which would then lie under a flattened copy too.
    sets_backing: bool,
}

pub struct Storage {
    pub stores: Stores,
    pub budget: Budget,
    /// How many pages each store must reserve.
    pub shares: Vec<u64>,
    /// Each store's instance id before it received any page of this migration.
    instances: Vec<u64>,
    /// How many of the stores the VM already uses, if it is split.
    inherited: Option<usize>,
}

impl Plan {
    /// Also returns the offer, and the first entry for the journal. The offer does without the
    /// `other_images`, which have other contents on the destination.
    pub fn new(
        vm: &Arc<Vm>,
        options: &MigrateOptions,
        watch: &dyn CarriedState,
        other_images: &[PathBuf],
        progress: &Progress,
    ) -> Result<(Self, Offer, Outgoing), Error> {
        let (name, record) = (vm.name(), vm.record());
        let cannot_migrate = |why: String| Error::CannotMigrate(name.into(), why);
        let (paused, splits) = (!is_running(vm)?, options.keep_bytes.is_some());
        let inventory = block_on(vm.vmm.inventory(&record.spec)).about(name)?;
        let files = other_images
            .iter()
            .try_fold(inventory.disks.clone(), |it, base| disks::flatten(it, base));
        let mut files =
            files.ok_or_else(|| cannot_migrate("its disks have just changed. Try again".into()))?;
        let (mut changes, bases): (Vec<_>, _) = files.iter().filter_map(flattened).unzip();
        let (domain_offer, domain) = block_on(DomainOffer::of(vm, splits, bases))?.unzip();
        let has_dimms = domain.as_ref().is_some_and(|domain| domain.has_dimms);
        let Method { is_streamed, misses_writes, migration_obstacle, split_obstacle } =
            Method::of(&record, &record.ram_file, &inventory, has_dimms)?;
        let swaps_link = record.spec.link.kind == LinkKind::VhostUser;
        let obstacle = (record.migration.is_some().then(|| UNFINISHED_MIGRATION.into()))
            .or(record.has_duplicate.then(|| HAS_DUPLICATE.into()))
            .or(migration_obstacle.map(|why| format!("{why}. See `yagura doctor {name}`")))
            .or(split_obstacle
                .filter(|_| splits)
                .map(|why| format!("{why}. Migrate without --keep, or see `yagura doctor {name}`")))
            .or((swaps_link && paused).then(|| {
                "the vhost-user vsock device cannot be unplugged while the VM is paused. \
                     Resume the VM first"
                    .into()
            }));
        obstacle.map_or(Ok(()), |why| Err(cannot_migrate(why)))?;

        let protect = bind_pids(vm, options.protect.clone())?;
        if protect == Protect::None {
            progress.warn(
                "--protect none: anyone with access to the network or to a store can read \
                 and change this VM's memory",
            );
        }
        // Pages that stay in their stores need the secret that they were encrypted with.
        let inherited =
            vm.pager().zip(record.split.as_ref()).filter(|_| options.keep_bytes.is_some());
        let (secret, space, epoch) = match &inherited {
            Some((pager, old)) => {
                if old.protect != Protect::All && old.protect != protect {
                    progress.warn(format!(
                        "pages that are already in stores keep the protection of --protect {}. Run \
                         `yagura unsplit` to fetch them back",
                        old.protect.name()
                    ));
                }
                (pager.table().secret(), old.space.clone(), pager.table().new_epoch(0).about(name)?)
            }
            None => (Secret::random(), random_name(), 1),
        };
        let split = options.keep_bytes.map(|keep_bytes| Split {
            space: space.clone(),
            stores: options.stores.clone(),
            drained: inherited.as_ref().map(|(_, old)| old.drained.clone()).unwrap_or_default(),
            replicas: options.replicas,
            keep_bytes,
            protect: protect.clone(),
            random_eviction: options.random_eviction,
        });
        split.iter().for_each(|split| warn_if_single_replica(split, progress));
        let mut spec = record.spec.clone();
        if swaps_link {
            spec.link = Link { kind: LinkKind::Serial, ..Link::default() };
        }
        let follows_host = record.accel == Accel::Kvm
            && spec
                .cpu
                .as_deref()
                .is_none_or(|cpu| cpu.starts_with("host") || cpu.starts_with("max"));

        files.sort_by_key(|file| file.role == DiskRole::Nvram);
        let mut disks =
            disks::describe_all(name, &files, &options.overwrite_disks, options.copy_shared_disks)?;
        let nvram = disks.split_off(files.partition_point(|file| file.role != DiskRole::Nvram));
        let offer = Offer {
            id: random_name(),
            spec: to_offered(&spec)?,
            accel: record.accel.name().into(),
            machine_type: inventory.machine_type,
            qemu_major: inventory.version.0,
            qemu_minor: inventory.version.1,
            cpu_flags: if follows_host { preflight::cpu_flags() } else { Vec::new() },
            disks,
            nvram,
            secret: secret.0.into(),
            epoch,
            space,
            split: split.as_ref().map(to_offered).transpose()?,
            paused,
            observe_ms: options.observe.as_millis() as u64,
            domain: domain_offer.as_ref().map(to_offered).transpose()?,
            watch: watch.export(vm)?,
        };
        let entry =
            Outgoing::new(name, &options.to, (record.split.as_ref(), split.as_ref()), epoch);
        let split = split.map(|split| Storage::new(vm, &split)).transpose()?;
        changes.extend(domain.iter().flat_map(|domain| domain.changes.clone()));
        progress.update(|job| job.changes = changes);
        let (balloon, disks) = (inventory.balloon, files);
        let plan = Self {
            secret,
            protect,
            balloon,
            swaps_link,
            split,
            domain,
            is_streamed,
            misses_writes,
            disks,
            sets_backing: record.spec.qemu_args.iter().any(|arg| arg.contains("backing")),
        };
        Ok((plan, offer, entry))
    }

    /// The base image for which the destination has refused the offer, if another can do without it.
    pub fn dispensable_image(&self, error: &protocol::Error) -> Option<PathBuf> {
        let protocol::Error::OtherImage { disk, .. } = error else { return None };
        let path = &self.disks.get(*disk as usize).filter(|_| !self.sets_backing)?.path;
        disks::flatten(self.disks.clone(), path).map(|_| path.clone())
    }
}

/// For a disk that is copied together with its base images: that change in words, and its backing file.
fn flattened(DiskFile { path, role, .. }: &DiskFile) -> Option<(String, PathBuf)> {
    let DiskRole::Writable(Ok(image)) = role else { return None };
    let (base, _) = image.backing.clone().filter(|_| image.is_flattened)?;
    let change = format!(
        "{} is copied with the data of its base images, because one of them differs on the destination",
        path.display()
    );
    Some((change, base))
}

impl Storage {
    /// A VM that keeps its stores relies on their reservations until it has left this host. So its
    /// new shares are reserved only then, and only the new stores are contacted now.
    pub fn reserve(&self) -> yagura_migration::Result<()> {
        match self.inherited {
            Some(count) => self.stores.open(count, |_| 0),
            None => self.stores.open(0, |place| self.shares[place]),
        }
    }

    /// The index and instance id of each store that is new to the VM.
    pub fn new_instances(&self) -> Vec<(usize, u64)> {
        self.instances.iter().copied().enumerate().skip(self.inherited.unwrap_or(0)).collect()
    }

    /// The stores must be able to hold all that the guest may ever use beyond its budget.
    fn new(vm: &Vm, split: &Split) -> Result<Self, Error> {
        let (record, budget) = (vm.record(), Budget::new(split.keep_bytes));
        let stores = stores::connect(&vm.config, &split.space, &split.stores, split.replicas)?;
        let room =
            stores.room().map_err(|error| Error::Refused(format!("{}: {error}", vm.name())))?;
        record
            .split
            .iter()
            .try_for_each(|old| stores.check_new(old.stores.len()))
            .about(vm.name())?;
        let instances = stores.identify().about(vm.name())?;
        // A VM that has lost one of three stores is no worse off on another host.
        let is_as_before = record.split.as_ref().is_some_and(|old| old.replicas == split.replicas);
        let least = if is_as_before { split.replicas.min(2) } else { split.replicas };
        check_machines(vm.name(), &stores, least)?;
        let used =
            if record.spec.overcommit { estimate(vm)?.0 } else { record.spec.memory_bytes() };
        let count = split.stores.iter().filter(|address| !address.is_empty()).count();
        let pages = reservation::remote_pages(used, split.keep_bytes);
        let shares = reservation::shares(pages, count.min(split.replicas as usize), &room);
        let shares = shares.map_err(|error| {
            let why = format!("{error}. Add a --store, raise --keep, or lower --replicas");
            Error::CannotMigrate(vm.name().into(), why)
        })?;
        let inherited = record.split.as_ref().map(|old| old.stores.len());
        Ok(Self { stores, budget, shares, instances, inherited })
    }
}

/// Returns the bytes in use, and the bytes that the guest has touched but that are now free.
pub fn estimate(vm: &Vm) -> Result<(u64, u64), Error> {
    let os = block_on(vm.introspector.os()).ok();
    send::estimate(vm.ram.clone(), os, vm.pager().as_deref()).about(vm.name())
}

/// Ties each pid in the rules to the process that has it now.
fn bind_pids(vm: &Vm, mut protect: Protect) -> Result<Protect, Error> {
    let Protect::Selective(rules) = &mut protect else { return Ok(protect) };
    for rule in &mut rules.exempt {
        if let ProcessSelector::Pid { pid, start_ns } = &mut rule.who {
            let processes =
                block_on(vm.introspector.query(|os, deadline| os.processes()?.list(deadline)))?;
            let process = processes.iter().find(|process| process.pid == *pid);
            let missing = || {
                Error::InvalidRequest(format!(
                    "the policy names pid {pid}, but {} has no such process. Use a PID that \
                     `yagura ps` shows",
                    vm.name()
                ))
            };
            *start_ns = Some(process.ok_or_else(missing)?.start_ns);
        }
    }
    Ok(protect)
}
