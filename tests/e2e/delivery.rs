//! The daemon gets the proxy into a guest, and replaces an older one.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use yagura_testkit::{Guest, Lab, Mode, Run, eventually};

use crate::sched::comes_to_rest;
use crate::{assert_contains, equipped, new_lab};

fn program(lab: &Lab, name: &str, contents: &[u8]) -> PathBuf {
    let path = lab.scratch().join(name);
    fs::write(&path, contents)
        .and(fs::set_permissions(&path, Permissions::from_mode(0o755)))
        .unwrap();
    path
}

/// It goes on from its initramfs to another root, as a distribution does.
fn switching_guest<'a>(lab: &'a Lab, how: &str) -> Guest<'a> {
    let script = "#!/bin/busybox sh
export PATH=/bin; busybox mkdir /new; busybox mount -t sysfs sysfs /sys; busybox sleep 1; busybox umount /sys
busybox mount -t tmpfs root /new; busybox cp -a /bin /dev /etc /init /lib* /proc /root /run /sbin /sys /tmp /usr /var /new
echo real >/new/which; exec busybox switch_root /new /init";
    let init = program(lab, "early", script.as_bytes()).display().to_string();
    let options = format!("--link serial --deliver {how} --file {init} --append rdinit={init}");
    let vm = lab.up("web", &equipped(&options));
    let which = || vm.yagura("bpf web --guest-path /which -- cat /which").start().finish().1;
    eventually("the proxy is in the real root", || which() == "real\n");
    vm
}

#[test]
fn through_the_initramfs_it_follows_the_guest_to_its_real_root() {
    let lab = new_lab();
    let vm = switching_guest(&lab, "initramfs");
    vm.sh("kill -9 $(pidof yagura-proxy | tr ' ' '\\n' | sort -n | tail -1)").ok();
    eventually("it is back", || {
        vm.bpf(Mode::Mapped, "bpftool btf list").start().finish().0.success()
    });
}

#[test]
fn outside_the_guests_container_its_root_can_neither_see_nor_kill_it() {
    let lab = new_lab();
    let vm = switching_guest(&lab, "outside");
    let mut snoop = vm.bpf(Mode::Mapped, "stdbuf -oL /usr/sbin/execsnoop").start();
    snoop.expect("PID");
    assert!(!vm.sh("ps -o comm").ok().contains("yagura-proxy"));
    vm.sh("kill -9 -1").start().finish();
    vm.sh("client spin job").ok();
    snoop.expect("spin job");
    lab.yagura("hold web job").ok();
    comes_to_rest(&vm, "job");
    drop(snoop);

    vm.sh("reboot -f").start().finish();
    assert_eq!(vm.sh("pidof job; cat /which").ok(), "real\n");
    assert_eq!(lab.yagura("vm stop web --json").json()["forced"], false);
}

#[test]
fn the_user_data_for_cloud_init_fits_what_openstack_takes() {
    // The limit counts after base64.
    assert!(new_lab().yagura("cloud-init").ok().len().div_ceil(3) * 4 < 1 << 16);
}

#[test]
fn an_older_proxy_is_upgraded_unless_its_owner_forbids_that() {
    let lab = new_lab();
    let mut proxy = fs::read(lab.yagura("proxy-path").ok().trim()).unwrap();
    let ours = env!("CARGO_PKG_VERSION");
    let name = format!("yagura-proxy/{ours}");
    let at = proxy.windows(name.len()).position(|part| part == name.as_bytes()).unwrap();
    let older = format!("0.0.{}", "9".repeat(ours.len() - 4));
    proxy[at + name.len() - ours.len()..][..ours.len()].copy_from_slice(older.as_bytes());
    let proxy = program(&lab, "yagura-proxy", &proxy).display().to_string();

    let vm = lab.up("web", &format!("--link serial --no-proxy --file {proxy}"));
    for (option, expected) in [("--no-upgrade", &*older), ("--allow /sys", &older), ("", ours)] {
        vm.sh(&format!("{proxy} --serial {option} >/dev/null 2>&1 &")).ok();
        eventually("it has its version", || vm.show()["proxy"]["version"] == expected);
        assert_contains(vm.bpf(Mode::Mapped, "bpftool btf list").ok(), "vmlinux");
        assert_eq!(vm.show()["proxy"]["version"], expected);
        vm.sh("killall -9 yagura-proxy").ok();
        eventually("it is missed", || vm.show()["proxy"]["connected"] == false);
    }
}
