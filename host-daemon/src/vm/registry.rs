//! The VMs of this host, by name.
//!
//! ```text
//! start -> Live --QEMU exits--> Down --stop, or start of the same name--> gone
//! ```
//!
//! A stopped VM stays listed, with its console log but without its memory, so that the operator can
//! see why it ended. An adopted VM is added by `add_adopted`, and `release` can remove it while it
//! still runs.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::{JoinSet, block_in_place};
use tokio::time::{sleep, timeout};
use yagura_migration::protocol;
use yagura_vmm::spec::VmSpec;
use yagura_vmm::{VmDir, VmmProcess};

use super::connect;
use super::qemu::examine;
use super::supervisor::Supervisor;
use crate::host::config::Config;
use crate::host::error::{Context, Error};
use crate::host::preflight;
use crate::host::sync::{block_on, lock};
use crate::vm::departures::{Departure, Departures};
use crate::vm::entry::Entry;
use crate::vm::events::VmEvent;
use crate::vm::feature::Feature;
use crate::vm::instance::Vm;
use crate::vm::jobs::Jobs;
use crate::vm::migration_journal::MigrationJournal;
use crate::vm::page_deleter::PageDeleter;
use crate::vm::pause_journal::PauseJournal;
use crate::vm::qemu::launch::{self, IncomingVm};
use crate::vm::record::{self, Owner, Record};

/// Where a VM's tools find it.
pub enum Location {
    Here(Arc<Vm>),
    Departed(Arc<Departure>),
    Unknown,
}

pub struct Registry {
    pub config: Arc<Config>,
    pub jobs: Jobs,
    pub deleter: PageDeleter,
    pub departures: Departures,
    features: Vec<Arc<dyn Feature>>,
    /// Held while a VM is adopted or forgotten.
    pub(super) adopting: tokio::sync::Mutex<()>,
    entries: Mutex<BTreeMap<String, Entry>>,
    /// Fires whenever an entry is set.
    changes: watch::Sender<()>,
    /// Locked while a VM is added or removed, so that no name or space is given out twice.
    membership: tokio::sync::Mutex<()>,
}

impl Registry {
    /// Finds the VMs that an earlier daemon left.
    pub async fn recover(
        config: Arc<Config>,
        journal: MigrationJournal,
        features: Vec<Arc<dyn Feature>>,
    ) -> Result<Arc<Self>, Error> {
        let (vms, deleter) = (config.vms_dir(), PageDeleter { config: config.clone(), journal });
        let (jobs, adopting, entries, changes, membership) = Default::default();
        let registry = Arc::new(Self {
            config,
            jobs,
            deleter,
            departures: Departures::default(),
            features,
            adopting,
            entries,
            changes,
            membership,
        });
        let mut reconnections = JoinSet::new();
        for found in fs::read_dir(&vms).at(&vms)? {
            let dir = VmDir(found.at(&vms)?.path());
            let record = match Record::load(&dir) {
                Ok(record) => record,
                // The record is written first, so nothing else was created.
                Err(_) if !record::path(&dir).exists() => {
                    let _ = fs::remove_dir_all(&dir.0);
                    continue;
                }
                Err(error) => {
                    tracing::error!(%error, "skipping a VM whose state file cannot be read");
                    continue;
                }
            };
            match examine::find_process(&record, &dir)? {
                Some(process) => {
                    let why = "QEMU has not answered yet".into();
                    registry.set(Entry::Unmanaged(record.clone().into(), process.clone(), why));
                    reconnections.spawn(registry.clone().reconnect(record, dir, process));
                }
                None => registry.mark_down(
                    record,
                    &dir,
                    "QEMU exited while no daemon was running".into(),
                ),
            }
        }
        // One unresponsive QEMU must not keep the other VMs from being served.
        let _ = timeout(Duration::from_secs(3), tokio::spawn(reconnections.join_all())).await;

        Ok(registry)
    }

    pub fn journal(&self) -> &MigrationJournal {
        &self.deleter.journal
    }

    async fn manage(
        &self,
        record: &Record,
        dir: &VmDir,
        process: Arc<dyn VmmProcess>,
    ) -> Result<Supervisor, Error> {
        connect::manage(self.config.clone(), &self.features, (record.clone(), dir.clone()), process)
            .await
    }

