//! Random faults, while a guest that checks itself moves and pages with two replicas: daemons and stores are
//! killed, cables cut, bits flipped, stores put back to an older state, and disks hot-plugged.
//!
//! The seed fixes the faults and the pauses between them, but not where the migration has got to by then.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::thread::sleep;
use std::time::Duration;

use serde_json::Value;
use yagura_testkit::{Lab, Relay, Run, Running, eventually};

use crate::namespaces::Network;
use crate::workload::{audit, direct_disk};
use crate::{YAGURA, equipped, new_lab};

const HOSTS: [&str; 2] = ["a", "b"];
const NODES: [&str; 4] = ["a", "b", "s1", "s2"];

/// In each node's own namespace: a store behind its relay, and a QEMU's spare monitor.
const STORE: &str = "127.0.0.1:7472";
const MONITOR_PORT: u16 = 4444;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill { node: usize },
    Cut { node: usize },
    Flip { store: usize, in_answers: bool },
    OlderState { store: usize },
    HotPlug,
}

impl Fault {
    /// Any eight in a row from the first have each kind.
    fn eight(dice: &mut fastrand::Rng) -> [Self; 8] {
        let mut faults = [
            Self::Kill { node: dice.usize(..2) },
            Self::Kill { node: dice.usize(..4) },
            Self::Kill { node: dice.usize(..4) },
            Self::Cut { node: dice.usize(..4) },
            Self::Flip { store: dice.usize(..2), in_answers: true },
            Self::Flip { store: dice.usize(..2), in_answers: false },
            Self::OlderState { store: dice.usize(..2) },
            Self::HotPlug,
        ];
        dice.shuffle(&mut faults);
        faults
    }
}

