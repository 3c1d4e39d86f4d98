//! Policies on a simulated core that VMs share evenly, and whose guests count stolen time as used.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::*;

const QUANTUM: u64 = 10_000_000;

#[derive(Default)]
struct SimulatedGuest {
    time: HostTime,
    events: Vec<GuestEvent>,
    /// By pid: whether it wants to run, and how long it really has.
    processes: BTreeMap<u32, (bool, u64)>,
    held: Vec<ProcessId>,
    orders: usize,
    is_slow: bool,
}

impl Guest for Arc<Mutex<SimulatedGuest>> {
    fn host_time(&mut self) -> HostTime {
        self.lock().unwrap().time
    }

    fn manual_holds(&self) -> Vec<ProcessId> {
        Vec::new()
    }

    fn record_manual_hold(&mut self, _: crate::ManualHoldChange) {}

    fn poll_events(&mut self, _: Instant, _: bool, events: &mut Vec<GuestEvent>) -> bool {
        let mut guest = self.lock().unwrap();
        if !guest.is_slow {
            events.append(&mut guest.events);
        }
        !guest.is_slow
    }

    fn hold(&mut self, processes: &[ProcessId]) {
        let mut guest = self.lock().unwrap();
        (guest.held, guest.orders) = (processes.into(), guest.orders + 1);
    }
}

struct Host {
    engine: Engine,
    vms: BTreeMap<&'static str, Arc<Mutex<SimulatedGuest>>>,
    now: Instant,
    /// How many quanta have passed since the last tick, and how many ticks there have been.
    waited: u32,
    ticks: u32,
}

fn parse(name: &str, text: &str) -> Result<Policy, String> {
    Policy::parse(Path::new(name), text.as_bytes()).map_err(|error| error.to_string())
}

fn example(name: &str) -> Policy {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("policies").join(name);
    parse(name, &std::fs::read_to_string(file).unwrap()).unwrap()
}

fn profile(pid: u32, name: &str) -> ProcessInfo {
    ProcessInfo {
        id: ProcessId { pid, start_ns: 0 },
        ppid: 1,
        uid: 0,
        name: name.into(),
        cgroup: "/".into(),
        role: Role::Ordinary,
    }
}

