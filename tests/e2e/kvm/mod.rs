//! The package on real KVM hosts, with `qemu:///system`, AppArmor, systemd and domains from virt-install.
//!
//! `cargo xtask test` runs only `operator_workflow`, and `cargo xtask test --kvm` runs them all.

mod default_domains;
mod evacuation;
mod guests;
mod hotplug;
mod how_tos;
mod migration;
mod monitors;
mod operator_workflow;

use std::time::Duration;

use serde_json::Value;
use yagura_testkit::{Domain, Host, KvmLab, Run, eventually_within};

use crate::CLIENT;
use crate::workload::{as_u64, write_pattern_disk};

/// For what takes long on an emulated host, such as a migration or a reboot.
pub const LONG_TIMEOUT: Duration = Duration::from_secs(900);

/// virt-install would give it two vCPUs, which take five times as long to boot on a host that has one.
const SMALL: &str = "--memory 512 --vcpus 1";
const SHARED_RAM: &str = "--memorybacking source.type=file,access.mode=shared";
const SHARED_MEMFD: &str = "--memorybacking source.type=memfd,access.mode=shared";
const UEFI: &str = "--boot loader=/usr/share/OVMF/OVMF_CODE_4M.fd,loader.readonly=yes,\
loader.type=pflash,nvram.template=/usr/share/OVMF/OVMF_VARS_4M.fd";
/// For [`Host::virt_install`].
const LOCAL_DISK: (Option<&str>, &str) = (None, "");
const SHARED_DISK: (Option<&str>, &str) = (Some("/srv/shared"), "");
/// A CD in the guest's /dev/sr0, with the test client. See [`make_disks`].
const CLIENT_CD: &str =
    "--controller scsi,model=virtio-scsi --disk /srv/client.iso,device=cdrom,bus=scsi";

fn kvm_lab() -> KvmLab {
    let package = std::env::var_os("YAGURA_TEST_PACKAGE");
    let cache = yagura_lab::cache_dir().unwrap();
    KvmLab {
        package: package
            .expect("`cargo xtask test --kvm` builds the package for these tests")
            .into(),
        has_nested_kvm: has_nested_kvm(),
        cache: cache.join("kvm-hosts"),
    }
}

fn has_nested_kvm() -> bool {
    let allows_nesting = ["kvm_amd", "kvm_intel"].iter().any(|module| {
        let nested = std::fs::read_to_string(format!("/sys/module/{module}/parameters/nested"));
        nested.is_ok_and(|nested| nested.starts_with(['1', 'Y']))
    });
    let probe = async {
        let qemu = yagura_qemu::Program::find("qemu-system-x86_64".as_ref()).await?;
        yagura_qemu::accel::kvm_unusable_reason(&qemu, tempfile::tempdir()?.path()).await
    };
    allows_nesting && tokio::runtime::Runtime::new().unwrap().block_on(probe).unwrap().is_none()
}

/// Gives each host its own /srv/client.iso, which is really a tar file, and the first the disk
/// /srv/shared/pattern for `client churn`.
fn make_disks(hosts: &[&Host]) {
    let [archive, pattern] = ["client.iso", "pattern"].map(|name| hosts[0].scratch().join(name));
    let client = std::path::Path::new(&CLIENT.static_program);
    let mut tar = std::process::Command::new("tar");
    tar.args(["--transform=s/static-//", "-cf"])
        .arg(&archive)
        .arg("-C")
        .arg(client.parent().unwrap());
    tar.arg(client.file_name().unwrap()).ok();
    hosts.iter().for_each(|host| host.upload(&archive, "cat >/srv/client.iso"));
    write_pattern_disk(&pattern);
    hosts[0].upload(&pattern, "cat >/srv/shared/pattern");
}

/// There, the daemon tracks the writes to a domain's shared RAM itself.
fn keep_ram_files_on_tmpfs(host: &Host) {
    let line = r#"memory_backing_dir = "/dev/shm""#;
    host.sh(&format!("echo '{line}' >>/etc/libvirt/qemu.conf; systemctl try-restart libvirtd"))
        .ok();
}

fn install_client(domain: &Domain) {
    domain.sh("until [ -e /dev/sr0 ]; do sleep 1; done; tar -xf /dev/sr0 -C /usr/bin");
}

