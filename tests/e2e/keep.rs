//! `yagura keep`, on a guest that checks its own memory.

use std::thread::sleep;
use std::time::Duration;

use yagura_page_store::Store;
use yagura_testkit::{Relay, Run, eventually};

use crate::workload::{MIB, TestStore, as_u64, verify_workload};
use crate::{assert_contains, new_lab, with_test_tools};

#[test]
fn limit_goes_down_and_up_in_place_and_survives_a_killed_daemon() {
    let lab = new_lab();
    let vm = lab.up("web", &with_test_tools("--link serial --memory 256M"));
    let (store, address) = TestStore::start(&lab, 208 * MIB);
    let relay = Relay::to(address);
    vm.sh("head -c 40m /dev/urandom >/tmp/cold; md5sum /tmp/cold >/tmp/sum; client churn 16 2000")
        .ok();
    assert_contains(vm.yagura("keep web 50%").fails(), "the VM is not split");
    vm.migrate(&format!("--keep 192M --replicas 1 --store {}", relay.address));

    let pid = vm.qemu_pid();
    let mib = |key: &str| as_u64(&vm.show()["paging"][key]) / MIB;
    let unreserved_mib = || store.room("other").unwrap() * 4096 / MIB;
    let restart_daemon = || {
        lab.kill("b");
        lab.yagura("lab start b").ok();
        eventually("the daemon is back", || vm.show()["state"] == "running");
    };
    let unreserved = unreserved_mib();
    assert!(mib("resident_bytes") > 100);

    assert_contains(vm.yagura("keep web 1M").fails(), "between 16 MiB and the VM's 256 MiB");
    assert_contains(vm.yagura("keep web 32M").fails(), "only have room for 208 MiB");
    lab.configure("b", "max_vm_memory = \"200MiB\"");
    assert_contains(vm.yagura("keep web 224M").fails(), "config leaves only 200 MiB");
    assert_eq!((mib("keep_bytes"), unreserved_mib()), (192, unreserved));

    // With a slow store, the job is still evicting when it is cancelled, and when it is killed.
    relay.set_hook(|frame| {
        if !frame.is_response && !frame.bulk.is_empty() {
            sleep(Duration::from_millis(300));
        }
        true
    });
    let start_lowering = || {
        let uploads = || as_u64(&vm.show()["paging"]["page_uploads"]);
        let id = as_u64(&vm.yagura("keep web 80M --detach --json").json()["id"]);
        eventually("room is reserved", || unreserved_mib() < unreserved - 100);
        let before = uploads();
        eventually("pages are evicted", || uploads() > before);
        id
    };
    let id = start_lowering();
    assert_contains(vm.yagura(&format!("job cancel {id}")).ok(), "web is unchanged");
    assert_eq!((mib("keep_bytes"), unreserved_mib()), (192, unreserved));
    start_lowering();
    restart_daemon();
    relay.set_hook(|_| true);
    assert_eq!(mib("keep_bytes"), 192);
    verify_workload(&vm);

    let job = vm.yagura("keep web 80M --json").json();
    assert!(job["kind"] == "keep" && job["main_bytes"] == 80 * MIB, "{job}");
    assert!(mib("keep_bytes") == 80 && mib("resident_bytes") <= 80);
    restart_daemon();
    assert_eq!(mib("keep_bytes"), 80);
    verify_workload(&vm);
    vm.sh("md5sum -c /tmp/sum").ok();
    assert!(mib("resident_bytes") <= 80);
    let unreserved = unreserved_mib();

    assert_contains(vm.yagura("keep web 75%").ok(), "web now keeps up to 192 MiB");
    vm.sh("head -c 24m /dev/urandom >/tmp/more; md5sum -c /tmp/sum").ok();
    verify_workload(&vm);
    assert!(mib("resident_bytes") > 85 && unreserved_mib() > unreserved);
    assert_eq!((mib("keep_bytes"), vm.qemu_pid()), (192, pid));
}
