//! Stores that die, hang, forget, lie and fill up, under a guest that checks its memory.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use rustix::process::Signal;
use serde_json::Value;
use yagura_page_store::Store;
use yagura_testkit::{Guest, Lab, Relay, Run, eventually, signal};

use crate::migration::pages_in;
use crate::sched::{comes_to_rest, moves};
use crate::workload::{Lie, MIB, Witness, audit, number};
use crate::{assert_contains, equipped, new_lab};

pub fn paging_guest(lab: &Lab) -> Guest<'_> {
    // A busy guest takes a long wait for its store for a soft lockup.
    let vm = lab.up("web", &equipped("--link serial --memory 256M --append nosoftlockup"));
    vm.sh("client churn 64 3000").ok();
    vm
}

pub fn paging(vm: &Guest) -> Value {
    vm.show()["paging"].take()
}

/// Until every remote page has a good copy elsewhere than in this store.
#[track_caller]
pub fn can_do_without(vm: &Guest, store: &str) {
    eventually("no page depends on it", || {
        let stores = vm.yagura("store list --json").json();
        let its = stores.as_array().unwrap().iter().find(|one| one["name"] == store).unwrap();
        its["vms"][0]["sole_bytes"] == 0
    });
}

/// Until the daemon has made good a loss that came after it had counted so many bad copies.
#[track_caller]
pub fn is_made_good(vm: &Guest, bad_copies: u64) {
    eventually("the loss is found", || number(&paging(vm)["bad_copies"]) > bad_copies);
    // Twice, since the count of copies follows a finding by up to a second.
    for _ in 0..2 {
        eventually("all copies are there", || paging(vm)["short_bytes"] == 0);
        std::thread::sleep(std::time::Duration::from_millis(1200));
    }
}

#[test]
fn neither_flipped_bits_nor_an_older_state_nor_a_reboot_lose_a_page() {
    let lab = new_lab();
    let vm = paging_guest(&lab);
    let relays = ["s1", "s2"].map(|store| Relay::to(lab.address(store)));
    let stores = relays.each_ref().map(|relay| format!("--store {}", relay.address)).join(" ");
    vm.migrate(&format!("--keep 64M {stores}"));

    // One in a reply from the first, and then one in a write to the second.
    for (relay, is_answer) in relays.iter().zip([true, false]) {
        let (flipped, is_repeated) = (Arc::new(OnceLock::new()), Arc::new(AtomicBool::new(false)));
        let shared = (flipped.clone(), is_repeated.clone());
        relay.mend(move |frame| {
            if frame.is_answer == is_answer && !frame.bulk.is_empty() {
                match shared.0.set(frame.bulk.to_vec()) {
                    Ok(()) => frame.bulk[100] ^= 1,
                    Err(bulk) => _ = shared.1.fetch_or(shared.0.get() == Some(&bulk), SeqCst),
                }
            }
            true
        });
        eventually("a bit has flipped", || flipped.get().is_some());
        eventually("a damaged write is repeated", || is_answer || is_repeated.load(SeqCst));
    }
    audit(&vm);
    eventually("all copies are there", || paging(&vm)["short_bytes"] == 0);
    assert_eq!(
        (&paging(&vm)["bad_copies"], &paging(&vm)["problems"]),
        (&0.into(), &serde_json::json!([]))
    );

    // The first goes back to an older state while the guest is idle.
    let file = fs::read_dir(lab.store_dir("s1")).unwrap().next().unwrap().unwrap().path();
    let older = fs::read(&file).unwrap();
    pages_in(&vm, 3000);
    vm.sh("killall -STOP client").ok();
    lab.kill("s1");
    fs::write(&file, older).unwrap();
    lab.yagura("lab start s1").ok();
    is_made_good(&vm, 0);

    // The second is lost for good, and the machine of the first reboots.
    lab.kill("s2");
    signal(lab.daemon("s1").unwrap(), Signal::TERM);
    eventually("it has stopped", || lab.daemon("s1").is_none());
    fs::remove_dir_all(lab.store_dir("s1")).unwrap();
    lab.yagura("lab start s1").ok();
    vm.sh("killall -CONT client").ok();
    audit(&vm);
}

#[test]
fn with_two_copies_any_one_store_may_fail_in_any_way() {
    let lab = new_lab();
    let vm = paging_guest(&lab);
    assert_contains(vm.migrating("b", "--keep 64M --replicas 3").fails(), "number of stores, 2");
    assert_contains(vm.migrating("b", "--keep 64M --store s1").fails(), "pass --replicas 1");
    assert_eq!(vm.migrate("--keep 64M")["warnings"], serde_json::json!([]));
    assert_eq!(paging(&vm)["replicas"], 2);
    let has_problem = |part: &str| paging(&vm)["problems"].to_string().contains(part);

    let hung = lab.daemon("s1").unwrap();
    signal(hung, Signal::STOP);
    eventually("it is missed", || has_problem("s1: it does not answer"));
    eventually("the lack of copies shows", || number(&paging(&vm)["short_bytes"]) > MIB);
    audit(&vm);
    signal(hung, Signal::CONT);
    can_do_without(&vm, "s2");

    // Each in turn loses all that it had, also what the guest never touches.
    for (lost, other) in [("s2", "s1"), ("s1", "s2")] {
        lab.kill(lost);
        fs::remove_dir_all(lab.store_dir(lost)).unwrap();
        audit(&vm);
        lab.yagura(&format!("lab start {lost}")).ok();
        eventually("it is used again", || {
            fs::read_dir(lab.store_dir(lost)).unwrap().count() == 1 && !has_problem(lost)
        });
        pages_in(&vm, 500);
        can_do_without(&vm, other);
    }

    let (liar, address) = Witness::start(&lab, 1 << 30);
    vm.yagura(&format!("store add web {address}")).ok();
    let alias = address.replace("127.0.0.1", "localhost");
    assert_contains(vm.yagura(&format!("store add web {alias}")).fails(), "under another address");
    assert_contains(
        vm.migrating("a", &format!("--keep 64M --store {alias}")).fails(),
        "under another address",
    );
    assert_contains(vm.yagura("store drain s1").ok(), "left s1");
    eventually("it is empty", || fs::read_dir(lab.store_dir("s1")).unwrap().count() == 0);
    can_do_without(&vm, "s2");
    *liar.lie.lock().unwrap() = Some(Lie::Flip);
    eventually("it is found out", || has_problem("fails its check"));
    audit(&vm);
    assert_contains(vm.yagura("store drain s2 --replicas 1").fails(), "no other store is sound");
    vm.yagura("store add web s1").ok();
    can_do_without(&vm, "s2");

    // A dead one can be drained too. All of it survives the daemon, and a move.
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
    assert_contains(vm.yagura("store add web s2").fails(), "still to delete");
    lab.yagura("lab start s2").ok();
    eventually("it is empty", || fs::read_dir(lab.store_dir("s2")).unwrap().count() == 0);
    vm.yagura("unsplit web").ok();
    audit(&vm);
    assert_eq!(liar.pages.pages(), 0);
}

