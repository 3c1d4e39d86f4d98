//! The CA, which issues and revokes certificates.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, DnType,
    ExtendedKeyUsagePurpose, IsCa, Issuer, KeyIdMethod, KeyPair, KeyUsagePurpose,
    RevokedCertParams, SerialNumber, date_time_ymd,
};
use yagura_config::atomic::{AtomicFile, Durability};

use super::{Cause, Error, REVOKED, Role, save};

/// Issues a key and a certificate, as PEM. Creates the CA's file if it does not exist.
pub fn enrol(ca_file: &Path, name: &str, role: Role) -> Result<String, Error> {
    let issue = || -> Result<String, Cause> {
        if !ca_file.exists() {
            create_ca(ca_file)?;
        }
        let (issuer, certificate) = load_ca(ca_file)?;
        let mut params = CertificateParams::new([role.dns_name().into()])?;
        params.distinguished_name.push(DnType::CommonName, name);
        params.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
        params
            .extended_key_usages
            .extend((role == Role::Host).then_some(ExtendedKeyUsagePurpose::ClientAuth));
        let key = new_key()?;
        // A part of its public key, which is as good as random.
        let serial =
            key.public_key_raw()[1..16].iter().fold(1, |all, &byte| all << 8 | u128::from(byte));
        params.serial_number = Some(serial_number(serial));
        let pem = key.serialize_pem() + &params.signed_by(&key, &issuer)?.pem() + &certificate;
        append_to_register(ca_file, &format!("issued {serial:x} {}\n", name.escape_default()))?;
        Ok(pem)
    };
    issue().map_err(|cause| Error::Authority(ca_file.into(), cause))
}

/// Revokes the certificates that were issued for a name, or all but the newest. Returns the path of
/// the revocation list, and how many certificates of this name are revoked.
pub fn revoke(ca_file: &Path, name: &str, keeps_newest: bool) -> Result<(PathBuf, usize), Error> {
    let revoke = || -> Result<_, Cause> {
        let ((issuer, _), name) = (load_ca(ca_file)?, name.escape_default().to_string());
        let lock = fs::File::open(ca_file)?;
        lock.lock()?;
        let serials = |verb: &str, only: Option<&str>| -> io::Result<Vec<u128>> {
            let serial = |line: &str| {
                let (serial, subject) = line.strip_prefix(verb)?.split_once(' ')?;
                u128::from_str_radix(serial, 16)
                    .ok()
                    .filter(|_| only.is_none_or(|name| name == subject))
            };
            let bytes =
                yagura_wire::file::read_up_to(&register_path(ca_file), super::MAX_LIST_BYTES)?;
            Ok(String::from_utf8_lossy(&bytes).lines().filter_map(serial).collect())
        };
        let mut issued = serials("issued ", Some(&name))?;
        if issued.is_empty() {
            return Err(Error::NotIssued(ca_file.into(), name.clone()).into());
        }
        issued.truncate(issued.len() - usize::from(keeps_newest));
        append_to_register(
            ca_file,
            &issued.iter().map(|serial| format!("revoked {serial:x} {name}\n")).collect::<String>(),
        )?;

        let (all, long_ago) =
            (BTreeSet::from_iter(serials("revoked ", None)?), date_time_ymd(2000, 1, 1));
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
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

fn serial_number(serial: u128) -> SerialNumber {
    SerialNumber::from_slice(&serial.to_be_bytes())
}

/// The register has a line for each certificate that was issued or revoked: which of the two, its
/// serial number, and its name.
fn register_path(ca_file: &Path) -> PathBuf {
    ca_file.with_extension("register")
}

fn append_to_register(ca_file: &Path, lines: &str) -> io::Result<()> {
    let mut file =
        fs::File::options().append(true).create(true).mode(0o600).open(register_path(ca_file))?;
    file.write_all(lines.as_bytes()).and_then(|()| file.sync_all())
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
