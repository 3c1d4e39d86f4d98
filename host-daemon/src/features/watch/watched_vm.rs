//! The operations that a watcher may perform on a VM.

use std::cell::{Cell, RefCell};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use tokio::runtime::Handle;
use tokio::time::timeout;
use yagura_guest_ram::{GuestAddress, GuestRam};
use yagura_introspect::GuestOs;
use yagura_vmm::spec::HoldBy;
use yagura_vmm::{Accel, Freeze, Registers, RunState};
use yagura_watchdog::{Condition, Error, History, Machine, Pause, Result};

use crate::vm::instance::Vm;
use crate::vm::pause::PauseGuard;
use crate::vm::pause_journal::Reason;
use crate::vm::vcpu_times::VcpuTimes;

pub struct WatchedVm {
    vm: Arc<Vm>,
    runtime: Handle,
    vcpus: RefCell<VcpuTimes>,
    /// The time of QEMU's last stop, as of the previous check.
    last_stop: Cell<Option<SystemTime>>,
}

fn failed(error: impl ToString) -> Error {
    Error::Machine(error.to_string())
}

impl WatchedVm {
    pub fn new(vm: &Arc<Vm>) -> Self {
        Self {
            vm: vm.clone(),
            runtime: Handle::current(),
            vcpus: RefCell::default(),
            last_stop: Cell::new(None),
        }
    }

    /// The longest that a vCPU has waited since the last call.
    fn delay(&self) -> Duration {
        let mut vcpus = self.vcpus.borrow_mut();
        vcpus.read(&self.vm);
        vcpus.longest_wait
    }

    /// Keeps a migration from starting, and holds from pausing the VM. `None` if the VM is paused,
    /// migrating or inhibited.
    async fn try_lock_pauses(&self) -> Result<Option<PauseGuard<'_>>> {
        let (vm, guard) = (&self.vm, self.vm.pauses.lock().await);
        let is_ours = !vm.is_migrating()
            && vm.inhibitor.reason().is_none()
            && vm.vmm.state().await.map_err(failed)? == RunState::Running;
        Ok(is_ours.then_some(guard))
    }

    /// Freezes a VM that other programs can pause and copy. `None` if one of them is doing so now.
    fn freeze<'a>(&'a self, guard: PauseGuard<'a>) -> Result<Option<Box<dyn Pause + 'a>>> {
        const ATTEMPTS: usize = 20;
        let (vm, is_kvm) = (&self.vm, self.vm.record().accel == Accel::Kvm);
        let vcpus = self.runtime.block_on(vm.vmm.vcpu_threads()).map_err(failed)?;
        let may_be_nested = is_kvm && self.runtime.block_on(vm.vmm.runs_nested_guests());
        for _ in 0..ATTEMPTS {
            // QEMU's monitor does not answer during a freeze, so all queries come first.
            self.runtime.block_on(vm.follow_memory()).map_err(failed)?;
            let threads = vm.process.threads().map_err(failed)?;
            if self.runtime.block_on(vm.vmm.is_migrating()).map_err(failed)?
                || vm.inhibitor.reason().is_some()
            {
                return Ok(None);
            }
            let frozen = match is_kvm {
                true => vm.process.clone().freeze_with_registers(&vcpus).map_err(failed)?,
                // Such a VM is never repaired, so registers from a moment ago will do.
                false => {
                    let cpus = self.runtime.block_on(vm.vmm.registers()).map_err(failed)?;
                    Some((vm.process.clone().freeze(&vcpus).map_err(failed)?, cpus))
                }
            };
            // A new thread may be that of a migration, which would miss a repair.
            let is_alone = vm.process.threads().map_err(failed)?.is_subset(&threads);
            if let Some((_freeze, cpus)) = frozen.filter(|_| is_alone) {
                return Ok(Some(Box::new(Frozen { cpus, may_be_nested, _freeze, _guard: guard })));
            }
        }
        Ok(None)
    }
}

impl Machine for WatchedVm {
    fn name(&self) -> &str {
        self.vm.name()
    }

    fn folder(&self) -> &Path {
        &self.vm.dir.0
    }

    fn ram(&self) -> Arc<GuestRam> {
        self.vm.ram.with_hotplugged()
    }

    fn resets(&self) -> u64 {
        self.vm.resets()
    }

    fn os(&self) -> Result<Arc<dyn GuestOs>> {
        self.runtime.block_on(self.vm.introspector.os()).map_err(|error| match error {
            crate::host::error::Error::Introspect(_, error) => error.into(),
            error => failed(error),
        })
    }

