//! What an operator does with Yagura, from the package to a reboot of the host.

use std::thread;

use yagura_testkit::{Host, Release, Run, Virsh};

use super::hotplug::{self, HOTPLUGGABLE};
use super::*;
use crate::assert_contains;
use crate::workload::MIB;

/// A command that sets a UEFI variable of our own, which is not volatile.
fn set_uefi_variable(host: &Host) -> String {
    let file =
        format!("/sys/firmware/efi/efivars/{}-12345678-1234-1234-1234-123456789abc", host.name);
    format!(r"printf '\7\0\0\0set on {}' >{file}", host.name)
}

#[test]
fn adopt_watch_migrate_page_and_reboot_the_host() {
    step("booting two hosts");
    let [a, b] = kvm_lab().two_hosts(Release::Debian13);
    make_disks(&[&a, &b]);
    thread::scope(|scope| {
        scope.spawn(|| adopt_and_watch_default_domain(&b));
        start_busy_domain(&a);
    });
    migrate_default_domain(&b, &a);
    split_and_migrate_back(&a, &b);
    check_clean_pages_are_not_uploaded_again(&a, &b);
    reboot_host_of_split_domain(&b);
}

fn adopt_and_watch_default_domain(host: &Host) {
    step("installing a default domain");
    let web = host.virt_install("web", LOCAL_DISK, HOTPLUGGABLE);
    step("adopting it");
    host.yagura("vm adopt web --proxy").ok();
    assert_contains(host.yagura("ps web").ok(), "/usr/sbin/qemu-ga");
    assert_contains(host.yagura("bpf web -- bpftool btf list").ok(), "vmlinux");
    hotplug::add_standing_tool(host);
    host.yagura("watch start web --period 3s --stall 120s").ok();

    step("rebooting it");
    let boot = || web.sh("cat /proc/sys/kernel/random/boot_id");
    let (first_boot, starts) = (boot(), hotplug::tool_status(host)["starts"].clone());
    web.spawn("systemctl reboot");
    poll("the tool is not covered", || hotplug::tool_status(host)["covered"] == false);
    poll("the tool is started again", || hotplug::tool_status(host)["starts"] != starts);
    assert_ne!(boot(), first_boot);
    poll("the new boot is watched", || hotplug::watch_status(host)["state"] == "watching");

    step("adding a DIMM");
    hotplug::add_dimm(host, &web);
    step("adding a vCPU");
    hotplug::add_vcpu(host, &web);
    hotplug::assert_no_findings(host);
}

/// It has private RAM, a DIMM, a second vCPU and a local disk.
fn migrate_default_domain(from: &Host, to: &Host) {
    step("migrating the default domain");
    let sum = "dd if=/root/random iflag=direct status=none | md5sum";
    let before = from.domain("web").sh(&format!("head -c 1M /dev/urandom >/root/random; {sum}"));
    let report = migrate(from, "web", to, "--downtime 2s");
    assert_eq!(report["copied_disks"][0], "/var/lib/libvirt/images/web.qcow2");
    assert_eq!(to.domain("web").sh(sum), before);
    assert_contains(to.yagura("ps web").ok(), "/usr/sbin/qemu-ga");
    to.virsh("destroy web").ok();
}

pub fn start_busy_domain(host: &Host) {
    keep_ram_files_on_tmpfs(host);
    let options = format!(
        "{SMALL} {SHARED_RAM} {CLIENT_CD} --autostart --vsock cid.auto=yes \
         --disk /srv/shared/pattern,format=raw,cache=none,bus=virtio \
         {UEFI} --tpm none"
    );
    let db = host.virt_install("db", (SHARED_DISK.0, ",cache=none"), &options);
    step("the UEFI domain has booted");
    assert_contains(
        host.sh("cat /proc/$(cat /run/libvirt/qemu/db.pid)/cmdline").ok(),
        r#""vhost":true"#,
    );
    install_client(&db);
    prepare_pressure(&db);
    db.sh(&format!("{}; client churn 16 100000 /dev/vdb", set_uefi_variable(host)));
    host.yagura("vm adopt db --proxy").ok();
    let diagnosis = doctor(host, "db");
    for feature in ["ps", "bpf", "bpf-mapped", "write-tracking", "migration-socket", "stores"] {
        assert_eq!(diagnosis(feature), "works", "{feature}");
    }
    assert_eq!(diagnosis("split"), "untried");
    step("the UEFI domain is adopted");
}

