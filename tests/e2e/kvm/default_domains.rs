//! Domains as virt-install makes them, with private RAM and local disks.

use serde_json::json;
use yagura_testkit::{Domain, Host, Relay, Release, Run, Virsh};

use super::*;
use crate::assert_contains;
use crate::default_domains::{FAULTS, Fault, RUNNING, strike_at};
use crate::switchover::Stage;
use crate::workload::MIB;

const IMAGES: &str = "/var/lib/libvirt/images";
/// Without a copy on the other host, it is sent there too.
const LOCAL_CD: &str =
    "--controller scsi,model=virtio-scsi --disk /srv/cd/client.iso,device=cdrom,bus=scsi";

/// Installs a domain on its own overlay, which checks its memory and what it writes to that disk.
pub fn start_workload<'a>(host: &'a Host, name: &'a str, options: &str) -> Domain<'a> {
    host.sh("mkdir -p /srv/cd; cp -n /srv/client.iso /srv/cd").ok();
    let domain = host.virt_install(name, LOCAL_DISK, &format!("{options} {LOCAL_CD}"));
    install_client(&domain);
    domain.sh("client churn 16 200000; client scribble /root/data 2 500000");
    domain
}

/// The parts of a domain's XML that say how its RAM is backed.
fn backing(host: &Host, name: &str, option: &str) -> String {
    let xml = host.virsh(&format!("dumpxml {name} {option}")).ok();
    let tags = ["<source type=", "<access ", "<cell ", "<hugepages"];
    xml.lines().filter(|line| tags.iter().any(|tag| line.contains(tag))).collect()
}

/// Checks that one copy is left, with intact memory and a current disk.
#[track_caller]
fn assert_runs_on(host: &Host, other: &Host, name: &str) {
    let journals = |host: &Host| host.sh("ls /var/lib/yagura/moves").ok();
    poll("one copy is left, and runs", || {
        host.domain(name).state().starts_with("running")
            && other.domain(name).state().is_empty()
            && (journals(host) + &journals(other)).is_empty()
    });
    verify_workload(&host.domain(name));
    other.sh(&format!("test ! -e {IMAGES}/{name}.qcow2")).ok();
    for host in [host, other] {
        host.sh(&format!("! ls -A {IMAGES} | grep yagura")).ok();
    }
}

/// Moves it whole to b, split to a, and whole to b again. `check` runs after each migration.
fn move_whole_split_and_back([a, b]: [&Host; 2], name: &str, check: impl Fn(&Domain)) {
    let (live, definition) = (backing(a, name, ""), backing(a, name, "--inactive"));
    step(&format!("{name}: moving it whole"));
    let report = migrate(a, name, b, "--downtime 2s");
    assert!(report["tracking"] == "qemu" && report["changes"] == json!([]), "{report}");
    assert!(as_u64(&report["disk_bytes"]) < 200 * MIB, "the base image was sent: {report}");
    assert_runs_on(b, a, name);
    a.sh(&format!("qemu-img check {}", report["old_disks"][0].as_str().unwrap())).ok();
    assert_eq!(backing(b, name, ""), live);
    assert_contains(b.yagura(&format!("ps {name}")).ok(), "client scribble");
    check(&b.domain(name));

    step(&format!("{name}: splitting it"));
    let report = migrate(b, name, a, "--keep 96M --downtime 2s --delete-old-disks");
    assert!(
        as_u64(&report["store_bytes"]) > 16 * MIB && report["changes"] != json!([]),
        "{report}"
    );
    assert_runs_on(a, b, name);
    assert!(as_u64(&a.show(name)["paging"]["page_ins"]) > 0);
    assert_eq!(backing(a, name, "--inactive"), definition);
    check(&a.domain(name));

    step(&format!("{name}: bringing it back"));
    let report = migrate(a, name, b, "--downtime 2s");
    assert!(report["tracking"] == "pager" && report["store_bytes"] == 0, "{report}");
    assert_runs_on(b, a, name);
    assert_eq!(backing(b, name, ""), live);
    check(&b.domain(name));
}

fn default_domain(release: Release) {
    let [a, b] = kvm_lab().two_hosts(release);
    make_disks(&[&a, &b]);
    start_workload(&a, "web", SMALL);
    move_whole_split_and_back([&a, &b], "web", |_| {});

    step("booting a split domain without Yagura");
    migrate(&b, "web", &a, "--keep 96M --downtime 2s");
    a.sh("virsh destroy web; systemctl stop yagura; virsh start web").ok();
    a.domain("web").wait_for_boot();
    a.domain("web").sh("test -s /root/written");
}

#[test]
#[ignore = "run by `cargo xtask test --kvm`"]
fn default_domain_moves_whole_is_split_and_comes_back_on_debian_13() {
    default_domain(Release::Debian13);
}

