//! What a tool sees of the guest and of the host, and what it may do there.

use std::collections::BTreeSet;
use std::fs;
use std::io::Read;
use std::net::TcpListener;
use std::os::unix::fs::MetadataExt;
use std::process::{Command, Output, Stdio};

use rustix::process::Signal;
use serde_json::Value;
use yagura_testkit::{Guest, Mode, Run, Running, eventually, kill_all, signal};

use crate::lifetimes::start_map_holder;
use crate::workload::as_u64;
use crate::{assert_contains, client, new_lab, with_test_tools};

/// What `client sentry` reports for a program and a user that exist only in the guest.
fn sentry_report(vm: &Guest, mut sentry: Running) -> [String; 2] {
    let own = sentry.expect("watching");
    // The tool ignores events with its own pid, so a guest process with that pid would be hidden.
    let pid: u32 = own.rsplit(' ').next().unwrap().parse().unwrap();
    assert!(
        !(300..20_000).contains(&pid)
            || vm.sh(&format!("test -e /proc/{pid}")).start().finish().0.success()
    );
    vm.sh("su carol -c '/opt/sleep 30' >/dev/null &").ok();
    let program = sentry.expect("/opt/sleep on web by carol");
    vm.sh("client poke").ok();
    let lines = [program, sentry.expect("udp to")];
    vm.sh("killall -q client sleep; true").ok();
    signal(sentry.pid(), Signal::TERM);
    sentry.finish();
    lines
}

#[test]
fn monitoring_tool_sees_the_guest_and_every_attach_point_fires() {
    let lab = new_lab();
    let vm = lab.up("web", &with_test_tools("--kernel 6.12 --module sch_ingress --module cls_bpf"));
    vm.sh("mkdir /opt; cp /bin/busybox /opt/sleep; echo carol:x:4242:0::/:/bin/sh >>/etc/passwd")
        .ok();
    let inside = sentry_report(&vm, vm.sh("client sentry; sleep 999").start());
    vm.sh("ip link set lo down; ip link set lo name probed0; ip link set probed0 up").ok();
    for mode in Mode::BOTH {
        assert_eq!(sentry_report(&vm, vm.bpf(mode, &client("sentry")).start()), inside);

        let mut kinds = vm.bpf(mode, &client("kinds")).start();
        kinds.expect("ready");
        vm.sh("client poke").ok();
        assert_eq!(kinds.succeeds(), "ready\ntotal 500500, seen 111111111\n");

        vm.bpf(mode, &client(&format!("pin /sys/fs/bpf/{mode:?}"))).ok();
        assert_contains(
            vm.sh(&format!("bpftool map dump pinned /sys/fs/bpf/{mode:?}")).ok(),
            "value: 2a",
        );
    }
}

/// Any other open in the guest would be counted too. So it needs a guest that has had no orphans:
/// BusyBox's init reaps them up to a second late, and opens utmp for each.
#[test]
fn every_event_is_received_or_counted_as_lost() {
    let lab = new_lab();
    let vm = lab.up("web", &with_test_tools("--kernel 6.12"));
    Mode::BOTH.into_iter().for_each(|mode| check_every_event_is_counted(&vm, mode));
}

fn check_every_event_is_counted(vm: &Guest, mode: Mode) {
    let copy = if mode == Mode::Copied { "--copy" } else { "" };
    let mut trace = vm.yagura(&format!("trace web open {copy}"));
    let mut trace = trace.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    trace.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    vm.sh("exec client opens 30000").ok();
    signal(trace.id(), Signal::INT);
    let Output { stdout, stderr, .. } = trace.wait_with_output().unwrap();
    let received = String::from_utf8(stdout).unwrap().matches("/counted").count();
    let errors = String::from_utf8(stderr).unwrap();
    let lost: usize =
        errors.lines().map(|line| line.split(' ').nth(1).unwrap().parse::<usize>().unwrap()).sum();
    assert!(lost > 0 && received + lost == 30_000, "{received} received, {errors}");
}