    /// Keeps trying to take over a QEMU for as long as it lives.
    async fn reconnect(self: Arc<Self>, record: Record, dir: VmDir, process: Arc<dyn VmmProcess>) {
        let attempts = async {
            loop {
                match self.manage(&record, &dir, process.clone()).await {
                    Ok(supervisor) => return supervisor,
                    Err(why) => {
                        self.set(Entry::Unmanaged(
                            record.clone().into(),
                            process.clone(),
                            why.to_string(),
                        ));
                    }
                }
                sleep(Duration::from_secs(5)).await;
            }
        };
        tokio::select! {
            // A waiting attempt must notice QEMU's exit itself, so that it stops its pager.
            biased;
            supervisor = attempts => drop(self.supervise(supervisor)),
            () = process.exited() => self.mark_down(record.clone(), &dir, "QEMU exited before the daemon could reconnect to it".into()),
        }
    }

    /// Frees the resources of a VM whose QEMU has exited, on this host and in stores.
    fn mark_down(&self, mut record: Record, dir: &VmDir, why: String) {
        if let Record { split: Some(split), migration, has_duplicate, .. } = &record {
            protocol::release_pages_of_stopped_vm(
                &self.deleter,
                split,
                migration.as_ref(),
                *has_duplicate,
            );
        }
        PauseJournal::of(dir).clear();
        record.mark_stopped(dir, why);
        self.set(Entry::Down(record.into()));
    }

    fn set(&self, entry: Entry) {
        lock(&self.entries).insert(entry.record().spec.name.clone(), entry);
        self.changes.send_replace(());
    }

    fn supervise(self: &Arc<Self>, supervisor: Supervisor) -> Arc<Vm> {
        let (registry, vm) = (self.clone(), supervisor.vm.clone());
        tracing::info!(vm = vm.name(), accel = vm.record().accel.name(), "managing the VM");
        self.set(Entry::Live(vm.clone()));
        tokio::spawn(async move {
            let vm = supervisor.vm.clone();
            let mut features = JoinSet::new();
            for feature in &registry.features {
                let (feature, vm) = (feature.clone(), vm.clone());
                features.spawn(async move { feature.run(&vm).await });
            }
            let why = supervisor.run().await;
            features.shutdown().await;
            vm.publish(why.as_deref().map_or(VmEvent::Released, VmEvent::Stopped));
            match &why {
                Some(why) => {
                    tracing::info!(vm = vm.name(), why, "the VM stopped");
                    registry.jobs.abandon(vm.name(), why);
                }
                None => tracing::info!(vm = vm.name(), "stopped managing an adopted VM"),
            }
            let why = why.unwrap_or_else(|| "the VM is no longer adopted".into());
            block_in_place(|| {
                let mut is_stopped = lock(&vm.is_stopped);
                *is_stopped = true;
                registry.mark_down(Record::clone(&vm.record()), &vm.dir, why);
            });
        });
        vm
    }

    pub fn dir(&self, name: &str) -> VmDir {
        VmDir(self.config.vms_dir().join(name))
    }

    fn entry(&self, name: &str) -> Result<Entry, Error> {
        let entry = lock(&self.entries).get(name).cloned();
        entry.ok_or_else(|| match self.jobs.destination_of(name) {
            Some(to) => Error::Migrated { vm: name.into(), to },
            None => Error::UnknownVm(yagura_wire::text::printable(name)),
        })
    }

    /// The VM whose record names this migration.
    pub fn entry_of_migration(&self, id: &str) -> Option<Entry> {
        let is_match =
            |entry: &Entry| entry.record().migration.as_ref().is_some_and(|it| it.id() == id);
        let entries: Vec<_> = lock(&self.entries).values().cloned().collect();
        entries.into_iter().find(is_match)
    }

    /// Clears the migration from the record of a VM that stopped during it, so that its next run is
    /// adopted again.
    pub fn clear_migration_if_stopped(&self, id: &str) -> Result<(), Error> {
        let _guard = block_on(self.membership.lock());
        let Some(Entry::Down(record)) = self.entry_of_migration(id) else { return Ok(()) };
        let mut record = Record::clone(&record);
        record.clear_migration();
        record.save(&self.dir(&record.spec.name)).map(|()| self.set(Entry::Down(record.into())))
    }

