//! SEmigrate's experiments: each kind of protection, in a split and in the paging after it.

use std::fs;
use std::path::PathBuf;

use yagura_testkit::{Lab, Run, Running, build_client};

use super::{GUEST_OVERHEAD_MIB, MigrationGuest, half_of, standard_use};
use crate::bench::Args;
use crate::bench::measurements::{Measurements, cpu_seconds, in_turn, timed};
use crate::bench::papers::Experiment;
use crate::bench::results::PaperResult::{Added, Ratio, Value};
use crate::bench::results::Target::{self, RatioAtMost};
use crate::bench::results::{MILLIS, NANOS, PERCENT, Results};

/// The paper's first baseline, but without the free pages.
const UNIFORM: &str = "uniform";
/// The paper's baselines as it has them, which also encrypt and send the free pages.
const UNIFORM_WITH_FREE: &str = "uniform with free pages";
const SEALED_WITH_FREE: &str = "sealed with free pages";
const HOSTS: [&str; 3] = ["source", "main host", "store"];
const PROCESS: &str = "process = 'client'";
const RULES: [(&str, &str); 5] = [
    ("code", "{ code = true }"),
    ("process", "{ PROCESS }"),
    ("range", "{ PROCESS, program = 'PROGRAM', pointer = 'planted', size = 'planted_len' }"),
    ("selective", "{ code = true }, { PROCESS }"),
    ("unchecked", "{ code = true }, { PROCESS, checks_own_data = true }"),
];

struct Fixture<'a> {
    lab: &'a Lab,
    guest: MigrationGuest<'a>,
    /// The re-encrypting store, and its address.
    encrypting: (Running, String),
    /// How many MiB the guest has used and freed.
    freed: u64,
    measurements: Measurements,
}

pub fn run(args: &Args, results: &mut Results) {
    let (lab, memory) = (args.lab(), args.memory(2048, 640));
    let (client, (used, freed)) = (build_client(lab.scratch()).program, standard_use(memory));
    let guest = MigrationGuest::boot(&lab, "bench", args, memory);
    results.set_accel_from(&guest.vm);
    let identity = lab.scratch().join("encrypting.pem");
    lab.yagura("enrol encrypting --store --out").arg(&identity).ok();
    let mut store = args.measure("store").arg(identity).arg(lab.store_dir("encrypting")).start();
    let address = store.expect("127.0.0.1");
    let mut fixture = Fixture {
        lab: &lab,
        guest,
        encrypting: (store, address),
        freed,
        measurements: Measurements::default(),
    };
    for (name, rules) in RULES {
        let rules = rules.replace("PROCESS", PROCESS).replace("PROGRAM", &client);
        fs::write(fixture.policy(name), format!("exempt = [{rules}]")).unwrap();
    }

    fixture.guest.fill(used, fixture.freed);
    fixture.classify(args, results);
    fixture.split("sealed", &half_of(used), true);
    fixture.measurements = Measurements::default();
    let baselines = ["none", UNIFORM, UNIFORM_WITH_FREE, SEALED_WITH_FREE, "sealed"];
    let (modes, rounds) = ([baselines, RULES.map(|(name, _)| name)].concat(), args.pick(7, 1));
    for round in 0..rounds {
        eprintln!("measuring: round {} of {rounds}", round + 1);
        for mode in in_turn(round, &modes) {
            fixture.split(mode, &half_of(used), round < 3 && !mode.ends_with("free pages"));
        }
    }
    fixture.times(results);
    fixture.cpu_use(results);
    fixture.in_use(args.pick(2, 1), results);
}

