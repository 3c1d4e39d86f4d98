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

/// A guest can trigger QEMU's events, and must not be able to keep QEMU's monitor busy with the
/// resulting queries.
const MIN_INTERVAL: Duration = Duration::from_millis(50);
/// Used after a failure, and for a split VM, since QEMU has no event for a new PCI device.
const POLL_INTERVAL: Duration = Duration::from_secs(3);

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
                "the device {device} cannot work while the VM is split. Run `yagura \
                 unsplit`, and attach the device again"
            )
        });
        *lock(&self.hardware.unusable_device) = problem;
        self.follow_memory().await
    }
}

pub async fn follow(vm: &Vm) -> Infallible {
    loop {
        // libvirt allows no access to QEMU's monitor during an incoming migration.
        if !vm.is_incoming() {
            let is_settled = vm.follow_hardware().await.is_ok() && vm.record().split.is_none();
            let interval = if is_settled { Duration::MAX } else { POLL_INTERVAL };
            let _ = timeout(interval, vm.hardware.changed.notified()).await;
        }
        sleep(MIN_INTERVAL).await;
    }
}
