//! Runs introspection queries on a guest's memory.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout, timeout_at};
use yagura_config::atomic::Durability;
use yagura_guest_ram::GuestRam;
use yagura_introspect::{Fault, GuestOs, Result};
use yagura_vmm::{Accel, VmDir};

use crate::host::error::Error;
use crate::host::stored;
use crate::vm::machine::Machine;

/// By when a query that starts now must be done.
pub fn deadline() -> Instant {
    Instant::now() + Duration::from_secs(10)
}

/// A VM's operating system, found when first asked for and again after each reboot. It is locked
/// for the length of a query, so that a guest which drags queries out ties up one thread at most.
pub struct Introspector {
    machine: Arc<Machine>,
    os: Arc<Mutex<Option<Arc<dyn GuestOs>>>>,
}

impl Introspector {
    pub fn new(machine: Arc<Machine>) -> Self {
        Self { machine, os: Arc::default() }
    }

    /// Runs a query. Finding the operating system and querying it share one deadline.
    pub async fn query<T: Send + 'static>(
        &self,
        query: impl FnOnce(&dyn GuestOs, Instant) -> Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        self.with(|os, deadline| query(&*os, deadline)).await
    }

    /// The operating system that is running now, for callers that set their own deadlines.
    pub async fn os(&self) -> Result<Arc<dyn GuestOs>, Error> {
        self.with(|os, _| Ok(os)).await
    }

    async fn with<T: Send + 'static>(
        &self,
        query: impl FnOnce(Arc<dyn GuestOs>, Instant) -> Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let vm = &self.machine;
        vm.require_readable()?;
        // A read of a remote page has no deadline of its own, so its thread may be left to finish
        // alone.
        let deadline = deadline();
        let late = || Error::Introspect(vm.name().into(), Fault::Deadline.into());
        let answer = timeout_at(deadline.into(), self.run(deadline, query)).await;
        answer.unwrap_or_else(|_| Err(late())).map_err(|error| {
            let problems = vm.pager().map(|pager| pager.stores().problems()).unwrap_or_default();
            match error {
                Error::Introspect(..) if !problems.is_empty() => {
                    Error::StoreFailure { cause: error.into(), problems: problems.join("; ") }
                }
                error => error,
            }
        })
    }

    async fn run<T: Send + 'static>(
        &self,
        deadline: Instant,
        query: impl FnOnce(Arc<dyn GuestOs>, Instant) -> Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let vm = &self.machine;
        let failed = |error| Error::Introspect(vm.name().into(), error);
        let guard = self.os.clone().lock_owned().await;
        // The event for memory that was just hot-plugged may not have arrived. If QEMU does not
        // answer, use the known layout.
        let _ = timeout(Duration::from_secs(1), vm.follow_memory()).await;
        let (mut known, ram) = (guard, vm.ram.clone());
        let dir = vm.dir.clone();
        let find = move || {
            let os = match known.take().filter(|os| os.is_current()) {
                Some(os) => os,
                None => discover(&dir, &ram, deadline)?,
            };
            Ok((known.insert(os).clone(), known))
        };
        let (os, guard) = spawn_blocking(find).await?.map_err(failed)?;
        // If QEMU does not answer, trust what was found in memory.
        if let Ok(Ok(false)) =
            timeout(Duration::from_secs(1), runs_on_a_vcpu(vm, &*os, usize::MAX)).await
        {
            return Err(failed(yagura_introspect::Error::NoKernel));
        }
        let answer = spawn_blocking(move || (query(os, deadline), guard));
        answer.await?.0.map_err(failed)
    }
}

/// Where the kernel was last found. Without it, a restarted daemon or a migration's destination
/// would search a split VM's remote memory, and might not finish before the deadline.
#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
pub struct KernelHint {
    pub offset: u64,
}

impl KernelHint {
    const FORMAT: u32 = 1;

    fn path(dir: &VmDir) -> PathBuf {
        dir.0.join("kernel.json")
    }

    pub fn load(dir: &VmDir) -> Option<Self> {
        stored::load(&Self::path(dir), Self::FORMAT).ok()
    }

    pub fn save(self, dir: &VmDir) {
        if let Err(error) = stored::save(&Self::path(dir), Self::FORMAT, &self, Durability::Process)
        {
            tracing::warn!(%error, "cannot save the location of the guest's kernel, so the next daemon must search for it");
        }
    }
}

fn discover(dir: &VmDir, ram: &Arc<GuestRam>, deadline: Instant) -> Result<Arc<dyn GuestOs>> {
    let saved = KernelHint::load(dir);
    let os = yagura_introspect::discover(ram, saved.map(|hint| hint.offset), deadline)?;
    let found = KernelHint { offset: os.hint() };
    if saved != Some(found) {
        found.save(dir);
    }
    Ok(os)
}

/// Whether one of the first `cpus` vCPUs runs `os`. It samples several times, since the process
/// that a vCPU was running may have exited. A vCPU in a nested guest does not show its own page
/// tables, but counts too, since firmware runs no nested guests.
pub async fn runs_on_a_vcpu(
    vm: &Machine,
    os: &dyn GuestOs,
    cpus: usize,
) -> yagura_vmm::Result<bool> {
    for _ in 0..20 {
        if vm.vmm.registers().await?.into_iter().take(cpus).any(|(cr3, _)| os.runs_on(cr3))
            || vm.record().accel == Accel::Kvm && vm.vmm.is_in_nested_guest().await
        {
            return Ok(true);
        }
        sleep(Duration::from_millis(5)).await;
    }
    Ok(false)
}
