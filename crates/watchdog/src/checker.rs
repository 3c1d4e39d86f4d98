//! Checks one boot of a kernel: owns its baseline and monitor, and confirms suspected findings.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use yagura_checks::MonitorRequest;
use yagura_checks::report::{Cause, Finding, Report};
use yagura_guest_ram::{Access, GuestRam, Pin};
use yagura_introspect::linux::Linux;
use yagura_introspect::{GuestOs, Query};
use yagura_walk::PAGE;

use crate::baseline::Baseline;
use crate::describe::{Describer, Description};
use crate::error::{Error, Result};
use crate::history::{Key, Response, Settings};
use crate::liveness::{Liveness, LivenessFailure};
use crate::machine::{Machine, Pause};
use crate::monitor::{Launcher, Monitor, StateFile};
use crate::profile::{Profile, deadline};
use crate::repair::{RepairOutcome, Repairer};

/// How often to pause the VM, if each pause catches the kernel in the middle of a change.
const MAX_PAUSES: u32 = 5;
/// How many passes one pause may take, when each repair uncovers another finding.
const MAX_PASSES_PER_PAUSE: u32 = 32;
const PASS_TIMEOUT: Duration = Duration::from_secs(10);
const PAUSED_PASS_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Checker {
    pub os: Arc<Linux>,
    pub ram: Arc<GuestRam>,
    pub profile: Profile,
    pub baseline: Baseline,
    pub monitor: Option<Monitor>,
    /// Whether kdump was saving the guest's memory at the last pass. If so, the guest is neither
    /// repaired nor reset.
    pub is_dumping: bool,
    state: StateFile,
    liveness: Liveness,
    /// On a split VM, keeps the guarded bytes resident.
    pin: Option<Pin>,
}

