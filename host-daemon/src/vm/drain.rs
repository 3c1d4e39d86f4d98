//! Waits for the writes to a VM's memory that userfaultfd does not see, for its pager and for a
//! migration.

use std::sync::{Arc, Weak};

use tokio::runtime::Handle;
use yagura_migration::{Drain, Error, Result};
use yagura_vmm::Pinning;

use crate::host::error::About;
use crate::host::sync::block_on;
use crate::vm::machine::Machine;

struct VmDrain {
    vm: Weak<Machine>,
    runtime: Handle,
    can_nest: bool,
}

fn failed(error: impl ToString) -> Error {
    Error::Machine(error.to_string())
}

/// A pager handles [`Error::Pinned`] by letting the VM grow, which needs space for all of its memory.
fn pinned(vm: &Machine, why: String) -> Error {
    match vm.ram.shared() {
        Ok(file) if file.can_be_filled() => Error::Pinned(why),
        Ok(_) => failed(Error::Pinned(why)),
        Err(error) => error.into(),
    }
}

impl VmDrain {
    fn vm(&self) -> Result<Arc<Machine>> {
        self.vm.upgrade().ok_or(Error::Cancelled)
    }

    fn may_have_nested(&self, vm: &Machine) -> bool {
        self.can_nest && !vm.process.has_never_nested()
    }
}

fn has_direct_io(vm: &Machine) -> Result<bool> {
    match vm.process.pinning().map_err(failed)? {
        Pinning::LongTerm(device) => Err(pinned(
            vm,
            format!(
                "QEMU has {device} open, through which a device can write to any page. \
                 Detach that device"
            ),
        )),
        pinning => Ok(pinning == Pinning::DiskIo),
    }
}

impl Drain for VmDrain {
    fn is_needed(&self) -> Result<bool> {
        let vm = self.vm()?;
        Ok(has_direct_io(&vm)? || self.may_have_nested(&vm))
    }

    fn wait(&self) -> Result<()> {
        let vm = self.vm()?;
        if has_direct_io(&vm)? {
            self.runtime.block_on(vm.vmm.drain_disks()).map_err(failed)?;
        }
        if self.may_have_nested(&vm)
            && let Some(cpu) =
                self.runtime.block_on(vm.vmm.drain_nested_guests()).map_err(failed)?
        {
            return Err(pinned(
                &vm,
                format!(
                    "vCPU {cpu} does not leave a nested guest. Resume \
                     the VM if it is paused, or stop the nested guest"
                ),
            ));
        }
        Ok(())
    }
}

/// It blocks.
pub fn for_vm(vm: &Arc<Machine>) -> Result<Box<dyn Drain>, crate::host::error::Error> {
    let can_nest = block_on(vm.vmm.can_nest()).about(vm.name())?;
    Ok(Box::new(VmDrain { vm: Arc::downgrade(vm), runtime: Handle::current(), can_nest }))
}
