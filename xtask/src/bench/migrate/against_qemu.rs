//! Split migration against stock QEMU's migration: with a typical guest, a large guest, and a slow
//! network.

use std::fs::File;
use std::os::fd::AsFd;
use std::process::Command;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use yagura_testkit::{Lab, Run, build_client};

use super::stock::{Mode, StockMigration};
use super::{GUEST_OVERHEAD_MIB, MigrationGuest, half_of};
use crate::bench::Args;
use crate::bench::measurements::{Measurements, bytes_in};
use crate::bench::papers::Experiment;
use crate::bench::results::Target::{self, OursBelow, RatioAtMost};
use crate::bench::results::{MIB, MILLIS, Results, Row, Sample, median};

/// Yagura's default downtime target.
const DOWNTIME_MS: u64 = 50;
const ENCRYPTED: (&str, &str) = ("sealed", "--keep 50% --replicas 1");

const fn mode(channels: u32, tls: bool, anonymous: bool) -> Mode {
    Mode { channels, tls, anonymous }
}

const UNENCRYPTED: &[Mode] = &[mode(0, false, false), mode(2, false, false), mode(4, false, false)];
const TLS: &[Mode] = &[mode(0, true, false), mode(2, true, false)];
const ANONYMOUS: &[Mode] = &[mode(2, false, true), mode(4, false, true)];

struct Comparison<'a> {
    guest: MigrationGuest<'a>,
    /// In MiB.
    used: u64,
    freed: u64,
    /// Total times, and downtimes.
    times: [Measurements; 2],
}

impl<'a> Comparison<'a> {
    /// Of `touched` MiB of the guest's memory, half is in use and the rest was used and then freed.
    fn new(lab: &'a Lab, args: &Args, memory: u64, touched: u64, results: &mut Results) -> Self {
        build_client(lab.scratch());
        let (guest, used) =
            (MigrationGuest::boot(lab, "bench", args, memory), touched * 1066 / 2048);
        results.set_accel_from(&guest.vm);
        let freed = touched - used - GUEST_OVERHEAD_MIB.max(touched * GUEST_OVERHEAD_MIB / 2048);
        Self { guest, used, freed, times: Default::default() }
    }

    /// With `--keep 50%`, nearly all that is in use would fit the main host.
    fn half_of_used(&self) -> String {
        half_of(self.used) + " --replicas 1"
    }

    fn record(&mut self, name: &str, times: [f64; 2]) {
        self.times.iter_mut().zip(times).for_each(|(all, time)| all.push(name, time));
    }

    /// Our migration skips free pages and leaves QEMU's page tables empty, so the guest is refilled
    /// after each one.
    fn round(&mut self, ours: &[(&str, &str)], stock: &[Mode]) {
        self.guest.fill(self.used, self.freed);
        for &mode in stock {
            self.guest.warm_up();
            let times =
                StockMigration::start(&self.guest, mode.anonymous).precopy(mode, DOWNTIME_MS);
            self.record(&format!("{mode:?}"), times);
        }
        for (index, (name, options)) in ours.iter().enumerate() {
            if index > 0 {
                self.guest.fill(self.used, self.freed);
            }
            self.guest.warm_up();
            let [all, downtime, until_running] = self.guest.migrate(options);
            self.record(name, [all, downtime]);
            self.times[0].push(format!("{name}, until it runs"), until_running);
            self.guest.unsplit();
        }
    }

    /// Adds a row that compares with QEMU's best mode. `part` is 0 for total time and 1 for
    /// downtime.
    fn row<'s>(
        &self,
        results: &'s mut Results,
        name: &str,
        ours: &str,
        stock: &[Mode],
        part: usize,
    ) -> &'s mut Row {
        let times = stock.iter().map(|mode| &self.times[part][&format!("{mode:?}")]);
        let best = times.min_by(|a, b| median(a).total_cmp(&median(b))).unwrap();
        results.add(name, MILLIS, &Sample::pairs(&self.times[part][ours], best))
    }

    fn peak_memory(&self, lab: &Lab, name: &str, results: &mut Results) {
        let peak =
            |host| bytes_in(&format!("/proc/{}/status", lab.node_pid(host).unwrap()), "VmHWM:");
        let allowed = (self.guest.memory << 20) / 100 + (64 << 20);
        results
            .add(name, MIB, &[Sample::new(peak("a").max(peak("b")), allowed as f64)])
            .target(RatioAtMost(1.0));
    }
}

