//! Holding processes, with `yagura hold` and with policies.

use std::fs;

use serde_json::Value;
use yagura_testkit::{Guest, Lab, Run, eventually, kill_all};

use crate::workload::as_u64;
use crate::{assert_contains, new_lab, with_test_tools};

pub const PROXY_PID: &str = "$(pidof yagura-proxy | tr ' ' '\\n' | sort -n | head -1)";

/// Parses the output of `client turns`: the iterations of the two threads of `client spin`, its
/// interrupted waits, and the signals that it and its parent received.
pub fn parse_spin_counters(text: &str) -> [u64; 4] {
    text.split_whitespace()
        .map(|word| word.parse().unwrap())
        .collect::<Vec<_>>()
        .try_into()
        .unwrap()
}

/// Whether each of the process's two threads makes progress within `seconds`.
pub fn threads_make_progress(vm: &Guest, name: &str, seconds: f64) -> [bool; 2] {
    let text = vm.sh(&format!("client turns {name}; sleep {seconds}; client turns {name}")).ok();
    let (before, after) = text.split_once('\n').unwrap();
    [0, 1].map(|thread| parse_spin_counters(after)[thread] > parse_spin_counters(before)[thread])
}

#[track_caller]
pub fn wait_until_held(vm: &Guest, name: &str) {
    eventually("the process is held", || threads_make_progress(vm, name, 1.2) == [false; 2]);
}

#[track_caller]
pub fn wait_until_running(vm: &Guest, name: &str) {
    eventually("the process runs", || threads_make_progress(vm, name, 0.2) == [true; 2]);
}

pub fn apply_policy(lab: &Lab, name: &str, text: &str, options: &str) -> std::process::Command {
    let file = lab.scratch().join(name);
    fs::write(&file, text).unwrap();
    lab.yagura(&format!("sched apply {} {options}", file.display()))
}

pub fn status_row(lab: &Lab, name: &str) -> Value {
    let status = lab.yagura("sched status --all --json").json();
    status["processes"]
        .as_array()
        .unwrap()
        .iter()
        .find(|row| row["name"] == name)
        .cloned()
        .unwrap_or_default()
}

pub fn check_holds_are_transparent(options: &str, cycles: usize) {
    let lab = new_lab();
    let vm = lab.up("web", &with_test_tools(&format!("--cpus 2 {options}")));
    let pid = vm.sh("client spin job").ok();
    for _ in 0..cycles {
        assert_contains(lab.yagura("hold web j.b").ok(), &format!("{} job is held", pid.trim()));
        lab.yagura(&format!("release web {pid}")).ok();
    }
    lab.yagura("hold web job").ok();
    wait_until_held(&vm, "job");
    assert_eq!(vm.sh(&format!("cat /proc/{}/cgroup", pid.trim())).ok(), "0::/\n");
    let listed = lab.yagura("ps web --json").json();
    let held: Vec<_> =
        listed.as_array().unwrap().iter().filter(|one| one["held"] == true).collect();
    assert!(held.len() == 1 && held[0]["name"] == "job", "{held:?}");
    lab.yagura("release web job").ok();
    wait_until_running(&vm, "job");
    assert_eq!(parse_spin_counters(&vm.sh("client turns job").ok())[2..], [0, 0]);
    assert_eq!(vm.sh("dmesg | grep -cE 'WARNING:|blocked for' || true").ok(), "0\n");

    for exempt in ["1", "kthreadd", "yagura-proxy"] {
        assert_contains(lab.yagura(&format!("hold web {exempt}")).fails(), "never held");
    }
    assert_contains(lab.yagura("hold web nobody").fails(), "no such process");
}

#[test]
#[ignore = "the rest of a matrix; run by `cargo xtask test --all`"]
fn hold_stops_every_thread_transparently_on_linux_6_1() {
    check_holds_are_transparent("--kernel 6.1", 100);
}

#[test]
fn hold_stops_every_thread_transparently_on_linux_6_12() {
    check_holds_are_transparent("--kernel 6.12 --link serial", 100);
}

#[test]
fn policy_applies_across_vms_and_daemon_restarts() {
    let lab = new_lab();
    let idle = "[[idle]]\nprocess = \"indexer\"";
    let files = lab.up("files", &with_test_tools(""));
    files.sh("client spin indexer").ok();
    apply_policy(&lab, "idle.toml", idle, "--dry-run").ok();
    let web = lab.up("web", &with_test_tools("--kernel 6.12"));
    web.sh("client spin server forks").ok();
    eventually("the dry run reports the process as held", || {
        status_row(&lab, "indexer")["held"] == true
    });
    wait_until_running(&files, "indexer");
    // Nearly all of the server's CPU time is used by its short-lived children.
    eventually("the parent is charged", || {
        status_row(&lab, "server")["cpu_ns"].as_u64() > Some(1_000_000_000)
    });

    apply_policy(&lab, "idle.toml", idle, "").ok();
    wait_until_held(&files, "indexer");
    assert_contains(
        apply_policy(&lab, "bad.toml", "[[idle]]\nproces = 1", "").fails(),
        "bad.toml, line 2",
    );
    lab.kill("a");
    wait_until_running(&files, "indexer");
    lab.yagura("lab start a").ok();
    wait_until_held(&files, "indexer");
    web.sh(&kill_all("TERM", "server")).ok();
    wait_until_running(&files, "indexer");

    // When a script fails, its holds are released.
    let script = "local all, job = get_domain_by_name('.*'), 'indexer'\nsuspend(get_task_by_name(all, job))\nlocal bomb = get_task_by_name(all, 'bomb')\nsched_loop(function() assert(get_time(bomb, 1) == 0, 'boom') end)";
    apply_policy(&lab, "script.lua", script, "").ok();
    wait_until_held(&files, "indexer");
    assert!(as_u64(&status_row(&lab, "indexer")["cpu_ns"]) > 0);
    web.sh("client spin bomb").ok();
    wait_until_running(&files, "indexer");
    assert_contains(lab.yagura("sched status").ok(), "script.lua, line 4: boom");
}

