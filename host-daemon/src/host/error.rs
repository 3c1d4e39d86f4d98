//! The daemon's errors, worded for the operator.

use std::io;
use std::path::{Path, PathBuf};

use tonic::{Code, Status};
use yagura_config::{FileError, Size};
use yagura_guest_link::LinkError;
use yagura_migration::protocol;
use yagura_wire::text::about_vm;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    File(#[from] FileError),
    #[error("{}: {}", .0.display(), yagura_wire::os_error::with_remedy(.1))]
    Io(PathBuf, io::Error),
    #[error(
        "the daemon cannot accept requests: {0}. Check its log and its resource limits, and \
         restart it"
    )]
    Serve(io::Error),
    #[error(
        "the daemon cannot start a thread: {0}. Check the host's free memory, and `TasksMax` in \
         the daemon's systemd unit"
    )]
    Thread(io::Error),
    #[error(
        "another daemon holds the lock {0}. Use that daemon, or give this one a different \
         `run_dir` and `state_dir` in its config"
    )]
    AlreadyRunning(PathBuf),
    #[error(
        "cannot use the directory {0}: it belongs to another user, or other users can replace \
         files in it. Make the daemon's user its owner, and run `chmod o-w` on it"
    )]
    UnsafeDir(PathBuf),
    #[error("the path {0} is too long for a Unix socket. Use a shorter directory or VM name")]
    LongSocket(PathBuf),
    #[error("there is no {kind} called {name}. Check `{key}` in the daemon's config")]
    NoAccount { kind: &'static str, name: String, key: &'static str },
    #[error(
        "{0}: no such VM. `yagura vm list` shows this host's VMs, and `yagura vm adopt` adds \
         a libvirt domain"
    )]
    UnknownVm(String),
    #[error(
        "{0}: a VM of this name exists, and names must be unique on a host. Shut down one of the \
         two VMs and rename it, with `name` in its VM file, or with `virsh domrename` if it is a \
         libvirt domain"
    )]
    Exists(String),
    #[error("{vm}: the VM is {state}")]
    NotRunning { vm: String, state: String },
    #[error(
        "{vm}: its memory needs {needed}, but {dir} has room for {free}, after the space \
         reserved for other VMs. Enlarge that file system. When starting a VM from a VM file, you \
         can instead set `overcommit = true` in it"
    )]
    NoSpace { vm: String, dir: PathBuf, needed: Size, free: Size },
    #[error(
        "{vm}: cannot use KVM, which the VM requires: {why}. `yagura doctor` shows how to enable \
         KVM. To run without it, set `accel = \"auto\"` in the VM file"
    )]
    NoKvm { vm: String, why: String },
    #[error("{}", about_vm(.0, .1))]
    Vmm(String, yagura_vmm::Error),
    #[error("{}", about_vm(.0, .1))]
    Libvirt(String, yagura_libvirt::Error),
    #[error("{}", about_vm(.0, .1))]
    Ram(String, yagura_guest_ram::Error),
    #[error("{}", about_vm(.0, .1))]
    Introspect(String, yagura_introspect::Error),
    #[error(
        "{cause}. Part of the VM's memory is in page stores, which report: {problems}. stalled.md in \
         the manual says how to fix each problem"
    )]
    StoreFailure { cause: Box<Error>, problems: String },
    #[error(
        "{0}: its memory is opaque, so the host cannot read it. Only `yagura bpf` and the \
         scheduler work on this VM, through its proxy. For the other features, set `memory` in \
         the VM file to a size, remove `memory_size`, and start the VM again"
    )]
    Opaque(String),
    #[error(
        "{}",
        about_vm(.0, format!("cannot measure the guest's CPU use through its proxy: {}", .1))
    )]
    Meter(String, String),
    #[error(
        "{0}: the guest does not accept the signals that hold and release its processes. It may \
         be paused. Resume it if so, and try again"
    )]
    SignalsIgnored(String),
    #[error(
        "{0}. To hold processes without a proxy, set `hold = \"memory\"` in the VM file, and \
         start the VM again"
    )]
    NoProxyForHold(Box<Error>),
    #[error(
        "{0}: cannot hold more than {1} processes through guest memory, so none is held. Select \
         fewer processes, or set `hold = \"proxy\"` in the VM file and start the VM again"
    )]
    TooManyHeld(String, usize),
    #[error(
        "{0}: cannot attach another tool: {1} processes are attached to the VM, which is the \
         limit. Stop another tool first"
    )]
    TooManyTools(String, usize),
    #[error("internal error: {0}. This is a bug in Yagura; please report it with the daemon's log")]
    Panicked(#[from] tokio::task::JoinError),
    #[error(
        "{0}: the VM has no link to a proxy. Set [link] in the VM file, and start the VM again"
    )]
    NoLink(String),
    #[error("{0}: {1}. {remedy}", remedy = link_remedy(.1))]
    Link(String, LinkError),
    #[error(
        "cannot read the state file {0}: {1}. If a newer Yagura wrote it, run that release. \
         Otherwise check the file and its permissions"
    )]
    Record(PathBuf, String),
    #[error(
        "the shim uses protocol version {0}, which the daemon does not support. Restart the \
         daemon if Yagura was upgraded, and use the shim that `yagura shim-path` names"
    )]
    ShimVersion(u32),
    #[error(
        "cannot listen on {0}: {1}. Set `listen` in the daemon's config to an ADDRESS:PORT of \
         this host that is not in use"
    )]
    Listen(String, io::Error),
    #[error(transparent)]
    Identity(#[from] yagura_api::identity::Error),
    #[error(
        "{name:?} is neither ADDRESS:PORT nor one of the [{kind}s] in the daemon's config, which \
         has {}. Give an address, or add the name to the config",
        name_list(.known)
    )]
    NoPeer { kind: &'static str, name: String, known: Vec<String> },
    #[error(
        "cannot reach host {0}: {cause}",
        cause = .1.with_advice(
            "That host's daemon must be running, with `listen` set to an address that this host \
             can reach"
        )
    )]
    Peer(String, yagura_api::channel::Error),
    /// The request is invalid, whatever the state of the VM.
    #[error("{0}")]
    InvalidRequest(String),
    /// The request is valid, but not possible in the current state.
    #[error("{0}")]
    Refused(String),
    #[error("{0}: cannot migrate: {1}")]
    CannotMigrate(String, String),
    #[error(transparent)]
    Protocol(#[from] protocol::Error),
    #[error("{}", about_vm(.0, .1))]
    Migration(String, yagura_migration::Error),
    #[error("{vm}: timed out after {timeout:?} waiting for {awaited}")]
    Timeout { vm: String, timeout: std::time::Duration, awaited: &'static str },
    #[error("{}", about_vm(.0, .1))]
    Watch(String, yagura_watchdog::Error),
    #[error(
        "{vm}: the VM was migrated to {to}, and that host's daemon manages it now. Run the \
         command on that host"
    )]
    Migrated { vm: String, to: String },
    #[error(
        "{vm}: refused, because the migration to {to} is committed: the VM may run there, and two \
         running copies would corrupt its disks. {remedy}"
    )]
    Committed { vm: String, to: String, remedy: String },
    #[error("{}", hold_failure(.vm, .process, .why))]
    Hold { vm: String, process: String, why: String },
    #[error(
        "{vm}: job {job} is still running for this VM. Wait for it with `yagura job wait {job}`"
    )]
    Busy { vm: String, job: u64 },
    #[error("there is no job {0}. `yagura job list` shows the jobs since the daemon started")]
    UnknownJob(u64),
    #[error("cannot cancel job {0}: {1}")]
    NotCancellable(u64, String),
    #[error(
        "{0}: timed out waiting for a tool to unmap the VM's memory. End the VM's eBPF tools \
         and any processes that they started, and try again"
    )]
    StillMapped(String),
    #[error(
        "{0}: libvirt has no such domain at {1}. Check the name with `virsh list --all`, or give \
         another URI with --connect"
    )]
    NoDomain(String, String),
    #[error(
        "{0}: the VM has no link to a proxy. For a libvirt domain, `yagura vm adopt {0} --proxy` \
         adds the link and the proxy. If you adopted the VM with --qmp, repeat that command with \
         --link"
    )]
    LinkNotPlugged(String),
    #[error(
        "{0}: cannot hot-plug the device of the proxy's link: {1}. On q35, the device needs a \
         free PCIe root port. If the VM has none, add a pcie-root-port, and start the VM again"
    )]
    HotplugLink(String, String),
    #[error("{0}: cannot deliver the proxy through qemu-guest-agent: {1}")]
    Delivery(String, String),
    #[error(
        "{0}. Run the command as root, or ask the host's administrator for access (see Access in \
         the manual's service.md)"
    )]
    Denied(String),
    #[error(
        "{0}: cannot give the groups with grants access to this socket: {1}. `run_dir` must \
         be on a file system with ACLs"
    )]
    NoAcl(PathBuf, io::Error),
    #[error(
        "{0}: cannot deliver the proxy yet: {1}. The daemon will deliver it once libvirt reports \
         the domain as running. If the domain is suspended, run `virsh resume`"
    )]
    Inhibited(String, &'static str),
    #[error("{vm}: cannot {action}: {why}. `yagura doctor {vm}` shows the remedy")]
    Unsupported { vm: String, action: &'static str, why: String },
}

fn link_remedy(error: &LinkError) -> &'static str {
    match error {
        LinkError::NoProxy => {
            "Copy the file that `yagura proxy-path` names into the guest, and run it there as \
             root with --vsock --serial"
        }
        LinkError::Version(oldest, _) if oldest > yagura_wire::VERSIONS.end() => {
            "Upgrade Yagura on this host, or stop the guest's proxy and replace it with the file \
             that `yagura proxy-path` names"
        }
        LinkError::Version(..) => {
            "Stop the guest's proxy, and replace it with the file that `yagura proxy-path` names"
        }
        LinkError::Failed(_) => {
            "If this recurs, run `pkill yagura-proxy` in the guest. Start the proxy again, unless \
             `yagura vm adopt --proxy` installed it, which restarts it"
        }
    }
}

