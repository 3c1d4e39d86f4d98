//! The daemon installs the proxy in a guest, and upgrades an older one.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use yagura_testkit::{Guest, Lab, Mode, Run, eventually, kill_all};

use crate::sched::{PROXY_PID, wait_until_held};
use crate::{assert_contains, new_lab, with_test_tools};

fn write_executable(lab: &Lab, name: &str, contents: &[u8]) -> PathBuf {
    let path = lab.scratch().join(name);
    fs::write(&path, contents)
        .and(fs::set_permissions(&path, Permissions::from_mode(0o755)))
        .unwrap();
    path
}

/// Boots a guest that switches from its initramfs to another root, as a distribution does.
fn boot_with_switch_root<'a>(lab: &'a Lab, how: &str) -> Guest<'a> {
    let script = "#!/bin/busybox sh
export PATH=/bin; busybox mkdir /new; busybox mount -t sysfs sysfs /sys; busybox sleep 1; busybox umount /sys
busybox mount -t tmpfs root /new; busybox cp -a /bin /dev /etc /init /lib* /proc /root /run /sbin /sys /tmp /usr /var /new
echo real >/new/which; exec busybox switch_root /new /init";
    let init = write_executable(lab, "early", script.as_bytes()).display().to_string();
    let options = format!("--link serial --deliver {how} --file {init} --append rdinit={init}");
    let vm = lab.up("web", &with_test_tools(&options));
    let which = || vm.yagura("bpf web --guest-path /which -- cat /which").start().finish().1;
    eventually("the proxy is in the real root", || which() == "real\n");
    vm
}

#[test]
fn proxy_from_the_initramfs_survives_switch_root() {
    let lab = new_lab();
    let vm = boot_with_switch_root(&lab, "initramfs");
    // The oldest process restarts the proxy, which is its child. The newest may be an exiting worker.
    vm.sh(&format!("pid={PROXY_PID}; kill -9 $(cat /proc/$pid/task/$pid/children)")).ok();
    eventually("the proxy is back", || {
        vm.bpf(Mode::Mapped, "bpftool btf list").start().finish().0.success()
    });
}

#[test]
fn proxy_outside_the_guest_container_cannot_be_seen_or_killed_by_guest_root() {
    let lab = new_lab();
    let vm = boot_with_switch_root(&lab, "outside");
    let mut snoop = vm.bpf(Mode::Mapped, "stdbuf -oL /usr/sbin/execsnoop").start();
    snoop.expect("PID");
    assert!(!vm.sh("ps -o comm").ok().contains("yagura-proxy"));
    vm.sh("kill -9 -1").start().finish();
    vm.sh("client spin job").ok();
    snoop.expect("spin job");
    lab.yagura("hold web job").ok();
    wait_until_held(&vm, "job");
    drop(snoop);

    vm.sh("reboot -f").start().finish();
    assert_eq!(vm.sh("pidof job; cat /which").ok(), "real\n");
    assert_eq!(lab.yagura("vm stop web --json").json()["forced"], false);
}

#[test]
fn cloud_init_user_data_fits_the_openstack_size_limit() {
    // The limit counts after base64.
    assert!(new_lab().yagura("cloud-init").ok().len().div_ceil(3) * 4 < 1 << 16);
}

#[test]
fn older_proxy_is_upgraded_unless_its_options_forbid_it() {
    let lab = new_lab();
    let mut proxy = fs::read(lab.yagura("proxy-path").ok().trim()).unwrap();
    let current = env!("CARGO_PKG_VERSION");
    let name = format!("yagura-proxy/{current}");
    let at = proxy.windows(name.len()).position(|part| part == name.as_bytes()).unwrap();
    let older = format!("0.0.{}", "9".repeat(current.len() - 4));
    proxy[at + name.len() - current.len()..][..current.len()].copy_from_slice(older.as_bytes());
    let proxy = write_executable(&lab, "yagura-proxy", &proxy).display().to_string();

    let vm = lab.up("web", &format!("--link serial --no-proxy --file {proxy}"));
    for (option, expected) in [("--no-upgrade", &*older), ("--allow /sys", &older), ("", current)] {
        vm.sh(&format!("{proxy} --serial {option} >/dev/null 2>&1 &")).ok();
        eventually("the proxy has the expected version", || {
            vm.show()["proxy"]["version"] == expected
        });
        assert_contains(vm.bpf(Mode::Mapped, "bpftool btf list").ok(), "vmlinux");
        assert_eq!(vm.show()["proxy"]["version"], expected);
        vm.sh(&kill_all("KILL", "yagura-proxy")).ok();
        eventually("the outage is reported", || vm.show()["proxy"]["connected"] == false);
    }
}