    fn condition(&self) -> Condition {
        let (vm, stats) = (&self.vm, self.vm.pager().map(|pager| pager.stats()));
        let state = async {
            let _pause_guard = vm.pauses.lock().await;
            vm.vmm.state().await
        };
        let excuse = match stats.as_ref().and_then(|stats| stats.stall.clone()) {
            _ if vm.is_migrating() => Some("the VM is migrating".into()),
            _ if vm.inhibitor.reason().is_some() => vm.inhibitor.reason().map(Into::into),
            Some(stall) => Some(format!("the VM is stalled on a page: {stall}")),
            None => match self
                .runtime
                .block_on(async { timeout(Duration::from_secs(2), state).await })
            {
                Ok(Ok(state)) => (state != RunState::Running).then(|| format!("the VM is {state}")),
                _ => Some("QEMU does not answer".into()),
            },
        };
        let (delay, has_stopped) = (
            excuse.is_none().then(|| self.delay()),
            self.last_stop.replace(vm.vmm.last_stop()) != vm.vmm.last_stop(),
        );
        // Holds pause it for a millisecond, and may do so in every period.
        let is_unsure = has_stopped && vm.record().spec.hold != HoldBy::Memory
            || stats.is_some_and(|stats| stats.is_busy);
        excuse.map_or(Condition::Running(delay.filter(|_| !is_unsure)), Condition::Unavailable)
    }

    fn instruction_pointers(&self) -> Result<Vec<u64>> {
        let cpus = self.runtime.block_on(self.vm.vmm.registers()).map_err(failed)?;
        Ok(cpus.into_iter().map(|(_, at)| at).collect())
    }

    fn pause(&self) -> Result<Option<Box<dyn Pause + '_>>> {
        let vm = &self.vm;
        let Some(mut guard) = self.runtime.block_on(self.try_lock_pauses())? else {
            return Ok(None);
        };
        if vm.record().adopted.is_some() {
            return self.freeze(guard);
        }
        if !self.runtime.block_on(guard.pause(Reason::Watch)).map_err(failed)? {
            return Ok(None);
        }
        let mut paused = Paused { watched: self, cpus: Vec::new(), guard };
        paused.cpus = self.runtime.block_on(vm.vmm.registers()).map_err(failed)?;
        self.runtime.block_on(vm.follow_memory()).map_err(failed)?;
        Ok(Some(Box::new(paused)))
    }

    fn reboot(&self) -> Result<()> {
        let (vm, resets) = (&self.vm, self.vm.resets());
        let guard = self
            .runtime
            .block_on(self.try_lock_pauses())?
            .ok_or_else(|| failed("the VM is paused or migrating"))?;
        self.runtime.block_on(vm.vmm.request_reset()).map_err(failed)?;
        drop(guard);
        // A tool that maps guest memory must unmap it first.
        let deadline = Instant::now() + 3 * vm.config.release_timeout.get().0;
        while vm.resets() == resets && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }

    fn save_history(&self, history: &History) {
        if let Err(error) = super::files::save(&self.vm.dir, history) {
            tracing::warn!(%error, "cannot save the watch's findings. Check the free space in `state_dir`");
        }
    }
}

struct Frozen<'a> {
    cpus: Vec<Registers>,
    may_be_nested: bool,
    _freeze: Freeze,
    _guard: PauseGuard<'a>,
}

impl Pause for Frozen<'_> {
    fn cpus(&self) -> &[Registers] {
        &self.cpus
    }

    fn is_in_nested_guest(&self) -> bool {
        self.may_be_nested
    }

    /// Unlike an emulator, KVM need not be told of modified code.
    fn notify_code_written(&self, _: GuestAddress, _: &[u8]) -> Result<()> {
        Ok(())
    }
}

struct Paused<'a> {
    watched: &'a WatchedVm,
    cpus: Vec<Registers>,
    guard: PauseGuard<'a>,
}

impl Pause for Paused<'_> {
    fn cpus(&self) -> &[Registers] {
        &self.cpus
    }

    fn is_in_nested_guest(&self) -> bool {
        self.watched.runtime.block_on(self.watched.vm.vmm.is_in_nested_guest())
    }

    fn notify_code_written(&self, address: GuestAddress, bytes: &[u8]) -> Result<()> {
        let WatchedVm { vm, runtime, .. } = self.watched;
        match vm.record().accel == Accel::Kvm
            || runtime.block_on(vm.vmm.write_as_device(address, bytes))
        {
            true => Ok(()),
            false => Err(failed(
                "cannot tell QEMU that code was repaired, so it may keep running the old code. \
                 Reboot the guest to be sure",
            )),
        }
    }
}

impl Drop for Paused<'_> {
    fn drop(&mut self) {
        let WatchedVm { vm, runtime, last_stop, .. } = self.watched;
        last_stop.set(vm.vmm.last_stop());
        if let Err(error) = runtime.block_on(self.guard.resume()) {
            tracing::error!(vm = vm.name(), %error, "cannot resume the VM after the watch paused it; retrying");
        }
    }
}
