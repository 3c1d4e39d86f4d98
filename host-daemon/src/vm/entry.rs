//! One of the registry's VMs, in whichever state.

use std::sync::Arc;

use yagura_libvirt::Domain;
use yagura_vmm::VmmProcess;

use crate::vm::instance::Vm;
use crate::vm::record::Record;

#[derive(Clone)]
pub enum Entry {
    Live(Arc<Vm>),
    Down(Arc<Record>),
    /// QEMU is running, but the daemon has not reconnected to it yet, for the given reason.
    Unmanaged(Arc<Record>, Arc<dyn VmmProcess>, String),
}

impl Entry {
    pub fn record(&self) -> Arc<Record> {
        match self {
            Self::Live(vm) => vm.record(),
            Self::Down(record) | Self::Unmanaged(record, ..) => record.clone(),
        }
    }

    /// `None` once the hypervisor has exited.
    pub fn process(&self) -> Option<Arc<dyn VmmProcess>> {
        match self {
            Self::Live(vm) => Some(vm.process.clone()),
            Self::Unmanaged(_, process, _) => Some(process.clone()),
            Self::Down(_) => None,
        }
    }

    /// A live VM's domain is reached through the connection that owns its libvirt job.
    pub fn domain(&self) -> Option<Arc<Domain>> {
        match self {
            Self::Live(vm) => vm.vmm.domain().cloned(),
            _ => self.record().adopted.as_ref()?.owner.domain().map(Arc::new),
        }
    }

    pub fn pid(&self) -> Option<u32> {
        self.process().map(|process| process.pid())
    }

    pub fn report(&self) -> yagura_api::Vm {
        match self {
            Self::Live(vm) => vm.report(),
            Self::Down(record) => record.report("stopped"),
            Self::Unmanaged(record, process, why) => yagura_api::Vm {
                detail: Some(why.clone()),
                qemu_pid: Some(process.pid()),
                ..record.report("unknown")
            },
        }
    }
}
