//! Migrations that fail, the host's security rules, nested guests, and an older host.

use std::sync::mpsc;

use yagura_testkit::{Host, Relay, Release, Run, Virsh};

use super::operator_workflow::{split_and_migrate_back, start_busy_domain};
use super::*;
use crate::assert_contains;
use crate::switchover::{Stage, hook_at_stage};

const RULES: &str = "/etc/apparmor.d/abstractions/libvirt-qemu.d/yagura";

#[test]
#[ignore = "run by `cargo xtask test --kvm`"]
fn packaged_apparmor_rules_allow_split_migration_on_debian_12() {
    let [a, b] = kvm_lab().two_hosts(Release::Debian12);
    make_disks(&[&a, &b]);
    start_busy_domain(&a);

    // This kernel checks no descriptor that an unconfined process has opened, so the daemon gets a profile.
    a.sh("echo 'profile anything flags=(attach_disconnected) {
            file, capability, network, unix, signal, ptrace, mount, umount, pivot_root, }' | apparmor_parser
        mkdir /run/systemd/system/yagura.service.d
        printf '[Service]\\nAppArmorProfile=anything\\n' >/run/systemd/system/yagura.service.d/test.conf
        systemctl daemon-reload; systemctl restart yagura")
        .ok();
    wait_for_daemon(&a);

    let reload = "/usr/share/yagura/security-rules add";
    a.sh(&format!("mv {RULES} /tmp; {reload}")).ok();
    assert_contains(doctor(&a, "db")("migrate"), "AppArmor");
    a.sh(&format!("mv /tmp/yagura {RULES}; {reload}")).ok();
    assert_eq!(doctor(&a, "db")("write-tracking"), "works");
    a.sh("systemctl revert yagura; systemctl restart yagura").ok();
    wait_for_daemon(&a);
    split_and_migrate_back(&a, &b);
}

#[test]
#[ignore = "run by `cargo xtask test --kvm`"]
fn domain_keeps_its_disks_after_a_failed_migration_on_debian_12() {
    fail_at_each_stage(Release::Debian12);
}

#[test]
#[ignore = "run by `cargo xtask test --kvm`"]
fn domain_keeps_its_disks_after_a_failed_migration_on_debian_13() {
    fail_at_each_stage(Release::Debian13);
}

/// The domain runs on `host` alone, and can write to its disk.
#[track_caller]
fn assert_runs_on(host: &Host, other: &Host) {
    let journals = |host: &Host| host.sh("ls /var/lib/yagura/moves").ok();
    poll("one copy is left, and runs", || {
        host.domain("db").state().starts_with("running")
            && other.domain("db").state().is_empty()
            && (journals(host) + &journals(other)).is_empty()
    });
    assert_eq!(host.sh("stat -c %U /srv/shared/db.qcow2").ok(), "libvirt-qemu\n");
    verify_workload(&host.domain("db"));
}

fn fail_at_each_stage(release: Release) {
    let [a, b] = kvm_lab().two_hosts(release);
    make_disks(&[&a, &b]);
    [&a, &b].into_iter().for_each(keep_ram_files_on_tmpfs);
    let db = a.virt_install(
        "db",
        SHARED_DISK,
        &format!("--memory 256 --vcpus 1 {SHARED_RAM} {CLIENT_CD}"),
    );
    install_client(&db);
    db.sh("client churn 8 50000");
    a.yagura("vm adopt db").ok();

    step("a local image that differs");
    b.sh("cp /srv/client.iso /tmp; printf x | dd of=/srv/client.iso conv=notrunc").ok();
    assert_contains(a.yagura("migrate db --to b").fails(), "/srv/client.iso has other contents");
    a.virsh("change-media db sda --eject --force --live").ok();

    step("a switchover that takes too long");
    let set_timeout = |timeout: &str| {
        let edit = format!("sed -i '/^switchover/d; 1i switchover_timeout = \"{timeout}\"'");
        a.sh(&format!("{edit} /etc/yagura/daemon.toml; systemctl reload yagura")).ok();
    };
    set_timeout("1ms");
    let (_, _, stderr) =
        a.yagura("migrate db --to b --downtime 2s").start().finish_within(LONG_TIMEOUT);
    assert_contains(
        &stderr,
        "timed out after 1ms waiting for QEMU to send the state of its devices",
    );
    assert_contains(stderr, "rolled back from the phase \"switching over\"");
    assert_runs_on(&a, &b);
    set_timeout("60s");

    // Host a uses the images as local files, and host b by NFS, so each direction is another case.
    for (from, to) in [(&a, &b), (&b, &a)] {
        let relay = Relay::to(to.forward_from_local(7471));
        let line = format!(
            "migrate db --to {} --downtime 2s --detach",
            from.forward_to_local(&relay.address)
        );

        step("an incoming migration that is aborted after libvirt's Finish");
        relay.reconnect(hook_at_stage(Stage::Ready, || false));
        from.yagura(&line).ok();
        eventually_within(LONG_TIMEOUT, "the link is cut", || relay.is_cut());
        relay.reconnect(|_| true);
        assert_runs_on(from, to);

        step("a source whose daemon dies before libvirt's Confirm");
        let (reached, has_reached) = mpsc::channel();
        let (killed, is_killed) = mpsc::channel();
        relay.reconnect(hook_at_stage(Stage::DestinationState, move || {
            reached.send(()).is_ok() && is_killed.recv().is_ok()
        }));
        from.yagura(&line).ok();
        has_reached.recv_timeout(LONG_TIMEOUT).unwrap();
        from.sh("systemctl kill --signal KILL --kill-whom main yagura").ok();
        killed.send(()).unwrap();
        assert_runs_on(to, from);
    }
}

#[test]
#[ignore = "run by `cargo xtask test --kvm`"]
fn guest_with_a_nested_vm_can_be_introspected_watched_split_and_shut_down() {
    let [a, b] = kvm_lab().two_hosts(Release::Debian13);
    make_disks(&[&a, &b]);
    keep_ram_files_on_tmpfs(&a);
    let db = a.virt_install("db", SHARED_DISK, &format!("{SMALL} {SHARED_RAM} {CLIENT_CD}"));
    install_client(&db);
    prepare_pressure(&db);
    db.sh(
        "modprobe kvm_amd || modprobe kvm_intel; client churn 32 100000; client nest /tmp/rounds",
    );
    // `client nest` exits if its VM's counter is wrong.
    let nested_guest_runs = |host: &Host| {
        let rounds = || host.domain("db").sh("wc -c </tmp/rounds");
        let before = rounds();
        poll("the nested guest finishes a round", || rounds() != before);
    };
    nested_guest_runs(&a);

    b.sh("systemctl disable --now libvirt-guests").ok();
    a.yagura("vm adopt db").ok();
    assert_contains(a.yagura("ps db").ok(), "client nest");
    assert_eq!(a.yagura("watch start db --stall 120s --json").json()["state"], "watching");
    migrate(&a, "db", &b, "--keep 112M --downtime 2s");
    force_page_ins(&b, 8000);
    nested_guest_runs(&b);
    verify_workload(&b.domain("db"));
    assert_eq!(b.yagura("watch status db --json").json()["total_findings"], 0);

    step("a shutdown of its host, without libvirt-guests");
    assert_reboot_shuts_down_db(&b);
}
