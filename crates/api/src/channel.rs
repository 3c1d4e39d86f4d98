//! A connection between hosts: messages in mutual TLS, each with bulk bytes beside it.
//!
//! ```text
//! frame = u32 TLS length, u32 bulk length (little-endian), TLS records, bulk
//! ```
//!
//! The bulk is for pages that are sealed already, and would gain nothing from being encrypted a
//! second time. For a receiver that cannot check them itself, a GMAC of the bulk follows the message
//! in its records. The handshake travels in the same frames.
//!
//! If the side that connects asks for the bulk in TLS, or in version 1, no frame has any. The bulk's length, as a
//! u32, then follows the message in its records, and the bulk fills the records of the next frames.

use std::io::{self, BufReader, IoSlice, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use prost::Message;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt;
use rustls::{AlertDescription, CertificateError, ClientConnection, Connection, ServerConnection};

use crate::gmac::{self, Gmac};
use crate::identity::{Identity, Role};
use crate::peer::Hello;

const VERSIONS: RangeInclusive<u32> = 1..=2;
const HEADER: usize = 8;
const MOST_MESSAGE: usize = 1 << 20;
/// How much bulk a frame has in TLS: little enough to stay in the cache from one copy to the next.
const TLS_PIECE: usize = 128 << 10;
/// How many connections may be in their handshake at once.
const MOST_STRANGERS: usize = 128;
/// Over so short a round trip, buffers of this size carry more than a core can seal. The kernel's
/// own grow until pages fall out of the CPU's cache on their way through, which costs a tenth.
const NEAR: Duration = Duration::from_micros(300);
const NEAR_BUFFER: usize = 384 << 10;
/// How long a peer may be silent when it owes an answer.
pub const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the connection was closed")]
    Closed,
    #[error("it does not answer")]
    Silent,
    #[error("{0}")]
    Io(io::Error),
    #[error("it does not speak Yagura's protocol")]
    Garbled,
    #[error("pages were changed on their way to it")]
    Damaged,
    #[error("it is enrolled under another authority than this host, or not as a {0}")]
    Untrusted(&'static str),
    #[error("it does not accept this host's identity. Enrol both under one authority")]
    Unwelcome,
    #[error("its identity has been revoked")]
    Revoked,
    #[error("it says that this host's identity has been revoked. `yagura enrol` makes a new one")]
    Disowned,
    #[error("TLS failed: {0}")]
    Tls(rustls::Error),
    #[error("it speaks protocol versions {0} to {1}, and this program {VERSIONS:?}")]
    Version(u32, u32),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::*;
        match error.kind() {
            UnexpectedEof | ConnectionReset | BrokenPipe => Self::Closed,
            WouldBlock | TimedOut => Self::Silent,
            _ => Self::Io(error),
        }
    }
}

/// After any error but [`Error::Damaged`], it is good for nothing more.
pub struct Channel {
    socket: BufReader<TcpStream>,
    tls: Connection,
    /// What the peer must be.
    role: Role,
    scratch: Vec<u8>,
    plain: Vec<u8>,
    /// What the last frame still holds.
    bulk: usize,
    bulk_in_tls: bool,
    /// What the last frame's bulk must hash to.
    tag: Option<gmac::Tag>,
    /// For the bulk from the side that connects. It is made when first needed.
    gmac: Option<Gmac>,
}

/// Ends a [`Channel`]'s waits from another thread.
pub struct Cutter(TcpStream);

