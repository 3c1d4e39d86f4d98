//! Emptying a host whose domains were neither prepared nor adopted.

use serde_json::json;
use yagura_testkit::Release;

use super::*;
use crate::workload::MIB;

#[test]
#[ignore = "run by `cargo xtask test --kvm`"]
fn three_domains_are_evacuated_to_a_host_with_room_for_two() {
    const NAMES: [&str; 3] = ["db", "mail", "web"];
    let [a, b] = kvm_lab().two_hosts(Release::Debian13);
    for name in NAMES {
        step(&format!("booting {name}"));
        a.virt_install(name, LOCAL_DISK, "--memory 256 --vcpus 1")
            .sh("head -c 8M /dev/urandom | tee /dev/shm/data >/root/data; sync");
    }
    b.sh("sed -i '1i max_vm_memory = \"672MiB\"' /etc/yagura/daemon.toml; systemctl reload yagura")
        .ok();
    let column = |report: &Value, key: &str| -> Value {
        report["vms"].as_array().unwrap().iter().map(|vm| vm[key].clone()).collect()
    };

    step("a dry run");
    let mut plan = Value::Null;
    poll("host b has reloaded its config", || {
        plan = a.yagura("evacuate --to b --dry-run --json").json();
        plan["destinations"][0]["free_bytes"] == 672 * MIB
    });
    assert_eq!(column(&plan, "action"), json!(["whole", "whole", "split"]));
    // Two replicas need the store on host a as well.
    crate::assert_contains(plan["warnings"].to_string(), "store a-store runs on this host");
    crate::assert_contains(plan["warnings"].to_string(), "leaves the pages of web on one machine");
    assert_eq!(a.yagura("vm list --json").json(), json!([]));

    step("the evacuation");
    let report =
        a.yagura("evacuate --to b --replicas 1 --downtime 2s --json").ok_within(3 * LONG_TIMEOUT);
    let report: Value = serde_json::from_str(&report).unwrap();
    assert_eq!(column(&report, "stores"), json!([[], [], ["b-store"]]));
    assert_eq!(report["remaining"], json!([]));
    let keep = NAMES.map(|name| b.show(name)["paging"]["keep_bytes"].take());
    assert_eq!(json!(keep), column(&plan, "keep_bytes"));
    for name in NAMES {
        assert_eq!(a.domain(name).state(), "");
        b.domain(name).sh("dd if=/root/data iflag=direct bs=1M status=none | cmp - /dev/shm/data");
    }
    crate::assert_contains(a.yagura("evacuate --to b").ok(), "no VM is running on this host");
}
