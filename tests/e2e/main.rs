//! End-to-end tests with the real binary, QEMU, Debian's kernels and Debian's tools.
//!
//! Tests that take minutes are ignored here, and run by `cargo xtask test --all`.

mod adoption;
mod agentless_hold;
mod calls;
mod chaos;
mod compatibility;
mod daemon;
mod damaged_ram;
mod default_domains;
mod domains;
mod drop_in;
mod encryption;
mod evacuate;
mod hooks;
mod introspect;
mod keep;
mod kvm;
mod lab;
mod lifetimes;
mod local_disks;
mod malicious_proxy;
mod migration;
mod monitors;
mod namespaces;
mod newer_tools;
mod package;
mod proxy;
mod proxy_install;
mod resuming;
mod reused_pages;
mod rings;
mod sandbox;
mod sched;
mod service;
mod setup;
mod slow;
mod stores;
mod switchover;
mod tamper;
mod tools;
mod valkey;
mod watch;
mod watch_exceptions;
mod workload;

use std::path::Path;
use std::sync::LazyLock;

use yagura_testkit::{Client, Lab, build_client};

const YAGURA: &str = env!("CARGO_BIN_EXE_yagura");

static CLIENT: LazyLock<Client> =
    LazyLock::new(|| build_client(&Path::new(env!("CARGO_TARGET_TMPDIR")).join("client")));

/// A path in the source tree.
fn source_path(path: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path).canonicalize().unwrap()
}

fn new_lab() -> Lab {
    Lab::new(YAGURA)
}

/// Returns `lab up` options that install the test client and bpftool, followed by `more`.
fn with_test_tools(more: &str) -> String {
    format!("--with {} --with {} --with bpftool {more}", CLIENT.program, CLIENT.object)
}

/// The test client's command line on the host.
fn client(args: &str) -> String {
    format!("{} {args}", CLIENT.program)
}

#[track_caller]
fn assert_contains(text: impl AsRef<str>, part: &str) {
    assert!(text.as_ref().contains(part), "{part:?} is not in:\n{}", text.as_ref());
}
