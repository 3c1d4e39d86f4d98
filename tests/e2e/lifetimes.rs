//! A tool's BPF objects live as long as the tool, and its mapped pages until it unmaps them.

use rustix::process::Signal;
use yagura_testkit::{Guest, Mode, Run, Running, eventually, signal};

use crate::{assert_contains, client, new_lab, with_test_tools};

/// Starts a tool that keeps a mapped BPF array called `name`.
pub fn start_map_holder(vm: &Guest, mode: Mode, name: &str) -> Running {
    let mut holder = vm.bpf(mode, &client(&format!("hold {name}"))).start();
    holder.expect("ready");
    assert_eq!(increment_counter(&mut holder), "mapped 1, looked up 1");
    holder
}

pub fn increment_counter(holder: &mut Running) -> String {
    holder.send("");
    holder.expect("mapped")
}

/// Asserts that the tool was disconnected from its guest for the reason `why`, and that its mapping
/// is still usable.
pub fn assert_disconnected(mut holder: Running, why: &str) {
    eventually("its calls fail with ENOLINK", || {
        increment_counter(&mut holder).ends_with("looked up -67")
    });
    assert!(!increment_counter(&mut holder).starts_with("mapped 1,"));
    assert_contains(holder.finish().2, why);
}

pub fn wait_until_workers_exit(vm: &Guest) {
    eventually("no worker is left", || {
        vm.sh("pidof yagura-proxy").ok().split_whitespace().count() == 1
    });
}

#[test]
fn tools_are_isolated_and_their_bpf_objects_are_freed_on_exit() {
    let lab = new_lab();
    let vm = lab.up("web", &with_test_tools(""));
    let maps = || vm.sh("bpftool map list").ok();
    // Each has its map under the same descriptor number.
    let mut staying = start_map_holder(&vm, Mode::Mapped, "staying");
    for (mode, killed) in Mode::BOTH.into_iter().flat_map(|mode| [(mode, true), (mode, false)]) {
        let mut leaving = start_map_holder(&vm, mode, "leaving");
        assert_contains(maps(), "leaving");
        if killed {
            signal(leaving.pid(), Signal::KILL);
        }
        leaving.finish();
        eventually("its map is gone", || !maps().contains("leaving"));
    }

    // The queue's pages must not move.
    vm.sh("for i in 1 2 3; do echo 3 >/proc/sys/vm/drop_caches; echo 1 >/proc/sys/vm/compact_memory; done").ok();
    assert_eq!(increment_counter(&mut staying), "mapped 2, looked up 2");
    staying.succeeds();

    let mut snoop = vm.bpf(Mode::Mapped, "stdbuf -oL /usr/sbin/execsnoop").start();
    snoop.expect("PID");
    assert_contains(vm.sh("bpftool prog list").ok(), "tracepoint");
    drop(snoop);
    eventually("its programs are gone", || !vm.sh("bpftool prog list").ok().contains("tracepoint"));
    wait_until_workers_exit(&vm);
    assert_eq!(vm.show()["proxy"]["pinned_bytes"], 0);
}

#[test]
fn reboot_is_deferred_until_tools_unmap_guest_ram() {
    let lab = new_lab();
    let vm = lab.up("web", &with_test_tools(""));
    let boot_id = || vm.sh("cat /proc/sys/kernel/random/boot_id").ok();
    let first_boot = boot_id();
    let (awake, stopped) = (
        start_map_holder(&vm, Mode::Mapped, "awake"),
        start_map_holder(&vm, Mode::Mapped, "stopped"),
    );
    let mut snoop = vm.bpf(Mode::Copied, "stdbuf -oL /usr/sbin/execsnoop").start();
    snoop.expect("PID");

    let stopped_pid = stopped.tool_pid();
    signal(stopped_pid, Signal::STOP);
    let _rebooting = vm.sh("reboot -f").start();
    eventually("the reboot is deferred", || vm.show()["state"] == "rebooting");
    assert_disconnected(awake, "web: the guest rebooted");
    assert_contains(snoop.fails(), "web: the guest rebooted");

    // The stopped tool cannot unmap guest RAM, so it is eventually killed. The guest must not run
    // before that.
    eventually("the guest runs again", || vm.show()["state"] == "running");
    assert_eq!(
        std::fs::read_to_string(format!("/proc/{stopped_pid}/maps")).unwrap_or_default(),
        ""
    );
    eventually("the link is back", || vm.show()["proxy"]["connected"] == true);
    assert_ne!(boot_id(), first_boot);
    start_map_holder(&vm, Mode::Mapped, "after");
}

#[test]
fn guest_keeps_mapped_pages_until_the_tool_unmaps_them() {
    let lab = new_lab();
    let vm = lab.up("web", &with_test_tools(""));
    let supervisor = vm.sh("pidof yagura-proxy").ok();
    let tool = start_map_holder(&vm, Mode::Mapped, "kept");
    signal(tool.tool_pid(), Signal::STOP);

    // Long enough for the proxy to exit, if it did not wait for the tool.
    vm.sh("killall yagura-proxy; sleep 2").ok();
    assert_contains(vm.sh("bpftool map list").ok(), "kept");
    assert_contains(vm.sh("pidof yagura-proxy").ok(), supervisor.trim());

    signal(tool.tool_pid(), Signal::CONT);
    assert_disconnected(tool, "the guest proxy closed the connection");
    eventually("the pages are freed", || !vm.sh("bpftool map list").ok().contains("kept"));
}
