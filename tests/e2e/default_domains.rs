//! Migration of domains that nobody has prepared for it: with private RAM, and with local disks.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::mpsc;

use serde_json::{Value, json};
use yagura_testkit::{Image, Lab, Libvirt, Relay, Run, TIMEOUT, Virsh, eventually};

use crate::migration::wait_for_page_ins;
use crate::switchover::{Stage, hook_at_stage_after};
use crate::workload::{MIB, as_u64, write_pattern_disk};
use crate::{assert_contains, new_lab, with_test_tools};

const DISKS: &str = "
    <disk type='file'><driver type='qcow2' cache='none'/><source file='/var/opt/top'/><target dev='vda'/></disk>
    <disk type='file'><driver type='raw'/><source file='/var/opt/more/raw'/><target dev='vdb'/></disk>";
const ALL_FILES: &str = "base more more/raw top";
const TWO_NODES: &str = "<numa><cell cpus='0' memory='192' unit='MiB'/><cell cpus='1' memory='128' unit='MiB'/></numa></cpu>";

struct Hosts<'a> {
    lab: &'a Lab,
    a: Libvirt,
    b: Libvirt,
    image: Image,
}

impl<'a> Hosts<'a> {
    fn new(lab: &'a Lab) -> Self {
        let image = Image::new(lab, &with_test_tools(""));
        let [a, b] = ["a", "b"].map(|host| Libvirt::for_host(lab, host, ""));
        Self { lab, a, b, image }
    }

