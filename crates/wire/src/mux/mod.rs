//! Many streams over one virtio-serial port.
//!
//! Each stream ends in a Unix socket on both sides, so the code above cannot tell it from a vsock
//! connection. Only the host opens streams. Each has its own window, so a stalled one blocks no
//! other.
//!
//! A port has no connections, so the ends synchronise: the host sends a break and a nonce, and the
//! guest echoes the nonce. Whichever end restarts or reads invalid data sends a break, which closes
//! every stream and makes the host synchronise again.

mod codec;
mod port;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant, SystemTime};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

use self::codec::{Decoder, Item, Kind, MAX_DATA};
pub use self::port::serve_port;

/// How many bytes of one stream may be in flight.
const WINDOW: usize = 256 << 10;
/// No stream is read while this much waits for the port.
const BACKLOG: usize = 64 << 10;
/// How long the host waits for an echo before it asks again.
const RESYNC_TIMEOUT: Duration = Duration::from_secs(3);

enum Command {
    Open(UnixStream),
    Reset,
    Stop,
}

/// Controls a [`HostEnd`] from other threads, and stops it when dropped.
pub struct Handle {
    commands: mpsc::Sender<Command>,
    wake: Arc<OwnedFd>,
}

impl Handle {
    fn send(&self, command: Command) {
        let _ = self.commands.send(command);
        let _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
    }

    /// Connects `stream` to a new stream in the guest, or closes it if nothing answers there.
    pub fn open(&self, stream: UnixStream) {
        self.send(Command::Open(stream));
    }

    /// Closes every stream: the guest's end is known to be gone.
    pub fn reset(&self) {
        self.send(Command::Reset);
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.send(Command::Stop);
    }
}

/// The host's end of a port.
pub struct HostEnd {
    commands: mpsc::Receiver<Command>,
    wake: Arc<OwnedFd>,
}

impl HostEnd {
    pub fn new() -> io::Result<(Self, Handle)> {
        let wake = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let (sender, commands) = mpsc::channel();
        Ok((Self { commands, wake: wake.clone() }, Handle { commands: sender, wake }))
    }

    /// Runs until the last port closes or the handle is dropped. Each port must lead to the same
    /// guest as the one before, and continues its streams.
    pub fn run(self, ports: impl IntoIterator<Item = OwnedFd>) -> io::Result<()> {
        let mut ports = ports.into_iter();
        let Some(first) = ports.next() else { return Ok(()) };
        let mut mux = Mux::new(first)?;
        // An echo meant for an earlier daemon must not match.
        let mut nonce = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let mut sync_sent_at = None::<Instant>;
        let mut next_channel = 0u32;
        loop {
            let overdue = sync_sent_at.is_none_or(|at| at.elapsed() >= RESYNC_TIMEOUT);
            if !mux.decoder.is_locked() && overdue && mux.out.len() < BACKLOG {
                nonce += 1;
                codec::put_break(&mut mux.out);
                codec::put_sync(&mut mux.out, nonce);
                sync_sent_at = Some(Instant::now());
            }
            let timeout = (!mux.decoder.is_locked()).then_some(RESYNC_TIMEOUT);
            if !mux.poll_once(Some(self.wake.as_fd()), timeout).unwrap_or(false) {
                let Some(next) = ports.next() else { return Ok(()) };
                mux.port = Mux::new(next)?.port;
            }
            while let Some(item) = mux.decoder.next() {
                let in_sync = match item {
                    Item::Sync(echo) => {
                        mux.decoder.lock(echo == nonce);
                        true
                    }
                    Item::Packet(kind, channel, data) => mux.deliver(kind, channel, &data),
                    Item::Lost => false,
                };
                if !in_sync {
                    mux.reset();
                    sync_sent_at = None;
                }
            }
            for command in self.commands.try_iter() {
                match command {
                    Command::Open(stream) if mux.decoder.is_locked() => {
                        next_channel = next_channel.wrapping_add(1);
                        codec::put_packet(&mut mux.out, Kind::Open, next_channel, &[]);
                        mux.channels.insert(next_channel, Channel::new(stream));
                    }
                    Command::Open(_) => {}
                    Command::Reset => {
                        mux.reset();
                        sync_sent_at = None;
                    }
                    Command::Stop => return Ok(()),
                }
            }
        }
    }
}

