//! What a tool costs on the host, where emulation changes little.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use yagura_testkit::{Client, Mode, Run, eventually};

use super::Bench;
use crate::bench::measurements::{Measurements, last_number};
use crate::bench::papers::Experiment;
use crate::bench::results::{MICROS, NANOS, PERCENT, Results, Target};

impl Bench<'_> {
    pub fn against_the_host(&self, results: &mut Results) {
        eprintln!("measuring: against native calls on the host");
        let Client { program: client, static_program, .. } = self.client;
        let tool = |args| self.tool(&self.vm, Mode::Mapped, args);
        let plain = |program: &str, args: &str| {
            let mut command = self.lab.command(program);
            command.args(args.split(' '));
            command
        };
        (results.begin(Experiment::Lookups))
            .add(
                "read a record, against a local ring",
                NANOS,
                &self.pair(tool("drain"), tool("drain local")),
            )
            .target(Target::RatioAtMost(1.1));

        self.vm.sh("client echo").ok();
        let echo = format!("sleepy {}", self.lab.dir().join("guests/bench/vsock.sock").display());
        (results.begin(Experiment::Hooks))
            .add(
                "wake the proxy, against bare vsock",
                MICROS,
                &self.pair(tool("sleepy"), plain(client, &echo)),
            )
            .target(Target::RatioAtMost(1.25));
        for (name, hook, program, target) in [
            ("auto", "auto", client, Target::RatioAtMost(1.1)),
            ("preload", "preload", client, Target::None),
            ("trap", "trap", client, Target::None),
            ("static program", "auto", static_program, Target::None),
        ] {
            for call in ["getppid", "read", "stat"] {
                let args = format!("calls {call}");
                let hooked =
                    self.vm.yagura(&format!("bpf bench --hook {hook} -- {program} {args}"));
                let samples = self.pair(hooked, plain(program, &args));
                results.add(format!("host's {call}, {name}"), NANOS, &samples).target(target);
            }
        }
    }

    pub fn idle(&self, length: Duration, results: &mut Results) {
        eprintln!("measuring: idle tools");
        let mut shares = Measurements::default();
        for _ in 0..self.rounds.div_ceil(3) {
            shares.push("inside", self.idle_in_guest(length));
            for (mode, suffix) in [(Mode::Mapped, ""), (Mode::Copied, ", --copy")] {
                let (host, guest) = self.idle_on_host(mode, length);
                shares.push(format!("host CPU{suffix}"), host);
                shares.push(format!("guest CPU{suffix}"), guest);
            }
        }
        for name in ["host CPU", "guest CPU", "host CPU, --copy", "guest CPU, --copy"] {
            (results.begin(Experiment::Hooks))
                .add(format!("idle, {name}"), PERCENT, &shares.pairs(name, "inside"))
                .target(Target::OursBelow(1.0))
                .mark_emulation_bias();
        }
    }

    /// The share of a core that each of `meters`, a CPU time in seconds, gains while idle.
    fn shares<const N: usize>(length: Duration, meters: [&dyn Fn() -> f64; N]) -> [f64; N] {
        sleep(Duration::from_secs(2));
        let before = meters.map(|meter| (meter(), Instant::now()));
        sleep(length);
        std::array::from_fn(|i| (meters[i]() - before[i].0) / before[i].1.elapsed().as_secs_f64())
    }

    /// Traces a user with no processes, so that the measurement itself generates no events.
    const IDLE_TOOL: &'static str = "opensnoop -u 12345";

    fn idle_in_guest(&self, length: Duration) -> f64 {
        let _tool = self.vm.sh(Self::IDLE_TOOL).start();
        eventually("opensnoop has started", || {
            !self
                .vm
                .sh("ls -l /proc/$(pidof opensnoop)/fd; true")
                .ok()
                .lines()
                .all(|l| !l.contains("eventpoll"))
        });
        Self::shares(length, [&|| self.guest_cpu("opensnoop")])[0]
    }

    /// Returns the CPU shares on the host (tool, daemon and vsock back end) and in the guest
    /// (proxy).
    fn idle_on_host(&self, mode: Mode, length: Duration) -> (f64, f64) {
        self.settle();
        let mut tool =
            self.vm.bpf(mode, &format!("stdbuf -oL /usr/sbin/{}", Self::IDLE_TOOL)).start();
        tool.expect("PID");
        let helper = fs::read_to_string(self.lab.dir().join("guests/bench/helper.pid")).unwrap();
        let pids =
            [tool.tool_pid().to_string(), self.lab.node_pid("a").unwrap().to_string(), helper];
        let host = || {
            last_number(&self.lab.command(&self.client.program).arg("cpu-time").args(&pids).ok())
        };
        Self::shares(length, [&host, &|| self.guest_cpu("yagura-proxy")]).into()
    }
}
