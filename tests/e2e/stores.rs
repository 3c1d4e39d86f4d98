//! Stores that crash, hang, lose data, corrupt it and fill up, under a guest that checks its
//! memory.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use rustix::process::Signal;
use serde_json::Value;
use yagura_page_store::Store;
use yagura_testkit::{Guest, Lab, Relay, Run, eventually, kill_all, signal};

use crate::migration::wait_for_page_ins;
use crate::sched::{threads_make_progress, wait_until_held};
use crate::workload::{MIB, StoreFault, TestStore, as_u64, verify_workload};
use crate::{assert_contains, new_lab, with_test_tools};

pub fn boot_paging_guest(lab: &Lab) -> Guest<'_> {
    // A busy guest would report a long wait for its store as a soft lockup.
    let vm = lab.up("web", &with_test_tools("--link serial --memory 256M --append nosoftlockup"));
    vm.sh("client churn 64 3000").ok();
    vm
}

pub fn paging(vm: &Guest) -> Value {
    vm.show()["paging"].take()
}

/// Waits until every remote page has a good replica outside this store.
#[track_caller]
pub fn wait_until_redundant(vm: &Guest, store: &str) {
    eventually("no page depends on the store", || {
        let stores = vm.yagura("store list --json").json();
        let entry = stores.as_array().unwrap().iter().find(|one| one["name"] == store).unwrap();
        entry["vms"][0]["sole_bytes"] == 0
    });
}

/// Waits until the count of bad replicas exceeds `bad_copies` and the daemon has re-replicated
/// those pages.
#[track_caller]
pub fn wait_for_re_replication(vm: &Guest, bad_copies: u64) {
    eventually("the loss is found", || as_u64(&paging(vm)["bad_copies"]) > bad_copies);
    // Check twice, since the counts lag up to a second behind the detection of a bad replica.
    for _ in 0..2 {
        eventually("all pages are fully replicated", || paging(vm)["short_bytes"] == 0);
        std::thread::sleep(std::time::Duration::from_millis(1200));
    }
}

#[test]
fn no_page_is_lost_to_bit_flips_a_store_rollback_or_a_store_reboot() {
    let lab = new_lab();
    let vm = boot_paging_guest(&lab);
    let relays = ["s1", "s2"].map(|store| Relay::to(lab.address(store)));
    let stores = relays.each_ref().map(|relay| format!("--store {}", relay.address)).join(" ");
    vm.migrate(&format!("--keep 64M {stores}"));

    // Flip a bit in a response from the first store, and then one in a write to the second.
    for (relay, is_response) in relays.iter().zip([true, false]) {
        let (flipped, is_repeated) = (Arc::new(OnceLock::new()), Arc::new(AtomicBool::new(false)));
        let shared = (flipped.clone(), is_repeated.clone());
        relay.reconnect(move |frame| {
            if frame.is_response == is_response && !frame.bulk.is_empty() {
                match shared.0.set(frame.bulk.to_vec()) {
                    Ok(()) => frame.bulk[100] ^= 1,
                    Err(bulk) => _ = shared.1.fetch_or(shared.0.get() == Some(&bulk), SeqCst),
                }
            }
            true
        });
        eventually("a bit has flipped", || flipped.get().is_some());
        eventually("a damaged write is repeated", || is_response || is_repeated.load(SeqCst));
    }
    verify_workload(&vm);
    eventually("all pages are fully replicated", || paging(&vm)["short_bytes"] == 0);
    assert_eq!(
        (&paging(&vm)["bad_copies"], &paging(&vm)["problems"]),
        (&0.into(), &serde_json::json!([]))
    );

    // The first store is rolled back to an older state while the guest is idle.
    let file = fs::read_dir(lab.store_dir("s1")).unwrap().next().unwrap().unwrap().path();
    let older = fs::read(&file).unwrap();
    wait_for_page_ins(&vm, 3000);
    vm.sh(&kill_all("STOP", "client")).ok();
    lab.kill("s1");
    fs::write(&file, older).unwrap();
    lab.yagura("lab start s1").ok();
    wait_for_re_replication(&vm, 0);

    // The second store is lost permanently, and the first store's machine reboots.
    lab.kill("s2");
    signal(lab.node_pid("s1").unwrap(), Signal::TERM);
    eventually("the store has stopped", || lab.node_pid("s1").is_none());
    fs::remove_dir_all(lab.store_dir("s1")).unwrap();
    lab.yagura("lab start s1").ok();
    vm.sh(&kill_all("CONT", "client")).ok();
    verify_workload(&vm);
}

