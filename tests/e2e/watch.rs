//! A watch finds and repairs tampering with a guest's kernel, and reports nothing else.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};
use yagura_testkit::{Guest, Mode, Monitor, Run, eventually, signal};

use crate::tamper::{Change, Tamper, words};
use crate::{assert_contains, client, new_lab, with_test_tools};

pub fn start_watch(vm: &Guest, options: &str) {
    let period = if options.contains("--period") { "" } else { "--period 50ms" };
    vm.yagura(&format!("watch start web --budget 100% {period} {options}")).ok();
    status_after_next_pass(vm);
}

pub fn watch_status(vm: &Guest) -> Value {
    vm.yagura("watch status web --json").json()
}

/// The status once a pass has begun and ended.
#[track_caller]
pub fn status_after_next_pass(vm: &Guest) -> Value {
    let mut now = watch_status(vm);
    let enough = now["passes"].as_u64().unwrap() + 2;
    eventually("there is a pass", || {
        now = watch_status(vm);
        assert!(now["state"] != "off", "{now}");
        now["passes"].as_u64().unwrap() >= enough
    });
    now
}

/// The findings after the first `seen`, one line each.
pub fn findings(status: &Value, seen: usize) -> Vec<String> {
    let line = |found: &Value| {
        ["check", "action", "detail"].map(|key| found[key].as_str().unwrap()).join(" ")
    };
    status["findings"].as_array().unwrap().iter().skip(seen).map(line).collect()
}

/// Waits for one more finding, and returns it.
#[track_caller]
pub fn next_finding(vm: &Guest, seen: &mut usize) -> String {
    eventually("there is a finding", || !findings(&watch_status(vm), *seen).is_empty());
    *seen += 1;
    findings(&watch_status(vm), *seen - 1).remove(0)
}

/// The isolation levels that this machine supports. Checks that an unsupported one is refused by
/// name.
fn isolation_levels(vm: &Guest) -> Vec<&'static str> {
    if fs::File::options().read(true).write(true).open("/dev/kvm").is_ok() {
        return vec!["thread", "process", "kvm"];
    }
    assert_contains(
        vm.yagura("watch start web --isolation kvm").fails(),
        "cannot use --isolation kvm on this host",
    );
    // Bypasses the test harness, which hides what a passing test prints.
    fs::write("/dev/stderr", "NOT TESTED: the kvm level of `yagura watch`, for want of /dev/kvm\n")
        .unwrap();
    vec!["thread", "process"]
}

/// The changes to test, each with the check that must find it and a part of the finding's detail.
fn changes(vm: &Guest, kernel: &Tamper) -> Vec<(Change, &'static str, String)> {
    vm.sh("su nobody -c 'exec sleep 999' >/dev/null 2>&1 & until pidof sleep; do :; done; usleep 100000").ok();
    // So that its neighbour in the list stays the same.
    vm.sh("tail -f /dev/null >/dev/null 2>&1 &").ok();
    let pid = vm.sh("pidof sleep").ok().trim().parse().unwrap();
    let (task, victim) = (kernel.task(pid), format!("sleep ({pid})"));
    let [node, real, effective] = ["tasks", "real_cred", "cred"]
        .map(|field| task + kernel.offset(&format!("task_struct.{field}")));
    let root_cred = kernel.word(kernel.task(1) + (real - task));
    let module = kernel.word(kernel.word(kernel.symbol("modules")));
    let module_name = vm.sh("awk 'NR == 2 {printf $1}' /proc/modules").ok();
    let [swap_on, swap_off] =
        ["__x64_sys_swapon", "__x64_sys_swapoff"].map(|name| kernel.ftrace_site(name));
    let bytes = |address, bytes: &[u8]| vec![(address, bytes.to_vec())];
    let call = [&[0xe8], &swap_off.wrapping_sub(swap_on + 5).to_le_bytes()[..4]].concat();
    vec![
        (bytes(swap_off + 5, b"\x31\xc0\xc3"), "text", "sys_swapoff+".into()),
        (bytes(swap_on, &call), "text", "and now branch to __x64_sys_swapoff".into()),
        (bytes(swap_on + 5, b"\xcc"), "text", "sys_swapon+".into()),
        (kernel.flipped_jump_label("do_one_initcall"), "text", "do_one_initcall+".into()),
        (
            bytes(kernel.symbol("__SCT__tp_func_initcall_level") + 1, b"hook"),
            "text",
            "tp_func_initcall_level".into(),
        ),
        (
            bytes(kernel.symbol("acpi_button_remove") + 16, b"hook"),
            "module-text",
            "[button]".into(),
        ),
        (bytes(kernel.symbol("linux_banner"), b"Minix"), "rodata", "linux_banner".into()),
        (
            words(&[(kernel.symbol("sys_call_table") + 8 * 168, swap_on)]),
            "syscall-table",
            "entry 168".into(),
        ),
        (bytes(kernel.symbol("idt_table") + 16 * 0x90, b"ab"), "idt", "vector 144".into()),
        (kernel.unlink(node), "hidden-process", victim.clone()),
        (kernel.unlink(module), "hidden-module", module_name.trim().into()),
        (words(&[(node + 8, 0xdead)]), "links", "list of processes".into()),
        (words(&[(module, module)]), "links", "list of modules".into()),
        (
            bytes(kernel.word(real) + kernel.offset("cred.uid"), &[0; 32]),
            "credentials",
            victim.clone(),
        ),
        (words(&[(real, root_cred), (effective, root_cred)]), "credentials", victim),
    ]
}

