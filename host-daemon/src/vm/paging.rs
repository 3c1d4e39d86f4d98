//! Connects a split VM to its pager. Everything except [`Paging::run`] blocks.

use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use yagura_guest_ram::{Backing, PAGE, SharedRam, Uffd, split_marker};
use yagura_migration::pager::{Pager, Parts, Split};
use yagura_migration::policy::Protect;
use yagura_migration::{PageClassifier, Secret, Table};
use yagura_vmm::VmmProcess;

use super::drain;
use super::introspector::{self, Introspector};
use super::sessions::ToolSessions;
use crate::host::config::Config;
use crate::host::error::{About, Error};
use crate::host::stores;
use crate::host::sync::lock;
use crate::vm::machine::Machine;
use crate::vm::record::Record;

pub struct Paging {
    machine: Arc<Machine>,
    /// The page classifiers that need to know what runs in the guest: the pager's, and a
    /// migration's.
    classifiers: Mutex<Vec<Weak<PageClassifier>>>,
    classifier_added: Notify,
    /// Whether a tool that an earlier daemon pinned pages for may still map them. Evicting one of
    /// those would let the tool fill its hole with zeros.
    unknown_pins: AtomicBool,
}

/// Takes over a VM's pager, if it is split. This needs no answer from the hypervisor, which may
/// itself be waiting for a page.
pub fn resume_pager(
    config: &Config,
    record: &Record,
    process: Arc<dyn VmmProcess>,
    backing: &Backing,
) -> Result<Option<Arc<Pager>>, Error> {
    let Some(split) = &record.split else {
        backing.shared().iter().for_each(|file| Table::destroy(&split_marker(file.path())));
        return Ok(None);
    };
    let name = &record.spec.name;
    let file = backing.shared().about(name)?;
    let mapping = process.clone().ram_mapping(file.path()).about(name)?;
    let table = Table::open(&split_marker(file.path()), file.size() / PAGE).about(name)?;
    let uffd = (mapping.existing_userfaultfd().about(name)?, mapping.base(), process.pid());
    Pager::resume(split, parts(config, record, split, file, table, uffd)?).map(Some).about(name)
}

fn parts(
    config: &Config,
    record: &Record,
    split: &Split,
    file: &Arc<SharedRam>,
    table: Table,
    (fd, base, pid): (OwnedFd, u64, u32),
) -> Result<Parts, Error> {
    Ok(Parts {
        file: file.clone(),
        uffd: Uffd::new(fd, base, file.size() / PAGE),
        pid,
        table,
        stores: stores::connect(config, &split.space, &split.stores, split.replicas)?,
        // Each vCPU can wait for a page, and so can QEMU's own threads.
        threads: (2 * usize::from(record.spec.cpus.get()) + 2).min(32),
    })
}

impl Paging {
    pub fn new(machine: Arc<Machine>) -> Self {
        let is_mapped = |file: &Arc<SharedRam>| file.has_open_grant(None).unwrap_or(true);
        let unknown_pins = machine.pager().is_some() && machine.ram.shared().is_ok_and(is_mapped);
        let (classifiers, classifier_added) = Default::default();
        Self { machine, classifiers, classifier_added, unknown_pins: unknown_pins.into() }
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
    pub async fn run(
        self: &Arc<Self>,
        sessions: &ToolSessions,
        introspector: &Introspector,
    ) -> Infallible {
        let vm = &self.machine;
        if self.unknown_pins.load(SeqCst) {
            sessions.close("a tool from before the daemon's restart still maps the VM's memory");
            sessions.wait_until_unmapped().await;
            self.unknown_pins.store(false, SeqCst);
            // Otherwise, the end of the migration does both.
            if vm.record().migration.is_none() {
                sessions.reopen();
                let paging = self.clone();
                spawn_blocking(move || {
                    paging
                        .start_evicting(0)
                        .inspect_err(|error| tracing::error!(%error, "cannot start evicting pages. Correct the cause and restart the \
                             daemon, or run `yagura unsplit`"))
                });
            }
        }
        loop {
            if self.classifiers().is_empty() {
                self.classifier_added.notified().await;
            }
            let resets = vm.resets();
            let os = introspector.os().await.ok().filter(|_| vm.resets() == resets);
            let os = os.and_then(|os| os.page_owners().ok());
            self.classifiers()
                .iter()
                .for_each(|classifier| classifier.set_guest(os.clone(), vm.announced()));
            // Classifiers never fetch pages, so this brings back the process list if it has been
            // evicted.
            if let Some(os) = os {
                let _ = spawn_blocking(move || os.prepare_survey(introspector::deadline())).await;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    pub fn new_classifier(&self, protect: Protect) -> Arc<PageClassifier> {
        let vm = &self.machine;
        let classifier = Arc::new(PageClassifier::new(protect, vm.ram.clone()));
        if classifier.is_selective() {
            lock(&self.classifiers).push(Arc::downgrade(&classifier));
            self.classifier_added.notify_one();
        }
        classifier
    }

    /// Splits a VM whose memory is still empty.
    pub fn split(&self, split: Split, secret: &Secret, epoch: u32) -> Result<Arc<Pager>, Error> {
        let vm = &self.machine;
        let (name, file, mapping) =
            (vm.name(), vm.ram.shared().about(vm.name())?, vm.ram_mapping()?);
        let table = Table::create(&split_marker(file.path()), file.size() / PAGE, secret, epoch)
            .about(name)?;
        mapping.allow_sharing(false).about(name)?;
        let uffd = (mapping.new_userfaultfd().about(name)?, mapping.base(), vm.process.pid());
        let parts = parts(&vm.config, &vm.record(), &split, file, table, uffd)?;
        parts.stores.room().about(name)?;
        let pager = Pager::new(&split, parts).about(name)?;
        *lock(&vm.pager) = Some(pager.clone());
        vm.change_record(|record| record.split = Some(split)).map(|()| pager)
    }

    /// Allows sharing of the RAM only if the VM is not split. An earlier daemon may have died after
    /// splitting or unsplitting the VM but before changing this.
    pub fn sync_ram_sharing(&self) {
        let vm = &self.machine;
        let is_split = vm.record().split.is_some();
        let mapping = vm.ram_mapping().ok();
        if let Some(Err(error)) = mapping.map(|mapping| mapping.allow_sharing(!is_split)) {
            tracing::warn!(vm = vm.name(), %error, "cannot update whether QEMU may share the VM's RAM. Do not hot-plug a vhost-user device");
        }
    }

    /// Call only once this host certainly owns the VM. Other hosts have used no epoch above
    /// `epoch`.
    pub fn start_evicting(&self, epoch: u32) -> Result<(), Error> {
        let vm = &self.machine;
        let pager =
            vm.pager().filter(|_| !self.unknown_pins.load(SeqCst) && !vm.record().has_duplicate);
        let Some((pager, split)) = pager.zip(vm.record().split.clone()) else { return Ok(()) };
        pager
            .start_evicting(epoch, self.new_classifier(split.protect), drain::for_vm(vm)?)
            .about(vm.name())
    }

    /// Drops the pager of a VM that has fetched all of its pages.
    pub fn remove_pager(&self) {
        *lock(&self.machine.pager) = None;
    }
}
