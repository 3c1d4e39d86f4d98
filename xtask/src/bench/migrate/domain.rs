//! A libvirt domain with private RAM, and one with a local disk, against `virsh migrate` over TLS.

use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use rustix::process::{Pid, WaitOptions, getpid, set_child_subreaper, waitpid};
use yagura_testkit::{Image, Lab, Libvirt, Run, Virsh, build_client, eventually, unpack_qemu};

use super::stock::make_certificates;
use super::{standard_use, warm_up};
use crate::bench::Args;
use crate::bench::measurements::{Measurements, in_turn, timed};
use crate::bench::papers::Experiment;
use crate::bench::results::Target::{self, RatioAtMost};
use crate::bench::results::{MIB, MILLIS, Results};

/// The options of `virsh migrate` that may make QEMU faster.
const CHANNELS: [&str; 3] =
    ["", "--parallel --parallel-connections 2", "--parallel --parallel-connections 4"];
const DISK: &str = "<disk type='file'><driver type='qcow2'/><source file='/var/opt/disk'/><target dev='vda'/></disk>";

struct Bench<'a> {
    lab: &'a Lab,
    /// With their names. The domain runs on the first.
    hosts: [(&'static str, Libvirt); 2],
    measured: Measurements,
}

fn loopback_bytes() -> f64 {
    fs::read_to_string("/sys/class/net/lo/statistics/tx_bytes").unwrap().trim().parse().unwrap()
}

/// libvirt counts a QEMU as stopped only once its parent has reaped it. systemd does that at once, but
/// the init of a container can take seconds, which both sides' times would include.
fn reap_qemu_processes() {
    set_child_subreaper(Some(getpid())).unwrap();
    let children = format!("/proc/self/task/{}/children", std::process::id());
    thread::spawn(move || {
        loop {
            for pid in fs::read_to_string(&children).unwrap().split_whitespace() {
                let name = fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
                if name.starts_with("qemu-system") {
                    let _ = waitpid(Pid::from_raw(pid.parse().unwrap()), WaitOptions::NOHANG);
                }
            }
            thread::sleep(Duration::from_millis(10));
        }
    });
}

impl Bench<'_> {
    fn source(&self) -> &Libvirt {
        &self.hosts[0].1
    }

    /// Runs a command that migrates the domain, and returns its output.
    fn measure(&mut self, name: &str, mut command: Command) -> String {
        let before = loopback_bytes();
        let (output, seconds) = timed(|| command.ok());
        self.measured.push(name, seconds);
        self.measured.push(format!("{name} bytes"), loopback_bytes() - before);
        self.hosts.swap(0, 1);
        output
    }

    fn ours(&mut self, name: &str, options: &str) {
        let [(from, _), (to, _)] = self.hosts;
        let mut adopt = self.lab.yagura(&format!("--host {from} vm adopt bench"));
        eventually("the domain is adopted", || adopt.start().finish().0.success());
        let line = format!("--host {from} migrate bench --json --to {to} {options}");
        let report = self.measure(name, self.lab.yagura(&line));
        let report: serde_json::Value = serde_json::from_str(&report).unwrap();
        self.measured
            .push(format!("{name} downtime"), report["downtime_ms"].as_f64().unwrap() / 1e3);
    }

    fn stock(&mut self, name: &str, options: &str) {
        // Yagura's default.
        self.source().virsh("migrate-setmaxdowntime bench 50").ok();
        let line = format!(
            "migrate bench {} --live --unsafe --persistent --undefinesource --tls \
             --migrateuri tcp://127.0.0.1 --listen-address 127.0.0.1 --tls-destination localhost {options}",
            self.hosts[1].1.uri()
        );
        self.measure(name, self.source().virsh(&line));
        let statistics = self.source().virsh("domjobinfo bench --completed --rawstats").ok();
        for (key, part) in [("time_elapsed_net:", "alone"), ("downtime:", "downtime")] {
            let millis = statistics.lines().find_map(|line| line.strip_prefix(key)).unwrap();
            self.measured
                .push(format!("{name} {part}"), millis.trim().parse::<f64>().unwrap() / 1e3);
        }
    }
}