pub fn usual(args: &Args, results: &mut Results) {
    let (lab, memory) = (args.lab(), args.memory(2048, 640));
    let mut comparison = Comparison::new(&lab, args, memory, memory, results);
    let half_of_used = comparison.half_of_used();
    let ours = [
        ENCRYPTED,
        ("none", "--keep 50% --replicas 1 --protect none"),
        ("half of used", &half_of_used),
        ("replicated", "--keep 50%"),
        ("whole", ""),
    ];
    // A warm-up round for both sides, whose results are discarded.
    comparison.round(&ours[..1], args.pick(UNENCRYPTED, &UNENCRYPTED[..1]));
    comparison.times = Default::default();
    // Modes that are slow or have no target run in fewer rounds.
    let (rounds, fewer) = args.pick((5, 3), (2, 1));
    for round in 1..=rounds {
        eprintln!("measuring: round {round} of {rounds}");
        match round <= fewer {
            true => comparison.round(&ours, &[UNENCRYPTED, TLS, ANONYMOUS].concat()),
            false => comparison.round(&ours[..4], UNENCRYPTED),
        }
    }
    results.begin(Experiment::AgainstQemu);
    for (name, ours, stock, part, target) in [
        ("split, QEMU in the clear", "sealed", UNENCRYPTED, 0, RatioAtMost(0.6)),
        (
            "until it runs again, QEMU in the clear",
            "sealed, until it runs",
            UNENCRYPTED,
            0,
            Target::None,
        ),
        ("split, QEMU with TLS", "sealed", TLS, 0, RatioAtMost(0.15)),
        ("split, QEMU into huge pages", "sealed", ANONYMOUS, 0, Target::None),
        ("half of used, QEMU in the clear", "half of used", UNENCRYPTED, 0, RatioAtMost(0.6)),
        ("two copies, QEMU in the clear", "replicated", UNENCRYPTED, 0, RatioAtMost(0.6)),
        ("whole, QEMU in the clear", "whole", UNENCRYPTED, 0, Target::None),
        ("downtime", "sealed", UNENCRYPTED, 1, OursBelow(50.0)),
        ("downtime, QEMU's", "sealed", UNENCRYPTED, 1, RatioAtMost(0.5)),
    ] {
        comparison.row(results, name, ours, stock, part).target(target);
    }
    for mode in UNENCRYPTED {
        let name = format!("downtime, QEMU's with {} multifd channels", mode.channels);
        comparison.row(results, &name, "sealed", &[*mode], 1);
    }
    let samples = comparison.times[0].pairs("sealed", "none");
    results.add("sealed, --protect none", MILLIS, &samples).target(RatioAtMost(1.2));
    comparison.peak_memory(&lab, "daemon's peak memory", results);
}

pub fn large(args: &Args, results: &mut Results) {
    let (lab, memory) = (args.lab(), args.memory(10240, 10240));
    let mut comparison = Comparison::new(&lab, args, memory, args.pick(memory, 640), results);
    let (rounds, stock) = args.pick((3, UNENCRYPTED), (1, &UNENCRYPTED[1..2]));
    for round in 1..=rounds {
        eprintln!("measuring: round {round} of {rounds}");
        comparison.round(&[("sealed", &comparison.half_of_used())], stock);
    }
    results.begin(Experiment::Large);
    comparison.row(results, &format!("{memory} MiB: split, QEMU in the clear"), "sealed", stock, 0);
    comparison.row(results, &format!("{memory} MiB: downtime, QEMU's"), "sealed", stock, 1);
    comparison.peak_memory(&lab, &format!("{memory} MiB: daemon's peak memory"), results);
}

/// Moves this thread, and so its future children, into a new network namespace with only a
/// rate-limited loopback interface.
fn isolate(mbits: u64) {
    let script = format!(
        "ip link set lo up && tc qdisc add dev lo root tbf rate {mbits}mbit burst 256k latency 5ms && echo ready && exec cat"
    );
    let mut holder = Command::new("unshare").args(["--net", "sh", "-c", &script]).start();
    holder.expect("ready");
    let space = File::open(format!("/proc/{}/ns/net", holder.pid())).unwrap();
    move_into_link_name_space(space.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
}

pub fn slow_link(args: &Args, results: &mut Results) {
    // Boot once to download the kernel, while the network is still reachable.
    args.lab().up("first", &format!("--kernel {} --link none --no-proxy", args.kernel));
    isolate(args.bandwidth);
    let (lab, memory) = (args.lab(), args.memory(1024, 640));
    let mut comparison = Comparison::new(&lab, args, memory, memory, results);
    let (rounds, stock) = args.pick((3, &UNENCRYPTED[..2]), (1, &UNENCRYPTED[..1]));
    for round in 1..=rounds {
        eprintln!("measuring: round {round} of {rounds}");
        comparison.round(&[("sealed", &comparison.half_of_used())], stock);
    }
    results.begin(Experiment::SlowLink);
    comparison.row(
        results,
        &format!("{} Mbit/s: split, QEMU in the clear", args.bandwidth),
        "sealed",
        stock,
        0,
    );
    comparison.row(
        results,
        &format!("{} Mbit/s: downtime, QEMU's", args.bandwidth),
        "sealed",
        stock,
        1,
    );
}
