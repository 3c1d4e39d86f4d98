//! Migration of libvirt domains, by Yagura and by libvirt itself.

use std::fs;
use std::process::Command;
use std::time::Duration;

use yagura_testkit::{Domain, Image, Lab, Libvirt, Mode, Relay, Run, Virsh, eventually, kill_all};

use crate::adoption::{doctor_problem, job_makes_progress};
use crate::migration::wait_for_page_ins;
use crate::reused_pages::{PAGE_POISONING, StoppedTool};
use crate::switchover::{Stage, hook_at_stage};
use crate::workload::{MIB, as_u64, direct_io_disk};
use crate::{assert_contains, client, new_lab, with_test_tools};

const SHARED: &str = "<memoryBacking><source type='file'/><access mode='shared'/></memoryBacking>";

/// The workload checks its memory and what it reads from the first disk; this also writes to the second.
#[track_caller]
fn verify_workload(domain: &Domain) {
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

fn start_busy_domain(lab: &Lab, config_of_b: &str) -> ([Libvirt; 2], Image) {
    start_busy_domain_with_append(lab, config_of_b, "")
}

fn start_busy_domain_with_append(
    lab: &Lab,
    config_of_b: &str,
    append: &'static str,
) -> ([Libvirt; 2], Image) {
    let mut image = Image::new(lab, &with_test_tools(""));
    image.append = append;
    let hosts = [Libvirt::for_host(lab, "a", ""), Libvirt::for_host(lab, "b", config_of_b)];
    hosts[0].keep_ram_files_on_tmpfs();
    direct_io_disk(lab);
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
    verify_workload(&hosts[0].domain("web"));
    lab.yagura("vm adopt web --proxy").ok();
    (hosts, image)
}

fn is_ready(lab: &Lab, host: &str) -> bool {
    let vm = &lab.yagura(&format!("--host {host} vm list --json")).json()[0];
    vm["state"] == "running" && vm["detail"].is_null() && vm["proxy"]["connected"] == true
}

/// Asserts that the domain runs only on host a, and that neither host has an unresolved migration.
fn assert_still_on_source(lab: &Lab, a: &Libvirt, b: &Libvirt) {
    eventually("one copy is left, and runs", || {
        is_ready(lab, "a") && b.domain("web").state().is_empty()
    });
    verify_workload(&a.domain("web"));
    let journals = |host| fs::read_dir(lab.dir().join(host).join("moves")).unwrap().count();
    eventually("no migration journal is left", || journals("a") + journals("b") == 0);
}

fn save_and_restore(lab: &Lab, host: &str, libvirt: &Libvirt, image: &Image) {
    let file = image.path("saved");
    libvirt.virsh(&format!("save web {file}")).ok();
    assert!(fs::metadata(&file).unwrap().len() > 64 * MIB, "its memory was left out");
    libvirt.virsh(&format!("restore {file}")).ok();
    verify_workload(&libvirt.domain("web"));
    eventually("the domain is adopted again", || is_ready(lab, host));
}

#[test]
#[ignore = "kvm::operator_workflow covers this on KVM; run by `cargo xtask test --all`"]
fn domain_migrates_split_to_another_libvirt_and_back_whole() {
    let lab = new_lab();
    let ([a, b], image) = start_busy_domain(&lab, "");
    let vm = lab.guest("web");
    assert_eq!(doctor_problem(&lab, "web", "split"), "");
    assert!(as_u64(&vm.migrate_command("b", "--keep 80M --dry-run").json()["store_bytes"]) > 0);
    assert_still_on_source(&lab, &a, &b);

    let report = vm.migrate("--keep 80M");
    assert!(as_u64(&report["store_bytes"]) > 32 * MIB, "{report}");
    assert_eq!(a.domain("web").state(), "");
    assert_contains(
        b.virsh("dominfo web").ok().split_whitespace().collect::<String>(),
        "Persistent:yes",
    );
    wait_for_page_ins(&vm, 5000);
    verify_workload(&b.domain("web"));
    vm.bpf(Mode::Mapped, &client("maps")).ok();
    assert_contains(vm.yagura("vm forget web").fails(), "it is split");
    lab.kill("b");
    b.start_host(&lab);
    wait_for_page_ins(&vm, 2000);

    assert_eq!(vm.migrate("")["store_bytes"], 0);
    assert_eq!(b.domain("web").state(), "");
    verify_workload(&a.domain("web"));
    save_and_restore(&lab, "a", &a, &image);

    // A suspended domain stays suspended, and saving a split domain includes its remote pages.
    a.virsh("suspend web").ok();
    vm.migrate("--keep 80M");
    assert_contains(b.domain("web").state(), "paused");
    b.virsh("resume web").ok();
    wait_for_page_ins(&vm, 1000);
    save_and_restore(&lab, "b", &b, &image);
    eventually("its pages are freed", || fs::read_dir(lab.store_dir("s1")).unwrap().count() == 0);
}

#[test]
#[ignore = "the rest of a matrix; run by `cargo xtask test --all`"]
fn domain_stays_on_the_source_when_migration_fails_at_any_stage() {
    let lab = new_lab();
    let ([a, b], image) = start_busy_domain(&lab, "");
    let vm = lab.guest("web");
    assert_still_on_source(&lab, &a, &b);
    for stage in [Stage::Pages, Stage::Devices, Stage::Ready] {
        let relay = Relay::to(lab.address("b"));
        relay.reconnect(hook_at_stage(stage, || false));
        assert_contains(
            vm.migrate_command(&relay.address, "--keep 80M").fails(),
            "lost the connection to the other host",
        );
        relay.reconnect(|_| true);
        assert_still_on_source(&lab, &a, &b);
    }
    // The source's daemon dies after libvirt has paused the domain. The daemon's keeper resumes it.
    let (_, relay, barrier) =
        crate::switchover::start_migration_blocked_at(&lab, &vm, Stage::Ready);
    lab.kill("a");
    barrier.wait();
    relay.reconnect(|_| true);
    verify_workload(&a.domain("web"));
    a.start_host(&lab);
    assert_still_on_source(&lab, &a, &b);
    save_and_restore(&lab, "a", &a, &image);
    vm.migrate("--keep 80M");
    verify_workload(&b.domain("web"));
}

#[test]
fn virsh_suspend_save_and_migrate_work_with_holds_and_tools_active() {
    let lab = new_lab();
    let ([a, b], image) = start_busy_domain(&lab, "adopt_all = 'proxy'");
    let (vm, domain) = (lab.guest("web"), a.domain("web"));
    domain.sh("client spin job");
    lab.yagura("watch start web --period 300ms --stall 30s").ok();
    let with_hold_and_tracer = |why: &str, action: &dyn Fn()| {
        let mut tracer = vm.bpf(Mode::Mapped, "stdbuf -oL /usr/sbin/execsnoop").start();
        tracer.expect("PID");
        lab.yagura("hold web job").ok();
        eventually("the process is held", || !job_makes_progress(&domain));
        assert!(as_u64(&vm.show()["proxy"]["pinned_bytes"]) > 0);
        action();
        let (status, _, errors) = tracer.finish();
        assert!(errors.contains(why) || status.code().is_none(), "{status} {errors}");
    };

    with_hold_and_tracer("suspended", &|| {
        a.virsh("suspend web").ok();
        eventually("nothing is mapped", || vm.show()["proxy"]["pinned_bytes"] == 0);
        assert_contains(lab.yagura("hold web job").fails(), "the VM is paused");
        lab.kill("a");
        a.start_host(&lab);
        assert_contains(lab.yagura("ps web").ok(), "qemu-ga");
        assert_eq!(
            (domain.state(), &vm.show()["state"]),
            ("paused (user)".into(), &"paused".into())
        );
        a.virsh("resume web").ok();
    });
    eventually("the new daemon holds the process", || {
        !job_makes_progress(&domain) && is_ready(&lab, "a")
    });
    let turns = || crate::sched::parse_spin_counters(&domain.sh("client turns job"))[..2].to_vec();
    let before = turns();
    a.virsh("suspend web").ok();
    std::thread::sleep(Duration::from_secs(2));
    a.virsh("resume web").ok();
    a.virsh(&format!("dump web {} --memory-only", image.path("core"))).ok();
    eventually("the domain is ready", || is_ready(&lab, "a"));
    assert!(!job_makes_progress(&domain) && turns() == before);

    with_hold_and_tracer("saved", &|| save_and_restore(&lab, "a", &a, &image));
    eventually("the process is held again", || !job_makes_progress(&domain));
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
    eventually("the process runs and the destination has adopted the domain", || {
        job_makes_progress(&domain) && is_ready(&lab, "b")
    });
    verify_workload(&domain);
    vm.record_migration();
    vm.bpf(Mode::Mapped, &client("maps")).ok();
    assert_eq!(domain.sh("dmesg | grep -cE 'BUG:|Oops' || true"), "0\n");
    assert_contains(
        lab.log("a"),
        r#"process="job" cause="libvirt no longer runs the domain on this host"#,
    );
}

#[test]
#[ignore = "takes minutes; run by `cargo xtask test --all`"]
fn stopped_tool_cannot_corrupt_a_domain_after_save_snapshot_reset_or_migration() {
    let lab = new_lab();
    let ([a, b], image) =
        start_busy_domain_with_append(&lab, "adopt_all = 'proxy'", PAGE_POISONING);
    a.domain("web").sh(&kill_all("TERM", "client"));
    let check_after = |libvirt_after: &Libvirt, lines: &[&str]| {
        eventually("the domain is ready", || is_ready(&lab, "a"));
        let vm = lab.guest("web");
        let tool = StoppedTool::new(&vm);
        lines.iter().for_each(|line| drop(a.virsh(line).ok()));
        // The worker's pages are then free for the guest's own use.
        libvirt_after.domain("web").sh("killall -9 yagura-proxy; true");
        tool.resume_and_verify_guest(|script| libvirt_after.domain("web").sh(script));
    };
    let [saved, socket] = ["saved", "socket"].map(|file| image.path(file));
    check_after(&a, &[&format!("save web {saved}"), &format!("restore {saved}")]);
    check_after(&a, &["snapshot-create-as web first"]);
    check_after(&a, &["snapshot-revert web first --force", "snapshot-delete web first"]);
    check_after(&a, &["reset web"]);
    check_after(
        &b,
        &[&format!("migrate web {} --live --unsafe --migrateuri unix://{socket}", b.uri())],
    );
}

#[test]
#[ignore = "the rest of a matrix; run by `cargo xtask test --all`"]
fn suspend_save_and_snapshot_near_switchover_succeed_intact_or_fail() {
    let lab = new_lab();
    let ([a, b], image) = start_busy_domain(&lab, "");
    let (vm, file) = (lab.guest("web"), image.path("saved"));
    for stage in [Stage::Pages, Stage::Devices, Stage::Ready] {
        let (_, relay, barrier) = crate::switchover::start_migration_blocked_at(&lab, &vm, stage);
        let mut save = a.virsh(&format!("save web {file}")).start();
        std::thread::sleep(Duration::from_secs(1));
        relay.cut();
        barrier.wait();
        relay.reconnect(|_| true);
        if save.finish().0.success() {
            assert!(fs::metadata(&file).unwrap().len() > 64 * MIB, "its memory was left out");
            a.virsh(&format!("restore {file}")).ok();
        }
        assert_still_on_source(&lab, &a, &b);

        let (_, relay, barrier) = crate::switchover::start_migration_blocked_at(&lab, &vm, stage);
        let mut snapshot = a.virsh("snapshot-create-as web near").start();
        std::thread::sleep(Duration::from_secs(1));
        relay.cut();
        barrier.wait();
        relay.reconnect(|_| true);
        let is_taken = snapshot.finish().0.success();
        assert_still_on_source(&lab, &a, &b);
        if is_taken {
            a.virsh("snapshot-revert web near --force").ok();
            a.virsh("snapshot-delete web near").ok();
            assert_still_on_source(&lab, &a, &b);
        }
    }

    // Put QEMU in the state that it is left in if libvirt's job ends before a rollback.
    let monitor = |command: &str| a.virsh("qemu-monitor-command web").arg(command).ok();
    monitor(
        r#"{"execute":"migrate-set-parameters","arguments":{"tls-creds":"yagura-is-migrating-this-domain"}}"#,
    );
    assert_contains(a.virsh(&format!("save web {file}")).fails(), "yagura-is-migrating");
    assert_still_on_source(&lab, &a, &b);

    let (job, _relay, barrier) =
        crate::switchover::start_migration_blocked_at(&lab, &vm, Stage::Pages);
    a.virsh("suspend web").ok();
    barrier.wait();
    lab.yagura(&format!("job wait {job}")).ok();
    assert_contains(b.domain("web").state(), "paused");
    b.virsh("resume web").ok();
    verify_workload(&b.domain("web"));
}
