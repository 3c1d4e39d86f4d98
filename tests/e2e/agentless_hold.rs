//! Holding processes through guest memory, with no agent.

use rustix::process::Signal;
use yagura_testkit::{Guest, Lab, Monitor, Run, eventually, signal};

use crate::sched::{
    apply_policy, status_row, threads_make_progress, wait_until_held, wait_until_running,
};
use crate::{assert_contains, new_lab, with_test_tools};

fn boot_agentless<'a>(lab: &'a Lab, options: &str) -> Guest<'a> {
    lab.up("web", &with_test_tools(&format!("--link none --no-proxy --hold memory {options}")))
}

fn count_stopped(vm: &Guest) -> usize {
    vm.sh("cat /proc/[0-9]*/stat; true").ok().matches(") T ").count()
}

pub fn check_agentless_holds(kernel: &str, cycles: usize) {
    let lab = new_lab();
    let vm = boot_agentless(&lab, &format!("--cpus 2 --kernel {kernel}"));
    let pid = vm.sh("client spin job").ok();
    for _ in 0..cycles {
        lab.yagura("hold web job").ok();
        lab.yagura(&format!("release web {pid}")).ok();
    }
    lab.yagura("hold web job").ok();
    wait_until_held(&vm, "job");
    assert_eq!(vm.show()["state"], "running");
    assert_contains(lab.yagura("ps web").ok(), "TH");
    vm.sh(&format!("kill -CONT {pid}")).ok();
    wait_until_held(&vm, "job");
    lab.yagura("release web job").ok();
    wait_until_running(&vm, "job");

    // More processes than fit in one batch. One was stopped by its user and must stay stopped, and
    // one is a zombie.
    vm.sh("for n in $(seq 100); do sleep 999 & done").ok();
    let count = "[ $(pidof sleep | wc -w) = 100 ]";
    vm.sh(&format!("until {count}; do :; done; kill -STOP $(pidof sleep | cut -d' ' -f1)")).ok();
    vm.sh("(sleep 0.2 & exec tail -f /dev/null) &").ok();
    vm.sh("until grep -qs '(sleep) Z' /proc/[0-9]*/stat; do :; done").ok();
    lab.yagura("hold web sleep").ok();
    eventually("all are stopped", || count_stopped(&vm) == 100);
    lab.yagura("release web sleep").ok();
    assert_eq!(count_stopped(&vm), 1);

    // A leaked reference would keep the task from being freed, and a missing one would cause a
    // kernel warning.
    vm.sh("cd /sys/kernel/tracing; echo 1 >events/sched/sched_process_free/enable").ok();
    lab.yagura("hold web job").ok();
    vm.sh(&format!("kill -9 {pid}")).ok();
    let freed = format!("comm=job pid={} ", pid.trim());
    eventually("the task is freed", || {
        vm.sh("cat /sys/kernel/tracing/trace").ok().contains(&freed)
    });
    let check_kernel_log = "dmesg | grep -cE 'WARNING:|blocked for'; cat /proc/sys/kernel/tainted";
    assert_eq!(vm.sh(check_kernel_log).ok(), "0\n0\n");
}

#[test]
fn hold_needs_no_agent_on_linux_6_1() {
    check_agentless_holds("6.1", 100);
}

#[test]
#[ignore = "the rest of a matrix; run by `cargo xtask test --all`"]
fn hold_needs_no_agent_on_linux_6_12() {
    check_agentless_holds("6.12", 100);
}

#[test]
fn no_process_stays_stopped_after_a_clear_or_a_daemon_crash() {
    let lab = new_lab();
    let socket = lab.scratch().join("qmp");
    let vm = boot_agentless(&lab, &format!("-- -qmp unix:{},server=on,wait=off", socket.display()));
    vm.sh("client spin job").ok();
    let hold = || {
        vm.yagura("hold web job").ok();
        wait_until_held(&vm, "job");
    };
    hold();
    lab.yagura("sched clear").ok();
    wait_until_running(&vm, "job");

    // Neither the daemon nor its keeper resumes a VM that another program paused.
    hold();
    let mut monitor = Monitor::connect(&socket);
    let mut qmp = |command| monitor.run(command, serde_json::json!({}));
    qmp("stop");
    assert_contains(lab.yagura("release web job").fails(), "It may be paused");
    lab.kill("a");
    std::thread::sleep(std::time::Duration::from_millis(500));
    assert_eq!(qmp("query-status")["status"], "paused");
    qmp("cont");
    wait_until_running(&vm, "job");

    // This script makes the daemon pause the VM very often, so that it can soon be killed during a
    // pause.
    let toggle_script = "set_quantum(1); local job, on = get_task_by_name(get_domain_by_name('.*'), 'job'), false\nsched_loop(function() on = not on; (on and suspend or resume)(job) end)";
    let journal = lab.dir().join("a/vms/web/holds.json");
    lab.yagura("lab start a").ok();
    lab.yagura("sched clear").ok();
    apply_policy(&lab, "flicker.lua", toggle_script, "").ok();
    eventually("the daemon is caught in a pause", || {
        let daemon = lab.node_pid("a").unwrap();
        signal(daemon, Signal::STOP);
        let is_caught =
            qmp("query-status")["status"] == "paused" && qmp("query-status")["status"] == "paused";
        signal(daemon, if is_caught { Signal::KILL } else { Signal::CONT });
        is_caught
    });
    eventually("the keeper has finished", || !journal.exists());
    wait_until_running(&vm, "job");
    lab.yagura("lab start a").ok();
    lab.yagura("sched clear").ok();
}

#[test]
fn held_process_is_released_before_migration_and_after_a_daemon_crash_on_a_split_vm() {
    let lab = new_lab();
    let vm = boot_agentless(&lab, "--kernel 6.12");
    vm.sh("client spin job").ok();
    apply_policy(&lab, "cap.toml", "[[cap]]\nprocess = \"job\"\nlimit = \"1%\"", "").ok();
    eventually("the process is held", || status_row(&lab, "job")["held"] == true);
    vm.migrate("--keep 50%");
    assert_eq!(threads_make_progress(&vm, "job", 0.5), [true; 2]);

    vm.yagura("hold web job").ok();
    wait_until_held(&vm, "job");
    vm.sh("client spend 350").ok();
    // Without a daemon the guest stalls at its first missing page, so the next daemon may have to
    // release the process.
    assert!(vm.show()["proxy"]["pinned_bytes"].as_u64() > Some(0));
    lab.kill("b");
    lab.yagura("lab start b").ok();
    eventually("the process is released", || {
        vm.yagura("release web job").start().finish().0.success()
    });
    wait_until_running(&vm, "job");
}
