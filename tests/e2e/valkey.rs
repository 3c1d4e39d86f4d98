//! A real Redis, and a real cluster of three, as stores.

use yagura_testkit::{Redis, Run, eventually};

use crate::migration::pages_in;
use crate::stores::{can_do_without, is_made_good, paging, paging_guest};
use crate::workload::{audit, number};
use crate::{assert_contains, new_lab};

#[test]
fn a_server_and_a_cluster_hold_a_guests_pages() {
    let lab = new_lab();
    let vm = paging_guest(&lab);
    let (single, secure) =
        Redis::start_with_tls(&lab, 7098, "--maxmemory 1gb --maxmemory-policy allkeys-lru");
    let nodes = [7101, 7102, 7103].map(|port| Redis::start(&lab, port, "--cluster-enabled yes"));
    nodes[0].ask(&format!(
        "--cluster create {} --cluster-yes",
        nodes.each_ref().map(Redis::place).join(" ")
    ));
    eventually("the cluster is up", || {
        nodes.iter().all(|node| node.ask("cluster info").contains("state:ok"))
    });

    let refusal = |store: &str| vm.migrating("b", &format!("--keep 64M --store {store}")).fails();
    assert_contains(refusal(&single.address()), "allkeys-lru");
    single.ask("config set maxmemory-policy noeviction");
    assert_contains(refusal(&format!("redis://:wrong@{}", single.place())), "WRONGPASS");
    assert_contains(refusal(&format!("redis://:a/b@{}", single.place())), "%2F");
    assert_contains(refusal(secure.split('&').next().unwrap()), "UnknownIssuer");
    nodes[2].ask("config set maxmemory-policy allkeys-random");
    assert_contains(refusal(&nodes[0].address()), "allkeys-random");
    nodes[2].ask("config set maxmemory-policy volatile-lru");

    vm.migrate(&format!("--keep 64M --store {secure} --store {}", nodes[0].address()));
    pages_in(&vm, 2000);
    assert!(nodes.iter().all(|node| node.ask("dbsize") != "0\n"));
    // As after a failover to a replica that had nothing. Then the other is all that there is.
    let names = [secure.split('?').next().unwrap().into(), format!("redis://{}", nodes[0].place())];
    for (lost, other) in [&nodes[1], &single].into_iter().zip(&names) {
        lost.ask("flushall");
        audit(&vm);
        eventually("it is filled again", || lost.ask("dbsize") != "0\n");
        pages_in(&vm, 500);
        can_do_without(&vm, other);
    }

    // It restarts from an older snapshot while the guest is idle, and later the other is lost.
    can_do_without(&vm, &names[0]);
    single.ask("save");
    pages_in(&vm, 2000);
    vm.sh("killall -STOP client").ok();
    let bad_copies = number(&paging(&vm)["bad_copies"]);
    drop(single);
    let (single, _) = Redis::start_with_tls(&lab, 7098, "");
    is_made_good(&vm, bad_copies);
    nodes.iter().for_each(|node| _ = node.ask("flushall"));
    vm.sh("killall -CONT client").ok();
    audit(&vm);

    let logs = ["a", "b"]
        .map(|host| std::fs::read_to_string(lab.dir().join(host).join("daemon.log")).unwrap());
    let shown = ["store list", "job list --json", "vm show web"].map(|line| vm.yagura(line).ok());
    assert!(!(logs.concat() + &shown.concat()).contains(Redis::PASSWORD));
    vm.yagura("unsplit web").ok();
    audit(&vm);
    eventually("all are empty", || {
        nodes.iter().chain([&single]).all(|server| server.ask("dbsize") == "0\n")
    });
}
