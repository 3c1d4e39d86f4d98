//! Keeps the migration protocol's journal on disk, with one file for each entry.

use std::fs;
use std::path::{Path, PathBuf};

use yagura_config::atomic;
use yagura_migration::protocol::phase::SourcePhase;
use yagura_migration::protocol::{self, Journal, JournalEntry, Outgoing};

use crate::host::error::{Context, Error};
use crate::host::stored;

/// The journal's subfolder in the state folder.
const DIR: &str = "moves";
const FORMAT: u32 = 1;

#[derive(Clone)]
pub struct MigrationJournal(PathBuf);

impl MigrationJournal {
    /// Creates the journal's folder if it is missing. The caller must hold the state folder's lock.
    pub fn create(state_dir: &Path) -> Result<Self, Error> {
        let Self(dir) = Self::existing(state_dir);
        fs::create_dir_all(&dir).at(&dir)?;
        // An id is never used again, so no later write would replace what a killed one has left.
        atomic::remove_temporary_files(&dir);
        Ok(Self(dir))
    }

    /// Creates nothing, since a stopped daemon's state folder may be being deleted. The caller must
    /// hold that folder's lock.
    pub fn existing(state_dir: &Path) -> Self {
        Self(state_dir.join(DIR))
    }

    fn path<E: JournalEntry>(&self, id: &str) -> PathBuf {
        self.0.join(id).with_extension(E::KIND)
    }

    /// The entry of a committed migration, under which a VM of this name may still be started on
    /// another host.
    pub fn committed(&self, vm: &str) -> Option<(PathBuf, Outgoing)> {
        let is_match = |(_, entry): &(String, Outgoing)| {
            entry.vm == vm && entry.phase == SourcePhase::Committed
        };
        self.all().into_iter().find(is_match).map(|(id, entry)| (self.path::<Outgoing>(&id), entry))
    }
}

impl Journal for MigrationJournal {
    fn save<E: JournalEntry>(&self, id: &str, entry: &E) -> protocol::Result<()> {
        Ok(stored::save(&self.path::<E>(id), FORMAT, entry, entry.durability())?)
    }

    fn load<E: JournalEntry>(&self, id: &str) -> protocol::Result<Option<E>> {
        let path = self.path::<E>(id);
        Ok(path.exists().then(|| stored::load(&path, FORMAT)).transpose()?)
    }

    fn remove<E: JournalEntry>(&self, id: &str) {
        let path = self.path::<E>(id);
        if let Err(error) = atomic::remove_durably(&path).at(&path) {
            tracing::error!(%error, "cannot remove a finished entry of the migration journal. \
                 Check the file system of `state_dir`");
        }
    }

    fn all<E: JournalEntry>(&self) -> Vec<(String, E)> {
        let load = |file: fs::DirEntry| {
            let id =
                file.file_name().to_str()?.strip_suffix(E::KIND)?.strip_suffix('.')?.to_owned();
            let entry = self.load(&id).inspect_err(|error| {
                tracing::error!(%error, "skipping an unreadable entry of the migration journal. \
                     Check on both hosts that its VM runs only once")
            });
            Some((id, entry.ok()??))
        };
        fs::read_dir(&self.0).into_iter().flatten().flatten().filter_map(load).collect()
    }
}

#[cfg(test)]
mod tests {
    use yagura_migration::protocol::phase::DestinationPhase;
    use yagura_migration::protocol::{Incoming, PendingDeletes};

    use super::*;

    #[test]
    fn journal_entries_of_format_1_load() {
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/moves-format-1");
        let journal = MigrationJournal(fixtures);
        let (outgoing, incoming) = (journal.all::<Outgoing>(), journal.all::<Incoming>());
        assert_eq!(
            (outgoing[0].1.phase, incoming[0].1.phase),
            (SourcePhase::Committed, DestinationPhase::Ready)
        );
        assert_eq!(outgoing[0].1.sent.as_ref().unwrap().purge.as_ref().unwrap().0, 3);
        assert_eq!(journal.all::<PendingDeletes>()[0].1.forget, ["10.0.0.9:7472"]);
    }
}
