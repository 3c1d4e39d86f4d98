//! Tests that take minutes.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use yagura_testkit::{Lab, Mode, Run, download_kernel};

use crate::lab::check_demo;
use crate::{YAGURA, assert_contains, new_lab};

const LONG_TIMEOUT: Duration = Duration::from_secs(1800);

#[test]
#[ignore = "builds everything afresh; run by `cargo xtask test --all`"]
fn cargo_install_gives_one_binary_that_runs_the_demo() {
    let checkout = crate::source_path("");
    let root = tempfile::tempdir().unwrap();
    let mut install = Command::new(env!("CARGO"));
    install.args([
        "install",
        "--git",
        &format!("file://{}", checkout.display()),
        "yagura",
        "--root",
    ]);
    let (status, _, errors) =
        install.arg(root.path()).current_dir("/").start().finish_within(LONG_TIMEOUT);
    assert!(status.success(), "{errors}");
    assert_eq!(root.path().join("bin").read_dir().unwrap().count(), 1);
    check_demo(&Lab::new(root.path().join("bin/yagura")));
}

/// Boots a kernel from its packages, and tests introspection, the watch and tools on it.
fn check_kernel(suite: &str, metapackage: &str, release: &str) {
    let lab = new_lab();
    let kernel =
        format!("--kernel {}", download_kernel(suite, metapackage, &lab.scratch().join("apt")));
    crate::introspect::check(&format!("{kernel} --memory 1GiB"));
    crate::watch::check(kernel.trim_start_matches("--kernel "));
    let vm = lab.up("web", &crate::with_test_tools(&kernel));
    assert_contains(vm.bpf(Mode::Mapped, "uname -r").ok(), release);
    vm.bpf(Mode::Mapped, &crate::client("waits")).ok();
}

#[test]
#[ignore = "downloads a kernel; run by `cargo xtask test --all`"]
fn introspection_watch_and_tools_work_on_linux_5_10() {
    check_kernel("bullseye", "linux-image-cloud-amd64", "5.10.");
}

#[test]
#[ignore = "downloads a kernel; run by `cargo xtask test --all`"]
fn introspection_watch_and_tools_work_with_preempt_rt() {
    check_kernel("bookworm", "linux-image-rt-amd64", "-rt-amd64");
}

#[test]
#[ignore = "downloads a kernel; run by `cargo xtask test --all`"]
fn introspection_watch_and_tools_work_on_linux_7() {
    check_kernel("trixie-backports", "linux-image-cloud-amd64", "7.");
}

/// A lab guest plays the host, since not every machine has /dev/vhost-vsock.
#[test]
#[ignore = "boots a guest inside a guest; run by `cargo xtask test --all`"]
fn link_works_over_kernel_vhost_vsock() {
    let lab = new_lab();
    let inner = lab.up("inner", "");
    let (kernel, initramfs) = inner.boot_files();
    let needs = [
        YAGURA,
        "bpftool",
        "qemu-system-x86_64",
        "/usr/lib/x86_64-linux-gnu/qemu/accel-tcg-x86_64.so",
        "/usr/share/seabios/bios-256k.bin",
        "/usr/share/qemu/kvmvapic.bin",
        "/usr/share/qemu/linuxboot_dma.bin",
        &kernel,
        &initramfs,
    ];
    let with = needs.iter().filter(|file| !file.starts_with('/') || Path::new(file).exists());
    let with: String = with.map(|file| format!("--with {file} ")).collect();
    let host = lab
        .up("host", &format!("--memory 2GiB --link none --no-proxy --module vhost_vsock {with}"));
    drop(inner);
    lab.yagura("vm stop inner --force").ok();

    let script = r#"
        set -e
        export HOME=/root QEMU_MODULE_DIR=/usr/bin
        cd /usr/bin
        cat >web.toml <<END
memory = "256MiB"
accel = "tcg"
cpu = "qemu64"
kernel = "$(echo vmlinuz-*)"
initrd = "initramfs"
append = "console=ttyS0 quiet no_timer_check"
qemu_args = ["-L", "/usr/bin"]
END
        yagura daemon >/tmp/log 2>&1 &
        until yagura vm list; do sleep 1; done
        yagura vm start web.toml
        until yagura vm list | grep vsock; do sleep 5; done
        yagura bpf web -- bpftool map create /sys/fs/bpf/m type hash key 4 value 4 entries 1 name nested
        yagura bpf web --copy -- bpftool map list
        test ! -e /sys/fs/bpf/m
    "#;
    let (status, output, errors) = host.sh(script).start().finish_within(LONG_TIMEOUT);
    assert!(status.success(), "{output}\n{errors}");
    assert_contains(output, "name nested");
}

#[test]
#[ignore = "takes minutes; run by `cargo xtask test --all`"]
fn ten_thousand_holds_leave_both_kernels_unharmed() {
    for kernel in ["6.1", "6.12"] {
        crate::sched::check_holds_are_transparent(&format!("--kernel {kernel}"), 10_000);
        crate::agentless_hold::check_agentless_holds(kernel, 10_000);
    }
}

#[test]
#[ignore = "needs a host that lets QEMU map 256 GiB; run by `cargo xtask test --all`"]
fn sparse_256_gib_guest_migrates_splits_and_survives_daemon_restarts() {
    let lab = new_lab();
    // Without `mem=1G`, the kernel would write 4 GiB of `struct page`.
    let vm = lab.up(
        "web",
        &crate::with_test_tools("--link serial --memory 256GiB --overcommit --append mem=1G"),
    );
    vm.sh("client churn 128 3000").ok();
    for options in ["", "--keep 128M", "--keep 128M"] {
        let report = vm.migrate(options);
        eprintln!("{options:?}: {} ms, down {} ms", report["total_ms"], report["downtime_ms"]);
        assert!(crate::workload::as_u64(&report["bytes_sent"]) < 2 << 30, "{report}");
        lab.kill(vm.host());
        lab.yagura(&format!("lab start {}", vm.host())).ok();
        crate::workload::verify_workload(&vm);
    }
    let table = yagura_guest_ram::split_marker(&vm.ram_file());
    assert!(yagura_guest_ram::allocated_bytes(&table) < 16 << 20);
}
