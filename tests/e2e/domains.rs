//! libvirt domains that move: by our hand, and by libvirt's own.

use std::fs;
use std::process::Command;
use std::time::Duration;

use yagura_testkit::{Domain, Image, Lab, Libvirt, Mode, Relay, Run, Virsh, eventually};

use crate::adoption::{job_moves, lack};
use crate::migration::pages_in;
use crate::reused_pages::{POISON, StoppedTool};
use crate::switchover::{Stage, at};
use crate::workload::{MIB, direct_disk, number};
use crate::{assert_contains, client, equipped, new_lab};

const SHARED: &str = "<memoryBacking><source type='file'/><access mode='shared'/></memoryBacking>";

/// The workload checks its memory and what it reads from the first disk; this also writes to the second.
#[track_caller]
fn audit(domain: &Domain) {
    let direct = "bs=64k count=16 status=none";
    let read = format!("dd if=/dev/vdb iflag=direct {direct}");
    let write = format!(
        "head -c 1m /dev/urandom | tee /tmp/written | dd of=/dev/vdb iflag=fullblock oflag=direct {direct}"
    );
    let report = domain.sh(&format!(
        "set -e; [ ! -e /tmp/written ] || {read} | cmp - /tmp/written; {write}; client audit"
    ));
    assert!(report.starts_with("0 "), "the workload found bad pages: {report}");
}

fn busy_domain(lab: &Lab, config_of_b: &str) -> ([Libvirt; 2], Image) {
    busy_domain_with(lab, config_of_b, "")
}

fn busy_domain_with(lab: &Lab, config_of_b: &str, append: &'static str) -> ([Libvirt; 2], Image) {
    let mut image = Image::new(lab, &equipped(""));
    image.append = append;
    let hosts = [Libvirt::for_host(lab, "a", ""), Libvirt::for_host(lab, "b", config_of_b)];
    direct_disk(lab);
    let disk = |name: &str| {
        let path = image.path(name);
        Command::new("qemu-img")
            .args(["convert", "-O", "qcow2"])
            .arg(lab.scratch().join("disk"))
            .arg(&path)
            .ok();
        image.share(name);
        format!(
            "<disk type='file'><driver type='qcow2' cache='none'/><source file='{path}'/><target dev='{name}'/></disk>"
        )
    };
    hosts[0].start("web", &image.xml("web", SHARED, &["vda", "vdb"].map(disk).concat()));
    hosts[0].domain("web").sh("client churn 64 3000 /dev/vda");
    audit(&hosts[0].domain("web"));
    lab.yagura("vm adopt web --proxy").ok();
    (hosts, image)
}

fn is_ready(lab: &Lab, host: &str) -> bool {
    let vm = &lab.yagura(&format!("--host {host} vm list --json")).json()[0];
    vm["state"] == "running" && vm["detail"].is_null() && vm["proxy"]["connected"] == true
}

/// It runs on host a alone, and neither host has a move left to settle.
fn assert_stays(lab: &Lab, a: &Libvirt, b: &Libvirt) {
    eventually("one copy is left, and runs", || {
        is_ready(lab, "a") && b.domain("web").state().is_empty()
    });
    audit(&a.domain("web"));
    let notes = |host| fs::read_dir(lab.dir().join(host).join("moves")).unwrap().count();
    eventually("all is settled", || notes("a") + notes("b") == 0);
}

fn save_and_restore(lab: &Lab, host: &str, libvirt: &Libvirt, image: &Image) {
    let file = image.path("saved");
    libvirt.virsh(&format!("save web {file}")).ok();
    assert!(fs::metadata(&file).unwrap().len() > 64 * MIB, "its memory was left out");
    libvirt.virsh(&format!("restore {file}")).ok();
    audit(&libvirt.domain("web"));
    eventually("it is adopted again", || is_ready(lab, host));
}