    /// How much of the RAM folder the VMs may still fill.
    pub fn reserved(&self) -> u64 {
        let unfilled = |vm: yagura_api::Vm| {
            let (file, paging) = vm.ram_file.zip(vm.paging).filter(|_| vm.owner.is_none())?;
            // A file with huge pages is only linked from there, but counts all the same.
            let filled = if Path::new(&file).is_symlink() { 0 } else { paging.resident_bytes };
            paging.keep_bytes.unwrap_or(vm.memory_bytes).checked_sub(filled)
        };
        self.list().into_iter().filter_map(unfilled).sum()
    }

    pub fn live(&self, name: &str) -> Result<Arc<Vm>, Error> {
        match self.entry(name)? {
            Entry::Live(vm) if !vm.is_incoming() => Ok(vm),
            entry => {
                let report = entry.report();
                let state = format!(
                    "{} ({}). Try again once `yagura vm list` shows it as running",
                    report.state,
                    report.detail()
                );
                Err(Error::NotRunning { vm: name.into(), state })
            }
        }
    }

    pub fn locate(&self, name: &str) -> Location {
        match self.live(name) {
            Ok(vm) if !vm.sessions.has_departed() => {
                vm.sessions.unless_leaving(|| self.departures.forget(name));
                Location::Here(vm)
            }
            _ => self.departures.get(name).map_or(Location::Unknown, Location::Departed),
        }
    }

    pub fn all_live(&self) -> Vec<Arc<Vm>> {
        let live =
            |entry: &Entry| if let Entry::Live(vm) = entry { Some(vm.clone()) } else { None };
        lock(&self.entries).values().filter_map(live).collect()
    }

    /// The running VM that was adopted from this owner.
    pub fn adopted(&self, owner: &Owner) -> Option<Arc<Vm>> {
        let is_match = |vm: &Arc<Vm>| {
            vm.record().adopted.as_ref().is_some_and(|adopted| adopted.owner.is(owner))
        };
        self.all_live().into_iter().find(is_match)
    }

    pub fn record(&self, name: &str) -> Result<Arc<Record>, Error> {
        Ok(self.entry(name)?.record())
    }

    pub fn records(&self) -> Vec<Arc<Record>> {
        lock(&self.entries).values().map(Entry::record).collect()
    }

    pub fn show(&self, name: &str) -> Result<yagura_api::Vm, Error> {
        Ok(self.entry(name)?.report())
    }

    pub fn list(&self) -> Vec<yagura_api::Vm> {
        lock(&self.entries).values().map(Entry::report).collect()
    }

    pub fn check_name(&self, name: &str) -> Result<(), Error> {
        let dir = self.dir(name);
        match self.entry(name) {
            Ok(Entry::Down(_)) => Ok(()),
            Ok(_) => Err(Error::Exists(name.into())),
            // A VM that recovery skipped may well be running.
            Err(_) if record::path(&dir).exists() => {
                Err(Record::load(&dir).err().unwrap_or(Error::Exists(name.into())))
            }
            Err(_) => Ok(()),
        }
    }

    fn check_not_committed(&self, name: &str) -> Result<(), Error> {
        let Some((file, entry)) = self.journal().committed(name) else { return Ok(()) };
        let remedy = format!(
            "Bring that host's daemon back. Only if that host is permanently off, or has rebooted \
             and cannot tell whether its copy ran, decide with `yagura vm resolve {name}`. If this \
             host's copy has stopped too, instead remove {}",
            file.display()
        );
        Err(Error::Committed { vm: name.into(), to: entry.to, remedy })
    }

    /// Adds a QEMU that another program started. A domain that ran on this host before keeps its
    /// watch and its adopt options.
    pub async fn add_adopted(
        self: &Arc<Self>,
        mut record: Record,
        process: Arc<dyn VmmProcess>,
    ) -> Result<Arc<Vm>, Error> {
        let (_guard, name) = (self.membership.lock().await, record.spec.name.clone());
        self.check_name(&name)?;
        if record.migration.is_none() {
            self.check_not_committed(&name)?;
        }
        let (dir, before) = (self.dir(&name), self.record(&name).ok());
        preflight::check_socket_path(&dir.serial_link())?;
        if record.ram_file.symlink_metadata().is_ok() {
            return Err(Error::Io(
                record.ram_file,
                std::io::Error::new(
                    std::io::ErrorKind::AlreadyExists,
                    "the RAM file already exists, and may belong to another daemon's VM. Use \
                     another VM name, or give each daemon its own `ram_dir`",
                ),
            ));
        }
        let earlier = before.as_ref().and_then(|before| before.adopted.as_ref());
        match earlier
            .zip(record.adopted.as_mut())
            .filter(|(earlier, now)| earlier.owner.is(&now.owner))
        {
            Some((earlier, now)) if record.migration.is_none() => now.options = earlier.options,
            _ => _ = fs::remove_dir_all(&dir.0),
        }
        fs::create_dir_all(&dir.0).at(&dir.0)?;
        record.save(&dir)?;
        match self.manage(&record, &dir, process).await {
            Ok(supervisor) => Ok(self.supervise(supervisor)),
            Err(error) => {
                self.mark_down(record, &dir, error.to_string());
                if before.is_none() {
                    self.remove(&name)?;
                }
                Err(error)
            }
        }
    }

