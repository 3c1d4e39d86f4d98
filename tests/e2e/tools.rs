//! Debian's own tools see the guest from the host as they do from inside.

use rustix::process::Signal;
use serde_json::Value;
use yagura_testkit::{Guest, Mode, Run, eventually, signal};

use crate::{CLIENT, assert_contains, new_lab, with_test_tools};

#[test]
fn tools_match_the_guest_on_linux_6_1_with_one_cpu() {
    check_tools("--kernel 6.1 --cpus 1", Mode::Mapped);
}

#[test]
#[ignore = "the rest of a matrix; run by `cargo xtask test --all`"]
fn tools_match_the_guest_on_linux_6_1_with_two_cpus() {
    check_tools("--kernel 6.1 --cpus 2", Mode::Mapped);
}

#[test]
#[ignore = "the rest of a matrix; run by `cargo xtask test --all`"]
fn tools_match_the_guest_on_linux_6_12_with_one_cpu() {
    check_tools("--kernel 6.12 --cpus 1", Mode::Mapped);
}

#[test]
fn tools_match_the_guest_on_linux_6_12_with_two_cpus() {
    check_tools("--kernel 6.12 --cpus 2", Mode::Mapped);
}

#[test]
#[ignore = "the rest of a matrix; run by `cargo xtask test --all`"]
fn tools_match_the_guest_in_copy_mode_over_virtio_serial() {
    check_tools("--kernel 6.12 --link serial --machine q35", Mode::Copied);
}

fn check_tools(options: &str, mode: Mode) {
    let lab = new_lab();
    let vm = lab.up("web", &with_test_tools(options));
    check_bpftool(&vm, mode);
    check_special_files(&vm, mode);
    check_snoop_sees_only_the_guest(&vm, mode, "execsnoop");
    check_snoop_sees_only_the_guest(&vm, mode, "opensnoop");
}

fn check_bpftool(vm: &Guest, mode: Mode) {
    let host = |line: &str| vm.bpf(mode, &format!("bpftool {line}")).ok();
    let guest = |line: &str| vm.sh(&format!("bpftool {line}")).ok();
    let same_output = |line: &str| {
        let seen = host(line);
        assert_eq!(seen, guest(line), "bpftool {line}");
        seen
    };

    // Each side creates, loads and updates, and both must then see the same.
    host("map create /sys/fs/bpf/h type hash key 4 value 8 entries 16 name from_host");
    guest("map create /sys/fs/bpf/g type percpu_array key 4 value 4 entries 2 name from_guest");
    guest("map update pinned /sys/fs/bpf/h key 1 0 0 0 value 1 2 3 4 5 6 7 8");
    host("map update name from_host key 2 0 0 0 value 9 9 9 9 9 9 9 9");
    host("map update pinned /sys/fs/bpf/g key 1 0 0 0 value 42 0 0 0");
    host("map pin name from_guest /sys/fs/bpf/g2");
    host(&format!("prog loadall {} /sys/fs/bpf/host", CLIENT.object));
    guest("prog loadall /usr/bin/client.bpf.o /sys/fs/bpf/guest");
    host("prog pin pinned /sys/fs/bpf/guest/on_run /sys/fs/bpf/run2");

    assert_contains(same_output("map dump name from_host"), "Found 2 elements");
    assert_contains(same_output("map dump pinned /sys/fs/bpf/g2"), "2a 00 00 00");
    assert_contains(
        same_output("prog dump xlated pinned /sys/fs/bpf/host/on_run"),
        "doubled = 2 * input",
    );
    assert_contains(same_output("btf dump prog pinned /sys/fs/bpf/run2"), "'on_run'");
    assert_contains(same_output("btf dump file /sys/kernel/btf/virtio_net"), "virtnet_info");
    assert_contains(same_output("map show pinned /sys/fs/bpf/h"), "from_host");

    for (kind, expected) in
        [("prog", "/sys/fs/bpf/run2"), ("map", "from_guest"), ("btf", "vmlinux")]
    {
        let line = format!("--json --bpffs {kind} list");
        let (from_host, from_guest) =
            (without_bpftool_objects(&host(&line)), without_bpftool_objects(&guest(&line)));
        assert_eq!(from_host.len(), from_guest.len(), "{from_host:?}\n{from_guest:?}");
        for (mut from_host, mut from_guest) in from_host.into_iter().zip(from_guest) {
            // Each side rounds two clocks to seconds, and their wall clocks differ a little.
            let [a, b] = [&mut from_host, &mut from_guest]
                .map(|o| o["loaded_at"].take().as_i64().unwrap_or(0));
            assert!((a - b).abs() <= 5, "loaded at {a} or {b}");
            assert_eq!(from_host, from_guest);
        }
        assert_contains(host(&line), expected);
    }

    vm.bpf(mode, "rm -r /sys/fs/bpf/host /sys/fs/bpf/guest /sys/fs/bpf/run2").ok();
    eventually("unpinned programs are gone", || !guest("prog list").contains("on_run"));
}