pub struct Confirmed {
    pub key: Key,
    pub description: Description,
    pub repair_state: RepairState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RepairState {
    Unrepaired,
    /// A repair was written, and the pass that would have checked it failed.
    Unverified,
    Repaired,
}

#[derive(Default)]
pub struct Round {
    pub confirmed: Vec<Confirmed>,
    /// Every current anomaly, or `None` if the pass was partial.
    pub anomalies: Option<BTreeSet<Key>>,
    pub modules_changed: bool,
}

// The kinds of key that are not a `Cause`. They are stored, so the numbers stay.
const PANIC: u8 = 100;
const OOPS: u8 = 101;
const STALLED_CLOCK: u8 = 102;
const STUCK_CPU: u8 = 103;
const MORE: u8 = 104;

fn key_of(failure: LivenessFailure) -> Key {
    match failure {
        LivenessFailure::Panic => (PANIC, 0),
        LivenessFailure::Oops(count) => (OOPS, count),
        LivenessFailure::StalledClock => (STALLED_CLOCK, 0),
        LivenessFailure::StuckCpu { cpu, .. } => (STUCK_CPU, cpu as u64),
    }
}

fn format_keys(keys: &BTreeSet<Key>) -> String {
    Vec::from_iter(keys.iter().map(|(cause, subject)| format!("{cause}:{subject:#x}"))).join(",")
}

fn findings(report: &Report) -> impl Iterator<Item = (Key, Cause, &Finding)> {
    report
        .findings()
        .iter()
        .filter_map(|found| found.cause().map(|cause| ((cause as u8, found.address), cause, found)))
}

fn keys(report: &Report, failures: &[LivenessFailure]) -> BTreeSet<Key> {
    let more = (report.more > 0).then_some((MORE, report.more));
    findings(report)
        .map(|(key, ..)| key)
        .chain(failures.iter().copied().map(key_of))
        .chain(more)
        .collect()
}

/// Pauses the VM, if it runs this boot and `ram` is all of its memory. A pointer into memory that
/// the checks do not know of would look invalid.
fn pause<'a>(
    machine: &'a dyn Machine,
    os: &Linux,
    ram: &Arc<GuestRam>,
) -> Result<Box<dyn Pause + 'a>> {
    let resets = machine.resets();
    // An emulated vCPU's registers can be read in the middle of a switch between page tables.
    for _ in 0..3 {
        let pause = machine.pause()?.ok_or(Error::Busy("the VM is paused or migrating"))?;
        if !Arc::ptr_eq(&machine.ram(), ram) {
            return Err(Error::Busy("memory is being hot-plugged or unplugged"));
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

fn take_baseline(
    machine: &dyn Machine,
    (os, ram): (&Linux, &Arc<GuestRam>),
    profile: &Profile,
    old: Option<&Baseline>,
) -> Result<Baseline> {
    let attempt = || pause(machine, os, ram).and_then(|_pause| Baseline::take(profile, ram, old));
    if ram.is_paged() {
        // Fetch the remote pages while the guest still runs.
        drop(Baseline::take(profile, ram, old));
    }
    let baseline = (1..MAX_PAUSES).fold(attempt(), |outcome, _| match outcome {
        Err(Error::Busy(_)) => {
            sleep(Duration::from_millis(10));
            attempt()
        }
        outcome => outcome,
    })?;
    if let Err(error) = baseline.save(machine.folder()) {
        tracing::warn!(vm = machine.name(), %error, "cannot save the baseline, so a new one will \
             be taken if the daemon restarts. Check the free space in `state_dir`");
    }
    Ok(baseline)
}

impl Checker {
    /// Also returns whether the baseline is new.
    pub fn new(
        machine: &dyn Machine,
        (os, ram): (Arc<Linux>, Arc<GuestRam>),
        profile: Profile,
    ) -> Result<(Self, bool)> {
        let stored = Baseline::load(machine.folder(), &profile.plan, &profile.boot)?;
        let is_new = stored.is_none();
        let baseline =
            stored.map_or_else(|| take_baseline(machine, (&os, &ram), &profile, None), Ok)?;
        let (state, liveness) = (StateFile::new()?, Liveness::after(baseline.oopses()));
        Ok((
            Self {
                os,
                ram,
                profile,
                baseline,
                monitor: None,
                is_dumping: false,
                state,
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
        self.baseline =
            take_baseline(machine, (&self.os, &self.ram), &self.profile, Some(&self.baseline))?;
        self.monitor = None;
        Ok(())
    }

    /// Also replaces the state file, which a failed monitor may have corrupted.
    pub fn discard_monitor(&mut self) -> Result<()> {
        self.monitor = None;
        StateFile::new().map(|state| self.state = state)
    }

    pub fn start_monitor(&mut self, launcher: &Launcher) -> Result<&mut Monitor> {
        if let Some(monitor) = self.monitor.take() {
            return Ok(self.monitor.insert(monitor));
        }
        if self.ram.is_paged() {
            let memory = Query::new(&self.ram, deadline());
            let kernel = self.profile.kernel(&memory);
            let pages = (self.baseline.check_input().spans.iter())
                .flat_map(|span| (span.address..span.address + span.len).step_by(PAGE as usize));
            let frames = pages.filter_map(|page| Some((kernel.physical(page).ok()? / PAGE, 1)));
            // If the pin does not fit, each pass fetches the pages instead.
            self.pin = None;
            self.pin = self.ram.pin(frames, Access::Read).ok();
        }
        Ok(self.monitor.insert(launcher.start(
            self.ram.backing(),
            self.baseline.file(),
            &self.state,
        )?))
    }

    fn describer(&self) -> Describer<'_> {
        Describer {
            log: &*self.os,
            ram: &self.ram,
            profile: &self.profile,
            baseline: &self.baseline,
        }
    }

    fn repairer(&self) -> Repairer<'_> {
        Repairer { ram: &self.ram, profile: &self.profile, baseline: &self.baseline }
    }

    fn pass(&mut self, timeout: Duration) -> Result<Box<Report>> {
        let monitor = self.monitor.as_mut().ok_or(Error::Monitor(
            "is not running. The daemon \
             restarts it; see `yagura watch status`"
                .into(),
        ))?;
        self.ram.backing().refresh()?;
        monitor.request(MonitorRequest::Pass, timeout)?;
        let report = self.state.report()?;
        let sample = &report.liveness;
        self.is_dumping =
            if sample.has_panicked != 0 { sample.has_kdump } else { sample.is_kdump } != 0;
        Ok(report)
    }

    /// Adds to `round` as it goes, so that an error loses nothing. `time` is how long the guest
    /// could run since the last call.
    pub fn check(
        &mut self,
        machine: &dyn Machine,
        settings: &Settings,
        (known, time): (&[Key], Duration),
        round: &mut Round,
    ) -> Result<()> {
        let report = self.pass(PASS_TIMEOUT)?;
        let anomalies =
            keys(&report, &self.liveness.observe(&report.liveness, time, settings.stall()));
        let mut suspects: BTreeSet<_> =
            anomalies.iter().copied().filter(|key| !known.contains(key)).collect();
        let is_complete = report.is_partial == 0;
        round.modules_changed = is_complete
            && report.modules != self.baseline.modules()
            && findings(&report).all(|(_, cause, _)| cause != Cause::ModuleLink);
        round.anomalies = is_complete.then_some(anomalies);

        for tries in (0..MAX_PAUSES).rev() {
            if suspects.is_empty() {
                break;
            }
            // Give a crashing kernel a moment to log the reason.
            let is_crashing = suspects.iter().any(|key| matches!(key.0, PANIC | OOPS));
            sleep(Duration::from_millis(if is_crashing { 200 } else { 2 }));
            let report = self.pass(PASS_TIMEOUT)?;
            if report.is_partial == 0 {
                let again = keys(
                    &report,
                    &self.liveness.observe(&report.liveness, Duration::ZERO, settings.stall()),
                );
                suspects.retain(|key| again.contains(key));
            }
            if !suspects.is_empty() {
                tracing::info!(vm = machine.name(), suspects = %format_keys(&suspects), "pausing the VM to confirm a suspected anomaly");
            }
            let is_stuck = suspects.iter().any(|key| matches!(key.0, STALLED_CLOCK | STUCK_CPU));
            let typical = if is_stuck {
                typical_instruction_pointers(|| machine.instruction_pointers())?
            } else {
                Vec::new()
            };
            if suspects.is_empty()
                || self.confirm(
                    &*pause(machine, &self.os, &self.ram)?,
                    &typical,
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

    /// Returns false if another pause is worthwhile. `typical` is from
    /// [`typical_instruction_pointers`], or empty.
    fn confirm(
        &mut self,
        pause: &dyn Pause,
        typical: &[u64],
        settings: &Settings,
        known: &[Key],
        is_last: bool,
        round: &mut Round,
    ) -> Result<bool> {
        let (mut report, mut is_done) = (self.pass(PAUSED_PASS_TIMEOUT)?, true);
        let is_new = |round: &Round, key| {
            !known.contains(&key) && round.confirmed.iter().all(|found| found.key != key)
        };
        let instructions: Vec<_> = (pause.cpus().iter().enumerate())
            .map(|(cpu, (_, at))| *typical.get(cpu).unwrap_or(at))
            .collect();
        for failure in self.liveness.observe(&report.liveness, Duration::ZERO, settings.stall()) {
            if is_new(round, key_of(failure)) {
                let description = self.describer().describe_failure(failure, &instructions);
                round.confirmed.push(Confirmed {
                    key: key_of(failure),
                    description,
                    repair_state: RepairState::Unrepaired,
                });
            }
        }
        for _ in 0..MAX_PASSES_PER_PAUSE {
            let (mut written, mut has_relinked) = (Vec::new(), false);
            for (key, cause, finding) in findings(&report) {
                // One repair of a list can invalidate the next.
                let relinks = !cause.is_byte_change();
                if !is_new(round, key) || relinks && has_relinked {
                    continue;
                }
                let description = self.describer().describe(cause, finding);
                let attempt = match settings.on_anomaly {
                    Response::Report => Ok(RepairOutcome::Impossible),
                    _ if self.is_dumping => Ok(RepairOutcome::Impossible),
                    _ => self.repairer().repair(cause, finding, &report, pause),
                };
                if matches!(attempt, Ok(RepairOutcome::InUse)) && !is_last {
                    is_done = false;
                    continue;
                }
                let repair_state = if matches!(attempt, Ok(RepairOutcome::Written) | Err(_)) {
                    RepairState::Unverified
                } else {
                    RepairState::Unrepaired
                };
                round.confirmed.push(Confirmed { key, description, repair_state });
                if attempt? == RepairOutcome::Written {
                    written.push(round.confirmed.len() - 1);
                    has_relinked |= relinks;
                }
            }
            if written.is_empty() {
                let key = (MORE, report.more);
                if report.more > 0 && is_new(round, key) {
                    let description = (
                        "more",
                        format!("{} more findings did not fit in the report", report.more),
                    );
                    round.confirmed.push(Confirmed {
                        key,
                        description,
                        repair_state: RepairState::Unrepaired,
                    });
                }
                break;
            }
            report = self.pass(PAUSED_PASS_TIMEOUT)?;
            let left = keys(&report, &[]);
            for index in written {
                let Confirmed { key, repair_state, .. } = &mut round.confirmed[index];
                *repair_state = if left.contains(key) {
                    RepairState::Unrepaired
                } else {
                    RepairState::Repaired
                };
            }
        }
        Ok(is_done && report.is_partial == 0)
    }
}

/// Where each vCPU spends most of its time: the median of several samples, since any one may fall in
/// an interrupt handler. They span 285 ms, because a busy host can leave a vCPU's thread waiting in
/// one handler for tens of milliseconds, and are unevenly spaced so as not to follow the timer tick.
fn typical_instruction_pointers(mut sample: impl FnMut() -> Result<Vec<u64>>) -> Result<Vec<u64>> {
    let mut cpus = Vec::<Vec<u64>>::new();
    for delay_ms in (5..35).step_by(2) {
        let instructions = sample()?;
        cpus.resize(cpus.len().max(instructions.len()), Vec::new());
        cpus.iter_mut().zip(instructions).for_each(|(seen, at)| seen.push(at));
        sleep(Duration::from_millis(delay_ms));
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
    fn samples_in_interrupt_handlers_do_not_hide_where_a_cpu_loops() {
        let mut samples = [900, 50, 50, 7, 50, 900, 50, 50, 7].into_iter().cycle();
        let typical = typical_instruction_pointers(|| Ok(vec![1, samples.next().unwrap()]));
        assert_eq!(typical.unwrap(), [1, 50]);
    }

    #[test]
    fn a_vcpu_that_waits_for_the_host_in_a_handler_does_not_hide_where_it_loops() {
        let resumes = std::time::Instant::now() + Duration::from_millis(60);
        let sample = || Ok(vec![if std::time::Instant::now() < resumes { 7 } else { 50 }]);
        assert_eq!(typical_instruction_pointers(sample).unwrap(), [50]);
    }
}
