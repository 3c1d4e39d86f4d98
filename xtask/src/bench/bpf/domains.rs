//! The cases in which RAM is private, or the host is short of cores.

use std::process::Command;

use yagura_testkit::{Guest, Image, Libvirt, Mode, Run};

use super::Bench;
use crate::bench::measurements::{Measurements, last_number, timed};
use crate::bench::papers::Experiment;
use crate::bench::results::Target::RatioAtMost;
use crate::bench::results::{MICROS, MILLIS, Results, Sample};

/// Runs a script in a guest, and returns its output.
type Shell<'a> = &'a dyn Fn(&str) -> String;

impl Bench<'_> {
    /// The tool, QEMU and the vsock back end all get the first core.
    pub fn shared_core(&self, results: &mut Results) {
        eprintln!("measuring: on a shared core");
        let dir = self.lab.dir().join("guests/bench");
        let helper = std::fs::read_to_string(dir.join("helper.pid")).unwrap();
        let pin = |cores: &str| {
            for pid in [&self.vm.qemu_pid().to_string(), helper.trim()] {
                Command::new("taskset").args(["-apc", cores, pid]).ok();
            }
        };
        let client = &self.client.program;
        let mut bare = Command::new("taskset");
        bare.args(["1", client, "round-trips"]).arg(dir.join("vsock.sock"));
        pin("0");
        let tool = self.vm.bpf(Mode::Mapped, &format!("taskset 1 {client} lookups 3000"));
        let samples = self.pair(tool, bare);
        pin(&format!("0-{}", std::thread::available_parallelism().unwrap().get() - 1));
        (results.begin(Experiment::Lookups))
            .add("lookup on a shared core, against bare vsock", MICROS, &samples)
            .target(RatioAtMost(1.5));
    }

    /// What the guest spends on each event: on the proxy, or on the same tool inside it.
    pub fn guest_cpu_for_events(&self, ram: &str, vm: &Guest, sh: Shell, results: &mut Results) {
        eprintln!("measuring: guest CPU for each event, on {ram} RAM");
        let proxy_cpu = || last_number(&sh("client cpu-time $(pidof yagura-proxy)"));
        for (buffer, rate) in [("ring", 1000), ("perf", 1000), ("ring", 10)] {
            let count = 2 * rate;
            let (tool, emit) = (
                format!("trickle {buffer} {count}"),
                format!("client emit {count} {}", 1_000_000 / rate),
            );
            let round = |_| {
                let baseline = last_number(&sh(&format!(
                    "client {tool} </dev/null | (read ready; {emit}; cat)"
                )));
                let mut tool = self.tool(vm, Mode::Mapped, &tool).start();
                tool.expect("ready");
                tool.send("go");
                let before = proxy_cpu();
                sh(&emit);
                tool.expect("took");
                let ours = (proxy_cpu() - before) / f64::from(count);
                tool.succeeds();
                Sample::new(ours, baseline)
            };
            let samples = Vec::from_iter((0..self.rounds.div_ceil(3)).map(round));
            let name = format!("guest CPU for an event, {buffer}, {rate}/s, {ram} RAM");
            results.begin(Experiment::Monitor).add(name, MICROS, &samples).target(RatioAtMost(0.1));
        }
    }

    /// Replaces the benchmark's guest with a libvirt domain whose RAM is private.
    pub fn private_ram(&self, kernel: &str, results: &mut Results) {
        eprintln!("measuring: on private RAM");
        let mut times = Measurements::default();
        let mut time_mem = |vm: &str| {
            for _ in 0..self.rounds {
                times.push(vm, timed(|| self.lab.yagura(&format!("mem {vm}")).ok()).1);
            }
        };
        time_mem("bench");
        self.lab.yagura("vm stop bench --force").ok();

        let options = format!("--kernel {kernel} --with {}", self.client.program);
        let (image, libvirt) =
            (Image::new(self.lab, &options), Libvirt::for_host(self.lab, "a", ""));
        libvirt.start("private", &image.xml("private", "", "").replace(">320<", ">1024<"));
        let (vm, domain) = (self.lab.guest("private"), libvirt.domain("private"));
        vm.yagura("vm adopt private --proxy").ok();
        time_mem("private");
        (results.begin(Experiment::Lookups))
            .add(
                "yagura mem on private RAM, against shared",
                MILLIS,
                &times.pairs("private", "bench"),
            )
            .target(RatioAtMost(3.0));

        let round = |_| {
            let ours = last_number(&self.tool(&vm, Mode::Mapped, "lookups 100000").ok());
            Sample::new(ours, last_number(&domain.sh("client lookups 100000 </dev/null")))
        };
        (results.add(
            "lookup burst, private RAM",
            MICROS,
            &Vec::from_iter((0..self.rounds).map(round)),
        ))
        .target(RatioAtMost(3.0))
        .mark_emulation_bias();
        self.guest_cpu_for_events("private", &vm, &|script| domain.sh(script), results);
    }
}
