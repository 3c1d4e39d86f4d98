//! Injects random faults while a self-checking guest migrates and pages with two replicas: daemons
//! and stores are killed, links go down, bits are flipped, stores are rolled back to an older
//! state, and disks are hot-plugged.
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
use crate::workload::{direct_io_disk, verify_workload};
use crate::{YAGURA, new_lab, with_test_tools};

const HOSTS: [&str; 2] = ["a", "b"];
const NODES: [&str; 4] = ["a", "b", "s1", "s2"];

/// In each node's own namespace: the store's address behind its relay, and QEMU's spare monitor.
const STORE: &str = "127.0.0.1:7472";
const MONITOR_PORT: u16 = 4444;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill { node: usize },
    LinkDown { node: usize },
    FlipBits { store: usize, in_responses: bool },
    RollBack { store: usize },
    HotPlug,
}

impl Fault {
    /// Returns eight faults in random order, with at least one of each kind.
    fn shuffled_batch(rng: &mut fastrand::Rng) -> [Self; 8] {
        let mut faults = [
            Self::Kill { node: rng.usize(..2) },
            Self::Kill { node: rng.usize(..4) },
            Self::Kill { node: rng.usize(..4) },
            Self::LinkDown { node: rng.usize(..4) },
            Self::FlipBits { store: rng.usize(..2), in_responses: true },
            Self::FlipBits { store: rng.usize(..2), in_responses: false },
            Self::RollBack { store: rng.usize(..2) },
            Self::HotPlug,
        ];
        rng.shuffle(&mut faults);
        faults
    }
}

struct Cluster {
    relays: [Relay; 2],
    stores: [Option<Running>; 2],
    bridge: Network,
    networks: [Network; 4],
    lab: Lab,
}

fn address(node: usize) -> String {
    format!("10.9.0.{}:7471", node + 1)
}

