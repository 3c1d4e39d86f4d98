//! The certificate file of a host or a store: one PEM file with its private key, its certificate
//! and the CA's certificate.
//!
//! A store's certificate is valid only for serving pages, so a store can neither receive a VM nor
//! connect to another store. Certificates do not expire, since that would stall every split VM at
//! once.

mod ca;
mod certificate;
mod register;
mod token;

use std::fs::DirBuilder;
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use rustls::client::WebPkiServerVerifier;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer, ServerName};
use rustls::server::{ClientCertVerifierBuilder, WebPkiClientVerifier};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use yagura_config::atomic::{AtomicFile, Durability};

pub use self::ca::{Authority, enrol, revoke};
pub use self::certificate::{Certificate, PendingKey};
pub use self::register::Register;
pub use self::token::{DamagedToken, SecretError};

/// The default paths of the CA and of the certificate files.
pub const SYSTEM_CA: &str = "/etc/yagura/authority.pem";
pub const SYSTEM_HOST: &str = "/etc/yagura/host.pem";
pub const SYSTEM_STORE: &str = "/etc/yagura/store.pem";
/// The revocation list, in the same directory as the CA and as each certificate file.
pub const REVOKED: &str = "revoked.pem";
/// The size limit of the revocation list and the register, which take about 60 bytes for each
/// certificate.
const MAX_LIST_BYTES: u64 = 16 << 20;

type Cause = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot load the certificate file {0}: {1}. This user must be able to read it and any \
         revoked.pem beside it. To create one, run `yagura setup`. Or run `yagura enrol` (--store \
         for a page store), on the machine that has the CA's authority.pem if there is a CA already"
    )]
    Identity(PathBuf, Cause),
    #[error(
        "cannot use the CA file {0}: {1}. The CA file (--authority) must be one that `yagura \
         enrol` created or can create. Run the command as a user who can read it and write to its \
         directory, such as root"
    )]
    Authority(PathBuf, Cause),
    #[error(
        "cannot revoke certificates with the CA file {0}: {1}. The CA file (--authority) \
         must be the one that `yagura enrol` used, in a directory that you can write to"
    )]
    Revoke(PathBuf, Cause),
    #[error(
        "the CA in {0} has issued no certificate for {1}. Give the name that was passed to \
         `yagura enrol`, or that `yagura setup` shows. If you have just restored the CA, run \
         `yagura setup` first"
    )]
    NotIssued(PathBuf, String),
    #[error(
        "cannot create the certificate file {0}: {1}. Run the command as a user who can write to \
         its directory, such as root"
    )]
    Create(PathBuf, Cause),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Host,
    Store,
}

impl Role {
    /// The DNS name in a certificate of this role. Certificates name no address, since addresses
    /// change.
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
    /// Also accepts a client that has no certificate yet.
    pub join_server: Arc<ServerConfig>,
    pub own: Certificate,
    pub authority: Certificate,
}

/// The contents of a certificate file and of the revocation list beside it, which may be missing.
type Contents = (Vec<u8>, Vec<u8>);

/// TLS credentials. Each new connection uses the current contents of their files.
#[derive(Clone)]
pub struct Identity {
    file: Option<PathBuf>,
    last: Arc<Mutex<(Contents, Configs)>>,
    /// Applies to outgoing connections.
    pub(crate) bulk_in_tls: bool,
}

fn read(file: &Path) -> io::Result<Contents> {
    match yagura_wire::file::read_up_to(&file.with_file_name(REVOKED), MAX_LIST_BYTES) {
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

    pub fn certificate(&self) -> Certificate {
        self.current().own
    }

    /// The CA's certificate.
    pub fn authority(&self) -> Certificate {
        self.current().authority
    }

    /// If the files are unusable, the last good configuration stays in force, since paging must
    /// continue.
    pub(crate) fn current(&self) -> Configs {
        let path = self.file.as_deref().unwrap_or(Path::new("")).display();
        let log_error = |error: &io::Error| {
            tracing::error!(file = %path, %error, "cannot read the certificate file, or \
                 {REVOKED} in its directory. Check that both exist and that this user can read \
                 them");
        };
        let now = self.file.as_ref().and_then(|file| read(file).inspect_err(log_error).ok());
        let (contents, configs) = &mut *self.last.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(now) = now.filter(|now| now != contents) {
            match Configs::parse(&now.0, &now.1) {
                Ok(new) => *configs = new,
                Err(error) => {
                    tracing::error!(file = %path, %error, "cannot reload the certificate file; keeping the previous certificate")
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
            return Err(format!(
                "{REVOKED} in the same directory is not a revocation list from `yagura revoke`"
            )
            .into());
        }
        let key =
            PrivateKeyDer::from_pem_slice(pem).map_err(|_| "the file contains no private key")?;
        let certificates = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>()?;
        let [own, authority] = <[_; 2]>::try_from(certificates).map_err(
            |_| "the file must contain its own certificate followed by the CA's certificate",
        )?;
        let mut roots = RootCertStore::empty();
        roots.add(authority.clone())?;
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, as docs/protection.md says"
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
        let clients =
            WebPkiClientVerifier::builder_with_provider(roots, ring.clone()).with_crls(lists);
        let server = |clients: ClientCertVerifierBuilder| -> Result<_, Cause> {
            let mut server = ServerConfig::builder_with_provider(ring.clone())
                .with_protocol_versions(&versions)?
                .with_client_cert_verifier(clients.build()?)
                .with_single_cert(vec![own.clone()], key.clone_key())?;
            // Every connection shows its certificate anew.
            server.send_tls13_tickets = 0;
            Ok(Arc::new(server))
        };
        Ok(Self {
            client: client.into(),
            server: server(clients.clone())?,
            join_server: server(clients.allow_unauthenticated())?,
            own: Certificate::from_der(&own).ok_or("its certificate is malformed")?,
            authority: Certificate::from_der(&authority)
                .ok_or("the CA's certificate is malformed")?,
        })
    }
}

/// Atomically creates a file that only its owner can read. Fails if the file exists.
pub fn save(file: &Path, pem: &str) -> io::Result<()> {
    let dir = std::path::absolute(file)?.with_file_name("");
    DirBuilder::new().recursive(true).mode(0o755).create(&dir)?;
    let target = AtomicFile::new(file, Durability::Host).mode(0o600).no_clobber();
    target.write(|file| file.write_all(pem.as_bytes()))
}

/// Issues a certificate from the CA in `dir` without saving it, for tests and benchmarks.
pub fn issue_temporary(dir: &Path, role: Role) -> Result<Identity, Error> {
    let pem = enrol(&dir.join("authority.pem"), "throwaway", role)?;
    Identity::parse(pem.as_bytes()).map_err(|cause| Error::Identity(dir.into(), cause))
}