#[test]
fn manual_hold_lasts_until_released_and_each_interruption_is_logged() {
    let lab = new_lab();
    let vm = lab.up("web", &with_test_tools("--link serial"));
    vm.sh("client spin job").ok();
    let hold = || {
        vm.yagura("hold web job").ok();
        wait_until_held(&vm, "job");
    };
    let wait_for_log = |cause: &str| {
        eventually(cause, || {
            lab.log(vm.host())
                .lines()
                .any(|line| line.contains("a manual hold") && line.contains(cause))
        })
    };
    hold();
    lab.yagura("sched clear").ok();
    wait_until_running(&vm, "job");

    // Holds expire when the daemon hangs.
    hold();
    yagura_testkit::signal(lab.node_pid("a").unwrap(), rustix::process::Signal::STOP);
    wait_until_running(&vm, "job");
    lab.kill("a");
    lab.yagura("lab start a").ok();
    wait_for_log("since a restart or a migration");
    wait_until_held(&vm, "job");

    vm.sh(&format!("kill -STOP {PROXY_PID}")).ok();
    wait_until_running(&vm, "job");
    vm.sh(&kill_all("CONT", "yagura-proxy")).ok();
    wait_for_log("lease was not renewed in time");
    wait_until_held(&vm, "job");

    vm.migrate("--keep 25%");
    wait_for_log("since a restart or a migration");
    wait_until_held(&vm, "job");

    vm.sh(&format!("mv /sbin/yagura-proxy /; kill -9 {PROXY_PID}")).ok();
    wait_until_running(&vm, "job");
    wait_for_log("the link to the proxy is lost");
    assert_contains(vm.yagura("sched status").ok(), "cannot hold all processes: no proxy answers");
    vm.sh(&kill_all("TERM", "job")).ok();
    wait_for_log("the process has ended");
}

#[test]
fn held_process_can_be_killed_and_its_cgroup_is_unchanged() {
    let lab = new_lab();
    let vm = lab.up("web", &with_test_tools("--kernel 6.12"));
    let group = "/sys/fs/cgroup/service";
    for end in ["kill -9 $pid", "kill $pid", &format!("echo 1 >{group}/cgroup.kill")] {
        let pid = vm.sh("client spin job").ok().trim().to_owned();
        vm.sh(&format!("mkdir {group}; echo {pid} >{group}/cgroup.procs")).ok();
        lab.yagura("hold web job").ok();
        wait_until_held(&vm, "job");
        let state = format!("cat {group}/cgroup.type {group}/cgroup.freeze; find {group} -type d");
        assert_eq!(vm.sh(&state).ok(), format!("domain\n0\n{group}\n"));
        vm.sh(&format!(
            "pid={pid}; {end}; timeout 10 sh -c 'until rmdir {group}; do sleep 0.1; done'"
        ))
        .ok();
    }

    // A held process that has a handler for the signal gets to run it.
    vm.sh("cp /bin/sh /tmp/ash; /tmp/ash -c 'trap \"echo bye >/tmp/bye; exit\" TERM; : >/tmp/trapped; while :; do :; done' >/dev/null 2>&1 &").ok();
    vm.sh("until [ -e /tmp/trapped ]; do sleep 0.1; done").ok();
    lab.yagura("hold web ash").ok();
    vm.sh(
        "sleep 1; killall ash; timeout 10 sh -c 'until grep -s bye /tmp/bye; do sleep 0.1; done'",
    )
    .ok();
}

#[test]
fn opaque_vm_is_metered_and_held_through_its_proxy() {
    let lab = new_lab();
    let vm = lab.up("web", &with_test_tools("--opaque --kernel 6.12 --cpus 2"));
    for line in ["ps web", "mem web", "dmesg web", "migrate web --to b"] {
        assert_contains(lab.yagura(line).fails(), "its memory is opaque");
    }
    let join = "mkdir -p /sys/fs/cgroup/batch/a; echo $$ >/sys/fs/cgroup/batch/a/cgroup.procs";
    vm.sh(&format!("{join}; client spin indexer")).ok();
    apply_policy(&lab, "idle.toml", "[[idle]]\ncgroup = \"/batch\"\nprocess = \"indexer\"", "")
        .ok();
    eventually("the process is charged CPU time", || {
        status_row(&lab, "indexer")["cpu_ns"].as_u64() > Some(500_000_000)
    });
    assert!(status_row(&lab, "init").is_object() && vm.show()["proxy"]["pinned_bytes"] == 0);

    vm.sh("client spin server forks").ok();
    wait_until_held(&vm, "indexer");
    eventually("exited processes are counted", || {
        as_u64(&status_row(&lab, "(exited)")["cpu_ns"]) > 200_000_000
    });
    vm.sh(&kill_all("TERM", "server")).ok();
    wait_until_running(&vm, "indexer");

    lab.yagura("sched clear").ok();
    eventually("the meter is gone", || vm.sh("bpftool prog list").ok().is_empty());
    vm.sh("client spin job").ok();
    lab.yagura("hold web job").ok();
    wait_until_held(&vm, "job");
    lab.kill("a");
    wait_until_running(&vm, "job");
    eventually("the meter is gone", || vm.sh("bpftool prog list").ok().is_empty());
    lab.yagura("lab start a").ok();
    wait_until_held(&vm, "job");
}
