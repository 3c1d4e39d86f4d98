//! Runs the real protocol on two simulated hosts, and injects faults between its steps.
//!
//! Each call through one of the protocol's traits is two steps: one before its effect, and one
//! after. A [`Run`] depends on nothing but its fields, so a failure that is printed can be repeated.

mod daemon;
mod disk;
mod faults;
mod invariants;
mod jobs;
mod network;
mod scheduler;
mod world;

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use fastrand::Rng;

use self::faults::{Fault, OUTAGES, run_resolve};
use self::invariants::{Checked, check_end, check_step, ensure};
use self::jobs::Scenario;
use self::world::{DESTINATION, Event, SOURCE, World, world};
use super::phase::{DestinationPhase, SourcePhase};

const SCENARIOS: [Scenario; 10] = [
    Scenario::WholeToWhole,
    Scenario::WholeToSplit,
    Scenario::SplitToSplit,
    Scenario::SplitToWhole,
    Scenario::PausedByUser,
    Scenario::DryRun,
    Scenario::ComparedDisks,
    Scenario::CopiedDisk,
    Scenario::CopiedDiskAndPrivateRam,
    Scenario::Unsplit,
];
/// How many runs with several faults there are, unless `YAGURA_SIMULATION_SEEDS` says otherwise.
const SEEDS: u64 = 20_000;
/// Longer than the longest outage, followed by the longest timeout.
const SETTLING_TIME: Duration = Duration::from_secs(1200);

#[derive(Debug)]
struct Run {
    scenario: Scenario,
    seed: u64,
    /// Each strikes so many steps after the one before, if it applies then, and lasts for so long.
    faults: Vec<(usize, Fault, Duration)>,
}

impl Run {
    /// Calls `observe` wherever a fault could strike.
    fn execute(&self, mut observe: impl FnMut(&World)) -> Checked {
        [SOURCE, DESTINATION].into_iter().for_each(scheduler::kill);
        world(|w| {
            *w = World { rng: Rng::with_seed(self.seed), ..World::default() };
            self.scenario.start(w);
        });
        for &(delay, fault, outage) in &self.faults {
            advance(delay, &mut observe)?;
            if world(|w| fault.applies(w)) {
                fault.inject(outage);
            }
        }
        advance(usize::MAX, &mut observe)?;
        if scheduler::is_busy() && world(|w| w.awaits_other_host(SOURCE)) {
            ensure(world(|w| w.history.outcome_was_lost), "the source is in doubt for no reason")?;
            world(|w| w.hosts[SOURCE].failing_write = None);
            run_resolve(SOURCE, world(|w| !w.destination_owns_vm()));
            advance(usize::MAX, &mut observe)?;
        }
        ensure(!scheduler::is_busy(), "a thread never ends")?;
        world(|w| check_end(w).map(|outcome| w.trace.push(Event::Outcome(outcome))))
    }
}

/// Takes so many steps, or fewer if everything has settled.
fn advance(steps: usize, observe: &mut impl FnMut(&World)) -> Checked {
    let horizon = world(|w| w.now) + SETTLING_TIME;
    for _ in 0..steps {
        world(|w| observe(w));
        if !scheduler::step(horizon) {
            break;
        }
        world(|w| {
            w.run_guests();
            check_step(w)
        })?;
    }
    Ok(())
}

/// Fails with the shortest trace of each violation, or if no run has reached one of `expected`.
fn check_all(runs: impl Iterator<Item = Run>, expected: impl IntoIterator<Item = Event>) {
    let (mut reached, mut violations) = (HashSet::new(), BTreeMap::<_, (Run, Vec<_>)>::new());
    for run in runs {
        let checked = run.execute(|_| {});
        let trace = world(|w| std::mem::take(&mut w.trace));
        reached.extend(trace.iter().filter(|it| !matches!(it, Event::Call(..))).copied());
        if let Err(violation) = checked
            && violations.get(violation).is_none_or(|(_, shortest)| trace.len() < shortest.len())
        {
            violations.insert(violation, (run, trace));
        }
    }
    [SOURCE, DESTINATION].into_iter().for_each(scheduler::kill);
    for (violation, (run, trace)) in &violations {
        eprintln!("VIOLATION: {violation}, in {run:?}");
        trace.iter().for_each(|event| eprintln!("    {event:?}"));
    }
    assert!(violations.is_empty(), "{:?}", violations.keys());
    let missed: Vec<_> = expected.into_iter().filter(|event| !reached.contains(event)).collect();
    assert!(missed.is_empty(), "no run has reached {missed:?}");
}

