//! What policies do to a web server, an indexer and encoders.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use yagura_testkit::{Guest, Run};

use super::cgroup::CpuGroup;
use super::{Fixture, IDLE, Load, SECOND, SHARE, WorkCounter, rates};
use crate::bench::measurements::Measurements;
use crate::bench::papers::Experiment::{Hybrid, Idle, Priority};
use crate::bench::results::PaperResult::Value;
use crate::bench::results::{PERCENT, Sample, Target};

const ORDER: &str = "[[priority]]\norder = [{ process = 'encoder.*' }, { process = 'indexer' }]";
const AUTONOMOUS: [u32; 5] = [0, 25, 50, 75, 100];

/// The seconds that a QEMU's vCPU has run, by the host's kernel.
fn vcpu_time(qemu: u32) -> f64 {
    let threads = fs::read_dir(format!("/proc/{qemu}/task")).unwrap().flatten();
    let mut vcpus = threads.map(|thread| thread.path()).filter(|thread| {
        fs::read_to_string(thread.join("comm")).is_ok_and(|name| name.contains("CPU"))
    });
    let counts = fs::read_to_string(vcpus.next().unwrap().join("schedstat")).unwrap();
    counts.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e9
}

impl Fixture<'_> {
    /// lighttpd's performance with the indexer stopped.
    fn alone(&self) -> Load {
        self.batch.sh("killall -STOP indexer").ok();
        let load = self.server.load(SECOND);
        self.batch.sh("killall -CONT indexer").ok();
        load
    }

    pub fn idle_time(&mut self) {
        // The machine's speed drifts, so these are many and short.
        let ([mut with, mut without], mut while_idle) = ([const { Vec::new() }; 2], Vec::new());
        let (mut before, qemu) = (self.alone(), self.batch.qemu_pid());
        for round in 0..self.args.pick(41, 3) {
            self.apply("idle.toml", IDLE);
            let ours = self.server.load(SECOND);
            let share = (round % 8 == 0).then(|| rates(3 * SECOND, || [vcpu_time(qemu)])[0]);
            self.clear();
            let after = self.alone();
            with.push([ours, std::mem::replace(&mut before, after).midpoint(after)]);
            if let Some(share) = share {
                without.push([self.server.load(SECOND), after]);
                while_idle.push(Sample::new(share, rates(3 * SECOND, || [vcpu_time(qemu)])[0]));
                before = self.alone();
            }
        }
        self.web_rows(Idle, "idle policy", &with, Some(("5.6.1", 2.4, 2.5)))
            .target(Target::RatioAtLeast(0.98));
        self.web_rows(Idle, "no policy", &without, Some(("5.6.1", 24.0, 32.0)));
        self.row(Idle, "indexer's core once lighttpd rests", PERCENT, &while_idle)
            .target(Target::OursAtLeast(90.0));
    }

    /// The paper's baselines, and the setting that suits this case best.
    pub fn idle_time_by_cgroups(&mut self) {
        type Setting = fn([CpuGroup; 2]) -> [CpuGroup; 2];
        let settings: [(_, Setting, _); 3] = [
            ("weights 1:1", |both| both.map(|it| it.weight(100)), Some(("5.6.1", 24.0, 32.0))),
            ("caps of 50%", |both| both.map(|it| it.cap(50)), Some(("5.6.1", 52.0, 52.0))),
            ("weights 100:1", |[batch, web]| [batch.weight(100), web.weight(10_000)], None),
        ];
        for (name, set, stated) in settings {
            let (mut pairs, mut while_idle, qemus) = (Vec::new(), Vec::new(), self.qemus());
            for _ in 0..self.args.pick(5, 1) {
                let (before, groups) = (self.alone(), set(qemus.map(CpuGroup::new)));
                let ours = self.server.load(SECOND);
                while_idle.push(Sample::new(rates(SECOND, || [vcpu_time(qemus[0])])[0], 1.0));
                drop(groups);
                pairs.push([ours, before.midpoint(self.alone())]);
            }
            self.web_rows(Idle, name, &pairs, stated);
            self.row(
                Idle,
                &format!("indexer's core once lighttpd rests, {name}"),
                PERCENT,
                &while_idle,
            );
        }
    }

    /// The loop iterations of the indexer, and of an encoder.
    fn work(&self, encoder: &WorkCounter) -> [f64; 2] {
        [self.indexer.iterations(), encoder.iterations()]
    }

    fn qemus(&self) -> [u32; 2] {
        [&self.batch, &self.web].map(Guest::qemu_pid)
    }

    /// The indexer's part of the time for which the guests run.
    fn time_share(&self, length: Duration) -> f64 {
        let qemus = self.qemus();
        part(rates(length, || qemus.map(vcpu_time)))
    }

    pub fn shares(&mut self, encoder: &WorkCounter) {
        let (qemus, (rounds, length)) = (self.qemus(), self.args.pick((3, 10), (1, 3)));
        let measure = |length| {
            let counts = || {
                let ([a, b], [c, d]) = (self.work(encoder), qemus.map(vcpu_time));
                [a, b, c, d]
            };
            let [work, other_work, time, other_time] = rates(length, counts);
            [part([work, other_work]), part([time, other_time])]
        };
        let (mut work, mut time) = (Vec::new(), Vec::new());
        for _ in 0..rounds {
            let baseline = measure(2 * SECOND);
            self.apply("share.toml", SHARE);
            let ours = measure(length * SECOND);
            self.clear();
            work.push(Sample::new(ours[0], baseline[0]));
            time.push(Sample::new(ours[1], baseline[1]));
        }
        for (name, samples) in
            [("1 of 9 shares, by work done", work), ("1 of 9 shares, by vCPU time", time)]
        {
            self.row(Priority, name, PERCENT, &samples).target(Target::OursNear(11.1, 1.0));
        }
    }

    /// Against four encoders, as in the paper.
    pub fn priority(&mut self) {
        self.web.sh("for n in 2 3 4; do client spin encoder$n; done").ok();
        let hybrid = format!("autonomous = '50%'\n{SHARE}");
        let policies = [
            (Priority, "1 of 9 shares, against 4 encoders", SHARE, "5.6.2", Some(Value(12.0))),
            (Priority, "last in order, against 4 encoders", ORDER, "", None),
            (Hybrid, "1 of 9 shares, 50% autonomous", &hybrid, "5.8", Some(Value(16.0))),
        ];
        let (mut shares, (rounds, length)) =
            (Measurements::default(), self.args.pick((3, 5), (1, 2)));
        for _ in 0..rounds {
            shares.push("none", self.time_share(SECOND));
            let [batch, web] = self.qemus().map(CpuGroup::new);
            let groups = [batch.weight(100), web.weight(800)];
            shares.push("weights", self.time_share(length * SECOND));
            drop(groups);
            for (_, name, policy, ..) in policies {
                self.apply("priority.toml", policy);
                shares.push(name, self.time_share(length * SECOND));
            }
            self.clear();
        }
        self.web.sh("killall encoder2 encoder3 encoder4").ok();
        self.row(
            Priority,
            "weights 8:1, against 4 encoders",
            PERCENT,
            &shares.pairs("weights", "none"),
        );
        for (experiment, name, _, section, stated) in policies {
            let baseline = if experiment == Hybrid { policies[0].1 } else { "none" };
            self.row(experiment, name, PERCENT, &shares.pairs(name, baseline))
                .paper(section, stated);
        }
    }

    fn apply_hybrid(&self, percent: u32) {
        self.apply("idle.toml", &format!("autonomous = '{percent}%'\n{IDLE}"));
    }

    pub fn hybrid_throughput(&mut self) {
        let mut pairs = AUTONOMOUS.map(|_| Vec::new());
        for _ in 0..self.args.pick(5, 1) {
            let alone = self.alone();
            for (percent, pairs) in AUTONOMOUS.into_iter().zip(&mut pairs) {
                self.apply_hybrid(percent);
                pairs.push([self.server.load(SECOND), alone]);
            }
            self.clear();
        }
        for (percent, pairs) in AUTONOMOUS.into_iter().zip(pairs) {
            let stated = (percent == 50).then_some(("5.8", 9.7, 8.8));
            self.web_rows(Hybrid, &format!("{percent}% autonomous"), &pairs, stated).at(
                "lighttpd's throughput",
                "% autonomous",
                percent,
            );
        }
    }

    /// Compares each `autonomous` percentage with 100%, at which the policy holds nothing.
    pub fn hybrid(&mut self, encoder: &WorkCounter) {
        let (mut parts, (rounds, length)) =
            (Measurements::default(), self.args.pick((3, 2), (1, 1)));
        for percent in (0..rounds).flat_map(|_| AUTONOMOUS) {
            self.apply_hybrid(percent);
            sleep(SECOND / 2);
            parts.push(percent, part(rates(length * SECOND, || self.work(encoder))));
        }
        self.clear();
        for percent in AUTONOMOUS {
            let name = format!("indexer's work, {percent}% autonomous");
            self.row(Hybrid, &name, PERCENT, &parts.pairs(&percent.to_string(), "100")).at(
                "The indexer's part",
                "% autonomous",
                percent,
            );
        }
    }
}

/// The first value as a fraction of the sum.
fn part([first, second]: [f64; 2]) -> f64 {
    first / (first + second)
}