#[test]
#[ignore = "run by `cargo xtask test --kvm`"]
fn default_domain_moves_whole_is_split_and_comes_back_on_debian_12() {
    default_domain(Release::Debian12);
}

#[test]
#[ignore = "run by `cargo xtask test --kvm`"]
fn uefi_variables_and_the_tpm_move_with_the_domain() {
    const VARIABLE: &str = "/sys/firmware/efi/efivars/test-12345678-1234-1234-1234-123456789abc";
    const PCR: &str = "cat /sys/class/tpm/tpm0/pcr-sha256/16";
    // TPM2_PCR_Extend of PCR 16, with an empty password and a SHA-256 digest of 32 zero digits.
    const EXTEND: &str = r"printf '\200\2\0\0\0A\0\0\1\202\0\0\0\20\0\0\0\11@\0\0\11\0\0\0\0\0\0\0\0\1\0\13%032d' 0 |
        dd of=/dev/tpm0 bs=65 iflag=fullblock status=none";
    let [a, b] = kvm_lab().two_hosts(Release::Debian13);
    make_disks(&[&a, &b]);
    let tpm = "--tpm backend.type=emulator,backend.version=2.0,model=tpm-crb";
    let domain = start_workload(&a, "secure", &format!("{SMALL} {UEFI} {tpm}"));
    let unused = domain.sh(&format!(r"printf '\7\0\0\0kept' >{VARIABLE}; {PCR}"));
    let last = std::cell::RefCell::new(domain.sh(&format!("{EXTEND}; {PCR}")));
    assert_ne!(*last.borrow(), unused);
    move_whole_split_and_back([&a, &b], "secure", |domain| {
        assert_eq!(domain.sh(&format!("grep -qa kept {VARIABLE} && {PCR}")), *last.borrow());
        last.replace(domain.sh(&format!("{EXTEND}; {PCR}")));
    });
    b.sh("grep -qa kept /var/lib/libvirt/qemu/nvram/secure_VARS.fd").ok();
}

#[test]
#[ignore = "run by `cargo xtask test --kvm`"]
fn numa_nodes_huge_pages_and_a_memfd_move_whole_are_split_and_come_back() {
    let [a, b] = kvm_lab().two_hosts(Release::Debian13);
    make_disks(&[&a, &b]);
    let nodes = "--cpu host-passthrough,numa.cell0.cpus=0,numa.cell0.memory=262144,numa.cell1.memory=262144";
    start_workload(&a, "numa", &format!("{SMALL} {nodes}"));
    move_whole_split_and_back([&a, &b], "numa", |domain| {
        assert_eq!(domain.sh("cat /sys/devices/system/node/has_memory"), "0-1\n");
    });
    b.virsh("destroy numa").ok();

    for host in [&a, &b] {
        host.sh("echo 200 >/proc/sys/vm/nr_hugepages").ok();
    }
    for (name, backing) in [("huge", "--memorybacking hugepages=on"), ("memfd", SHARED_MEMFD)] {
        start_workload(&a, name, &format!("--memory 320 --vcpus 1 {backing}"));
        move_whole_split_and_back([&a, &b], name, |_| {});
        b.virsh(&format!("destroy {name}")).ok();
    }
}

#[test]
#[ignore = "run by `cargo xtask test --kvm`"]
fn one_copy_runs_on_current_disks_after_any_fault_at_any_stage() {
    use Stage::*;
    let [a, b] = kvm_lab().two_hosts(Release::Debian13);
    make_disks(&[&a, &b]);
    start_workload(&a, "web", "--memory 256 --vcpus 1");
    let mut hosts = [&a, &b];
    let stages = [Image, Disk, Pages, Ready, Decision];
    let cases = stages.into_iter().flat_map(|stage| FAULTS.map(|fault| (stage, fault)));
    for (stage, fault) in cases.filter(|&case| case != (Decision, Fault::Cancel)) {
        step(&format!("{fault:?} at {stage:?}"));
        let [from, to] = hosts;
        to.sh("rm -rf /srv/cd").ok();
        let relay = Relay::to(to.forward_from_local(7471));
        let address = from.forward_to_local(&relay.address);
        let line =
            format!("migrate web --to {address} --downtime 2s --delete-old-disks --detach --json");
        let kill =
            |host: &Host| host.sh("systemctl kill --signal KILL --kill-whom main yagura").ok();
        let jobs = || from.yagura("job list").start().finish().1;
        let mut cancel = None;
        // The destination asks for the base image's digest, and then for the missing disks.
        strike_at(
            &relay,
            (2, stage),
            || from.yagura(&line).json(),
            |id| match fault {
                Fault::Cancel => {
                    cancel = Some(from.yagura(&format!("job cancel {id}")).start());
                    poll("the migration rolls back", || {
                        let last = jobs().lines().last().unwrap_or_default().to_owned();
                        last.contains("rolling back") || last.contains("cancelled")
                    });
                }
                Fault::Cut => {}
                Fault::KillSource => drop(kill(from)),
                Fault::KillDestination => drop(kill(to)),
            },
        );
        cancel.iter_mut().for_each(|it| assert_contains(it.succeeds(), "was cancelled"));
        poll("the job has ended", || {
            let (status, jobs, _) = from.yagura("job list --json").start().finish();
            status.success() && !jobs.contains(RUNNING)
        });
        if stage == Decision {
            hosts.reverse();
        }
        assert_runs_on(hosts[0], hosts[1], "web");
        if stage != Decision {
            to.sh("test ! -e /srv/cd").ok();
        }
    }
}