/// Makes the kernel patch its own code in every way, and change its lists and credentials rapidly.
const LEGITIMATE_CHANGES: &str = r#"
    set -e; cd /sys/kernel/tracing
    (while :; do su nobody -c 'cat /proc/self/stat'; unshare -U true; done >/dev/null 2>&1) & storm=$!
    echo 0 >events/kprobes/enable; echo >kprobe_events
    echo 'vfs_* virtblk_*' >set_ftrace_filter
    for round in 1 2; do
        rmmod virtio_blk; insmod /lib/modules/virtio_blk.ko
        for tracer in function function_graph nop; do echo $tracer >current_tracer; usleep 100000; done
        for on in 1 0; do echo $on >events/sched/enable; echo $on >events/block/enable; usleep 100000; done
        echo 'p:a vfs_open' >kprobe_events; echo 'r:b vfs_write' >>kprobe_events
        echo 'p:c vfs_read+INSIDE' >>kprobe_events
        for on in 1 0; do echo $on >events/kprobes/enable; usleep 300000; done; echo >kprobe_events
    done
    cd ../debug; for mode in $(tr -d "()" <sched/preempt); do echo $mode >sched/preempt; usleep 100000; done
    kill $storm
"#;

pub fn check(series: &str) {
    let lab = new_lab();
    let vm = lab.up("web", &with_test_tools(&format!("--kernel {series} --cpus 2")));
    let kernel = Tamper::new(&vm);
    let changes = changes(&vm, &kernel);
    for level in isolation_levels(&vm) {
        start_watch(&vm, &format!("--isolation {level} --on-anomaly repair"));
        for (seen, (change, check, part)) in changes.iter().enumerate() {
            let before = kernel.apply(change);
            assert_ne!(&before, change);
            let found = findings(&status_after_next_pass(&vm), seen);
            let is_expected = |line: &String| {
                line.starts_with(&format!("{check} repaired")) && line.contains(part)
            };
            assert!(
                matches!(&found[..], [line] if is_expected(line)),
                "{level}, {check}, {part}: {found:#?}"
            );
            assert_eq!(kernel.read_current(change), before, "{check}");
        }
        assert_eq!(vm.yagura("watch stop web --json").json()["restarts"], 0);
    }
    assert_eq!(vm.sh("stat -c %U /proc/$(pidof sleep)").ok(), "nobody\n");

    // An emulator's second vCPU can run into a patch's breakpoint after that has gone, and panic.
    vm.sh("echo 0 >/sys/devices/system/cpu/cpu1/online").ok();
    // A probe that is there at the start is no part of the baseline.
    let inside = kernel.ftrace_site("vfs_read") + 5 - kernel.symbol("vfs_read");
    vm.sh(&format!("cd /sys/kernel/tracing; echo p:c vfs_read+{inside} >kprobe_events; echo 1 >events/kprobes/enable; until grep -q OPTIMIZED ../debug/kprobes/list; do usleep 50000; done; usleep 300000")).ok();
    start_watch(&vm, "--period 20ms");
    vm.sh(&LEGITIMATE_CHANGES.replace("INSIDE", &inside.to_string())).ok();
    for (tool, heading) in [("runqslower", "TIME"), ("tcpconnlat", "PID"), ("vfsstat", "TIME")] {
        let mut tool = vm.bpf(Mode::Mapped, &format!("stdbuf -oL /usr/sbin/{tool}")).start();
        tool.expect(heading);
        status_after_next_pass(&vm);
    }
    vm.sh("echo 1 >/sys/devices/system/cpu/cpu1/online").ok();
    assert_eq!(findings(&status_after_next_pass(&vm), 0), [""; 0]);

    // Half of this hook overlaps an active ftrace site, so none of it can be repaired.
    vm.sh("cd /sys/kernel/tracing; echo __x64_sys_swapoff >set_ftrace_filter; echo function >current_tracer").ok();
    start_watch(&vm, "--on-anomaly repair");
    let hook = vec![(kernel.ftrace_site("__x64_sys_swapoff"), b"\x48\xb8somewhere".into())];
    let before = kernel.apply(&hook);
    let found = findings(&status_after_next_pass(&vm), 0);
    assert!(
        found.len() == 2 && found.iter().all(|line| line.starts_with("text reported")),
        "{found:#?}"
    );
    assert_eq!(kernel.apply(&before), hook);
    start_watch(&vm, "");

    // The module that was loaded later is checked too. By default nothing is repaired, and nothing
    // is reported twice.
    let change = vec![(kernel.symbol("virtblk_remove") + 16, b"hook".into())];
    let before = kernel.apply(&change);
    status_after_next_pass(&vm);
    let found = findings(&status_after_next_pass(&vm), 2);
    assert!(found.len() == 1 && found[0].starts_with("module-text reported"), "{found:#?}");
    assert_eq!(kernel.apply(&before), change);
    assert_contains(
        fs::read_to_string(lab.dir().join("a/daemon.log")).unwrap(),
        "virtblk_remove+0x1",
    );
}

