//! The transports whose streams are accepted on a separate thread: the serial port, and TCP.

use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::thread;

use rustix::event::{PollFd, PollFlags, poll};
use yagura_wire::endpoints::PROXY_PORT_NAME;
use yagura_wire::{mux, tcp};

use crate::options::Options;

/// The limit on connections that have not authenticated yet. At the limit, the oldest is dropped.
const MAX_UNAUTHENTICATED: usize = 64;

type Listener = Box<dyn FnOnce(&mut dyn FnMut(OwnedFd)) + Send>;

/// Never blocks on an unauthenticated connection, so that none can lock the host out.
fn serve_tcp(listener: &TcpListener, key: &[u8], accept: &mut dyn FnMut(OwnedFd)) -> ! {
    let mut unauthenticated = Vec::<(TcpStream, [u8; 32])>::new();
    loop {
        let sockets =
            unauthenticated.iter().map(|(stream, _)| stream.as_fd()).chain([listener.as_fd()]);
        let mut sources: Vec<_> =
            sockets.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let _ = poll(&mut sources, None);
        let Some(ready) = sources.iter().position(|source| !source.revents().is_empty()) else {
            continue;
        };
        if ready < unauthenticated.len() {
            // The host's answer comes in one piece.
            let (stream, challenge) = unauthenticated.remove(ready);
            let authenticated = (stream.set_nonblocking(true).and(stream.set_nodelay(true)))
                .and_then(|()| tcp::guest_handshake(stream, key, challenge));
            authenticated.into_iter().for_each(|plain| accept(plain.into()));
        } else if let Ok((stream, _)) = listener.accept() {
            if unauthenticated.len() == MAX_UNAUTHENTICATED {
                unauthenticated.remove(0);
            }
            unauthenticated
                .extend(tcp::send_challenge(&stream).ok().map(|challenge| (stream, challenge)));
        }
    }
}

/// Starts the listeners. For each stream sent on the channel, one byte arrives on the returned socket.
pub fn start(options: &Options) -> io::Result<(UnixStream, mpsc::Receiver<OwnedFd>)> {
    let mut listeners = Vec::<Listener>::new();
    if options.serial {
        listeners.push(Box::new(|accept| {
            mux::serve_port(PROXY_PORT_NAME, |stream| accept(stream.into()))
        }));
    }
    if let Some(port) = options.tcp {
        let (listener, key) =
            (TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))?, options.key.clone());
        listeners.push(Box::new(move |accept| serve_tcp(&listener, &key, accept)));
    }
    let ((doorbell, notifier), (sender, streams)) = (UnixStream::pair()?, mpsc::channel());
    for listen in listeners {
        let (mut notifier, sender, (mut has_started, started)) =
            (notifier.try_clone()?, sender.clone(), io::pipe()?);
        thread::Builder::new().spawn(move || {
            drop(started);
            listen(&mut |stream| {
                let _ = sender.send(stream);
                let _ = notifier.write_all(&[1]);
            });
        })?;
        // A starting thread holds locks of the runtime, which a fork must not inherit.
        let _ = io::Read::read(&mut has_started, &mut [0]);
    }
    Ok((doorbell, streams))
}