#[test]
#[ignore = "the main job does the same on KVM; run by `cargo xtask test --all`"]
fn a_domain_is_split_to_another_libvirt_and_brought_back_whole() {
    let lab = new_lab();
    let ([a, b], image) = busy_domain(&lab, "");
    let vm = lab.guest("web");
    assert_eq!(lack(&lab, "web", "split"), "");
    assert!(number(&vm.migrating("b", "--keep 80M --dry-run").json()["store_bytes"]) > 0);
    assert_stays(&lab, &a, &b);

    let report = vm.migrate("--keep 80M");
    assert!(number(&report["store_bytes"]) > 32 * MIB, "{report}");
    assert_eq!(a.domain("web").state(), "");
    assert_contains(
        b.virsh("dominfo web").ok().split_whitespace().collect::<String>(),
        "Persistent:yes",
    );
    pages_in(&vm, 5000);
    audit(&b.domain("web"));
    vm.bpf(Mode::Mapped, &client("maps")).ok();
    assert_contains(vm.yagura("vm forget web").fails(), "it is split");
    lab.kill("b");
    lab.yagura("lab start b").ok();
    pages_in(&vm, 2000);

    assert_eq!(vm.migrate("")["store_bytes"], 0);
    assert_eq!(b.domain("web").state(), "");
    audit(&a.domain("web"));
    save_and_restore(&lab, "a", &a, &image);

    // A suspended one arrives so, and a save of a split one has its remote pages.
    a.virsh("suspend web").ok();
    vm.migrate("--keep 80M");
    assert_contains(b.domain("web").state(), "paused");
    b.virsh("resume web").ok();
    pages_in(&vm, 1000);
    save_and_restore(&lab, "b", &b, &image);
    eventually("its pages are freed", || fs::read_dir(lab.store_dir("s1")).unwrap().count() == 0);
}

#[test]
#[ignore = "the rest of a matrix; run by `cargo xtask test --all`"]
fn a_domain_stays_where_it_was_when_its_move_fails_at_any_stage() {
    let lab = new_lab();
    let ([a, b], image) = busy_domain(&lab, "");
    let vm = lab.guest("web");
    assert_stays(&lab, &a, &b);
    for stage in [Stage::Pages, Stage::Devices, Stage::Ready] {
        let relay = Relay::to(lab.address("b"));
        relay.mend(at(stage, || false));
        assert_contains(vm.migrating(&relay.address, "--keep 80M").fails(), "lost the link");
        relay.mend(|_| true);
        assert_stays(&lab, &a, &b);
    }
    // The source's daemon dies when libvirt has stopped the domain, and its keeper resumes that.
    let (_, relay, barrier) = crate::switchover::stuck_at(&lab, &vm, Stage::Ready);
    lab.kill("a");
    barrier.wait();
    relay.mend(|_| true);
    audit(&a.domain("web"));
    lab.yagura("lab start a").ok();
    assert_stays(&lab, &a, &b);
    save_and_restore(&lab, "a", &a, &image);
    vm.migrate("--keep 80M");
    audit(&b.domain("web"));
}

