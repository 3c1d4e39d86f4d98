//! The TCP listener for connections from other daemons.

use std::net::TcpListener;
use std::time::Duration;
use std::{io, thread};

use tokio::runtime::Handle;
use yagura_api::channel;
use yagura_api::identity::Identity;

use crate::features::migration::Migrations;
use crate::host::config::Config;
use crate::host::error::Error;

pub struct PeerListener {
    address: String,
    identity: Identity,
    /// `None` while the host does not have the address.
    listener: Option<TcpListener>,
}

impl PeerListener {
    pub fn open(config: &Config, address: &str) -> Result<Self, Error> {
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
        Ok(Self { address: address.into(), identity: config.identity()?, listener })
    }

    pub fn serve(mut self, migrations: Migrations) -> Result<(), Error> {
        let runtime = Handle::current();
        let serve_connection = move |channel, peer| {
            let _runtime = runtime.enter();
            migrations.serve_peer(channel, peer);
        };
        let serve = move || loop {
            if let Some(listener) = &self.listener {
                channel::serve(listener, &self.identity, serve_connection);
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
