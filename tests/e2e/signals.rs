//! Holding processes through guest memory, with no agent.

use rustix::process::Signal;
use yagura_testkit::{Guest, Lab, Monitor, Run, eventually, signal};

use crate::sched::{apply, comes_to_rest, moves, row, runs};
use crate::{assert_contains, equipped, new_lab};

fn agentless<'a>(lab: &'a Lab, options: &str) -> Guest<'a> {
    lab.up("web", &equipped(&format!("--link none --no-proxy --hold memory {options}")))
}

fn stopped(vm: &Guest) -> usize {
    vm.sh("cat /proc/[0-9]*/stat; true").ok().matches(") T ").count()
}

pub fn holds_do_no_harm(kernel: &str, cycles: usize) {
    let lab = new_lab();
    let vm = agentless(&lab, &format!("--cpus 2 --kernel {kernel}"));
    let pid = vm.sh("client spin job").ok();
    for _ in 0..cycles {
        lab.yagura("hold web job").ok();
        lab.yagura(&format!("release web {pid}")).ok();
    }
    lab.yagura("hold web job").ok();
    comes_to_rest(&vm, "job");
    assert_eq!(vm.show()["state"], "running");
    assert_contains(lab.yagura("ps web").ok(), "TH");
    vm.sh(&format!("kill -CONT {pid}")).ok();
    comes_to_rest(&vm, "job");
    lab.yagura("release web job").ok();
    runs(&vm, "job");

    // More than go at once. One is its user's to continue, and one is a zombie.
    vm.sh("for n in $(seq 100); do sleep 999 & done").ok();
    let count = "[ $(pidof sleep | wc -w) = 100 ]";
    vm.sh(&format!("until {count}; do :; done; kill -STOP $(pidof sleep | cut -d' ' -f1)")).ok();
    vm.sh("(sleep 0.2 & exec tail -f /dev/null) &").ok();
    vm.sh("until grep -qs '(sleep) Z' /proc/[0-9]*/stat; do :; done").ok();
    lab.yagura("hold web sleep").ok();
    eventually("all are stopped", || stopped(&vm) == 100);
    lab.yagura("release web sleep").ok();
    assert_eq!(stopped(&vm), 1);

    // A reference too many would keep its task, and one too few would have been warned of.
    vm.sh("cd /sys/kernel/tracing; echo 1 >events/sched/sched_process_free/enable").ok();
    lab.yagura("hold web job").ok();
    vm.sh(&format!("kill -9 {pid}")).ok();
    let freed = format!("comm=job pid={} ", pid.trim());
    eventually("it is freed", || vm.sh("cat /sys/kernel/tracing/trace").ok().contains(&freed));
    let harm = "dmesg | grep -cE 'WARNING:|blocked for'; cat /proc/sys/kernel/tainted";
    assert_eq!(vm.sh(harm).ok(), "0\n0\n");
}

#[test]
fn a_hold_needs_no_agent_on_6_1() {
    holds_do_no_harm("6.1", 100);
}

#[test]
#[ignore = "the rest of a matrix; run by `cargo xtask test --all`"]
fn a_hold_needs_no_agent_on_6_12() {
    holds_do_no_harm("6.12", 100);
}

#[test]
fn nothing_stays_stopped() {
    let lab = new_lab();
    let socket = lab.scratch().join("qmp");
    let vm = agentless(&lab, &format!("-- -qmp unix:{},server=on,wait=off", socket.display()));
    vm.sh("client spin job").ok();
    let hold = || {
        vm.yagura("hold web job").ok();
        comes_to_rest(&vm, "job");
    };
    hold();
    lab.yagura("sched clear").ok();
    runs(&vm, "job");

    // Another's pause is not undone, by the daemon or by its keeper.
    hold();
    let mut monitor = Monitor::connect(&socket);
    let mut qmp = |command| monitor.run(command, serde_json::json!({}));
    qmp("stop");
    assert_contains(lab.yagura("release web job").fails(), "It may be paused");
    lab.kill("a");
    std::thread::sleep(std::time::Duration::from_millis(500));
    assert_eq!(qmp("query-status")["status"], "paused");
    qmp("cont");
    runs(&vm, "job");

    // Much of this daemon's time goes into pauses, so that it is killed in one before long.
    let flicker = "set_quantum(1); local job, on = get_task_by_name(get_domain_by_name('.*'), 'job'), false\nsched_loop(function() on = not on; (on and suspend or resume)(job) end)";
    let journal = lab.dir().join("a/vms/web/holds.json");
    lab.yagura("lab start a").ok();
    lab.yagura("sched clear").ok();
    apply(&lab, "flicker.lua", flicker, "").ok();
    eventually("the daemon is caught in a pause", || {
        let daemon = lab.daemon("a").unwrap();
        signal(daemon, Signal::STOP);
        let is_caught =
            qmp("query-status")["status"] == "paused" && qmp("query-status")["status"] == "paused";
        signal(daemon, if is_caught { Signal::KILL } else { Signal::CONT });
        is_caught
    });
    eventually("the keeper has finished", || !journal.exists());
    runs(&vm, "job");
    lab.yagura("lab start a").ok();
    lab.yagura("sched clear").ok();
}

#[test]
fn a_stopped_process_is_let_go_before_a_move_and_after_a_crash_on_a_split_vm() {
    let lab = new_lab();
    let vm = agentless(&lab, "--kernel 6.12");
    vm.sh("client spin job").ok();
    apply(&lab, "cap.toml", "[[cap]]\nprocess = \"job\"\nlimit = \"1%\"", "").ok();
    eventually("it is held", || row(&lab, "job")["held"] == true);
    vm.migrate("--keep 50%");
    assert_eq!(moves(&vm, "job", 0.5), [true; 2]);

    vm.yagura("hold web job").ok();
    comes_to_rest(&vm, "job");
    vm.sh("client spend 350").ok();
    // Without a daemon the guest stands still at its first missing page, so the next one may have to do it.
    assert!(vm.show()["proxy"]["pinned_bytes"].as_u64() > Some(0));
    lab.kill("b");
    lab.yagura("lab start b").ok();
    eventually("it is released", || vm.yagura("release web job").start().finish().0.success());
    runs(&vm, "job");
}
