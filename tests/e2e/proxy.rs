//! The proxy is small and accepts only the host, and the daemon reconnects to it.

use std::fs;

use yagura_testkit::{Mode, Run, eventually, kill_all};
use yagura_wire::endpoints::VSOCK_PORT;

use crate::lifetimes::start_map_holder;
use crate::{assert_contains, new_lab, with_test_tools};

#[test]
fn proxy_is_small_and_rejects_connections_from_the_guest() {
    let lab = new_lab();
    let size = fs::metadata(lab.yagura("proxy-path").ok().trim()).unwrap().len();
    assert!(size < 2 << 20, "{size} bytes");

    let vm = lab.up("web", &with_test_tools(""));
    let mut snoop = vm.bpf(Mode::Mapped, "stdbuf -oL /usr/sbin/execsnoop").start();
    snoop.expect("PID");
    let resident = vm
        .sh("for p in $(pidof yagura-proxy); do awk '/VmRSS/ {print $2}' /proc/$p/status; done")
        .ok();
    let resident: Vec<u64> = resident.lines().map(|kib| kib.parse().unwrap()).collect();
    assert!(resident.len() >= 2 && resident.iter().all(|&kib| kib < 4096), "{resident:?} KiB");

    // By the loopback address, and by the guest's own.
    for cid in [1, 3] {
        assert_eq!(vm.sh(&format!("client knock {cid} {VSOCK_PORT}")).ok(), "turned away\n");
    }
    start_map_holder(&vm, Mode::Mapped, "still_served");
}

#[test]
fn link_reconnects_after_the_proxy_restarts() {
    for link in ["vsock", "serial"] {
        let lab = new_lab();
        let vm = lab.up("web", &with_test_tools(&format!("--link {link} --no-proxy")));
        let connected = || vm.show()["proxy"]["connected"] == true;
        assert_contains(vm.bpf(Mode::Mapped, "bpftool prog").fails(), "web: no proxy answers");
        for _ in 0..2 {
            vm.sh("yagura-proxy --vsock --serial --allow /sys/fs/bpf >/dev/null 2>&1 &").ok();
            eventually("the proxy is found", connected);
            start_map_holder(&vm, Mode::Mapped, "served");
            let refused = vm.bpf(Mode::Mapped, "cat /proc/kallsyms").fails();
            assert_contains(refused, "proxy does not allow /proc/kallsyms");
            vm.sh(&kill_all("KILL", "yagura-proxy")).ok();
            eventually("the proxy is reported as disconnected", || !connected());
        }
    }
}
