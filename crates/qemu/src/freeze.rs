//! Stopping a guest for a moment by ptrace, so that neither QEMU nor libvirt knows of it.
//!
//! A pause through the monitor cannot be told apart from another program's simultaneous pause, which
//! resuming would undo. A monitor command that arrives during a freeze waits until the freeze ends. If
//! this process dies, the kernel ends the freeze.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::sys::ptrace;
use nix::sys::wait::WaitStatus;
use nix::unistd::Pid;
use yagura_guest_ram::GuestAddress;
use yagura_vmm::Registers;

use crate::Process;
use crate::trace::{next_stop, seize};

/// How long a thread has to stop. One that waits for a disk or a remote page may not stop in time.
const TIMEOUT: Duration = Duration::from_secs(2);

/// Offsets in `struct kvm_run`: the flags that have KVM copy a vCPU's registers there whenever it leaves
/// `KVM_RUN`, which QEMU does not use, and two of those registers.
const VALID_REGS: u64 = 288;
const REGS_AND_SREGS: u64 = 0b11;
const RIP: u64 = 304 + 128;
const CR3: u64 = 304 + 144 + 240;
/// A non-canonical address, so never a real instruction pointer.
const UNSET: u64 = 1 << 63;

/// Keeps QEMU's main thread and its vCPUs stopped until it is dropped.
pub struct Freeze {
    end: Option<mpsc::Sender<()>>,
    tracer: Option<JoinHandle<()>>,
}

impl Freeze {
    pub fn new(qemu: &Arc<Process>, vcpus: &[u32]) -> io::Result<Self> {
        let threads = BTreeSet::from_iter(
            vcpus.iter().chain([&qemu.pid()]).map(|&id| Pid::from_raw(id as i32)),
        );
        let ((end, has_ended), (report, outcome), qemu) =
            (mpsc::channel(), mpsc::channel(), qemu.clone());
        // The kernel detaches from any thread that has not stopped by the time this one exits.
        let trace = move || {
            let (_tracer, mut stops) = (qemu.lock_tracer(), Vec::new());
            let deadline = Instant::now() + TIMEOUT;
            let stopped = threads.iter().try_for_each(|&thread| seize(thread)).and_then(|()| {
                threads.iter().try_for_each(|&thread| {
                    next_stop(thread, deadline).map(|stop| stops.push((thread, stop)))
                })
            });
            let _ = (report.send(stopped), has_ended.recv());
            for (thread, stop) in stops {
                let signal =
                    if let WaitStatus::Stopped(_, signal) = stop { Some(signal) } else { None };
                let _ = ptrace::detach(thread, signal);
            }
        };
        let tracer = thread::Builder::new().name("tracer".into()).spawn(trace)?;
        let freeze = Self { end: Some(end), tracer: Some(tracer) };
        outcome.recv().map_err(io::Error::other)?.map(|()| freeze)
    }

    /// Under KVM: also gives each vCPU's registers, unless one was not running guest code.
    pub fn with_registers(
        qemu: &Arc<Process>,
        vcpus: &[u32],
    ) -> io::Result<Option<(Self, Vec<Registers>)>> {
        let (areas, path) = (qemu.vcpu_areas()?, format!("/proc/{}/mem", qemu.pid()));
        let memory = File::options().read(true).write(true).open(path)?;
        let set = |offset, value: u64| {
            areas
                .iter()
                .try_for_each(|area| memory.write_all_at(&value.to_ne_bytes(), area + offset))
        };
        let get = |address| {
            let mut word = [0; 8];
            memory.read_exact_at(&mut word, address).map(|()| u64::from_ne_bytes(word))
        };
        set(RIP, UNSET).and_then(|()| set(VALID_REGS, REGS_AND_SREGS))?;
        let freeze = Self::new(qemu, vcpus);
        let freeze = set(VALID_REGS, 0).and(freeze)?;
        let cpus = areas.iter().map(|area| Ok((GuestAddress(get(area + CR3)?), get(area + RIP)?)));
        let cpus = cpus.collect::<io::Result<Vec<_>>>()?;
        let is_all = cpus.len() == vcpus.len() && cpus.iter().all(|&(_, at)| at != UNSET);
        Ok(is_all.then_some((freeze, cpus)))
    }
}

impl Drop for Freeze {
    fn drop(&mut self) {
        self.end = None;
        self.tracer.take().map(JoinHandle::join);
    }
}

impl Process {
    pub fn threads(&self) -> io::Result<BTreeSet<u32>> {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.pid()))?.flatten();
        Ok(tasks.filter_map(|task| task.file_name().to_str()?.parse().ok()).collect())
    }

    /// The address of each vCPU's `struct kvm_run`, in the order of their ids.
    fn vcpu_areas(&self) -> io::Result<Vec<u64>> {
        let maps = fs::read(format!("/proc/{}/maps", self.pid()))?;
        let area = |line: &str| {
            let id: u32 = line.split_once(" anon_inode:kvm-vcpu:")?.1.parse().ok()?;
            let is_start = u64::from_str_radix(line.split(' ').nth(2)?, 16) == Ok(0);
            Some((id, u64::from_str_radix(line.split('-').next()?, 16).ok().filter(|_| is_start)?))
        };
        Ok(BTreeMap::from_iter(String::from_utf8_lossy(&maps).lines().filter_map(area))
            .into_values()
            .collect())
    }
}
