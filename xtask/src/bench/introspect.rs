//! Introspection, against drgn with the kernel's debug symbols on the same RAM.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use yagura_testkit::{Guest, Run, build_client};

use super::Args;
use super::measurements::{Measurements, timed};
use super::papers::Experiment;
use super::results::PaperResult::Value;
use super::results::Target::{self, RatioAtMost};
use super::results::{MIB, MICROS, MILLIS, NANOS, Results, Sample};

const SCRIPT: &str = "xtask/scripts/drgn_walk.py";

/// drgn and a kernel's debug symbols, kept beside the lab's kernels since they are large.
struct Drgn {
    python: PathBuf,
    vmlinux: PathBuf,
}

impl Drgn {
    fn install(release: &str) -> Self {
        let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
        let dir =
            cache.unwrap_or_else(|| env::home_dir().unwrap().join(".cache")).join("yagura/drgn");
        let inside = format!("usr/lib/debug/boot/vmlinux-{release}");
        let (python, vmlinux) = (dir.join("venv/bin/python"), dir.join(&inside));
        if !vmlinux.exists() {
            eprintln!("installing drgn, and the debug symbols of {release}");
            Command::new("python3").args(["-m", "venv"]).arg(dir.join("venv")).ok();
            Command::new(&python).args(["-m", "pip", "install", "drgn"]).ok();
            let unpack = "apt-get download $0 && dpkg-deb --fsys-tarfile *.deb | tar x --occurrence ./$1; rm *.deb";
            let package = format!("linux-image-{release}-dbg");
            Command::new("sh").args(["-c", unpack, &package, &inside]).current_dir(&dir).ok();
        }
        Self { python, vmlinux }
    }

    fn run(&self, verb: &str, from: &Path, to: &Path) -> Command {
        let mut command = Command::new(&self.python);
        command.args([SCRIPT, verb]).args([from, to]).env("DEBUGINFOD_URLS", "");
        command
    }
}

fn seconds(command: &mut Command) -> f64 {
    // Not through `Run`, which only polls for the command's exit.
    timed(|| assert!(command.output().unwrap().status.success(), "{command:?} failed")).1
}

/// Adds sleeping processes until the host has `count`, one of which holds `mib` of memory.
pub fn add_processes(vm: &Guest, count: u32, mib: u32) {
    let now = vm.yagura("ps --json").json().as_array().unwrap().len() as u32;
    vm.sh(&format!("client crowd {} {mib}", count.saturating_sub(now + 1))).ok();
}

pub fn run(args: &Args, results: &mut Results) {
    let (lab, rounds, most) = (args.lab(), args.pick(5, 2), args.processes);
    let (client, memory) = (build_client(lab.scratch()).program, most.div_ceil(1000).max(4));
    let vm = lab.up(
        "bench",
        &format!(
            "--kernel {} --memory {memory}GiB --link none --no-proxy --with {client}",
            args.kernel
        ),
    );
    results.set_accel_from(&vm);
    let drgn = Drgn::install(vm.sh("uname -r").ok().trim());
    let (ram, core) = (vm.ram_file(), lab.scratch().join("core"));
    vm.sh("dd if=/dev/zero of=/dev/shm/cache bs=1M count=256").ok();

    let mut counts = [args.pick(&[100, 400, 1000, 2000][..], &[400]), &[most]].concat();
    counts.retain(|&count| count <= most);
    counts.dedup();
    let mut each = Measurements::default();
    for count in counts {
        eprintln!("measuring: {count} processes");
        add_processes(&vm, count, if count == 400 { 512 } else { 0 });
        drgn.run("wrap", &ram, &core).ok();
        let walk = |_| {
            let [ours, theirs] =
                [args.measure("walk").arg(&ram), &mut drgn.run("walk", &core, &drgn.vmlinux)]
                    .map(Measurements::of);
            // Kernel workers come and go, so both are scaled.
            let seen = [&ours, &theirs].map(|side| side["processes"][0]);
            assert!((seen[0] - seen[1]).abs() < 20.0, "we and drgn see {seen:?} processes");
            each.push(count, ours["walk"][0] / seen[0]);
            Sample::new(
                ours["walk"][0] / seen[0] * f64::from(count),
                theirs["walk"][0] / seen[1] * f64::from(count),
            )
        };
        let walks: Vec<_> = (0..rounds).map(walk).collect();
        (results.begin(Experiment::WalkProcesses).add(
            format!("list of {count} processes, against drgn"),
            MICROS,
            &walks,
        ))
        .mark_derived()
        .target(if count == 400 { RatioAtMost(0.02) } else { Target::None })
        .paper("5.1", (count == 400).then_some(Value(15.0)))
        .at("A walk", "processes", count);
        if count != 400 {
            continue;
        }
        let resident = || vm.show()["paging"]["resident_bytes"].as_f64().unwrap();
        let mut times = Measurements::default();
        for _ in 0..rounds {
            times.push("before", resident());
            times.push("ours", seconds(lab.yagura("ps --ram").arg(&ram)));
            times.push("after", resident());
            times.push("drgn", seconds(&mut drgn.run("first", &core, &drgn.vmlinux)));
        }
        results.begin(Experiment::Introspect);
        results
            .add("first answer, against drgn", MILLIS, &times.pairs("ours", "drgn"))
            .target(RatioAtMost(0.25));
        results
            .add("resident after it, and before", MIB, &times.pairs("after", "before"))
            .target(RatioAtMost(1.0));
    }
    fs::remove_file(core).unwrap();
    let samples = each.pairs(&most.to_string(), "400");
    results
        .begin(Experiment::WalkProcesses)
        .add(format!("a process of {most}, of 400"), NANOS, &samples)
        .mark_derived();
}
