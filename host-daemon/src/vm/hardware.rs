//! Follows the memory, vCPUs and devices that are plugged into a running VM, or out of it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use tokio::sync::Notify;
use yagura_guest_ram::Hotplugged;
use yagura_vmm::Vmm;

use crate::host::error::{About, Error};
use crate::host::sync::lock;

#[derive(Default)]
pub struct Hardware {
    /// The hot-plugged memory that `Vm::ram` knows of, or `None` if updating it failed. Locked
    /// while QEMU is queried.
    memory: tokio::sync::Mutex<Option<Vec<Hotplugged>>>,
    hotplugged_bytes: AtomicU64,
    vcpus: Mutex<Arc<[u32]>>,
    /// Describes a device that cannot work while the VM is split.
    unusable_device: Mutex<Option<String>>,
    changed: Notify,
}

impl Hardware {
    /// Schedules another query of QEMU.
    pub fn may_have_changed(&self) {
        self.changed.notify_one();
    }

    /// The id of each vCPU's thread, once QEMU has first answered. Each change creates a new `Arc`.
    pub fn vcpus(&self) -> Arc<[u32]> {
        lock(&self.vcpus).clone()
    }

    /// Returns once [`Self::may_have_changed`] has been called.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    /// Asks for the hot-plugged memory, and has `apply` follow it if it has changed.
    pub async fn refresh_memory(
        &self,
        vm: &str,
        vmm: &dyn Vmm,
        apply: impl FnOnce(&[Hotplugged]) -> Result<(), yagura_guest_ram::Error>,
    ) -> Result<(), Error> {
        let mut known = self.memory.lock().await;
        let now = vmm.hotplugged_memory().await.about(vm)?;
        if known.as_ref() != Some(&now) {
            *known = None;
            self.hotplugged_bytes.store(now.iter().map(|one| one.len).sum(), Relaxed);
            apply(&now).about(vm)?;
            *known = Some(now);
        }
        Ok(())
    }

    pub async fn refresh_devices(&self, vmm: &dyn Vmm, is_split: bool) -> yagura_vmm::Result<()> {
        let vcpus = vmm.vcpu_threads().await?;
        if *self.vcpus() != *vcpus {
            *lock(&self.vcpus) = vcpus.into();
        }
        let device = if is_split { vmm.vhost_user_device().await? } else { None };
        *lock(&self.unusable_device) = device.map(|device| {
            format!(
                "the device {device} cannot work while the VM is split. Run `yagura unsplit`, and \
                 attach the device again"
            )
        });
        Ok(())
    }

    pub fn hotplugged_bytes(&self) -> u64 {
        self.hotplugged_bytes.load(Relaxed)
    }

    pub fn unusable_device(&self) -> Option<String> {
        lock(&self.unusable_device).clone()
    }
}