#[test]
fn tool_is_unprivileged_and_options_select_host_or_guest_resources() {
    let lab = new_lab();
    let vm = lab.up("web", "");
    let sh = |options: &str, script: &str| {
        let mut command = vm.yagura(&format!("bpf web {options} -- bash -c"));
        command.arg(script);
        command
    };
    assert_eq!(
        sh("", "id -u; grep CapEff /proc/self/status; ls /dev/shm").ok(),
        "0\nCapEff:\t0000000000000000\nlibyagura_shim.so\nyagura.sock\n"
    );
    assert_contains(sh("", "cat /etc/shadow").fails(), "Permission denied");
    let other = lab.up("other", "");
    assert_eq!(sh("", "YAGURA_VM=other uname -n").ok(), "web\n");
    let user_of = |pid: u64| fs::metadata(format!("/proc/{pid}/task/{pid}")).unwrap().uid();
    let mut users = BTreeSet::from([0, 65534]);
    for (guest, name) in [(&vm, "web"), (&other, "other")] {
        let tool = start_map_holder(guest, Mode::Mapped, "mine");
        guest.yagura(&format!("watch start {name}")).ok();
        let status = guest.yagura(&format!("watch status {name} --json")).json();
        let monitor_pid = as_u64(&status["monitor_pid"]);
        users.extend([guest.qemu_pid().into(), tool.tool_pid().into(), monitor_pid].map(user_of));
        guest.yagura(&format!("watch stop {name}")).ok();
    }
    assert_eq!(users.len(), 8, "{users:?}");
    drop(other);

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let call = format!("exec 7<>/dev/tcp/127.0.0.1/{}", listener.local_addr().unwrap().port());
    assert_contains(sh("", &call).fails(), "Connection refused");
    sh("--network", &call).ok();

    // The tool can signal neither a guest process nor a host process.
    let mut bystander = Command::new("sleep").arg("999").start();
    let guest_pid = vm.sh("pidof yagura-lab-agent").ok();
    for options in ["", "--no-sandbox"] {
        assert_contains(
            sh(options, &format!("kill -0 {guest_pid} kill {guest_pid}")).fails(),
            "a tool cannot signal it",
        );
        assert_contains(
            sh(options, &format!("kill -9 {}", bystander.pid())).fails(),
            "No such process",
        );
        sh(options, "sleep 999 & kill $!").ok();
    }
    assert!(yagura_testkit::is_alive(bystander.pid()));
    signal(bystander.pid(), Signal::KILL);
    bystander.finish();

    let file = lab.scratch().join("mine");
    fs::write(&file, "the host's").unwrap();
    let (file, folder) = (file.display(), lab.scratch().display());
    vm.sh(&format!("mkdir -p {folder}; echo -n the guest\\'s >{file}")).ok();
    assert_eq!(vm.bpf(Mode::Mapped, &format!("cat {file}")).ok(), "the host's\n");
    assert_eq!(
        sh(&format!("--guest-path {folder}"), &format!("cd {folder}; read line <mine; echo $line"))
            .ok(),
        "the guest's\n"
    );
    assert_eq!(
        sh("--host-path /etc/passwd", "cat /etc/passwd").ok(),
        fs::read_to_string("/etc/passwd").unwrap()
    );
    assert_contains(
        sh(&format!("--guest-path {folder}"), &format!("echo >{file}")).fails(),
        "proxy does not allow",
    );
    assert_contains(
        sh(&format!("--guest-path {folder}"), &format!("exec 7<{file}; echo >/proc/self/fd/7"))
            .fails(),
        "proxy does not allow",
    );
    assert_eq!(
        sh("", "cd /sys/fs/bpf; mkdir made; ls; rmdir *; cd /etc; ls hosts").ok(),
        "made\nhosts\n"
    );
    assert_eq!(sh("", "ls $YAGURA_LAB/a/*.sock $YAGURA_LAB/a/run/* 2>/dev/null; true").ok(), "");
    assert_contains(sh("--hide /etc/hosts", "cat /etc/hosts").fails(), "No such file");
    assert_eq!(sh("--scratch /opt", "touch /opt/a; ls /opt").ok(), "a\n");
    vm.sh("date -s 2001-02-03").ok();
    for options in ["", "--guest-time"] {
        assert_eq!(sh(options, "date +%Y; printf '%(%Y)T'").ok(), "2001\n2001\n");
    }
    assert_ne!(sh("--host-time", "date +%Y").ok(), "2001\n");
    let explained = sh("--explain", "cat /proc/1/comm /etc/debian_version").start().finish().2;
    assert_contains(&explained, "openat(/proc/1/comm): guest, since it is a guest process");
    assert_contains(&explained, "openat(/etc/debian_version): host, since");

    // The second read of the symbols comes from the daemon's cache, which is valid until a module
    // is loaded or unloaded. Avoid a shell, which may read the guest's /etc/passwd as it starts.
    let grep = "bpf web --explain -- grep -c virtio_blk /proc/kallsyms";
    let symbols = || vm.yagura(grep).start().finish();
    let (first, second) = (symbols(), symbols());
    assert!(
        first.1 == second.1 && first.1 != "0\n" && !second.2.contains("read(): guest"),
        "{second:?}"
    );
    vm.sh("rmmod virtio_blk").ok();
    assert_eq!(symbols().1, "0\n");
}

