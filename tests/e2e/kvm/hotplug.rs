//! Hot-plugging of memory, vCPUs and devices.

use serde_json::Value;
use yagura_testkit::{Domain, Host, Release, Run, Virsh};

use super::*;
use crate::assert_contains;
use crate::workload::MIB;

/// virt-install's options for a domain with room for a DIMM and a vCPU.
pub const HOTPLUGGABLE: &str = "--memory 512,maxMemory=4096,maxMemory.slots=4 --vcpus 1,maxvcpus=2 \
     --cpu host-passthrough,cell0.cpus=0-1,cell0.memory=524288";

const DIMM: &str =
    "<memory model='dimm'><target><size unit='MiB'>256</size><node>0</node></target></memory>";

pub fn watch_status(host: &Host) -> Value {
    host.yagura("watch status web --json").json()
}

pub fn tool_status(host: &Host) -> Value {
    let all = host.yagura("tool status --json").start().finish().1;
    let all: Vec<Value> = serde_json::from_str(&all).unwrap();
    all.into_iter().find(|one| one["vm"] == "web").unwrap()
}

pub fn add_standing_tool(host: &Host) {
    host.sh(r#"printf '[[tool]]\nname = "execs"\nvm = "web"\ncommand = ["%s"]\n' \
            $(ls /usr/sbin/execsnoop*) >>/etc/yagura/daemon.toml; systemctl reload yagura"#)
        .ok();
    poll("the tool is attached", || tool_status(host)["covered"] == true);
}

/// Waits until the standing tool reports a program that runs on this vCPU.
fn assert_tool_sees(host: &Host, web: &Domain, cpu: u32) {
    poll("the tool reports an exec", || {
        web.sh(&format!("taskset -c {cpu} /bin/echo on-cpu-{cpu}"));
        host.sh("journalctl -t yagura-tool -o cat")
            .ok()
            .contains(&format!(" 0 /bin/echo on-cpu-{cpu}"))
    });
}

/// Waits for some more passes, none of which may find anything.
pub fn assert_no_findings(host: &Host) {
    let enough = as_u64(&watch_status(host)["passes"]) + 2;
    poll("the watch makes its passes", || as_u64(&watch_status(host)["passes"]) >= enough);
    assert_eq!(watch_status(host)["total_findings"], 0, "{}", watch_status(host));
}

fn change_dimm(host: &Host, how: &str) {
    let file = host.scratch().join("dimm.xml");
    std::fs::write(&file, DIMM).unwrap();
    host.virsh(&format!("{how}-device web --live")).arg(file).ok();
}

pub fn add_dimm(host: &Host, web: &Domain) {
    change_dimm(host, "attach");
    // The kernel prefers the new memory, as it lies in a higher zone.
    web.sh("until grep -q '^MemTotal: *[67]' /proc/meminfo; do sleep 1; done
        for i in 1 2 3 4 5 6 7 8 9 10 11 12; do sleep 9999 & done");
    assert_eq!(host.yagura("ps web").ok().matches("sleep 9999\n").count(), 12);
    assert_eq!(host.show("web")["memory_bytes"], 768 * MIB);
    assert_no_findings(host);
}

pub fn add_vcpu(host: &Host, web: &Domain) {
    assert_tool_sees(host, web, 0);
    let gaps = as_u64(&tool_status(host)["total_gaps"]);
    host.virsh("setvcpus web 2 --live").ok();
    web.sh("until echo 1 >/sys/devices/system/cpu/cpu1/online; do sleep 1; done");
    assert_tool_sees(host, web, 1);
    let now = tool_status(host);
    assert_eq!((&now["covered"], as_u64(&now["total_gaps"])), (&true.into(), gaps + 1), "{now}");
    assert_eq!(now["gaps"].as_array().unwrap().last().unwrap()["why"], "a CPU came online");
    assert_eq!(host.show("web")["cpus"], 2);
}

#[test]
#[ignore = "run by `cargo xtask test --kvm`"]
fn dimm_hotplug_causes_no_watch_reboot_and_status_reflects_a_panic() {
    let host = kvm_lab().host(Release::Debian13);
    let web = host.virt_install("web", LOCAL_DISK, &format!("{HOTPLUGGABLE} {SHARED_MEMFD}"));
    let boot = || web.sh("cat /proc/sys/kernel/random/boot_id");
    let first_boot = boot();
    host.yagura("vm adopt web --proxy").ok();
    host.yagura("watch start web --period 2s --stall 120s --budget 30% --on-anomaly reboot").ok();

    step("a DIMM that can be unplugged");
    web.sh("echo online_movable >/sys/devices/system/memory/auto_online_blocks");
    add_dimm(&host, &web);
    let memory = host.yagura("mem web --json").json();
    assert!(
        as_u64(&memory["total_bytes"]) > 760 * MIB && as_u64(&memory["free_bytes"]) > 450 * MIB,
        "{memory}"
    );
    web.sh("pkill sleep");
    change_dimm(&host, "detach");
    poll("the DIMM is gone", || host.show("web")["memory_bytes"] == 512 * MIB);
    assert_no_findings(&host);

    step("a DIMM that the kernel keeps its own records in");
    web.sh("echo online_kernel >/sys/devices/system/memory/auto_online_blocks");
    add_dimm(&host, &web);
    host.sh("systemctl restart yagura").ok();
    assert_no_findings(&host);
    add_standing_tool(&host);
    assert_tool_sees(&host, &web, 0);
    host.yagura("hold web sleep").ok();
    assert_contains(doctor(&host, "web")("split"), "DIMM");
    assert_eq!(boot(), first_boot);

    step("a panic");
    host.yagura("watch start web --period 2s --stall 120s --budget 30%").ok();
    web.spawn("sleep 2; echo c >/proc/sysrq-trigger");
    poll("the panic is found", || watch_status(&host)["total_findings"] != 0);
    std::thread::sleep(std::time::Duration::from_secs(7));
    assert_eq!(tool_status(&host)["covered"], false);
    assert_eq!(host.show("web")["proxy"]["connected"], false);
    assert_contains(doctor(&host, "web")("bpf"), "stopped answering");
}

#[test]
#[ignore = "run by `cargo xtask test --kvm`"]
fn hotplugging_devices_into_a_split_domain_corrupts_no_memory() {
    let [a, b] = kvm_lab().two_hosts(Release::Debian13);
    make_disks(&[&a, &b]);
    let options = format!("{SMALL} {SHARED_RAM} {CLIENT_CD}");
    let db = a.virt_install("db", SHARED_DISK, &options);
    install_client(&db);
    prepare_pressure(&db);
    a.yagura("vm adopt db").ok();
    migrate(&a, "db", &b, "--keep 96M --downtime 2s");
    let db = b.domain("db");
    let attach = |xml: &str| {
        std::fs::write(b.scratch().join("device.xml"), xml).unwrap();
        b.virsh("attach-device db --live").arg(b.scratch().join("device.xml")).ok();
    };
    let churn_on = |disk: &str| {
        db.sh(&format!(
            "pkill -f '^client churn'; rm -f /tmp/churn; until [ -e {disk} ]; do sleep 1; done; client churn 16 50000 {disk}"
        ));
        force_page_ins(&b, 8000);
        verify_workload(&db);
    };
    let is_drained = || {
        let nodes =
            b.virsh(r#"qemu-monitor-command db {"execute":"query-named-block-nodes"}"#).ok();
        nodes.contains("yagura-drain")
    };

    step("paging while libvirt is down");
    under_pressure(&db, || {
        b.sh("systemctl stop libvirtd.socket libvirtd-ro.socket libvirtd-admin.socket libvirtd")
            .ok();
        wait_for_page_ins(&b, "db", 30_000);
        b.sh("systemctl start libvirtd").ok();
    });

    step("a SCSI LUN, whose reads take a while");
    assert!(!is_drained());
    let lun = b
        .sh("modprobe scsi_debug dev_size_mb=8 delay=5; udevadm settle
            dd if=/srv/shared/pattern of=/dev/sda bs=1M oflag=direct status=none; echo /dev/sda")
        .ok();
    attach(&format!(
        "<disk type='block' device='lun'><source dev='{}'/><target dev='sdb' bus='scsi'/></disk>",
        lun.trim()
    ));
    churn_on("/dev/sda");
    assert!(is_drained());

    step("a disk with cache=none");
    b.virsh("attach-disk db /srv/shared/pattern vdb --cache none --live").ok();
    churn_on("/dev/vdb");

    step("virtiofs");
    let virtiofs = |tag: &str| {
        format!(
            "<filesystem type='mount'><driver type='virtiofs'/><source dir='/srv'/><target dir='{tag}'/></filesystem>"
        )
    };
    attach(&virtiofs("early"));
    poll("the device is reported as not working", || {
        b.show("db")["detail"].as_str().is_some_and(|why| why.contains("vhost-user-fs"))
    });
    db.sh("until lsmod | grep -q virtiofs; do sleep 1; done");
    force_page_ins(&b, 1000);
    assert_eq!(b.sh("grep -l /dev/shm/libvirt /proc/[0-9]*/maps | xargs -n1 dirname | xargs -I. cat ./comm | grep -c virtiofsd || :").ok(), "0\n");
    verify_workload(&db);
    b.yagura("unsplit db").ok_within(LONG_TIMEOUT);
    attach(&virtiofs("late"));
    db.sh("until mount -t virtiofs late /mnt; do sleep 1; done; cmp /mnt/shared/pattern /dev/vdb");
    verify_workload(&db);
}
