//! The files that belong to a host's certificate, which are all in its directory.

use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use yagura_api::identity::REVOKED;
use yagura_config::atomic::{AtomicFile, Durability};

use crate::host::config::Config;
use crate::host::error::{Context, Error};

pub fn ca(config: &Config) -> PathBuf {
    config.identity.with_file_name("authority.pem")
}

pub fn store_certificate(config: &Config) -> PathBuf {
    config.identity.with_file_name("store.pem")
}

/// A missing file counts as empty.
pub fn read_text(file: &Path) -> Result<String, Error> {
    match yagura_wire::file::read(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
        bytes => String::from_utf8(bytes.at(file)?).map_err(io::Error::other).at(file),
    }
}

pub fn revocation_list(config: &Config) -> Result<String, Error> {
    read_text(&config.identity.with_file_name(REVOKED))
}

/// Returns whether the list was new. A CA's list only grows, so a longer one is kept: the operator
/// has copied it here.
pub fn install_revocation_list(config: &Config, list: &str) -> Result<bool, Error> {
    if list.len() <= revocation_list(config)?.len() {
        return Ok(false);
    }
    let path = config.identity.with_file_name(REVOKED);
    let written = AtomicFile::new(&path, Durability::Host).write(|file| {
        // The page store's user must be able to read it, whatever the umask.
        file.set_permissions(Permissions::from_mode(0o644))?;
        file.write_all(list.as_bytes())
    });
    written.at(&path).map(|()| true)
}
