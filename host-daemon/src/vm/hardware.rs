//! Follows the memory, vCPUs and devices that are plugged into a running VM, or out of it.

use std::convert::Infallible;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use yagura_guest_ram::Hotplugged;

use super::Vm;
use crate::error::{About, Error};
use crate::lock;

/// A guest can cause QEMU's events, and must not keep the monitor busy with our questions.
const LEAST_INTERVAL: Duration = Duration::from_millis(50);
/// After a failure; and for a split VM, since QEMU has no event for a new PCI device.
const POLL_INTERVAL: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Hardware {
    /// What the VM's RAM has been told of, unless that failed. Locked while QEMU is asked.
    memory: tokio::sync::Mutex<Option<Vec<Hotplugged>>>,
    hotplugged_bytes: AtomicU64,
    vcpus: Mutex<Arc<[u32]>>,
    /// Of a split VM.
    unusable_device: Mutex<Option<String>>,
    changed: Notify,
}

impl Hardware {
    /// Has QEMU asked again soon.
    pub fn may_have_changed(&self) {
        self.changed.notify_one();
    }

    /// The id of each vCPU's thread, once QEMU has first answered. It is another `Arc` after each change.
    pub fn vcpus(&self) -> Arc<[u32]> {
        lock(&self.vcpus).clone()
    }

    pub fn hotplugged_bytes(&self) -> u64 {
        self.hotplugged_bytes.load(Relaxed)
    }

    pub fn unusable_device(&self) -> Option<String> {
        lock(&self.unusable_device).clone()
    }
}

impl Vm {
    /// Once this has succeeded, `ram` has all the memory that the guest had when it was called.
    pub async fn follow_memory(&self) -> Result<(), Error> {
        let mut known = self.hardware.memory.lock().await;
        let now = self.qmp.hotplugged_memory().await.about(self.name())?;
        if known.as_ref() != Some(&now) {
            *known = None;
            self.hardware.hotplugged_bytes.store(now.iter().map(|one| one.len).sum(), Relaxed);
            if !self.record().spec.is_opaque() {
                self.ram.set_hotplugged(self.process.pid(), &now).about(self.name())?;
            }
            *known = Some(now);
        }
        Ok(())
    }

    async fn follow_hardware(&self) -> Result<(), Error> {
        let vcpus = self.qmp.vcpus().await.about(self.name())?;
        if *self.hardware.vcpus() != *vcpus {
            *lock(&self.hardware.vcpus) = vcpus.into();
        }
        let device = match self.record().split {
            Some(_) => self.qmp.vhost_user_device().await.about(self.name())?,
            None => None,
        };
        let problem = device.map(|device| {
            format!(
                "its device {device} cannot work while the VM is split. Run `yagura unsplit`, and attach the device again"
            )
        });
        *lock(&self.hardware.unusable_device) = problem;
        self.follow_memory().await
    }
}

pub async fn follow(vm: &Vm) -> Infallible {
    loop {
        // libvirt lets nobody at the monitor of a domain that is arriving.
        if !vm.is_arriving() {
            let is_settled = vm.follow_hardware().await.is_ok() && vm.record().split.is_none();
            let interval = if is_settled { Duration::MAX } else { POLL_INTERVAL };
            let _ = timeout(interval, vm.hardware.changed.notified()).await;
        }
        sleep(LEAST_INTERVAL).await;
    }
}
