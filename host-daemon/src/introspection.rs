//! Runs introspection queries on a guest's memory, and converts the results to API types.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout, timeout_at};
use yagura_api::{Log, LogLine, Memory, Process, Thread};
use yagura_config::atomic::Durability;
use yagura_guest_ram::{GuestRam, PAGE};
use yagura_introspect::{Fault, GuestOs, PageClass, Result};
use yagura_qemu::accel::Accel;
use yagura_qemu::args::VmDir;

use crate::error::Error;
use crate::stored;
use crate::vm::Vm;

/// How many slices of RAM a picture has.
const SLICES: usize = 512;

/// By when a query that starts now must be done.
pub fn deadline() -> Instant {
    Instant::now() + Duration::from_secs(10)
}

/// A VM's operating system, found when first asked for and again after each reboot. It is locked
/// for the length of a query, so that a guest which drags queries out ties up one thread at most.
#[derive(Default)]
pub(crate) struct Introspector(Arc<Mutex<Option<Arc<dyn GuestOs>>>>);

impl Introspector {
    /// Runs a query. Finding the operating system and querying it share one deadline.
    pub async fn query<T: Send + 'static>(
        &self,
        vm: &Vm,
        query: impl FnOnce(&dyn GuestOs, Instant) -> Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        self.with(vm, |os, deadline| query(&*os, deadline)).await
    }

    /// The operating system that is running now, for callers that set their own deadlines.
    pub async fn os(&self, vm: &Vm) -> Result<Arc<dyn GuestOs>, Error> {
        self.with(vm, |os, _| Ok(os)).await
    }

    async fn with<T: Send + 'static>(
        &self,
        vm: &Vm,
        query: impl FnOnce(Arc<dyn GuestOs>, Instant) -> Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        vm.require_readable()?;
        // A read of a remote page has no deadline of its own, so its thread may be left to finish
        // alone.
        let deadline = deadline();
        let late = || Error::Introspect(vm.name().into(), Fault::Deadline.into());
        let answer = timeout_at(deadline.into(), self.run(vm, deadline, query)).await;
        answer.unwrap_or_else(|_| Err(late())).map_err(|error| {
            let problems =
                vm.paging.pager().map(|pager| pager.stores().problems()).unwrap_or_default();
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
        vm: &Vm,
        deadline: Instant,
        query: impl FnOnce(Arc<dyn GuestOs>, Instant) -> Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let failed = |error| Error::Introspect(vm.name().into(), error);
        let guard = self.0.clone().lock_owned().await;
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
pub(crate) struct KernelHint {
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
pub(crate) async fn runs_on_a_vcpu(
    vm: &Vm,
    os: &dyn GuestOs,
    cpus: usize,
) -> Result<bool, yagura_qemu::Error> {
    for _ in 0..20 {
        if vm.qmp.page_tables().await?.into_iter().take(cpus).any(|cr3| os.runs_on(cr3))
            || vm.record().accel == Accel::Kvm && vm.qmp.is_in_nested_guest().await
        {
            return Ok(true);
        }
        sleep(Duration::from_millis(5)).await;
    }
    Ok(false)
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

pub fn processes(vm: &str, os: &dyn GuestOs, deadline: Instant) -> Result<Vec<Process>> {
    let thread = |thread: &yagura_introspect::Thread| Thread {
        tid: thread.tid,
        state: thread.state.into(),
        name: text(&thread.name),
        cpu: thread.cpu,
        cpu_ns: thread.cpu_ns,
    };
    let process = |process: yagura_introspect::Process| Process {
        vm: vm.into(),
        pid: process.pid,
        ppid: process.ppid,
        uid: process.uid,
        state: process.state.into(),
        name: text(&process.name),
        cmdline: text(&process.cmdline),
        cpu_ns: process.cpu_ns,
        rss_bytes: process.rss_bytes,
        cgroup: text(&process.resource_group),
        start_ns: process.start_ns,
        threads: process.threads.iter().map(thread).collect(),
        held: false,
    };
    Ok(os.processes()?.list(deadline)?.into_iter().map(process).collect())
}

pub fn memory(os: &dyn GuestOs, deadline: Instant) -> Result<Memory> {
    let usage = os.page_usage()?;
    let per_slice = usage.page_count().div_ceil(SLICES as u64).max(1);
    let (mut slices, mut done) = (vec![[0; PageClass::ALL.len()]; SLICES], 0);
    usage.classify(deadline, &mut |run| {
        let end = done + run.pages;
        // Memory may have been hot-plugged since it was counted.
        slices.resize(slices.len().max(end.div_ceil(per_slice) as usize), Default::default());
        while done < end {
            let part = (per_slice - done % per_slice).min(end - done);
            slices[(done / per_slice) as usize][run.class as usize] += part;
            done += part;
        }
    })?;
    slices.truncate(done.div_ceil(per_slice) as usize);
    let [
        free_bytes,
        kernel_code_bytes,
        user_code_bytes,
        page_cache_bytes,
        anonymous_bytes,
        kernel_bytes,
    ] = PageClass::ALL.map(|class| slices.iter().map(|slice| slice[class as usize] * PAGE).sum());
    let commonest = |slice: &[u64; 6]| {
        ".KUcak".chars().zip(slice).max_by_key(|(_, pages)| **pages).map(|(letter, _)| letter)
    };
    Ok(Memory {
        total_bytes: done * PAGE,
        free_bytes,
        code_bytes: kernel_code_bytes + user_code_bytes,
        kernel_code_bytes,
        user_code_bytes,
        page_cache_bytes,
        anonymous_bytes,
        kernel_bytes,
        picture: slices.iter().filter_map(commonest).collect(),
        release: os.release().into(),
    })
}

pub fn log(os: &dyn GuestOs, deadline: Instant) -> Result<Log> {
    let line = |line: yagura_introspect::LogLine| LogLine {
        time_ns: line.time_ns,
        level: line.level.into(),
        text: text(&line.text),
    };
    Ok(Log { lines: os.log()?.lines(deadline)?.into_iter().map(line).collect() })
}
