//! What the scheduler's loop costs the host, and a web server that shares its core.

use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use yagura_testkit::Run;

use super::{EVERY_QUANTUM, Fixture, IDLE, SECOND, SHARE, pin, rates};
use crate::bench::introspect::add_processes;
use crate::bench::papers::Experiment::{Loop, Quantum};
use crate::bench::results::{PERCENT, Sample, Target};

const QUANTA_MS: [u32; 3] = [1, 10, 100];

fn bare_loop() -> f64 {
    let spent = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
    let (before, start) = (spent(), Instant::now());
    (0..200).for_each(|_| sleep(Duration::from_millis(10)));
    (spent() - before).div_duration_f64(start.elapsed())
}

impl Fixture<'_> {
    pub fn costs(&mut self) {
        for (count, most, stated) in [(500, 0.3, ("5.2", 0.3, 0.3)), (2000, 1.0, ("5.2", 1.5, 1.3))]
        {
            add_processes(&self.web, count, 0);
            self.loop_cost(count, most);
            self.signal_spinners("STOP");
            self.web_cost(count, stated);
            self.signal_spinners("CONT");
        }
    }

    fn signal_spinners(&self, signal: &str) {
        self.web.sh(&format!("killall -{signal} encoder")).ok();
        self.batch.sh(&format!("killall -{signal} indexer")).ok();
    }

    /// Against a thread that only wakes once a quantum. Both guests run, so both are read each time.
    fn loop_cost(&mut self, count: u32, most: f64) {
        for (name, policy, target) in
            [("stable", IDLE, Target::OursBelow(most)), ("changing", SHARE, Target::None)]
        {
            self.apply("cost.toml", policy);
            sleep(2 * SECOND);
            let (rounds, length) = self.args.pick((3, 5), (1, 2));
            let round = |_| {
                let [ours] = rates(length * SECOND, || [self.count("loop_cpu_ns") / 1e9]);
                Sample::new(ours, bare_loop())
            };
            let samples: Vec<_> = (0..rounds).map(round).collect();
            self.clear();
            let name = format!("the loop at {count} processes, {name} decisions");
            self.row(Loop, &name, PERCENT, &samples).target(target);
        }
    }

    /// `stated` is the paper's loss at a quantum of 10 ms, in throughput and in response time.
    fn web_cost(&mut self, count: u32, stated: (&str, f64, f64)) {
        let (daemon, mut pairs) = (self.lab.node_pid("a").unwrap(), QUANTA_MS.map(|_| Vec::new()));
        pin(daemon, self.cores[1]);
        let mut before = self.server.load(SECOND);
        for _ in 0..self.args.pick(7, 1) {
            for (quantum, pairs) in QUANTA_MS.into_iter().zip(&mut pairs) {
                // A script, since the loop then wakes in every quantum, as in the paper.
                self.apply("quantum.lua", &format!("set_quantum({quantum}); {EVERY_QUANTUM}"));
                let ours = self.server.load(SECOND);
                self.clear();
                let after = self.server.load(SECOND);
                pairs.push([ours, std::mem::replace(&mut before, after).midpoint(after)]);
            }
        }
        pin(daemon, self.cores[0]);
        for (quantum, pairs) in QUANTA_MS.into_iter().zip(pairs) {
            let name = format!("{count} processes, {quantum} ms");
            self.web_rows(Quantum, &name, &pairs, (quantum == 10).then_some(stated)).at(
                &format!("Throughput, with {count} processes"),
                "quantum in ms",
                quantum,
            );
        }
    }
}
