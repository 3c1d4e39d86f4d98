//! The product as users meet it: the real binary, QEMU, Debian's kernels and Debian's tools.
//!
//! Tests that take minutes are ignored here, and run by `cargo xtask test --all`.

mod adoption;
mod calls;
mod chaos;
mod compatibility;
mod daemon;
mod damaged_ram;
mod delivery;
mod domains;
mod hooks;
mod hostile;
mod introspect;
mod kvm;
mod lab;
mod lifetimes;
mod migration;
mod namespaces;
mod package;
mod proxy;
mod reused_pages;
mod rings;
mod sched;
mod sealing;
mod service;
mod signals;
mod slow;
mod stores;
mod switchover;
mod tamper;
mod tools;
mod valkey;
mod view;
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
fn checkout(path: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path).canonicalize().unwrap()
}

fn new_lab() -> Lab {
    Lab::new(YAGURA)
}

/// Options for a guest that has the test client and bpftool.
fn equipped(more: &str) -> String {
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
