//! Tools from Debian 13, on a guest that has none of their files.

use std::fs;
use std::process::Command;

use rustix::process::Signal;
use yagura_testkit::{Mode, Run, eventually, signal, unpack_from};

use crate::{YAGURA, assert_contains, client, new_lab, with_test_tools};

#[test]
fn pwru_follows_a_packet_and_bpftop_counts_a_programs_runs() {
    let lab = new_lab();
    let root = lab.scratch().join("trixie");
    unpack_from("trixie", &["pwru", "bpftop", "libc6"], &root);
    let [pwru, bpftop, libraries, screen] =
        ["usr/bin/pwru", "usr/sbin/bpftop", "usr/lib/x86_64-linux-gnu", "screen"]
            .map(|path| root.join(path).display().to_string());
    // bpftop needs its own suite's libc, which it shares with the shim.
    let loader = format!("{libraries}/ld-linux-x86-64.so.2");
    Command::new("patchelf").args(["--set-interpreter", &loader, &bpftop]).ok();
    Command::new("patchelf").args(["--force-rpath", "--set-rpath", &libraries, &bpftop]).ok();
    let vm = lab.up("web", &with_test_tools(""));

    let _pings =
        vm.sh("unshare -n sh -c 'ip link set lo name inner0 up; ping -q -i 0.2 127.0.0.7'").start();
    let line = format!("{pwru} --output-meta --output-tuple --filter-func ip_rcv host 127.0.0.7");
    let mut pwru = vm.bpf(Mode::Mapped, &line).start();
    pwru.expect("127.0.0.7");
    signal(pwru.pid(), Signal::INT);
    pwru.succeeds();
    let namespace = "--filter-netns /proc/PID/ns/net --filter-ifname inner0";
    let namespace = namespace.replace("PID", vm.sh("pidof ping").ok().trim());
    let mut pwru = vm.bpf(Mode::Mapped, &line.replacen(' ', &format!(" {namespace} "), 1)).start();
    assert_contains(pwru.expect("127.0.0.7"), "inner0");
    signal(pwru.pid(), Signal::INT);
    pwru.succeeds();

    let mut tracer = vm.bpf(Mode::Mapped, &client("receive ring 4096 9")).start();
    tracer.expect("ready");
    let terminal = format!("stty cols 200 rows 40; exec {YAGURA} bpf web -- {bpftop}");
    let mut bpftop = lab.command("script").args(["-qefc", &terminal, &screen]).start();
    eventually("bpftop lists the guest's program", || {
        String::from_utf8_lossy(&fs::read(&screen).unwrap_or_default()).contains("on_request")
    });
    // The kernel counts runs only while bpftop keeps statistics enabled.
    let runs = "client emit 3; bpftool prog show name on_request";
    assert_contains(vm.sh(runs).ok(), "run_cnt");
    bpftop.send("q");
    bpftop.succeeds();
}
