//! Page faults against a bare fault and round trip and against QEMU's post-copy, a split guest's
//! throughput, and Valkey as the store.

use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use yagura_testkit::{Lab, Redis, Run, build_client};

use super::stock::{Qemu, copy_the_rest};
use super::workload::Workload;
use super::{GUEST_OVERHEAD_MIB, MigrationGuest, half_of};
use crate::bench::Args;
use crate::bench::measurements::{Measurements, in_turn};
use crate::bench::papers::Experiment;
use crate::bench::results::Target::{RatioAtLeast, RatioAtMost};
use crate::bench::results::{MICROS, MILLIS, Results, Sample, THOUSANDS};

/// QEMU's post-copy modes: with and without a preempt channel, and with the background copy
/// throttled or not.
const POSTCOPY: [[&str; 2]; 2] = [["plain, throttled", "plain"], ["preempt, throttled", "preempt"]];

pub fn run(args: &Args, results: &mut Results) {
    let (lab, memory) = (args.lab(), args.memory(1024, 640));
    build_client(lab.scratch());
    let guest = MigrationGuest::boot(&lab, "bench", args, memory);
    results.set_accel_from(&guest.vm);
    faults(args, &lab, &guest, results);
    working_set(args, &guest, results);
    guest.vm.yagura("vm stop bench --force").ok();

    let measure = |_| {
        let identity = lab.dir().join("a/identity.pem");
        let times = Measurements::of(args.measure("page-in").arg(lab.address("s1")).arg(identity));
        Sample::new(times["page-in"][0], times["fault"][0] + times["round trip"][0])
    };
    let samples: Vec<_> = (0..args.pick(5, 1)).map(measure).collect();
    (results.begin(Experiment::Faults))
        .add("page-in, against a bare fault plus a round trip", MICROS, &samples)
        .mark_derived()
        .target(RatioAtMost(1.3));
}

fn faults(args: &Args, lab: &Lab, ours: &MigrationGuest, results: &mut Results) {
    let (used, rounds) = ((ours.memory - GUEST_OVERHEAD_MIB) * 2 / 3, args.pick(5, 1));
    ours.fill(used, 0);
    let valkey = Redis::start_valkey(lab, 7100, "--maxmemory-policy noeviction");
    let mut times = Measurements::default();
    let fault = |qemu: u32, ram: &Path| {
        Measurements::of(args.measure("faults").arg(qemu.to_string()).arg(ram))["fault"][0]
    };
    for round in 0..rounds {
        eprintln!("measuring: round {} of {rounds}", round + 1);
        for (name, store) in in_turn(round, &[("own", "s1"), ("valkey", &valkey.address())]) {
            ours.sweep();
            ours.warm_up();
            let options = format!("{} --replicas 1 --store {store}", half_of(used));
            times.push(format!("{name} split"), ours.migrate(&options)[0]);
            times.push(format!("{name} fault"), fault(ours.vm.qemu_pid(), &ours.vm.ram_file()));
            times.push(format!("{name} sweep"), ours.sweep());
            ours.make_whole();
        }
        for (preempt, [quiet, busy]) in [false, true].into_iter().zip(POSTCOPY) {
            let guest = MigrationGuest::boot(lab, "spent", args, ours.memory);
            guest.fill(used, 0);
            guest.warm_up();
            let (target, mut source) = Qemu::postcopy(&guest, preempt);
            times.push(quiet, fault(target.process.pid(), &target.ram_file()));
            copy_the_rest(&mut source);
            times.push(busy, fault(target.process.pid(), &target.ram_file()));
            drop(target);
            lab.yagura("vm stop spent --force").ok();
        }
    }
    for mode in POSTCOPY.as_flattened() {
        let name = format!("a fault in QEMU, against post-copy: {mode}");
        results.begin(Experiment::Faults).add(name, MICROS, &times.pairs("own fault", mode));
    }
    for (name, part, unit) in [
        ("split", "split", MILLIS),
        ("a fault in QEMU", "fault", MICROS),
        ("workload", "sweep", MILLIS),
    ] {
        let samples = times.pairs(&format!("valkey {part}"), &format!("own {part}"));
        let row = results.begin(Experiment::Valkey).add(format!("Valkey: {name}"), unit, &samples);
        row.target(RatioAtMost(1.5));
    }
}

/// The guest keeps half of what it has in use, and its working set is half of that.
fn working_set(args: &Args, guest: &MigrationGuest, results: &mut Results) {
    const SETTLING: Duration = Duration::from_secs(2);
    let (used, mut rates) = (guest.memory - GUEST_OVERHEAD_MIB - 32, Measurements::default());
    let workload = Workload::start(guest, used, used / 4, 25);
    for _ in 0..args.pick(9, 1) {
        for (name, options) in [("split", half_of(used)), ("whole", String::new())] {
            guest.warm_up();
            guest.migrate(&options);
            sleep(SETTLING);
            rates.push(name, workload.rate(&mut guest.monitor(), SETTLING));
        }
    }
    (results.begin(Experiment::WorkingSet))
        .add("a skewed working set, split against whole", THOUSANDS, &rates.pairs("split", "whole"))
        .target(RatioAtLeast(0.95));
}