#[test]
fn built_in_probes_work_on_an_opaque_vm_over_tcp() {
    let lab = new_lab();
    let vm = lab.up("web", &with_test_tools("--opaque --link tcp"));
    let activity = "cat /tmp/$(printf 'a\\033b'); nc -l -p 4711 >/dev/null & until nc 127.0.0.1 4711; do sleep 0.1; done";
    let event = |topic: &str, part: &str| {
        let mut trace = vm.yagura(&format!("trace web {topic} --json")).start();
        let mut table = vm.yagura(&format!("trace web {topic}")).start();
        table.expect("PPID");
        let mut noise = vm
            .sh(&format!("while :; do {activity}; sleep 0.3; done </dev/null 2>/dev/null"))
            .start();
        let found = (
            serde_json::from_str::<Value>(&trace.expect(part)).unwrap(),
            table.expect_any(&["/tmp/a", "accept"]),
        );
        signal(noise.pid(), Signal::KILL);
        noise.finish();
        found
    };
    let (exec, line) = event("exec", "/tmp/a");
    assert!(
        exec["args"][1] == "/tmp/a\x1bb" && exec["uid"] == 0 && !line.contains('\x1b'),
        "{exec}\n{line}"
    );
    let (open, _) = event("open", "/tmp/a");
    assert!(open["name"] == "cat" && open["result"] == -2, "{open}");
    let (net, line) = event("net", "connect");
    assert!(
        net["remote"] == "127.0.0.1:4711" && line.contains("127.0.0.1:4711 <- 127.0.0.1:"),
        "{net}\n{line}"
    );
    let mut trace = vm.yagura("trace web exec").start();
    trace.expect("PPID");
    vm.sh("echo user:x:4242:0::/:/bin/sh >>/etc/passwd; cd /tmp; echo '#!/bin/sh' >yagura-proxy
        chmod 755 yagura-proxy; su user -c /tmp/yagura-proxy")
        .ok();
    trace.expect("4242 yagura-proxy");
    drop(trace);
    assert_eq!(vm.bpf(Mode::Mapped, &client("family")).ok(), "the family behaves\n");
    assert_contains(lab.yagura("hold web init").fails(), "never held");

    fs::write(lab.dir().join("guests/web/key"), "some other key, long enough").unwrap();
    vm.sh(&kill_all("KILL", "yagura-proxy")).ok();
    eventually("the wrong key is reported", || {
        vm.show()["proxy"]["problem"].to_string().contains("a different key")
    });
}
