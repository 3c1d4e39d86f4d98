//! The connections of `yagura setup` and of tools, which share a daemon's port with migrations.
//!
//! Each starts with a preamble in place of the first frame's header. It reads as a frame without TLS
//! records, so a daemon of an earlier release closes the connection.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use rustix::net::{RecvFlags, recv};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, ClientConnection, DigitallySignedStruct, ServerConnection,
    SignatureScheme,
};

use super::{Channel, Error, HEADER, TIMEOUT};
use crate::identity::{Certificate, Identity, Role};
use crate::peer::Hello;

const JOIN: &[u8; HEADER] = b"\0\0\0\0JOIN";
const MEMBERS: &[u8; HEADER] = b"\0\0\0\0LIST";
const TOOLS: &[u8; HEADER] = b"\0\0\0\0TOOL";
/// Short, because an address in a token or a host in the list may well not answer.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// What a connection to a daemon is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Migration,
    /// The peer need not have a certificate, and is not to be trusted until it has shown a token.
    Join,
    Members,
    Tools,
}

impl Channel {
    /// Connects to the host whose certificate has this digest. `identity` is ours, if we have one.
    pub fn connect_to_join(
        address: &str,
        digest: &[u8],
        identity: Option<&Identity>,
    ) -> Result<Self, Error> {
        #[allow(deprecated, reason = "ring has no post-quantum key exchange")]
        let ring = Arc::new(rustls::crypto::ring::default_provider());
        let pinned =
            Pinned { digest: digest.into(), algorithms: ring.signature_verification_algorithms };
        let mut config = ClientConfig::builder_with_provider(ring)
            .with_protocol_versions(&[&rustls::version::TLS13])
            .map_err(Error::Tls)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(pinned))
            .with_no_client_auth();
        if let Some(identity) = identity {
            config.client_auth_cert_resolver =
                identity.current().client.client_auth_cert_resolver.clone();
        }
        Self::connect_after(JOIN, address, config.into(), TIMEOUT)
    }

    pub fn connect_to_send_members(address: &str, identity: &Identity) -> Result<Self, Error> {
        Self::connect_after(MEMBERS, address, identity.current().client, CONNECT_TIMEOUT)
    }

    pub fn connect_for_tools(address: &str, identity: &Identity) -> Result<Self, Error> {
        Self::connect_after(TOOLS, address, identity.current().client, TIMEOUT)
    }

    fn connect_after(
        preamble: &[u8],
        address: &str,
        config: Arc<ClientConfig>,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let mut socket = Err(io::Error::other("the host name resolves to no address"));
        for address in address.to_socket_addrs()? {
            socket = socket.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
        }
        let mut socket = socket?;
        socket.write_all(preamble)?;
        let tls = ClientConnection::new(config, Role::Host.server_name()).map_err(Error::Tls)?;
        Self::handshake(socket, tls.into(), Role::Host, Hello::default(), timeout)
    }

    pub(super) fn accept_for_any_purpose(
        mut socket: TcpStream,
        identity: &Identity,
    ) -> Result<(Self, Purpose), Error> {
        socket.set_read_timeout(Some(TIMEOUT))?;
        let (mut start, flags) = ([0; HEADER], RecvFlags::PEEK | RecvFlags::WAITALL);
        rustix::io::retry_on_intr(|| recv(&socket, &mut start, flags)).map_err(io::Error::from)?;
        let (purpose, config) = match &start {
            JOIN => (Purpose::Join, identity.current().join_server),
            MEMBERS => (Purpose::Members, identity.current().server),
            TOOLS => (Purpose::Tools, identity.current().server),
            _ => return Ok((Self::accept(socket, identity)?, Purpose::Migration)),
        };
        socket.read_exact(&mut start)?;
        let tls = ServerConnection::new(config).map_err(Error::Tls)?;
        Ok((Self::handshake(socket, tls.into(), Role::Host, Hello::default(), TIMEOUT)?, purpose))
    }

    /// The certificate whose key the peer has proved that it has.
    pub fn peer_certificate(&self) -> Option<Certificate> {
        Certificate::from_der(self.tls.peer_certificates()?.first()?)
    }

    pub fn local_address(&self) -> Result<SocketAddr, Error> {
        Ok(self.socket.get_ref().local_addr()?)
    }
}

/// Accepts exactly one certificate.
#[derive(Debug)]
struct Pinned {
    digest: Vec<u8>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match Certificate::from_der(certificate) {
            Some(it) if it.digest() == self.digest => Ok(ServerCertVerified::assertion()),
            _ => Err(CertificateError::UnknownIssuer.into()),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