#[test]
#[ignore = "run by `cargo xtask test --kvm`"]
fn disk_on_nfs_is_copied_only_on_request_and_without_a_base_image_that_differs() {
    let [a, b] = kvm_lab().two_hosts(Release::Debian13);
    make_disks(&[&a, &b]);
    b.sh("mkdir /srv/other; mount --bind /srv/shared /srv/other").ok();
    a.sh("mkdir /srv/other; echo other >/srv/other/base.qcow2").ok();
    let options = format!("--memory 256 --vcpus 1 {CLIENT_CD}");
    let domain = b.virt_install("web", (Some("/srv/other"), ""), &options);
    install_client(&domain);
    domain.sh("client churn 16 200000; client scribble /root/data 2 500000");
    let (_, _, refusal) = b.yagura("migrate web --to a").start().finish_within(LONG_TIMEOUT);
    assert_contains(refusal, "file system that the destination has not mounted");

    let report = migrate(&b, "web", &a, "--copy-shared-disks --downtime 2s");
    assert_contains(report["changes"].to_string(), "/srv/other/web.qcow2 is copied with the data");
    assert_runs_on(&a, &b, "web");
    a.sh("virsh destroy web; virsh start web").ok();
    a.domain("web").wait_for_boot();
}

#[test]
#[ignore = "run by `cargo xtask test --kvm`"]
fn local_block_devices_are_copied_only_on_request_and_volumes_as_they_are() {
    let [a, b] = kvm_lab().two_hosts(Release::Debian13);
    make_disks(&[&a, &b]);
    // Like logical volumes of the same names in each host's own volume group. Host b's are larger.
    for (host, mib) in [(&a, 16), (&b, 20)] {
        host.sh(&format!(
            "for volume in raw qcow2; do
                yes {0} | head -c {mib}M >/srv/$volume; loop=$(losetup --find --show /srv/$volume)
                dmsetup create $volume --uuid LVM-{0}$volume --table \"0 {1} linear $loop 0\"
            done
            # libvirt's AppArmor helper does not look volumes up.
            echo '/srv/pool/* rwk,' >/etc/apparmor.d/abstractions/libvirt-qemu.d/pool
            mkdir /srv/pool; virsh pool-create-as pool dir --target /srv/pool",
            host.name,
            mib << 11
        ))
        .ok();
    }
    a.sh("qemu-img create -f qcow2 /dev/mapper/qcow2 8M; virsh vol-create-as pool data 8M").ok();
    let disks = "--disk /dev/mapper/raw --disk /dev/mapper/qcow2,driver.type=qcow2 \
        --disk type=volume,source.pool=pool,source.volume=data";
    let domain = start_workload(&a, "web", &format!("--memory 256 --vcpus 1 {disks}"));
    assert_contains(a.virsh("dumpxml web").ok(), "<disk type='volume'");
    domain.sh("for disk in b c d; do client scribble /dev/vd$disk 1 1000000; done");
    let refusal = |options: &str| {
        a.yagura(&format!("migrate web --to b {options}")).start().finish_within(LONG_TIMEOUT).2
    };
    assert_contains(refusal(""), "is another device");

    let overwrite = "--overwrite-disk /dev/mapper/raw --overwrite-disk /dev/mapper/qcow2";
    migrate(&a, "web", &b, &format!("{overwrite} --dry-run"));
    b.sh("cmp /dev/mapper/raw /dev/mapper/qcow2").ok();

    step("a destination without enough memory");
    let available = "$(awk '/MemAvailable/ { print $2 - 100000 }' /proc/meminfo)";
    b.sh(&format!("mount -t tmpfs -o size=100% hog /mnt; fallocate -l {available}K /mnt/hog")).ok();
    assert_contains(refusal(&format!("{overwrite} --keep 250M")), "the destination has only");
    b.sh("umount /mnt").ok();

    migrate(&a, "web", &b, &format!("{overwrite} --downtime 2s"));
    assert_runs_on(&b, &a, "web");
    let end = "dd if=/dev/vdb bs=1M skip=15 count=1 iflag=direct status=none | uniq";
    assert_eq!(b.domain("web").sh(end), "a\n");
}
