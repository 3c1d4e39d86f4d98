//! Holding processes, by hand and by policy.

use std::fs;

use serde_json::Value;
use yagura_testkit::{Guest, Lab, Run, eventually};

use crate::workload::number;
use crate::{assert_contains, equipped, new_lab};

const PROXY: &str = "$(pidof yagura-proxy | tr ' ' '\\n' | sort -n | head -1)";

/// Of the two threads of a `client spin`; then what it and its parent have noticed.
pub fn tally(text: &str) -> [u64; 4] {
    text.split_whitespace()
        .map(|word| word.parse().unwrap())
        .collect::<Vec<_>>()
        .try_into()
        .unwrap()
}

/// Whether each of its threads gets anywhere in a while.
pub fn moves(vm: &Guest, name: &str, seconds: f64) -> [bool; 2] {
    let text = vm.sh(&format!("client turns {name}; sleep {seconds}; client turns {name}")).ok();
    let (before, after) = text.split_once('\n').unwrap();
    [0, 1].map(|thread| tally(after)[thread] > tally(before)[thread])
}

#[track_caller]
pub fn comes_to_rest(vm: &Guest, name: &str) {
    eventually("it is held", || moves(vm, name, 1.2) == [false; 2]);
}

#[track_caller]
pub fn runs(vm: &Guest, name: &str) {
    eventually("it runs", || moves(vm, name, 0.2) == [true; 2]);
}

pub fn apply(lab: &Lab, name: &str, text: &str, options: &str) -> std::process::Command {
    let file = lab.scratch().join(name);
    fs::write(&file, text).unwrap();
    lab.yagura(&format!("sched apply {} {options}", file.display()))
}

pub fn row(lab: &Lab, name: &str) -> Value {
    let status = lab.yagura("sched status --all --json").json();
    status["processes"]
        .as_array()
        .unwrap()
        .iter()
        .find(|row| row["name"] == name)
        .cloned()
        .unwrap_or_default()
}

pub fn holds_go_unnoticed(options: &str, cycles: usize) {
    let lab = new_lab();
    let vm = lab.up("web", &equipped(&format!("--cpus 2 {options}")));
    let pid = vm.sh("client spin job").ok();
    for _ in 0..cycles {
        assert_contains(lab.yagura("hold web j.b").ok(), &format!("{} job is held", pid.trim()));
        lab.yagura(&format!("release web {pid}")).ok();
    }
    lab.yagura("hold web job").ok();
    comes_to_rest(&vm, "job");
    assert_eq!(vm.sh(&format!("cat /proc/{}/cgroup", pid.trim())).ok(), "0::/\n");
    let listed = lab.yagura("ps web --json").json();
    let held: Vec<_> =
        listed.as_array().unwrap().iter().filter(|one| one["held"] == true).collect();
    assert!(held.len() == 1 && held[0]["name"] == "job", "{held:?}");
    lab.yagura("release web job").ok();
    runs(&vm, "job");
    assert_eq!(tally(&vm.sh("client turns job").ok())[2..], [0, 0]);
    assert_eq!(vm.sh("dmesg | grep -cE 'WARNING:|blocked for' || true").ok(), "0\n");

    for spared in ["1", "kthreadd", "yagura-proxy"] {
        assert_contains(lab.yagura(&format!("hold web {spared}")).fails(), "never held");
    }
    assert_contains(lab.yagura("hold web nobody").fails(), "no such process");
}

#[test]
#[ignore = "the rest of a matrix; run by `cargo xtask test --all`"]
fn a_hold_stops_every_thread_and_goes_unnoticed_on_6_1() {
    holds_go_unnoticed("--kernel 6.1", 100);
}

#[test]
fn a_hold_stops_every_thread_and_goes_unnoticed_on_6_12() {
    holds_go_unnoticed("--kernel 6.12 --link serial", 100);
}

#[test]
fn a_policy_follows_processes_across_vms_and_restarts() {
    let lab = new_lab();
    let idle = "[[idle]]\nprocess = \"indexer\"";
    let files = lab.up("files", &equipped(""));
    files.sh("client spin indexer").ok();
    apply(&lab, "idle.toml", idle, "--dry-run").ok();
    let web = lab.up("web", &equipped("--kernel 6.12"));
    web.sh("client spin server forks").ok();
    eventually("it would be held", || row(&lab, "indexer")["held"] == true);
    runs(&files, "indexer");
    // Nearly all of that time is its children's, each of which lives for a moment.
    eventually("the parent is charged", || {
        row(&lab, "server")["cpu_ns"].as_u64() > Some(1_000_000_000)
    });

    apply(&lab, "idle.toml", idle, "").ok();
    comes_to_rest(&files, "indexer");
    assert_contains(
        apply(&lab, "bad.toml", "[[idle]]\nproces = 1", "").fails(),
        "bad.toml, line 2",
    );
    lab.kill("a");
    runs(&files, "indexer");
    lab.yagura("lab start a").ok();
    comes_to_rest(&files, "indexer");
    web.sh("killall server").ok();
    runs(&files, "indexer");

    // A script that fails in the end takes its holds with it.
    let script = "local all, job = get_domain_by_name('.*'), 'indexer'\nsuspend(get_task_by_name(all, job))\nlocal bomb = get_task_by_name(all, 'bomb')\nsched_loop(function() assert(get_time(bomb, 1) == 0, 'boom') end)";
    apply(&lab, "script.lua", script, "").ok();
    comes_to_rest(&files, "indexer");
    assert!(number(&row(&lab, "indexer")["cpu_ns"]) > 0);
    web.sh("client spin bomb").ok();
    runs(&files, "indexer");
    assert_contains(lab.yagura("sched status").ok(), "script.lua, line 4: boom");
}

