//! Hosts with networks of their own, and a guest on a bridge.

use std::fs;
use std::os::fd::AsFd;
use std::process::Command;

use yagura_testkit::{Lab, Run, Running};

use crate::workload::{audit, number};
use crate::{YAGURA, assert_contains, equipped, new_lab};

/// A network namespace, which lasts as long as the process that made it.
pub struct Network(Running);

impl Network {
    pub fn new() -> Self {
        let mut holder = Command::new("unshare")
            .args(["--net", "sh", "-c", "ip link set lo up && echo up && cat"])
            .start();
        holder.expect("up");
        Self(holder)
    }

    pub fn pid(&self) -> u32 {
        self.0.pid()
    }

    /// Runs `work` in a thread inside it. Threads that it starts stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let namespace = fs::File::open(format!("/proc/{}/ns/net", self.pid())).unwrap();
        let inside = || {
            rustix::thread::move_into_link_name_space(namespace.as_fd(), None).unwrap();
            work()
        };
        std::thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }

    pub fn sh(&self, lab: &Lab, script: &str) -> Command {
        let mut command = lab.command("nsenter");
        command.args(["--net", "--target", &self.0.pid().to_string(), "sh", "-ec", script]);
        command
    }
}

#[test]
#[ignore = "takes a minute; run by `cargo xtask test --all`"]
fn a_tcp_connection_outlives_moves_between_network_namespaces() {
    let (lab, [hub, a, b]) = (new_lab(), [(); 3].map(|()| Network::new()));
    let bridge = |n| {
        format!(
            "ip link add br0 type bridge; ip addr add 10.9.0.{n}/24 dev br0; ip link set br0 up"
        )
    };
    hub.sh(&lab, &bridge(3)).ok();
    for (n, host) in [(1, &a), (2, &b)] {
        let cable = format!(
            "ip link add host{n} up master br0 type veth peer name eth0 netns {}",
            host.0.pid()
        );
        hub.sh(&lab, &cable).ok();
        let ports = "ip tuntap add tap0 mode tap; for port in eth0 tap0; do ip link set $port up master br0; done";
        host.sh(&lab, &format!("{}; {ports}", bridge(n))).ok();
    }

    let card = "-netdev tap,id=n,ifname=tap0,script=no,downscript=no -device virtio-net-pci,netdev=n,romfile=";
    let options = equipped(&format!("--link serial --owner {} -- {card}", std::process::id()));
    a.sh(&lab, &format!("{YAGURA} lab up web {options}")).ok();
    let vm = lab.guest("web");
    for (n, name, host) in [(1, "a", &a), (2, "b", &b)] {
        lab.kill(name);
        let file = lab.dir().join(name).join("daemon.toml");
        let config = fs::read_to_string(&file).unwrap().replacen(
            &lab.address(name),
            &format!("10.9.0.{n}:7471"),
            1,
        );
        fs::write(file, config).unwrap();
        host.sh(&lab, &format!("{YAGURA} lab start {name}")).ok();
    }
    let mut store = hub
        .sh(
            &lab,
            &format!(
                "exec {YAGURA} store serve --listen 10.9.0.3:7472 --capacity 1G --dir {} 2>&1",
                lab.store_dir("hub").display()
            ),
        )
        .start();
    store.expect("ready");

    vm.sh("ip addr add 10.9.0.10/24 dev eth0; ip link set eth0 up; client churn 128 2000").ok();
    vm.sh("nc -l -p 7 -e cat & until netstat -ltn | grep -q ':7 '; do sleep 0.1; done").ok();
    let mut connection = hub.sh(&lab, "exec busybox nc 10.9.0.10 7").start();
    let mut echoes = |word: &str| {
        connection.send(word);
        connection.expect(word);
    };
    echoes("before");
    let report = vm.migrate_by("10.9.0.2:7471", "--keep 25% --replicas 1 --store 10.9.0.3:7472");
    assert!(number(&report["store_bytes"]) > 0);
    echoes("split");
    audit(&vm);

    // A cable that is pulled says nothing, unlike a connection that is closed.
    let mut job = vm.migrating("10.9.0.1:7471", "--bandwidth 50M").start();
    yagura_testkit::eventually("it copies", || vm.yagura("job list").ok().contains("copying"));
    hub.sh(&lab, "ip link set host1 down").ok();
    assert_contains(job.fails(), "it does not answer");
    echoes("cut");
    hub.sh(&lab, "ip link set host1 up").ok();
    yagura_testkit::eventually("the other copy is dropped", || {
        lab.yagura("vm list --json").ok() == "[]\n"
    });

    vm.migrate_by("10.9.0.1:7471", "");
    echoes("whole");
    audit(&vm);
}