/// Runs the guest's end until the host disconnects, passing each new stream to `accept`.
pub fn run_guest(port: BorrowedFd, mut accept: impl FnMut(UnixStream)) -> io::Result<()> {
    let mut mux = Mux::new(port)?;
    codec::put_break(&mut mux.out);
    while mux.poll_once(None, None)? {
        while let Some(item) = mux.decoder.next() {
            let in_sync = match item {
                Item::Sync(nonce) => {
                    codec::put_sync(&mut mux.out, nonce);
                    mux.decoder.lock(true);
                    true
                }
                Item::Packet(Kind::Open, channel, _) => {
                    let (ours, theirs) = UnixStream::pair()?;
                    mux.channels.insert(channel, Channel::new(ours));
                    accept(theirs);
                    true
                }
                Item::Packet(kind, channel, data) => mux.deliver(kind, channel, &data),
                Item::Lost => false,
            };
            if !in_sync {
                mux.reset();
                codec::put_break(&mut mux.out);
            }
        }
    }
    Ok(())
}

struct Channel {
    stream: UnixStream,
    /// Received, and not yet taken by the stream.
    inbox: Vec<u8>,
    /// Taken by the stream, and not yet credited to the peer.
    uncredited: usize,
    /// How much the peer will still accept.
    credit: usize,
    peer_closed: bool,
}

impl Channel {
    fn new(stream: UnixStream) -> Self {
        Self { stream, inbox: Vec::new(), uncredited: 0, credit: WINDOW, peer_closed: false }
    }

    fn may_send(&self, out: &[u8]) -> bool {
        self.credit > 0 && !self.peer_closed && out.len() < BACKLOG
    }

    /// Transfers as much data as possible without blocking. Returns whether the channel stays open.
    fn pump(&mut self, id: u32, readable: bool, out: &mut Vec<u8>, scratch: &mut [u8]) -> bool {
        if !self.inbox.is_empty() {
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            let taken = match rustix::net::send(&self.stream, &self.inbox, flags) {
                Ok(taken) => taken,
                Err(Errno::AGAIN | Errno::INTR) => 0,
                // The local end has stopped reading, but what it wrote last must still be sent.
                Err(_) => self.inbox.len(),
            };
            self.inbox.drain(..taken);
            self.uncredited += taken;
        }
        while self.uncredited >= WINDOW / 2 && out.len() < 2 * BACKLOG {
            self.uncredited -= WINDOW / 2;
            codec::put_packet(out, Kind::Credit, id, &[]);
        }
        if readable && self.may_send(out) {
            let data = &mut scratch[..self.credit.min(MAX_DATA)];
            match rustix::net::recv(&self.stream, &mut *data, RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN | Errno::INTR) => {}
                Ok((0, _)) | Err(_) => {
                    codec::put_packet(out, Kind::Close, id, &[]);
                    return false;
                }
                Ok((len, _)) => {
                    self.credit -= len;
                    codec::put_packet(out, Kind::Data, id, &data[..len]);
                }
            }
        }
        !(self.peer_closed && self.inbox.is_empty())
    }
}

struct Mux<P> {
    port: P,
    decoder: Decoder,
    out: Vec<u8>,
    channels: BTreeMap<u32, Channel>,
    scratch: Vec<u8>,
}

impl<P: AsFd> Mux<P> {
    fn new(port: P) -> io::Result<Self> {
        rustix::fs::fcntl_setfl(&port, rustix::fs::OFlags::NONBLOCK)?;
        let (decoder, channels) = Default::default();
        Ok(Self { port, decoder, out: Vec::new(), channels, scratch: vec![0; 2 * MAX_DATA] })
    }

    fn reset(&mut self) {
        self.channels.clear();
        self.out.clear();
        self.decoder.lock(false);
    }

    /// Handles a packet for a channel. Returns whether the peer followed the protocol.
    fn deliver(&mut self, kind: Kind, id: u32, data: &[u8]) -> bool {
        // Packets may cross a Close on their way.
        let Some(channel) = self.channels.get_mut(&id) else { return true };
        match kind {
            Kind::Open => return false,
            Kind::Data => channel.inbox.extend(data),
            Kind::Credit => channel.credit += WINDOW / 2,
            Kind::Close => channel.peer_closed = true,
        }
        channel.inbox.len() + channel.uncredited <= WINDOW && channel.credit <= WINDOW
    }

