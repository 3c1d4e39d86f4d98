//! The member list: the hosts and page stores that this host knows of through `yagura setup`.

use std::collections::BTreeMap;
use std::fs::{DirBuilder, File};
use std::net::SocketAddr;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use yagura_api::setup::{Member, Members};
use yagura_config::atomic::Durability;

use crate::host::error::{Context, Error};
use crate::host::stored;

const FORMAT: u32 = 1;
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

/// Addresses by name.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct Names {
    pub hosts: BTreeMap<String, String>,
    pub stores: BTreeMap<String, String>,
}

impl Names {
    /// Adds the members that it lacks.
    pub(crate) fn with(mut self, list: &Members) -> Self {
        for Member { name, address, is_store, .. } in list.members.iter().filter(|it| is_known(it))
        {
            let names = if *is_store { &mut self.stores } else { &mut self.hosts };
            // A store is displayed by its address's name, so it must have only one.
            if !(*is_store && names.values().any(|known| known == address)) {
                names.entry(name.clone()).or_insert(address.clone());
            }
        }
        self
    }
}

/// A CA host with several addresses is listed at 0.0.0.0 until another host has reached it.
pub fn is_known(member: &Member) -> bool {
    !member.address.parse::<SocketAddr>().is_ok_and(|address| address.ip().is_unspecified())
}

fn path(state_dir: &Path) -> PathBuf {
    state_dir.join("members.json")
}

/// Returns `None` if `yagura setup` has not run on this host.
pub fn load(state_dir: &Path) -> Result<Option<Members>, Error> {
    path(state_dir).exists().then(|| stored::load(&path(state_dir), FORMAT)).transpose()
}

/// The right to change the list, which both the daemon and `yagura setup` do.
pub struct Lock<'a> {
    state_dir: &'a Path,
    _file: File,
}

impl<'a> Lock<'a> {
    pub fn take(state_dir: &'a Path) -> Result<Self, Error> {
        DirBuilder::new().recursive(true).mode(0o700).create(state_dir).at(state_dir)?;
        let path = state_dir.join("members.lock");
        let (file, deadline) = (File::create(&path).at(&path)?, Instant::now() + LOCK_TIMEOUT);
        while file.try_lock().is_err() {
            if Instant::now() >= deadline {
                return Err(Error::Refused(format!(
                    "another process holds the lock {}. Let any other `yagura setup` finish, and \
                     try again",
                    path.display()
                )));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(Self { state_dir, _file: file })
    }

    pub fn save(&self, list: &Members) -> Result<(), Error> {
        stored::save(&path(self.state_dir), FORMAT, list, Durability::Host)
    }

    /// So that an old list, which the CA once signed, cannot be replayed. A list of another CA is
    /// always replaced. Returns the list that applies.
    pub fn save_if_newer(&self, list: &Members) -> Result<Members, Error> {
        let is_same_ca = |current: &Members| current.ca == list.ca || list.ca.is_empty();
        match load(self.state_dir).ok().flatten().filter(is_same_ca) {
            Some(current) if current.version >= list.version => Ok(current),
            _ => self.save(list).map(|()| list.clone()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_format_1_adds_to_the_config_whose_own_names_win() {
        let dir = tempfile::tempdir().unwrap();
        let list = include_bytes!("../../fixtures/members-format-1.json");
        std::fs::write(path(dir.path()), list).unwrap();
        let one = |name: &str, address: &str| BTreeMap::from([(name.into(), address.into())]);
        let written =
            Names { hosts: one("b", "b.example:1"), stores: one("big", "192.0.2.3:7472") };
        let names = written.with(&load(dir.path()).unwrap().unwrap());
        assert_eq!(Vec::from_iter(names.hosts.values()), ["192.0.2.1:7471", "b.example:1"]);
        assert_eq!(Vec::from_iter(names.stores.keys()), ["a-store", "big"]);
    }
}
