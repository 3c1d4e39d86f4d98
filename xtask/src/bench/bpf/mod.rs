//! `yagura bpf`, against the same program run inside the guest.

mod calls;
mod domains;
mod host;
mod sysmon;

use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use yagura_testkit::{Client, Guest, Lab, Mode, Run, build_client, eventually};

use super::Args;
use super::measurements::last_number;
use super::papers::Experiment;
use super::results::PaperResult::Ratio;
use super::results::Target::{self, RatioAtMost};
use super::results::{MICROS, MILLIS, NANOS, Results, Sample};

struct Bench<'a> {
    lab: &'a Lab,
    vm: Guest<'a>,
    client: &'a Client,
    rounds: usize,
}

pub fn run(args: &Args, results: &mut Results) {
    let lab = args.lab();
    let client = &build_client(lab.scratch());
    let common = format!("--kernel {} --memory 1GiB --with {}", args.kernel, client.program);
    let vm = lab.up("bench", &format!("{common} --link vhost-user --with opensnoop"));
    results.set_accel_from(&vm);
    let bench = Bench { lab: &lab, vm, client, rounds: args.pick(9, 2) };
    bench.vm.sh("head -c 2000000 /dev/urandom >/bin/hashed").ok();
    bench.against_the_guest(results);
    bench.guest_cpu_for_events("shared", &bench.vm, &|script| bench.vm.sh(script).ok(), results);
    bench.sysmon(&format!("{common} --link vhost-user"), results);

    let tcp = lab.up("tcp", &format!("{common} --link tcp"));
    bench.each_call(&tcp, results);
    bench.transports(&tcp, results);
    drop(tcp);
    lab.yagura("vm stop tcp --force").ok();

    bench.against_the_host(results);
    bench.shared_core(results);
    bench.idle(Duration::from_secs(args.pick(10, 2)), results);
    bench.private_ram(&args.kernel, results);
}

impl Bench<'_> {
    fn against_the_guest(&self, results: &mut Results) {
        use Experiment::{Calls, Lookups, Monitor};
        let (mapped, copied, none) = (Mode::Mapped, Mode::Copied, Target::None);
        #[rustfmt::skip]
        let rows = [
            (Lookups, "lookup burst", mapped, "lookups 100000", 1e5, MICROS, RatioAtMost(2.0), Some(("5.3", 19.0))),
            (Lookups, "lookup burst, --copy", copied, "lookups 3000", 3e3, MICROS, none, Some(("5.3", 19.0))),
            (Lookups, "read a ring's record", mapped, "drain", 4e6, NANOS, RatioAtMost(0.5), Some(("5.3", 1.0 / 1.8))),
            (Monitor, "start-up of a monitor", mapped, "sentry time", 1.0, MILLIS, RatioAtMost(0.4), Some(("5.4", 0.46))),
            (Monitor, "an event from a perf buffer", mapped, "events 100000", 1e5, NANOS, none, Some(("5.4", 0.87))),
            (Monitor, "read kallsyms in 1 KiB reads", mapped, "read-file /proc/kallsyms 1024", 1.0, MILLIS, RatioAtMost(1.2), None),
            (Monitor, "hash 2 MB in 4 KiB reads", mapped, "read-file /bin/hashed 4096", 1.0, MILLIS, RatioAtMost(1.2), None),
            (Calls, "map 64 MiB ring", mapped, "mapping ring", 1.0, MILLIS, RatioAtMost(1.5), None),
            (Calls, "map 64 MiB perf", mapped, "mapping perf", 1.0, MILLIS, RatioAtMost(1.5), Some(("5.2", 5.1))),
            (Calls, "map and touch 64 MiB ring", mapped, "mapping ring touch", 1.0, MILLIS, none, None),
            (Calls, "map and touch 64 MiB perf", mapped, "mapping perf touch", 1.0, MILLIS, none, None),
        ];
        for (experiment, name, mode, args, count, unit, target, stated) in rows {
            eprintln!("measuring: {name}");
            // The first round warms both sides up.
            let samples: Vec<_> =
                (0..=self.rounds).map(|_| self.timed(mode, args, count)).collect();
            let row = results
                .begin(experiment)
                .add(name, unit, &samples[1..])
                .target(target)
                .mark_emulation_bias();
            if let Some((section, ratio)) = stated {
                row.paper(section, Ratio(ratio));
            }
        }
    }

    /// A command that runs the test client on the host, against `vm`.
    fn tool(&self, vm: &Guest, mode: Mode, args: &str) -> Command {
        vm.bpf(mode, &format!("{} {args}", self.client.program))
    }

    /// Alternately runs two commands that each end by printing a time.
    fn pair(&self, mut ours: Command, mut baseline: Command) -> Vec<Sample> {
        let round = |_| Sample::new(last_number(&ours.ok()), last_number(&baseline.ok()));
        (0..self.rounds).map(round).collect()
    }

    fn guest_cpu(&self, program: &str) -> f64 {
        last_number(&self.vm.sh(&format!("client cpu-time $(pidof {program})")).ok())
    }

    /// Lets the guest finish freeing what the last run used.
    fn settle(&self) {
        eventually("no worker is left", || !self.vm.sh("pidof yagura-proxy").ok().contains(' '));
        sleep(Duration::from_millis(300));
    }

    /// Runs a workload of `count` operations once in the guest and once from the host.
    fn timed(&self, mode: Mode, args: &str, count: f64) -> Sample {
        self.settle();
        let baseline = last_number(&self.vm.sh(&format!("client {args}")).ok());
        self.settle();
        let mut tool = self.tool(&self.vm, mode, args).start();
        tool.expect("ready");
        let before = self.guest_cpu("yagura-proxy");
        tool.send("go");
        let ours = last_number(&tool.expect("took"));
        let proxy_cpu = (self.guest_cpu("yagura-proxy") - before) / count;
        tool.succeeds();
        Sample { ours, baseline, proxy_cpu: Some(proxy_cpu) }
    }
}
