//! Connects a split VM to its pager. Everything except [`Paging::run`] blocks.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use yagura_guest_ram::{Backing, PAGE, SharedRam, Uffd, split_marker};
use yagura_migration::pager::{Pager, Parts, Split};
use yagura_migration::policy::Protect;
use yagura_migration::{PageClassifier, Progress, Secret, Table};
use yagura_qemu::{Mapping, Process};

use crate::error::{About, Error};
use crate::migration::{self, PendingDeletes};
use crate::record::Record;
use crate::registry::Registry;
use crate::vm::Vm;
use crate::{Config, introspection, lock, preflight, stores};

#[derive(Default)]
pub struct Paging {
    pager: Mutex<Option<Arc<Pager>>>,
    /// The page classifiers that need to know what runs in the guest: the pager's, and a
    /// migration's.
    classifiers: Mutex<Vec<Weak<PageClassifier>>>,
    classifier_added: Notify,
    /// Locked while a drained store deletes the VM's pages, and while a store is added.
    pub drained: Mutex<()>,
    /// Whether a tool that an earlier daemon pinned pages for may still map them. Evicting one of
    /// those would let the tool fill its hole with zeros.
    unknown_pins: AtomicBool,
}

fn parts(
    config: &Config,
    record: &Record,
    split: &Split,
    file: &Arc<SharedRam>,
    table: Table,
    (fd, base): (OwnedFd, u64),
) -> Result<Parts, Error> {
    Ok(Parts {
        file: file.clone(),
        uffd: Uffd::new(fd, base, file.size() / PAGE),
        table,
        stores: stores::connect(config, &split.space, &split.stores, split.replicas)?,
        // Each vCPU can wait for a page, and so can QEMU's own threads.
        threads: (2 * usize::from(record.spec.cpus.get()) + 2).min(32),
    })
}

impl Paging {
    /// Takes over a VM's pager, if it is split. This needs no answer from QEMU, which may itself be
    /// waiting for a page.
    pub fn resume(
        config: &Config,
        record: &Record,
        qemu: Arc<Process>,
        backing: &Backing,
    ) -> Result<Self, Error> {
        if record.split.is_none() && backing.shared().is_err() {
            return Ok(Self::default());
        }
        let file = backing.shared().about(&record.spec.name)?;
        let (name, path) = (&record.spec.name, split_marker(file.path()));
        let Some(split) = &record.split else {
            Table::destroy(&path);
            return Ok(Self::default());
        };
        let mapping = Mapping::find(qemu, file.path()).about(name)?;
        let table = Table::open(&path, file.size() / PAGE).about(name)?;
        let uffd = (mapping.existing_userfaultfd().about(name)?, mapping.base);
        let pager =
            Pager::resume(split, parts(config, record, split, file, table, uffd)?).about(name)?;
        let unknown_pins = yagura_guest_ram::has_open_grant(file.path()).unwrap_or(true).into();
        Ok(Self { pager: Some(pager).into(), unknown_pins, ..Self::default() })
    }

    pub fn pager(&self) -> Option<Arc<Pager>> {
        lock(&self.pager).clone()
    }

    pub fn stop(&self) {
        self.pager().inspect(|pager| pager.stop());
    }

    fn classifiers(&self) -> Vec<Arc<PageClassifier>> {
        let mut classifiers = lock(&self.classifiers);
        classifiers.retain(|classifier| classifier.strong_count() > 0);
        classifiers.iter().filter_map(Weak::upgrade).collect()
    }

    /// After a reset, what the old kernel left in memory says nothing of who uses a page.
    pub fn forget_os(&self) {
        self.classifiers().iter().for_each(|classifier| classifier.set_guest(None, Vec::new()));
    }