/// A listing without what bpftool loads for its own use, which differs from run to run.
fn without_bpftool_objects(json: &str) -> Vec<Value> {
    let own = |object: &Value| {
        let name = object["name"].as_str().unwrap_or("");
        let temporary_btf = name == "<anon>" && object["prog_ids"] == Value::Array(Vec::new());
        name.is_empty()
            || name.starts_with("libbpf_")
            || name.starts_with("pid_iter")
            || temporary_btf
    };
    serde_json::from_str::<Vec<Value>>(json)
        .unwrap()
        .into_iter()
        .filter(|object| !own(object))
        .collect()
}

fn check_special_files(vm: &Guest, mode: Mode) {
    for line in [
        "uname -snrv",
        "sha256sum /sys/kernel/btf/vmlinux",
        "head -n 3000 /proc/kallsyms",
        "cat /sys/devices/system/cpu/possible /sys/devices/system/cpu/online",
        "cat /sys/kernel/tracing/events/syscalls/sys_enter_execve/format",
        "ls -1 /sys/fs/bpf",
    ] {
        assert_eq!(vm.bpf(mode, line).env("LC_ALL", "C").ok(), vm.sh(line).ok(), "{line}");
    }

    // A read that blocks until the guest has data.
    let mut reader = vm.bpf(mode, "head -n 1 /sys/kernel/tracing/trace_pipe").start();
    vm.bpf(mode, "sh -c").arg("echo from the host >/sys/kernel/tracing/trace_marker").ok();
    assert_contains(reader.succeeds(), "from the host");
}

fn check_snoop_sees_only_the_guest(vm: &Guest, mode: Mode, tool: &str) {
    let mut snoop = vm.bpf(mode, &format!("stdbuf -oL /usr/sbin/{tool}")).start();
    snoop.expect("PID");
    // Each of these is both an exec and an open. The header may come before the buffers are open.
    let mut noise =
        vm.sh("while :; do /bin/cat /tmp/in-the-guest 2>/dev/null; sleep 0.2; done").start();
    snoop.expect("/tmp/in-the-guest");
    std::process::Command::new("/bin/cat").arg("/tmp/on-the-host").fails();
    let pid = vm.sh("echo $$; exec /bin/cat /tmp/last-of-all 2>/dev/null").start().finish().1;
    let event = loop {
        let event = snoop.expect("/tmp/last-of-all");
        if event.split_whitespace().any(|word| word == "cat") {
            break event;
        }
    };
    assert!(event.split_whitespace().any(|word| word == pid.trim()), "pid {pid}: {event}");

    signal(noise.pid(), Signal::KILL);
    noise.finish();
    signal(snoop.pid(), Signal::INT);
    let output = snoop.succeeds();
    assert!(!output.contains("on-the-host"), "{output}");
}
