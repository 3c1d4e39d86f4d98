//! Hosts with networks of their own, and a guest on a bridge.

use std::fs;
use std::os::fd::AsFd;
use std::process::Command;

use yagura_testkit::{Lab, Run, Running};

use crate::workload::{as_u64, verify_workload};
use crate::{YAGURA, assert_contains, new_lab, with_test_tools};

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

    /// Runs `work` in a thread inside the namespace. Threads that `work` starts stay there.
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
fn tcp_connection_survives_migration_between_network_namespaces() {
    let (lab, [hub, a, b]) = (new_lab(), [(); 3].map(|()| Network::new()));
    let bridge = |n| {
        format!(
            "ip link add br0 type bridge; ip addr add 10.9.0.{n}/24 dev br0; ip link set br0 up"
        )
    };
    hub.sh(&lab, &bridge(3)).ok();
    for (n, host) in [(1, &a), (2, &b)] {
        let add_veth = format!(
            "ip link add host{n} up master br0 type veth peer name eth0 netns {}",
            host.0.pid()
        );
        hub.sh(&lab, &add_veth).ok();
        let ports = "ip tuntap add tap0 mode tap; for port in eth0 tap0; do ip link set $port up master br0; done";
        host.sh(&lab, &format!("{}; {ports}", bridge(n))).ok();
    }

    let nic = "-netdev tap,id=n,ifname=tap0,script=no,downscript=no -device virtio-net-pci,netdev=n,romfile=";
    let options =
        with_test_tools(&format!("--link serial --owner {} -- {nic}", std::process::id()));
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
    let mut assert_echoes = |word: &str| {
        connection.send(word);
        connection.expect(word);
    };
    assert_echoes("before");
    let report = vm.migrate_via("10.9.0.2:7471", "--keep 25% --replicas 1 --store 10.9.0.3:7472");
    assert!(as_u64(&report["store_bytes"]) > 0);
    assert_echoes("split");
    verify_workload(&vm);

    // Unlike a closed connection, a link that goes down gives the peer no notice.
    let mut job = vm.migrate_command("10.9.0.1:7471", "--bandwidth 50M").start();
    yagura_testkit::eventually("the migration is copying", || {
        vm.yagura("job list").ok().contains("copying")
    });
    hub.sh(&lab, "ip link set host1 down").ok();
    assert_contains(job.fails(), "the connection timed out");
    assert_echoes("cut");
    hub.sh(&lab, "ip link set host1 up").ok();
    yagura_testkit::eventually("the other copy is dropped", || {
        lab.yagura("vm list --json").ok() == "[]\n"
    });

    vm.migrate_via("10.9.0.1:7471", "");
    assert_echoes("whole");
    verify_workload(&vm);
}