impl Cutter {
    pub fn cut(&self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

impl Channel {
    pub fn connect(address: &str, identity: &Identity, role: Role) -> Result<Self, Error> {
        Self::connect_within(address, identity, role, PATIENCE)
    }

    /// With less than the usual patience, from the start.
    pub fn connect_within(
        address: &str,
        identity: &Identity,
        role: Role,
        patience: Duration,
    ) -> Result<Self, Error> {
        let started = Instant::now();
        let mut socket = Err(io::Error::other("the name has no address"));
        for address in address.to_socket_addrs()? {
            socket = socket
                .or_else(|_| TcpStream::connect_timeout(&address, patience.min(PATIENCE / 2)));
        }
        let near = started.elapsed() < NEAR;
        let tls = ClientConnection::new(identity.current().client, role.server_name());
        let wishes = Hello { near, wants_bulk_in_tls: identity.bulk_in_tls, ..Hello::default() };
        Self::greet(socket?, tls.map_err(Error::Tls)?.into(), role, wishes, patience)
    }

    /// Only hosts are let in.
    pub fn accept(socket: TcpStream, identity: &Identity) -> Result<Self, Error> {
        let tls = ServerConnection::new(identity.current().server).map_err(Error::Tls)?;
        Self::greet(socket, tls.into(), Role::Host, Hello::default(), PATIENCE)
    }

    fn greet(
        socket: TcpStream,
        mut tls: Connection,
        role: Role,
        wishes: Hello,
        patience: Duration,
    ) -> Result<Self, Error> {
        socket.set_nodelay(true)?;
        socket.set_write_timeout(Some(patience))?;
        // So that even a wait without a limit notices a peer that has vanished.
        sockopt::set_socket_keepalive(&socket, true)
            .and_then(|()| sockopt::set_tcp_keepidle(&socket, PATIENCE))
            .and_then(|()| sockopt::set_tcp_keepintvl(&socket, PATIENCE / 5))
            .and_then(|()| sockopt::set_tcp_user_timeout(&socket, 2 * PATIENCE.as_millis() as u32))
            .map_err(io::Error::from)?;
        tls.set_buffer_limit(None);
        // Room for a message and one page, which then take one system call.
        let socket = BufReader::with_capacity(8 << 10, socket);
        let mut channel = Self {
            socket,
            tls,
            role,
            scratch: vec![],
            plain: vec![],
            bulk: 0,
            bulk_in_tls: false,
            tag: None,
            gmac: None,
        };
        channel.set_patience(Some(patience))?;
        loop {
            if channel.tls.wants_write() {
                channel.write_frame(&[])?;
            }
            if !channel.tls.is_handshaking() {
                break;
            }
            channel.read_frame()?;
        }
        let hello = Hello {
            oldest_version: *VERSIONS.start(),
            newest_version: *VERSIONS.end(),
            version_1_bulk_in_tls: true,
            ..wishes
        };
        // If it has hung up, it may have said why.
        let sent = channel.send(&hello, &[]);
        let Hello {
            oldest_version: oldest, newest_version: newest, near, wants_bulk_in_tls, ..
        } = channel.receive()?;
        if oldest > *VERSIONS.end() || newest < *VERSIONS.start() {
            return Err(Error::Version(oldest, newest));
        }
        channel.bulk_in_tls = newest == 1 || wants_bulk_in_tls || wishes.wants_bulk_in_tls;
        if near || wishes.near {
            let socket = channel.socket.get_ref();
            let _ = sockopt::set_socket_recv_buffer_size(socket, NEAR_BUFFER)
                .and(sockopt::set_socket_send_buffer_size(socket, NEAR_BUFFER));
        }
        sent.map(|()| channel)
    }

    /// How long [`Self::receive`] waits.
    pub fn set_patience(&self, patience: Option<Duration>) -> Result<(), Error> {
        Ok(self.socket.get_ref().set_read_timeout(patience)?)
    }

    /// Waits for the start of a message, or the end of the connection. Returns false at the timeout.
    pub fn has_message_within(&self, timeout: Duration) -> bool {
        let (mut socket, start) =
            ([PollFd::new(self.socket.get_ref(), PollFlags::IN)], Instant::now());
        let left = || Timespec::try_from(timeout.saturating_sub(start.elapsed())).ok();
        !self.socket.buffer().is_empty()
            || rustix::io::retry_on_intr(|| poll(&mut socket, left().as_ref())) == Ok(1)
    }

    pub fn cutter(&self) -> Result<Cutter, Error> {
        Ok(Cutter(self.socket.get_ref().try_clone()?))
    }

    pub fn peer(&self) -> Result<SocketAddr, Error> {
        Ok(self.socket.get_ref().peer_addr()?)
    }

    fn next_tag(&mut self, bulk: &[u8]) -> Result<gmac::Tag, Error> {
        let mut gmac = match self.gmac.take() {
            Some(gmac) => gmac,
            None => {
                let label = b"EXPORTER-yagura-bulk-gmac";
                let key = self.tls.export_keying_material([0; gmac::KEY_BYTES], label, None);
                Gmac::new(&key.map_err(Error::Tls)?)
            }
        };
        let tag = gmac.next_tag(bulk);
        self.gmac = Some(gmac);
        Ok(tag)
    }

    pub fn send(&mut self, message: &impl Message, bulk: &[u8]) -> Result<(), Error> {
        self.send_with(message, bulk, None)
    }

    /// The peer notices any change to this bulk. Only the side that connects may call it.
    pub fn send_authenticated(&mut self, message: &impl Message, bulk: &[u8]) -> Result<(), Error> {
        let needs_tag = !self.bulk_in_tls && !bulk.is_empty();
        let tag = needs_tag.then(|| self.next_tag(bulk)).transpose()?;
        self.send_with(message, bulk, tag)
    }

    fn send_with(
        &mut self,
        message: &impl Message,
        bulk: &[u8],
        tag: Option<gmac::Tag>,
    ) -> Result<(), Error> {
        self.scratch.clear();
        // With its length inside TLS, nobody can pass off a part of a message as the whole.
        message.encode_length_delimited(&mut self.scratch).map_err(io::Error::other)?;
        self.scratch.extend(
            self.bulk_in_tls.then_some(bulk.len() as u32).iter().flat_map(|len| len.to_le_bytes()),
        );
        self.scratch.extend(tag.iter().flatten());
        self.tls.writer().write_all(&self.scratch)?;
        if !self.bulk_in_tls {
            return self.write_frame(bulk);
        }
        self.write_frame(&[])?;
        bulk.chunks(TLS_PIECE).try_for_each(|piece| {
            self.tls.writer().write_all(piece)?;
            self.write_frame(&[])
        })
    }

    pub fn receive<M: Message + Default>(&mut self) -> Result<M, Error> {
        self.read_frame()?;
        let mut rest = &self.plain[..];
        let message = M::decode_length_delimited(&mut rest).map_err(|_| Error::Garbled)?;
        if self.bulk_in_tls {
            self.bulk = u32::from_le_bytes(rest.try_into().map_err(|_| Error::Garbled)?) as usize;
        }
        self.tag = rest.try_into().ok();
        Ok(message)
    }

    /// Reads the last message's bulk, which must be just as long as `buffer`.
    pub fn receive_bulk(&mut self, buffer: &mut [u8]) -> Result<(), Error> {
        if std::mem::take(&mut self.bulk) != buffer.len() {
            return Err(Error::Garbled);
        }
        if !self.bulk_in_tls {
            read_in_time(&mut self.socket, buffer)?;
            // The tag came in TLS, so nobody who could time this comparison can choose it.
            return match self.tag.take() {
                Some(tag) if tag != self.next_tag(buffer)? => Err(Error::Damaged),
                _ => Ok(()),
            };
        }
        for piece in buffer.chunks_mut(TLS_PIECE) {
            self.read_frame()?;
            if self.plain.len() != piece.len() {
                return Err(Error::Garbled);
            }
            piece.copy_from_slice(&self.plain);
        }
        Ok(())
    }

    fn write_frame(&mut self, bulk: &[u8]) -> Result<(), Error> {
        self.scratch.clear();
        while self.tls.wants_write() {
            self.tls.write_tls(&mut self.scratch)?;
        }
        let [tls_len, bulk_len] =
            [&self.scratch, bulk].map(|part| (part.len() as u32).to_le_bytes());
        let mut parts = [&tls_len, &bulk_len, &self.scratch[..], bulk].map(IoSlice::new);
        let (mut rest, deadline) = (&mut parts[..], deadline(self.scratch.len() + bulk.len()));
        while !rest.is_empty() {
            if Instant::now() > deadline {
                return Err(Error::Silent);
            }
            match self.socket.get_ref().write_vectored(rest) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                written => IoSlice::advance_slices(&mut rest, written?),
            }
        }
        Ok(())
    }

    fn read_frame(&mut self) -> Result<(), Error> {
        let mut header = [0; HEADER];
        self.socket.read_exact(&mut header)?;
        let header = u64::from_le_bytes(header);
        let (len, bulk) = (header as u32 as usize, (header >> 32) as usize);
        let is_sound = (1..=MOST_MESSAGE).contains(&len) && !(self.bulk_in_tls && bulk > 0);
        if !is_sound || std::mem::replace(&mut self.bulk, bulk) != 0 {
            return Err(Error::Garbled);
        }
        self.scratch.resize(len, 0);
        read_in_time(&mut self.socket, &mut self.scratch)?;

        self.plain.clear();
        let mut done = 0;
        while done < len {
            match self.tls.read_tls(&mut &self.scratch[done..])? {
                0 => return Err(Error::Closed),
                more => done += more,
            }
            let state = self.tls.process_new_packets().map_err(|error| self.complain(error))?;
            let start = self.plain.len();
            self.plain.resize(start + state.plaintext_bytes_to_read(), 0);
            self.tls.reader().read_exact(&mut self.plain[start..])?;
        }
        Ok(())
    }

    fn complain(&mut self, error: rustls::Error) -> Error {
        use AlertDescription::*;
        // The alert, which tells the peer why.
        let _ = self.write_frame(&[]);
        match error {
            rustls::Error::InvalidCertificate(
                CertificateError::Expired | CertificateError::ExpiredContext { .. },
            ) => Error::Tls(error),
            rustls::Error::InvalidCertificate(CertificateError::Revoked) => Error::Revoked,
            rustls::Error::AlertReceived(CertificateRevoked) => Error::Disowned,
            rustls::Error::InvalidCertificate(_) => {
                Error::Untrusted(if self.role == Role::Host { "host" } else { "store" })
            }
            rustls::Error::AlertReceived(
                UnknownCA | DecryptError | BadCertificate | UnsupportedCertificate,
            ) => Error::Unwelcome,
            error => Error::Tls(error),
        }
    }
}

/// By when so many bytes must have crossed, so that a trickle cannot keep us waiting for ever.
fn deadline(bytes: usize) -> Instant {
    const LEAST_RATE: usize = 16 << 10;
    Instant::now() + PATIENCE + Duration::from_secs((bytes / LEAST_RATE) as u64)
}

fn read_in_time(socket: &mut impl Read, mut buffer: &mut [u8]) -> Result<(), Error> {
    let deadline = deadline(buffer.len());
    while !buffer.is_empty() {
        match socket.read(buffer) {
            Ok(0) => return Err(Error::Closed),
            Ok(len) if len < buffer.len() && Instant::now() > deadline => {
                return Err(Error::Silent);
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            len => buffer = &mut buffer[len?..],
        }
    }
    Ok(())
}

/// Gives each connection a thread, and `attend` those that come from an enrolled host.
pub fn serve(
    listener: &TcpListener,
    identity: &Identity,
    attend: impl Fn(Channel, SocketAddr) + Send + Sync + 'static,
) -> ! {
    let shared = Arc::new((identity.clone(), attend, AtomicUsize::new(0)));
    loop {
        let Ok((socket, peer)) = listener.accept() else {
            thread::sleep(Duration::from_millis(100));
            continue;
        };
        if shared.2.load(Ordering::Relaxed) >= MOST_STRANGERS {
            continue;
        }
        let shared = shared.clone();
        let _ = thread::Builder::new().name("peer".into()).spawn(move || {
            let (identity, attend, strangers) = &*shared;
            strangers.fetch_add(1, Ordering::Relaxed);
            let channel = Channel::accept(socket, identity);
            strangers.fetch_sub(1, Ordering::Relaxed);
            match channel {
                Ok(channel) => attend(channel, peer),
                Err(Error::Closed) => {}
                Err(error) => tracing::warn!(%peer, %error, "turned a connection away"),
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::identity::{enrol, revoke, save, throwaway};
    use crate::peer::DeviceState;

    /// A server that sends one message and five bytes of bulk back.
    fn echo(identity: Identity) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        thread::spawn(move || {
            serve(&listener, &identity, |mut channel, _| {
                let (mut bulk, Ok(message)) = ([0; 5], channel.receive::<DeviceState>()) else {
                    return;
                };
                let _ =
                    channel.receive_bulk(&mut bulk).and_then(|()| channel.send(&message, &bulk));
            })
        });
        address
    }

    #[test]
    fn a_long_message_and_its_bulk_cross() {
        let dir = tempfile::tempdir().unwrap();
        let [host, store] = [Role::Host, Role::Store].map(|r| throwaway(dir.path(), r).unwrap());
        let mut channel = Channel::connect(&echo(store), &host, Role::Store).unwrap();
        let (message, mut bulk) = (DeviceState { data: vec![7; 300_000], held: true }, [0; 5]);
        channel.send(&message, b"pages").unwrap();
        assert_eq!(channel.receive::<DeviceState>().unwrap(), message);
        channel.receive_bulk(&mut bulk).unwrap();
        assert_eq!(&bulk, b"pages");
    }

    #[test]
    fn a_change_to_an_authenticated_bulk_is_noticed_and_the_next_one_crosses() {
        let dir = tempfile::tempdir().unwrap();
        let host = throwaway(dir.path(), Role::Host).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let (mut client, mut server) = thread::scope(|scope| {
            let server = scope.spawn(|| Channel::accept(listener.accept().unwrap().0, &host));
            (
                Channel::connect(&address, &host, Role::Host).unwrap(),
                server.join().unwrap().unwrap(),
            )
        });
        let tag = client.next_tag(b"pages").unwrap();
        client.send_with(&(), b"pagez", Some(tag)).unwrap();
        client.send_authenticated(&(), b"pages").unwrap();
        let mut receive = || server.receive::<()>().and_then(|()| server.receive_bulk(&mut [0; 5]));
        assert!(matches!([receive(), receive()], [Err(Error::Damaged), Ok(())]));
    }

    #[test]
    fn a_revoked_identity_is_shut_out_and_a_renewed_one_let_in_without_a_restart() {
        let dir = tempfile::tempdir().unwrap();
        let authority = dir.path().join("authority.pem");
        let issue = |name: &str, role| {
            let file = dir.path().join(name).with_extension("pem");
            let _ = std::fs::remove_file(&file);
            save(&file, &enrol(&authority, name, role).unwrap()).unwrap();
            Identity::load(&file).unwrap()
        };
        let (host, store) = (issue("a", Role::Host), echo(issue("s", Role::Store)));
        let attempt = |host| Channel::connect(&store, host, Role::Store).err();
        let stolen = Identity::parse(&std::fs::read(dir.path().join("a.pem")).unwrap()).unwrap();
        assert_eq!(revoke(&authority, "a", false).unwrap().1, 1);
        assert!(matches!(attempt(&host), Some(Error::Disowned)));
        issue("a", Role::Host);
        assert!(attempt(&host).is_none() && matches!(attempt(&stolen), Some(Error::Disowned)));

        // A file that is spoilt leaves the last good one in force.
        std::fs::write(dir.path().join("a.pem"), "spoilt").unwrap();
        assert!(attempt(&host).is_none());
        issue("a", Role::Host);
        revoke(&authority, "s", false).unwrap();
        assert!(matches!(attempt(&host), Some(Error::Revoked)));
        assert!(revoke(&authority, "nobody", false).is_err());
    }

    #[test]
    fn strangers_and_stores_cannot_pass_for_hosts() {
        let [ours, theirs] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let [host, store] = [Role::Host, Role::Store].map(|r| throwaway(ours.path(), r).unwrap());
        let stranger = throwaway(theirs.path(), Role::Host).unwrap();
        let attempt = |client: &Identity, server: &Identity, role| {
            Channel::connect(&echo(server.clone()), client, role).err()
        };
        assert!(attempt(&host, &host, Role::Host).is_none());
        assert!(matches!(attempt(&host, &store, Role::Host), Some(Error::Untrusted("host"))));
        assert!(matches!(attempt(&host, &stranger, Role::Host), Some(Error::Untrusted(_))));
        assert!(matches!(attempt(&store, &store, Role::Store), Some(Error::Unwelcome)));
    }
}
