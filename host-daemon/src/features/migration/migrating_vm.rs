//! A VM as the migration protocol sees it.

use std::sync::Arc;

use yagura_migration::protocol::{MigratingVm, PendingMigration, Result, ResumeError};
use yagura_vmm::RunState;

use crate::host::error::{About, Error};
use crate::host::sync::block_on;
use crate::vm::instance::Vm;
use crate::vm::pause_journal::Reason;
use crate::vm::record::Record;

/// How many epochs a destination that an operator starts manually may use before it is noticed.
const EPOCHS_LEFT_TO_DESTINATION: u32 = 256;

pub struct LocalVm(pub Arc<Vm>);

impl MigratingVm for LocalVm {
    fn set_outgoing(&self, id: Option<&str>) -> Result<()> {
        let migration = id.map(|id| PendingMigration::Out(id.into()));
        Ok(self.0.change_record(|record| record.migration = migration)?)
    }

    fn unless_stopped(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let _guard = self.0.lock_record()?;
        work()
    }

    fn is_running(&self) -> Result<bool> {
        Ok(is_running(&self.0)?)
    }

    fn record_pause(&self) -> Result<()> {
        Ok(self.0.pauses.journal.add(Reason::Migration)?)
    }

    fn has_recorded_pause(&self) -> bool {
        self.0.pauses.journal.contains(Reason::Migration)
    }

    fn resume(&self) -> Result<(), ResumeError> {
        let vm = &self.0;
        // Nobody else can have stopped an incoming guest, and a query would lengthen its downtime.
        let resumed = match vm.is_incoming() && self.has_recorded_pause() {
            true => block_on(vm.pauses.resume_guest(Reason::Migration)),
            false => block_on(vm.pauses.resume(Reason::Migration)),
        };
        let is_refused = matches!(resumed, Err(yagura_vmm::Error::Refused(_)))
            && block_on(vm.vmm.state()).is_ok_and(|state| state == RunState::Paused);
        let kind = if is_refused { ResumeError::Refused } else { ResumeError::Unknown };
        resumed.about(vm.name()).map_err(|error| kind(error.into()))
    }

    fn suspend_eviction(&self) {
        self.0.pager().inspect(|pager| pager.suspend_eviction(true));
    }

    fn cancel_outgoing(&self) -> Result<()> {
        Ok(block_on(self.0.vmm.roll_back()).about(self.0.name())?)
    }

    fn restore_after_abort(&self, awaited: bool) -> Result<()> {
        let vm = &self.0;
        vm.sessions.reopen();
        let last = vm.pager().filter(|_| awaited).map(|pager| pager.table().last_epoch());
        Ok(vm.paging.start_evicting(last.map_or(0, |last| last + EPOCHS_LEFT_TO_DESTINATION))?)
    }

    fn finish_incoming(&self, epoch: u32, was_resumed: bool) -> Result<()> {
        let (vm, record) = (&self.0, self.0.record());
        tracing::info!(vm = vm.name(), "the VM was migrated to this host");
        // The link has backed off during the migration, so reconnect now.
        vm.link.iter().for_each(|link| link.retry_now());
        // The hypervisor's own announcement came before the guest ran.
        if was_resumed && (!record.spec.networks.is_empty() || record.adopted.is_some()) {
            let _ = block_on(vm.vmm.announce_on_network());
        }
        block_on(vm.vmm.end_migration()).about(vm.name())?;
        vm.locate_private_ram()?;
        vm.paging.start_evicting(epoch)?;
        Ok(vm.change_record(Record::clear_migration)?)
    }
}

/// Whether the VM is running rather than paused. It cannot be migrated in any other state.
pub fn is_running(vm: &Vm) -> Result<bool, Error> {
    let state =
        vm.vmm.domain().map(|domain| block_on(domain.state())).transpose().about(vm.name())?;
    if state == Some(yagura_libvirt::State::InTransit) {
        return Err(Error::CannotMigrate(
            vm.name().into(),
            "libvirt is already saving or migrating the domain. Wait for that to finish, or \
             cancel it with `virsh domjobabort`"
                .into(),
        ));
    }
    match block_on(vm.vmm.state()).about(vm.name())? {
        RunState::Running => Ok(true),
        RunState::Paused => Ok(false),
        state => Err(Error::CannotMigrate(
            vm.name().into(),
            format!(
                "the VM is {state}, but it must be running or paused. See `yagura vm show`, and \
                 try again once it is"
            ),
        )),
    }
}
