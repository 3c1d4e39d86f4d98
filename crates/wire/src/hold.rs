//! Rules for identifying and holding a guest process, shared by the daemon and the proxy.

use std::time::Duration;

/// The unit of a process's start time in the guest's /proc.
pub const TICK_NS: u64 = 10_000_000;
/// How long the proxy keeps processes held unless the daemon renews the request.
pub const LEASE: Duration = Duration::from_millis(1500);

/// Allows one tick of difference: /proc and the kernel's own field come from two clocks,
/// which are read a moment apart.
pub fn is_same_start(ticks: u64, other: u64) -> bool {
    ticks.abs_diff(other) <= 1
}

pub fn is_yagura_process(name: &[u8]) -> bool {
    name == b"yagura-proxy" || name == b"yagura-lab-agen"
}

/// Whether a process is exempt from holds, as kernel threads also are.
pub fn is_exempt(pid: u32, name: &[u8]) -> bool {
    pid == 1 || name == b"qemu-ga" || is_yagura_process(name)
}
