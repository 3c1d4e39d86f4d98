//! What the daemon and the proxy agree on about naming and holding a process.

use std::time::Duration;

/// The unit of a process's start time in the guest's /proc.
pub const TICK_NS: u64 = 10_000_000;
/// How long the proxy holds without being asked again.
pub const LEASE: Duration = Duration::from_millis(1500);

/// /proc and the kernel's own field come from two clocks, which are read a moment apart.
pub fn is_same_start(ticks: u64, other: u64) -> bool {
    ticks.abs_diff(other) <= 1
}

pub fn is_ours(name: &[u8]) -> bool {
    name == b"yagura-proxy" || name == b"yagura-lab-agen"
}

/// Whether a process is never held, like the kernel's threads.
pub fn is_spared(pid: u32, name: &[u8]) -> bool {
    pid == 1 || name == b"qemu-ga" || is_ours(name)
}