/// A run for each of `faults` at each step at which it applies.
fn at_every_step(scenario: Scenario, seed: u64, faults: &[Fault]) -> Vec<Run> {
    let (mut runs, mut step, mut rng) = (Vec::new(), 0, Rng::with_seed(seed));
    let run = |faults| Run { scenario, seed, faults };
    // If it fails, it fails again as the last of the runs, with a trace.
    let _ = run(Vec::new()).execute(|w| {
        for &fault in faults.iter().filter(|fault| fault.applies(w)) {
            runs.push(run(vec![(step, fault, OUTAGES[rng.usize(..OUTAGES.len())])]));
        }
        step += 1;
    });
    runs.push(run(Vec::new()));
    runs
}

fn every_phase_and_outcome() -> impl Iterator<Item = Event> {
    use {DestinationPhase::*, SourcePhase::*};
    let outcomes = [
        "the job succeeded",
        "the job failed",
        "the job was rolled back",
        "the job ended in doubt",
        "the destination did not resume",
        "the keeper rolled back",
        "the source's copy was kept",
        "the source's copy was discarded",
        "the destination's copy was kept",
        "the destination's copy was discarded",
        "the VM stayed",
        "the VM moved",
        "a fault destroyed the VM",
    ];
    ([Copying, Stopped, Committed, Aborted, Gone].map(Event::Outgoing).into_iter())
        .chain([Receiving, Ready, Running, Dropped].map(Event::Incoming))
        .chain(outcomes.map(Event::Outcome))
}

#[test]
fn without_faults_each_job_succeeds() {
    for scenario in SCENARIOS {
        let stays = matches!(scenario, Scenario::DryRun | Scenario::Unsplit);
        let outcomes = ["the job succeeded", if stays { "the VM stayed" } else { "the VM moved" }];
        for seed in 0..20 {
            let run = Run { scenario, seed, faults: Vec::new() };
            check_all([run].into_iter(), outcomes.map(Event::Outcome));
        }
    }
}

#[test]
fn any_single_fault_at_any_step_is_survived() {
    let runs = (0..).zip(SCENARIOS).flat_map(|(seed, it)| at_every_step(it, seed, &Fault::all()));
    check_all(runs, every_phase_and_outcome());
}

#[test]
fn several_faults_are_survived_even_during_recovery() {
    let seeds = std::env::var("YAGURA_SIMULATION_SEEDS").map_or(SEEDS, |it| it.parse().unwrap());
    let all = Fault::all();
    let runs = (0..seeds).map(|seed| {
        let mut rng = Rng::with_seed(seed);
        // The later faults follow closely, so that they strike while the first is being handled.
        let fault = |index| {
            let longest = if index == 0 { 200 } else { 8 << rng.usize(..4) };
            (rng.usize(..longest), all[rng.usize(..all.len())], OUTAGES[rng.usize(..5) / 2])
        };
        let faults = (0..2 + seed % 5).map(fault).collect();
        Run { scenario: SCENARIOS[seed as usize % SCENARIOS.len()], seed, faults }
    });
    check_all(runs, every_phase_and_outcome());
}

#[test]
fn after_a_wrong_resolve_the_duplicate_is_paused_and_keeps_its_pages() {
    let faults = [SOURCE, DESTINATION].map(|host| Fault::KeepWrongly { host });
    let runs = (0..).zip(SCENARIOS).flat_map(|(seed, it)| at_every_step(it, seed, &faults));
    // Nor may the pages be deleted when the operator stops the duplicate later.
    let stop = (usize::MAX, Fault::ForceStop { host: SOURCE }, Duration::ZERO);
    let runs =
        runs.flat_map(|run| [Run { faults: [&run.faults[..], &[stop]].concat(), ..run }, run]);
    check_all(runs, [Event::Outcome("the duplicate is paused")]);
}
