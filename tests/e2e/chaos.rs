//! Kills daemons and stores and cuts their cables at random, while a guest that checks itself moves and pages.
//!
//! The seed fixes the faults and the pauses between them, but not where the migration has got to by then.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use serde_json::Value;
use yagura_testkit::{Lab, Run, Running, eventually};

use crate::namespaces::Network;
use crate::workload::{audit, direct_disk};
use crate::{YAGURA, equipped, new_lab};

const HOSTS: [&str; 2] = ["a", "b"];
const NODES: [&str; 4] = ["a", "b", "s1", "s2"];

struct World {
    stores: [Option<Running>; 2],
    hub: Network,
    networks: [Network; 4],
    lab: Lab,
}

fn address(node: usize) -> String {
    format!("10.9.0.{}:7471", node + 1)
}

impl World {
    /// Each node is in a network namespace of its own, with a cable to a hub.
    fn new() -> Self {
        let (lab, hub, networks) = (new_lab(), Network::new(), [(); 4].map(|()| Network::new()));
        hub.sh(&lab, "ip link add br0 up type bridge").ok();
        for (node, network) in networks.iter().enumerate() {
            hub.sh(
                &lab,
                &format!(
                    "ip link add cable{node} up master br0 type veth peer name eth0 netns {}",
                    network.pid()
                ),
            )
            .ok();
            network
                .sh(
                    &lab,
                    &format!("ip addr add 10.9.0.{}/24 dev eth0; ip link set eth0 up", node + 1),
                )
                .ok();
        }
        let options = format!(
            "--link serial --memory 256M --owner {} -- {}",
            std::process::id(),
            direct_disk(&lab)
        );
        networks[0].sh(&lab, &format!("{YAGURA} lab up web {}", equipped(&options))).ok();
        let loopback = NODES.map(|name| lab.address(name));
        NODES.iter().for_each(|name| lab.kill(name));
        for host in HOSTS {
            let file = lab.dir().join(host).join("daemon.toml");
            let moved =
                |config: String, (node, old): (usize, &String)| config.replace(old, &address(node));
            fs::write(
                &file,
                loopback.iter().enumerate().fold(fs::read_to_string(&file).unwrap(), moved),
            )
            .unwrap();
        }
        let mut world = Self { stores: [None, None], hub, networks, lab };
        (0..NODES.len()).for_each(|node| world.start(node));
        world
    }

    fn start(&mut self, node: usize) {
        let (lab, name) = (&self.lab, NODES[node]);
        if node < HOSTS.len() {
            self.networks[node].sh(lab, &format!("{YAGURA} lab start {name}")).ok();
            return;
        }
        let options = format!(
            "--listen {} --capacity 2G --dir {}",
            address(node),
            lab.store_dir(name).display()
        );
        let mut store = self.networks[node]
            .sh(lab, &format!("exec {YAGURA} store serve {options} 2>&1"))
            .start();
        store.expect("ready");
        self.stores[node - HOSTS.len()] = Some(store);
    }

    fn kill(&mut self, node: usize) {
        match node.checked_sub(HOSTS.len()) {
            Some(store) => self.stores[store] = None,
            None => self.lab.kill(NODES[node]),
        }
    }

    fn plug(&self, node: usize, how: &str) {
        self.hub.sh(&self.lab, &format!("ip link set cable{node} {how}")).ok();
    }

    fn state(&self, host: usize) -> Value {
        self.lab.yagura(&format!("--host {} vm list --json", HOSTS[host])).json()[0]["state"]
            .clone()
    }

    /// The host on which it runs, if any.
    #[track_caller]
    fn runner(&self) -> Option<usize> {
        // The first again, since it may have moved between two looks.
        let runs = [0, 1, 0].map(|host| self.state(host) == "running");
        assert_ne!(runs, [true; 3], "two copies run");
        runs.iter().position(|&runs| runs).map(|look| look % 2)
    }

    fn files(&self, folder: impl AsRef<std::path::Path>) -> usize {
        fs::read_dir(self.lab.dir().join(folder)).unwrap().count()
    }

    /// Returns the host of the one copy, once nothing is under way.
    fn settle(&self) -> usize {
        let is_busy = |host| {
            self.lab
                .yagura(&format!("--host {host} job list --json"))
                .ok()
                .contains(r#""state": "running""#)
        };
        let mut home = None;
        eventually("one copy is left, and runs", || {
            let is_quiet =
                HOSTS.iter().all(|host| !is_busy(host) && self.files(format!("{host}/moves")) == 0);
            home = self.runner().filter(|&host| is_quiet && self.state(1 - host).is_null());
            home.is_some()
        });
        home.unwrap()
    }
}

#[test]
fn nothing_is_lost_or_doubled_or_left_behind() {
    let setting = |name, usual| std::env::var(name).map_or(usual, |number| number.parse().unwrap());
    let (seed, faults) = (setting("YAGURA_CHAOS_SEED", 1), setting("YAGURA_CHAOS_FAULTS", 16));
    let (mut dice, mut world, mut moves, mut home) =
        (fastrand::Rng::with_seed(seed), World::new(), 0, 0);
    world.lab.guest("web").sh("client churn 64 3000 /dev/vda").ok();
    for fault in 1..=faults {
        let (options, node, is_cut) = (
            ["--keep 96M", "--keep 96M --replicas 1", "--keep 96M --random-eviction", ""]
                [dice.usize(..4)],
            dice.usize(..4),
            dice.u8(..3) == 0,
        );
        let [before, length] = [1000, 1500].map(|most| Duration::from_millis(dice.u64(..most)));
        if let Some(host) = world.runner() {
            moves += usize::from(std::mem::replace(&mut home, host) != host);
            // Refused while the last is not settled.
            let line = format!(
                "--host {} migrate web --to {} --detach {options}",
                HOSTS[host],
                HOSTS[1 - host]
            );
            world.lab.yagura(&line).start().finish();
        }
        sleep(before);
        eprintln!(
            "seed {seed}, fault {fault}: {} is {} for {length:?}",
            NODES[node],
            if is_cut { "cut off" } else { "dead" }
        );
        if is_cut {
            world.plug(node, "down")
        } else {
            world.kill(node)
        }
        sleep(length);
        if is_cut {
            world.plug(node, "up")
        } else {
            world.start(node)
        }
        if fault % 8 == 0 || fault == faults {
            let (host, vm) = (world.settle(), world.lab.guest("web"));
            moves += usize::from(std::mem::replace(&mut home, host) != host);
            (0..host).for_each(|_| vm.has_moved());
            audit(&vm);
        }
    }
    eprintln!("{faults} faults, and {moves} moves that went through");
    assert!(
        moves as u64 >= faults.div_ceil(16),
        "too few migrations went through to test anything"
    );

    world.lab.yagura(&format!("--host {} vm stop web --force", HOSTS[world.settle()])).ok();
    let folders = NODES.map(|name| world.lab.store_dir(name)).into_iter();
    let folders: Vec<_> = folders
        .chain(
            HOSTS
                .iter()
                .flat_map(|host| ["vms", "moves"].map(|folder| format!("{host}/{folder}").into())),
        )
        .collect();
    eventually("no file and no page is left", || {
        folders.iter().all(|folder| world.files(folder) == 0)
    });
    let is_its_qemu =
        |line: String| line.starts_with("qemu") && line.contains(world.lab.dir().to_str().unwrap());
    let processes = fs::read_dir("/proc").unwrap().flatten();
    assert!(
        !processes
            .filter_map(|process| fs::read_to_string(process.path().join("cmdline")).ok())
            .any(is_its_qemu)
    );
}
