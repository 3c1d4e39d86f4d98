//! The accept loop.

use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use super::{Channel, Error, Purpose, TIMEOUT};
use crate::identity::Identity;

/// How many connections may be unauthenticated at once.
const MAX_UNAUTHENTICATED: usize = 128;

/// Counts a connection as unauthenticated until it is dropped.
struct Slot {
    socket: TcpStream,
    accepted: Instant,
}

/// Accepts connections, and calls `handler` on a new thread for each one from an enrolled host.
pub fn serve(
    listener: &TcpListener,
    identity: &Identity,
    handler: impl Fn(Channel, SocketAddr) + Send + Sync + 'static,
) -> ! {
    let identity = identity.clone();
    accept_loop(listener, move |socket, peer, slot| {
        let channel = Channel::accept(socket, &identity)?;
        drop(slot);
        handler(channel, peer);
        Ok(())
    })
}

/// Like [`serve`], and also accepts the connections of `yagura setup`.
pub fn serve_daemon(
    listener: &TcpListener,
    identity: &Identity,
    handler: impl Fn(Channel, SocketAddr, Purpose) + Send + Sync + 'static,
) -> ! {
    let identity = identity.clone();
    accept_loop(listener, move |socket, peer, slot| {
        let (channel, purpose) = Channel::accept_for_any_purpose(socket, &identity)?;
        // Anyone can complete the handshake for a join.
        let _slot = (purpose == Purpose::Join).then_some(slot);
        handler(channel, peer, purpose);
        Ok(())
    })
}

fn accept_loop(
    listener: &TcpListener,
    serve: impl Fn(TcpStream, SocketAddr, Arc<Slot>) -> Result<(), Error> + Send + Sync + 'static,
) -> ! {
    let (serve, mut slots) = (Arc::new(serve), Vec::<Weak<Slot>>::new());
    loop {
        let Ok((socket, peer)) = listener.accept() else {
            thread::sleep(Duration::from_millis(100));
            continue;
        };
        slots.retain(|slot| slot.strong_count() > 0);
        if slots.len() >= MAX_UNAUTHENTICATED {
            // A peer that sends a byte now and then would otherwise keep its slot for ever.
            match slots[0].upgrade() {
                Some(oldest) if oldest.accepted.elapsed() < TIMEOUT => continue,
                Some(oldest) => _ = oldest.socket.shutdown(Shutdown::Both),
                None => {}
            }
            slots.remove(0);
        }
        let Ok(copy) = socket.try_clone() else { continue };
        let (serve, slot) =
            (serve.clone(), Arc::new(Slot { socket: copy, accepted: Instant::now() }));
        slots.push(Arc::downgrade(&slot));
        let _ = thread::Builder::new().name("peer".into()).spawn(move || {
            match serve(socket, peer, slot) {
                Ok(()) | Err(Error::Closed) => {}
                Err(error) => tracing::warn!(%peer, %error, "rejected a connection"),
            }
        });
    }
}