#[test]
fn with_one_copy_the_guest_waits_for_its_store_and_is_not_taken_for_hung() {
    let lab = new_lab();
    let vm = paging_guest(&lab);
    vm.yagura("watch start web --on-anomaly reboot --stall 2s --period 200ms").ok();
    assert_contains(
        vm.migrate("--keep 80M --replicas 1 --store s1")["warnings"].to_string(),
        "one copy",
    );
    let stalls =
        || eventually("the guest waits", || paging(&vm)["stall"].to_string().contains("store s1"));

    // A query that needs the store ends in time, and names it.
    vm.sh("for n in $(seq 100); do sleep 9999 >/dev/null 2>&1 & done; client spend 90").ok();
    let hung = lab.daemon("s1").unwrap();
    signal(hung, Signal::STOP);
    assert_contains(vm.yagura("ps web").fails(), "store s1: it does not answer");

    lab.kill("s1");
    stalls();
    let since = number(&paging(&vm)["stalled_since"]);
    let outage = std::env::var("YAGURA_TEST_OUTAGE").map_or(20, |seconds| seconds.parse().unwrap());
    std::thread::sleep(std::time::Duration::from_secs(outage));
    assert!(number(&paging(&vm)["stalled_since"]) <= since + outage / 2);
    assert_contains(vm.yagura("vm show web").ok(), " s: ");
    lab.yagura("lab start s1").ok();
    audit(&vm);
    assert_eq!(vm.yagura("watch stop web --json").json()["total_findings"], 0);

    // A reboot and a power-off, which frees its pages and its key.
    vm.sh("reboot -f").start().finish();
    vm.sh("client churn 64 3000").ok();
    audit(&vm);
    let table = vm.ram_file().with_added_extension("split");
    let kept = fs::File::open(&table).unwrap();
    vm.sh("poweroff -f").start().finish();
    eventually("nothing is left", || {
        !table.exists() && fs::read_dir(lab.store_dir("s1")).unwrap().count() == 0
    });
    let mut secret = [1; 32];
    std::os::unix::fs::FileExt::read_exact_at(&kept, &mut secret, 32).unwrap();
    assert_eq!(secret, [0; 32]);
}

#[test]
fn a_full_store_holds_the_guest_back_until_another_is_added_and_a_stalled_one_can_be_stopped() {
    let lab = new_lab();
    let vm = paging_guest(&lab);
    let (store, address) = Witness::start(&lab, 256 * MIB);
    vm.migrate("--keep 128M --replicas 1 --store s1");
    vm.yagura(&format!("store add web {address}")).ok();
    vm.yagura("store drain s1").ok();
    store.pages.reserve("other", store.pages.room("other").unwrap()).unwrap();
    let mut filling = vm.sh("client spend 90").start();
    eventually("the guest waits", || paging(&vm)["stall"].to_string().contains("it is full"));
    vm.yagura("store add web s2").ok();
    filling.succeeds();
    audit(&vm);

    lab.kill("s2");
    let _more = vm.sh("client spend 90; client spend 90").start();
    eventually("the guest waits", || paging(&vm)["stall"].is_string());
    vm.yagura("vm stop web --force").ok();
    lab.yagura("lab start s2").ok();
    eventually("its pages are freed", || fs::read_dir(lab.store_dir("s2")).unwrap().count() == 0);
}

#[test]
#[ignore = "takes a minute; run by `cargo xtask test --all`"]
fn a_guest_that_waits_for_a_hung_store_ends_no_hold_in_another() {
    let lab = new_lab();
    let (vm, other) =
        (paging_guest(&lab), lab.up("other", &equipped("--link serial --memory 256M")));
    vm.sh("for n in $(seq 200); do sleep 9999 >/dev/null 2>&1 & done; client spin busy forks").ok();
    other.sh("client spin job").ok();
    vm.migrate("--keep 64M --replicas 1 --store s1");
    other.migrate("");
    let hung = lab.daemon("s1").unwrap();
    other.yagura("hold other job").ok();
    comes_to_rest(&other, "job");
    pages_in(&vm, 20_000);
    signal(hung, Signal::STOP);
    // It has the loop look at every process of the guest that waits.
    let mut stalled = vm.yagura("hold web busy").start();
    assert_eq!(moves(&other, "job", 6.0), [false; 2]);
    signal(hung, Signal::CONT);
    stalled.finish();
    audit(&vm);
}
