//! The watch over one boot: its baseline, its monitor, and the way from a suspicion to a finding.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use yagura_checks::report::{Cause, Finding, Report};
use yagura_guest_ram::{Access, GuestRam, Pin};
use yagura_introspect::{GuestOs, Query};
use yagura_walk::PAGE;

use crate::history::Key;
use crate::liveness::{Ailment, Liveness};
use crate::monitor::{Desk, Launcher, Monitor};
use crate::profile::deadline;
use crate::repair::Attempt;
use crate::words::Words;
use crate::{Baseline, Error, Machine, Pause, Profile, Response, Result, Settings};

/// How often a pause may find the kernel in the middle of something.
const TRIES: u32 = 5;
/// How many passes one pause may take, when each repair uncovers another.
const ROUNDS: u32 = 32;
const PATIENCE: Duration = Duration::from_secs(10);
const PAUSED_PATIENCE: Duration = Duration::from_secs(2);

pub struct Guard {
    pub os: Arc<dyn GuestOs>,
    pub ram: Arc<GuestRam>,
    pub profile: Profile,
    pub baseline: Baseline,
    pub monitor: Option<Monitor>,
    /// As of the last pass, kdump is saving this guest's memory, which is then neither repaired nor reset.
    pub is_dumping: bool,
    desk: Desk,
    liveness: Liveness,
    /// On a split VM, keeps the guarded bytes at home.
    pin: Option<Pin>,
}

pub struct Confirmed {
    pub key: Key,
    pub words: Words,
    pub fate: Fate,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Remains,
    /// A repair was written, and the pass that would have checked it failed.
    Unverified,
    Repaired,
}

#[derive(Default)]
pub struct Round {
    pub confirmed: Vec<Confirmed>,
    /// All that is amiss, if the pass could tell.
    pub amiss: Option<BTreeSet<Key>>,
    pub has_other_modules: bool,
}

// The kinds of key that are not a `Cause`. They are stored, so the numbers stay.
const PANIC: u8 = 100;
const OOPS: u8 = 101;
const STALLED_CLOCK: u8 = 102;
const STUCK_CPU: u8 = 103;
const MORE: u8 = 104;

fn key_of(ailment: Ailment) -> Key {
    match ailment {
        Ailment::Panic => (PANIC, 0),
        Ailment::Oops(count) => (OOPS, count),
        Ailment::StalledClock => (STALLED_CLOCK, 0),
        Ailment::StuckCpu { cpu, .. } => (STUCK_CPU, cpu as u64),
    }
}

fn findings(report: &Report) -> impl Iterator<Item = (Key, Cause, &Finding)> {
    report
        .findings()
        .iter()
        .filter_map(|found| found.cause().map(|cause| ((cause as u8, found.address), cause, found)))
}

fn keys(report: &Report, ailments: &[Ailment]) -> BTreeSet<Key> {
    let more = (report.more > 0).then_some((MORE, report.more));
    findings(report)
        .map(|(key, ..)| key)
        .chain(ailments.iter().copied().map(key_of))
        .chain(more)
        .collect()
}

/// Pauses the VM, if this boot is what it runs and `ram` is all of its memory. A pointer into memory that
/// the checks do not know of would look like a wild one.
fn pause<'a>(
    machine: &'a dyn Machine,
    os: &dyn GuestOs,
    ram: &Arc<GuestRam>,
) -> Result<Box<dyn Pause + 'a>> {
    let resets = machine.resets();
    // An emulated vCPU's registers can be read in the middle of a switch between page tables.
    for _ in 0..3 {
        let pause = machine.pause()?.ok_or(Error::NotNow("paused, or migrating"))?;
        if !Arc::ptr_eq(&machine.ram(), ram) {
            return Err(Error::NotNow("gaining or losing memory"));
        }
        if !os.is_current() || machine.resets() != resets {
            break;
        }
        if pause.cpus().iter().any(|&(tables, _)| os.runs_on(tables)) || pause.is_in_nested_guest()
        {
            return Ok(pause);
        }
        drop(pause);
        sleep(Duration::from_millis(2));
    }
    Err(yagura_introspect::Error::NoKernel.into())
}

fn take(
    machine: &dyn Machine,
    (os, ram): (&dyn GuestOs, &Arc<GuestRam>),
    profile: &Profile,
    old: Option<&Baseline>,
) -> Result<Baseline> {
    let attempt = || pause(machine, os, ram).and_then(|_pause| Baseline::take(profile, ram, old));
    if ram.file().is_paged() {
        // Brings its pages home while the guest still runs.
        drop(Baseline::take(profile, ram, old));
    }
    let baseline = (1..TRIES).fold(attempt(), |outcome, _| match outcome {
        Err(Error::NotNow(_)) => {
            sleep(Duration::from_millis(10));
            attempt()
        }
        outcome => outcome,
    })?;
    if let Err(error) = baseline.save(machine.folder()) {
        tracing::warn!(vm = machine.name(), %error, "the next daemon will take a new baseline");
    }
    Ok(baseline)
}

