//! How long a VM's vCPUs have run and have waited for a CPU, by the host's scheduler.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use yagura_scheduler::HostTime;

use crate::vm::machine::Machine;

struct Thread {
    id: u32,
    schedstat: File,
    last: HostTime,
}

/// Follows vCPUs as they come and go. Each counts from when it is first seen, and the sums never
/// fall.
#[derive(Default)]
pub struct VcpuTimes {
    vcpus: Arc<[u32]>,
    threads: Vec<Thread>,
    total: HostTime,
    /// The longest that one vCPU waited between the last two readings.
    pub longest_wait: Duration,
}

fn read(schedstat: &File) -> Option<HostTime> {
    let mut text = [0; 64];
    let len = schedstat.read_at(&mut text, 0).ok()?;
    let mut numbers = str::from_utf8(&text[..len]).ok()?.split(' ').map(|word| word.parse().ok());
    Some(HostTime { running_ns: numbers.next()??, waiting_ns: numbers.next()?? })
}

impl VcpuTimes {
    /// The sums over all vCPUs.
    pub fn read(&mut self, vm: &Machine) -> HostTime {
        let vcpus = vm.hardware.vcpus();
        if !Arc::ptr_eq(&vcpus, &self.vcpus) {
            self.threads.retain(|thread| vcpus.contains(&thread.id));
            for &id in &*vcpus {
                // An emulator may run all of them on one thread.
                if self.threads.iter().all(|thread| thread.id != id)
                    && let Ok(schedstat) =
                        File::open(format!("/proc/{}/task/{id}/schedstat", vm.process.pid()))
                {
                    self.threads.extend(read(&schedstat).map(|last| Thread {
                        id,
                        schedstat,
                        last,
                    }));
                }
            }
            self.vcpus = vcpus;
        }
        self.longest_wait = Duration::ZERO;
        for Thread { schedstat, last, .. } in &mut self.threads {
            let now = read(schedstat).unwrap_or(*last);
            let waited = now.waiting_ns.saturating_sub(last.waiting_ns);
            self.total.running_ns += now.running_ns.saturating_sub(last.running_ns);
            self.total.waiting_ns += waited;
            (self.longest_wait, *last) = (self.longest_wait.max(Duration::from_nanos(waited)), now);
        }
        self.total
    }
}
