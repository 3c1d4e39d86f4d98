//! This host as the migration protocol sees it.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use std::{fs, thread};

use yagura_api::channel::Channel;
use yagura_api::identity::Role;
use yagura_migration::Receiver;
use yagura_migration::pager::Split;
use yagura_migration::protocol::{
    self, Background, DiskPlace, Host, OldDisk, PageStores, PendingMigration, Result,
};

use super::admission::Admissions;
use super::disks::DiskServers;
use super::migrating_vm::LocalVm;
use super::{disks, domain};
use crate::host::error::{About, Error};
use crate::host::sync::{block_on, lock, spawn_thread};
use crate::vm::entry::Entry;
use crate::vm::feature::CarriedState;
use crate::vm::record::Record;
use crate::vm::registry::Registry;

#[derive(Clone)]
pub struct Migrations {
    pub(super) registry: Arc<Registry>,
    pub(super) watch: Arc<dyn CarriedState>,
    pub(super) holds: Arc<dyn CarriedState>,
    /// Where the pages and disks of each incoming migration go, by its id.
    pub(super) receivers: Arc<Mutex<HashMap<String, Receivers>>>,
    pub admissions: Admissions,
    locks: Arc<Mutex<HashMap<String, Weak<Mutex<()>>>>>,
}

/// What serves a migration's further connections.
#[derive(Clone)]
pub struct Receivers {
    pub pages: Arc<Receiver>,
    pub disks: Arc<DiskServers>,
}

impl Migrations {
    /// `watch` and `holds` fill the offer's fields of those names.
    pub fn new(
        registry: Arc<Registry>,
        watch: Arc<dyn CarriedState>,
        holds: Arc<dyn CarriedState>,
    ) -> Self {
        let (receivers, admissions, locks) = Default::default();
        Self { registry, watch, holds, receivers, admissions, locks }
    }

    /// Finishes a migration by the operator's decision instead of the other host's answer. It blocks.
    pub fn resolve(&self, name: &str, keep: bool) -> Result<(), Error> {
        let vm = self.registry.all_live().into_iter().find(|vm| vm.name() == name);
        let is_resolved = match vm.and_then(|vm| vm.record().migration.clone()) {
            Some(migration) => protocol::resolve(self, &migration, keep)?,
            None => self.registry.show(name).map(|_| false)?,
        };
        if !is_resolved {
            return Err(Error::Refused(format!(
                "{name}: nothing to resolve: the VM is not waiting for the other host of a \
                 migration. See its state with `yagura vm show {name}`"
            )));
        }
        tracing::warn!(vm = name, keep, "a migration was resolved with `yagura vm resolve`");
        Ok(())
    }

    async fn destroy(&self, entry: Entry) -> Result<(), Error> {
        let record = entry.record();
        let (name, process, domain) = (&record.spec.name, entry.process(), entry.domain());
        if let Some(domain) = domain {
            let is_incoming = matches!(record.migration, Some(PendingMigration::In(_)));
            // Once its QEMU has exited, a domain with the same UUID is a later run, and must not be
            // stopped. If libvirt is unreachable, this fails on purpose: if QEMU were killed
            // instead, libvirt would take the disks away from the other copy.
            if process.is_some() {
                domain::stop_copy(name, &domain, is_incoming).await.about(name)?;
            }
            if !is_incoming {
                domain.undefine().await.about(name)?;
            }
        }
        // It has nothing to flush, and may be waiting for a page.
        process.inspect(|process| process.kill());
        self.registry.clone().stop(name.clone(), Duration::ZERO).await.map(drop)
    }
}

impl Background for Migrations {
    fn spawn(&self, work: impl FnOnce(&Self) + Send + 'static) {
        let host = self.clone();
        let _ = spawn_thread("migration", move || work(&host));
    }

    fn sleep(&self, time: Duration) {
        thread::sleep(time);
    }
}

impl Host for Migrations {
    type Link = Channel;
    type Vm = LocalVm;

    fn stores(&self) -> &impl PageStores {
        &self.registry.deleter
    }

    fn boot_id(&self) -> String {
        fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
    }

    fn connect(&self, address: &str) -> Result<Channel> {
        let channel = Channel::connect(address, &self.registry.config.identity()?, Role::Host);
        Ok(channel.map_err(|error| Error::Peer(address.into(), error))?)
    }

    fn exclusively<T>(&self, id: &str, work: impl FnOnce() -> T) -> T {
        let mutex = {
            let mut locks = lock(&self.locks);
            locks.retain(|_, mutex| mutex.strong_count() > 0);
            let mutex = locks.get(id).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(id.into(), Arc::downgrade(&mutex));
            mutex
        };
        let _guard = lock(&mutex);
        work()
    }

    fn migrating_vm(&self, id: &str) -> Result<Option<LocalVm>> {
        match self.registry.entry_of_migration(id) {
            Some(Entry::Live(vm)) => Ok(Some(LocalVm(vm))),
            Some(Entry::Unmanaged(record, _, why)) => Err(Error::NotRunning {
                vm: record.spec.name.clone(),
                state: format!("not reconnected to the daemon yet: {why}. Try again later"),
            }
            .into()),
            Some(Entry::Down(_)) | None => Ok(None),
        }
    }

    fn destroy_vm(&self, id: &str) -> Result<()> {
        let Some(entry) = self.registry.entry_of_migration(id) else { return Ok(()) };
        Ok(block_on(self.destroy(entry))?)
    }

    fn define_vm(&self, id: &str) -> Result<()> {
        let Some(entry) = self.registry.entry_of_migration(id) else { return Ok(()) };
        Ok(block_on(domain::define(&self.registry.config, &entry.record()))?)
    }

    fn discard_files(&self, id: &str, files: &[PathBuf], was_ready: bool) -> Result<()> {
        if was_ready {
            disks::rescue_written(id, files)?;
        }
        Ok(disks::discard(id, files)?)
    }

    fn keep_files(&self, id: &str, files: &[PathBuf]) -> Result<()> {
        Ok(disks::keep(id, files)?)
    }

    fn move_disks(&self, disks: &[OldDisk], to: DiskPlace) -> Result<()> {
        Ok(disks.iter().try_for_each(|disk| disks::move_old_disk(disk, to))?)
    }

    fn clear_migration_if_stopped(&self, id: &str) -> Result<()> {
        Ok(self.registry.clear_migration_if_stopped(id)?)
    }

    fn pause_duplicate(&self, name: &str) -> Result<()> {
        let Ok(vm) = self.registry.live(name) else { return Ok(()) };
        vm.change_record(|record| record.has_duplicate = record.split.is_some())?;
        vm.pager().inspect(|pager| pager.suspend_eviction(true));
        Ok(block_on(vm.pauses.pause_until_resumed()).about(name)?)
    }

    fn incoming_ids(&self) -> Vec<String> {
        let id = |record: &Arc<Record>| match &record.migration {
            Some(PendingMigration::In(id)) => Some(id.clone()),
            _ => None,
        };
        self.registry.records().iter().filter_map(id).collect()
    }

    fn splits(&self) -> Vec<Split> {
        self.registry.records().iter().filter_map(|record| record.split.clone()).collect()
    }
}
