//! A connection between hosts: messages in mutual TLS, each with bulk bytes beside it.
//!
//! ```text
//! frame = u32 TLS length, u32 bulk length (little-endian), TLS records, bulk
//! ```
//!
//! The bulk carries pages that are already encrypted. If the receiver cannot authenticate them, a
//! GMAC of the bulk follows the message in its TLS records. The handshake uses the same frames.
//!
//! If the client asks for the bulk in TLS, and always in version 1, no frame has a bulk part: its
//! length (u32) follows the message in its records, and the bulk fills the next frames' records.

mod error;
mod listener;
mod setup;
mod tcp;
mod tunnel;

use std::io::{self, BufReader, IoSlice, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use prost::Message;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt;
use rustls::{AlertDescription, CertificateError, ClientConnection, Connection, ServerConnection};

pub use self::error::Error;
pub use self::listener::{serve, serve_daemon};
pub use self::setup::Purpose;
use crate::gmac::{self, Gmac};
use crate::identity::{Identity, Role};
use crate::peer::Hello;

const VERSIONS: RangeInclusive<u32> = 1..=2;
const HEADER: usize = 8;
const MAX_MESSAGE_BYTES: usize = 1 << 20;
/// How much bulk a frame has in TLS: little enough to stay in the cache from one copy to the next.
const TLS_PIECE: usize = 128 << 10;
/// How long to wait for a reply from a peer.
pub const TIMEOUT: Duration = Duration::from_secs(10);

/// A channel is unusable after any error except [`Error::Damaged`].
pub struct Channel {
    socket: BufReader<TcpStream>,
    tls: Connection,
    /// The role that the peer's certificate must have.
    role: Role,
    scratch: Vec<u8>,
    plain: Vec<u8>,
    /// How many bytes of the last frame's bulk are still unread.
    bulk: usize,
    bulk_in_tls: bool,
    /// The highest that both sides have.
    version: u32,
    /// What the last frame's bulk must hash to.
    tag: Option<gmac::Tag>,
    /// Authenticates the client's bulk. It is created when first needed.
    gmac: Option<Gmac>,
}

/// Shuts down a [`Channel`] from another thread, which interrupts its blocking calls.
pub struct ShutdownHandle(TcpStream);

impl ShutdownHandle {
    pub fn shutdown(&self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

impl Channel {
    pub fn connect(address: &str, identity: &Identity, role: Role) -> Result<Self, Error> {
        Self::connect_with_timeout(address, identity, role, TIMEOUT)
    }

    /// Connects with a shorter timeout than usual, which also applies to the handshake.
    pub fn connect_with_timeout(
        address: &str,
        identity: &Identity,
        role: Role,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let (socket, near) = tcp::connect(address, timeout.min(TIMEOUT / 2))?;
        let tls = ClientConnection::new(identity.current().client, role.server_name());
        let options = Hello { near, wants_bulk_in_tls: identity.bulk_in_tls, ..Hello::default() };
        Self::handshake(socket, tls.map_err(Error::Tls)?.into(), role, options, timeout)
    }

    /// Accepts only peers with a host certificate.
    pub fn accept(socket: TcpStream, identity: &Identity) -> Result<Self, Error> {
        let tls = ServerConnection::new(identity.current().server).map_err(Error::Tls)?;
        Self::handshake(socket, tls.into(), Role::Host, Hello::default(), TIMEOUT)
    }

    fn handshake(
        socket: TcpStream,
        mut tls: Connection,
        role: Role,
        options: Hello,
        timeout: Duration,
    ) -> Result<Self, Error> {
        socket.set_nodelay(true)?;
        socket.set_write_timeout(Some(timeout))?;
        // So that even a wait without a limit notices a peer that has vanished.
        sockopt::set_socket_keepalive(&socket, true)
            .and_then(|()| sockopt::set_tcp_keepidle(&socket, TIMEOUT))
            .and_then(|()| sockopt::set_tcp_keepintvl(&socket, TIMEOUT / 5))
            .and_then(|()| sockopt::set_tcp_user_timeout(&socket, 2 * TIMEOUT.as_millis() as u32))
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
            version: 0,
            tag: None,
            gmac: None,
        };
        channel.set_read_timeout(Some(timeout))?;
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
            ..options
        };
        // If the peer has closed the connection, it may have sent the reason first.
        let sent = channel.send(&hello, &[]);
        let Hello {
            oldest_version: oldest, newest_version: newest, near, wants_bulk_in_tls, ..
        } = channel.receive()?;
        if oldest > *VERSIONS.end() || newest < *VERSIONS.start() {
            return Err(Error::Version(oldest, newest));
        }
        channel.version = newest.min(*VERSIONS.end());
        channel.bulk_in_tls = newest == 1 || wants_bulk_in_tls || options.wants_bulk_in_tls;
        if near || options.near {
            tcp::limit_buffers(channel.socket.get_ref());
        }
        sent.map(|()| channel)
    }

    /// The version of the protocol that is in use.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// How long [`Self::receive`] waits.
    pub fn set_read_timeout(&self, timeout: Option<Duration>) -> Result<(), Error> {
        Ok(self.socket.get_ref().set_read_timeout(timeout)?)
    }

    /// Waits for the start of a message, or the end of the connection. Returns false at the timeout.
    pub fn has_message_within(&self, timeout: Duration) -> bool {
        let (mut socket, start) =
            ([PollFd::new(self.socket.get_ref(), PollFlags::IN)], Instant::now());
        let left = || Timespec::try_from(timeout.saturating_sub(start.elapsed())).ok();
        !self.socket.buffer().is_empty()
            || rustix::io::retry_on_intr(|| poll(&mut socket, left().as_ref())) == Ok(1)
    }

    pub fn shutdown_handle(&self) -> Result<ShutdownHandle, Error> {
        Ok(ShutdownHandle(self.socket.get_ref().try_clone()?))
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

    /// Lets the peer detect any change to the bulk. Only the client may call it.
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
        // With the length inside TLS, an attacker cannot truncate a message unnoticed.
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
        let message = M::decode_length_delimited(&mut rest).map_err(|_| Error::Malformed)?;
        if self.bulk_in_tls {
            self.bulk = u32::from_le_bytes(rest.try_into().map_err(|_| Error::Malformed)?) as usize;
        }
        self.tag = rest.try_into().ok();
        Ok(message)
    }

    /// Reads the last message's bulk, which must be just as long as `buffer`.
    pub fn receive_bulk(&mut self, buffer: &mut [u8]) -> Result<(), Error> {
        if std::mem::take(&mut self.bulk) != buffer.len() {
            return Err(Error::Malformed);
        }
        if !self.bulk_in_tls {
            read_with_deadline(&mut self.socket, buffer)?;
            // The tag came in TLS, so nobody who could time this comparison can choose it.
            return match self.tag.take() {
                Some(tag) if tag != self.next_tag(buffer)? => Err(Error::Damaged),
                _ => Ok(()),
            };
        }
        for piece in buffer.chunks_mut(TLS_PIECE) {
            self.read_frame()?;
            if self.plain.len() != piece.len() {
                return Err(Error::Malformed);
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
                return Err(Error::TimedOut);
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
        let is_valid = (1..=MAX_MESSAGE_BYTES).contains(&len) && !(self.bulk_in_tls && bulk > 0);
        if !is_valid || std::mem::replace(&mut self.bulk, bulk) != 0 {
            return Err(Error::Malformed);
        }
        self.scratch.resize(len, 0);
        read_with_deadline(&mut self.socket, &mut self.scratch)?;

        self.plain.clear();
        let mut done = 0;
        while done < len {
            match self.tls.read_tls(&mut &self.scratch[done..])? {
                0 => return Err(Error::Closed),
                more => done += more,
            }
            let state =
                self.tls.process_new_packets().map_err(|error| self.report_tls_error(error))?;
            let start = self.plain.len();
            self.plain.resize(start + state.plaintext_bytes_to_read(), 0);
            self.tls.reader().read_exact(&mut self.plain[start..])?;
        }
        Ok(())
    }

    fn report_tls_error(&mut self, error: rustls::Error) -> Error {
        use AlertDescription::*;
        // Sends the TLS alert, which tells the peer the reason.
        let _ = self.write_frame(&[]);
        match error {
            rustls::Error::InvalidCertificate(
                CertificateError::Expired | CertificateError::ExpiredContext { .. },
            ) => Error::Tls(error),
            rustls::Error::InvalidCertificate(CertificateError::Revoked) => Error::Revoked,
            rustls::Error::AlertReceived(CertificateRevoked) => Error::OwnCertificateRevoked,
            rustls::Error::InvalidCertificate(_) => {
                Error::Untrusted(if self.role == Role::Host { "host" } else { "store" })
            }
            rustls::Error::AlertReceived(
                UnknownCA | DecryptError | BadCertificate | UnsupportedCertificate,
            ) => Error::CertificateRejected,
            error => Error::Tls(error),
        }
    }
}

/// The deadline for transferring `bytes`, so that a very slow peer cannot block us for ever.
fn deadline(bytes: usize) -> Instant {
    const MIN_RATE: usize = 16 << 10;
    Instant::now() + TIMEOUT + Duration::from_secs((bytes / MIN_RATE) as u64)
}

fn read_with_deadline(socket: &mut impl Read, mut buffer: &mut [u8]) -> Result<(), Error> {
    let deadline = deadline(buffer.len());
    while !buffer.is_empty() {
        match socket.read(buffer) {
            Ok(0) => return Err(Error::Closed),
            Ok(len) if len < buffer.len() && Instant::now() > deadline => {
                return Err(Error::TimedOut);
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            len => buffer = &mut buffer[len?..],
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::thread;

    use super::*;
    use crate::identity::{enrol, issue_temporary, revoke, save};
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
    fn a_long_message_and_its_bulk_arrive_intact() {
        let dir = tempfile::tempdir().unwrap();
        let [host, store] =
            [Role::Host, Role::Store].map(|r| issue_temporary(dir.path(), r).unwrap());
        let mut channel = Channel::connect(&echo(store), &host, Role::Store).unwrap();
        let (message, mut bulk) = (DeviceState { data: vec![7; 300_000], held: true }, [0; 5]);
        channel.send(&message, b"pages").unwrap();
        assert_eq!(channel.receive::<DeviceState>().unwrap(), message);
        channel.receive_bulk(&mut bulk).unwrap();
        assert_eq!(&bulk, b"pages");
    }

    #[test]
    fn a_modified_authenticated_bulk_is_detected_and_the_channel_stays_usable() {
        let dir = tempfile::tempdir().unwrap();
        let host = issue_temporary(dir.path(), Role::Host).unwrap();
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
    fn a_revoked_certificate_is_rejected_and_a_renewed_one_accepted_without_a_restart() {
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
        assert!(matches!(attempt(&host), Some(Error::OwnCertificateRevoked)));
        issue("a", Role::Host);
        assert!(
            attempt(&host).is_none()
                && matches!(attempt(&stolen), Some(Error::OwnCertificateRevoked))
        );

        // A corrupt file leaves the last good one in force.
        std::fs::write(dir.path().join("a.pem"), "corrupt").unwrap();
        assert!(attempt(&host).is_none());
        issue("a", Role::Host);
        revoke(&authority, "s", false).unwrap();
        assert!(matches!(attempt(&host), Some(Error::Revoked)));
        assert!(revoke(&authority, "nobody", false).is_err());
    }

    #[test]
    fn store_certificates_and_those_of_another_ca_are_not_accepted_as_hosts() {
        let [ours, theirs] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let [host, store] =
            [Role::Host, Role::Store].map(|r| issue_temporary(ours.path(), r).unwrap());
        let foreign_host = issue_temporary(theirs.path(), Role::Host).unwrap();
        let attempt = |client: &Identity, server: &Identity, role| {
            Channel::connect(&echo(server.clone()), client, role).err()
        };
        assert!(attempt(&host, &host, Role::Host).is_none());
        assert!(matches!(attempt(&host, &store, Role::Host), Some(Error::Untrusted("host"))));
        assert!(matches!(attempt(&host, &foreign_host, Role::Host), Some(Error::Untrusted(_))));
        assert!(matches!(attempt(&store, &store, Role::Store), Some(Error::CertificateRejected)));
    }
}
