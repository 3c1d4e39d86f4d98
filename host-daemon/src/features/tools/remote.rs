//! Lets tools on a migration's source carry on through the destination's daemon.
//!
//! Each of a session's streams gets a connection of its own, which becomes an encrypted tunnel to the
//! guest's proxy. The EVENTS stream stands for the whole session: when either daemon closes it, the
//! tool attaches again, and learns whether the VM has moved on or the session is over.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use yagura_api::channel::{self, Channel};
use yagura_api::peer::tool_reply::Reply;
use yagura_api::peer::tool_request::Request;
use yagura_api::peer::{ToolGrant, ToolReply, ToolRequest};
use yagura_wire::text::printable;

use crate::host::config::Config;
use crate::host::error::Error;
use crate::host::sync::spawn_thread;
use crate::vm::departures::{Departure, Follower};

/// A VM on another host.
#[derive(Clone)]
pub struct RemoteVm {
    pub config: Arc<Config>,
    pub name: String,
    pub departure: Arc<Departure>,
}

#[derive(Debug, thiserror::Error)]
pub enum RemoteError {
    #[error("the VM has been migrated on, to {0}")]
    Moved(String),
    /// It may succeed later.
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    Refused(String),
}

pub struct RemoteSession {
    pub grant: ToolGrant,
    pub events: OwnedFd,
    /// Fails when the EVENTS tunnel has closed.
    pub closed: oneshot::Receiver<()>,
    _follower: Follower,
}

impl RemoteVm {
    pub async fn request(
        &self,
        session: u64,
        request: Request,
    ) -> Result<(Channel, Reply), RemoteError> {
        let (address, config) = (self.departure.address(), self.config.clone());
        let request = ToolRequest { vm: self.name.clone(), session, request: Some(request) };
        let exchange = move || {
            let identity =
                config.identity().map_err(|error| RemoteError::Refused(error.to_string()))?;
            let failed = |error| Error::Peer(address.clone(), error).to_string();
            let mut channel = Channel::connect_for_tools(&address, &identity).map_err(|error| match error {
                // An earlier release hangs up on what it does not know.
                channel::Error::Closed => RemoteError::Refused(format!(
                    "the daemon at {address} does not accept tools. Upgrade Yagura there, and run \
                     the tool on that host"
                )),
                error => RemoteError::Unavailable(failed(error)),
            })?;
            let reply = channel.send(&request, &[]).and_then(|()| channel.receive::<ToolReply>());
            match reply.map_err(|error| RemoteError::Unavailable(failed(error)))?.reply {
                Some(Reply::MovedTo(address)) => Err(RemoteError::Moved(printable(&address))),
                Some(Reply::Unavailable(why)) => Err(RemoteError::Unavailable(printable(&why))),
                Some(Reply::Refused(why)) => Err(RemoteError::Refused(printable(&why))),
                reply => Ok((channel, reply.unwrap_or(Reply::Accepted(true)))),
            }
        };
        spawn_blocking(exchange).await.map_err(unavailable)?
    }

    /// `session` is zero for a new one.
    pub async fn attach(&self, session: u64) -> Result<RemoteSession, RemoteError> {
        let (channel, Reply::Granted(grant)) = self.request(session, Request::Attach(true)).await?
        else {
            return Err(RemoteError::Refused("the other daemon's reply is invalid".into()));
        };
        let (events, closed) = tunnel(channel)?;
        Ok(RemoteSession { grant, events, closed, _follower: self.departure.follow() })
    }

    pub async fn open_lane(&self, session: u64, lane: u32) -> Result<OwnedFd, RemoteError> {
        Ok(tunnel(self.request(session, Request::Lane(lane)).await?.0)?.0)
    }

    /// If this fails, the worker ends by itself after its timeout.
    pub async fn release(&self, session: u64) {
        let _ = self.request(session, Request::Release(true)).await;
    }
}

fn unavailable(error: impl ToString) -> RemoteError {
    RemoteError::Unavailable(error.to_string())
}

fn tunnel(channel: Channel) -> Result<(OwnedFd, oneshot::Receiver<()>), RemoteError> {
    let ((ours, theirs), (is_open, closed)) =
        (UnixStream::pair().map_err(unavailable)?, oneshot::channel());
    let relay = move || {
        let _ = channel.tunnel(&ours, &|_| {});
        drop(is_open);
    };
    spawn_thread("tool-tunnel", relay).map_err(unavailable)?;
    Ok((theirs.into(), closed))
}
