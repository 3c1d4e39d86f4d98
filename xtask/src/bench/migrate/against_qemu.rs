//! Split migration against stock QEMU's migration at its best: with several typical guests, a large
//! guest, and a slow network.

use yagura_testkit::{Lab, Run, build_client};

use super::comparison::{Arm, Comparison};
use super::stock::Mode;
use super::workload::Workload;
use super::{MigrationGuest, half_of, isolate, standard_use};
use crate::bench::Args;
use crate::bench::measurements::bytes_in;
use crate::bench::papers::Experiment;
use crate::bench::results::Target::{OursBelow, RatioAtMost};
use crate::bench::results::{MIB, Results, Sample};

/// Everything but `--keep` has its default.
const SPLIT: Arm = Arm::Ours("split", "--keep 50%");
const HINTING: [&str; 2] = [
    "--module virtio_balloon",
    "-object iothread,id=hints -device virtio-balloon-pci,free-page-hint=on,iothread=hints",
];

const fn stock(channels: u32, tls: bool) -> Arm<'static> {
    Arm::Stock(Mode { channels, tls })
}

const UNENCRYPTED: &[Arm] = &[stock(2, false), stock(4, false), stock(0, false)];
const TLS: &[Arm] = &[stock(2, true), stock(4, true), stock(0, true)];

/// With only the first of QEMU's settings in a quick run.
fn arms<'a>(args: &Args, ours: &[Arm<'a>], stock: &[&[Arm<'a>]]) -> Vec<Arm<'a>> {
    let stock = stock.iter().flat_map(|modes| args.pick(*modes, &modes[..1]));
    ours.iter().chain(stock).copied().collect()
}

fn compare<'a>(
    args: &Args,
    guest: &'a MigrationGuest,
    (freed, workload): (u64, Option<Workload>),
    arms: &[Arm],
) -> Comparison<'a> {
    let mut comparison = Comparison::new(guest, freed, workload);
    comparison.copy_guest();
    comparison.run(arms, args.pick(5, 1));
    comparison
}

fn peak_memory(lab: &Lab, memory: u64, name: &str, results: &mut Results) {
    let peak = |host| bytes_in(&format!("/proc/{}/status", lab.node_pid(host).unwrap()), "VmHWM:");
    let allowed = (memory << 20) / 100 + (64 << 20);
    let sample = Sample::new(peak("a").max(peak("b")), allowed as f64);
    results.add(name, MIB, &[sample]).target(RatioAtMost(1.0));
}

pub fn usual(args: &Args, results: &mut Results) {
    isolate(args, None);
    let (lab, memory) = (args.lab(), args.memory(2048, 640));
    build_client(lab.scratch());
    let guest = MigrationGuest::boot(&lab, "bench", args, memory);
    results.set_accel_from(&guest.vm);
    results.begin(Experiment::AgainstQemu);
    standard(args, &guest, results);
    all_in_use(args, &guest, results);
    under_load(args, &guest, results);
    peak_memory(&lab, memory, "daemon's peak memory", results);
    guest.vm.yagura("vm stop bench --force").ok();
    hinting(args, &MigrationGuest::boot_with(&lab, "hinting", args, memory, HINTING), results);
}

fn standard(args: &Args, guest: &MigrationGuest, results: &mut Results) {
    let (used, freed) = standard_use(guest.memory);
    guest.fill(used, 0);
    // With `--keep 50%`, nearly all that is in use fits the main host.
    let (half_of_used, none) =
        (half_of(used), Arm::Ours("--protect none", "--keep 50% --protect none"));
    let ours = [SPLIT, none, Arm::Ours("half", &half_of_used), Arm::Ours("whole", "")];
    let it = compare(args, guest, (freed, None), &arms(args, &ours, &[UNENCRYPTED, TLS]));
    it.row(results, "split", "split: time", UNENCRYPTED).target(RatioAtMost(0.9));
    it.row(results, "split", "split: time", TLS);
    it.row(results, "split", "split: time", &[none]).target(RatioAtMost(1.2));
    it.row(results, "split, until it runs", "split: until running", UNENCRYPTED);
    it.row(results, "half of used stored", "half: time", UNENCRYPTED);
    it.row(results, "whole", "whole: time", UNENCRYPTED);
    it.row(results, "idle, downtime", "split: downtime", UNENCRYPTED).target(OursBelow(50.0));
}

