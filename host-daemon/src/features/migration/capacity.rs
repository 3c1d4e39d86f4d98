//! How much room a host has for more VMs.

use yagura_api::peer::Capacity;

use crate::host::error::Error;
use crate::vm::registry::Registry;

pub fn of_this_host(registry: &Registry) -> Result<Capacity, Error> {
    let vms = registry.list().into_iter().map(|vm| vm.name).collect();
    Ok(Capacity { vms, ..Capacity::default() })
}