#[test]
#[ignore = "the rest of a matrix; run by `cargo xtask test --all`"]
fn tampering_is_repaired_and_legitimate_changes_are_ignored_on_linux_6_1() {
    check("6.1");
}

#[test]
fn tampering_is_repaired_and_legitimate_changes_are_ignored_on_linux_6_12() {
    check("6.12");
}

#[test]
fn failed_kernel_is_reported_and_rebooted_within_a_limit_and_a_failed_monitor_is_restarted() {
    let lab = new_lab();
    let vm = lab.up("web", &with_test_tools("--kernel 6.12 --cpus 2"));
    assert_contains(vm.yagura("watch start web --stall 1s").fails(), "2s or more");
    let first_page = || fs::read(vm.ram_file()).unwrap()[..4096].to_vec();
    let before = first_page();
    for level in &isolation_levels(&vm)[1..] {
        start_watch(&vm, &format!("--isolation {level}"));
        let how = if *level == "kvm" {
            ["crashed", "is stuck in a loop", "tried to write"]
        } else {
            ["SIGILL", "is stuck in a loop", "SIGSEGV"]
        };
        for (count, (drill, how)) in (1..).zip(["crash", "spin", "write"].into_iter().zip(how)) {
            let monitor = watch_status(&vm)["monitor_pid"].clone();
            let confinement = fs::read_to_string(format!("/proc/{monitor}/status")).unwrap();
            assert!(
                confinement.contains("Seccomp:\t2") && !confinement.contains("Uid:\t0"),
                "{confinement}"
            );
            vm.yagura(&format!("watch drill web {drill}")).ok();
            eventually("the monitor has been restarted", || watch_status(&vm)["restarts"] == count);
            let status = status_after_next_pass(&vm);
            assert!(
                status["last_failure"].to_string().contains(how)
                    && status["monitor_pid"] != monitor,
                "{status}"
            );
        }
    }
    assert!(first_page() == before && findings(&watch_status(&vm), 0).is_empty());
    start_watch(&vm, "--isolation thread");
    assert_contains(vm.yagura("watch drill web crash").fails(), "would not survive");

    // An emulator has no cached translation of code that has never run. The first function is also
    // run after its repair.
    let (kernel, mut seen) = (Tamper::new(&vm), 0);
    let patch_function = |function, code: &[u8]| {
        drop(kernel.apply(&vec![(kernel.ftrace_site(function) + 5, code.into())]))
    };
    start_watch(&vm, "--stall 3s");
    patch_function("__x64_sys_swapoff", b"\x0f\x0b");
    assert_contains(next_finding(&vm, &mut seen), "text reported");
    vm.sh("swapoff /none").fails();
    assert_contains(
        next_finding(&vm, &mut seen),
        "oops reported oops number 1 of this boot, at __x64_sys_swapoff",
    );
    start_watch(&vm, "--on-anomaly repair --stall 3s");
    assert_contains(findings(&watch_status(&vm), seen).join("\n"), "text repaired");
    assert_contains(vm.sh("swapoff /none").fails(), "No such file");

    vm.yagura("watch stop web").ok();
    patch_function("__x64_sys_swapon", b"\xeb\xfe");
    start_watch(&vm, "--stall 3s");
    seen = 0;
    let boot = vm.sh("cat /proc/sys/kernel/random/boot_id").ok();
    vm.sh("taskset -p 1 $PPID; (sleep 0.2; taskset 2 swapon /init & sleep 0.5; taskset 2 true) >/dev/null 2>&1 &").ok();
    let found = next_finding(&vm, &mut seen);
    assert!(
        found.contains("CPU 1 is stuck at __x64_sys_swapon") && found.contains("running swapon"),
        "{found}"
    );
    kernel.apply(&vec![(kernel.symbol("linux_banner"), b"M".into())]);
    assert_contains(next_finding(&vm, &mut seen), "rodata reported");
    start_watch(&vm, "--on-anomaly reboot --max-reboots 2 --stall 3s --period 200ms");
    assert_ne!(vm.sh("cat /proc/sys/kernel/random/boot_id").ok(), boot);

    // With a tool attached, which must unmap guest RAM before the reboot.
    let mut tool = vm.bpf(Mode::Mapped, &client("sentry")).start();
    tool.expect("watching");
    seen = findings(&status_after_next_pass(&vm), 0).len();
    let _dying = vm.sh("echo c >/proc/sysrq-trigger").start();
    let found = next_finding(&vm, &mut seen);
    assert_contains(&found, "panic rebooted Kernel panic - not syncing: sysrq triggered crash");
    assert_contains(
        fs::read_to_string(found.rsplit(' ').next().unwrap()).unwrap(),
        "sysrq_handle_crash",
    );

    status_after_next_pass(&vm);
    vm.yagura("watch stop web").ok();
    let kernel = Tamper::new(&vm);
    kernel.apply(&vec![(kernel.ftrace_site("__x64_sys_swapon") + 5, b"\xfa\xeb\xfe".into())]);
    start_watch(&vm, "--on-anomaly reboot --max-reboots 0 --stall 3s");
    let _hanging = vm.sh("echo 0 >/sys/devices/system/cpu/cpu1/online; swapon /init").start();
    let found = next_finding(&vm, &mut 0);
    assert!(
        found.starts_with("clock reported") && found.contains("not rebooted: the limit"),
        "{found}"
    );
    // Skip the check on drop, since the console shows the crashes that this test caused.
    std::mem::forget(vm);
}

