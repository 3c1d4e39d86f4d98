//! Yagura's own eBPF programs.
//!
//! They are loaded in a child process under the shim, so that aya parses the guest's BTF outside
//! the daemon. [`trace`] implements `yagura trace`. The CPU meter replaces introspection when a
//! guest's memory cannot be read: [`run_meter`] writes records, which the daemon parses with a
//! [`Decoder`].
#![forbid(unsafe_code)]

mod load;
mod meter;
mod record;
mod trace;

pub use meter::run_meter;
pub use record::{Decoder, MAX_PROCESSES};
pub use trace::{Action, Event, Topic, trace};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot read the guest's BTF: {}. The guest needs a kernel with CONFIG_DEBUG_INFO_BTF, \
         and /sys mounted",
        with_causes(.0)
    )]
    Btf(#[from] aya::BtfError),
    #[error("cannot load Yagura's eBPF program in the guest: {}. {}", with_causes(.0), NEEDS)]
    Load(#[from] aya::EbpfError),
    #[error(
        "cannot load or attach Yagura's eBPF program in the guest: {}. {}",
        with_causes(.0),
        NEEDS
    )]
    Program(#[from] aya::programs::ProgramError),
    #[error("cannot list the guest's processes: {}. {}", with_causes(.0), NEEDS)]
    List(#[from] aya::programs::links::LinkError),
    #[error("cannot read a map of Yagura's eBPF program: {}. {}", with_causes(.0), NEEDS)]
    Ring(#[from] aya::maps::MapError),
    #[error(
        "Yagura's eBPF object has no program or map named {0}. This is a bug in Yagura; please \
         report it"
    )]
    Missing(&'static str),
    #[error(
        "the program that measures the guest's CPU use reports {0}. Keep the guest below 32,768 \
         processes and runnable threads. If it has fewer and is trustworthy, report a bug"
    )]
    InvalidData(&'static str),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

const NEEDS: &str = "The guest needs free memory, a proxy that runs as root, and Linux 5.10 or \
    later with CONFIG_BPF_EVENTS and without lockdown=confidentiality. See also `yagura doctor VM`";

/// aya leaves the errno out of most of its messages, and keeps it in their sources.
fn with_causes(error: &dyn std::error::Error) -> String {
    let (mut message, mut next) = (error.to_string(), error.source());
    while let Some(cause) = next {
        let text = cause.to_string();
        if !message.contains(&text) {
            message = format!("{message}: {text}");
        }
        next = cause.source();
    }
    message
}
