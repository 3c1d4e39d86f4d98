//! What the scheduler's loop costs the host, and a web server that shares its core.

use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use yagura_testkit::Run;

use super::{Fixture, IDLE, SECOND, pin, rates};
use crate::bench::introspect::add_processes;
use crate::bench::measurements::Measurements;
use crate::bench::papers::Experiment::{Loop, Quantum};
use crate::bench::results::{PERCENT, PaperResult, Sample, Target};

const QUANTA_MS: [u32; 3] = [1, 10, 100];

fn bare_loop() -> f64 {
    let spent = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
    let (before, start) = (spent(), Instant::now());
    (0..200).for_each(|_| sleep(Duration::from_millis(10)));
    (spent() - before).div_duration_f64(start.elapsed())
}

impl Fixture<'_> {
    pub fn costs(&mut self) {
        for (count, most, stated) in [(500, 0.3, 0.3), (2000, 1.0, 1.5)] {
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

    /// Against a thread that only wakes as often. Both guests run, so both are read in each quantum.
    fn loop_cost(&mut self, count: u32, most: f64) {
        self.apply("idle.toml", IDLE);
        sleep(SECOND);
        let (rounds, length) = self.args.pick((3, 5), (1, 2));
        let round = |_| {
            Sample::new(
                rates(length * SECOND, || [self.count("loop_cpu_ns") / 1e9])[0],
                bare_loop(),
            )
        };
        let samples: Vec<_> = (0..rounds).map(round).collect();
        self.clear();
        self.row(Loop, &format!("the loop at {count} processes"), PERCENT, &samples)
            .target(Target::OursBelow(most));
    }

    /// `stated` is the paper's throughput loss at a quantum of 10 ms, in percent.
    fn web_cost(&mut self, count: u32, stated: f64) {
        let (daemon, mut shares) = (self.lab.node_pid("a").unwrap(), Measurements::default());
        pin(daemon, self.cores[1]);
        let mut before = self.server.throughput(SECOND);
        for quantum in (0..self.args.pick(7, 1)).flat_map(|_| QUANTA_MS) {
            self.apply(
                "quantum.toml",
                &format!("quantum = '{quantum}ms'\n[[idle]]\nprocess = 'nothing'"),
            );
            let ours = self.server.throughput(SECOND);
            self.clear();
            let after = self.server.throughput(SECOND);
            shares.push(quantum, ours / std::mem::replace(&mut before, after).midpoint(after));
            shares.push("none", 1.0);
        }
        pin(daemon, self.cores[0]);
        for quantum in QUANTA_MS {
            let samples = shares.pairs(&quantum.to_string(), "none");
            (self.row(
                Quantum,
                &format!("lighttpd's throughput, {count} processes, {quantum} ms"),
                PERCENT,
                &samples,
            ))
            .paper("5.2", (quantum == 10).then_some(PaperResult::Value(100.0 - stated)))
            .at(
                &format!("Throughput, with {count} processes"),
                "quantum in ms",
                quantum,
            );
        }
    }
}