#[test]
fn two_replicas_survive_any_failure_of_one_store() {
    let lab = new_lab();
    let vm = boot_paging_guest(&lab);
    assert_contains(
        vm.migrate_command("b", "--keep 64M --replicas 3").fails(),
        "from 1 to 2, which is the number of stores",
    );
    assert_contains(vm.migrate_command("b", "--keep 64M --store s1").fails(), "pass --replicas 1");
    assert_eq!(vm.migrate("--keep 64M")["warnings"], serde_json::json!([]));
    assert_eq!(paging(&vm)["replicas"], 2);
    let has_problem = |part: &str| paging(&vm)["problems"].to_string().contains(part);

    let hung = lab.node_pid("s1").unwrap();
    signal(hung, Signal::STOP);
    eventually("the outage is reported", || has_problem("s1: the connection timed out"));
    eventually("missing replicas are reported", || as_u64(&paging(&vm)["short_bytes"]) > MIB);
    verify_workload(&vm);
    signal(hung, Signal::CONT);
    wait_until_redundant(&vm, "s2");

    // Each store in turn loses all of its pages, including those that the guest never touches.
    for (lost, other) in [("s2", "s1"), ("s1", "s2")] {
        lab.kill(lost);
        fs::remove_dir_all(lab.store_dir(lost)).unwrap();
        verify_workload(&vm);
        lab.yagura(&format!("lab start {lost}")).ok();
        eventually("the store is used again", || {
            fs::read_dir(lab.store_dir(lost)).unwrap().count() == 1 && !has_problem(lost)
        });
        wait_for_page_ins(&vm, 500);
        wait_until_redundant(&vm, other);
    }

    let (faulty, address) = TestStore::start(&lab, 1 << 30);
    vm.yagura(&format!("store add web {address}")).ok();
    let alias = address.replace("127.0.0.1", "localhost");
    assert_contains(vm.yagura(&format!("store add web {alias}")).fails(), "under another address");
    assert_contains(
        vm.migrate_command("a", &format!("--keep 64M --store {alias}")).fails(),
        "under another address",
    );
    assert_contains(vm.yagura("store drain s1").ok(), "out of s1");
    eventually("the store is empty", || fs::read_dir(lab.store_dir("s1")).unwrap().count() == 0);
    wait_until_redundant(&vm, "s2");
    *faulty.fault.lock().unwrap() = Some(StoreFault::Flip);
    eventually("the corruption is detected", || has_problem("failed its integrity check"));
    verify_workload(&vm);
    assert_contains(vm.yagura("store drain s2 --replicas 1").fails(), "no other store is healthy");
    vm.yagura("store add web s1").ok();
    wait_until_redundant(&vm, "s2");

    // A dead store can be drained too. The changes survive a daemon restart and a migration.
    lab.kill("s2");
    vm.yagura("store drain s2").ok();
    assert_contains(vm.yagura(&format!("store drain {address}")).fails(), "pass --replicas 1");
    vm.yagura(&format!("store drain {address} --replicas 1")).ok();
    assert_contains(vm.yagura("store drain s1").fails(), "no other store");
    lab.kill("b");
    lab.yagura("lab start b").ok();
    vm.migrate("--keep 64M");
    assert_eq!(paging(&vm)["stores"], serde_json::json!(["s1"]));
    assert_eq!(paging(&vm)["replicas"], 1);
    assert_contains(vm.yagura("store add web s2").fails(), "has not yet deleted the pages");
    lab.yagura("lab start s2").ok();
    eventually("the store is empty", || fs::read_dir(lab.store_dir("s2")).unwrap().count() == 0);
    vm.yagura("unsplit web").ok();
    verify_workload(&vm);
    assert_eq!(faulty.pages.pages(), 0);
}

