//! The daemon's cost per VM with many VMs, against its cost with one.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use yagura_testkit::{Guest, Lab, Run};

use super::Args;
use super::measurements::{Measurements, bytes_in, cpu_seconds};
use super::papers::Experiment;
use super::results::{MIB, MICROS, PERCENT, Results, Sample};

/// A process and its descendants, including monitors but excluding QEMUs.
fn process_tree(pid: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let children: String =
        threads.flat_map(|thread| fs::read_to_string(thread.path().join("children"))).collect();
    children
        .split_whitespace()
        .filter(|child| {
            fs::read_to_string(format!("/proc/{child}/comm"))
                .is_ok_and(|name| !name.starts_with("qemu"))
        })
        .flat_map(|child| process_tree(child.parse().unwrap()))
        .chain([pid])
        .collect()
}

/// Seconds of CPU, and bytes of memory other than the guests' own.
fn usage(daemon: u32) -> [f64; 2] {
    let own = |pid| {
        let file = format!("/proc/{pid}/smaps_rollup");
        bytes_in(&file, "Pss_Anon:") + bytes_in(&file, "Pss_File:")
    };
    let pids = process_tree(daemon).into_iter();
    [pids.clone().map(cpu_seconds).sum(), pids.map(own).sum()]
}

fn populate<'a>(lab: &'a Lab, count: u32, kernel: &str) -> Vec<Guest<'a>> {
    let boot = |n| {
        let vm = lab.up(&format!("vm{n}"), &format!("--kernel {kernel} --memory 256MiB"));
        vm.sh("for n in $(seq 50); do sleep 9999 >/dev/null 2>&1 & done").ok();
        lab.yagura(&format!("watch start vm{n}")).ok();
        vm
    };
    let (guests, policy) = ((0..count).map(boot).collect(), lab.scratch().join("idle.toml"));
    fs::write(&policy, "[[idle]]\nprocess = 'sleep'").unwrap();
    lab.yagura("sched apply").arg(policy).ok();
    guests
}

/// The CPU share and memory use of a lab host while `yagura ps` runs once a second.
fn measure(lab: &Lab, host: &str, seconds: u64) -> [f64; 2] {
    let daemon = lab.node_pid(host).unwrap();
    let ([before, _], start) = (usage(daemon), Instant::now());
    for second in 1..=seconds {
        lab.yagura(&format!("--host {host} ps --json")).ok();
        sleep(Duration::from_secs(second).saturating_sub(start.elapsed()));
    }
    let [after, bytes] = usage(daemon);
    [(after - before) / start.elapsed().as_secs_f64(), bytes]
}

fn walks(args: &Args, guests: &[Guest], rounds: usize, results: &mut Results) {
    let (rams, mut times): (Vec<_>, _) =
        (guests.iter().map(Guest::ram_file).collect(), Measurements::default());
    for count in (0..rounds).flat_map(|_| 1..=rams.len()) {
        for (n, vm) in guests[..count].iter().enumerate() {
            vm.sh("killall -q sleep; while pidof sleep; do :; done").ok();
            let has = vm.yagura(&format!("ps vm{n} --json")).json().as_array().unwrap().len();
            let lacking = (300 / count).saturating_sub(has);
            vm.sh(&format!("for n in $(seq {lacking}); do sleep 9999 >/dev/null 2>&1 & done")).ok();
        }
        let walk = Measurements::of(args.measure("walk").args(&rams[..count]));
        times.push(count, walk["walk"][0] / walk["processes"][0] * 300.0);
    }
    for count in 2..=rams.len() {
        (results.begin(Experiment::WalkVms))
            .add(
                format!("walk of 300 in {count} VMs, and in 1"),
                MICROS,
                &times.pairs(&count.to_string(), "1"),
            )
            .mark_derived()
            .at("A walk of 300 processes", "VMs", count as f64);
    }
}

pub fn run(args: &Args, results: &mut Results) {
    let (many, one, count) = (args.lab(), args.lab(), args.vms);
    let guests = [populate(&many, count, &args.kernel), populate(&one, 1, &args.kernel)];
    results.set_accel_from(&guests[1][0]);
    let (rounds, seconds) = args.pick((5, 15), (2, 3));
    // Host b has no VM.
    let empty = measure(&one, "b", seconds);
    let round = |round| {
        eprintln!("measuring: round {round} of {rounds}");
        [&many, &one].map(|lab| measure(lab, "a", seconds))
    };
    let all: Vec<_> = (1..=rounds).map(round).collect();
    for (which, (what, unit)) in [("CPU", PERCENT), ("memory", MIB)].into_iter().enumerate() {
        // Dividing a daemon's fixed cost by the number of VMs would make any figure look good.
        let each = |[many, one]: &[[f64; 2]; 2]| {
            Sample::new((many[which] - empty[which]) / f64::from(count), one[which] - empty[which])
        };
        let name = format!("{what} beyond an empty daemon's, for each of {count} VMs and for 1");
        let samples: Vec<_> = all.iter().map(each).collect();
        results.begin(Experiment::Fleet).add(name, unit, &samples).mark_derived();
        let totals = all.iter().map(|[many, one]| Sample::new(many[which], one[which]));
        results.add(format!("{what} with {count} VMs, and with 1"), unit, &Vec::from_iter(totals));
    }
    many.yagura("sched clear").ok();
    walks(args, &guests[0][..guests[0].len().min(5)], rounds, results);
}
