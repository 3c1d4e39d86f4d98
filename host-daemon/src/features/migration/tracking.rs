//! What pre-copy needs of a VM: the pages that it writes and uses, and the means to slow it down.

use std::time::Duration;

use yagura_guest_ram::{Backing, PAGE, Uffd};
use yagura_introspect::GuestOs;
use yagura_migration::send::Machine;
use yagura_migration::{ReadTracker, Tracker};

use super::options::MigrateOptions;
use crate::host::error::{About, Error};
use crate::host::sync::block_on;
use crate::vm::instance::Vm;
use crate::vm::introspector;

pub fn track_writes(vm: &Vm, options: &MigrateOptions) -> Result<Tracker, Error> {
    let name = vm.name();
    if let Some(pager) = vm.pager() {
        return Tracker::paged(pager).about(name);
    }
    let mapping = vm.ram_mapping()?;
    // A userfaultfd that an earlier daemon left in QEMU would still have the memory registered.
    mapping.close_userfaultfds().about(name)?;
    let fd = mapping.new_private_userfaultfd().about(name)?;
    let uffd = Uffd::new(fd, mapping.base(), vm.ram.size() / PAGE);
    let (file, pagemap) = (vm.ram.shared().about(name)?, mapping.pagemap().about(name)?);
    Tracker::new(file.clone(), uffd, pagemap, options.sync_tracking).about(name)
}

/// For a split, starts tracking which pages the guest uses. This keeps QEMU's main loop busy for a
/// while. Private RAM shows only writes, and keeps track of those itself. It must come before
/// [`track_writes`].
pub fn track_use(vm: &Vm, options: &MigrateOptions) -> Result<Option<ReadTracker>, Error> {
    if options.keep_bytes.is_none() || options.dry_run {
        return Ok(None);
    }
    if let Backing::Private(ram) = vm.ram.backing() {
        return ram.forget_writes().map(|()| None).about(vm.name());
    }
    let mapping = vm.ram_mapping()?;
    let pagemap = mapping.drop_page_table_entries().and_then(|()| mapping.pagemap());
    Ok(pagemap.ok().map(|pagemap| ReadTracker::new(pagemap, mapping.base())))
}

pub fn machine_error(error: impl ToString) -> yagura_migration::Error {
    yagura_migration::Error::Machine(error.to_string())
}

/// A VM as pre-copy sees it.
pub struct PreCopied<'a>(pub &'a Vm);

impl Machine for PreCopied<'_> {
    fn pause_vcpus(&self, time: Duration) -> yagura_migration::Result<()> {
        let mut threads = self.0.hardware.vcpus().to_vec();
        threads.dedup();
        self.0.process.throttle(&threads, time).map_err(machine_error)
    }

    fn quiesce(&self) -> yagura_migration::Result<()> {
        block_on(self.0.sessions.withhold_ram()).map_err(machine_error)
    }

    fn runs(&self, os: &dyn GuestOs) -> bool {
        block_on(introspector::runs_on_a_vcpu(self.0, os, 1)).unwrap_or(false)
    }
}
