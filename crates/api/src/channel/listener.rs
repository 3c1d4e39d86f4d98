//! The accept loop.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use super::{Channel, Error};
use crate::identity::Identity;

/// How many connections may be in their handshake at once.
const MAX_HANDSHAKES: usize = 128;

/// Accepts connections, and calls `handler` on a new thread for each one from an enrolled host.
pub fn serve(
    listener: &TcpListener,
    identity: &Identity,
    handler: impl Fn(Channel, SocketAddr) + Send + Sync + 'static,
) -> ! {
    let shared = Arc::new((identity.clone(), handler, AtomicUsize::new(0)));
    loop {
        let Ok((socket, peer)) = listener.accept() else {
            thread::sleep(Duration::from_millis(100));
            continue;
        };
        if shared.2.load(Ordering::Relaxed) >= MAX_HANDSHAKES {
            continue;
        }
        let shared = shared.clone();
        let _ = thread::Builder::new().name("peer".into()).spawn(move || {
            let (identity, handler, handshakes) = &*shared;
            handshakes.fetch_add(1, Ordering::Relaxed);
            let channel = Channel::accept(socket, identity);
            handshakes.fetch_sub(1, Ordering::Relaxed);
            match channel {
                Ok(channel) => handler(channel, peer),
                Err(Error::Closed) => {}
                Err(error) => tracing::warn!(%peer, %error, "rejected a connection"),
            }
        });
    }
}
