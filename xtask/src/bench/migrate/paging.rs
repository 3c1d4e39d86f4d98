//! A page fault against its bare parts and against QEMU's post-copy, and Redis as the store.

use std::path::Path;

use yagura_testkit::{Redis, Run, build_client};

use super::stock::Twin;
use super::{Mover, OWN, half_of};
use crate::bench::Args;
use crate::bench::figures::Figures;
use crate::bench::papers::Experiment;
use crate::bench::sheet::{MICROS, MILLIS, Sample, Sheet, Target};

/// QEMU's, with and without a channel for faults, and with its background copy throttled or not.
const POSTCOPY: [[&str; 2]; 2] = [["plain, throttled", "plain"], ["preempt, throttled", "preempt"]];

pub fn run(args: &Args, sheet: &mut Sheet) {
    let (lab, memory, rounds) = (args.lab(), args.memory(1024, 640), args.pick(5, 1));
    let used = (memory - OWN) * 2 / 3;
    build_client(lab.scratch());
    let ours = Mover::boot(&lab, "bench", args, memory);
    sheet.on(&ours.vm);
    ours.fill(used, 0);
    let redis = Redis::start(&lab, 7100, "--maxmemory-policy noeviction");

    let mut times = Figures::default();
    let fault = |qemu: u32, ram: &Path| {
        Figures::of(args.measure("faults").arg(qemu.to_string()).arg(ram))["fault"][0]
    };
    for round in 1..=rounds {
        eprintln!("measuring: round {round} of {rounds}");
        for (name, store) in [("own", "s1".into()), ("redis", redis.address())] {
            ours.sweep();
            ours.warm_up();
            times.push(
                format!("{name} split"),
                ours.migrate(&format!("{} --replicas 1 --store {store}", half_of(used)))[0],
            );
            times.push(format!("{name} fault"), fault(ours.vm.qemu_pid(), &ours.vm.ram_file()));
            times.push(format!("{name} sweep"), ours.sweep());
            ours.unsplit();
        }
        for (preempt, [quiet, busy]) in [false, true].into_iter().zip(POSTCOPY) {
            let guest = Mover::boot(&lab, "spent", args, memory);
            guest.fill(used, 0);
            guest.warm_up();
            let mut twin = Twin::start(&guest, false).postcopy(preempt);
            times.push(quiet, fault(twin.qemu.pid(), &twin.ram_file()));
            twin.copy_the_rest();
            times.push(busy, fault(twin.qemu.pid(), &twin.ram_file()));
            drop(twin);
            lab.yagura("vm stop spent --force").ok();
        }
    }
    for mode in POSTCOPY.as_flattened() {
        let name = format!("a fault in QEMU, against post-copy: {mode}");
        sheet.begin(Experiment::Faults).add(name, MICROS, &times.pairs("own fault", mode));
    }
    for (name, part, unit) in [
        ("split", "split", MILLIS),
        ("a fault in QEMU", "fault", MICROS),
        ("workload", "sweep", MILLIS),
    ] {
        let samples = times.pairs(&format!("redis {part}"), &format!("own {part}"));
        sheet.begin(Experiment::Redis).add(format!("Redis: {name}"), unit, &samples);
    }
    lab.yagura("vm stop bench --force").ok();

    let measure = |_| {
        let identity = lab.dir().join("a/identity.pem");
        let times = Figures::of(args.measure("page-in").arg(lab.address("s1")).arg(identity));
        Sample::new(times["page-in"][0], times["fault"][0] + times["round trip"][0])
    };
    (sheet.begin(Experiment::Faults))
        .add(
            "page-in, against a bare fault and round trip",
            MICROS,
            &(0..rounds).map(measure).collect::<Vec<_>>(),
        )
        .target(Target::RatioAtMost(1.5));
}
