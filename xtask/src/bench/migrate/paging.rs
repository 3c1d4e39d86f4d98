//! Page faults against a bare fault and round trip, against QEMU's post-copy, and with Redis as the
//! store.

use std::path::Path;

use yagura_testkit::{Redis, Run, build_client};

use super::stock::StockMigration;
use super::{GUEST_OVERHEAD_MIB, MigrationGuest, half_of};
use crate::bench::Args;
use crate::bench::measurements::Measurements;
use crate::bench::papers::Experiment;
use crate::bench::results::{MICROS, MILLIS, Results, Sample, Target};

/// QEMU's post-copy modes: with and without a preempt channel, and with the background copy
/// throttled or not.
const POSTCOPY: [[&str; 2]; 2] = [["plain, throttled", "plain"], ["preempt, throttled", "preempt"]];

pub fn run(args: &Args, results: &mut Results) {
    let (lab, memory, rounds) = (args.lab(), args.memory(1024, 640), args.pick(5, 1));
    let used = (memory - GUEST_OVERHEAD_MIB) * 2 / 3;
    build_client(lab.scratch());
    let ours = MigrationGuest::boot(&lab, "bench", args, memory);
    results.set_accel_from(&ours.vm);
    ours.fill(used, 0);
    let redis = Redis::start(&lab, 7100, "--maxmemory-policy noeviction");

    let mut times = Measurements::default();
    let fault = |qemu: u32, ram: &Path| {
        Measurements::of(args.measure("faults").arg(qemu.to_string()).arg(ram))["fault"][0]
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
            let guest = MigrationGuest::boot(&lab, "spent", args, memory);
            guest.fill(used, 0);
            guest.warm_up();
            let mut migration = StockMigration::start(&guest, false).postcopy(preempt);
            times.push(quiet, fault(migration.qemu.pid(), &migration.ram_file()));
            migration.copy_the_rest();
            times.push(busy, fault(migration.qemu.pid(), &migration.ram_file()));
            drop(migration);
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
        let samples = times.pairs(&format!("redis {part}"), &format!("own {part}"));
        results.begin(Experiment::Redis).add(format!("Redis: {name}"), unit, &samples);
    }
    lab.yagura("vm stop bench --force").ok();

    let measure = |_| {
        let identity = lab.dir().join("a/identity.pem");
        let times = Measurements::of(args.measure("page-in").arg(lab.address("s1")).arg(identity));
        Sample::new(times["page-in"][0], times["fault"][0] + times["round trip"][0])
    };
    (results.begin(Experiment::Faults))
        .add(
            "page-in, against a bare fault and round trip",
            MICROS,
            &(0..rounds).map(measure).collect::<Vec<_>>(),
        )
        .target(Target::RatioAtMost(1.5));
}
