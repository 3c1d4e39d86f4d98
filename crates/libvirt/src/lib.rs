//! A local libvirt daemon, and its QEMU domains.
//!
//! It speaks libvirt's own RPC protocol, whose procedures never change once released. The bindings to the
//! C library would make every host need that, and lack both the monitor's events and a migration's phases.
#![forbid(unsafe_code)]

mod disk_xml;
mod domain;
mod listing;
mod memory_xml;
mod migrate;
mod pools;
mod rpc;
mod uri;
mod xdr;
mod xml;

use std::io;
use std::path::PathBuf;

pub use disk_xml::without_backing_chains;
pub use domain::{Domain, DomainRef, Hypervisor, MonitorNotice, State};
pub use listing::{DomainMemory, HugePageSize};
pub use memory_xml::MemoryXml;
pub use migrate::{IncomingMigration, MigrationParams};
pub use uri::Uri;
pub use xml::{DomainConfig, LINK_XML};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "{0:?} is not the URI of a local libvirt. Use qemu:///system or qemu:///session, \
         optionally with ?socket=PATH, where PATH is absolute"
    )]
    BadUri(String),
    #[error(
        "cannot reach libvirt at {0}: {1}. Check that libvirt is running, and that the daemon's \
         user may use that socket, which the `libvirt` key in the daemon's config selects"
    )]
    Unreachable(PathBuf, io::Error),
    #[error(
        "libvirt asks for a password, which the daemon cannot give. Run the daemon as a user \
         that libvirt admits without one, such as root"
    )]
    Password,
    #[error("libvirt closed the connection. Check that libvirt is running, and try again")]
    Closed,
    #[error(
        "libvirt does not answer: timed out after {1:?} waiting for its call {0}. Check \
         libvirt's log, and try again"
    )]
    Timeout(&'static str, std::time::Duration),
    #[error(
        "libvirt sent a malformed reply. Check that the URI names libvirt's socket. If it does, \
         report a bug"
    )]
    MalformedReply,
    #[error("libvirt: {message}. Check the domain with `virsh`, and see libvirt's log")]
    Refused { code: u32, message: String },
    #[error(
        "cannot find the domain's QEMU process from the pid file {0}. The daemon must share libvirt's PID namespace and /run"
    )]
    NoProcess(PathBuf),
}

impl Error {
    /// Whether libvirt reported that the domain is not defined or not running.
    fn is_missing_or_inactive(&self) -> bool {
        matches!(self, Self::Refused { code: 42 | 55, .. })
    }
}

type Result<T, E = Error> = std::result::Result<T, E>;
