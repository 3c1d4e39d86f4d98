//! Watches guest kernels, and repairs or reboots them.

mod control;
mod files;
mod watched_vm;

pub use control::{Watch, Watches};
