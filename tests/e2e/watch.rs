//! What is changed in a guest's kernel is found and put right, and nothing else is.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};
use yagura_testkit::{Guest, Mode, Monitor, Run, eventually, signal};

use crate::tamper::{Change, Tamper, words};
use crate::{assert_contains, client, equipped, new_lab};

pub fn start(vm: &Guest, options: &str) {
    let period = if options.contains("--period") { "" } else { "--period 50ms" };
    vm.yagura(&format!("watch start web --budget 100% {period} {options}")).ok();
    after_a_pass(vm);
}

pub fn status(vm: &Guest) -> Value {
    vm.yagura("watch status web --json").json()
}

/// The status once a pass has begun and ended.
#[track_caller]
pub fn after_a_pass(vm: &Guest) -> Value {
    let mut now = status(vm);
    let enough = now["passes"].as_u64().unwrap() + 2;
    eventually("there is a pass", || {
        now = status(vm);
        assert!(now["state"] != "off", "{now}");
        now["passes"].as_u64().unwrap() >= enough
    });
    now
}

/// Those after the first `seen`, as lines.
pub fn findings(status: &Value, seen: usize) -> Vec<String> {
    let line = |found: &Value| {
        ["check", "action", "detail"].map(|key| found[key].as_str().unwrap()).join(" ")
    };
    status["findings"].as_array().unwrap().iter().skip(seen).map(line).collect()
}

/// Waits for one more finding, and returns it.
#[track_caller]
pub fn next_finding(vm: &Guest, seen: &mut usize) -> String {
    eventually("there is a finding", || !findings(&status(vm), *seen).is_empty());
    *seen += 1;
    findings(&status(vm), *seen - 1).remove(0)
}

/// The levels that this machine has. One that it lacks must be refused by name.
fn levels(vm: &Guest) -> Vec<&'static str> {
    if fs::File::options().read(true).write(true).open("/dev/kvm").is_ok() {
        return vec!["thread", "process", "kvm"];
    }
    assert_contains(
        vm.yagura("watch start web --isolation kvm").fails(),
        "the `kvm` level cannot be used here",
    );
    // Past the harness, which hides what a passing test prints.
    fs::write("/dev/stderr", "NOT TESTED: the kvm level of `yagura watch`, for want of /dev/kvm\n")
        .unwrap();
    vec!["thread", "process"]
}

/// Each with how its finding starts, and a part of the rest.
fn changes(vm: &Guest, kernel: &Tamper) -> Vec<(Change, &'static str, String)> {
    vm.sh("su nobody -c 'exec sleep 999' >/dev/null 2>&1 & until pidof sleep; do :; done; usleep 100000").ok();
    // So that its neighbour in the list stays the same.
    vm.sh("tail -f /dev/null >/dev/null 2>&1 &").ok();
    let pid = vm.sh("pidof sleep").ok().trim().parse().unwrap();
    let (task, victim) = (kernel.task(pid), format!("sleep ({pid})"));
    let [node, real, acting] = ["tasks", "real_cred", "cred"]
        .map(|field| task + kernel.offset(&format!("task_struct.{field}")));
    let roots = kernel.word(kernel.task(1) + (real - task));
    let module = kernel.word(kernel.word(kernel.symbol("modules")));
    let module_name = vm.sh("awk 'NR == 2 {printf $1}' /proc/modules").ok();
    let [swap_on, swap_off] =
        ["__x64_sys_swapon", "__x64_sys_swapoff"].map(|name| kernel.entry(name));
    let bytes = |address, bytes: &[u8]| vec![(address, bytes.to_vec())];
    let call = [&[0xe8], &swap_off.wrapping_sub(swap_on + 5).to_le_bytes()[..4]].concat();
    vec![
        (bytes(swap_off + 5, b"\x31\xc0\xc3"), "text", "sys_swapoff+".into()),
        (bytes(swap_on, &call), "text", "and lead to __x64_sys_swapoff".into()),
        (bytes(swap_on + 5, b"\xcc"), "text", "sys_swapon+".into()),
        (kernel.flipped_label("do_one_initcall"), "text", "do_one_initcall+".into()),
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
        (words(&[(real, roots), (acting, roots)]), "credentials", victim),
    ]
}

