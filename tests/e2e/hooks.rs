//! Every system call is intercepted, however the program makes it.

use yagura_testkit::{Mode, Run, build_go_client};

use crate::{CLIENT, assert_contains, client, new_lab, with_test_tools};

const SCENARIOS: [&str; 6] = ["descriptors", "errors", "family", "maps", "unseen", "waits"];

#[test]
fn calls_are_intercepted_by_traps_alone_and_in_a_static_program() {
    let lab = new_lab();
    let vm = lab.up("web", &with_test_tools("--kernel 6.12 --cpus 2"));
    for scenario in SCENARIOS {
        let expected = vm.sh(&format!("client {scenario}")).ok();
        assert_eq!(
            vm.yagura(&format!("bpf web --hook trap -- {}", client(scenario))).ok(),
            expected
        );
        assert_eq!(
            vm.bpf(Mode::Mapped, &format!("{} {scenario}", CLIENT.static_program)).ok(),
            expected
        );
    }
    // Without traps, only calls through libc are intercepted.
    assert_contains(
        vm.yagura(&format!("bpf web --hook preload -- {}", client("unseen"))).fails(),
        "magic",
    );

    // A static shell, whose children block on the guest and can be interrupted. trace_pipe allows
    // one reader, and the guest closes a killed reader's descriptor shortly after it dies.
    let pipe = "/sys/kernel/tracing/trace_pipe";
    let script = format!(
        "busybox uname -n; timeout 0.3 cat {pipe}; \
         until {{ echo hi >/sys/kernel/tracing/trace_marker; head -n 1; }} <{pipe}; do sleep 0.1; done"
    );
    let output = vm.bpf(Mode::Mapped, "busybox sh -c").arg(script).ok();
    assert!(output.starts_with("web\n") && output.ends_with(": hi\n"), "{output}");
}

#[test]
fn calls_are_intercepted_in_a_static_go_program() {
    let lab = new_lab();
    let gopher = build_go_client(lab.scratch());
    let vm = lab.up("web", &format!("--with {gopher}"));
    vm.sh("cp /bin/busybox /tmp/renice; date -s 2001-02-03").ok();
    let runs = Mode::BOTH.map(|mode| vm.bpf(mode, &gopher));
    for mut command in runs.into_iter().chain([vm.sh("gopher")]) {
        let mut tool = command.start();
        tool.expect("ready");
        // renice stays alive, since it blocks writing its error message to a full pipe.
        vm.sh("mkfifo /tmp/$$; (exec 3<>/tmp/$$; head -c 65536 /dev/zero >&3; exec /tmp/renice -n 1 -p 99999 2>&3) >/dev/null &").ok();
        assert_eq!(tool.succeeds(), "ready with 1 loaded, on web\nin 2001\ncalled by renice\n");
        yagura_testkit::eventually("its program is gone", || {
            vm.bpf(Mode::Mapped, "bpftool prog").ok().is_empty()
        });
    }
}

/// Preloads the shim in a guest that acts as the host. There is no inner guest, so an intercepted
/// call fails with an error that says so.
#[test]
fn calls_are_intercepted_by_zpoline() {
    let lab = new_lab();
    let shim = lab.yagura("shim-path").ok();
    let vm = lab.up("host", &with_test_tools(&format!("--with {}", shim.trim())));
    let hooked = "LD_PRELOAD=/usr/bin/libyagura_shim.so YAGURA_HOOK=zpoline YAGURA_VM=inner";
    let run = |line: &str| vm.sh(&format!("su nobody -c '{hooked} {line}'"));
    assert_contains(run("client calls stat").fails(), "needs page 0");
    vm.sh("echo 0 >/proc/sys/vm/mmap_min_addr; touch /etc/debian_version").ok();
    for call in ["read", "stat"] {
        assert_contains(run(&format!("client calls {call}")).ok(), "took");
    }
    assert_contains(
        run("bpftool btf dump file /sys/kernel/btf/vmlinux").fails(),
        "inner: cannot reach the daemon",
    );
    assert_contains(run("client hold x").fails(), "inner: cannot reach the daemon");
}
