//! The authority, which issues and revokes identities.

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

use super::{Cause, Error, REVOKED, Role, save};

/// Issues an identity, as PEM. The authority's file is made if there is none.
pub fn enrol(authority: &Path, name: &str, role: Role) -> Result<String, Error> {
    let issue = || -> Result<String, Cause> {
        if !authority.exists() {
            found(authority)?;
        }
        let (issuer, certificate) = open(authority)?;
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
        note(authority, &format!("issued {serial:x} {}\n", name.escape_default()))?;
        Ok(pem)
    };
    issue().map_err(|cause| Error::Authority(authority.into(), cause))
}

/// Revokes the identities that were issued for a name, or all but the newest. Returns the file that lists
/// all revoked ones, and how many of this name it has.
pub fn revoke(authority: &Path, name: &str, keeps_newest: bool) -> Result<(PathBuf, usize), Error> {
    let revoke = || -> Result<_, Cause> {
        let ((issuer, _), name) = (open(authority)?, name.escape_default().to_string());
        let lock = fs::File::open(authority)?;
        lock.lock()?;
        let serials = |verb: &str, only: Option<&str>| -> io::Result<Vec<u128>> {
            let serial = |line: &str| {
                let (serial, its) = line.strip_prefix(verb)?.split_once(' ')?;
                u128::from_str_radix(serial, 16)
                    .ok()
                    .filter(|_| only.is_none_or(|name| name == its))
            };
            let bytes =
                yagura_wire::file::read_up_to(&register(authority), super::MOST_LIST_BYTES)?;
            Ok(String::from_utf8_lossy(&bytes).lines().filter_map(serial).collect())
        };
        let mut its = serials("issued ", Some(&name))?;
        if its.is_empty() {
            return Err(format!("it has enrolled nobody as {name}").into());
        }
        its.truncate(its.len() - usize::from(keeps_newest));
        note(
            authority,
            &its.iter().map(|serial| format!("revoked {serial:x} {name}\n")).collect::<String>(),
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
        let file = authority.with_file_name(REVOKED);
        let draft = file.with_added_extension("new");
        fs::write(&draft, list.signed_by(&issuer)?.pem()?)
            .and_then(|()| fs::rename(draft, &file))?;
        Ok((file, its.len()))
    };
    revoke().map_err(|cause| Error::Revoke(authority.into(), cause))
}

/// As strong as the key exchange. P-384, the default, would add a tenth of a second to a move's handshakes.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

fn serial_number(serial: u128) -> SerialNumber {
    SerialNumber::from_slice(&serial.to_be_bytes())
}

/// A line for each identity that was issued or revoked: which of the two, its serial number, and its name.
fn register(authority: &Path) -> PathBuf {
    authority.with_extension("register")
}

fn note(authority: &Path, lines: &str) -> io::Result<()> {
    let mut file =
        fs::File::options().append(true).create(true).mode(0o600).open(register(authority))?;
    file.write_all(lines.as_bytes()).and_then(|()| file.sync_all())
}

/// With its certificate.
fn open(authority: &Path) -> Result<(Issuer<'static, KeyPair>, String), Cause> {
    let pem = String::from_utf8(yagura_wire::file::read(authority)?)?;
    let at = pem.find("-----BEGIN CERTIFICATE").ok_or("it holds no certificate")?;
    if pem.matches("-----BEGIN").count() != 2 {
        return Err("it must hold one key and one certificate".into());
    }
    Ok((Issuer::new(authority_params(), KeyPair::from_pem(&pem[..at])?), pem[at..].into()))
}

fn authority_params() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "Yagura authority");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

fn found(authority: &Path) -> Result<(), Cause> {
    let key = new_key()?;
    match save(authority, &(key.serialize_pem() + &authority_params().self_signed(&key)?.pem())) {
        // Someone else was quicker, and theirs stands.
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        outcome => Ok(outcome?),
    }
}