struct World {
    relays: [Relay; 2],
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
            "--link serial --memory 256M --owner {} -- {} -monitor tcp:127.0.0.1:{MONITOR_PORT},server=on,wait=off \
             -blockdev driver=file,node-name=spare,read-only=on,locking=off,filename={}",
            std::process::id(),
            direct_disk(&lab),
            lab.scratch().join("disk").display()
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
        let relays =
            [2, 3].map(|node| networks[node].enter(|| Relay::at(&address(node), STORE.into())));
        let mut world = Self { relays, stores: [None, None], hub, networks, lab };
        (0..NODES.len()).for_each(|node| world.start(node));
        world
    }

    fn start(&mut self, node: usize) {
        let (lab, name) = (&self.lab, NODES[node]);
        if node < HOSTS.len() {
            self.networks[node].sh(lab, &format!("{YAGURA} lab start {name}")).ok();
            return;
        }
        let options =
            format!("--listen {STORE} --capacity 2G --dir {}", lab.store_dir(name).display());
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

    /// Flips a bit in each of the next few batches of pages. Returns in how many, after `length`.
    fn flip(&self, store: usize, in_answers: bool, length: Duration, seed: u64) -> u32 {
        let (flips, mut dice) = (Arc::new(AtomicU32::new(0)), fastrand::Rng::with_seed(seed));
        let its = flips.clone();
        self.relays[store].set_hook(move |frame| {
            if frame.is_answer == in_answers && !frame.bulk.is_empty() && its.load(SeqCst) < 4 {
                frame.bulk[dice.usize(..frame.bulk.len())] ^= 1 << dice.u8(..8);
                its.fetch_add(1, SeqCst);
            }
            true
        });
        sleep(length);
        self.relays[store].set_hook(|_| true);
        flips.load(SeqCst)
    }

    /// Waits until `vm show` says that each page has two good copies, and copies a store's files. A
    /// second loss before that would be more than two replicas can bear.
    fn back_up(&self, store: usize) {
        let show = format!("--host {} vm show web --json", HOSTS[self.settle()]);
        // Twice, since the count follows a finding by up to a second.
        for _ in 0..2 {
            sleep(Duration::from_millis(1200));
            eventually("each page has two copies", || {
                let paging = self.lab.yagura(&show).json()["paging"].take();
                paging.is_null() || paging["short_bytes"] == 0 && paging["unverified_bytes"] == 0
            });
        }
        self.copy_files(store, "rm -rf $backup; mkdir $backup; cp $store/* $backup; true");
    }

    fn copy_files(&self, store: usize, script: &str) {
        let mut shell = self.lab.command("sh");
        shell.env("store", self.lab.store_dir(NODES[2 + store]));
        shell.env("backup", self.lab.store_dir("backup")).args(["-c", script]).ok();
    }

    /// What a host's QEMU says to a command. It may have none, or one that is about to end.
    fn monitor(&self, host: usize, command: &str) -> String {
        let ask = || {
            let mut socket = TcpStream::connect(("127.0.0.1", MONITOR_PORT))?;
            let mut reader = BufReader::new(socket.try_clone()?);
            let mut answer = Vec::new();
            writeln!(socket, "{command}")?;
            while String::from_utf8_lossy(&answer).matches("(qemu)").count() < 2 {
                if reader.read_until(b')', &mut answer)? == 0 {
                    break;
                }
            }
            std::io::Result::Ok(String::from_utf8_lossy(&answer).into_owned())
        };
        self.networks[host].enter(ask).unwrap_or_default()
    }

    /// Adds a disk, has the guest read it, and removes it. Returns false if QEMU is too busy to add it.
    fn hot_plug(&self) -> bool {
        let Some(host) = self.runner() else { return false };
        self.monitor(host, "device_add virtio-blk-pci,id=added,drive=spare");
        let is_there = || self.monitor(host, "info pci").contains("added");
        if !is_there() {
            return false;
        }
        let read = "until [ -b /dev/vdb ]; do sleep 0.1; done
            for disk in vda vdb; do dd if=/dev/$disk iflag=direct bs=256k count=4 status=none | md5sum; done";
        let sums = self.lab.guest("web").sh(read).ok();
        assert_eq!(sums.lines().next(), sums.lines().nth(1));
        eventually("the disk is gone", || {
            self.monitor(host, "device_del added");
            sleep(Duration::from_millis(200));
            !is_there()
        });
        true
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
    let (mut kinds, mut flips, mut plugs) = (Vec::new(), [0; 2], 0);
    for fault in 1..=faults {
        if kinds.is_empty() {
            kinds.extend(Fault::eight(&mut dice));
        }
        let kind = kinds.pop().unwrap();
        let options =
            ["--keep 96M", "--keep 96M", "--keep 96M --random-eviction", ""][dice.usize(..4)];
        let [before, length] = [1000, 1500].map(|most| Duration::from_millis(dice.u64(..most)));
        if let Fault::OlderState { store } = kind {
            world.back_up(store);
        }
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
        eprintln!("seed {seed}, fault {fault}: {kind:?} for {length:?}");
        match kind {
            Fault::Kill { node } => {
                world.kill(node);
                sleep(length);
                world.start(node);
            }
            Fault::Cut { node } => {
                world.plug(node, "down");
                sleep(length);
                world.plug(node, "up");
            }
            Fault::Flip { store, in_answers } => {
                flips[usize::from(in_answers)] +=
                    world.flip(store, in_answers, length, dice.u64(..))
            }
            Fault::OlderState { store } => {
                world.kill(2 + store);
                world.copy_files(
                    store,
                    "cd $backup; for f in $(ls); do [ ! -e $store/$f ] || cp $f $store; done",
                );
                world.start(2 + store);
            }
            Fault::HotPlug => plugs += usize::from(world.hot_plug()),
        }
        if fault % 8 == 0 || fault == faults {
            let (host, vm) = (world.settle(), world.lab.guest("web"));
            moves += usize::from(std::mem::replace(&mut home, host) != host);
            (0..host).for_each(|_| vm.has_moved());
            audit(&vm);
        }
    }
    eprintln!(
        "{faults} faults: {moves} migrations went through, {flips:?} bits flipped in writes and in reads, {plugs} disks were plugged"
    );
    // Whether a single fault meets any traffic is up to chance.
    assert!(
        faults < 100 || flips.iter().all(|&count| count > 0) && plugs > 0,
        "a kind of fault never took effect"
    );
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
