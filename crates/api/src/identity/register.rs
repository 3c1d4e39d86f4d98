//! The CA's record of the certificates that it has issued and revoked.
//!
//! ```text
//! issued SERIAL NAME
//! revoked SERIAL NAME
//! include PATH
//! ```
//!
//! The daemon cannot write to /etc, so it records the certificates of joining hosts in a register of
//! its own, which the CA's includes. Lines of any other kind are ignored.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::{Certificate, MAX_LIST_BYTES};

#[derive(Default)]
pub struct Register {
    /// Oldest first, with escaped names.
    issued: Vec<(u128, String)>,
    pub(super) revoked: BTreeSet<u128>,
    included: Vec<PathBuf>,
    /// How many of `issued` are in the CA's own file.
    own: usize,
}

impl Register {
    pub fn read(ca_file: &Path) -> io::Result<Self> {
        let mut register = Self::default();
        register.add_file(&path(ca_file))?;
        register.own = register.issued.len();
        for file in register.included.clone() {
            register.add_file(&file)?;
        }
        Ok(register)
    }

    fn add_file(&mut self, file: &Path) -> io::Result<()> {
        let bytes = match yagura_wire::file::read_up_to(file, MAX_LIST_BYTES) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            bytes => bytes?,
        };
        self.add_text(&String::from_utf8_lossy(&bytes));
        Ok(())
    }

    /// Adds the entries that it lacks, in memory.
    pub fn add_text(&mut self, text: &str) {
        let mut known: BTreeSet<_> = self.issued.iter().cloned().collect();
        for line in text.lines() {
            let Some((verb, rest)) = line.split_once(' ') else { continue };
            let entry = rest.split_once(' ').and_then(|(serial, name)| {
                Some((u128::from_str_radix(serial, 16).ok()?, name.to_owned()))
            });
            match (verb, entry) {
                ("include", _) => self.included.push(rest.into()),
                ("issued", Some(entry)) if known.insert(entry.clone()) => self.issued.push(entry),
                ("revoked", Some((serial, _))) => _ = self.revoked.insert(serial),
                _ => {}
            }
        }
    }

    /// Its entries, as in its file.
    pub fn text(&self) -> String {
        self.text_beyond(0, &BTreeSet::new())
    }

    /// The entries after the first `issued` certificates, and the revocations that `revoked` lacks.
    fn text_beyond(&self, issued: usize, revoked: &BTreeSet<u128>) -> String {
        let is_new = |serial| self.revoked.contains(serial) && !revoked.contains(serial);
        let revocations = self.issued.iter().filter(|(serial, _)| is_new(serial));
        let issues = self.issued[issued..].iter().map(|entry| ("issued", entry));
        let all = issues.chain(revocations.map(|entry| ("revoked", entry)));
        all.map(|(verb, (serial, name))| format!("{verb} {serial:x} {name}\n")).collect()
    }

    pub(super) fn issued_to(&self, name: &str) -> impl Iterator<Item = u128> {
        let name = name.escape_default().to_string();
        self.issued.iter().filter(move |(_, to)| *to == name).map(|(serial, _)| *serial)
    }

    fn valid(&self, name: &str) -> impl Iterator<Item = u128> {
        self.issued_to(name).filter(|serial| !self.revoked.contains(serial))
    }

    pub fn has_valid(&self, name: &str) -> bool {
        self.valid(name).next().is_some()
    }

    /// Whether the name has had certificates, and all of them are revoked.
    pub fn is_locked_out(&self, name: &str) -> bool {
        self.issued_to(name).next().is_some() && !self.has_valid(name)
    }

    /// Whether the name has a valid certificate for another key.
    pub fn is_taken(&self, name: &str, public_key: &[u8]) -> bool {
        self.valid(name).any(|serial| Some(serial) != serial_of(public_key))
    }

    pub fn has_revoked(&self, certificate: &Certificate) -> bool {
        self.revoked.contains(&certificate.serial)
    }

    pub fn revocations(&self) -> u64 {
        self.revoked.len() as u64
    }
}

/// A certificate's serial number is a part of its public key, which is as good as random.
pub(super) fn serial_of(public_key: &[u8]) -> Option<u128> {
    let point = public_key.strip_prefix(&[4]).filter(|point| point.len() == 64)?;
    Some(point[..15].iter().fold(1, |all, &byte| all << 8 | u128::from(byte)))
}

pub(super) fn path(ca_file: &Path) -> PathBuf {
    ca_file.with_extension("register")
}

pub(super) fn append(file: &Path, verb: &str, serials: &[u128], name: &str) -> io::Result<()> {
    let line = |serial| format!("{verb} {serial:x} {}\n", name.escape_default());
    append_text(file, &serials.iter().map(line).collect::<String>())
}

fn append_text(file: &Path, lines: &str) -> io::Result<()> {
    let mut file = File::options().append(true).create(true).mode(0o600).open(file)?;
    file.write_all(lines.as_bytes()).and_then(|()| file.sync_all())
}

/// Adds the entries of a copy that the CA's own file lacks.
pub(super) fn restore(ca_file: &Path, copy: &str) -> io::Result<()> {
    let mut register = Register::default();
    register.add_file(&path(ca_file))?;
    let (issued, revoked) = (register.issued.len(), register.revoked.clone());
    register.add_text(copy);
    let lines = register.text_beyond(issued, &revoked);
    if lines.is_empty() { Ok(()) } else { append_text(&path(ca_file), &lines) }
}

pub(super) fn include(ca_file: &Path, other: &Path) -> io::Result<()> {
    if copy_included(ca_file)?.included.iter().any(|file| file == other) {
        return Ok(());
    }
    append_text(&path(ca_file), &format!("include {}\n", other.display()))
}

/// Copies what is only in included registers to the CA's own. Doing so before every addition keeps
/// the certificates in the order of their issue, on which `revoke --older` relies.
pub(super) fn copy_included(ca_file: &Path) -> io::Result<Register> {
    let register = Register::read(ca_file)?;
    let lines = register.text_beyond(register.own, &register.revoked);
    if !lines.is_empty() {
        append_text(&path(ca_file), &lines)?;
    }
    Ok(register)
}
