//! What can go wrong, in words for the operator.

use std::io;
use std::path::{Path, PathBuf};

use tonic::{Code, Status};
use yagura_guest_link::LinkError;
use yagura_qemu::files::{FileError, Size};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    File(#[from] FileError),
    #[error("{0}: {1}")]
    Io(PathBuf, io::Error),
    #[error("cannot serve: {0}")]
    Serve(io::Error),
    #[error("another daemon holds {0}")]
    AlreadyServed(PathBuf),
    #[error("{0} belongs to another user, or others can replace what is in it")]
    UnsafeDir(PathBuf),
    #[error("{0} is too long for a Unix socket; use a shorter folder or VM name")]
    LongSocket(PathBuf),
    #[error("there is no {kind} called {name}; see `{key}` in the daemon's config")]
    NoAccount { kind: &'static str, name: String, key: &'static str },
    #[error(
        "{0}: no such VM. `yagura vm list` shows those that there are, and `yagura vm adopt` adds one of libvirt's"
    )]
    UnknownVm(String),
    #[error("{0}: a VM of this name exists. Stop it with `yagura vm stop {0}`, or rename this one")]
    Exists(String),
    #[error("{vm}: the VM is {state}")]
    NotRunning { vm: String, state: String },
    #[error(
        "{vm}: its memory needs {needed}, but {dir} has room for {free}, counting what other VMs \
         may still take. Enlarge it, set `ram_dir` in the daemon's config, or give the VM \
         `overcommit = true`"
    )]
    NoRoom { vm: String, dir: PathBuf, needed: Size, free: Size },
    #[error("{vm}: KVM was asked for, but {why}")]
    NoKvm { vm: String, why: String },
    #[error("{0}: {1}")]
    Qemu(String, yagura_qemu::Error),
    #[error("{0}: {1}")]
    Ram(String, yagura_guest_ram::Error),
    #[error("{0}: {1}")]
    Introspect(String, yagura_introspect::Error),
    #[error("{cause}. Part of its memory is in page stores, and {problems}")]
    StoreTrouble { cause: Box<Error>, problems: String },
    #[error(
        "{0}: its memory is opaque, so only `bpf` and the scheduler work on it, through its proxy. \
         See `memory` in its VM file"
    )]
    Opaque(String),
    #[error("{0}: cannot meter it through its proxy: {1}")]
    Meter(String, String),
    #[error(
        "{0}: it does not take the signals that hold and release its processes. It may be paused"
    )]
    Deaf(String),
    #[error("{0}. To hold processes with no proxy, give the VM `hold = \"memory\"`")]
    NoHolder(Box<Error>),
    #[error("{0}: at most {1} processes can be held through its memory, so none is")]
    TooManyHeld(String, usize),
    #[error("{0}: {1} processes are attached to it, which is the limit")]
    TooManyTools(String, usize),
    #[error("internal error: {0}")]
    Panicked(#[from] tokio::task::JoinError),
    #[error("{0}: it has no link to a proxy. Set [link] in its VM file, and start it again")]
    NoLink(String),
    #[error(
        "{0}: {1}. Copy the file that `yagura proxy-path` names into the guest, and run it there as \
         root with --vsock --serial"
    )]
    Link(String, LinkError),
    #[error("{0} is not a record that this daemon can read: {1}")]
    Record(PathBuf, String),
    #[error("this shim is of protocol version {0}, which the daemon does not speak")]
    ShimVersion(u32),
    #[error("cannot listen on {0}: {1}")]
    Listen(String, io::Error),
    #[error(transparent)]
    Identity(#[from] yagura_api::identity::Error),
    #[error(
        "{name:?} is neither ADDRESS:PORT nor one of the [{kind}s] in the daemon's config: {known:?}"
    )]
    NoPeer { kind: &'static str, name: String, known: Vec<String> },
    #[error("cannot reach host {0}: {1}")]
    Peer(String, yagura_api::channel::Error),
    /// Wrong in itself.
    #[error("{0}")]
    BadOrder(String),
    /// Well formed, but not possible as things stand.
    #[error("{0}")]
    Refused(String),
    #[error("{0} cannot be moved: {1}")]
    Unfit(String, String),
    #[error("host {host} refuses: {why}")]
    Declined { host: String, why: String },
    #[error("{0}: {1}")]
    Migration(String, yagura_migration::Error),
    #[error("{cause}. The migration was rolled back from the phase \"{phase}\"")]
    RolledBack { cause: Box<Error>, phase: String },
    #[error("{vm}: timed out after {timeout:?} waiting for {awaited}")]
    Timeout { vm: String, timeout: std::time::Duration, awaited: &'static str },
    #[error("{0}: {1}")]
    Watch(String, yagura_watchdog::Error),
    #[error("{vm}: it has moved to {to}, whose daemon has it now")]
    Moved { vm: String, to: String },
    #[error("{vm}: it has been handed to {to}, and may run there once that answers. {remedy}")]
    Committed { vm: String, to: String, remedy: String },
    #[error("{vm}: {process:?}: {why}")]
    Hold { vm: String, process: String, why: String },
    #[error("{vm}: job {job} is still at work on it. See `yagura job list`")]
    Busy { vm: String, job: u64 },
    #[error("there is no job {0}. `yagura job list` shows those since the daemon started")]
    UnknownJob(u64),
    #[error("job {0} cannot be cancelled: {1}")]
    TooLate(u64, String),
    #[error("{0}: a tool does not let go of its memory")]
    StillLent(String),
    #[error("{0}: libvirt has no such domain, at {1}")]
    NoDomain(String, String),
    #[error(
        "{0}: it has no link to a proxy. `yagura vm adopt {0} --proxy` adds both; see `yagura doctor {0}`"
    )]
    Unplugged(String),
    #[error("{0}: the link's device cannot be hot-plugged. {1}. See `yagura doctor {0}`")]
    Plug(String, String),
    #[error("{0}: the proxy cannot be delivered through qemu-guest-agent: {1}")]
    Delivery(String, String),
    #[error("{0}. See [[grant]] in the daemon's config")]
    Denied(String),
    #[error(
        "{0}: cannot open it to the groups with grants: {1}. `run_dir` must be on a file system with ACLs"
    )]
    NoAcl(PathBuf, io::Error),
    #[error("{0}: not just now, since {1}")]
    Aside(String, &'static str),
    #[error("{vm}: {feature} is not for this VM, since {why}. See `yagura doctor {vm}`")]
    Lacking { vm: String, feature: &'static str, why: String },
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::File(_) | Error::BadOrder(_) | Error::NoPeer { .. } => Code::InvalidArgument,
            Error::UnknownVm(_)
            | Error::NoDomain(..)
            | Error::Moved { .. }
            | Error::UnknownJob(_) => Code::NotFound,
            Error::Denied(_) => Code::PermissionDenied,
            Error::Exists(_) => Code::AlreadyExists,
            Error::NoRoom { .. } => Code::ResourceExhausted,
            Error::Link(..) => Code::Unavailable,
            _ => Code::FailedPrecondition,
        };
        Self::new(code, error.to_string())
    }
}