    /// Forwards buffered data, and new data from the `readable` channels, without blocking.
    fn flush(&mut self, readable: &[u32]) -> io::Result<()> {
        let Self { channels, out, scratch, .. } = self;
        channels.retain(|id, channel| channel.pump(*id, readable.contains(id), out, scratch));
        if !out.is_empty() {
            match rustix::io::write(&self.port, out) {
                Ok(len) => drop(out.drain(..len)),
                // On EPIPE, carry on: the port's remaining data must be read before its EOF.
                Err(Errno::AGAIN | Errno::INTR | Errno::PIPE) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    /// Waits for I/O once, and handles it. Returns whether the port is still open.
    fn poll_once(
        &mut self,
        wake: Option<BorrowedFd>,
        timeout: Option<Duration>,
    ) -> io::Result<bool> {
        self.flush(&[])?;
        let wanted = |read: bool, write: bool| {
            let mut flags = PollFlags::empty();
            flags.set(PollFlags::IN, read);
            flags.set(PollFlags::OUT, write);
            flags
        };
        let mut fds = vec![PollFd::new(&self.port, wanted(true, !self.out.is_empty()))];
        let mut ids = Vec::new();
        for (&id, channel) in &self.channels {
            let flags = wanted(channel.may_send(&self.out), !channel.inbox.is_empty());
            if !flags.is_empty() {
                fds.push(PollFd::new(&channel.stream, flags));
                ids.push(id);
            }
        }
        fds.extend(wake.map(|wake| PollFd::from_borrowed_fd(wake, PollFlags::IN)));
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;

        let ready: Vec<bool> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
        if let (Some(wake), Some(true)) = (wake, ready.last()) {
            let _ = rustix::io::read(wake, &mut [0; 8]);
        }
        if ready[0] {
            match rustix::io::read(&self.port, &mut self.scratch[..]) {
                Ok(0) => return Ok(false),
                Ok(len) => self.decoder.feed(&self.scratch[..len]),
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        let readable: Vec<u32> =
            ids.iter().zip(&ready[1..]).filter(|(_, ready)| **ready).map(|(id, _)| *id).collect();
        self.flush(&readable)?;
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::thread;

    use super::*;

    /// A host end whose guest echoes every stream.
    fn echo_host() -> Handle {
        let (near, far) = UnixStream::pair().unwrap();
        let (host, handle) = HostEnd::new().unwrap();
        thread::spawn(move || host.run([near.into()]));
        thread::spawn(move || {
            run_guest(far.as_fd(), |stream| {
                thread::spawn(move || io::copy(&mut &stream, &mut &stream));
            })
        });
        handle
    }

    fn open(handle: &Handle) -> UnixStream {
        for _ in 0..3000 {
            let (mut ours, theirs) = UnixStream::pair().unwrap();
            ours.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
            handle.open(theirs);
            if ours.write_all(b"?").and_then(|()| ours.read_exact(&mut [0])).is_ok() {
                return ours;
            }
            thread::sleep(Duration::from_millis(10));
        }
        panic!("the ends never synchronised");
    }

    #[test]
    fn ten_mebibytes_pass_each_way_beside_a_stalled_stream() {
        let handle = echo_host();
        let mut stalled = open(&handle);
        thread::spawn(move || stalled.write_all(&vec![0; 8 << 20]));

        let stream = open(&handle);
        let sent: Vec<u8> = (0..10 << 20).map(|i: u32| (i % 253) as u8).collect();
        let mut back = vec![0; sent.len()];
        thread::scope(|scope| {
            scope.spawn(|| (&stream).write_all(&sent).unwrap());
            (&stream).read_exact(&mut back).unwrap();
        });
        assert!(back == sent);
    }

    #[test]
    fn a_reset_closes_old_streams_and_accepts_new_ones() {
        let handle = echo_host();
        let mut old = open(&handle);
        handle.reset();
        assert_eq!(old.read(&mut [0]).unwrap(), 0);
        open(&handle);
    }
}