    /// Starts a domain on host a that checks its memory, reads one disk and writes another.
    fn start(&self, edit: impl FnOnce(String) -> String) {
        write_pattern_disk(&self.a.storage.path("base"));
        let create = "qemu-img create -f qcow2 -F raw -b /var/opt/base top 64M; mkdir more; truncate -s 1G more/raw";
        self.a.storage.sh(create).ok();
        self.a.start("web", &edit(self.image.xml("web", "", DISKS)));
        self.a.domain("web").sh("client spend 64; client churn 48 5000
            client scribble /dev/vda 4 5000; client scribble /dev/vdb 8 5000");
    }

    /// Checks that one copy is left, with intact memory and current disks.
    #[track_caller]
    fn assert_runs_on(&self, host: &Libvirt) {
        let other = if std::ptr::eq(host, &self.a) { &self.b } else { &self.a };
        let journals =
            |host| fs::read_dir(self.lab.dir().join(host).join("moves")).unwrap().count();
        eventually("one copy is left, and runs", || {
            host.domain("web").state().starts_with("running")
                && other.domain("web").state().is_empty()
                && journals("a") + journals("b") == 0
        });
        let report = host.domain("web").sh("client audit");
        assert!(report.starts_with("0 "), "the workload found bad pages: {report}");
        assert!(!other.storage.path("top").exists(), "{}", other.storage.list());
    }

    /// The XML that decides how the domain's RAM is backed, now or at its next start.
    fn backing(&self, host: &Libvirt, option: &str) -> String {
        let xml = host.virsh(&format!("dumpxml web {option}")).ok();
        let tags = ["<source type=", "<access ", "<cell ", "<nosharepages", "<allocation "];
        xml.lines().filter(|line| tags.iter().any(|tag| line.contains(tag))).collect()
    }

    fn move_whole_split_and_back(&self, changes: &[&str]) {
        let (vm, before) = (self.lab.guest("web"), self.backing(&self.a, ""));
        let definition = self.backing(&self.a, "--inactive");
        vm.yagura("vm adopt web").ok();
        vm.yagura("watch start web --period 500ms --stall 60s").ok();
        let report = vm.migrate("--delete-old-disks");
        assert!(
            as_u64(&report["free_bytes"]) > 32 * MIB && report["changes"] == json!([]),
            "{report}"
        );
        self.assert_runs_on(&self.b);
        assert_eq!((&*self.a.storage.list(), &*self.b.storage.list()), ("base more", ALL_FILES));
        assert_eq!(self.backing(&self.b, ""), before);
        assert_contains(vm.yagura("ps web").ok(), "client churn");
        let watch = || vm.yagura("watch status web --json").json();
        eventually("the watch goes on", || watch()["state"] == "watching");

        let plan = vm.migrate_command("a", "--keep 80M --dry-run").json();
        assert_eq!(plan["changes"], json!(changes));
        assert_eq!(self.a.storage.list(), "base more");
        let report = vm.migrate("--keep 80M --protect selective --downtime 200ms");
        assert!(as_u64(&report["store_bytes"]) > 32 * MIB, "{report}");
        assert!(as_u64(&report["unsealed_bytes"]) > MIB, "{report}");
        assert_eq!(report["copied_disks"], json!(["/var/opt/more/raw", "/var/opt/top"]));
        wait_for_page_ins(&vm, 2000);
        self.assert_runs_on(&self.a);
        assert_eq!(self.backing(&self.a, "--inactive"), definition);

        // Its remote pages stay where they are.
        assert_eq!(vm.migrate("--keep 80M")["tracking"], "pager");
        assert_eq!(vm.migrate("")["store_bytes"], 0);
        self.assert_runs_on(&self.a);
        assert_eq!((self.backing(&self.a, ""), &watch()["total_findings"]), (before, &json!(0)));
    }
}

#[test]
fn default_domain_with_local_disks_moves_whole_is_split_and_comes_back() {
    let lab = new_lab();
    let hosts = Hosts::new(&lab);
    hosts.start(|xml| xml);
    let plan = lab.guest("web").migrate_command("b", "--dry-run").json();
    assert_eq!(plan["copied_disks"], json!(["/var/opt/base", "/var/opt/more/raw", "/var/opt/top"]));
    assert!((8 * MIB..32 * MIB).contains(&as_u64(&plan["disk_bytes"])), "{plan}");
    assert_eq!(hosts.b.storage.list(), "");

    hosts.move_whole_split_and_back(&["its RAM becomes a shared file"]);
    let allocated = |name| hosts.a.storage.path(name).metadata().unwrap().blocks() * 512;
    assert!(allocated("more/raw") <= 9 * MIB && allocated("top") <= 6 * MIB, "holes were filled");
    assert_contains(hosts.b.storage.list(), " top.migrated-");
}

#[test]
fn domain_keeps_an_edit_from_during_the_copy_and_does_without_a_base_image_that_differs() {
    let lab = new_lab();
    let hosts = Hosts::new(&lab);
    let chain = "<backingStore type='file'><format type='raw'/><source file='/var/opt/base'/></backingStore>";
    // As in a domain from virt-install, only the image itself names this disk's base.
    let second = "<disk type='file'><driver type='qcow2'/><source file='/var/opt/second'/><target dev='vdc'/></disk>";
    hosts.a.storage.sh("qemu-img create -u -f qcow2 -F raw -b /var/opt/base second 64M").ok();
    hosts.start(|xml| {
        xml.replace("<target dev='vda'/>", &format!("{chain}<target dev='vda'/>"))
            .replace("</devices>", &format!("{second}</devices>"))
    });
    hosts.b.storage.sh("echo other >base").ok();
    let unwritten =
        "for it in a c; do dd if=/dev/vd$it bs=1M skip=4 iflag=direct status=none; done | md5sum";
    let before = hosts.a.domain("web").sh(unwritten);

    let relay = Relay::to(lab.address("b"));
    let mut edits = ["desc web --config edited", "autostart web"].map(|it| hosts.a.virsh(it));
    // Only a disk's frames have no TLS records.
    let mut is_edited = false;
    relay.reconnect(move |frame| {
        if frame.tls.is_empty()
            && frame.bulk.len() > 16 << 10
            && !std::mem::replace(&mut is_edited, true)
        {
            edits.iter_mut().for_each(|edit| _ = edit.ok());
        }
        true
    });
    let report = lab.guest("web").migrate_via(&relay.address, "");
    assert_contains(report["changes"].to_string(), "/var/opt/top is copied with the data");
    hosts.assert_runs_on(&hosts.b);
    assert_eq!(hosts.b.domain("web").sh(unwritten), before);
    assert_eq!(fs::read_to_string(hosts.b.storage.path("base")).unwrap(), "other\n");
    for option in ["", "--inactive"] {
        assert!(!hosts.b.virsh(&format!("dumpxml web {option}")).ok().contains("/var/opt/base"));
    }
    assert_contains(hosts.b.virsh("desc web --config").ok(), "edited");
    assert_contains(hosts.b.virsh("list --autostart --name").ok(), "web");
}

#[test]
#[ignore = "the rest of a matrix; run by `cargo xtask test --all`"]
fn domain_with_two_numa_nodes_moves_whole_is_split_and_comes_back() {
    let lab = new_lab();
    let hosts = Hosts::new(&lab);
    hosts.start(|xml| xml.replace("</cpu>", TWO_NODES).replace("current='1'", ""));
    hosts.move_whole_split_and_back(&[
        "its RAM becomes a shared file",
        "its 2 NUMA nodes become one",
    ]);
}

#[test]
#[ignore = "the rest of a matrix; run by `cargo xtask test --all`"]
fn domain_with_a_preallocated_memfd_moves_whole_is_split_and_comes_back() {
    let lab = new_lab();
    let hosts = Hosts::new(&lab);
    let memfd = "<memoryBacking><source type='memfd'/><access mode='shared'/><allocation mode='immediate'/></memoryBacking><os>";
    hosts.start(|xml| xml.replace("<os>", memfd));
    hosts.move_whole_split_and_back(&[
        "its RAM becomes a shared file",
        "its RAM is neither locked nor preallocated",
    ]);
}

#[test]
#[ignore = "the rest of a matrix; run by `cargo xtask test --all`"]
fn private_ram_is_throttled_and_a_suspend_during_pre_copy_is_respected() {
    let lab = new_lab();
    let hosts = Hosts::new(&lab);
    hosts.start(|xml| xml);
    let vm = lab.guest("web");
    // With a second process, the emulator keeps flushing its TLB, and so sees the writes.
    hosts
        .a
        .domain("web")
        .sh("killall client; rm /tmp/churn; client churn 16 0; client spin switcher");
    let report = vm.migrate("--bandwidth 40M/s --downtime 100ms");
    assert!(report["throttle_percent"].as_f64() > Some(49.0), "{report}");
    assert!(as_u64(&report["rate"]) < 44 * MIB && report["tracking"] == "qemu", "{report}");
    hosts.assert_runs_on(&hosts.b);

    let (relay, mut suspend) = (Relay::to(lab.address("a")), hosts.b.virsh("suspend web"));
    // Suspending waits for the mirrored writes, so the relay must not wait for it.
    let (reached, has_reached) = mpsc::channel();
    relay.reconnect(hook_at_stage_after(2, Stage::Pages, move || reached.send(()).is_ok()));
    std::thread::scope(|scope| {
        scope.spawn(move || has_reached.recv_timeout(4 * TIMEOUT).map(|()| suspend.ok()));
        vm.migrate_via(&relay.address, "--bandwidth 20M/s");
    });
    assert_contains(hosts.a.domain("web").state(), "paused");
    hosts.a.virsh("resume web").ok();
    hosts.assert_runs_on(&hosts.a);
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Cancel,
    Cut,
    KillSource,
    KillDestination,
}

/// In the JSON of a job.
pub const RUNNING: &str = r#""state": "running""#;

pub const FAULTS: [Fault; 4] =
    [Fault::Cancel, Fault::Cut, Fault::KillSource, Fault::KillDestination];

/// Holds a migration at `stage` while `strike` runs, and then closes its connections. `start` gets
/// the migration going, and returns its job.
pub fn strike_at(
    relay: &Relay,
    (questions, stage): (i32, Stage),
    start: impl FnOnce() -> Value,
    strike: impl FnOnce(&Value),
) {
    let ((reached, has_reached), (struck, has_struck)) = (mpsc::channel(), mpsc::channel::<()>());
    let hold = move || reached.send(()).is_ok() && has_struck.recv().is_ok();
    relay.reconnect(hook_at_stage_after(questions, stage, hold));
    let job = start();
    has_reached.recv_timeout(4 * TIMEOUT).expect("the migration reaches the stage");
    strike(&job["id"]);
    drop(struck);
    eventually("the link is cut", || relay.is_cut());
    relay.reconnect(|_| true);
}

fn survive(cases: impl IntoIterator<Item = (Stage, Fault)>) {
    let lab = new_lab();
    let hosts = Hosts::new(&lab);
    hosts.start(|xml| xml);
    let vm = lab.guest("web");
    for (stage, fault) in cases {
        eprintln!("{fault:?} at {stage:?}");
        let [from, to] = if vm.host() == "a" { [&hosts.a, &hosts.b] } else { [&hosts.b, &hosts.a] };
        let _ = fs::remove_file(to.storage.path("base"));
        let (relay, before) = (Relay::to(lab.address(vm.other_host())), to.storage.list());
        let start = || vm.migrate_command(&relay.address, "--detach --delete-old-disks").json();
        let mut cancel = None;
        strike_at(&relay, (1, stage), start, |id| match fault {
            Fault::Cancel => {
                cancel = Some(vm.yagura(&format!("job cancel {id}")).start());
                eventually("the migration rolls back", || {
                    let jobs = vm.yagura("job list --json").json();
                    let phase = &jobs.as_array().unwrap().last().unwrap()["phase"];
                    phase == "rolling back" || phase == "cancelled"
                });
            }
            Fault::Cut => {}
            Fault::KillSource => lab.kill(vm.host()),
            Fault::KillDestination => lab.kill(vm.other_host()),
        });
        match fault {
            Fault::Cancel => assert_contains(cancel.unwrap().succeeds(), "was cancelled"),
            Fault::Cut => {}
            Fault::KillSource => from.start_host(&lab),
            Fault::KillDestination => to.start_host(&lab),
        }
        if matches!(stage, Stage::Decision | Stage::DestinationState) {
            vm.record_migration();
            hosts.assert_runs_on(to);
            assert_eq!(to.storage.list(), ALL_FILES);
        } else {
            hosts.assert_runs_on(from);
            eventually("nothing is left on the destination", || to.storage.list() == before);
            let nodes = r#"{"execute":"query-named-block-nodes"}"#;
            assert!(
                !from.virsh("qemu-monitor-command web").arg(nodes).ok().contains("yagura-mirror")
            );
        }
        eventually("the job has ended", || !vm.yagura("job list --json").ok().contains(RUNNING));
    }
}

#[test]
fn one_copy_runs_on_current_disks_after_each_kind_of_fault() {
    use {Fault::*, Stage::*};
    survive([
        (Image, KillDestination),
        (Disk, KillSource),
        (Pages, Cancel),
        (Ready, Cut),
        (Decision, KillDestination),
    ]);
}

#[test]
#[ignore = "the rest of a matrix; run by `cargo xtask test --all`"]
fn one_copy_runs_on_current_disks_after_any_fault_at_any_stage() {
    use Stage::*;
    let stages = [Image, Accepted, Disk, Devices, Pages, Ready, Decision, DestinationState];
    let cases = stages.into_iter().flat_map(|stage| FAULTS.map(|fault| (stage, fault)));
    survive(cases.filter(|case| !matches!(case, (Decision | DestinationState, Fault::Cancel))));
}

#[test]
#[ignore = "the rest of a matrix; run by `cargo xtask test --all`"]
fn disks_of_a_migration_in_doubt_cannot_be_started_from_until_it_is_rolled_back() {
    let lab = new_lab();
    let hosts = Hosts::new(&lab);
    hosts.start(|xml| xml);
    let relay = Relay::to(lab.address("b"));
    relay.reconnect(hook_at_stage_after(1, Stage::Decision, || false));
    let mut job = lab.guest("web").migrate_command(&relay.address, "--delete-old-disks").start();
    eventually("the disks are renamed", || hosts.a.storage.list().contains("top.migrated-"));
    lab.yagura("--host b vm resolve web --discard").ok();
    relay.reconnect(|_| true);
    assert_contains(job.fails(), "it stays on this host");
    hosts.assert_runs_on(&hosts.a);
    assert_eq!((&*hosts.a.storage.list(), &*hosts.b.storage.list()), (ALL_FILES, ""));
}
