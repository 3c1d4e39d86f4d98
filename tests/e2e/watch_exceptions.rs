//! Cases in which a watch with `--on-anomaly reboot` must not reboot the guest.

use yagura_testkit::{Run, build_module, eventually};

use crate::reused_pages::with_second_kernel;
use crate::watch::{findings, next_finding, start_watch, status_after_next_pass, watch_status};
use crate::{assert_contains, new_lab, source_path, with_test_tools};

#[test]
#[ignore = "takes a minute; run by `cargo xtask test --all`"]
fn kdump_kernel_is_not_rebooted() {
    let lab = new_lab();
    let options =
        with_second_kernel(&lab, &with_test_tools("--link serial --memory 1GiB --cpus 2"));
    let vm = lab.up_with_append("web", &options, "crashkernel=320M");
    vm.sh("cd /usr/bin; client kexec vmlinuz initramfs crash").ok();
    start_watch(&vm, "--on-anomaly reboot --stall 2s");
    let _dying = vm.sh("echo c >/proc/sysrq-trigger").start();
    let found = next_finding(&vm, &mut 0);
    assert_contains(&found, "panic reported");
    assert_contains(&found, "not rebooted: the guest's kdump kernel is saving a crash dump");
    eventually("the kdump kernel runs", || {
        vm.sh("test -e /proc/vmcore").start().finish().0.success()
    });
    vm.sh("sleep 6; cat /proc/vmcore >/dev/null").ok();
    let all = findings(&watch_status(&vm), 0);
    assert!(all.len() <= 2 && all.iter().all(|line| line.contains(" reported ")), "{all:#?}");

    let _rebooting = vm.sh("reboot -f").start();
    eventually("the guest is back", || {
        vm.sh("test ! -e /proc/vmcore").start().finish().0.success()
    });
    let mut seen = findings(&status_after_next_pass(&vm), 0).len();
    let _dying = vm.sh("echo c >/proc/sysrq-trigger").start();
    assert_contains(next_finding(&vm, &mut seen), "panic rebooted");
    // Skip the check on drop, since the console shows both panics.
    std::mem::forget(vm);
}

#[test]
#[ignore = "downloads kernel headers; run by `cargo xtask test --all`"]
fn live_patch_is_not_reported_or_reverted() {
    let lab = new_lab();
    let release = lab.up("seed", "").sh("uname -r").ok();
    let (source, folder) = (source_path("tests/modules/livepatch.c"), lab.scratch().join("module"));
    let module = build_module(&source, release.trim(), &folder);
    let vm = lab.up("web", &format!("--with {}", module.display()));
    let settle = "while grep -qs 1 /sys/kernel/livepatch/*/transition; do sleep 0.1; done";
    start_watch(&vm, "--on-anomaly reboot");
    for is_in_baseline in [false, true] {
        vm.sh(&format!("insmod /usr/bin/built.ko && {settle}")).ok();
        if is_in_baseline {
            vm.yagura("watch stop web").ok();
            start_watch(&vm, "--on-anomaly reboot");
        }
        status_after_next_pass(&vm);
        status_after_next_pass(&vm);
        assert_eq!(vm.sh("cat /proc/cmdline").ok(), "patched\n");
        vm.sh(&format!("echo 0 >/sys/kernel/livepatch/built/enabled; {settle}; until rmmod built; do sleep 0.1; done")).ok();
        status_after_next_pass(&vm);
        assert_eq!(findings(&status_after_next_pass(&vm), 0), [""; 0]);
        assert_contains(vm.sh("cat /proc/cmdline").ok(), "console=");
    }
}
