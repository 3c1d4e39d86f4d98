//! A local libvirt daemon, and its QEMU domains.
//!
//! It speaks libvirt's own RPC protocol, whose procedures never change once released. The bindings to the
//! C library would make every host need that, and lack both the monitor's events and a migration's phases.
#![forbid(unsafe_code)]

mod domain;
mod migrate;
mod rpc;
mod uri;
mod xdr;
mod xml;

use std::io;
use std::path::PathBuf;

pub use domain::{Domain, Hypervisor, Listed, Notice, State};
pub use migrate::{Arrival, Passport};
pub use uri::Uri;
pub use xml::{LINK_XML, Makeup};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "{0:?} is not a local libvirt. Give qemu:///system or qemu:///session, with ?socket=PATH if need be"
    )]
    BadUri(String),
    #[error("cannot reach libvirt at {0}: {1}. See `libvirt` in the daemon's config")]
    Unreachable(PathBuf, io::Error),
    #[error("libvirt asks for a password, which the daemon cannot give")]
    Password,
    #[error("libvirt has hung up")]
    Closed,
    #[error("libvirt does not answer: timed out after {1:?} waiting for its call {0}")]
    Timeout(&'static str, std::time::Duration),
    #[error("libvirt's answer makes no sense")]
    Garbled,
    #[error("libvirt: {message}")]
    Refused { code: u32, message: String },
    #[error(
        "its QEMU is not the process in {0}. The daemon must share libvirt's PID namespace and /run"
    )]
    NoProcess(PathBuf),
}

impl Error {
    /// As when a domain does not run, or is not defined.
    fn is_moot(&self) -> bool {
        matches!(self, Self::Refused { code: 42 | 55, .. })
    }
}

type Result<T, E = Error> = std::result::Result<T, E>;