fn all_in_use(args: &Args, guest: &MigrationGuest, results: &mut Results) {
    let (used, freed) = standard_use(guest.memory);
    guest.fill(used + freed, 0);
    let ours = [SPLIT, Arm::Ours("one replica", "--keep 50% --replicas 1")];
    let it = compare(args, guest, (0, None), &arms(args, &ours, &[UNENCRYPTED, TLS]));
    it.row(results, "all in use, one replica", "one replica: time", UNENCRYPTED);
    it.row(results, "all in use", "split: time", UNENCRYPTED).target(RatioAtMost(1.5));
    it.row(results, "all in use", "split: time", TLS).target(RatioAtMost(0.5));
}

fn under_load(args: &Args, guest: &MigrationGuest, results: &mut Results) {
    let (used, freed) = standard_use(guest.memory);
    let workload = Workload::start(guest, used, guest.memory / 8, 25);
    let it = compare(args, guest, (freed, Some(workload)), &arms(args, &[SPLIT], &[UNENCRYPTED]));
    it.row(results, "under load", "split: time", UNENCRYPTED);
    for target in [RatioAtMost(1.0), OursBelow(50.0)] {
        it.row(results, "under load, downtime", "split: downtime", UNENCRYPTED).target(target);
    }
    if it.has("lost work", UNENCRYPTED) {
        it.row(results, "under load, lost work", "split: lost work", UNENCRYPTED);
    }
}

fn hinting(args: &Args, guest: &MigrationGuest, results: &mut Results) {
    let (used, freed) = standard_use(guest.memory);
    guest.run("ls /sys/bus/virtio/drivers/virtio_balloon/virtio*");
    guest.fill(used, 0);
    let it = compare(args, guest, (freed, None), &arms(args, &[SPLIT], &[UNENCRYPTED]));
    it.row(results, "free-page hinting", "split: time", UNENCRYPTED);
}

pub fn large(args: &Args, results: &mut Results) {
    isolate(args, None);
    let (lab, memory, rounds) = (args.lab(), args.memory(10240, 10240), args.pick(3, 1));
    build_client(lab.scratch());
    let guest = MigrationGuest::boot(&lab, "bench", args, memory);
    results.set_accel_from(&guest.vm);
    let (used, freed) = standard_use(args.pick(memory, 640));
    guest.fill(used, 0);
    // The host has no room for a third copy, so the sides cannot take turns.
    let mut it = Comparison::new(&guest, freed, None);
    it.run(&[Arm::Ours("split", &half_of(used))], rounds);
    it.copy_guest();
    guest.vm.yagura("vm stop bench --force").ok();
    it.run(&arms(args, &[], &[UNENCRYPTED]), rounds);
    results.begin(Experiment::Large);
    it.row(results, &format!("{memory} MiB: split"), "split: time", UNENCRYPTED);
    it.row(results, &format!("{memory} MiB: downtime"), "split: downtime", UNENCRYPTED);
    peak_memory(&lab, memory, &format!("{memory} MiB: daemon's peak memory"), results);
}

pub fn slow_link(args: &Args, results: &mut Results) {
    isolate(args, Some(args.bandwidth));
    let (lab, memory) = (args.lab(), args.memory(1024, 640));
    build_client(lab.scratch());
    let guest = MigrationGuest::boot(&lab, "bench", args, memory);
    results.set_accel_from(&guest.vm);
    let (used, freed) = standard_use(memory);
    guest.fill(used, 0);
    let (mut it, half_of_used) = (Comparison::new(&guest, freed, None), half_of(used));
    it.copy_guest();
    let ours = [SPLIT, Arm::Ours("half", &half_of_used)];
    // On a slow network, more channels gain nothing.
    it.run(&[&ours[..], &[stock(0, false), stock(2, false)]].concat(), args.pick(3, 1));
    results.begin(Experiment::SlowLink);
    for (name, ours) in [
        ("split", "split: time"),
        ("half of used stored", "half: time"),
        ("downtime", "split: downtime"),
    ] {
        it.row(results, &format!("{} Mbit/s: {name}", args.bandwidth), ours, UNENCRYPTED);
    }
}