#[test]
fn a_hold_by_hand_lasts_until_it_is_released_and_each_interruption_is_logged() {
    let lab = new_lab();
    let vm = lab.up("web", &equipped("--link serial"));
    vm.sh("client spin job").ok();
    let hold = || {
        vm.yagura("hold web job").ok();
        comes_to_rest(&vm, "job");
    };
    let is_logged = |cause: &str| {
        eventually(cause, || {
            lab.log(vm.host())
                .lines()
                .any(|line| line.contains("a hold by hand") && line.contains(cause))
        })
    };
    hold();
    lab.yagura("sched clear").ok();
    runs(&vm, "job");

    // Nothing stays held by a daemon that hangs.
    hold();
    yagura_testkit::signal(lab.daemon("a").unwrap(), rustix::process::Signal::STOP);
    runs(&vm, "job");
    lab.kill("a");
    lab.yagura("lab start a").ok();
    is_logged("since a restart or a migration");
    comes_to_rest(&vm, "job");

    vm.sh(&format!("kill -STOP {PROXY}")).ok();
    runs(&vm, "job");
    vm.sh("killall -CONT yagura-proxy").ok();
    is_logged("no order in time");
    comes_to_rest(&vm, "job");

    vm.migrate("--keep 25%");
    is_logged("since a restart or a migration");
    comes_to_rest(&vm, "job");

    vm.sh(&format!("mv /sbin/yagura-proxy /; kill -9 {PROXY}")).ok();
    runs(&vm, "job");
    is_logged("the link to the proxy is lost");
    assert_contains(vm.yagura("sched status").ok(), "not all can be held: no proxy answers");
    vm.sh("killall job").ok();
    is_logged("the process has ended");
}

#[test]
fn a_held_process_ends_like_any_other_and_its_cgroup_is_untouched() {
    let lab = new_lab();
    let vm = lab.up("web", &equipped("--kernel 6.12"));
    let group = "/sys/fs/cgroup/service";
    for end in ["kill -9 $pid", "kill $pid", &format!("echo 1 >{group}/cgroup.kill")] {
        let pid = vm.sh("client spin job").ok().trim().to_owned();
        vm.sh(&format!("mkdir {group}; echo {pid} >{group}/cgroup.procs")).ok();
        lab.yagura("hold web job").ok();
        comes_to_rest(&vm, "job");
        let state = format!("cat {group}/cgroup.type {group}/cgroup.freeze; find {group} -type d");
        assert_eq!(vm.sh(&state).ok(), format!("domain\n0\n{group}\n"));
        vm.sh(&format!(
            "pid={pid}; {end}; timeout 10 sh -c 'until rmdir {group}; do sleep 0.1; done'"
        ))
        .ok();
    }

    // One that handles the signal gets to do so.
    vm.sh("cp /bin/sh /tmp/ash; /tmp/ash -c 'trap \"echo bye >/tmp/bye; exit\" TERM; : >/tmp/trapped; while :; do :; done' >/dev/null 2>&1 &").ok();
    vm.sh("until [ -e /tmp/trapped ]; do sleep 0.1; done").ok();
    lab.yagura("hold web ash").ok();
    vm.sh(
        "sleep 1; killall ash; timeout 10 sh -c 'until grep -s bye /tmp/bye; do sleep 0.1; done'",
    )
    .ok();
}

#[test]
fn an_opaque_vm_is_metered_and_held_through_its_proxy() {
    let lab = new_lab();
    let vm = lab.up("web", &equipped("--opaque --kernel 6.12 --cpus 2"));
    for line in ["ps web", "mem web", "dmesg web", "migrate web --to b"] {
        assert_contains(lab.yagura(line).fails(), "its memory is opaque");
    }
    let join = "mkdir -p /sys/fs/cgroup/batch/a; echo $$ >/sys/fs/cgroup/batch/a/cgroup.procs";
    vm.sh(&format!("{join}; client spin indexer")).ok();
    apply(&lab, "idle.toml", "[[idle]]\ncgroup = \"/batch\"\nprocess = \"indexer\"", "").ok();
    eventually("it is charged", || row(&lab, "indexer")["cpu_ns"].as_u64() > Some(500_000_000));
    assert!(row(&lab, "init").is_object() && vm.show()["proxy"]["pinned_bytes"] == 0);

    vm.sh("client spin server forks").ok();
    comes_to_rest(&vm, "indexer");
    eventually("the ended are counted", || number(&row(&lab, "(exited)")["cpu_ns"]) > 200_000_000);
    vm.sh("killall server").ok();
    runs(&vm, "indexer");

    lab.yagura("sched clear").ok();
    eventually("the meter is gone", || vm.sh("bpftool prog list").ok().is_empty());
    vm.sh("client spin job").ok();
    lab.yagura("hold web job").ok();
    comes_to_rest(&vm, "job");
    lab.kill("a");
    runs(&vm, "job");
    eventually("the meter is gone", || vm.sh("bpftool prog list").ok().is_empty());
    lab.yagura("lab start a").ok();
    comes_to_rest(&vm, "job");
}
