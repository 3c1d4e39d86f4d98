//! eBPF tools that run on the host against a guest's kernel.

pub mod clocks;
pub mod connection;
pub mod file_cache;
mod queue_relay;
pub mod ram_access;
pub mod remote;
pub mod remote_server;
pub mod standing;

use std::time::Duration;

use yagura_vmm::Accel;

use crate::vm::instance::Vm;

/// About what it costs to wake a worker: polling for longer would lose more than it saves.
pub fn wake_time(vm: &Vm) -> Duration {
    Duration::from_micros(if vm.record().accel == Accel::Kvm { 50 } else { 300 })
}
