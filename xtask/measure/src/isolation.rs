//! Times the monitor at each isolation level on a guest's RAM file, alternating between levels.
//! Each result's name starts with its level.

use std::arch::x86_64::_rdtsc;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use perf_event::events::{Event, Hardware, Software};
use yagura_guest_ram::ReadOnlyMapping;
use yagura_watchdog::monitor::{Launcher, Monitor, StateFile};
use yagura_watchdog::{Baseline, Isolation, MonitorRequest, Profile};

const WAKE_UPS: usize = 10_000;
const PASSES: usize = 200;
const TIMEOUT: Duration = Duration::from_secs(30);
const COUNTERS: [(&str, Event); 5] = [
    ("instructions", Event::Hardware(Hardware::INSTRUCTIONS)),
    ("cache-misses", Event::Hardware(Hardware::CACHE_MISSES)),
    ("branch-misses", Event::Hardware(Hardware::BRANCH_MISSES)),
    ("stalled-cycles", Event::Hardware(Hardware::STALLED_CYCLES_FRONTEND)),
    ("context-switches", Event::Software(Software::CONTEXT_SWITCHES)),
];

/// Static, because `Launcher` takes a function pointer and not a closure.
static YAGURA: OnceLock<PathBuf> = OnceLock::new();

fn monitor() -> Command {
    let mut command = Command::new(YAGURA.wait());
    command.arg("monitor");
    command
}

/// Returns how long `work` took, in seconds and in TSC cycles.
fn timed(work: impl FnOnce() -> Result<()>) -> Result<(f64, u64)> {
    // SAFETY: every x86-64 CPU has RDTSC.
    let cycles = || unsafe { _rdtsc() };
    let (start, first) = (Instant::now(), cycles());
    work().map(|()| (start.elapsed().as_secs_f64(), cycles() - first))
}

fn print_counters(level: &str, monitor: &mut Monitor) -> Result<()> {
    let open = |&(name, ref event): &(&'static str, Event)| {
        let mut builder =
            perf_event::Builder::new().observe_pid(monitor.thread_id() as i32).kind(event.clone());
        builder.include_kernel();
        let mut counter = builder
            .build()
            .inspect_err(|error| eprintln!("{level}: cannot open the {name} counter: {error}"))
            .ok()?;
        counter.enable().ok().map(|()| (name, counter))
    };
    let counters: Vec<_> = COUNTERS.iter().filter_map(open).collect();
    (0..WAKE_UPS).try_for_each(|_| monitor.request(MonitorRequest::Wake, TIMEOUT))?;
    for (name, mut counter) in counters {
        println!("{level} {name} {}", counter.read()? as f64 / WAKE_UPS as f64);
    }
    Ok(())
}

pub fn run(yagura: &Path, path: &Path) -> Result<()> {
    YAGURA.get_or_init(|| yagura.into());
    let (os, ram) = (yagura_introspect::open_file(path, crate::deadline())?, crate::inspect(path)?);
    let os = yagura_introspect::linux::Linux::require(os, "checking the kernel")?;
    let baseline = Baseline::take(&Profile::new(&os, &ram)?, &ram, None)?;

    // The memcmp baseline: the same bytes in the same kind of mapping, with contiguous pieces
    // merged.
    let (mapping, brief) =
        (ReadOnlyMapping::new(&ram.backing().open_read_only()?, false)?, baseline.check_input());
    let memory = yagura_introspect::Query::new(&ram, Instant::now() + TIMEOUT);
    let mut pieces = Vec::<(usize, usize, usize)>::new();
    for span in brief.spans {
        let mut done = 0;
        while done < span.len {
            let leaf = brief.plan.address_map().tables.leaf(&memory, span.address + done)?;
            let (place, len) =
                (leaf.physical.context("unmapped")? as usize, leaf.left.min(span.len - done));
            match pieces.last_mut().filter(|(start, _, len)| start + len == place) {
                Some(last) => last.2 += len as usize,
                None => pieces.push((place, (span.at + done) as usize, len as usize)),
            }
            done += len;
        }
    }
    let compare = || {
        // SAFETY: both are within their mappings.
        let is_same = |&(place, at, len): &_| unsafe {
            libc::memcmp(
                mapping.start().add(place).cast(),
                brief.bytes.as_ptr().add(at).cast(),
                len,
            ) == 0
        };
        ensure!(pieces.iter().all(is_same), "the kernel has changed");
        Ok(())
    };
    println!("bare bytes {}", brief.bytes.len());

    let mut monitors = Vec::new();
    for level in [Isolation::Thread, Isolation::Process, Isolation::Kvm] {
        let (launcher, desk) =
            (Launcher { level, command: monitor, user_id: 65534 }, StateFile::new()?);
        match launcher.probe() {
            Ok(()) => monitors.push((
                level.name(),
                launcher.start(ram.backing(), baseline.file(), &desk)?,
                desk,
            )),
            Err(error) => eprintln!("NOT MEASURED: {error}"),
        }
    }
    // Round 0 is a warm-up.
    for round in 0..=PASSES {
        let mut times = vec![("bare", timed(compare)?.0)];
        for (level, monitor, desk) in &mut monitors {
            times.push((level, timed(|| Ok(monitor.request(MonitorRequest::Pass, TIMEOUT)?))?.0));
            ensure!(desk.report()?.liveness.is_up == 1, "the pass did not find a running kernel");
        }
        times
            .iter()
            .filter(|_| round > 0)
            .for_each(|(level, time)| println!("{level} pass {time}"));
    }
    for _ in 0..10 {
        for (level, monitor, _) in &mut monitors {
            let wake = |_| timed(|| Ok(monitor.request(MonitorRequest::Wake, TIMEOUT)?));
            for (time, cycles) in (0..WAKE_UPS / 10).map(wake).collect::<Result<Vec<_>>>()? {
                println!("{level} wake {time}\n{level} cycles {cycles}");
            }
        }
    }
    monitors.iter_mut().try_for_each(|(level, monitor, _)| print_counters(level, monitor))
}