/// All that makes a kernel rewrite itself, or change its lists and credentials in haste.
const BUSY: &str = r#"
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
    let vm = lab.up("web", &equipped(&format!("--kernel {series} --cpus 2")));
    let kernel = Tamper::new(&vm);
    let changes = changes(&vm, &kernel);
    for level in levels(&vm) {
        start(&vm, &format!("--isolation {level} --on-anomaly repair"));
        for (seen, (change, check, part)) in changes.iter().enumerate() {
            let before = kernel.apply(change);
            assert_ne!(&before, change);
            let found = findings(&after_a_pass(&vm), seen);
            let is_it = |line: &String| {
                line.starts_with(&format!("{check} repaired")) && line.contains(part)
            };
            assert!(
                matches!(&found[..], [line] if is_it(line)),
                "{level}, {check}, {part}: {found:#?}"
            );
            assert_eq!(kernel.present(change), before, "{check}");
        }
        assert_eq!(vm.yagura("watch stop web --json").json()["restarts"], 0);
    }
    assert_eq!(vm.sh("stat -c %U /proc/$(pidof sleep)").ok(), "nobody\n");

    // An emulator's second vCPU can run into a patch's breakpoint after that has gone, and panic.
    vm.sh("echo 0 >/sys/devices/system/cpu/cpu1/online").ok();
    // A probe that is there at the start is no part of the baseline.
    let inside = kernel.entry("vfs_read") + 5 - kernel.symbol("vfs_read");
    vm.sh(&format!("cd /sys/kernel/tracing; echo p:c vfs_read+{inside} >kprobe_events; echo 1 >events/kprobes/enable; until grep -q OPTIMIZED ../debug/kprobes/list; do usleep 50000; done; usleep 300000")).ok();
    start(&vm, "--period 20ms");
    vm.sh(&BUSY.replace("INSIDE", &inside.to_string())).ok();
    for (tool, heading) in [("runqslower", "TIME"), ("tcpconnlat", "PID"), ("vfsstat", "TIME")] {
        let mut tool = vm.bpf(Mode::Mapped, &format!("stdbuf -oL /usr/sbin/{tool}")).start();
        tool.expect(heading);
        after_a_pass(&vm);
    }
    vm.sh("echo 1 >/sys/devices/system/cpu/cpu1/online").ok();
    assert_eq!(findings(&after_a_pass(&vm), 0), [""; 0]);

    // Half of this hook lies where ftrace has its say, so none of it can be undone.
    vm.sh("cd /sys/kernel/tracing; echo __x64_sys_swapoff >set_ftrace_filter; echo function >current_tracer").ok();
    start(&vm, "--on-anomaly repair");
    let hook = vec![(kernel.entry("__x64_sys_swapoff"), b"\x48\xb8somewhere".into())];
    let before = kernel.apply(&hook);
    let found = findings(&after_a_pass(&vm), 0);
    assert!(
        found.len() == 2 && found.iter().all(|line| line.starts_with("text reported")),
        "{found:#?}"
    );
    assert_eq!(kernel.apply(&before), hook);
    start(&vm, "");

    // The module that came later is guarded too. By default nothing is written, and nothing said twice.
    let change = vec![(kernel.symbol("virtblk_remove") + 16, b"hook".into())];
    let before = kernel.apply(&change);
    after_a_pass(&vm);
    let found = findings(&after_a_pass(&vm), 2);
    assert!(found.len() == 1 && found[0].starts_with("module-text reported"), "{found:#?}");
    assert_eq!(kernel.apply(&before), change);
    assert_contains(
        fs::read_to_string(lab.dir().join("a/daemon.log")).unwrap(),
        "virtblk_remove+0x1",
    );
}

#[test]
#[ignore = "the rest of a matrix; run by `cargo xtask test --all`"]
fn on_6_1_each_change_is_repaired_at_each_level_and_the_kernels_own_are_not() {
    check("6.1");
}

#[test]
fn on_6_12_each_change_is_repaired_at_each_level_and_the_kernels_own_are_not() {
    check("6.12");
}

