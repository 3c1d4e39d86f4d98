//! The control API's types and client, and the protocol between hosts.
#![forbid(unsafe_code)]

pub mod aes_gcm;
pub mod channel;
mod gmac;
pub mod identity;

use std::io;
use std::path::{Path, PathBuf};

use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};
use yagura_wire::endpoints::CONTROL_SOCKET;

pub use generated::*;
pub use tonic::Code;

mod generated {
    include!(concat!(env!("OUT_DIR"), "/yagura.v1.rs"));
}

pub mod peer {
    include!(concat!(env!("OUT_DIR"), "/yagura.peer.rs"));
}

pub mod setup {
    include!(concat!(env!("OUT_DIR"), "/yagura.setup.rs"));
}

pub type Client = control_client::ControlClient<Channel>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "no daemon is running at {0}. Run `systemctl start yagura` (without the package, `yagura \
         daemon`). To use a lab, set YAGURA_LAB, and if its host has exited, run `yagura lab start \
         a` (or b)."
    )]
    NoDaemon(PathBuf),
    #[error(
        "cannot connect to {0}: the socket may only be used by the daemon's owner, and by groups \
         that the daemon's config names or gives a [[grant]]. Run the command as root, or as a \
         member of such a group."
    )]
    Forbidden(PathBuf),
    #[error(
        "cannot connect to {0}: {1}. Check the daemon's run directory, which --host or \
         YAGURA_RUN_DIR selects."
    )]
    Connect(PathBuf, io::Error),
    /// With the daemon's error message.
    #[error("{0}")]
    Refused(String),
    #[error(
        "lost the connection to the daemon: {0}. Check the daemon's log and that it is running, \
         and try again."
    )]
    Lost(String),
}

impl From<tonic::Status> for Error {
    fn from(status: tonic::Status) -> Self {
        match status.code() {
            tonic::Code::Unknown if status.message() == "transport error" => {
                Self::Lost("it closed the socket without answering".into())
            }
            tonic::Code::Unknown | tonic::Code::Cancelled => Self::Lost(status.message().into()),
            _ => Self::Refused(status.message().into()),
        }
    }
}

/// Connects to the daemon whose run folder is `run_dir`.
pub async fn connect(run_dir: &Path) -> Result<Client, Error> {
    let path = run_dir.join(CONTROL_SOCKET);
    let socket = UnixStream::connect(&path).await.map_err(|error| match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => Error::NoDaemon(path.clone()),
        io::ErrorKind::PermissionDenied => Error::Forbidden(path.clone()),
        _ => Error::Connect(path.clone(), error),
    })?;
    // Connecting here rather than in the connector keeps the cause of a failure from being wrapped.
    let mut socket = Some(TokioIo::new(socket));
    let connector = tower::service_fn(move |_| {
        std::future::ready(
            socket.take().ok_or_else(|| io::Error::from(io::ErrorKind::NotConnected)),
        )
    });
    let channel = Endpoint::from_static("http://yagura").connect_with_connector(connector).await;
    let client =
        Client::new(channel.map_err(|error| Error::Connect(path, io::Error::other(error)))?);
    // The daemon bounds what guests can put in an answer.
    Ok(client.max_decoding_message_size(usize::MAX))
}