#[test]
fn libvirts_own_suspend_save_and_migration_find_nothing_of_ours_in_the_way() {
    let lab = new_lab();
    let ([a, b], image) = busy_domain(&lab, "adopt_all = 'proxy'");
    let (vm, domain) = (lab.guest("web"), a.domain("web"));
    domain.sh("client spin job");
    lab.yagura("watch start web --period 300ms --stall 30s").ok();
    let with_hold_and_tracer = |why: &str, act: &dyn Fn()| {
        let mut tracer = vm.bpf(Mode::Mapped, "stdbuf -oL /usr/sbin/execsnoop").start();
        tracer.expect("PID");
        lab.yagura("hold web job").ok();
        eventually("it is held", || !job_moves(&domain));
        assert!(number(&vm.show()["proxy"]["pinned_bytes"]) > 0);
        act();
        let (status, _, words) = tracer.finish();
        assert!(words.contains(why) || status.code().is_none(), "{status} {words}");
    };

    with_hold_and_tracer("suspended", &|| {
        a.virsh("suspend web").ok();
        eventually("nothing is mapped", || vm.show()["proxy"]["pinned_bytes"] == 0);
        assert_contains(lab.yagura("hold web job").fails(), "the VM is paused");
        lab.kill("a");
        lab.yagura("lab start a").ok();
        assert_contains(lab.yagura("ps web").ok(), "qemu-ga");
        assert_eq!(
            (domain.state(), &vm.show()["state"]),
            ("paused (user)".into(), &"paused".into())
        );
        a.virsh("resume web").ok();
    });
    eventually("the new daemon holds it", || !job_moves(&domain) && is_ready(&lab, "a"));
    let turns = || crate::sched::tally(&domain.sh("client turns job"))[..2].to_vec();
    let before = turns();
    a.virsh("suspend web").ok();
    std::thread::sleep(Duration::from_secs(2));
    a.virsh("resume web").ok();
    a.virsh(&format!("dump web {} --memory-only", image.path("core"))).ok();
    eventually("it is ready", || is_ready(&lab, "a"));
    assert!(!job_moves(&domain) && turns() == before);

    with_hold_and_tracer("saved", &|| save_and_restore(&lab, "a", &a, &image));
    eventually("it is held again", || !job_moves(&domain));
    let watch = lab.yagura("watch status web --json").json();
    assert!(watch["state"] != "off" && watch["total_findings"] == 0, "{watch}");

    with_hold_and_tracer("migrated", &|| {
        let line = format!(
            "migrate web {} --live --unsafe --migrateuri unix://{}",
            b.uri(),
            image.path("socket")
        );
        a.virsh(&line).ok();
    });
    let domain = b.domain("web");
    eventually("it runs, and the other host has it", || job_moves(&domain) && is_ready(&lab, "b"));
    audit(&domain);
    vm.has_moved();
    vm.bpf(Mode::Mapped, &client("maps")).ok();
    assert_eq!(domain.sh("dmesg | grep -cE 'BUG:|Oops' || true"), "0\n");
    assert_contains(lab.log("a"), r#"process="job" cause="libvirt no longer runs it here"#);
}

#[test]
#[ignore = "takes minutes; run by `cargo xtask test --all`"]
fn a_stopped_tool_harms_no_copy_that_libvirt_makes() {
    let lab = new_lab();
    let ([a, b], image) = busy_domain_with(&lab, "adopt_all = 'proxy'", POISON);
    a.domain("web").sh("killall client");
    let survives = |then: &Libvirt, lines: &[&str]| {
        eventually("it is ready", || is_ready(&lab, "a"));
        let vm = lab.guest("web");
        let tool = StoppedTool::new(&vm);
        lines.iter().for_each(|line| drop(a.virsh(line).ok()));
        // The worker's pages are then free for the guest's own use.
        then.domain("web").sh("killall -9 yagura-proxy; true");
        tool.does_no_harm(|script| then.domain("web").sh(script));
    };
    let [saved, socket] = ["saved", "socket"].map(|file| image.path(file));
    survives(&a, &[&format!("save web {saved}"), &format!("restore {saved}")]);
    survives(&a, &["snapshot-create-as web first"]);
    survives(&a, &["snapshot-revert web first --force", "snapshot-delete web first"]);
    survives(&a, &["reset web"]);
    survives(
        &b,
        &[&format!("migrate web {} --live --unsafe --migrateuri unix://{socket}", b.uri())],
    );
}

#[test]
#[ignore = "the rest of a matrix; run by `cargo xtask test --all`"]
fn a_suspend_or_a_save_near_the_switch_over_is_kept_whole_or_refused() {
    let lab = new_lab();
    let ([a, b], image) = busy_domain(&lab, "");
    let (vm, file) = (lab.guest("web"), image.path("saved"));
    for stage in [Stage::Pages, Stage::Devices, Stage::Ready] {
        let (_, relay, barrier) = crate::switchover::stuck_at(&lab, &vm, stage);
        let mut save = a.virsh(&format!("save web {file}")).start();
        std::thread::sleep(Duration::from_secs(1));
        relay.cut();
        barrier.wait();
        relay.mend(|_| true);
        if save.finish().0.success() {
            assert!(fs::metadata(&file).unwrap().len() > 64 * MIB, "its memory was left out");
            a.virsh(&format!("restore {file}")).ok();
        }
        assert_stays(&lab, &a, &b);

        let (_, relay, barrier) = crate::switchover::stuck_at(&lab, &vm, stage);
        let mut snapshot = a.virsh("snapshot-create-as web near").start();
        std::thread::sleep(Duration::from_secs(1));
        relay.cut();
        barrier.wait();
        relay.mend(|_| true);
        let is_taken = snapshot.finish().0.success();
        assert_stays(&lab, &a, &b);
        if is_taken {
            a.virsh("snapshot-revert web near --force").ok();
            a.virsh("snapshot-delete web near").ok();
            assert_stays(&lab, &a, &b);
        }
    }

    // As QEMU is left if libvirt's job ends before a rollback.
    let monitor = |command: &str| a.virsh("qemu-monitor-command web").arg(command).ok();
    monitor(
        r#"{"execute":"migrate-set-parameters","arguments":{"tls-creds":"yagura-is-migrating-this-domain"}}"#,
    );
    assert_contains(a.virsh(&format!("save web {file}")).fails(), "yagura-is-migrating");
    assert_stays(&lab, &a, &b);

    let (job, _relay, barrier) = crate::switchover::stuck_at(&lab, &vm, Stage::Pages);
    a.virsh("suspend web").ok();
    barrier.wait();
    lab.yagura(&format!("job wait {job}")).ok();
    assert_contains(b.domain("web").state(), "paused");
    b.virsh("resume web").ok();
    audit(&b.domain("web"));
}