#[test]
fn watch_follows_a_migration_and_does_not_report_a_pause_or_stall_as_a_hang() {
    let lab = new_lab();
    let socket = lab.scratch().join("monitor");
    let vm = lab.up(
        "web",
        &with_test_tools(&format!(
            "--link serial -- -qmp unix:{},server=on,wait=off",
            socket.display()
        )),
    );
    let (kernel, level) = (Tamper::new(&vm), *isolation_levels(&vm).last().unwrap());
    let options = format!("--stall 2s --isolation {level}");
    start_watch(&vm, &options);
    let assert_waiting = |why: &str| {
        eventually("the watch is waiting", || {
            watch_status(&vm)["detail"].to_string().contains(why)
        });
        std::thread::sleep(std::time::Duration::from_secs(3));
    };
    let mut monitor = Monitor::connect(&socket);
    monitor.run("stop", json!({}));
    assert_waiting("the VM is paused");
    assert_eq!(vm.show()["state"], "paused");
    monitor.run("cont", json!({}));

    // If the daemon dies while it has the VM paused, its keeper resumes the VM.
    let change = vec![(kernel.symbol("linux_banner"), b"Minix".into())];
    let before = kernel.apply(&change);
    assert_contains(next_finding(&vm, &mut 0), "rodata reported");
    signal(lab.node_pid("a").unwrap(), Signal::STOP);
    monitor.run("stop", json!({}));
    fs::write(lab.dir().join("a/vms/web/paused"), "").unwrap();
    lab.kill("a");
    eventually("the VM runs", || monitor.run("query-status", json!({}))["running"] == true);
    lab.yagura("lab start a").ok();
    status_after_next_pass(&vm);
    drop(monitor);

    // Everything that the checks read is evicted in turn, and no hole may be filled in its place.
    vm.sh("client churn 128 2000").ok();
    vm.migrate("--keep 128M --replicas 1 --store s1");
    vm.sh("client spend 150").ok();
    let store = lab.node_pid("s1").unwrap();
    signal(store, Signal::STOP);
    std::thread::sleep(std::time::Duration::from_secs(4));
    signal(store, Signal::CONT);
    assert_eq!(findings(&status_after_next_pass(&vm), 0).len(), 1, "{}", watch_status(&vm));
    start_watch(&vm, "--on-anomaly repair");
    assert_contains(next_finding(&vm, &mut 1), "rodata repaired");
    assert_eq!(kernel.read_current(&change), before);
    vm.sh("client spend 150").ok();
    assert!(vm.sh("client audit").ok().starts_with("0 "));
    assert_eq!(findings(&status_after_next_pass(&vm), 2), [""; 0]);
}
