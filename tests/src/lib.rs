//! Drives the `yagura` command as a user would. Any failure panics with the command that ran.
#![forbid(unsafe_code)]

mod apt;
mod client;
mod domain;
mod kvm;
mod lab;
mod libvirt;
mod monitor;
mod process;
mod redis;
mod relay;
mod storage;

use std::thread::sleep;
use std::time::{Duration, Instant};

pub use apt::{
    build_module, debian_mirror, download_kernel, unpack_from, unpack_package, unpack_qemu,
};
pub use client::{Client, build_client, build_go_client};
pub use domain::{Domain, Virsh};
pub use kvm::{Host, KvmLab, Release};
pub use lab::{Guest, Lab, Mode};
pub use libvirt::{Image, Libvirt};
pub use monitor::Monitor;
pub use process::{Run, Running};
pub use redis::Redis;
pub use relay::{Frame, Relay};
pub use storage::LocalStorage;

/// Far longer than anything should take, on a slow and busy machine.
pub const TIMEOUT: Duration = Duration::from_secs(240);

/// Polls until `condition` is true, and panics after [`TIMEOUT`]. `what` describes the condition.
#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    eventually_within(TIMEOUT, what, condition);
}

#[track_caller]
pub fn eventually_within(timeout: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + timeout;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        sleep(Duration::from_millis(50));
    }
}

/// Whether a process exists, other than as a zombie.
pub fn is_alive(pid: u32) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit_once(") ").is_some_and(|(_, rest)| !rest.starts_with('Z'))
}

/// A guest's shell command that signals every process called `name`, and fails if there is none.
/// `killall` also fails if one of them exits first, as a proxy's worker or a short-lived child may.
pub fn kill_all(signal: &str, name: &str) -> String {
    format!(
        "(status=1; for pid in $(pidof {name}); do kill -{signal} $pid && status=0; done; exit $status)"
    )
}

/// Signals a process that the caller started.
#[track_caller]
pub fn signal(pid: u32, signal: rustix::process::Signal) {
    let pid = rustix::process::Pid::from_raw(pid as i32).expect("a pid is not zero");
    rustix::process::kill_process(pid, signal).expect("the process is there");
}