/// Leaves a stopped process with 96 MiB for [`under_pressure`]. Paging would stop if that and the
/// guest's other work fitted within `--keep`.
fn prepare_pressure(domain: &Domain) {
    domain.sh("client reread 96 && pkill -STOP -f '^client reread'");
}

/// Runs `work` while the guest reads more memory than `--keep` allows. The reader exits if it finds
/// a wrong word, which makes this fail.
#[track_caller]
fn under_pressure(domain: &Domain, work: impl FnOnce()) {
    domain.sh("pkill -CONT -f '^client reread'");
    work();
    domain.sh("pkill -STOP -f '^client reread'");
}

/// Keeps db under memory pressure until `count` more pages have been paged in.
#[track_caller]
fn force_page_ins(host: &Host, count: u64) {
    under_pressure(&host.domain("db"), || drop(wait_for_page_ins(host, "db", count)));
}

/// Waits until a daemon that was restarted has found db's kernel again.
#[track_caller]
fn wait_for_daemon(host: &Host) {
    poll("the daemon is back", || host.yagura("ps db").start().finish().0.success());
}

/// Has `client churn` check all of its memory, and writes to the root disk past the guest's cache.
#[track_caller]
fn verify_workload(domain: &Domain) {
    let report = domain.sh("set -e; client audit; date >/root/written; sync /root/written
        dd if=/root/written iflag=direct status=none | cmp - /root/written");
    assert!(report.starts_with("0 "), "the workload found bad pages: {report}");
}

#[track_caller]
fn migrate(from: &Host, vm: &str, to: &Host, options: &str) -> Value {
    let mut command = from.yagura(&format!("migrate {vm} --json --to {} {options}", to.name));
    serde_json::from_str(&command.ok_within(LONG_TIMEOUT)).unwrap()
}

/// Reboots host b, and checks on the guest's disk that the guest shut down cleanly.
#[track_caller]
fn assert_reboot_shuts_down_db(host: &Host) {
    // ext4's `needs_recovery` flag in the root partition, which only an unmount clears.
    let is_mounted = || {
        let (offset, flag) = ((64 << 20) + 1024 + 0x60, 4);
        let dump =
            host.sh(&format!("qemu-io -rU -c 'read -v {offset} 1' /srv/shared/db.qcow2")).ok();
        u8::from_str_radix(dump.split_whitespace().nth(1).unwrap(), 16).unwrap() & flag != 0
    };
    assert!(is_mounted());
    host.reboot();
    host.sh("mount /srv/shared").ok();
    assert!(!is_mounted(), "the guest did not shut down cleanly");
}

/// Like `eventually`, but sleeps between attempts to spare the host's single CPU.
#[track_caller]
fn poll(what: &str, mut condition: impl FnMut() -> bool) {
    eventually_within(LONG_TIMEOUT, what, || {
        condition() || (std::thread::sleep(Duration::from_secs(2)), false).1
    });
}

/// Waits until `count` more pages have been paged in, and returns the paging counters.
#[track_caller]
fn wait_for_page_ins(host: &Host, vm: &str, count: u64) -> Value {
    let mut paging = host.show(vm)["paging"].take();
    let enough = as_u64(&paging["page_ins"]) + count;
    poll("the guest pages", || {
        paging = host.show(vm)["paging"].take();
        as_u64(&paging["page_ins"]) >= enough
    });
    paging
}

/// What `doctor` says of each feature of a VM: "works", "untried", or why not.
fn doctor(host: &Host, vm: &str) -> impl Fn(&str) -> String + use<> {
    let checks = host.yagura(&format!("doctor {vm} --json")).json();
    move |feature| {
        let check =
            checks.as_array().unwrap().iter().find(|check| check["feature"] == feature).unwrap();
        check["why"]
            .as_str()
            .unwrap_or(if check["tried"] == true { "works" } else { "untried" })
            .into()
    }
}

/// Prints a long test's progress, with the elapsed time.
fn step(what: &str) {
    static START: std::sync::LazyLock<std::time::Instant> =
        std::sync::LazyLock::new(std::time::Instant::now);
    eprintln!("[{:4} s] {what}", START.elapsed().as_secs());
}
