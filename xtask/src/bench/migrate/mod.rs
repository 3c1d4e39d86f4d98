//! Split migration, and the paging after it.

pub mod against_qemu;
mod comparison;
pub mod domain;
pub mod paging;
pub mod protect;
mod stock;
mod workload;

use std::fs::File;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::Command;

use memmap2::{Advice, MmapMut};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use yagura_testkit::{Guest, Lab, Monitor, Run};

use super::Args;
use super::measurements::{bytes_in, last_number, timed};

/// The memory that a small guest's kernel and files use, plus a margin.
const GUEST_OVERHEAD_MIB: u64 = 182;

/// A guest that both Yagura and stock QEMU can migrate. It includes `client`, which must already be
/// built in the lab's scratch directory.
struct MigrationGuest<'a> {
    vm: Guest<'a>,
    /// In MiB.
    memory: u64,
    /// A second monitor's socket.
    monitor: PathBuf,
}

impl<'a> MigrationGuest<'a> {
    fn boot(lab: &'a Lab, name: &str, args: &Args, memory: u64) -> Self {
        Self::boot_with(lab, name, args, memory, ["", ""])
    }

    /// With more options for the lab, and more for QEMU.
    fn boot_with(lab: &'a Lab, name: &str, args: &Args, memory: u64, more: [&str; 2]) -> Self {
        let (client, monitor) = (lab.scratch().join("client"), lab.scratch().join(name));
        // The two hosts and the stores share one tmpfs, which is too small to reserve a large
        // guest's memory for each.
        let overcommit = if memory > 2048 { "--overcommit" } else { "" };
        // Use a serial link: QEMU's own migration does not support vhost-user vsock either.
        let options = format!(
            "--kernel {} --memory {memory}M --link serial --with {} {overcommit} {} -- -qmp unix:{},server=on,wait=off {}",
            args.kernel,
            client.display(),
            more[0],
            monitor.display(),
            more[1]
        );
        Self { vm: lab.up(name, &options), memory, monitor }
    }

    fn monitor(&self) -> Monitor {
        Monitor::connect(&self.monitor)
    }

    /// Runs a script that may take long in a large guest, and returns its output.
    fn run(&self, script: &str) -> String {
        let timeout = yagura_testkit::TIMEOUT * (1 + self.memory as u32 / 4096);
        let (status, output, errors) = self.vm.sh(script).start().finish_within(timeout);
        assert!(status.success(), "`{script}` failed in the guest: {errors}");
        output
    }

    fn clear(&self) {
        self.run("killall -q client; while pidof client; do sleep 0.1; done; rm -f /tmp/sweep");
    }

    /// Makes the guest keep `used` MiB of random data, and use and then free another `freed` MiB.
    fn fill(&self, used: u64, freed: u64) {
        self.clear();
        self.run(&format!("client keep {used} /tmp/sweep"));
        self.spend(freed);
    }

    /// Our migration leaves the free pages behind, so they must be used again before the next one.
    fn spend(&self, mib: u64) {
        if mib > 0 {
            self.run(&format!("client spend {mib}"));
        }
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

    /// Migrates a split guest once more. Unlike `yagura unsplit`, that gives it the RAM file of a new VM.
    fn make_whole(&self) {
        self.vm.migrate("");
    }
}

/// Of `touched` MiB of a guest's memory, how many are in use, and how many were used and then freed.
fn standard_use(touched: u64) -> (u64, u64) {
    let used = touched * 1066 / 2048;
    (used, touched - used - GUEST_OVERHEAD_MIB.max(touched * GUEST_OVERHEAD_MIB / 2048))
}

/// The `--keep` option that sends half of the used memory to stores.
fn half_of(used: u64) -> String {
    format!("--keep {}M", (used + 102) / 2)
}

/// Moves this thread, and so its future children, into a new network namespace with only a loopback
/// interface, whose rate may be limited. TCP there uses CUBIC, since a host's BBR would slow QEMU down.
fn isolate(args: &Args, mbits: Option<u64>) {
    // Boot once to download the kernel, while the network is still reachable.
    args.lab().up("first", &format!("--kernel {} --link none --no-proxy", args.kernel));
    let limit =
        |mbits| format!("tc qdisc add dev lo root tbf rate {mbits}mbit burst 256k latency 5ms");
    let script = format!(
        "set -e; ip link set lo up; {}
        for to in 127.0.0.1 127.0.0.0/8; do
            ip route replace table local local $to dev lo src 127.0.0.1 congctl cubic
        done; echo ready; exec cat",
        mbits.map(limit).unwrap_or_default()
    );
    let mut holder = Command::new("unshare").args(["--net", "sh", "-c", &script]).start();
    holder.expect("ready");
    let space = File::open(format!("/proc/{}/ns/net", holder.pid())).unwrap();
    move_into_link_name_space(space.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
}

/// On a virtualized host, memory that has been free for a while costs several times as much to
/// touch. So before every run, ours or QEMU's, this touches more memory than the run needs,
/// which is `memory` MiB.
pub fn warm_up(memory: u64) {
    let room = bytes_in("/proc/meminfo", "MemAvailable:") * 0.85;
    let map = MmapMut::map_anon((memory << 21).min(room as u64) as usize).unwrap();
    map.advise(Advice::HugePage).and(map.advise(Advice::PopulateWrite)).unwrap();
}