    /// Keeps the page classifiers up to date for as long as the VM lives.
    pub async fn run(&self, vm: &Arc<Vm>) {
        if self.unknown_pins.load(SeqCst) {
            vm.sessions.close("a tool from before the daemon's restart still maps the VM's memory");
            vm.sessions.wait_until_unmapped(vm).await;
            self.unknown_pins.store(false, SeqCst);
            // Otherwise, the end of the migration does both.
            if vm.record().migration.is_none() {
                vm.sessions.reopen();
                let vm = vm.clone();
                spawn_blocking(move || {
                    vm.start_evicting(0)
                        .inspect_err(|error| tracing::error!(%error, "cannot start evicting pages"))
                });
            }
        }
        loop {
            if self.classifiers().is_empty() {
                self.classifier_added.notified().await;
            }
            let resets = vm.resets();
            let os = vm.introspector.os(vm).await.ok().filter(|_| vm.resets() == resets);
            let os = os.and_then(|os| os.page_owners().ok());
            self.classifiers()
                .iter()
                .for_each(|classifier| classifier.set_guest(os.clone(), vm.announced()));
            // Classifiers never fetch pages, so this brings back the process list if it has been
            // evicted.
            if let Some(os) = os {
                let _ = spawn_blocking(move || os.prepare_survey(introspection::deadline())).await;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}

impl Vm {
    pub fn mapping(&self) -> Result<Mapping, Error> {
        Mapping::find(self.process.clone(), self.ram.shared().about(self.name())?.path())
            .about(self.name())
    }

    pub fn new_classifier(&self, protect: Protect) -> Arc<PageClassifier> {
        let classifier = Arc::new(PageClassifier::new(protect, self.ram.clone()));
        if classifier.is_selective() {
            lock(&self.paging.classifiers).push(Arc::downgrade(&classifier));
            self.paging.classifier_added.notify_one();
        }
        classifier
    }

    /// Splits a VM whose memory is still empty.
    pub fn split(&self, split: Split, secret: &Secret, epoch: u32) -> Result<Arc<Pager>, Error> {
        let (name, file, mapping) =
            (self.name(), self.ram.shared().about(self.name())?, self.mapping()?);
        let table = Table::create(&split_marker(file.path()), file.size() / PAGE, secret, epoch)
            .about(name)?;
        mapping.allow_sharing(false).about(name)?;
        let uffd = (mapping.new_userfaultfd().about(name)?, mapping.base);
        let parts = parts(&self.config, &self.record(), &split, file, table, uffd)?;
        parts.stores.room().about(name)?;
        let pager = Pager::new(&split, parts).about(name)?;
        *lock(&self.paging.pager) = Some(pager.clone());
        self.change_record(|record| record.split = Some(split)).map(|()| pager)
    }

    /// Allows sharing of the RAM only if the VM is not split. An earlier daemon may have died after
    /// splitting or unsplitting the VM but before changing this.
    pub fn sync_ram_sharing(&self) {
        let is_split = self.record().split.is_some();
        let mapping = self.mapping().ok();
        if let Some(Err(error)) = mapping.map(|mapping| mapping.allow_sharing(!is_split)) {
            tracing::warn!(vm = self.name(), %error, "cannot update whether QEMU may share the VM's RAM. Do not hot-plug a vhost-user device");
        }
    }

    /// Call only once this host certainly owns the VM. Other hosts have used no epoch above
    /// `epoch`.
    pub fn start_evicting(self: &Arc<Self>, epoch: u32) -> Result<(), Error> {
        let pager = self
            .paging
            .pager()
            .filter(|_| !self.paging.unknown_pins.load(SeqCst) && !self.record().has_duplicate);
        let Some((pager, split)) = pager.zip(self.record().split.clone()) else { return Ok(()) };
        pager
            .start_evicting(epoch, self.new_classifier(split.protect), self.drain()?)
            .about(self.name())
    }
}

pub fn unsplit(registry: &Arc<Registry>, vm: &Vm, progress: &Progress) -> Result<(), Error> {
    let Some((pager, split)) = vm.paging.pager().zip(vm.record().split.clone()) else {
        progress.warn("the VM is not split, so there is nothing to fetch");
        return Ok(());
    };
    let record = vm.record();
    if record.migration.is_some() {
        return Err(Error::Refused(format!(
            "{}: cannot unsplit: the VM's previous migration has not finished yet",
            vm.name()
        )));
    }
    let more = record.spec.memory_bytes().saturating_sub(split.keep_bytes);
    let reserved = if record.adopted.is_some() { 0 } else { registry.reserved() };
    preflight::check_space(&record.ram_file, &record.spec, more, reserved)?;
    progress.phase("fetching");
    pager.unsplit(progress).about(vm.name())?;
    *lock(&vm.paging.pager) = None;
    let disown = || vm.change_record(|record| (record.split, record.has_duplicate) = (None, false));
    match record.has_duplicate {
        true => disown()?,
        false => migration::delete_pages_after(registry, PendingDeletes::all(&split), disown)?,
    }
    Table::destroy(&split_marker(&record.ram_file));
    progress.update(|job| job.main_bytes = yagura_guest_ram::allocated_bytes(&record.ram_file));
    let mapping = vm.mapping()?;
    mapping.close_userfaultfds().and_then(|()| mapping.allow_sharing(true)).about(vm.name())
}