impl Guard {
    /// Also returns whether the baseline is new.
    pub fn new(
        machine: &dyn Machine,
        (os, ram): (Arc<dyn GuestOs>, Arc<GuestRam>),
        profile: Profile,
    ) -> Result<(Self, bool)> {
        let stored = Baseline::load(machine.folder(), &profile.plan, &profile.boot)?;
        let is_new = stored.is_none();
        let baseline = stored.map_or_else(|| take(machine, (&*os, &ram), &profile, None), Ok)?;
        let (desk, liveness) = (Desk::new()?, Liveness::after(baseline.oopses()));
        Ok((
            Self {
                os,
                ram,
                profile,
                baseline,
                monitor: None,
                is_dumping: false,
                desk,
                liveness,
                pin: None,
            },
            is_new,
        ))
    }

    /// After memory has been plugged in or out. `profile` is for `ram`, and the baseline's bytes stay.
    pub fn change_memory(&mut self, ram: Arc<GuestRam>, profile: Profile) -> Result<()> {
        self.baseline = self.baseline.with_plan(&profile.plan)?;
        (self.ram, self.profile, self.monitor) = (ram, profile, None);
        Ok(())
    }

    pub fn take_new_modules(&mut self, machine: &dyn Machine) -> Result<()> {
        self.baseline = take(machine, (&*self.os, &self.ram), &self.profile, Some(&self.baseline))?;
        self.monitor = None;
        Ok(())
    }

    /// A monitor that has failed may have spoilt its desk.
    pub fn discard_monitor(&mut self) -> Result<()> {
        self.monitor = None;
        Desk::new().map(|desk| self.desk = desk)
    }

    pub fn start_monitor(&mut self, launcher: &Launcher) -> Result<&mut Monitor> {
        if let Some(monitor) = self.monitor.take() {
            return Ok(self.monitor.insert(monitor));
        }
        if self.ram.file().is_paged() {
            let memory = Query::new(&self.ram, deadline());
            let kernel = self.profile.kernel(&memory);
            let pages = (self.baseline.brief().spans.iter())
                .flat_map(|span| (span.address..span.address + span.len).step_by(PAGE as usize));
            let frames = pages.filter_map(|page| Some((kernel.physical(page).ok()? / PAGE, 1)));
            // With too little room for that, each pass fetches them.
            self.pin = None;
            self.pin = self.ram.pin(frames, Access::Read).ok();
        }
        Ok(self.monitor.insert(launcher.start(
            self.ram.file(),
            self.baseline.file(),
            &self.desk,
        )?))
    }

    fn pass(&mut self, patience: Duration) -> Result<Box<Report>> {
        let monitor = self.monitor.as_mut().ok_or(Error::Monitor("is not running".into()))?;
        self.ram.file().refresh()?;
        monitor.order(crate::Order::Pass, patience)?;
        let report = self.desk.report()?;
        let pulse = &report.pulse;
        self.is_dumping =
            if pulse.has_panicked != 0 { pulse.has_kdump } else { pulse.is_kdump } != 0;
        Ok(report)
    }

    /// Adds to `round` as it goes, so that an error loses nothing. `time` is how long the guest has had.
    pub fn look(
        &mut self,
        machine: &dyn Machine,
        settings: &Settings,
        (known, time): (&[Key], Duration),
        round: &mut Round,
    ) -> Result<()> {
        let report = self.pass(PATIENCE)?;
        let amiss = keys(&report, &self.liveness.observe(&report.pulse, time, settings.stall()));
        let mut suspects: BTreeSet<_> =
            amiss.iter().copied().filter(|key| !known.contains(key)).collect();
        let is_whole = report.is_partial == 0;
        round.has_other_modules = is_whole
            && report.modules != self.baseline.modules()
            && findings(&report).all(|(_, cause, _)| cause != Cause::ModuleLink);
        round.amiss = is_whole.then_some(amiss);

        for tries in (0..TRIES).rev() {
            if suspects.is_empty() {
                break;
            }
            // A dying kernel is given a moment to say why.
            let is_dying = suspects.iter().any(|key| matches!(key.0, PANIC | OOPS));
            sleep(Duration::from_millis(if is_dying { 200 } else { 2 }));
            let report = self.pass(PATIENCE)?;
            if report.is_partial == 0 {
                let again = keys(
                    &report,
                    &self.liveness.observe(&report.pulse, Duration::ZERO, settings.stall()),
                );
                suspects.retain(|key| again.contains(key));
            }
            if !suspects.is_empty() {
                tracing::info!(vm = machine.name(), ?suspects, "pausing for a closer look");
            }
            let is_stuck = suspects.iter().any(|key| matches!(key.0, STALLED_CLOCK | STUCK_CPU));
            let usual =
                if is_stuck { usual_instructions(|| machine.instructions())? } else { Vec::new() };
            if suspects.is_empty()
                || self.confirm(
                    &*pause(machine, &*self.os, &self.ram)?,
                    &usual,
                    settings,
                    known,
                    tries == 0,
                    round,
                )?
            {
                break;
            }
            suspects.retain(|key| round.confirmed.iter().all(|found| found.key != *key));
        }
        Ok(())
    }

