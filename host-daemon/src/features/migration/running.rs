//! Everything that runs on this host: the daemon's VMs, and the libvirt domains that it has not
//! adopted.

use yagura_libvirt::{Domain, DomainMemory, DomainRef, HugePageSize};

use crate::host::error::Error;
use crate::vm::adopt::domains::{self, Domains};
use crate::vm::adopt::name_of;
use crate::vm::qemu::examine;
use crate::vm::registry::Registry;

pub struct RunningVm {
    pub name: String,
    pub memory_bytes: u64,
    /// The most that may be resident.
    pub limit_bytes: u64,
    pub resident_bytes: u64,
    pub huge_pages: Option<HugePageSize>,
    /// Set for a domain that is not adopted.
    pub unadopted: Option<DomainRef>,
}

pub struct Running {
    /// Sorted by name.
    pub vms: Vec<RunningVm>,
    pub shut_off: Vec<DomainRef>,
    /// Why domains that are not adopted are missing.
    pub problem: Option<Error>,
}

pub async fn list(registry: &Registry) -> Running {
    let (Domains { mut running, shut_off }, problem) = match domains::list(&registry.config).await {
        Ok(domains) => (domains, None),
        Err(error) => (Domains::default(), Some(error)),
    };
    let mut vms = Vec::new();
    for vm in registry.list().into_iter().filter(|vm| vm.qemu_pid.is_some()) {
        let is_same = |(domain, _): &mut (DomainRef, _)| domain.uuid_text() == vm.uuid();
        let memory = running.extract_if(.., is_same).next().map(|(_, memory)| memory);
        let huge_pages = memory.and_then(|memory| memory.huge_pages);
        let paging = vm.paging.unwrap_or_default();
        vms.push(RunningVm {
            name: vm.name,
            memory_bytes: vm.memory_bytes,
            limit_bytes: paging.keep_bytes.unwrap_or(vm.memory_bytes),
            resident_bytes: paging.resident_bytes,
            huge_pages,
            unadopted: None,
        });
    }
    for (listed, DomainMemory { bytes, huge_pages }) in running {
        let (name, uri) = (name_of(&listed), registry.config.libvirt.clone());
        let process = examine::domain_process(&name, &Domain::new(uri, listed.clone()));
        vms.push(RunningVm {
            name,
            memory_bytes: bytes,
            limit_bytes: bytes,
            resident_bytes: process.map_or(0, |process| process.resident_bytes()),
            huge_pages,
            unadopted: Some(listed),
        });
    }
    vms.sort_by(|a, b| a.name.cmp(&b.name));
    Running { vms, shut_off, problem }
}
