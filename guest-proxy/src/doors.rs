//! The transports whose streams come through a thread: the serial port, and TCP.

use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::thread;

use rustix::event::{PollFd, PollFlags, poll};
use yagura_wire::places::PROXY_PORT_NAME;
use yagura_wire::{mux, tcp};

use crate::options::Options;

/// Connections that have yet to prove themselves. The oldest gives way.
const MOST_STRANGERS: usize = 64;

type Door = Box<dyn FnOnce(&mut dyn FnMut(OwnedFd)) + Send>;

/// Waits for no one stranger, so that none can keep the host out.
fn serve_tcp(listener: &TcpListener, key: &[u8], pass: &mut dyn FnMut(OwnedFd)) -> ! {
    let mut strangers = Vec::<(TcpStream, [u8; 32])>::new();
    loop {
        let sockets = strangers.iter().map(|(stream, _)| stream.as_fd()).chain([listener.as_fd()]);
        let mut sources: Vec<_> =
            sockets.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let _ = poll(&mut sources, None);
        let Some(ready) = sources.iter().position(|source| !source.revents().is_empty()) else {
            continue;
        };
        if ready < strangers.len() {
            // The host's answer comes in one piece.
            let (stream, challenge) = strangers.remove(ready);
            let admitted = (stream.set_nonblocking(true).and(stream.set_nodelay(true)))
                .and_then(|()| tcp::as_guest(stream, key, challenge));
            admitted.into_iter().for_each(|plain| pass(plain.into()));
        } else if let Ok((stream, _)) = listener.accept() {
            if strangers.len() == MOST_STRANGERS {
                strangers.remove(0);
            }
            strangers.extend(tcp::greet(&stream).ok().map(|challenge| (stream, challenge)));
        }
    }
}

/// One byte on the socket announces each stream.
pub fn open(options: &Options) -> io::Result<(UnixStream, mpsc::Receiver<OwnedFd>)> {
    let mut doors = Vec::<Door>::new();
    if options.serial {
        doors.push(Box::new(|pass| mux::serve_port(PROXY_PORT_NAME, |stream| pass(stream.into()))));
    }
    if let Some(port) = options.tcp {
        let (listener, key) =
            (TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))?, options.key.clone());
        doors.push(Box::new(move |pass| serve_tcp(&listener, &key, pass)));
    }
    let ((bell, rope), (sender, streams)) = (UnixStream::pair()?, mpsc::channel());
    for door in doors {
        let (mut rope, sender, (mut has_started, started)) =
            (rope.try_clone()?, sender.clone(), io::pipe()?);
        thread::Builder::new().spawn(move || {
            drop(started);
            door(&mut |stream| {
                let _ = sender.send(stream);
                let _ = rope.write_all(&[1]);
            });
        })?;
        // A starting thread holds locks of the runtime, which a fork must not inherit.
        let _ = io::Read::read(&mut has_started, &mut [0]);
    }
    Ok((bell, streams))
}
