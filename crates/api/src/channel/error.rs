//! Why a connection to another host or to a page store failed.

use std::io;

use super::VERSIONS;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the connection was closed")]
    Closed,
    #[error("the connection timed out")]
    TimedOut,
    #[error("{0}")]
    Io(io::Error),
    #[error(
        "the peer sent data that is not valid in Yagura's protocol. Check that the address is \
         that of a Yagura daemon or page store"
    )]
    Malformed,
    #[error("pages were corrupted in transit. If this recurs, check the network")]
    Damaged,
    #[error(
        "the peer's certificate is from a different CA than this host's, or is not a {0} \
         certificate. Check the address, and issue both certificates with `yagura enrol` (--store \
         for a page store) on the machine that has the CA's authority.pem"
    )]
    Untrusted(&'static str),
    #[error(
        "the peer rejected this host's certificate. Issue both certificates with `yagura enrol` \
         (--store for a page store) on the machine that has the CA's authority.pem"
    )]
    CertificateRejected,
    #[error(
        "the peer's certificate has been revoked. If the peer is still trusted, issue it a new one \
         with `yagura enrol` (--store for a page store) on the machine that has the CA's \
         authority.pem"
    )]
    Revoked,
    #[error(
        "the peer reports that this host's certificate has been revoked. Issue a new one with \
         `yagura enrol` on the machine that has the CA's authority.pem, and install it here"
    )]
    OwnCertificateRevoked,
    #[error("TLS failed: {0}")]
    Tls(rustls::Error),
    #[error("the peer supports protocol versions {0} to {1}, but this program supports {oldest} \
         to {newest}. Upgrade Yagura on the older side", oldest = VERSIONS.start(), newest = VERSIONS.end())]
    Version(u32, u32),
}

impl Error {
    /// The message, followed by `advice` on reaching the peer, unless the cause has its own remedy.
    pub fn with_advice(&self, advice: &str) -> String {
        match self {
            Self::Closed | Self::TimedOut | Self::Io(_) | Self::Tls(_) => {
                format!("{self}. {advice}")
            }
            _ => self.to_string(),
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::*;
        match error.kind() {
            UnexpectedEof | ConnectionReset | BrokenPipe => Self::Closed,
            WouldBlock | TimedOut => Self::TimedOut,
            _ => Self::Io(error),
        }
    }
}
