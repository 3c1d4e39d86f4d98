//! Sockets that only the daemon's owner, its group and the groups with grants can use.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::PathBuf;
use std::pin::Pin;
use std::task::{self, Poll};

use rustix::fs::{XattrFlags, removexattr, setxattr};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{UnixListener, UnixStream};

use crate::api::access::Caller;
use crate::host::config::Config;
use crate::host::error::{Context, Error};
use crate::host::preflight;

const ACL: &str = "system.posix_acl_access";

/// Removes a socket's name when dropped.
pub struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

impl SocketFile {
    /// By an ACL, so that a user with no grant cannot even hold a connection open.
    pub fn apply_grants(&self, config: &Config) -> Result<(), Error> {
        let groups: BTreeSet<_> = config.grants.get().iter().map(|grant| grant.group.0).collect();
        let group_may = if config.group.is_some() { 6 } else { 0 };
        if groups.is_empty() {
            let _ = removexattr(&self.0, ACL);
            let mode = 0o600 | u32::from(group_may) << 3;
            return fs::set_permissions(&self.0, Permissions::from_mode(mode)).at(&self.0);
        }
        // Tag, permissions and id, as in linux/posix_acl.h: owner, own group, named groups, mask,
        // others.
        let (named, nobody) = (groups.into_iter().map(|group| (0x08, 6, group)), u32::MAX);
        let entries = [(0x01, 6, nobody), (0x04, group_may, nobody)].into_iter().chain(named);
        let mut acl = 2u32.to_le_bytes().to_vec();
        for (tag, may, id) in entries.chain([(0x10, 6, nobody), (0x20, 0, nobody)]) {
            acl.extend([tag, may].map(u16::to_le_bytes).as_flattened());
            acl.extend(id.to_le_bytes());
        }
        setxattr(&self.0, ACL, &acl, XattrFlags::empty())
            .map_err(|errno| Error::NoAcl(self.0.clone(), errno.into()))
    }
}

/// The daemon's umask keeps the socket private until it is opened up.
pub fn listen(config: &Config, name: &str) -> Result<(UnixListener, SocketFile), Error> {
    let path = config.run_dir.join(name);
    preflight::check_socket_path(&path)?;
    let _ = fs::remove_file(&path);
    let (listener, file) = (UnixListener::bind(&path).at(&path)?, SocketFile(path.clone()));
    chown(&path, None, config.group_id()?).at(&path)?;
    file.apply_grants(config).map(|()| (listener, file))
}

/// A connection whose every request carries its [`Caller`].
pub struct AuthenticatedStream(UnixStream, Caller);

impl AuthenticatedStream {
    pub fn new(socket: UnixStream, operators: Option<u32>) -> io::Result<Self> {
        Caller::from_socket(&socket, operators).map(|caller| Self(socket, caller))
    }
}

impl tonic::transport::server::Connected for AuthenticatedStream {
    type ConnectInfo = Caller;

    fn connect_info(&self) -> Caller {
        self.1.clone()
    }
}

impl AsyncRead for AuthenticatedStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        task: &mut task::Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(task, buffer)
    }
}

impl AsyncWrite for AuthenticatedStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        task: &mut task::Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(task, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut task::Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(task)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut task::Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(task)
    }
}
