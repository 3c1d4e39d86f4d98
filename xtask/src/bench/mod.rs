//! Benchmarks on lab guests, each beside its baseline from the same run.
//!
//! Each runs as root in its own process, so that a failure does not stop the others.

mod bpf;
mod fleet;
mod hosts;
mod introspect;
mod isolation;
mod measurements;
mod migrate;
mod papers;
mod ram;
mod report;
mod results;
mod sched;

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, fs};

use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;
use yagura_testkit::{Lab, unpack_qemu};

use self::report::Record;
use self::results::Results;
use crate::{build, setup};

type Benchmark = fn(&Args, &mut Results);

/// This benchmark runs with the QEMU of Debian 12's backports first on the PATH.
const WITH_QEMU_10: &str = "migrate-qemu10";

const BENCHMARKS: [(&str, Benchmark); 14] = [
    ("bpf", bpf::run),
    ("migrate", migrate::against_qemu::usual),
    (WITH_QEMU_10, migrate::against_qemu::usual),
    ("domain", migrate::domain::run),
    ("large", migrate::against_qemu::large),
    ("link", migrate::against_qemu::slow_link),
    ("protect", migrate::protect::run),
    ("paging", migrate::paging::run),
    ("hosts", hosts::run),
    ("introspect", introspect::run),
    ("sched", sched::run),
    ("isolation", isolation::run),
    ("fleet", fleet::run),
    ("ram", ram::run),
];

#[derive(clap::Args)]
pub struct Args {
    /// Benchmark to run [default: all, except `hosts` unless --vm is given]
    #[arg(value_parser = PossibleValuesParser::new(BENCHMARKS.map(|(name, _)| name)))]
    name: Option<String>,
    /// Use fewer rounds and smaller guests, so that all benchmarks finish in under 20 minutes
    #[arg(long)]
    quick: bool,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
    /// Guest kernel: 6.1, 6.12 or a .deb file
    #[arg(long, default_value = "6.1")]
    kernel: String,
    /// Guest RAM in MiB for the migrate, domain, large, link, protect, paging and ram benchmarks [default:
    /// depends on the benchmark]
    #[arg(long, value_name = "MIB", value_parser = clap::value_parser!(u64).range(640..))]
    memory: Option<u64>,
    /// Largest number of guest processes in the introspect benchmark
    #[arg(long, value_name = "N", default_value_t = 4000, value_parser = clap::value_parser!(u32).range(500..=30000))]
    processes: u32,
    /// Number of guests in the fleet benchmark
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u32).range(2..))]
    vms: u32,
    /// Network speed in Mbit/s for the link benchmark
    #[arg(long, value_name = "MBIT/S", default_value_t = 1000, value_parser = clap::value_parser!(u64).range(100..))]
    bandwidth: u64,
    #[command(flatten)]
    hosts: hosts::Args,
    /// Internal: run the benchmark in this process, with these paths of `yagura` and
    /// `yagura-measure`
    #[arg(long, hide = true, num_args = 2)]
    programs: Vec<PathBuf>,
}

impl Args {
    fn pick<T>(&self, full: T, quick: T) -> T {
        if self.quick { quick } else { full }
    }

    /// In MiB.
    fn memory(&self, full: u64, quick: u64) -> u64 {
        self.memory.unwrap_or(self.pick(full, quick))
    }

    fn lab(&self) -> Lab {
        Lab::new(&self.programs[0])
    }

    fn measure(&self, task: &str) -> Command {
        let mut command = Command::new(&self.programs[1]);
        command.arg(task);
        command
    }

    fn wanted(&self) -> impl Iterator<Item = (&'static str, Benchmark)> {
        BENCHMARKS.into_iter().filter(|(name, _)| match &self.name {
            Some(wanted) => wanted == name,
            None => *name != "hosts" || self.hosts.are_given(),
        })
    }
}

pub fn run(args: &Args) -> Result<()> {
    if !args.programs.is_empty() {
        args.wanted().for_each(|(_, benchmark)| benchmark(args, &mut Results::default()));
        return Ok(());
    }
    args.hosts.check(args.name.as_deref())?;
    setup::install(&[setup::DEMO, setup::TESTS, setup::BENCH].concat())?;
    let programs = build(&["--release"], ["yagura", "yagura-measure"])?;
    let options: Vec<_> = env::args().skip(2).collect();
    fs::create_dir_all(report::DIR)?;

    let (mut rows, mut failed) = (Vec::new(), Vec::new());
    for (name, _) in args.wanted() {
        eprintln!("== {name}");
        let line = args
            .name
            .is_none()
            .then_some(name)
            .into_iter()
            .chain(options.iter().map(String::as_str));
        let (line, start): (Vec<_>, _) = (line.collect(), Instant::now());
        let qemu_dir = tempfile::Builder::new().prefix("yagura-qemu-").tempdir()?;
        let mut path = env::var("PATH")?;
        if name == WITH_QEMU_10 {
            path =
                format!("{}:{path}", unpack_qemu("bookworm-backports", qemu_dir.path()).display());
        }
        let mut own = setup::as_root(format!("PATH={path}"));
        own.arg(env::current_exe()?)
            .arg("bench")
            .args(&line)
            .arg("--programs")
            .args(&programs)
            .stderr(Stdio::inherit());
        let output = own.output()?;
        let record = Record {
            name: name.into(),
            command: format!("cargo xtask bench {}", line.join(" ")),
            machine: report::machine(&path),
            seconds: start.elapsed().as_secs(),
            failed: !output.status.success(),
            rows: serde_json::from_slice(&output.stdout).unwrap_or_default(),
        };
        record.save()?;
        if !args.json {
            println!("{}", report::table(&record));
        }
        failed.extend(record.failed.then_some(name));
        rows.extend(record.rows);
    }
    if args.json {
        println!("{}", serde_json::to_string_pretty(&rows)?);
    }
    if args.quick {
        eprintln!("{}", report::QUICK_CAVEAT);
    }
    eprintln!("The report is in {}", report::write(&BENCHMARKS.map(|(name, _)| name))?.display());
    ensure!(
        failed.is_empty(),
        "these benchmarks failed (see the errors above): {}",
        failed.join(", ")
    );
    Ok(())
}