impl Host {
    /// Each VM has one spinner, with pid 9.
    fn new(policy: Policy, spinners: &[(&'static str, &str)]) -> Self {
        let mut host = Self {
            engine: Engine::default(),
            vms: BTreeMap::new(),
            now: Instant::now(),
            waited: 0,
            ticks: 0,
        };
        host.engine.apply(Some(policy), false);
        spinners.iter().for_each(|(vm, name)| host.start(vm, profile(9, name)));
        host
    }

    fn start(&mut self, vm: &'static str, profile: ProcessInfo) {
        let guest = self.vms.entry(vm).or_default();
        if !self.engine.has(vm) {
            self.engine.add(vm, Box::new(guest.clone()));
        }
        guest.lock().unwrap().processes.insert(profile.id.pid, (true, 0));
        guest.lock().unwrap().events.push(GuestEvent::Seen(profile));
    }

    fn make_idle(&self, vm: &str) {
        let mut guest = self.vms[vm].lock().unwrap();
        guest.processes.get_mut(&9).unwrap().0 = false;
        guest.events.push(GuestEvent::Ran { pid: 9, ns: 1, runnable: false });
        guest.time.running_ns += 1;
    }

    /// Runs for ten seconds, and returns the percentage of the core that each process got.
    fn run(&mut self) -> Vec<u64> {
        for _ in 0..1000 {
            let mut guests: Vec<_> = self.vms.values().map(|guest| guest.lock().unwrap()).collect();
            let running = |guest: &SimulatedGuest| -> Vec<u32> {
                let wanting =
                    guest.processes.iter().filter(|(_, (wants, _))| *wants).map(|(pid, _)| *pid);
                wanting.filter(|pid| !guest.held.iter().any(|id| id.pid == *pid)).collect()
            };
            let busy = guests.iter().filter(|guest| !running(guest).is_empty()).count() as u64;
            for guest in &mut guests {
                let pids = running(guest);
                for &pid in &pids {
                    let ns = QUANTUM / pids.len() as u64;
                    guest.processes.get_mut(&pid).unwrap().1 += ns / busy;
                    guest.time.running_ns += ns / busy;
                    guest.time.waiting_ns += ns - ns / busy;
                    guest.events.push(GuestEvent::Ran { pid, ns, runnable: true });
                }
            }
            drop(guests);
            self.now += Duration::from_nanos(QUANTUM);
            self.waited += 1;
            if self.waited >= self.engine.quanta_to_next_tick() {
                self.engine.tick(self.now).unwrap();
                (self.waited, self.ticks) = (0, self.ticks + 1);
            }
        }
        let take = |guest: &Arc<Mutex<SimulatedGuest>>| -> Vec<u64> {
            let mut guest = guest.lock().unwrap();
            guest
                .processes
                .values_mut()
                .map(|(_, ns)| (std::mem::take(ns) + 5 * QUANTUM) / (10 * QUANTUM))
                .collect()
        };
        self.vms.values().flat_map(take).collect()
    }
}

#[test]
fn steal_time_is_not_charged() {
    let mut host = Host::new(Policy::default(), &[("a", "x"), ("b", "y")]);
    host.start("b", profile(10, "z"));
    assert_eq!(host.run(), [50, 25, 25]);
    let charged = |host: &Host| {
        host.engine
            .rows(true)
            .map(|row| (row.used_ns + 5 * QUANTUM) / (10 * QUANTUM))
            .collect::<Vec<_>>()
    };
    assert_eq!(charged(&host), [50, 0, 25, 25, 0]);
    host.vms["b"].lock().unwrap().events.push(GuestEvent::Ended { pid: 10 });
    host.vms["b"].lock().unwrap().time.running_ns += 1;
    host.engine.tick(host.now).unwrap();
    assert_eq!(charged(&host), [50, 0, 25, 25]);
}

#[test]
fn a_process_that_runs_in_bursts_is_charged_no_more_than_it_ran() {
    let mut host = Host::new(Policy::default(), &[("a", "x")]);
    host.engine.tick(host.now).unwrap();
    for quantum in 0..1000 {
        // It gets half of a core for ten quanta in fifty, and the guest's counts are one behind.
        let mut guest = host.vms["a"].lock().unwrap();
        guest.time.running_ns += if quantum % 50 < 10 { QUANTUM / 2 } else { 1 };
        let is_reported = (1..=10).contains(&(quantum % 50));
        guest.events.extend(is_reported.then_some(GuestEvent::Ran {
            pid: 9,
            ns: QUANTUM,
            runnable: true,
        }));
        drop(guest);
        host.now += Duration::from_nanos(QUANTUM);
        host.engine.tick(host.now).unwrap();
    }
    let charged = host.engine.rows(true).next().unwrap().used_ns;
    assert!(charged.abs_diff(100 * QUANTUM) < 2 * QUANTUM, "{charged}");
}

#[test]
fn an_idle_process_runs_only_when_nothing_else_does() {
    for policy in ["idle.toml", "idle.lua"] {
        let mut host = Host::new(example(policy), &[("files", "indexer"), ("web", "lighttpd")]);
        assert_eq!(host.run(), [0, 100], "{policy}");
        host.make_idle("web");
        assert_eq!(host.run(), [99, 0], "{policy}");
    }
}

#[test]
fn stable_decisions_are_made_less_often_unless_the_policy_needs_every_quantum() {
    let brief = parse("a.toml", "[[idle]]\nprocess = 'indexer'\ndelay = '20ms'").unwrap();
    for (policy, ticks) in
        [(example("idle.toml"), 200..300), (example("idle.lua"), 1000..1001), (brief, 1000..1001)]
    {
        let mut host = Host::new(policy, &[("files", "indexer"), ("web", "lighttpd")]);
        assert_eq!(host.run(), [0, 100]);
        assert!(ticks.contains(&host.ticks), "{}", host.ticks);
    }
    let mut host = Host::new(example("share.toml"), &[("mail", "scanner"), ("media", "encoder")]);
    host.run();
    assert!(host.ticks > 900, "{}", host.ticks);
}

#[test]
fn priorities_follow_users_and_ancestors() {
    let mut host = Host::new(example("priority.toml"), &[("web", "lighttpd")]);
    host.start("db", ProcessInfo { uid: 105, ..profile(9, "postgres") });
    host.start("jobs", profile(9, "cron"));
    host.make_idle("jobs");
    host.start("jobs", ProcessInfo { ppid: 9, ..profile(10, "sh") });
    host.start("jobs", ProcessInfo { ppid: 10, ..profile(11, "gzip") });
    assert_eq!(host.run(), [0, 0, 0, 0, 100]);
    // Each release comes a `delay` and at most one interval late, which is just over 1% of a run.
    host.make_idle("web");
    assert_eq!(host.run(), [99, 0, 0, 0, 0]);
    host.make_idle("db");
    assert_eq!(host.run(), [0, 0, 49, 49, 0]);
}

#[test]
fn shares_apply_while_both_want_to_run() {
    let mut host = Host::new(example("share.toml"), &[("mail", "scanner"), ("media", "encoder")]);
    assert_eq!(host.run(), [11, 89]);
    host.engine.set_manual_hold("media", &Target::Pid(9), true, host.now).unwrap();
    assert!(host.run()[0] >= 97, "a group that cannot run delays no other");
    host.engine.set_manual_hold("media", &Target::Pid(9), false, host.now).unwrap();
    host.make_idle("media");
    assert_eq!(host.run(), [100, 0]);
}

#[test]
fn a_cap_spans_vms_and_the_groups_below_its_own() {
    let mut host = Host::new(example("cap.toml"), &[]);
    host.start("a", ProcessInfo { cgroup: "/batch.slice/one.service".into(), ..profile(9, "x") });
    host.start("b", ProcessInfo { cgroup: "/batch.slice".into(), ..profile(9, "y") });
    host.start("c", ProcessInfo { cgroup: "/batch.slices".into(), ..profile(9, "z") });
    assert_eq!(host.run(), [13, 13, 75]);
}

#[test]
fn a_build_yields_only_to_a_vm_that_waits() {
    let mut host = Host::new(example("yield.toml"), &[("build-1", "rustc"), ("other", "x")]);
    assert_eq!(host.run(), [50, 50]);
    host.make_idle("other");
    host.start("web-1", profile(9, "nginx"));
    assert!((5..15).contains(&host.run()[0]));
}

#[test]
fn a_held_process_runs_for_its_autonomous_share_and_after_max_hold() {
    let share = |settings: &str| {
        let policy = parse("p", &format!("{settings}\n[[idle]]\nprocess = \"indexer\"")).unwrap();
        Host::new(policy, &[("a", "indexer"), ("b", "spinner")]).run()[0]
    };
    assert_eq!(
        [0, 20, 60, 100].map(|percent| share(&format!("autonomous = \"{percent}%\""))),
        [0, 10, 30, 50]
    );
    assert_eq!(share("max_hold = \"180ms\""), 5);
}

#[test]
fn nothing_is_held_for_exempt_processes_reused_pids_or_dry_runs() {
    let all = || parse("p", "[[cap]]\nvm = \".*\"\nlimit = \"0%\"").unwrap();
    let mut host = Host::new(all(), &[("a", "x")]);
    host.start("a", ProcessInfo { role: Role::Exempt, ..profile(1, "init") });
    assert_eq!(host.run(), [100, 0]);
    assert!((20..35).contains(&host.vms["a"].lock().unwrap().orders), "the hold is renewed");
    host.engine.apply(Some(all()), true);
    assert_eq!(host.run(), [50, 50]);
    assert_eq!(host.engine.rows(false).filter(|row| row.held).count(), 1);

    host.engine.apply(None, false);
    assert_eq!(
        host.engine.set_manual_hold("a", &Target::Pid(1), true, host.now),
        Err(ManualHoldError::Exempt)
    );
    host.engine.set_manual_hold("a", &Target::parse("x|init").unwrap(), true, host.now).unwrap();
    assert_eq!(host.run(), [100, 0]);
    host.start("a", ProcessInfo { id: ProcessId { pid: 9, start_ns: 7 }, ..profile(9, "x") });
    assert_eq!(host.run(), [50, 50]);
    assert!(!host.engine.is_active());
}

#[test]
fn a_slow_scan_is_not_reported_as_a_missing_process() {
    let mut host = Host::new(example("idle.toml"), &[("a", "x")]);
    host.start("a", profile(20, "new"));
    for (is_slow, wanted) in [(true, Err(ManualHoldError::ScanIncomplete)), (false, Ok(1))] {
        host.vms["a"].lock().unwrap().is_slow = is_slow;
        let held = host.engine.set_manual_hold("a", &Target::Pid(20), true, host.now);
        assert_eq!(held.map(|held| held.len()), wanted);
    }
}

#[test]
fn a_failing_script_releases_its_holds() {
    let script = "local n = 0\nsuspend(get_task_by_name(get_domain_by_name('a'), 'x'))\nsched_loop(function()\nn = n + 1\nassert(n < 1002, 'tired')\nend)";
    let mut host = Host::new(parse("p.lua", script).unwrap(), &[("a", "x")]);
    assert_eq!(host.run(), [0]);
    assert_eq!(host.engine.tick(host.now).unwrap_err().to_string(), "p.lua, line 5: tired");
    assert_eq!(host.run(), [100]);
}

#[test]
fn policy_errors_include_the_line_number() {
    for (name, text, expected) in [
        ("p", "\nquantum = \"10us\"", "line 2: the quantum must be between"),
        ("p", "\nautonomous = 5", "line 2: 5 is not a percentage"),
        ("p", "\nautonomous = \"101%\"", "line 2: autonomous must be at most"),
        ("p", "[[idle]]\nproces = \"x\"", "line 2: unknown field `proces`"),
        ("p", "[[idle]]\nprocess = \"x)|(y\"", "line 2: \"x)|(y\" is not a regular expression"),
        (
            "p",
            "\n[[idle]]\ndelay = \"1s\"",
            "line 2: a set of processes needs at least one of the keys vm",
        ),
        (
            "p",
            "\n[[share]]\ngroups = [{ vm = \"a\", weight = 1 }]",
            "line 2: this rule needs at least two",
        ),
        (
            "p",
            "\n[[share]]\ngroups = [{ vm = \"a\", weight = 0 }]",
            "line 2: a weight must be above",
        ),
        ("p.lua", "\nif then", "line 2: unexpected symbol"),
        ("p.lua", "", "the script never calls sched_loop"),
        ("p.lua", "\nset_quantum(0)", "line 2: the quantum must be between"),
        ("p.lua", "\nsched_loop(function() while true do end end)", "the script ran for more than"),
        ("p.lua", "local s = 'x' while true do s = s .. s end", "more than 16 MiB"),
        ("p.lua", "\nio.open('/etc/passwd')", "line 2: attempt to index a nil value (global 'io')"),
        ("p.lua", "\nload('')", "line 2: attempt to call a nil value"),
        ("p.lua", "\npcall(error)", "line 2: attempt to call a nil value"),
        ("p.lua", "\nlocal _ = ('a'):rep(9)", "line 2: attempt to call a nil value"),
        (
            "p.lua",
            "for n = 1, 999 do get_domain_by_name('a' .. n) end",
            "at most 128 regular expressions",
        ),
        ("p.lua", "\x1bLua", "attempt to load a binary chunk"),
    ] {
        let error = parse(name, text).err().unwrap_or_else(|| panic!("{text} is accepted"));
        assert!(error.contains(expected), "{error}");
    }
}
