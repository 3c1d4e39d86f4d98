//! What the network and the stores can read, and what happens when they tamper with pages.

use std::collections::BTreeSet;
use std::fs;
use std::sync::{Arc, Mutex};

use yagura_testkit::{Lab, Relay, Run, eventually, kill_all};

use crate::workload::{MIB, StoreFault, TestStore, as_u64, verify_workload};
use crate::{CLIENT, assert_contains, new_lab, with_test_tools};

type Marks = Arc<Mutex<BTreeSet<String>>>;

/// Finds the marks that `client plant` fills whole pages with.
fn find_marks(bytes: &[u8], marks: &Marks) {
    for sample in bytes.chunks_exact(2048).map(|part| &part[..80]).filter(|s| s[..64] == s[16..]) {
        if let Some(start) = (0..16).find(|&at| sample[at] == b'[' && sample[at + 15] == b']') {
            let mark = String::from_utf8_lossy(&sample[start + 1..start + 15]);
            marks.lock().unwrap().insert(mark.trim_end_matches('.').into());
        }
    }
}

fn tapping_relay(lab: &Lab, node: &str, marks: &Marks) -> Relay {
    let (relay, marks) = (Relay::to(lab.address(node)), marks.clone());
    relay.reconnect(move |frame| {
        [frame.tls, frame.bulk].into_iter().for_each(|part| find_marks(part, &marks));
        true
    });
    relay
}

fn search_store(lab: &Lab, marks: &Marks) {
    for file in fs::read_dir(lab.store_dir("s1")).unwrap() {
        find_marks(&fs::read(file.unwrap().path()).unwrap_or_default(), marks);
    }
}

/// Returns the marks found since the last call.
fn take_marks(marks: &Marks) -> String {
    Vec::from_iter(std::mem::take(&mut *marks.lock().unwrap())).join(" ")
}

#[test]
fn guest_data_is_not_readable_on_the_network_or_in_a_store() {
    let (lab, marks) = (new_lab(), Marks::default());
    let vm = lab.up("web", &with_test_tools("--link serial"));
    let [a, b, store] = ["a", "b", "s1"].map(|node| tapping_relay(&lab, node, &marks));
    let split = format!("--keep 64M --replicas 1 --store {}", store.address);
    vm.sh("client plant used; client spend 200 freed").ok();

    let report = vm.migrate_via(&b.address, &split);
    assert!(as_u64(&report["free_bytes"]) > 150 * MIB && report["unsealed_bytes"] == 0, "{report}");
    vm.sh("client spend 200 freed").ok();
    assert!(as_u64(&vm.show()["paging"]["page_outs"]) > 30_000);
    search_store(&lab, &marks);
    vm.migrate_via(&a.address, "");
    assert_eq!(take_marks(&marks), "");

    // The same search finds them without protection.
    vm.sh("client spend 200 freed").ok();
    let report = vm.migrate_via(&b.address, &format!("{split} --protect none"));
    assert_contains(report["warnings"][0].as_str().unwrap(), "can read and change");
    assert!(as_u64(&report["free_bytes"]) > 150 * MIB);
    assert_contains(take_marks(&marks), "used-fixed used-named used-other");
    vm.sh("client spend 200 freed").ok();
    take_marks(&marks);
    search_store(&lab, &marks);
    assert_contains(take_marks(&marks), "freed");

    // Inside TLS, only the store sees them.
    vm.migrate("");
    ["a", "b"].into_iter().for_each(|host| lab.configure(host, "pages_in_tls = true"));
    take_marks(&marks);
    vm.migrate_via(&b.address, &format!("{split} --protect none"));
    vm.sh("client spend 200 freed").ok();
    assert_eq!(take_marks(&marks), "");
    search_store(&lab, &marks);
    assert_contains(take_marks(&marks), "freed");
    vm.yagura("unsplit web").ok();
    assert_eq!(take_marks(&marks), "");
}