pub trait Context<T> {
    /// Names the file that an error is about.
    fn at(self, path: &Path) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T, Error> {
        self.map_err(|error| Error::Io(path.into(), error.into()))
    }
}

pub trait About<T> {
    /// Names the VM, or the peer, that an error is about.
    fn about(self, name: &str) -> Result<T, Error>;
}

impl<T> About<T> for Result<T, yagura_qemu::Error> {
    fn about(self, name: &str) -> Result<T, Error> {
        self.map_err(|error| Error::Qemu(name.into(), error))
    }
}

impl<T> About<T> for Result<T, yagura_libvirt::Error> {
    fn about(self, name: &str) -> Result<T, Error> {
        self.map_err(|error| Error::Qemu(name.into(), error.into()))
    }
}

impl<T> About<T> for Result<T, yagura_guest_ram::Error> {
    fn about(self, name: &str) -> Result<T, Error> {
        self.map_err(|error| Error::Ram(name.into(), error))
    }
}

impl<T> About<T> for Result<T, yagura_migration::Error> {
    fn about(self, name: &str) -> Result<T, Error> {
        self.map_err(|error| Error::Migration(name.into(), error))
    }
}

impl<T> About<T> for Result<T, yagura_watchdog::Error> {
    fn about(self, name: &str) -> Result<T, Error> {
        self.map_err(|error| Error::Watch(name.into(), error))
    }
}

impl<T> About<T> for Result<T, yagura_introspect::Error> {
    fn about(self, name: &str) -> Result<T, Error> {
        self.map_err(|error| Error::Introspect(name.into(), error))
    }
}