impl Cluster {
    /// Each node has its own network namespace, with a veth link to a bridge.
    fn new() -> Self {
        let (lab, bridge, networks) = (new_lab(), Network::new(), [(); 4].map(|()| Network::new()));
        bridge.sh(&lab, "ip link add br0 up type bridge").ok();
        for (node, network) in networks.iter().enumerate() {
            bridge
                .sh(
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
            direct_io_disk(&lab),
            lab.scratch().join("disk").display()
        );
        networks[0].sh(&lab, &format!("{YAGURA} lab up web {}", with_test_tools(&options))).ok();
        let loopback = NODES.map(|name| lab.address(name));
        NODES.iter().for_each(|name| lab.kill(name));
        for host in HOSTS {
            let file = lab.dir().join(host).join("daemon.toml");
            let replace_address =
                |config: String, (node, old): (usize, &String)| config.replace(old, &address(node));
            fs::write(
                &file,
                loopback
                    .iter()
                    .enumerate()
                    .fold(fs::read_to_string(&file).unwrap(), replace_address),
            )
            .unwrap();
        }
        let relays =
            [2, 3].map(|node| networks[node].enter(|| Relay::at(&address(node), STORE.into())));
        let mut cluster = Self { relays, stores: [None, None], bridge, networks, lab };
        (0..NODES.len()).for_each(|node| cluster.start(node));
        cluster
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

    fn set_link(&self, node: usize, how: &str) {
        self.bridge.sh(&self.lab, &format!("ip link set cable{node} {how}")).ok();
    }

    /// Flips a bit in each of the next few batches of pages. Waits for `length`, and returns the
    /// number of flips.
    fn flip_bits(&self, store: usize, in_responses: bool, length: Duration, seed: u64) -> u32 {
        let (flips, mut rng) = (Arc::new(AtomicU32::new(0)), fastrand::Rng::with_seed(seed));
        let hook_flips = flips.clone();
        self.relays[store].set_hook(move |frame| {
            if frame.is_response == in_responses
                && !frame.bulk.is_empty()
                && hook_flips.load(SeqCst) < 4
            {
                frame.bulk[rng.usize(..frame.bulk.len())] ^= 1 << rng.u8(..8);
                hook_flips.fetch_add(1, SeqCst);
            }
            true
        });
        sleep(length);
        self.relays[store].set_hook(|_| true);
        flips.load(SeqCst)
    }

    /// Waits until `vm show` reports two good replicas of each page, then backs up a store's files.
    /// Two replicas cannot survive a second loss before that.
    fn back_up(&self, store: usize) {
        let show = format!("--host {} vm show web --json", HOSTS[self.wait_until_settled()]);
        // Check twice, since the counts lag up to a second behind the detection of a bad replica.
        for _ in 0..2 {
            sleep(Duration::from_millis(1200));
            eventually("each page has two replicas", || {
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

    /// Returns the output of a monitor command on a host. The host may have no QEMU, or one that is
    /// about to exit.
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
        let Some(host) = self.running_host() else { return false };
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

    /// The host on which the VM runs, if any.
    #[track_caller]
    fn running_host(&self) -> Option<usize> {
        // Query the first host again, since the VM may migrate between two queries.
        let runs = [0, 1, 0].map(|host| self.state(host) == "running");
        assert_ne!(runs, [true; 3], "two copies run");
        runs.iter().position(|&runs| runs).map(|look| look % 2)
    }

    fn count_files(&self, folder: impl AsRef<std::path::Path>) -> usize {
        fs::read_dir(self.lab.dir().join(folder)).unwrap().count()
    }

    /// Waits until no migration is in progress and one copy of the VM is left. Returns its host.
    fn wait_until_settled(&self) -> usize {
        let is_busy = |host| {
            self.lab
                .yagura(&format!("--host {host} job list --json"))
                .ok()
                .contains(r#""state": "running""#)
        };
        let mut current_host = None;
        eventually("one copy is left, and runs", || {
            let is_quiet = HOSTS
                .iter()
                .all(|host| !is_busy(host) && self.count_files(format!("{host}/moves")) == 0);
            current_host =
                self.running_host().filter(|&host| is_quiet && self.state(1 - host).is_null());
            current_host.is_some()
        });
        current_host.unwrap()
    }
}

#[test]
fn random_faults_lose_no_data_duplicate_no_vm_and_leak_nothing() {
    let setting =
        |name, default| std::env::var(name).map_or(default, |number| number.parse().unwrap());
    let (seed, faults) = (setting("YAGURA_CHAOS_SEED", 1), setting("YAGURA_CHAOS_FAULTS", 16));
    let (mut rng, mut cluster, mut migrations, mut current_host) =
        (fastrand::Rng::with_seed(seed), Cluster::new(), 0, 0);
    cluster.lab.guest("web").sh("client churn 64 3000 /dev/vda").ok();
    let (mut kinds, mut flips, mut plugs) = (Vec::new(), [0; 2], 0);
    for fault in 1..=faults {
        if kinds.is_empty() {
            kinds.extend(Fault::shuffled_batch(&mut rng));
        }
        let kind = kinds.pop().unwrap();
        let options =
            ["--keep 96M", "--keep 96M", "--keep 96M --random-eviction", ""][rng.usize(..4)];
        let [before, length] = [1000, 1500].map(|most| Duration::from_millis(rng.u64(..most)));
        if let Fault::RollBack { store } = kind {
            cluster.back_up(store);
        }
        if let Some(host) = cluster.running_host() {
            migrations += usize::from(std::mem::replace(&mut current_host, host) != host);
            // This is refused while the previous migration is unresolved.
            let line = format!(
                "--host {} migrate web --to {} --detach {options}",
                HOSTS[host],
                HOSTS[1 - host]
            );
            cluster.lab.yagura(&line).start().finish();
        }
        sleep(before);
        eprintln!("seed {seed}, fault {fault}: {kind:?} for {length:?}");
        match kind {
            Fault::Kill { node } => {
                cluster.kill(node);
                sleep(length);
                cluster.start(node);
            }
            Fault::LinkDown { node } => {
                cluster.set_link(node, "down");
                sleep(length);
                cluster.set_link(node, "up");
            }
            Fault::FlipBits { store, in_responses } => {
                flips[usize::from(in_responses)] +=
                    cluster.flip_bits(store, in_responses, length, rng.u64(..))
            }
            Fault::RollBack { store } => {
                cluster.kill(2 + store);
                cluster.copy_files(
                    store,
                    "cd $backup; for f in $(ls); do [ ! -e $store/$f ] || cp $f $store; done",
                );
                cluster.start(2 + store);
            }
            Fault::HotPlug => plugs += usize::from(cluster.hot_plug()),
        }
        if fault % 8 == 0 || fault == faults {
            let (host, vm) = (cluster.wait_until_settled(), cluster.lab.guest("web"));
            migrations += usize::from(std::mem::replace(&mut current_host, host) != host);
            (0..host).for_each(|_| vm.record_migration());
            verify_workload(&vm);
        }
    }
    eprintln!(
        "{faults} faults: {migrations} migrations went through, {flips:?} bits flipped in writes and in reads, {plugs} disks were plugged"
    );
    // Whether a single fault meets any traffic is up to chance.
    assert!(
        faults < 100 || flips.iter().all(|&count| count > 0) && plugs > 0,
        "a kind of fault never took effect"
    );
    assert!(
        migrations as u64 >= faults.div_ceil(16),
        "too few migrations went through to test anything"
    );

    cluster
        .lab
        .yagura(&format!("--host {} vm stop web --force", HOSTS[cluster.wait_until_settled()]))
        .ok();
    let folders = NODES.map(|name| cluster.lab.store_dir(name)).into_iter();
    let folders: Vec<_> = folders
        .chain(
            HOSTS
                .iter()
                .flat_map(|host| ["vms", "moves"].map(|folder| format!("{host}/{folder}").into())),
        )
        .collect();
    eventually("no file and no page is left", || {
        folders.iter().all(|folder| cluster.count_files(folder) == 0)
    });
    let is_lab_qemu = |line: String| {
        line.starts_with("qemu") && line.contains(cluster.lab.dir().to_str().unwrap())
    };
    let processes = fs::read_dir("/proc").unwrap().flatten();
    assert!(
        !processes
            .filter_map(|process| fs::read_to_string(process.path().join("cmdline")).ok())
            .any(is_lab_qemu)
    );
}