#[test]
fn a_sick_kernel_is_named_and_rebooted_within_a_limit_and_a_sick_monitor_restarted() {
    let lab = new_lab();
    let vm = lab.up("web", &equipped("--kernel 6.12 --cpus 2"));
    assert_contains(vm.yagura("watch start web --stall 1s").fails(), "2s or more");
    let first_page = || fs::read(vm.ram_file()).unwrap()[..4096].to_vec();
    let before = first_page();
    for level in &levels(&vm)[1..] {
        start(&vm, &format!("--isolation {level}"));
        let how = if *level == "kvm" {
            ["crashed", "spins", "tried to write"]
        } else {
            ["SIGILL", "spins", "SIGSEGV"]
        };
        for (count, (drill, how)) in (1..).zip(["crash", "spin", "write"].into_iter().zip(how)) {
            let monitor = status(&vm)["monitor_pid"].clone();
            let confinement = fs::read_to_string(format!("/proc/{monitor}/status")).unwrap();
            assert!(
                confinement.contains("Seccomp:\t2") && !confinement.contains("Uid:\t0"),
                "{confinement}"
            );
            vm.yagura(&format!("watch drill web {drill}")).ok();
            eventually("it has failed", || status(&vm)["restarts"] == count);
            let status = after_a_pass(&vm);
            assert!(
                status["last_failure"].to_string().contains(how)
                    && status["monitor_pid"] != monitor,
                "{status}"
            );
        }
    }
    assert!(first_page() == before && findings(&status(&vm), 0).is_empty());
    start(&vm, "--isolation thread");
    assert_contains(vm.yagura("watch drill web crash").fails(), "would not survive");

    // Code that has never run is read afresh by an emulator. The first has its repair run too.
    let (kernel, mut seen) = (Tamper::new(&vm), 0);
    let plant = |function, code: &[u8]| {
        drop(kernel.apply(&vec![(kernel.entry(function) + 5, code.into())]))
    };
    start(&vm, "--stall 3s");
    plant("__x64_sys_swapoff", b"\x0f\x0b");
    assert_contains(next_finding(&vm, &mut seen), "text reported");
    vm.sh("swapoff /none").fails();
    assert_contains(
        next_finding(&vm, &mut seen),
        "oops reported oops number 1 of this boot, at __x64_sys_swapoff",
    );
    start(&vm, "--on-anomaly repair --stall 3s");
    assert_contains(findings(&status(&vm), seen).join("\n"), "text repaired");
    assert_contains(vm.sh("swapoff /none").fails(), "No such file");

    vm.yagura("watch stop web").ok();
    plant("__x64_sys_swapon", b"\xeb\xfe");
    start(&vm, "--stall 3s");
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
    start(&vm, "--on-anomaly reboot --max-reboots 2 --stall 3s --period 200ms");
    assert_ne!(vm.sh("cat /proc/sys/kernel/random/boot_id").ok(), boot);

    // With a tool attached, which must let go first.
    let mut tool = vm.bpf(Mode::Mapped, &client("sentry")).start();
    tool.expect("watching");
    seen = findings(&after_a_pass(&vm), 0).len();
    let _dying = vm.sh("echo c >/proc/sysrq-trigger").start();
    let found = next_finding(&vm, &mut seen);
    assert_contains(&found, "panic rebooted Kernel panic - not syncing: sysrq triggered crash");
    assert_contains(
        fs::read_to_string(found.rsplit(' ').next().unwrap()).unwrap(),
        "sysrq_handle_crash",
    );

    after_a_pass(&vm);
    vm.yagura("watch stop web").ok();
    let kernel = Tamper::new(&vm);
    kernel.apply(&vec![(kernel.entry("__x64_sys_swapon") + 5, b"\xfa\xeb\xfe".into())]);
    start(&vm, "--on-anomaly reboot --max-reboots 0 --stall 3s");
    let _hanging = vm.sh("echo 0 >/sys/devices/system/cpu/cpu1/online; swapon /init").start();
    let found = next_finding(&vm, &mut 0);
    assert!(
        found.starts_with("clock reported") && found.contains("not rebooted: the limit"),
        "{found}"
    );
    // Its console shows all that was done to it.
    std::mem::forget(vm);
}

#[test]
fn a_watch_follows_a_vm_and_does_not_take_waiting_for_a_hang() {
    let lab = new_lab();
    let socket = lab.scratch().join("monitor");
    let vm = lab.up(
        "web",
        &equipped(&format!("--link serial -- -qmp unix:{},server=on,wait=off", socket.display())),
    );
    let (kernel, level) = (Tamper::new(&vm), *levels(&vm).last().unwrap());
    let options = format!("--stall 2s --isolation {level}");
    start(&vm, &options);
    let waits = |why: &str| {
        eventually("it waits", || status(&vm)["detail"].to_string().contains(why));
        std::thread::sleep(std::time::Duration::from_secs(3));
    };
    let mut monitor = Monitor::connect(&socket);
    monitor.run("stop", json!({}));
    waits("it is paused");
    assert_eq!(vm.show()["state"], "paused");
    monitor.run("cont", json!({}));

    // A pause that the daemon's death cuts short is ended by its keeper.
    let change = vec![(kernel.symbol("linux_banner"), b"Minix".into())];
    let before = kernel.apply(&change);
    assert_contains(next_finding(&vm, &mut 0), "rodata reported");
    signal(lab.daemon("a").unwrap(), Signal::STOP);
    monitor.run("stop", json!({}));
    fs::write(lab.dir().join("a/vms/web/paused"), "").unwrap();
    lab.kill("a");
    eventually("it runs", || monitor.run("query-status", json!({}))["running"] == true);
    lab.yagura("lab start a").ok();
    after_a_pass(&vm);
    drop(monitor);

    // Everything that the checks read is evicted in turn, and no hole may be filled in its place.
    vm.sh("client churn 128 2000").ok();
    vm.migrate("--keep 128M --replicas 1 --store s1");
    vm.sh("client spend 150").ok();
    let store = lab.daemon("s1").unwrap();
    signal(store, Signal::STOP);
    std::thread::sleep(std::time::Duration::from_secs(4));
    signal(store, Signal::CONT);
    assert_eq!(findings(&after_a_pass(&vm), 0).len(), 1, "{}", status(&vm));
    start(&vm, "--on-anomaly repair");
    assert_contains(next_finding(&vm, &mut 1), "rodata repaired");
    assert_eq!(kernel.present(&change), before);
    vm.sh("client spend 150").ok();
    assert!(vm.sh("client audit").ok().starts_with("0 "));
    assert_eq!(findings(&after_a_pass(&vm), 2), [""; 0]);
}