    /// Returns false if it is worth another pause. `usual` is from [`usual_instructions`], or empty.
    fn confirm(
        &mut self,
        pause: &dyn Pause,
        usual: &[u64],
        settings: &Settings,
        known: &[Key],
        is_last: bool,
        round: &mut Round,
    ) -> Result<bool> {
        let (mut report, mut is_done) = (self.pass(PAUSED_PATIENCE)?, true);
        let is_new = |round: &Round, key| {
            !known.contains(&key) && round.confirmed.iter().all(|found| found.key != key)
        };
        let instructions: Vec<_> = (pause.cpus().iter().enumerate())
            .map(|(cpu, (_, at))| *usual.get(cpu).unwrap_or(at))
            .collect();
        for ailment in self.liveness.observe(&report.pulse, Duration::ZERO, settings.stall()) {
            if is_new(round, key_of(ailment)) {
                let words = self.describe_ailment(ailment, &instructions);
                round.confirmed.push(Confirmed {
                    key: key_of(ailment),
                    words,
                    fate: Fate::Remains,
                });
            }
        }
        for _ in 0..ROUNDS {
            let (mut written, mut has_relinked) = (Vec::new(), false);
            for (key, cause, finding) in findings(&report) {
                // One such repair can outdate the next.
                let relinks = !cause.is_of_bytes();
                if !is_new(round, key) || relinks && has_relinked {
                    continue;
                }
                let words = self.describe(cause, finding);
                let attempt = match settings.on_anomaly {
                    Response::Report => Ok(Attempt::Impossible),
                    _ if self.is_dumping => Ok(Attempt::Impossible),
                    _ => self.repair(cause, finding, &report, pause),
                };
                if matches!(attempt, Ok(Attempt::InUse)) && !is_last {
                    is_done = false;
                    continue;
                }
                let fate = if matches!(attempt, Ok(Attempt::Written) | Err(_)) {
                    Fate::Unverified
                } else {
                    Fate::Remains
                };
                round.confirmed.push(Confirmed { key, words, fate });
                if attempt? == Attempt::Written {
                    written.push(round.confirmed.len() - 1);
                    has_relinked |= relinks;
                }
            }
            if written.is_empty() {
                let key = (MORE, report.more);
                if report.more > 0 && is_new(round, key) {
                    let words = ("more", format!("{} more things are amiss", report.more));
                    round.confirmed.push(Confirmed { key, words, fate: Fate::Remains });
                }
                break;
            }
            report = self.pass(PAUSED_PATIENCE)?;
            let left = keys(&report, &[]);
            for index in written {
                let Confirmed { key, fate, .. } = &mut round.confirmed[index];
                *fate = if left.contains(key) { Fate::Remains } else { Fate::Repaired };
            }
        }
        Ok(is_done && report.is_partial == 0)
    }
}

/// Where each vCPU spends most of its time: the median of several samples, since any one may fall in an
/// interrupt handler.
fn usual_instructions(mut sample: impl FnMut() -> Result<Vec<u64>>) -> Result<Vec<u64>> {
    let mut cpus = Vec::<Vec<u64>>::new();
    for _ in 0..9 {
        let instructions = sample()?;
        cpus.resize(cpus.len().max(instructions.len()), Vec::new());
        cpus.iter_mut().zip(instructions).for_each(|(seen, at)| seen.push(at));
        sleep(Duration::from_millis(3));
    }
    let median = |mut seen: Vec<u64>| {
        seen.sort_unstable();
        seen[seen.len() / 2]
    };
    Ok(cpus.into_iter().map(median).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cpu_is_placed_in_its_loop_and_not_in_the_interrupts_that_some_samples_catch() {
        let mut samples = [900, 50, 50, 7, 50, 900, 50, 50, 7].into_iter();
        let usual = usual_instructions(|| Ok(vec![1, samples.next().unwrap()]));
        assert_eq!(usual.unwrap(), [1, 50]);
    }
}
