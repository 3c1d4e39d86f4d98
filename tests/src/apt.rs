//! Packages of any Debian suite, downloaded without touching the machine's own sources.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::Run;

/// The Debian mirror that this machine uses.
pub fn debian_mirror() -> String {
    let ours = ["indextargets", "--format", "$(REPO_URI)", "Label: Debian"];
    let mirrors = Command::new("apt-get").args(ours).ok();
    mirrors.lines().next().expect("apt knows a Debian mirror").into()
}

/// Unpacks a package of the machine's own suite, whose installation would start a service.
pub fn unpack_package(name: &str, into: &Path) {
    fs::create_dir_all(into).unwrap();
    Command::new("apt-get").args(["download", name]).current_dir(into).ok();
    unpack_all(into);
}

/// Returns a function that builds apt commands for `suite`, which download to the folder `into`.
fn apt_for(suite: &str, into: &Path) -> impl Fn(&str) -> Command {
    let mirror = debian_mirror();
    fs::create_dir_all(into.join("lists/partial")).unwrap();
    let keys = "signed-by=/usr/share/keyrings/debian-archive-keyring.gpg";
    fs::write(into.join("sources.list"), format!("deb [{keys}] {mirror} {suite} main\n")).unwrap();
    let apt = move |program: &str| {
        let mut apt = Command::new(program);
        for (option, file) in [
            ("Etc::SourceList", "sources.list"),
            ("Etc::SourceParts", "none"),
            ("State::Lists", "lists"),
            ("Cache", ""),
        ] {
            apt.arg(format!("-oDir::{option}={}", into.join(file).display()));
        }
        apt.arg("-oDir::State::Status=/dev/null").current_dir(into);
        apt
    };
    apt("apt-get").arg("update").ok();
    apt
}

fn packages_in(dir: &Path) -> impl Iterator<Item = String> {
    let files = fs::read_dir(dir).unwrap().map(|file| file.unwrap().path().display().to_string());
    files.filter(|file| file.ends_with(".deb"))
}

/// Downloads the versioned kernel packages that a metapackage of `suite` leads to. Returns them as
/// the lab's `--kernel` takes them.
pub fn download_kernel(suite: &str, metapackage: &str, into: &Path) -> String {
    let apt = apt_for(suite, into);
    let needed = apt("apt-cache").args(["depends", "--recurse", "--important", metapackage]).ok();
    let versioned = |name: &&str| name.starts_with("linux-") && name.contains('.');
    apt("apt-get").arg("download").args(needed.lines().filter(versioned)).ok();
    packages_in(into).collect::<Vec<_>>().join(",")
}

/// Builds a module for a kernel of the machine's own suite, given as `uname -r` prints it.
pub fn build_module(source: &Path, release: &str, into: &Path) -> PathBuf {
    let ours = format!("linux-headers-{release}");
    let needed = Command::new("apt-cache").args(["depends", &ours]).ok();
    let named = |part: &str| needed.split_whitespace().find(|name| name.contains(part)).unwrap();
    let common = named("-common");
    for package in [&ours, common, named("linux-kbuild")] {
        unpack_package(package, into);
    }
    let (headers, build) = (into.join("usr/src"), into.join("build"));
    let makefile = format!("include {}/Makefile\n", headers.join(common).display());
    fs::write(headers.join(&ours).join("Makefile"), makefile).unwrap();
    fs::create_dir(&build).and(fs::copy(source, build.join("built.c"))).unwrap();
    fs::write(build.join("Kbuild"), "obj-m := built.o\n").unwrap();
    let mut make = Command::new("make");
    make.arg("-C").arg(headers.join(ours)).arg(format!("M={}", build.display()));
    make.args(["CC=gcc", "modules"]).ok();
    build.join("built.ko")
}

pub(crate) fn unpack_all(dir: &Path) {
    packages_in(dir)
        .for_each(|file| _ = Command::new("dpkg-deb").args(["-x", &file]).arg(dir).ok());
}

/// Unpacks packages of any suite, without their dependencies.
pub fn unpack_from(suite: &str, packages: &[&str], into: &Path) {
    apt_for(suite, into)("apt-get").arg("download").args(packages).ok();
    unpack_all(into);
}

/// Unpacks a suite's QEMU, and returns the folder to put first on the PATH.
pub fn unpack_qemu(suite: &str, into: &Path) -> PathBuf {
    let packages = ["qemu-system-x86", "qemu-system-data", "seabios"];
    // libvirt makes QEMU load every module, and QEMU aborts on a module from the machine's own
    // version.
    let modules = ["qemu-system-common", "qemu-system-modules-opengl", "qemu-system-modules-spice"];
    unpack_from(suite, &[packages, modules].concat(), into);
    let (bin, usr) = (into.join("bin"), into.join("usr").display().to_string());
    let script = format!(
        "#!/bin/sh
        export QEMU_MODULE_DIR={usr}/lib/x86_64-linux-gnu/qemu
        exec {usr}/bin/qemu-system-x86_64 -L {usr}/share/seabios -L {usr}/share/qemu \"$@\"\n"
    );
    fs::create_dir_all(&bin).and(fs::write(bin.join("qemu-system-x86_64"), script)).unwrap();
    fs::set_permissions(bin.join("qemu-system-x86_64"), Permissions::from_mode(0o755)).unwrap();
    bin
}
