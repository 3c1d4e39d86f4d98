//! Builds the shim and the guest programs, so that `yagura` installs as one file.
//!
//! Stable cargo cannot depend on another package's binaries, so this runs a cargo of its own.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const TARGET: &str = "x86_64-unknown-linux-gnu";
const STATIC: &[&str] = &["-Ctarget-feature=+crt-static", "-Crelocation-model=static"];
const SOURCES: &[&str] = &[
    "Cargo.lock",
    "Cargo.toml",
    "crates/checks",
    "crates/forward",
    "crates/guest-ram",
    "crates/lab-agent",
    "crates/micro-vm",
    "crates/walk",
    "crates/wire",
    "guest-proxy",
    "shim-preload",
];

fn main() {
    let dir = |name| PathBuf::from(env::var_os(name).expect("cargo sets this"));
    let (root, out) = (dir("CARGO_MANIFEST_DIR").join("../.."), dir("OUT_DIR"));
    for source in SOURCES {
        println!("cargo::rerun-if-changed={}", root.join(source).display());
    }
    // Beside the profiles' folders, so that debug, release and clippy builds share it.
    let shared =
        out.ancestors().nth(2).filter(|dir| dir.ends_with("build")).and(out.ancestors().nth(4));
    let target_dir = shared.unwrap_or(&out).join("embedded-parts");

    let bare = [STATIC, &["-Clink-arg=-nostartfiles", "-Clink-arg=-Wl,--entry=enter"]].concat();
    for (package, file, flags) in [
        ("yagura-shim", "libyagura_shim.so", &[][..]),
        ("yagura-proxy", "yagura-proxy", STATIC),
        ("yagura-lab-agent", "yagura-lab-agent", STATIC),
        ("yagura-micro-vm", "yagura-micro-vm", &bare),
    ] {
        build(&root, &target_dir, package, flags);
        let built = target_dir.join(TARGET).join("embedded").join(file);
        fs::copy(&built, out.join(file)).unwrap_or_else(|e| panic!("{}: {e}", built.display()));
    }
}

fn build(root: &Path, target_dir: &Path, package: &str, flags: &[&str]) {
    let mut cargo = Command::new(env::var_os("CARGO").expect("cargo sets this"));
    cargo.current_dir(root).args(["rustc", "--locked", "--profile=embedded", "--target", TARGET]);
    cargo.args(["--package", package, "--target-dir"]).arg(target_dir).arg("--").args(flags);
    // The outer build's lints, CPU and instrumentation are not meant for guests.
    for name in ["CARGO_ENCODED_RUSTFLAGS", "RUSTFLAGS", "RUSTC_WORKSPACE_WRAPPER", "CLIPPY_ARGS"] {
        cargo.env_remove(name);
    }
    let status = cargo.status().expect("cargo runs");
    assert!(status.success(), "cannot build {package}");
}
