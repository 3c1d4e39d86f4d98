//! Waits for the writes to a VM's memory that userfaultfd does not see, for its pager and for a migration.

use std::sync::{Arc, Weak};

use tokio::runtime::Handle;
use yagura_migration::{Drain, Error, Result};
use yagura_qemu::Pinning;

use crate::block_on;
use crate::error::About;
use crate::vm::Vm;

struct QemuDrain {
    vm: Weak<Vm>,
    runtime: Handle,
    can_nest: bool,
}

fn failed(error: impl ToString) -> Error {
    Error::Machine(error.to_string())
}

impl QemuDrain {
    fn vm(&self) -> Result<Arc<Vm>> {
        self.vm.upgrade().ok_or(Error::Cancelled)
    }

    fn has_direct_io(&self) -> Result<bool> {
        match self.vm()?.process.pinning().map_err(failed)? {
            Pinning::Lasting(device) => Err(Error::Pinned(format!(
                "QEMU has {device} open, through which a device can write to any page"
            ))),
            pinning => Ok(pinning == Pinning::DiskIo),
        }
    }
}

impl Drain for QemuDrain {
    fn is_needed(&self) -> Result<bool> {
        Ok(self.has_direct_io()? || self.can_nest)
    }

    fn wait(&self) -> Result<()> {
        let vm = self.vm()?;
        if self.has_direct_io()? {
            self.runtime.block_on(vm.qmp.drain_disks()).map_err(failed)?;
        }
        if self.can_nest
            && let Some(cpu) =
                self.runtime.block_on(vm.qmp.drain_nested_guests()).map_err(failed)?
        {
            return Err(Error::Pinned(format!("vCPU {cpu} stays inside a nested guest")));
        }
        Ok(())
    }
}

impl Vm {
    /// It blocks.
    pub fn drain(self: &Arc<Self>) -> Result<Box<dyn Drain>, crate::Error> {
        let can_nest = block_on(self.qmp.can_nest()).about(self.name())?;
        Ok(Box::new(QemuDrain { vm: Arc::downgrade(self), runtime: Handle::current(), can_nest }))
    }
}
