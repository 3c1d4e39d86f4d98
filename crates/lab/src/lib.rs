//! Throw-away hosts and real guests on one machine, for the demo, the tests and the benchmarks.
//!
//! ```text
//! $YAGURA_LAB/a, b          a host each: an ordinary daemon with its config, sockets and state
//! $YAGURA_LAB/s1, s2        a page store each
//! $YAGURA_LAB/authority     the CA that signs all of their certificates
//! $YAGURA_LAB/guests/NAME   a guest's VM file and initramfs, and its helper: the vsock back end
//!                           and the host's end of `lab sh`
//! ```
#![forbid(unsafe_code)]

mod guest;
pub mod helper;
mod initramfs;
mod kernel;
mod lab;
mod node;
mod programs;
mod shell;
mod vsock;

use std::io;
use std::path::{Path, PathBuf};

use tokio::signal::unix::{SignalKind, signal};

pub use guest::{Embedded, Guest, Link};
pub use lab::{HOSTS, Lab, NodeStatus, STORES};
pub use programs::{cache_dir, find_program};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {}", .0.display(), yagura_wire::os_error::with_remedy(.1))]
    Io(PathBuf, io::Error),
    #[error(transparent)]
    Api(#[from] yagura_api::Error),
    #[error(transparent)]
    Identity(#[from] yagura_api::identity::Error),
    #[error("no lab directory is configured. Set YAGURA_LAB to a directory for the lab's files")]
    NoLab,
    #[error(
        "cannot use {0} for a lab: the directory belongs to another user, or others can write to \
         it. Set YAGURA_LAB to a directory that only you can write to"
    )]
    NotOurs(PathBuf),
    #[error("cannot find a cache directory for downloads. Set HOME or XDG_CACHE_HOME")]
    NoCache,
    #[error("{0} is missing. Install it with: sudo apt-get install {1}")]
    NotInstalled(&'static str, &'static str),
    #[error("there is no program called {0}. Install it on this host, or give its path")]
    NoProgram(String),
    #[error("`{command}` failed: {stderr}")]
    Command { command: String, stderr: String },
    #[error("{0}")]
    Kernel(String),
    #[error("{0:?}: {rule}", rule = yagura_vmm::spec::NAME_RULE)]
    BadName(String),
    #[error("there is no lab in {0}. Create one with `yagura lab up NAME`")]
    NotCreated(PathBuf),
    #[error(
        "the lab has no node called {0}. Its hosts are {hosts}, and its stores are {stores}",
        hosts = HOSTS.join(" and "),
        stores = STORES.join(" and ")
    )]
    NoNode(String),
    #[error("{node} did not start: {log}\nFix that cause, and run the command again")]
    NodeFailed { node: String, log: String },
    #[error(
        "{0}: the lab already has a guest of this name. Use another name, or shut that guest down \
         with `yagura vm stop {0}`, adding `--host b` if it has migrated there"
    )]
    Exists(String),
    #[error("{0}: the lab has no running guest of this name. Boot one with `yagura lab up {0}`")]
    NoGuest(String),
    #[error(
        "{name}: the guest did not come up. If it could not unpack its initramfs or ran out of \
         memory, give it more --memory. Otherwise check --kernel, --append and any options for \
         QEMU. The end of its console:\n{console}"
    )]
    NoAnswer { name: String, console: String },
    #[error(
        "{0}: the guest does not answer; it may be paused, hung or rebooting. See `yagura vm \
         show {0}` and `yagura vm console {0} --log`"
    )]
    AgentUnresponsive(String),
    #[error(
        "{0}: the connection to the guest was lost while the command was running. See `yagura vm \
         console {0} --log`"
    )]
    ConnectionLost(String),
    #[error(
        "cannot delete the lab: a daemon that the lab did not start still holds the lock {0}. Stop \
         that daemon, and run `yagura lab down` again"
    )]
    StateLocked(PathBuf),
    #[error("interrupted")]
    Interrupted,
}

trait Context<T> {
    /// Names the file that an error is about.
    fn at(self, path: impl AsRef<Path>) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn at(self, path: impl AsRef<Path>) -> Result<T, Error> {
        self.map_err(|error| Error::Io(path.as_ref().into(), error.into()))
    }
}

/// Catches SIGINT and SIGTERM from now on, and is ready once either has come.
pub fn interruption() -> impl Future<Output = ()> {
    let [mut interrupt, mut terminate] = [SignalKind::interrupt(), SignalKind::terminate()]
        .map(|kind| signal(kind).expect("these signals can be caught"));
    async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}

fn refused(status: impl Into<yagura_api::Error>) -> Error {
    Error::Api(status.into())
}
