//! What a certificate says, and a private key that waits for its certificate.

use std::path::{Path, PathBuf};

use prost::Message;
use rcgen::KeyPair;
use ring::digest::{SHA256, digest};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, UnixTime};
use webpki::{EndEntityCert, KeyUsage};

use super::{Cause, Error, ca, save};
use crate::setup::{Members, SignedMembers};

/// Precedes a member list in what the CA signs. No certificate or revocation list starts like this.
pub(super) const MEMBERS_LABEL: &[u8] = b"yagura member list\0";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Certificate {
    der: CertificateDer<'static>,
    name: String,
    pub(super) serial: u128,
}

impl Certificate {
    /// Parses a certificate, and does not verify it.
    pub fn from_der(der: &[u8]) -> Option<Self> {
        let der = CertificateDer::from(der.to_vec());
        let parsed = EndEntityCert::try_from(&der).ok()?;
        let name = match parsed.subject() {
            // SET { SEQUENCE { commonName, UTF8String } } is all that Yagura's CA writes.
            [0x31, _, 0x30, _, 6, 3, 0x55, 4, 3, 0x0c, _, name @ ..] => name,
            _ => &[],
        };
        let name = String::from_utf8_lossy(name).into_owned();
        let serial = parsed.serial().iter().fold(0, |all, &byte| all << 8 | u128::from(byte));
        Some(Self { der, name, serial })
    }

    /// Parses the first certificate in the text.
    pub fn from_pem(pem: &str) -> Option<Self> {
        Self::from_der(&CertificateDer::from_pem_slice(pem.as_bytes()).ok()?)
    }

    /// Whether this is the certificate of the CA that signed `other`.
    pub fn has_issued(&self, other: &Self) -> bool {
        let verify = || {
            let roots = [webpki::anchor_from_trusted_cert(&self.der)?];
            let (algorithms, usage) = (webpki::ALL_VERIFICATION_ALGS, KeyUsage::server_auth());
            EndEntityCert::try_from(&other.der)?
                .verify_for_usage(algorithms, &roots, &[], UnixTime::now(), usage, None, None)
                .map(drop)
        };
        verify().is_ok()
    }

    pub fn der(&self) -> &[u8] {
        &self.der
    }

    /// The name that it was issued to.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn digest(&self) -> Vec<u8> {
        digest(&SHA256, &self.der).as_ref().to_vec()
    }

    /// Returns the list if this certificate's key has signed it.
    pub fn verify_members(&self, signed: &SignedMembers) -> Option<Members> {
        let message = [MEMBERS_LABEL, &signed.members].concat();
        let own = EndEntityCert::try_from(&self.der).ok()?;
        own.verify_signature(webpki::ring::ECDSA_P256_SHA256, &message, &signed.signature).ok()?;
        Members::decode(&signed.members[..]).ok()
    }
}

/// The private key for a certificate file that does not exist yet. It is kept in `FILE.pending`, so
/// that after an interruption the host asks again with the same key, and the CA recognizes it.
pub struct PendingKey {
    file: PathBuf,
    key: KeyPair,
    is_new: bool,
}

impl PendingKey {
    pub fn open_or_create(file: &Path) -> Result<Self, Error> {
        let pending = file.with_added_extension("pending");
        let is_new = !pending.exists();
        let open = || -> Result<_, Cause> {
            if is_new {
                save(&pending, &ca::new_key()?.serialize_pem())?;
            }
            Ok(KeyPair::from_pem(str::from_utf8(&yagura_wire::file::read(&pending)?)?)?)
        };
        let key = open().map_err(|cause| Error::Create(file.into(), cause))?;
        Ok(Self { file: file.into(), key, is_new })
    }

    pub fn public_key(&self) -> &[u8] {
        self.key.public_key_raw()
    }

    /// Creates the certificate file, given the key's certificate and the CA's as PEM.
    pub fn install(&self, certificates: &str) -> Result<(), Error> {
        let install = || -> Result<(), Cause> {
            let pem = self.key.serialize_pem() + certificates;
            super::Identity::parse(pem.as_bytes())?;
            Ok(save(&self.file, &pem)?)
        };
        install().map_err(|cause| Error::Create(self.file.clone(), cause))?;
        self.discard();
        Ok(())
    }

    /// For when the CA has certainly issued nothing in this run. It may have in an earlier one.
    pub fn discard_if_new(&self) {
        if self.is_new {
            self.discard();
        }
    }

    fn discard(&self) {
        let _ = std::fs::remove_file(self.file.with_added_extension("pending"));
    }
}
