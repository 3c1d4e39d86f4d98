//! Split migration, and the paging after it.

pub mod against_qemu;
pub mod domain;
pub mod paging;
pub mod protect;
mod stock;

use std::path::PathBuf;

use rustix::fs::FallocateFlags;
use yagura_testkit::{Guest, Lab, Run};

use super::Args;
use super::measurements::{bytes_in, last_number, timed};

/// The memory that a small guest's kernel and files use, plus a margin.
const GUEST_OVERHEAD_MIB: u64 = 182;

/// A guest that both Yagura and stock QEMU can migrate. It includes `client`, which must already be
/// built in the lab's scratch directory.
struct MigrationGuest<'a> {
    vm: Guest<'a>,
    name: &'static str,
    /// In MiB.
    memory: u64,
    /// A second monitor's socket.
    monitor: PathBuf,
}

impl<'a> MigrationGuest<'a> {
    fn boot(lab: &'a Lab, name: &'static str, args: &Args, memory: u64) -> Self {
        let (client, monitor) = (lab.scratch().join("client"), lab.scratch().join(name));
        // The two hosts and the stores share one tmpfs, which is too small to reserve a large
        // guest's memory for each.
        let overcommit = if memory > 2048 { "--overcommit" } else { "" };
        // Use a serial link: QEMU's own migration does not support vhost-user vsock either.
        let options = format!(
            "--kernel {} --memory {memory}M --link serial --with {} {overcommit} -- -qmp unix:{},server=on,wait=off",
            args.kernel,
            client.display(),
            monitor.display()
        );
        Self { vm: lab.up(name, &options), name, memory, monitor }
    }

    /// Makes the guest keep `used` MiB of random data, and use and then free another `freed` MiB.
    fn fill(&self, used: u64, freed: u64) {
        let clear = "killall -q client; while pidof client; do sleep 0.1; done; rm -f /tmp/sweep";
        let spend = if freed > 0 { format!("client spend {freed}") } else { "true".into() };
        let script = format!("{clear}; client keep {used} /tmp/sweep && {spend}");
        let timeout = yagura_testkit::TIMEOUT * (1 + self.memory as u32 / 4096);
        let (status, _, errors) = self.vm.sh(&script).start().finish_within(timeout);
        assert!(status.success(), "cannot fill the guest: {errors}");
    }

    /// The seconds that the guest takes to change each page that is in use.
    fn sweep(&self) -> f64 {
        last_number(&self.vm.sh("cat /tmp/sweep").ok())
    }

    fn warm_up(&self) {
        warm_up(self.memory);
    }

    /// Returns, in seconds, the total time, the downtime, and the time until the guest ran again.
    fn migrate(&self, options: &str) -> [f64; 3] {
        let (report, seconds) = timed(|| self.vm.migrate(options));
        let of = |key: &str| report[key].as_f64().unwrap() / 1e3;
        [seconds, of("downtime_ms"), of("total_ms")]
    }

    fn unsplit(&self) {
        self.vm.yagura(&format!("unsplit {}", self.name)).ok();
    }
}

/// The `--keep` option that sends half of the used memory to stores.
fn half_of(used: u64) -> String {
    format!("--keep {}M", (used + 102) / 2)
}

/// On a virtualized host, memory that has been free for a while costs several times as much to
/// touch. So before every run, ours or QEMU's, this touches more memory than the run needs,
/// which is `memory` MiB.
fn warm_up(memory: u64) {
    let room = bytes_in("/proc/meminfo", "MemAvailable:") * 0.85;
    let (file, wanted) = (tempfile::tempfile_in("/dev/shm").unwrap(), (memory << 20) / 2 * 3);
    // Ignore failure: a tmpfs that is too small just stays cold.
    let _ = rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, wanted.min(room as u64));
}
