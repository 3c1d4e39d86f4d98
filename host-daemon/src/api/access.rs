//! Access control and the audit log.

use std::time::Duration;

use nix::unistd::{Uid, User};
use rustix::process::geteuid;
use tokio::net::UnixStream;
use yagura_wire::text::printable;

use crate::host::config::Config;
use crate::host::error::Error;
use crate::host::grants::{Grant, Level};

pub const WITHDRAWN: &str = "your grant was withdrawn";

/// The process at the other end of a socket, identified by its peer credentials.
#[derive(Clone)]
pub struct Caller {
    pub uid: u32,
    pub pid: Option<u32>,
    groups: Vec<u32>,
    /// Whether the caller is as trusted as the daemon's own user.
    pub is_operator: bool,
}

impl Caller {
    pub fn from_socket(socket: &UnixStream, operators: Option<u32>) -> std::io::Result<Self> {
        let (peer, mut groups) = (socket.peer_cred()?, yagura_wire::peer::groups(socket)?);
        groups.push(peer.gid());
        let is_operator = [0, geteuid().as_raw()].contains(&peer.uid())
            || operators.is_some_and(|group| groups.contains(&group));
        Ok(Self { uid: peer.uid(), pid: peer.pid().map(|pid| pid as u32), groups, is_operator })
    }

    pub fn may(&self, config: &Config, level: Level, vm: &str) -> bool {
        let covers = |grant: &Grant| {
            grant.access >= level && self.groups.contains(&grant.group.0) && grant.vm.matches(vm)
        };
        self.is_operator || config.grants.get().iter().any(covers)
    }

    /// Returns once the caller no longer has full access to the VM.
    pub async fn until_revoked(&self, config: &Config, vm: &str) {
        if self.is_operator {
            return std::future::pending().await;
        }
        while self.may(config, Level::Full, vm) {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// Requires read access to a VM.
    pub fn authorize_read(&self, config: &Config, vm: &str) -> Result<(), Error> {
        let denied = || Error::Denied(format!("{}: you have no grant for this VM", printable(vm)));
        self.may(config, Level::ReadOnly, vm).then_some(()).ok_or_else(denied)
    }

    /// Requires full access to a VM, and writes the attempt to the audit log.
    pub fn authorize_change(&self, config: &Config, vm: &str, what: &str) -> Result<(), Error> {
        let is_allowed = self.may(config, Level::Full, vm);
        self.audit(Some(vm), what, is_allowed);
        self.authorize_read(config, vm)?;
        let denied =
            || Error::Denied(format!("{}: your grant for this VM is read-only", printable(vm)));
        is_allowed.then_some(()).ok_or_else(denied)
    }

    /// Requires an operator, for an action that affects more than one VM, and writes the attempt to
    /// the audit log.
    pub fn authorize_operator(&self, vm: Option<&str>, what: &str) -> Result<(), Error> {
        self.audit(vm, what, self.is_operator);
        self.require_operator(what)
    }

    /// Requires an operator for the variant `how` of an action on a VM. Only a refusal is audited.
    pub fn restrict_to_operator(&self, vm: &str, what: &str, how: &str) -> Result<(), Error> {
        if self.is_operator {
            Ok(())
        } else {
            self.authorize_operator(Some(vm), &format!("{what}, {how}"))
        }
    }

    pub fn require_operator(&self, what: &str) -> Result<(), Error> {
        let denied = || {
            Error::Denied(format!(
                "{}: no grant allows this, because it affects more than one VM. Only root, \
                 the daemon's user and members of the daemon's `group` may do it",
                printable(what)
            ))
        };
        self.is_operator.then_some(()).ok_or_else(denied)
    }

    fn audit(&self, vm: Option<&str>, what: &str, allowed: bool) {
        let (uid, user, vm) = (self.uid, user_name(self.uid), vm.map(printable));
        tracing::info!(target: "audit", vm, uid, user, what = printable(what), allowed, "audit");
    }

    /// The caller's command line. The caller can forge it.
    pub fn command_line(&self) -> String {
        let line = self.pid.and_then(|pid| std::fs::read(format!("/proc/{pid}/cmdline")).ok());
        String::from_utf8_lossy(&line.unwrap_or_default()).replace('\0', " ").trim_end().into()
    }
}

fn user_name(uid: u32) -> Option<String> {
    Some(User::from_uid(Uid::from_raw(uid)).ok()??.name)
}
