//! The crate's error type.

use std::sync::Arc;

use crate::{Capability, Fault};

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "no running Linux kernel was found in guest memory. If the guest is still booting, try \
         again once it has booted. Otherwise see introspection.md in the manual for the supported \
         guests"
    )]
    NoKernel,
    #[error(
        "Yagura does not support {capability} for a {system} guest. See introspection.md \
         in the manual for the supported guests"
    )]
    Unsupported { system: &'static str, capability: Capability },
    #[error(
        "{purpose} needs a {needed} guest, but this guest runs {system}. See \
         introspection.md in the manual for the supported guests"
    )]
    WrongSystem { purpose: &'static str, needed: &'static str, system: &'static str },
    /// The kernel's description of its own symbols or types is absent or damaged.
    #[error(transparent)]
    Metadata(Arc<dyn std::error::Error + Send + Sync>),
    #[error(
        "the guest kernel has no {0}. It must be Linux 5.10 or later with CONFIG_KALLSYMS_ALL. \
         If it is, report a bug"
    )]
    Missing(String),
    #[error("the guest has no user-space process with pid {0}. `yagura ps` lists its processes")]
    NoProcess(u32),
    #[error(
        "the guest has too many {0} to list within the limit of 32 MiB. List them from inside \
         the guest instead"
    )]
    TooMany(&'static str),
    #[error(
        "the program that measures the CPU time of the guest's processes has ended. Check the \
         guest's proxy with `yagura doctor VM`"
    )]
    MeterEnded,
    #[error("{0}")]
    Ram(String),
    #[error(transparent)]
    Fault(#[from] Fault),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;
