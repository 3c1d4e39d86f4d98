//! Installs Debian packages that are missing.

use std::ffi::OsStr;
use std::io;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::run;

/// For the eBPF programs in crates/probes.
pub const BUILD: &[&str] = &["clang", "libbpf-dev"];
pub const DEMO: &[&str] =
    &["qemu-system-x86", "busybox-static", "bpftool", "libbpf-tools", "clang", "libbpf-dev"];
pub const TESTS: &[&str] = &[
    "iproute2",
    "bpftrace",
    "golang-github-cilium-ebpf-dev",
    "systemtap-sdt-dev",
    "redis-tools",
    "openssl",
    "libvirt-daemon",
    "libvirt-clients",
    "qemu-utils",
    "patchelf",
    "libpcap0.8",
];
/// To build the images of KVM hosts and their guests, and to reach those hosts.
pub const KVM_TESTS: &[&str] = &[
    "mmdebstrap",
    "binutils",
    "e2fsprogs",
    "fdisk",
    "mtools",
    "syslinux",
    "syslinux-common",
    "openssh-client",
];
pub const SLOW_TESTS: &[&str] = &["bpfcc-tools", "make"];
pub const BENCH: &[&str] = &["python3-venv"];
pub const DIST: &[&str] = &["clang", "libbpf-dev", "binutils"];

pub fn install(packages: &[&str]) -> Result<()> {
    let mut missing = Vec::new();
    for &package in packages {
        let query =
            Command::new("dpkg-query").args(["-Wf", "${db:Status-Status}", package]).output();
        let needed = || {
            format!(
                "cannot run dpkg-query. Setup needs Debian's package tools to install {}",
                packages.join(", ")
            )
        };
        if query.with_context(needed)?.stdout != b"installed" {
            missing.push(package);
        }
    }
    if !missing.is_empty() || !kernels_are_listed() {
        // One unreachable third-party source must not stop us. A missing package fails the next
        // step.
        let _ = run(apt_get().arg("update"));
    }
    if !missing.is_empty() {
        eprintln!("Installing {}", missing.join(" "));
        run(apt_get().args(["install", "--yes", "--no-install-recommends"]).args(missing))?;
    }
    Ok(())
}

/// Fails if a package in [`BUILD`] is missing. It asks clang, not dpkg, so that it works on any
/// distribution.
pub fn require_build_packages() -> Result<()> {
    let mut clang = Command::new("clang");
    clang.args(["-E", "-include", "bpf/bpf_helpers.h", "-xc", "/dev/null"]);
    ensure!(
        clang.output().is_ok_and(|output| output.status.success()),
        "cannot compile crates/probes: clang or libbpf's headers are missing. Install {}, or run \
         `cargo xtask setup`",
        BUILD.join(" and ")
    );
    Ok(())
}

/// The lab downloads its kernels through apt, which needs package lists for that.
fn kernels_are_listed() -> bool {
    let depends = Command::new("apt-cache").args(["depends", "linux-image-cloud-amd64"]).output();
    depends.is_ok_and(|output| output.stdout.split(|&byte| byte == b'\n').count() > 2)
}

pub fn as_root(program: impl AsRef<OsStr>) -> Command {
    let mut command =
        Command::new(if rustix::process::geteuid().is_root() { "env" } else { "sudo" });
    command.arg(program);
    command
}

fn apt_get() -> Command {
    let mut command = as_root("DEBIAN_FRONTEND=noninteractive");
    // Standard output is for results.
    command.args(["apt-get", "--quiet"]).stdout(io::stderr());
    command
}