fn hold_failure(vm: &str, process: &str, why: &str) -> String {
    let prefix = format!("{vm}: ");
    about_vm(vm, format!("{process:?}: {}", why.strip_prefix(&prefix).unwrap_or(why)))
}

fn name_list(names: &[String]) -> String {
    if names.is_empty() { "none".into() } else { names.join(", ") }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::File(_) | Error::InvalidRequest(_) | Error::NoPeer { .. } => {
                Code::InvalidArgument
            }
            Error::UnknownVm(_)
            | Error::NoDomain(..)
            | Error::Migrated { .. }
            | Error::UnknownJob(_) => Code::NotFound,
            Error::Denied(_) => Code::PermissionDenied,
            Error::Exists(_) => Code::AlreadyExists,
            Error::NoSpace { .. } => Code::ResourceExhausted,
            Error::Link(..) => Code::Unavailable,
            _ => Code::FailedPrecondition,
        };
        Self::new(code, error.to_string())
    }
}

impl From<Error> for protocol::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Protocol(error) => error,
            error => Self::Host(error.into()),
        }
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

impl<T> About<T> for Result<T, yagura_vmm::Error> {
    fn about(self, name: &str) -> Result<T, Error> {
        self.map_err(|error| Error::Vmm(name.into(), error))
    }
}

impl<T> About<T> for Result<T, yagura_libvirt::Error> {
    fn about(self, name: &str) -> Result<T, Error> {
        self.map_err(|error| Error::Libvirt(name.into(), error))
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