#[test]
fn with_one_replica_the_guest_stalls_for_its_store_and_the_watch_reports_no_hang() {
    let lab = new_lab();
    let vm = boot_paging_guest(&lab);
    vm.yagura("watch start web --on-anomaly reboot --stall 2s --period 200ms").ok();
    assert_contains(
        vm.migrate("--keep 80M --replicas 1 --store s1")["warnings"].to_string(),
        "only one replica",
    );
    let wait_for_stall =
        || eventually("the guest stalls", || paging(&vm)["stall"].to_string().contains("store s1"));

    // A query that needs the store times out with an error that names the store.
    vm.sh("for n in $(seq 100); do sleep 9999 >/dev/null 2>&1 & done; client spend 90").ok();
    let hung = lab.node_pid("s1").unwrap();
    signal(hung, Signal::STOP);
    assert_contains(vm.yagura("ps web").fails(), "store s1: the connection timed out");

    lab.kill("s1");
    wait_for_stall();
    let since = as_u64(&paging(&vm)["stalled_since"]);
    let outage = std::env::var("YAGURA_TEST_OUTAGE").map_or(20, |seconds| seconds.parse().unwrap());
    std::thread::sleep(std::time::Duration::from_secs(outage));
    assert!(as_u64(&paging(&vm)["stalled_since"]) <= since + outage / 2);
    assert_contains(vm.yagura("vm show web").ok(), " s: ");
    lab.yagura("lab start s1").ok();
    verify_workload(&vm);
    assert_eq!(vm.yagura("watch stop web --json").json()["total_findings"], 0);

    // A reboot and a power-off, which frees its pages and its key.
    vm.sh("reboot -f").start().finish();
    vm.sh("client churn 64 3000").ok();
    verify_workload(&vm);
    let table = vm.ram_file().with_added_extension("split");
    let open_table = fs::File::open(&table).unwrap();
    vm.sh("poweroff -f").start().finish();
    eventually("nothing is left", || {
        !table.exists() && fs::read_dir(lab.store_dir("s1")).unwrap().count() == 0
    });
    let mut secret = [1; 32];
    std::os::unix::fs::FileExt::read_exact_at(&open_table, &mut secret, 32).unwrap();
    assert_eq!(secret, [0; 32]);
}

#[test]
fn full_store_stalls_the_guest_until_another_is_added_and_a_stalled_guest_can_be_stopped() {
    let lab = new_lab();
    let vm = boot_paging_guest(&lab);
    let (store, address) = TestStore::start(&lab, 256 * MIB);
    vm.migrate("--keep 128M --replicas 1 --store s1");
    vm.yagura(&format!("store add web {address}")).ok();
    vm.yagura("store drain s1").ok();
    store.pages.reserve("other", store.pages.room("other").unwrap()).unwrap();
    let mut filling = vm.sh("client spend 90").start();
    eventually("the guest stalls", || {
        paging(&vm)["stall"].to_string().contains("the store is full")
    });
    vm.yagura("store add web s2").ok();
    filling.succeeds();
    verify_workload(&vm);

    lab.kill("s2");
    let _more = vm.sh("client spend 90; client spend 90").start();
    eventually("the guest stalls", || paging(&vm)["stall"].is_string());
    vm.yagura("vm stop web --force").ok();
    lab.yagura("lab start s2").ok();
    eventually("its pages are freed", || fs::read_dir(lab.store_dir("s2")).unwrap().count() == 0);
}

#[test]
#[ignore = "takes a minute; run by `cargo xtask test --all`"]
fn guest_stalled_on_a_hung_store_does_not_end_holds_in_another_guest() {
    let lab = new_lab();
    let (vm, other) =
        (boot_paging_guest(&lab), lab.up("other", &with_test_tools("--link serial --memory 256M")));
    vm.sh("for n in $(seq 200); do sleep 9999 >/dev/null 2>&1 & done; client spin busy forks").ok();
    other.sh("client spin job").ok();
    vm.migrate("--keep 64M --replicas 1 --store s1");
    other.migrate("");
    let hung = lab.node_pid("s1").unwrap();
    other.yagura("hold other job").ok();
    wait_until_held(&other, "job");
    wait_for_page_ins(&vm, 20_000);
    signal(hung, Signal::STOP);
    // This makes the scheduler loop read every process of the stalled guest.
    let mut stalled = vm.yagura("hold web busy").start();
    assert_eq!(threads_make_progress(&other, "job", 6.0), [false; 2]);
    signal(hung, Signal::CONT);
    stalled.finish();
    verify_workload(&vm);
}
