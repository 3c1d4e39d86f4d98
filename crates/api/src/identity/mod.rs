//! Who a host or a store is: one PEM file with its key, its certificate and its authority's.
//!
//! A store's certificate is good for serving pages and nothing else, so a store can neither receive
//! a VM nor talk to another store. None expires, since that would stall every split VM at once.

mod authority;

use std::fs::DirBuilder;
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use rustls::client::WebPkiServerVerifier;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

pub use self::authority::{enrol, revoke};

/// Where a system's authority and identities are, unless told otherwise.
pub const SYSTEM_AUTHORITY: &str = "/etc/yagura/authority.pem";
pub const SYSTEM_HOST: &str = "/etc/yagura/host.pem";
pub const SYSTEM_STORE: &str = "/etc/yagura/store.pem";
/// The list of revoked identities, beside the authority and beside each identity.
const REVOKED: &str = "revoked.pem";
/// For that list and the register, which take about 60 bytes for each identity.
const MOST_LIST_BYTES: u64 = 16 << 20;

type Cause = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} is not a usable identity: {1}. `yagura enrol` makes one")]
    Identity(PathBuf, Cause),
    #[error("{0} is not a usable authority: {1}")]
    Authority(PathBuf, Cause),
    #[error("{0} cannot revoke it: {1}")]
    Revoke(PathBuf, Cause),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Host,
    Store,
}

impl Role {
    /// What a certificate of this role is made out to. No address is, since addresses change.
    fn dns_name(self) -> &'static str {
        match self {
            Self::Host => "host.yagura.invalid",
            Self::Store => "store.yagura.invalid",
        }
    }

    pub(crate) fn server_name(self) -> ServerName<'static> {
        ServerName::try_from(self.dns_name()).expect("it is a valid name")
    }
}

#[derive(Clone)]
pub(crate) struct Configs {
    pub client: Arc<ClientConfig>,
    pub server: Arc<ServerConfig>,
}

/// An identity's file, and the list of revoked ones beside it, which may be missing.
type Contents = (Vec<u8>, Vec<u8>);

/// It follows its files: each new connection uses them as they are then.
#[derive(Clone)]
pub struct Identity {
    file: Option<PathBuf>,
    last: Arc<Mutex<(Contents, Configs)>>,
    /// For the connections that it opens.
    pub(crate) bulk_in_tls: bool,
}

fn read(file: &Path) -> io::Result<Contents> {
    match yagura_wire::file::read_up_to(&file.with_file_name(REVOKED), MOST_LIST_BYTES) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            Ok((yagura_wire::file::read(file)?, Vec::new()))
        }
        revoked => Ok((yagura_wire::file::read(file)?, revoked?)),
    }
}

impl Identity {
    pub fn load(file: &Path) -> Result<Self, Error> {
        let load = || {
            let contents = read(file)?;
            let configs = Configs::parse(&contents.0, &contents.1)?;
            let last = Arc::new((contents, configs).into());
            Ok(Self { file: Some(file.into()), last, bulk_in_tls: false })
        };
        load().map_err(|cause| Error::Identity(file.into(), cause))
    }

    pub(crate) fn parse(pem: &[u8]) -> Result<Self, Cause> {
        Ok(Self {
            file: None,
            last: Arc::new((Contents::default(), Configs::parse(pem, &[])?).into()),
            bulk_in_tls: false,
        })
    }

    pub fn with_bulk_in_tls(self, bulk_in_tls: bool) -> Self {
        Self { bulk_in_tls, ..self }
    }

    /// Files that cannot be used leave the last good ones in force, since paging must go on.
    pub(crate) fn current(&self) -> Configs {
        let complain = |error: &io::Error| tracing::error!(file = ?self.file, %error, "cannot read the identity, or {REVOKED} beside it");
        let now = self.file.as_ref().and_then(|file| read(file).inspect_err(complain).ok());
        let (contents, configs) = &mut *self.last.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(now) = now.filter(|now| now != contents) {
            match Configs::parse(&now.0, &now.1) {
                Ok(new) => *configs = new,
                Err(error) => {
                    tracing::error!(file = ?self.file, %error, "keeping the identity as it was")
                }
            }
            *contents = now;
        }
        configs.clone()
    }
}

impl Configs {
    fn parse(pem: &[u8], revoked: &[u8]) -> Result<Self, Cause> {
        let lists =
            CertificateRevocationListDer::pem_slice_iter(revoked).collect::<Result<Vec<_>, _>>()?;
        if lists.is_empty() != revoked.is_empty() {
            return Err(format!("{REVOKED} beside it is not from `yagura revoke`").into());
        }
        let key = PrivateKeyDer::from_pem_slice(pem).map_err(|_| "it holds no private key")?;
        let certificates = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>()?;
        let [own, authority] = <[_; 2]>::try_from(certificates)
            .map_err(|_| "it must hold its own certificate and then its authority's")?;
        let mut roots = RootCertStore::empty();
        roots.add(authority)?;
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, as docs/security.md says"
        )]
        let (roots, ring) = (Arc::new(roots), Arc::new(rustls::crypto::ring::default_provider()));
        let versions = [&rustls::version::TLS13];

        let servers = WebPkiServerVerifier::builder_with_provider(roots.clone(), ring.clone())
            .with_crls(lists.clone())
            .build()?;
        let client = ClientConfig::builder_with_provider(ring.clone())
            .with_protocol_versions(&versions)?
            .with_webpki_verifier(servers)
            .with_client_auth_cert(vec![own.clone()], key.clone_key())?;
        let clients = WebPkiClientVerifier::builder_with_provider(roots, ring.clone())
            .with_crls(lists)
            .build()?;
        let mut server = ServerConfig::builder_with_provider(ring)
            .with_protocol_versions(&versions)?
            .with_client_cert_verifier(clients)
            .with_single_cert(vec![own], key)?;
        // Every connection shows its certificate anew.
        server.send_tls13_tickets = 0;
        Ok(Self { client: client.into(), server: server.into() })
    }
}

/// Makes a file that only its owner can read, whole or not at all. It replaces nothing.
pub fn save(file: &Path, pem: &str) -> io::Result<()> {
    let dir = std::path::absolute(file)?.with_file_name("");
    DirBuilder::new().recursive(true).mode(0o755).create(&dir)?;
    let mut draft = tempfile::NamedTempFile::new_in(dir)?;
    draft.write_all(pem.as_bytes())?;
    draft.as_file().sync_all()?;
    draft.persist_noclobber(file).map(drop).map_err(|error| error.error)
}

/// A new identity under the authority in `dir`, for tests and benchmarks.
pub fn throwaway(dir: &Path, role: Role) -> Result<Identity, Error> {
    let pem = enrol(&dir.join("authority.pem"), "throwaway", role)?;
    Identity::parse(pem.as_bytes()).map_err(|cause| Error::Identity(dir.into(), cause))
}