impl Fixture<'_> {
    fn policy(&self, name: &str) -> PathBuf {
        self.lab.scratch().join(name).with_extension("toml")
    }

    /// Splits the guest, optionally runs the workload, and makes it whole again.
    fn split(&mut self, mode: &str, keep: &str, run_workload: bool) {
        let (lab, guest, (encrypting, address)) = (self.lab, &self.guest, &self.encrypting);
        let (options, store) = match mode {
            UNIFORM | UNIFORM_WITH_FREE => {
                (format!("--replicas 1 --store {address} --protect none"), encrypting.pid())
            }
            "none" => {
                ("--replicas 1 --store s1 --protect none".into(), lab.node_pid("s1").unwrap())
            }
            "sealed" | SEALED_WITH_FREE => {
                ("--replicas 1 --store s1".into(), lab.node_pid("s1").unwrap())
            }
            rule => (
                format!(
                    "--replicas 1 --store s1 --protect selective --policy {}",
                    self.policy(rule).display()
                ),
                lab.node_pid("s1").unwrap(),
            ),
        };
        let hosts = [guest.vm.host(), guest.vm.other_host()];
        hosts.iter().for_each(|host| {
            lab.configure(host, &format!("pages_in_tls = {}", mode.starts_with(UNIFORM)))
        });
        let pids = [lab.node_pid(hosts[0]).unwrap(), lab.node_pid(hosts[1]).unwrap(), store];
        let mut measure = |phase: &str, work: &dyn Fn() -> f64| {
            let before = pids.map(cpu_seconds);
            let (seconds, wall) = timed(work);
            self.measurements.push(format!("{mode} {phase}"), seconds);
            for ((host, pid), before) in HOSTS.into_iter().zip(pids).zip(before) {
                self.measurements
                    .push(format!("{mode} {phase} {host}"), (cpu_seconds(pid) - before) / wall);
            }
        };
        // Make QEMU map every page again, since a migration leaves them unmapped.
        guest.sweep();
        // No option makes Yagura send free pages. So for those baselines, a process keeps them.
        let sends_free = mode.ends_with("free pages");
        match sends_free {
            true => _ = guest.run(&format!("client keep {}", self.freed)),
            false => guest.spend(self.freed),
        }
        guest.warm_up();
        measure("split", &|| guest.migrate(&format!("{keep} {options}"))[0]);
        if run_workload {
            measure("workload", &|| guest.sweep());
        }
        if sends_free {
            guest.run("kill $(pidof client | tr ' ' '\\n' | sort -n | tail -1)");
        }
        guest.make_whole();
    }

    fn times(&self, results: &mut Results) {
        use Experiment::{Split, Uniform, Workload};
        let unstated = ("", None);
        let stated = |section, ratio| (section, Some(Ratio(ratio)));
        for (ours, baseline, split, workload) in [
            (UNIFORM, "none", stated("2.2", 2.7), stated("2.2", 1.6)),
            ("sealed", UNIFORM, stated("5.1", 0.89), stated("5.1", 0.93)),
            ("sealed", "none", unstated, unstated),
            ("code", "sealed", unstated, unstated),
            ("process", "sealed", unstated, unstated),
            ("range", "sealed", unstated, unstated),
            ("unchecked", "sealed", unstated, unstated),
            ("code", UNIFORM, unstated, unstated),
            ("process", UNIFORM, stated("5.2.1", 0.89), stated("5.2.2", 0.85)),
            ("range", UNIFORM, unstated, stated("5.2.2", 0.88)),
            ("range", "process", stated("5.2.1", 1.04), unstated),
            ("unchecked", UNIFORM, unstated, unstated),
            ("selective", UNIFORM, unstated, stated("5.2.2", 0.81)),
            ("selective", "sealed", unstated, stated("5.2.2", 0.87)),
            ("selective", "none", stated("5.2.1", 1.54), stated("5.2.2", 1.28)),
        ] {
            for (phase, experiment, (section, stated)) in
                [("split", Split, split), ("workload", Workload, workload)]
            {
                let samples = self
                    .measurements
                    .pairs(&format!("{ours} {phase}"), &format!("{baseline} {phase}"));
                let row = (results.begin(if ours == UNIFORM { Uniform } else { experiment }))
                    .add(format!("{phase}: {ours}, against {baseline}"), MILLIS, &samples)
                    .paper(section, stated);
                if phase == "split" && baseline == "sealed" {
                    row.target(RatioAtMost(1.0));
                }
                // The slow, emulated part of the time is in both measurements.
                if phase == "workload" && baseline == "none" {
                    row.mark_emulation_bias();
                }
            }
        }
        for (baseline, stated) in [(SEALED_WITH_FREE, 0.65), (UNIFORM_WITH_FREE, 0.57)] {
            let samples = self.measurements.pairs("selective split", &format!("{baseline} split"));
            let name = format!("split: selective, against {baseline}");
            results
                .begin(Split)
                .add(name, MILLIS, &samples)
                .paper("5.2.1", Ratio(stated))
                .target(RatioAtMost(0.65));
        }
    }

    fn cpu_use(&self, results: &mut Results) {
        for (experiment, phase, hosts) in [
            (Experiment::SplitCpu, "split", &HOSTS[..]),
            (Experiment::WorkloadCpu, "workload", &HOSTS[1..]),
        ] {
            for (mode, &host) in ["none", "sealed", "selective"]
                .into_iter()
                .flat_map(|mode| hosts.iter().map(move |host| (mode, host)))
            {
                let (section, stated) = match (phase, mode, host) {
                    ("split", "sealed", "store") => ("5.1", Some(Added(-45.0))),
                    ("split", "selective", "store") => ("5.2.1", Some(Added(-43.0))),
                    ("workload", "sealed", "store") => ("5.1", Some(Added(-9.0))),
                    ("workload", "selective", _) => ("5.2.2", Some(Added(-9.0))),
                    _ => ("", None),
                };
                let samples = self
                    .measurements
                    .pairs(&format!("{mode} {phase} {host}"), &format!("{UNIFORM} {phase} {host}"));
                results
                    .begin(experiment)
                    .add(format!("{phase}: CPU of the {host}, {mode}"), PERCENT, &samples)
                    .paper(section, stated);
            }
        }
    }

    fn in_use(&mut self, rounds: usize, results: &mut Results) {
        eprintln!("measuring: against memory in use");
        let full = self.guest.memory - GUEST_OVERHEAD_MIB.max(self.guest.memory / 12);
        let (levels, mut times) = ([1, full / 3, full * 2 / 3, full], Measurements::default());
        for _ in 0..rounds {
            for (mode, used) in
                levels.map(|used| ("selective", used)).into_iter().chain([(UNIFORM, full)])
            {
                self.guest.fill(used, 0);
                self.freed = full - used;
                self.split(mode, "--keep 50%", false);
                times.push(
                    format!("{mode} {used}"),
                    *self.measurements[&format!("{mode} split")].last().unwrap(),
                );
            }
        }
        for (used, stated) in
            levels.into_iter().zip([Some(Ratio(0.37)), None, None, Some(Ratio(0.85))])
        {
            let samples = times.pairs(&format!("selective {used}"), &format!("{UNIFORM} {full}"));
            (results.begin(Experiment::InUse).add(
                format!("split, with {used} MiB in use"),
                MILLIS,
                &samples,
            ))
            .paper("5.2.1", stated)
            .at("A selective split", "MiB in use", used as f64);
        }
    }

    fn classify(&self, args: &Args, results: &mut Results) {
        let (mut classifier, mut times) = (args.measure("classify"), Measurements::default());
        classifier.arg(self.guest.vm.ram_file()).args(RULES.map(|(name, _)| self.policy(name)));
        (0..args.pick(5, 2)).for_each(|_| times.read("", &classifier.ok()));
        for (kind, stated) in [
            ("free", Some(27.0)),
            ("code", None),
            ("process", Some(27.0 * 6.2)),
            ("range", Some(27.0 * 6.2 + 48.0)),
            ("selective", Some(104.0)),
        ] {
            let exempt = times.get(&format!("{kind} exempt"));
            assert!(
                exempt.is_none_or(|pages| pages[0] > 1000.0),
                "the {kind} policy exempts too few pages: {}",
                exempt.map_or(0.0, |pages| pages[0])
            );
            let (name, samples) =
                (format!("classify a page: {kind}"), times.pairs(kind, "encrypt"));
            let row = results.begin(Experiment::Classify).add(name, NANOS, &samples);
            row.paper("5.3", stated.map(Value)).target(if kind == "free" {
                Target::None
            } else {
                RatioAtMost(0.1)
            });
        }
    }
}
