//! Records arrive in order, and every one is accounted for.

use serde_json::Value;
use yagura_testkit::{Guest, Mode, Run};

use crate::{assert_contains, client, new_lab, with_test_tools};

/// Sends `count` records and one more, and returns the reader's counters. A `late` reader starts
/// only once the first `count` have been sent.
fn stream(vm: &Guest, mode: Mode, buffer: &str, count: u64, emit: &str, late: bool) -> Value {
    let mut reader = vm.bpf(mode, &client(&format!("receive {buffer} {count}"))).start();
    reader.expect("ready");
    let pinned = vm.show()["proxy"]["pinned_bytes"].as_u64().unwrap();
    assert!(mode == Mode::Copied || pinned > 256 << 10, "only {pinned} bytes are mapped");
    if !late {
        reader.send("go");
    }
    vm.sh(&format!("{emit} {count}")).ok();
    reader.send("go");
    reader.expect("drained");
    vm.sh(&format!("{emit} 1")).ok();
    let counts: Value = serde_json::from_str(&reader.expect("sent")).unwrap();
    reader.succeeds();

    let [sent, received, dropped, skipped] =
        ["sent", "received", "dropped", "skipped"].map(|key| counts[key].as_u64().unwrap());
    assert_eq!(
        (sent, received + dropped, skipped),
        (count + 1, sent, dropped),
        "{mode:?}: {counts}"
    );
    counts
}

#[test]
fn million_ring_buffer_records_arrive_in_order() {
    let lab = new_lab();
    let vm = lab.up("web", &with_test_tools("--cpus 2"));
    for mode in Mode::BOTH {
        // The ring can take all the records at once, so none may be dropped.
        let counts = stream(&vm, mode, "ring 33554432", 1_000_000, "client emit", false);
        assert_eq!(counts["dropped"], 0, "{mode:?}");
        // A small ring wraps many times.
        stream(&vm, mode, "ring 65536", 200_000, "client emit", false);
        let counts = stream(&vm, mode, "ring 4096", 1000, "client emit", true);
        assert_ne!(counts["dropped"], 0, "{mode:?}");
    }
}

#[test]
fn perf_buffers_count_their_losses_and_skip_offline_cpus() {
    let lab = new_lab();
    let vm = lab.up("web", &with_test_tools("--kernel 6.12 --cpus 3"));
    vm.sh("echo 0 >/sys/devices/system/cpu/cpu1/online").ok();
    for mode in Mode::BOTH {
        for (buffer, count, late) in [("perf 4096", 1000, true), ("perf 262144", 50_000, false)] {
            let counts = stream(&vm, mode, buffer, count, "taskset -c 2 client emit", late);
            assert!(
                counts["lost"] == counts["dropped"] && counts["cpu"] == 2,
                "{mode:?}: {counts}"
            );
            assert!(!late || counts["lost"] != 0, "{mode:?}: {counts}");
        }
    }
}

#[test]
fn mapping_falls_back_to_copying_without_pagemap() {
    let lab = new_lab();
    let vm = lab.up("web", &with_test_tools("--no-proxy"));
    // The proxy runs without /proc, so it cannot read its pagemap.
    vm.sh("unshare -m sh -c 'umount -l /proc; yagura-proxy --vsock' >/dev/null 2>&1 &").ok();
    yagura_testkit::eventually("the proxy is up", || vm.show()["proxy"]["connected"] == true);
    let mut holder = vm.bpf(Mode::Mapped, &client("hold fallback")).start();
    holder.expect("ready");
    holder.send("");
    holder.expect("mapped 1, looked up 1");
    assert_eq!(vm.show()["proxy"]["pinned_bytes"], 0);
}

#[test]
fn buffer_too_large_for_the_guest_fails_with_enomem() {
    let lab = new_lab();
    let vm = lab.up("web", &with_test_tools("--memory 128MiB"));
    let proxy = vm.sh("pidof yagura-proxy").ok();
    assert_contains(
        vm.bpf(Mode::Mapped, &client("mapping ring")).fails(),
        "Cannot allocate memory",
    );
    assert_contains(vm.sh("pidof yagura-proxy").ok(), proxy.trim());
    vm.bpf(Mode::Mapped, &client("descriptors")).ok();
}
