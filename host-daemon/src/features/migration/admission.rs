//! Keeps the VMs that start on this host, migrate to it or grow, within `max_vm_memory`.

use std::sync::{Arc, Mutex};

use yagura_config::Size;

use super::capacity::allowed;
use super::running;
use crate::host::error::Error;
use crate::host::sync::{block_on, lock};
use crate::vm::registry::Registry;

/// The name and limit of each VM that is starting, arriving or growing. One that arrives is not listed
/// as running at first, and then for a while with all of its memory, even if it is to be split.
#[derive(Clone, Default)]
pub struct Admissions(Arc<Mutex<Vec<(String, u64)>>>);

/// While this lives, its VM counts against `max_vm_memory`.
pub struct Admission {
    all: Admissions,
    entry: (String, u64),
}

impl Drop for Admission {
    fn drop(&mut self) {
        let mut all = lock(&self.all.0);
        all.iter().position(|entry| *entry == self.entry).map(|at| all.swap_remove(at));
    }
}

impl Admissions {
    /// `bytes` is the most of the VM's memory that may be resident. It blocks.
    pub fn admit(&self, registry: &Registry, name: &str, bytes: u64) -> Result<Admission, Error> {
        let entry = (name.to_owned(), bytes);
        let mut earlier = {
            let mut all = lock(&self.0);
            all.push(entry.clone());
            all.clone()
        };
        let admission = Admission { all: self.clone(), entry };
        let max @ Some(_) = *registry.config.max_vm_memory.get() else { return Ok(admission) };
        // A VM must be able to start while libvirt is down.
        let mut vms = block_on(running::list(registry)).vms;
        vms.retain(|vm| earlier.iter().all(|(other, _)| *other != vm.name));
        // The destination may not have noticed yet that a dry run for this VM has ended.
        earlier.retain(|(other, _)| other != name);
        match allowed(max, &vms).saturating_sub(earlier.iter().map(|(_, bytes)| bytes).sum()) {
            left if bytes > left => Err(Error::Refused(format!(
                "{name}: the VM needs {}, but `max_vm_memory` in the daemon's config leaves only \
                 {}. Give it less memory or a smaller --keep, migrate or stop another VM, or raise \
                 that limit",
                Size(bytes),
                Size(left)
            ))),
            _ => Ok(admission),
        }
    }
}