pub fn split_and_migrate_back(a: &Host, b: &Host) {
    step("splitting");
    let report = migrate(a, "db", b, "--keep 112M --downtime 2s");
    assert!(as_u64(&report["store_bytes"]) > 32 * MIB, "{report}");
    assert_eq!(a.domain("db").state(), "");
    let db = b.domain("db");
    assert_contains(
        b.virsh("dominfo db").ok().split_whitespace().collect::<String>(),
        "Autostart:enable",
    );
    step("paging");
    under_pressure(&db, || {
        wait_for_page_ins(b, "db", 2000);
        step("killing the daemon and a store");
        b.sh("systemctl kill --signal KILL --kill-whom main yagura").ok();
        a.sh("systemctl kill --signal KILL --kill-whom main yagura-store").ok();
        wait_for_daemon(b);
        wait_for_page_ins(b, "db", 2000);
    });

    step("hot-plugging a disk");
    b.sh("qemu-img create /srv/shared/added 8M").ok();
    b.virsh("attach-disk db /srv/shared/added vdc --cache none --live").ok();
    db.sh("until [ -e /dev/vdc ]; do sleep 1; done
        dd if=/dev/vdb of=/dev/vdc bs=256k count=4 iflag=direct oflag=direct");
    db.sh(&set_uefi_variable(b));
    verify_workload(&db);

    step("bringing it back whole");
    assert_eq!(migrate(b, "db", a, "--downtime 2s")["store_bytes"], 0);
    assert_eq!(b.domain("db").state(), "");
    let db = a.domain("db");
    verify_workload(&db);
    db.sh("dd if=/dev/vdc bs=256k count=4 iflag=direct | cmp -n 1M - /dev/vdb");
    assert_eq!(
        db.sh("grep -aho 'set on .' /sys/firmware/efi/efivars/?-1234*"),
        "set on a\nset on b\n"
    );
    a.sh("grep -qa 'set on b' /var/lib/libvirt/qemu/nvram/db_VARS.fd").ok();
    poll("the proxy is connected", || a.show("db")["proxy"]["connected"] == true);
    assert_eq!(a.show("db")["proxy"]["link"], "vsock");
}

fn check_clean_pages_are_not_uploaded_again(a: &Host, b: &Host) {
    step("splitting a guest that only reads");
    a.domain("db").sh("pkill -KILL -f '^client churn'; pkill -CONT -f '^client reread'");
    migrate(a, "db", b, "--keep 96M --downtime 2s");
    // Pages that were migrated to b have no replica in a store until they are first evicted.
    let local_pages = 96 * MIB / 4096;
    let before = wait_for_page_ins(b, "db", local_pages);
    // The guest's kernel writes too, and its pages are evicted in bursts. So measure over at least
    // one turnover of local memory, and extend the same measurement if the ratio is high.
    let uploads_little = |_| {
        let after = wait_for_page_ins(b, "db", local_pages);
        let [ins, uploads] =
            ["page_ins", "page_uploads"].map(|key| as_u64(&after[key]) - as_u64(&before[key]));
        step(&format!("{uploads} pages were uploaded for {ins} paged in"));
        uploads * 20 < ins
    };
    assert!((0..8).any(uploads_little), "5% or more of the pages were uploaded");
    // The reader exits at the first wrong word, so pkill fails if it found one.
    b.domain("db").sh("pkill client");
}

fn reboot_host_of_split_domain(host: &Host) {
    step("rebooting its host");
    assert!(as_u64(&host.show("db")["paging"]["remote_bytes"]) > 0);
    host.virsh("autostart db --disable").ok();
    assert_reboot_shuts_down_db(host);
    step("done");
}
