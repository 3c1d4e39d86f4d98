//! Migrates one guest in several ways, ours and QEMU's, which take turns.

use std::thread::sleep;
use std::time::Duration;

use serde_json::json;
use yagura_testkit::Monitor;

use super::MigrationGuest;
use super::stock::{Mode, Qemu};
use super::workload::Workload;
use crate::bench::measurements::{Measurements, in_turn};
use crate::bench::results::{MILLIS, Results, Row};

/// For how long the workload's rate is measured before a migration, and again after it.
const STEADY: Duration = Duration::from_millis(700);
/// How long after a migration the workload counts as steady again.
const SETTLING: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub enum Arm<'a> {
    /// With a name, and the options of `yagura migrate`.
    Ours(&'a str, &'a str),
    Stock(Mode),
}

impl Arm<'_> {
    fn name(self) -> String {
        match self {
            Self::Ours(name, _) => name.into(),
            Self::Stock(Mode { channels, tls }) => {
                format!("QEMU{}, {channels} channels", if tls { " with TLS" } else { "" })
            }
        }
    }
}

pub struct Comparison<'a> {
    guest: &'a MigrationGuest<'a>,
    /// How many MiB the guest uses and frees before each of our migrations.
    freed: u64,
    workload: Option<Workload>,
    /// What QEMU migrates.
    copy: Option<Qemu>,
    measured: Measurements,
}

fn set_running(qemu: &mut Monitor, is_running: bool) {
    qemu.run(if is_running { "cont" } else { "stop" }, json!({}));
}

impl<'a> Comparison<'a> {
    pub fn new(guest: &'a MigrationGuest<'a>, freed: u64, workload: Option<Workload>) -> Self {
        Self { guest, freed, workload, copy: None, measured: Measurements::default() }
    }

    /// Copies the guest for QEMU's arms.
    pub fn copy_guest(&mut self) {
        self.guest.spend(self.freed);
        self.copy = Some(Qemu::private_copy_of(self.guest));
    }

    /// The first round is a warm-up for each side's first arm.
    pub fn run(&mut self, arms: &[Arm], rounds: usize) {
        let first = |is_ours| arms.iter().find(|arm| matches!(arm, Arm::Ours(..)) == is_ours);
        for &arm in [true, false].into_iter().filter_map(first) {
            self.migrate(arm);
        }
        for round in 0..rounds {
            eprintln!("measuring: round {} of {rounds}", round + 1);
            for arm in in_turn(round, arms) {
                let figures = self.migrate(arm);
                self.measured.read(&format!("{}: ", arm.name()), &figures);
            }
        }
    }

    /// Returns a line for each figure.
    fn migrate(&mut self, arm: Arm) -> String {
        match arm {
            Arm::Ours(_, options) => self.ours(options),
            Arm::Stock(mode) => self.stock(mode),
        }
    }

    fn ours(&self, options: &str) -> String {
        let guest = self.guest;
        guest.spend(self.freed);
        guest.warm_up();
        let finish = measure_loss(self.workload, &mut guest.monitor());
        let [time, downtime, until_running] = guest.migrate(options);
        let lost = finish(&mut guest.monitor());
        assert!(self.workload.is_none() || !lost.is_empty(), "the migration has damaged a page");
        if options.contains("--keep") {
            guest.make_whole();
        }
        format!("time {time}\ndowntime {downtime}\nuntil running {until_running}\n{lost}")
    }

    fn stock(&mut self, mode: Mode) -> String {
        let (copy, busy) = (self.copy.as_mut().expect("the guest is copied"), self.workload);
        // Only one of the two may use the cores.
        busy.inspect(|_| set_running(&mut self.guest.monitor(), false));
        let mut target = copy.destination();
        set_running(&mut copy.monitor, true);
        self.guest.warm_up();
        let finish = measure_loss(busy, &mut copy.monitor);
        let [time, downtime] = copy.precopy(&mut target, mode);
        let lost = finish(&mut target.monitor);
        busy.inspect(|_| set_running(&mut self.guest.monitor(), true));
        format!("time {time}\ndowntime {downtime}\n{lost}")
    }

    /// Whether a figure is known for any of these arms.
    pub fn has(&self, figure: &str, arms: &[Arm]) -> bool {
        arms.iter().any(|arm| self.measured.get(&format!("{}: {figure}", arm.name())).is_some())
    }

    /// Adds a row that compares one of our figures with the same figure of the best of `baselines`.
    pub fn row<'r>(
        &self,
        results: &'r mut Results,
        name: &str,
        ours: &str,
        baselines: &[Arm],
    ) -> &'r mut Row {
        let (_, figure) = ours.split_once(": ").unwrap();
        // QEMU's time ends when the guest runs.
        let figure = if figure == "until running" { "time" } else { figure };
        let names = baselines.iter().map(|arm| format!("{}: {figure}", arm.name()));
        let measured = names.filter(|name| self.measured.get(name).is_some());
        let (samples, best) = self.measured.against_best(ours, measured);
        results.add(format!("{name}; {}", best.split_once(": ").unwrap().0), MILLIS, &samples)
    }
}

/// Starts measuring the work that a migration costs. The result ends that, given the destination.
fn measure_loss(
    workload: Option<Workload>,
    source: &mut Monitor,
) -> impl FnOnce(&mut Monitor) -> String + use<> {
    let before = workload.map(|it| (it, it.rate(source, STEADY), it.read(source)));
    move |destination| {
        let Some((workload, rate_before, start)) = before else { return String::new() };
        sleep(SETTLING);
        let (end, rate_after) = (workload.read(destination), workload.rate(destination, STEADY));
        match rate_after > 0.0 {
            true => {
                format!("lost work {}", end.lost_since(start, rate_before.midpoint(rate_after)))
            }
            // Under emulation, QEMU 7.2's own migration loses writes.
            false => {
                eprintln!(
                    "the workload has found a wrong page, so this run's lost work is unknown"
                );
                String::new()
            }
        }
    }
}
