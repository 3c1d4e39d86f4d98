//! One pass over a running x86-64 Linux kernel: its bytes, lists, credentials and liveness.
//!
//! The same code runs in a thread, in a confined process and in a micro-VM, so it needs no standard
//! library, no allocator and no system call. It reads a [`CheckInput`] and the guest's RAM, and
//! writes only its [`CheckState`]. On a running guest a race can look like a finding; on a paused
//! one it cannot, since whatever the kernel has locked is skipped.
#![cfg_attr(not(test), no_std)]

mod bytes;
mod credentials;
pub mod input;
mod links;
mod liveness;
mod mapped_ram;
pub mod modules;
pub mod patches;
pub mod report;
mod tasks;

use bytemuck::{Pod, Zeroable};
use yagura_walk::{Kernel, Memory, Result};

pub use bytes::GAP;
pub use input::CheckInput;
use mapped_ram::MappedRam;
pub use mapped_ram::{Mappings, MonitorRequest};
use report::Report;

/// The report of a pass, and the state that it keeps for the next. All zeros is the initial state.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct CheckState {
    pub report: Report,
    listed: tasks::PidBitmap,
    tracker: credentials::CredentialTracker,
}

fn pass(
    input: &CheckInput,
    memory: &MappedRam,
    CheckState { report, listed, tracker }: &mut CheckState,
) {
    let kernel = Kernel { memory, map: input.plan.address_map() };
    report.clear();
    let outcomes = [
        liveness::sample(&kernel, &input.plan.liveness, &mut report.liveness),
        bytes::check(&kernel, input, report),
        modules::check(&kernel, &input.plan.modules, report),
        tasks::check(&kernel, input.plan, listed, tracker, report),
    ];
    for (part, outcome) in outcomes.into_iter().enumerate() {
        if outcome.is_err() {
            report.add(report::Finding::new(report::Cause::Unreadable, part as u64));
        }
    }
}

/// Whether the mutex whose owner field is at `owner` is held. Zero means that this kernel has no
/// such mutex.
pub fn is_mutex_held<M: Memory>(kernel: &Kernel<M>, owner: u64) -> Result<bool> {
    // The low bits are flags.
    Ok(owner != 0 && kernel.u64(owner, 0)? > 7)
}

/// The kernel's own `hash_64`, before its shift.
fn hash_64(value: u64) -> u64 {
    value.wrapping_mul(0x61c8_8646_80b5_83eb)
}

fn digest(words: impl IntoIterator<Item = u64>) -> u64 {
    words.into_iter().fold(1, |sum, word| hash_64(sum ^ word).rotate_left(29))
}