    /// Stops managing an adopted VM, whether it is running or not.
    pub async fn release(&self, name: &str) -> Result<(), Error> {
        let (_guard, mut changes) = (self.membership.lock().await, self.changes.subscribe());
        loop {
            match self.entry(name)? {
                Entry::Live(vm) => vm.released.notify_one(),
                Entry::Unmanaged(.., why) => {
                    return Err(Error::NotRunning {
                        vm: name.into(),
                        state: format!(
                            "not reconnected to the daemon yet: {why}. Check that its QEMU \
                             responds, and libvirt too if it is a domain. Then try again"
                        ),
                    });
                }
                Entry::Down(_) => return self.remove(name),
            }
            let _ = changes.changed().await;
        }
    }

    fn remove(&self, name: &str) -> Result<(), Error> {
        let dir = self.dir(name);
        fs::remove_dir_all(&dir.0).at(&dir.0).map(|()| _ = lock(&self.entries).remove(name))
    }

    pub async fn start(
        self: Arc<Self>,
        spec: VmSpec,
        incoming: Option<IncomingVm>,
    ) -> Result<Arc<Vm>, Error> {
        let _guard = self.membership.lock().await;
        let dir = self.dir(&spec.name);
        self.check_name(&spec.name)?;
        if incoming.is_none() {
            self.check_not_committed(&spec.name)?;
        }
        let name = spec.name.clone();
        let launched = async {
            let launched =
                launch::launch(&self.config, spec, &dir, self.reserved(), incoming.as_ref())
                    .await?;
            match self.manage(&launched.record, &dir, launched.process()).await {
                Ok(supervisor) => Ok(supervisor),
                Err(error) => Err(launched.undo(&dir, error).await),
            }
        };
        let launched = launched.await;
        if !dir.0.exists() {
            lock(&self.entries).remove(&name);
        }
        Ok(self.supervise(launched?))
    }

    /// Stops a VM and removes it. Returns whether the guest had to be powered off by force.
    pub async fn stop(self: Arc<Self>, name: String, grace: Duration) -> Result<bool, Error> {
        // A start of this very VM may be under way.
        drop(self.membership.lock().await);
        let mut changes = self.changes.subscribe();
        let before = self.entry(&name)?;
        if let Some((_, entry)) = self.journal().committed(&name).filter(|_| !grace.is_zero()) {
            let remedy = format!(
                "Bring that host's daemon back, and stop the VM there. To give up this host's copy \
                 without waiting, run `yagura vm stop {name} --force` here"
            );
            return Err(Error::Committed { vm: name, to: entry.to, remedy });
        }
        self.jobs.abandon(&name, "the VM was told to stop");
        let forced = match &before {
            Entry::Live(vm) => vm.stop(grace).await,
            Entry::Unmanaged(_, process, _) => {
                process.terminate().await;
                true
            }
            Entry::Down(_) => false,
        };
        while before.pid().is_some() && self.entry(&name).is_ok_and(|now| now.pid() == before.pid())
        {
            let _ = changes.changed().await;
        }
        let _guard = self.membership.lock().await;
        if let Ok(Entry::Down(_)) = self.entry(&name) {
            self.remove(&name)?;
        }
        Ok(forced)
    }

    /// Prepares every VM to run without a daemon.
    pub async fn detach_all(&self) {
        let _guard = self.membership.lock().await;
        let mut detaching = JoinSet::new();
        for entry in lock(&self.entries).values() {
            if let Entry::Live(vm) = entry.clone() {
                detaching.spawn(async move { vm.detach().await });
            }
        }
        detaching.join_all().await;
    }
}