pub fn run(args: &Args, results: &mut Results) {
    let lab = args.lab();
    let client = build_client(lab.scratch()).program;
    let mut image = Image::new(&lab, &format!("--kernel {} --with {client}", args.kernel));
    // Under emulation, QEMU 7.2's own migration loses writes, and so could crash the guest.
    let qemu = unpack_qemu("bookworm-backports", image.path("qemu").as_ref());
    image.emulator = qemu.join("qemu-system-x86_64").display().to_string();
    make_certificates(image.path("").as_ref());
    let hosts = ["a", "b"].map(|host| {
        let mut libvirt = Libvirt::for_host(&lab, host, "");
        libvirt.configure_qemu(&format!("migrate_tls_x509_cert_dir = {:?}", image.path("")));
        (host, libvirt)
    });
    reap_qemu_processes();
    let mut bench = Bench { lab: &lab, hosts, measured: Measurements::default() };
    results.accel = "tcg".into();
    results.begin(Experiment::DefaultDomain);
    private_ram(args, &mut bench, &image, results);
    bench.source().virsh("destroy bench").ok();
    bench.source().virsh("undefine bench").ok();
    local_disk(args, &mut bench, &image, results);
}

fn private_ram(args: &Args, bench: &mut Bench, image: &Image, results: &mut Results) {
    let memory = args.memory(2048, 640);
    let (used, freed) = standard_use(memory);
    let xml = image.xml("bench", "", "").replace(">320<", &format!(">{memory}<"));
    bench.source().start("bench", &xml);
    bench.source().domain("bench").sh(&format!("client keep {used}"));
    // Our migration leaves the free pages behind.
    let refill = |bench: &Bench| {
        bench.source().domain("bench").sh(&format!("client spend {freed}"));
        warm_up(memory);
    };
    let rounds = args.pick(5, 1);
    // The first round warms up both sides.
    for round in 0..=rounds {
        eprintln!("measuring: round {round} of {rounds}");
        if round == 1 {
            bench.measured = Measurements::default();
        }
        for arm in in_turn(round, &[&["whole", "split"], &CHANNELS[..]].concat()) {
            refill(bench);
            match arm {
                "whole" => bench.ours("whole", ""),
                "split" => {
                    bench.ours("split", "--keep 50%");
                    bench.ours("back", "");
                }
                options => bench.stock(&format!("QEMU {options}"), options),
            }
        }
    }
    for (name, unit, ours, part, target) in [
        ("private RAM, whole", MILLIS, "whole", "", RatioAtMost(1.0)),
        ("private RAM, whole, job time", MILLIS, "whole", " alone", RatioAtMost(1.0)),
        ("private RAM, split", MILLIS, "split", "", RatioAtMost(1.0)),
        ("private RAM, split, job time", MILLIS, "split", " alone", RatioAtMost(1.0)),
        ("private RAM, bytes", MIB, "whole bytes", " bytes", RatioAtMost(0.6)),
        ("private RAM, downtime", MILLIS, "whole downtime", " downtime", Target::None),
    ] {
        let stock = CHANNELS.iter().map(|options| format!("QEMU {options}{part}"));
        results.add(name, unit, &bench.measured.against_best(ours, stock).0).target(target);
    }
}

fn local_disk(args: &Args, bench: &mut Bench, image: &Image, results: &mut Results) {
    let (data, rounds) = (args.pick(2048, 256), args.pick(5, 1));
    let fill = format!(
        "head -c {data}M /dev/urandom >raw; truncate -s 8G raw; qemu-img convert -O qcow2 raw disk; rm raw"
    );
    bench.source().storage.sh(&fill).ok();
    bench.source().start("bench", &image.xml("bench", "", DISK));
    let prepare = |bench: &Bench, script: &str| {
        bench.hosts[1].1.storage.sh(&format!("rm -f disk*; {script}; sync")).ok();
        bench.source().storage.sh("cat disk >/dev/null").ok();
        warm_up(data);
    };
    for round in 1..=rounds {
        eprintln!("measuring: round {round} of {rounds}");
        // The sides take turns at going first, and so at each direction.
        for is_ours in [round % 2 == 0, round % 2 == 1] {
            if is_ours {
                prepare(bench, "true");
                bench.ours("disk", "");
            } else {
                prepare(bench, "qemu-img create -f qcow2 disk 8G");
                bench.stock("mirror", "--copy-storage-all");
            }
        }
    }
    let samples = bench.measured.pairs("disk", "mirror");
    results
        .add(format!("a disk with {data} MiB of data"), MILLIS, &samples)
        .target(RatioAtMost(1.1));
    let samples = bench.measured.pairs("disk downtime", "mirror downtime");
    results.add("its downtime", MILLIS, &samples);
}
