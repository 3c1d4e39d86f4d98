//! The accuracy of the scheduler's CPU accounting and timing.

use std::collections::BTreeSet;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use serde_json::Value;
use yagura_testkit::Run;

use super::{EVERY_QUANTUM, Fixture, SECOND, WorkCounter, rates};
use crate::bench::measurements::timed;
use crate::bench::papers::Experiment::{Charge, Interval, Stop};
use crate::bench::results::{MILLIS, PERCENT, PaperResult, Sample, Target};

const QUANTUM: Duration = Duration::from_millis(10);
const TOGGLE_POLICY: &str =
    "local job, quanta = get_task_by_name(get_domain_by_name('batch'), 'NAME'), 0
sched_loop(function() quanta = quanta + 1; (quanta // 15 % 2 == 1 and suspend or resume)(job) end)";

fn cpu_of(processes: &Value, name: &str) -> f64 {
    let process = processes.as_array().unwrap().iter().find(|process| process["name"] == name);
    process.unwrap()["cpu_ns"].as_f64().unwrap() / 1e9
}

impl Fixture<'_> {
    /// Compares the scheduler's CPU accounting with each guest's own.
    pub fn charges(&mut self) {
        self.apply("none.toml", "");
        let (rounds, length) = self.args.pick((3, 4), (1, 2));
        for (vm, name) in [("web", "encoder"), ("batch", "indexer")] {
            let own = || {
                let stat = self
                    .lab
                    .yagura(&format!("lab sh {vm} --"))
                    .arg(format!("cut -d' ' -f14,15 /proc/$(pidof {name})/stat"))
                    .ok();
                stat.split_whitespace().map(|ticks| ticks.parse::<f64>().unwrap() / 100.0).sum()
            };
            let round = |_| {
                let [ours] = rates(length * SECOND, || [cpu_of(&self.status()["processes"], name)]);
                Sample::new(ours, rates(SECOND, || [own()])[0])
            };
            let samples: Vec<_> = (0..rounds).map(round).collect();
            (self.row(Charge, &format!("charge of the spinner in {vm}"), PERCENT, &samples))
                .target(Target::OursNear(50.0, 2.0))
                .paper("5.4", PaperResult::Ratio(0.5));
        }
        self.clear();
    }

    pub fn delays(&mut self) {
        let spinner = self.toggle_hold("indexer", &self.indexer, self.args.pick(90, 5));
        // Run the writer alone in its guest, so that every pause is caused by a hold.
        self.batch.sh("killall -STOP indexer").ok();
        let writer = WorkCounter::spin(&self.batch, "writer /dev/vda");
        let writer = self.toggle_hold("writer", &writer, self.args.pick(30, 5));
        self.batch.sh("killall -KILL writer; killall -CONT indexer").ok();

        for (kind, edges, target) in
            [("", spinner, Target::RatioAtMost(2.0)), (" in I/O", writer, Target::None)]
        {
            for (name, delays) in ["hold", "release"].into_iter().zip(edges) {
                let samples: Vec<_> =
                    delays.iter().map(|&delay| Sample::new(delay, QUANTUM.as_secs_f64())).collect();
                self.row(Stop, &format!("{name}{kind}, median"), MILLIS, &samples);
                let slow = samples[(samples.len() * 99).div_ceil(100) - 1];
                self.row(Stop, &format!("{name}{kind}, 99th percentile"), MILLIS, &[slow])
                    .target(target);
            }
        }
    }

    /// Repeatedly holds and releases a process. Returns the sorted delays of the holds and of the
    /// releases: from the start of the deciding quantum until the process last runs or first runs
    /// again.
    fn toggle_hold(&self, name: &str, counter: &WorkCounter, seconds: u32) -> [Vec<f64>; 2] {
        self.apply("flip.lua", &TOGGLE_POLICY.replace("NAME", name));
        let mut decisions = BTreeSet::new();
        let pauses = thread::scope(|scope| {
            let watcher = scope.spawn(|| counter.pauses(seconds * SECOND, 0.05));
            while !watcher.is_finished() {
                let status = self.lab.yagura("sched status --json").json();
                let is_held =
                    status["processes"].as_array().unwrap().iter().any(|one| one["held"] == true);
                decisions.extend(status["last_change_ns"].as_u64().map(|at| (at, is_held)));
                sleep(Duration::from_millis(70));
            }
            watcher.join().unwrap()
        });
        self.clear();
        let watched = pauses[0][0] - 0.075..pauses[pauses.len() - 1][1];
        [0, 1].map(|edge| {
            let ours = decisions.iter().filter(|(_, is_held)| *is_held == (edge == 0));
            // The host may have given the core to the other VM just before a hold.
            let delay =
                |at: f64| pauses.iter().map(|rest| rest[edge] - at).find(|&delay| delay > -0.075);
            let times = ours.map(|&(at, _)| at as f64 / 1e9).filter(|at| watched.contains(at));
            let mut delays: Vec<_> = times.filter_map(delay).map(|delay| delay.max(0.0)).collect();
            delays.sort_by(f64::total_cmp);
            delays
        })
    }

    pub fn interval(&mut self) {
        self.apply("interval.lua", EVERY_QUANTUM);
        let (rounds, length) = self.args.pick((3, 4), (1, 2));
        for (name, spinners) in [("interval, idle host", 0), ("interval, busy host", 2)] {
            let round = |_| {
                // They inherit the daemon's core.
                let end = Instant::now() + (length + 1) * SECOND + SECOND / 2;
                thread::scope(|scope| {
                    (0..spinners).for_each(|_| _ = scope.spawn(|| while Instant::now() < end {}));
                    let [quanta] = rates(length * SECOND, || [self.count("quanta")]);
                    Sample::new(
                        1.0 / quanta,
                        timed(|| (0..100).for_each(|_| sleep(QUANTUM))).1 / 100.0,
                    )
                })
            };
            let samples: Vec<_> = (0..rounds).map(round).collect();
            self.row(Interval, name, MILLIS, &samples).paper("5.3", PaperResult::Value(10.0));
        }
        self.clear();
    }
}