#[test]
fn policy_exempts_only_the_matching_pages_from_encryption() {
    let (lab, marks) = (new_lab(), Marks::default());
    let vm = lab.up("web", &with_test_tools("--kernel 6.12"));
    let [a, b, store] = ["a", "b", "s1"].map(|node| tapping_relay(&lab, node, &marks));
    let [_, by_pid, told, untold, ..] =
        ["name", "pid", "told", "untold", "range", "vars", "vault", "fork sh"]
            .map(|names| vm.sh(&format!("client plant {names}")).ok());
    vm.sh(&format!("yagura-proxy announce {told}")).ok();
    let as_nobody = format!("su nobody -c '/sbin/yagura-proxy announce {}'", untold.trim());
    assert_contains(vm.sh(&as_nobody).fails(), "only root can announce");
    vm.sh("su nobody -c 'touch /run/yagura-announced/1-1'").fails();

    let (file, program) = (lab.scratch().join("policy.toml"), &CLIENT.program);
    let policy = format!(
        r#"exempt = [
            {{ code = true }},
            {{ process = "name" }},
            {{ process = "fork" }},
            {{ pid = {} }},
            {{ announced = true }},
            {{ process = "range", start = 0x500000000000, length = "2M" }},
            {{ process = "vars", program = "{program}", pointer = "planted", size = "planted_len", checks_own_data = true }},
        ]
        "#,
        by_pid.trim()
    );
    let selective = format!("--protect selective --policy {}", file.display());
    let exempt = "name-fixed name-named name-other pid-fixed pid-named pid-other range-fixed told-fixed told-named told-other vars-named";

    // The first migration changes the link, so the announcement must be sent again.
    fs::write(&file, format!("{policy}[[seal]]\nprocess = \"vault\"")).unwrap();
    let reconnects = || eventually("the proxy is back", || vm.show()["proxy"]["connected"] == true);
    vm.migrate_via(&b.address, "");
    reconnects();
    vm.migrate_via(&a.address, &selective);
    assert_eq!(take_marks(&marks), exempt);

    // All pages fit on the destination, so the store sees only page-outs.
    fs::write(&file, policy).unwrap();
    reconnects();
    let report = vm.migrate_via(
        &b.address,
        &format!("{selective} --keep 50% --replicas 1 --store {}", store.address),
    );
    assert_eq!((take_marks(&marks), &report["store_bytes"]), (format!("code {exempt}"), &0.into()));
    // A page is encrypted if the kernel's metadata for it was evicted first, which happens unless
    // the metadata is in use. Reading smaps uses the metadata, but not the pages.
    vm.sh(&kill_all("TERM", "name")).ok();
    eventually("exempt pages are paged out unencrypted", || {
        let keep_records = "while grep -q VmFlags /proc/$pid/smaps; do wc /proc/$pid/smaps; done";
        vm.sh(&format!(
            "client plant name >/tmp/pid; read pid </tmp/pid; {keep_records} >/dev/null 2>&1 &"
        ))
        .ok();
        vm.sh(&format!("client spend 300; {}", kill_all("TERM", "name"))).ok();
        marks.lock().unwrap().iter().any(|mark| mark.starts_with("name"))
    });
    let allowed = format!("code {exempt}");
    assert!(take_marks(&marks).split(' ').all(|mark| allowed.split(' ').any(|one| one == mark)));
    vm.yagura("unsplit web").ok();
}

#[test]
fn tampered_pages_stall_the_guest_and_are_never_accepted() {
    let lab = new_lab();
    let vm = lab.up("web", &with_test_tools("--link serial"));
    let (store, address) = TestStore::start(&lab, 1 << 30);
    vm.sh("client churn 128 200").ok();

    // Tampering on the way to the destination host is detected too.
    let relay = Relay::to(lab.address("b"));
    relay.reconnect(|frame| {
        frame.bulk.iter_mut().take(1).for_each(|byte| *byte ^= 1);
        true
    });
    assert_contains(vm.migrate_command(&relay.address, "").fails(), "it was modified in transit");

    vm.migrate(&format!("--keep 96M --replicas 1 --store {address}"));
    let stall = || vm.show()["paging"]["stall"].as_str().map(String::from);
    for fault in [StoreFault::Flip, StoreFault::Swap, StoreFault::Replay, StoreFault::Withhold] {
        *store.fault.lock().unwrap() = Some(fault);
        let expected = if fault == StoreFault::Withhold {
            "does not have page"
        } else {
            "failed its integrity check"
        };
        eventually("the guest stalls", || {
            stall().is_some_and(|why| why.contains(expected) && why.contains(&address))
        });
        *store.fault.lock().unwrap() = None;
        verify_workload(&vm);
        assert_eq!(stall(), None);
    }
}
