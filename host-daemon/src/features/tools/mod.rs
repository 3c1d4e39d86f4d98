//! eBPF tools that run on the host against a guest's kernel.

pub mod clocks;
pub mod file_cache;
pub mod standing;
