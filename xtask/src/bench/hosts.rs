//! Migrates the operator's VM back and forth between two hosts that are already set up.

use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::Value;
use yagura_testkit::{Run, TIMEOUT};

use super::measurements::Measurements;
use super::papers::Experiment;
use super::results::{MILLIS, Results, Target};

#[derive(clap::Args)]
#[group(id = "real")]
pub struct Args {
    /// VM for the `hosts` benchmark to migrate. Some runs are unencrypted, so use a VM that holds
    /// no secrets
    #[arg(long)]
    vm: Option<String>,
    /// Host for the `hosts` benchmark: its name in the other host's config, and the command that
    /// runs yagura on it as root, such as 'b=ssh b yagura'. Give this twice, the VM's current host
    /// first
    #[arg(long = "host", value_name = "NAME=COMMAND", value_parser = Host::parse)]
    hosts: Vec<Host>,
}

#[derive(Clone)]
struct Host {
    name: String,
    command: Vec<String>,
}

impl Host {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let parts =
            text.split_once('=').filter(|(name, line)| !name.is_empty() && !line.trim().is_empty());
        let (name, line) = parts.ok_or("expected NAME=COMMAND")?;
        Ok(Self { name: name.into(), command: line.split_whitespace().map(String::from).collect() })
    }

    fn run_json(&self, line: &str) -> Value {
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).args(line.split_whitespace()).arg("--json");
        let (status, output, errors) = command.start().finish_within(30 * TIMEOUT);
        assert!(status.success(), "{}: `yagura {line}` failed: {errors}", self.name);
        serde_json::from_str(&output).unwrap()
    }
}

impl Args {
    pub fn are_given(&self) -> bool {
        self.vm.is_some() || !self.hosts.is_empty()
    }

    pub fn check(&self, benchmark: Option<&str>) -> Result<()> {
        ensure!(
            self.vm.is_some() && self.hosts.len() == 2
                || !self.are_given() && benchmark != Some("hosts"),
            "the `hosts` benchmark needs --vm and two --host options"
        );
        Ok(())
    }
}

pub fn run(args: &super::Args, results: &mut Results) {
    let (vm, hosts) = (args.hosts.vm.as_ref().unwrap(), &args.hosts.hosts);
    let shown = hosts[0].run_json(&format!("vm show {vm}"));
    results.accel = shown["accel"].as_str().unwrap_or_default().into();
    let (mut measurements, rounds) = (Measurements::default(), args.pick(5, 1));
    for round in 1..=rounds {
        eprintln!("measuring: round {round} of {rounds}");
        for (mode, options) in [
            ("none", "--keep 50% --protect none"),
            ("sealed", "--keep 50%"),
            ("selective", "--keep 50% --protect selective"),
            ("whole", ""),
        ] {
            let report =
                hosts[0].run_json(&format!("migrate {vm} --to {} {options}", hosts[1].name));
            for key in ["total_ms", "downtime_ms"] {
                measurements.push(format!("{mode} {key}"), report[key].as_f64().unwrap() / 1e3);
            }
            // Migrate it back, unsplit.
            hosts[1].run_json(&format!("migrate {vm} --to {}", hosts[0].name));
        }
    }
    results.begin(Experiment::Hosts);
    for (mode, target) in
        [("sealed", Target::RatioAtMost(1.2)), ("selective", Target::None), ("whole", Target::None)]
    {
        let samples = |key| measurements.pairs(&format!("{mode} {key}"), &format!("none {key}"));
        results
            .add(format!("{vm}: {mode}, against none"), MILLIS, &samples("total_ms"))
            .target(target);
        results
            .add(format!("{vm}: downtime, {mode}"), MILLIS, &samples("downtime_ms"))
            .target(Target::OursBelow(50.0));
    }
}
