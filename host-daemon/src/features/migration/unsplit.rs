//! `yagura unsplit`: fetches all of a VM's remote pages, and deletes them from its stores.

use yagura_guest_ram::split_marker;
use yagura_migration::protocol::{self, PendingDeletes};
use yagura_migration::{Progress, Table};

use super::capacity;
use super::host::Migrations;
use crate::host::error::{About, Error};
use crate::vm::instance::Vm;

/// It blocks.
pub fn unsplit(host: &Migrations, vm: &Vm, progress: &Progress) -> Result<(), Error> {
    let Migrations { registry, admissions, .. } = host;
    let Some((pager, split)) = vm.pager().zip(vm.record().split.clone()) else {
        progress.warn("the VM is not split, so there is nothing to fetch");
        return Ok(());
    };
    let record = vm.record();
    if record.migration.is_some() {
        return Err(Error::Refused(format!(
            "{}: cannot unsplit: the VM's previous migration has not finished yet. Bring the \
             other host's daemon back. If that host has rebooted or is gone for good, see `yagura \
             vm resolve --help`",
            vm.name()
        )));
    }
    let _admission = admissions.admit(registry, vm.name(), record.spec.memory_bytes())?;
    let more = record.spec.memory_bytes().saturating_sub(split.keep_bytes);
    match capacity::has_size_limit(&record.ram_file)? {
        true => capacity::check_space(registry, &record, more)?,
        false => capacity::check_memory(registry, &record, more)?,
    }
    progress.phase("fetching");
    pager.unsplit(progress).about(vm.name())?;
    vm.paging.remove_pager();
    let disown = || vm.change_record(|record| (record.split, record.has_duplicate) = (None, false));
    match record.has_duplicate {
        true => disown()?,
        false => {
            protocol::delete_pages_after(&registry.deleter, PendingDeletes::all(&split), || {
                Ok(disown()?)
            })?
        }
    }
    Table::destroy(&split_marker(&record.ram_file));
    progress.update(|job| job.main_bytes = yagura_guest_ram::allocated_bytes(&record.ram_file));
    let mapping = vm.ram_mapping()?;
    mapping.close_userfaultfds().and_then(|()| mapping.allow_sharing(true)).about(vm.name())?;
    // Only now, since a pager that came back after a crash would not know of them.
    progress.phase("making huge pages");
    vm.ram.shared().and_then(|file| file.make_full_ranges_huge()).about(vm.name())
}
