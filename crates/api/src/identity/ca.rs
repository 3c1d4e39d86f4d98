//! The CA, which issues and revokes certificates.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use prost::Message;
use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, DnType,
    ExtendedKeyUsagePurpose, IsCa, Issuer, KeyIdMethod, KeyPair, KeyUsagePurpose, PublicKeyData,
    RevokedCertParams, SerialNumber, SigningKey, date_time_ymd,
};
use yagura_config::atomic::{AtomicFile, Durability};

use super::certificate::{Certificate, MEMBERS_LABEL};
use super::register::{self, Register, serial_of};
use super::{Cause, Error, REVOKED, Role, save};
use crate::setup::{Members, SignedMembers};

/// A CA, with its private key.
pub struct Authority {
    file: PathBuf,
    issuer: Issuer<'static, KeyPair>,
    /// Its certificate, as PEM.
    pem: String,
}

/// An uncompressed P-256 point.
struct PublicKey<'a>(&'a [u8]);

impl PublicKeyData for PublicKey<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.0
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

impl Authority {
    pub fn open(file: &Path) -> Result<Self, Error> {
        let (issuer, pem) = load_ca(file).map_err(|cause| Error::Authority(file.into(), cause))?;
        Ok(Self { file: file.into(), issuer, pem })
    }

    pub fn open_or_create(file: &Path) -> Result<Self, Error> {
        if !file.exists() {
            create_ca(file).map_err(|cause| Error::Authority(file.into(), cause))?;
        }
        Self::open(file)
    }

    fn error(&self, cause: impl Into<Cause>) -> Error {
        Error::Authority(self.file.clone(), cause.into())
    }

    pub fn certificate(&self) -> Result<Certificate, Error> {
        Certificate::from_pem(&self.pem).ok_or_else(|| self.error("its certificate is malformed"))
    }

    pub fn register(&self) -> Result<Register, Error> {
        Register::read(&self.file).map_err(|error| self.error(error))
    }

    /// Makes `other` a part of the register, for a process that cannot write beside the CA's file.
    pub fn include_register(&self, other: &Path) -> Result<(), Error> {
        register::include(&self.file, other).map_err(|error| self.error(error))
    }

    /// Completes the register from a copy of its [text](Register::text).
    pub fn restore_register(&self, copy: &str) -> Result<(), Error> {
        register::restore(&self.file, copy).map_err(|error| self.error(error))
    }

    /// Issues a certificate, and records it in `register`. Returns it and the CA's, as PEM.
    pub fn issue(
        &self,
        name: &str,
        role: Role,
        public_key: &[u8],
        register: &Path,
    ) -> Result<String, Error> {
        let issue = || -> Result<String, Cause> {
            let serial = serial_of(public_key).ok_or("the public key is not a P-256 key")?;
            let mut params = CertificateParams::new([role.dns_name().into()])?;
            params.distinguished_name.push(DnType::CommonName, name);
            params.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
            params
                .extended_key_usages
                .extend((role == Role::Host).then_some(ExtendedKeyUsagePurpose::ClientAuth));
            params.serial_number = Some(serial_number(serial));
            let pem = params.signed_by(&PublicKey(public_key), &self.issuer)?.pem() + &self.pem;
            register::append(register, "issued", &[serial], name)?;
            Ok(pem)
        };
        issue().map_err(|cause| self.error(cause))
    }

    pub fn sign_members(&self, members: &Members) -> Result<SignedMembers, Error> {
        let members = members.encode_to_vec();
        let signature = self.issuer.key().sign(&[MEMBERS_LABEL, &members].concat());
        Ok(SignedMembers { members, signature: signature.map_err(|error| self.error(error))? })
    }

    pub(super) fn private_key(&self) -> &[u8] {
        self.issuer.key().serialized_der()
    }
}

/// Issues a key and a certificate, as PEM. Creates the CA's file if it does not exist.
pub fn enrol(ca_file: &Path, name: &str, role: Role) -> Result<String, Error> {
    let ca = Authority::open_or_create(ca_file)?;
    let key = new_key().map_err(|error| ca.error(error))?;
    register::copy_included(ca_file).map_err(|error| ca.error(error))?;
    let certificates = ca.issue(name, role, key.public_key_raw(), &register::path(ca_file))?;
    Ok(key.serialize_pem() + &certificates)
}

/// Revokes the certificates that were issued for a name, or all but the newest. Returns the path of
/// the revocation list, and how many certificates of this name are revoked.
pub fn revoke(ca_file: &Path, name: &str, keeps_newest: bool) -> Result<(PathBuf, usize), Error> {
    let revoke = || -> Result<_, Cause> {
        let (issuer, _) = load_ca(ca_file)?;
        let lock = fs::File::open(ca_file)?;
        lock.lock()?;
        let mut issued: Vec<_> = register::copy_included(ca_file)?.issued_to(name).collect();
        if issued.is_empty() {
            let name = name.escape_default().to_string();
            return Err(Error::NotIssued(ca_file.into(), name).into());
        }
        issued.truncate(issued.len() - usize::from(keeps_newest));
        register::append(&register::path(ca_file), "revoked", &issued, name)?;

        let (all, long_ago) = (Register::read(ca_file)?.revoked, date_time_ymd(2000, 1, 1));
        let entry = |&serial| RevokedCertParams {
            serial_number: serial_number(serial),
            revocation_time: long_ago,
            reason_code: None,
            invalidity_date: None,
        };
        let list = CertificateRevocationListParams {
            this_update: long_ago,
            next_update: date_time_ymd(4096, 1, 1),
            crl_number: (all.len() as u64).into(),
            issuing_distribution_point: None,
            revoked_certs: all.iter().map(entry).collect(),
            key_identifier_method: KeyIdMethod::Sha256,
        };
        let file = ca_file.with_file_name(REVOKED);
        let pem = list.signed_by(&issuer)?.pem()?;
        AtomicFile::new(&file, Durability::Host).write(|file| file.write_all(pem.as_bytes()))?;
        Ok((file, issued.len()))
    };
    revoke().map_err(|cause| match cause.downcast::<Error>() {
        Ok(worded) => *worded,
        Err(cause) => Error::Revoke(ca_file.into(), cause),
    })
}

/// As strong as the key exchange. P-384, the default, would add 100 ms to a migration's handshakes.
pub(super) fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

fn serial_number(serial: u128) -> SerialNumber {
    SerialNumber::from_slice(&serial.to_be_bytes())
}

/// Returns the CA, and its certificate as PEM.
fn load_ca(ca_file: &Path) -> Result<(Issuer<'static, KeyPair>, String), Cause> {
    let pem = String::from_utf8(yagura_wire::file::read(ca_file)?)?;
    let at = pem.find("-----BEGIN CERTIFICATE").ok_or("the file contains no certificate")?;
    if pem.matches("-----BEGIN").count() != 2 {
        return Err("the file must contain exactly one key and one certificate".into());
    }
    Ok((Issuer::new(ca_params(), KeyPair::from_pem(&pem[..at])?), pem[at..].into()))
}

fn ca_params() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "Yagura authority");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

fn create_ca(ca_file: &Path) -> Result<(), Cause> {
    let key = new_key()?;
    match save(ca_file, &(key.serialize_pem() + &ca_params().self_signed(&key)?.pem())) {
        // Another process created the CA first, so use that one.
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        outcome => Ok(outcome?),
    }
}
