//! The scheduler, with two QEMUs on one core and everything else on another.

mod accuracy;
mod cost;
mod counter;
mod policies;
mod web;

use std::fs;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde_json::Value;
use yagura_testkit::{Guest, Lab, Run, build_client, eventually};

use self::counter::WorkCounter;
use self::web::Web;
use super::Args;
use super::papers::Experiment;
use super::results::{Results, Row, Sample, Unit};

const SECOND: Duration = Duration::from_secs(1);
const IDLE: &str = "[[idle]]\nprocess = 'indexer'";

struct Fixture<'a> {
    args: &'a Args,
    results: &'a mut Results,
    lab: &'a Lab,
    web: Guest<'a>,
    batch: Guest<'a>,
    server: Web,
    indexer: WorkCounter,
    /// How the guests' processes are held.
    hold_method: &'static str,
    /// The core for the daemon and this process, and the core for the guests.
    cores: [usize; 2],
}

/// How much each counter grows per second.
fn rates<const N: usize>(length: Duration, counts: impl Fn() -> [f64; N]) -> [f64; N] {
    let (before, start) = (counts(), Instant::now());
    sleep(length);
    let (after, seconds) = (counts(), start.elapsed().as_secs_f64());
    std::array::from_fn(|n| (after[n] - before[n]) / seconds)
}

fn pin(pid: u32, core: usize) {
    Command::new("taskset").args(["-apc", &core.to_string(), &pid.to_string()]).ok();
}

impl Fixture<'_> {
    fn row(
        &mut self,
        experiment: Experiment,
        name: &str,
        unit: Unit,
        samples: &[Sample],
    ) -> &mut Row {
        let row = self.results.begin(experiment).add(
            format!("{}: {name}", self.hold_method),
            unit,
            samples,
        );
        eprintln!("{}: {:.2} against {:.2}", row.name, row.ours, row.baseline);
        row
    }

    fn status(&self) -> Value {
        self.lab.yagura("sched status --all --json").json()
    }

    /// Applies a policy, and waits until the scheduler accounts for both guests.
    fn apply(&self, file: &str, policy: &str) {
        let file = self.lab.scratch().join(file);
        fs::write(&file, policy).unwrap();
        self.lab.yagura("sched apply").arg(file).ok();
        eventually("both are scheduled", || {
            let status = self.status();
            status["processes"].as_array().unwrap().iter().filter(|one| one["pid"] == 1).count()
                == 2
        });
    }

    fn clear(&self) {
        self.lab.yagura("sched clear").ok();
    }

    /// A counter from `sched status`.
    fn count(&self, key: &str) -> f64 {
        self.lab.yagura("sched status --json").json()[key].as_f64().unwrap()
    }
}

pub fn run(args: &Args, results: &mut Results) {
    let all = sched_getaffinity(None).unwrap();
    let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| all.is_set(core)).collect();
    let [ours, .., theirs] = cores[..] else { panic!("this benchmark needs two cores") };
    let mut one = CpuSet::new();
    one.set(ours);
    sched_setaffinity(None, &one).unwrap();
    let hold_methods =
        [("proxy", ""), ("memory", "--hold memory --no-proxy --link none"), ("opaque", "--opaque")];
    for (hold_method, options) in hold_methods {
        let lab = args.lab();
        let (client, server) = (build_client(lab.scratch()).program, Web::prepare(lab.scratch()));
        let disk = lab.scratch().join("disk");
        fs::write(&disk, [0; 4096]).unwrap();
        let options = format!("--kernel {} --memory 1GiB --with {client} {options}", args.kernel);
        let web = lab.up("web", &format!("{options} {}", server.options()));
        let batch = lab.up(
            "batch",
            &format!("{options} -- -drive file={},format=raw,if=virtio", disk.display()),
        );
        [&web, &batch].into_iter().for_each(|vm| pin(vm.qemu_pid(), theirs));
        results.set_accel_from(&web);
        server.start(&web);
        server.throughput(3 * SECOND);
        let indexer = WorkCounter::spin(&batch, "indexer");
        let mut fixture = Fixture {
            args,
            results,
            lab: &lab,
            web,
            batch,
            server,
            indexer,
            hold_method,
            cores: [ours, theirs],
        };
        // What does not depend on how processes are held is measured once.
        let in_full = hold_method == "proxy";
        fixture.idle_time();
        if in_full {
            fixture.hybrid_throughput();
        }
        let encoder = WorkCounter::spin(&fixture.web, "encoder");
        fixture.shares(&encoder);
        fixture.charges();
        fixture.delays();
        if in_full {
            fixture.priority();
            fixture.hybrid(&encoder);
            fixture.interval();
            fixture.costs();
        }
    }
}
