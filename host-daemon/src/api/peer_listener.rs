//! The TCP listener for connections from other daemons.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use tokio::runtime::Handle;
use yagura_api::channel::{self, Purpose};
use yagura_api::identity::Identity;

use super::daemon::Daemon;
use crate::features::setup::Membership;
use crate::features::tools::remote_server;
use crate::host::config::Config;
use crate::host::error::Error;

pub struct PeerListener {
    config: Arc<Config>,
    address: String,
    identity: Identity,
    /// `None` while the host does not have the address.
    listener: Option<TcpListener>,
}

impl PeerListener {
    pub fn open(config: &Arc<Config>, address: &str) -> Result<Self, Error> {
        let listener = match TcpListener::bind(address) {
            // An interface that is down must not leave split VMs without their pager.
            Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => {
                tracing::warn!(
                    address,
                    "cannot accept migrations until the address in `listen` is assigned to this \
                     host. Assign it, or correct `listen`"
                );
                None
            }
            bound => Some(bound.map_err(|error| Error::Listen(address.into(), error))?),
        };
        let identity = config.identity()?;
        Ok(Self { config: config.clone(), address: address.into(), identity, listener })
    }

    pub fn serve(mut self, daemon: Arc<Daemon>) -> Result<(), Error> {
        let runtime = Handle::current();
        let membership = Membership::start(self.config.clone(), self.identity.clone())?;
        let serve_connection = move |channel, peer, purpose| match purpose {
            Purpose::Migration => {
                let _runtime = runtime.enter();
                daemon.migrations.serve_peer(channel, peer);
            }
            Purpose::Tools => {
                let _runtime = runtime.enter();
                remote_server::serve(&daemon.registry, &daemon.tools, channel, peer);
            }
            Purpose::Join => membership.serve_join(channel, peer),
            Purpose::Members => membership.receive_members(channel, peer),
        };
        let serve = move || loop {
            if let Some(listener) = &self.listener {
                channel::serve_daemon(listener, &self.identity, serve_connection);
            }
            thread::sleep(Duration::from_secs(1));
            self.listener = TcpListener::bind(&self.address).ok();
        };
        thread::Builder::new()
            .name("peers".into())
            .spawn::<_, ()>(serve)
            .map(drop)
            .map_err(Error::Thread)
    }
}
