//! A real Redis, and a real cluster of three, as stores.

use yagura_testkit::{Redis, Run, eventually, kill_all};

use crate::migration::wait_for_page_ins;
use crate::stores::{boot_paging_guest, paging, wait_for_re_replication, wait_until_redundant};
use crate::workload::{as_u64, verify_workload};
use crate::{assert_contains, new_lab};

#[test]
fn redis_server_and_cluster_work_as_page_stores() {
    let lab = new_lab();
    let vm = boot_paging_guest(&lab);
    let (single, secure) =
        Redis::start_with_tls(&lab, 7098, "--maxmemory 1gb --maxmemory-policy allkeys-lru");
    let nodes = [7101, 7102, 7103].map(|port| Redis::start(&lab, port, "--cluster-enabled yes"));
    nodes[0].cli(&format!(
        "--cluster create {} --cluster-yes",
        nodes.each_ref().map(Redis::host_and_port).join(" ")
    ));
    eventually("the cluster is up", || {
        nodes.iter().all(|node| node.cli("cluster info").contains("state:ok"))
    });

    let migrate_error =
        |store: &str| vm.migrate_command("b", &format!("--keep 64M --store {store}")).fails();
    assert_contains(migrate_error(&single.address()), "allkeys-lru");
    single.cli("config set maxmemory-policy noeviction");
    assert_contains(
        migrate_error(&format!("redis://:wrong@{}", single.host_and_port())),
        "WRONGPASS",
    );
    assert_contains(migrate_error(&format!("redis://:a/b@{}", single.host_and_port())), "%2F");
    assert_contains(migrate_error(secure.split('&').next().unwrap()), "UnknownIssuer");
    nodes[2].cli("config set maxmemory-policy allkeys-random");
    assert_contains(migrate_error(&nodes[0].address()), "allkeys-random");
    nodes[2].cli("config set maxmemory-policy volatile-lru");

    vm.migrate(&format!("--keep 64M --store {secure} --store {}", nodes[0].address()));
    wait_for_page_ins(&vm, 2000);
    assert!(nodes.iter().all(|node| node.cli("dbsize") != "0\n"));
    // As after a failover to an empty Redis replica. The other store then has the only replicas.
    let names =
        [secure.split('?').next().unwrap().into(), format!("redis://{}", nodes[0].host_and_port())];
    for (lost, other) in [&nodes[1], &single].into_iter().zip(&names) {
        lost.cli("flushall");
        verify_workload(&vm);
        eventually("the store is filled again", || lost.cli("dbsize") != "0\n");
        wait_for_page_ins(&vm, 500);
        wait_until_redundant(&vm, other);
    }

    // The server restarts from an older snapshot while the guest is idle, and later the cluster
    // loses its data.
    wait_until_redundant(&vm, &names[0]);
    single.cli("save");
    wait_for_page_ins(&vm, 2000);
    vm.sh(&kill_all("STOP", "client")).ok();
    let bad_copies = as_u64(&paging(&vm)["bad_copies"]);
    drop(single);
    let (single, _) = Redis::start_with_tls(&lab, 7098, "");
    wait_for_re_replication(&vm, bad_copies);
    nodes.iter().for_each(|node| _ = node.cli("flushall"));
    vm.sh(&kill_all("CONT", "client")).ok();
    verify_workload(&vm);

    let logs = ["a", "b"]
        .map(|host| std::fs::read_to_string(lab.dir().join(host).join("daemon.log")).unwrap());
    let shown = ["store list", "job list --json", "vm show web"].map(|line| vm.yagura(line).ok());
    assert!(!(logs.concat() + &shown.concat()).contains(Redis::PASSWORD));
    vm.yagura("unsplit web").ok();
    verify_workload(&vm);
    eventually("all are empty", || {
        nodes.iter().chain([&single]).all(|server| server.cli("dbsize") == "0\n")
    });
}
