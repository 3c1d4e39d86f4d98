//! The scheduler, with two QEMUs on one core and everything else on another.

mod accuracy;
mod cgroup;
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
use self::web::{Load, Web};
use super::Args;
use super::papers::Experiment;
use super::results::{MILLIS, PERCENT, PaperResult, Results, Row, Sample, Unit};

const SECOND: Duration = Duration::from_secs(1);
const IDLE: &str = "[[idle]]\nprocess = 'indexer'";
const SHARE: &str = "[[share]]
groups = [{ vm = 'web', process = 'encoder.*', weight = 8 }, { vm = 'batch', process = 'indexer', weight = 1 }]";
/// A policy that holds nothing, and for which the loop never backs off.
const EVERY_QUANTUM: &str = "sched_loop(function() end)";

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

    /// Adds rows for lighttpd's response times and its throughput, and returns the latter. Each pair is
    /// a measurement and its baseline. `stated` is the paper's section, with the percentages by which
    /// it has the throughput fall and the response time rise.
    fn web_rows(
        &mut self,
        experiment: Experiment,
        name: &str,
        pairs: &[[Load; 2]],
        stated: Option<(&str, f64, f64)>,
    ) -> &mut Row {
        let samples = |of: fn(&Load) -> f64| {
            Vec::from_iter(pairs.iter().map(|[ours, baseline]| Sample::new(of(ours), of(baseline))))
        };
        let section = stated.map_or("", |(section, ..)| section);
        let title = |what| format!("lighttpd's {what}, {name}");
        self.row(experiment, &title("mean response"), MILLIS, &samples(|it| it.mean_response))
            .paper(section, stated.map(|(.., rise)| PaperResult::Ratio(1.0 + rise / 100.0)));
        self.row(experiment, &title("99th percentile"), MILLIS, &samples(|it| it.slow_response));
        let share =
            |[ours, baseline]: &[Load; 2]| Sample::new(ours.throughput / baseline.throughput, 1.0);
        self.row(
            experiment,
            &title("throughput"),
            PERCENT,
            &Vec::from_iter(pairs.iter().map(share)),
        )
        .paper(section, stated.map(|(_, fall, _)| PaperResult::Value(100.0 - fall)))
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
        server.load(3 * SECOND);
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
            fixture.idle_time_by_cgroups();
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
