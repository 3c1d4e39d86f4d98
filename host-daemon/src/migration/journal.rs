//! The migration journal. Each entry is one file, and outlives both the daemon and the VM that it
//! is about.

use std::fs;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use yagura_config::atomic::{self, Durability};
use yagura_migration::pager::Split;
use yagura_migration::protocol::phase::{DestinationPhase, SourcePhase};

use crate::error::{Context, Error};
use crate::stored;

/// The journal's subfolder in the state folder.
const DIR: &str = "moves";
const FORMAT: u32 = 1;

pub trait JournalEntry: Serialize + DeserializeOwned {
    const EXTENSION: &str;

    fn durability(&self) -> Durability {
        Durability::Host
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Outgoing {
    pub vm: String,
    pub phase: SourcePhase,
    /// The destination's address.
    pub to: String,
    /// Whether the destination may be waiting for a verdict.
    pub awaited: bool,
    /// Whether the guest was running until we stopped it.
    pub resume: bool,
    /// The pages to delete from stores if the VM stays on this host.
    pub sent: Option<PendingDeletes>,
    /// The pages that the VM had in stores before the migration.
    pub had: Option<PendingDeletes>,
    /// Whether the destination takes over the pages in `had`.
    pub hands_over: bool,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Incoming {
    pub phase: DestinationPhase,
    pub resume: bool,
    /// The last epoch that the source has used.
    pub epoch: u32,
    /// The host's boot id. After a reboot, this entry may be older than the last one that was
    /// written.
    pub boot: String,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct PendingDeletes {
    pub space: String,
    /// The stores that must delete the whole space.
    pub forget: Vec<String>,
    /// An epoch, and the stores that must delete only that epoch.
    pub purge: Option<(u32, Vec<String>)>,
}

impl Outgoing {
    /// Whether the destination may be running on the VM's stored pages. That is possible even in
    /// `Stopped`, since the commit that follows it may not have reached the disk.
    pub fn is_in_doubt(&self) -> bool {
        self.phase == SourcePhase::Stopped || !self.phase.owns_vm()
    }
}

impl PendingDeletes {
    pub fn all(split: &Split) -> Self {
        let forget = [&split.stores[..], &split.drained].concat();
        Self { space: split.space.clone(), forget, purge: None }
    }
}

// Three phases are written during the guest's downtime, so they skip fsync. A host that loses one
// of them has lost its copy of the VM as well.

impl JournalEntry for Outgoing {
    const EXTENSION: &str = "out";

    /// If a lost commit is read back as `Stopped`, the source sends an abort, which a destination
    /// that runs the VM ignores.
    fn durability(&self) -> Durability {
        if self.phase == SourcePhase::Committed { Durability::Process } else { Durability::Host }
    }
}

impl JournalEntry for Incoming {
    const EXTENSION: &str = "in";

    fn durability(&self) -> Durability {
        if matches!(self.phase, DestinationPhase::Ready | DestinationPhase::Running) {
            Durability::Process
        } else {
            Durability::Host
        }
    }
}

impl JournalEntry for PendingDeletes {
    const EXTENSION: &str = "free";
}

/// All journal entries, with their ids.
pub struct JournalEntries {
    pub outgoing: Vec<(String, Outgoing)>,
    pub incoming: Vec<(String, Incoming)>,
    pub deletes: Vec<(String, PendingDeletes)>,
}

pub struct MigrationJournal(PathBuf);

impl MigrationJournal {
    pub fn open(state_dir: &Path) -> Result<Self, Error> {
        let dir = state_dir.join(DIR);
        fs::create_dir_all(&dir).at(&dir).map(|()| Self(dir))
    }

    fn path<N: JournalEntry>(&self, id: &str) -> PathBuf {
        self.0.join(id).with_extension(N::EXTENSION)
    }

    pub fn save<N: JournalEntry>(&self, id: &str, entry: &N) -> Result<(), Error> {
        stored::save(&self.path::<N>(id), FORMAT, entry, entry.durability())
    }

    pub fn load<N: JournalEntry>(&self, id: &str) -> Result<Option<N>, Error> {
        let path = self.path::<N>(id);
        path.exists().then(|| stored::load(&path, FORMAT)).transpose()
    }

    /// Removes an entry durably. One that reappeared after a crash could delete pages that are in
    /// use by then.
    pub fn remove<N: JournalEntry>(&self, id: &str) {
        let _ = atomic::remove_durably(&self.path::<N>(id));
    }

    /// The entry of a committed migration, under which a VM of this name may still be started on
    /// another host.
    pub fn committed(&self, vm: &str) -> Option<(PathBuf, Outgoing)> {
        let is_match = |(_, entry): &(String, Outgoing)| {
            entry.vm == vm && entry.phase == SourcePhase::Committed
        };
        self.all().into_iter().find(is_match).map(|(id, entry)| (self.path::<Outgoing>(&id), entry))
    }

    pub fn entries(&self) -> JournalEntries {
        JournalEntries { outgoing: self.all(), incoming: self.all(), deletes: self.all() }
    }

    fn all<N: JournalEntry>(&self) -> Vec<(String, N)> {
        let load = |file: fs::DirEntry| {
            let id = file
                .file_name()
                .to_str()?
                .strip_suffix(N::EXTENSION)?
                .strip_suffix('.')?
                .to_owned();
            let entry =
                self.load(&id).inspect_err(|error| tracing::error!(%error, "skipping an unreadable entry of the migration journal"));
            Some((id, entry.ok()??))
        };
        fs::read_dir(&self.0).into_iter().flatten().flatten().filter_map(load).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn journal_entries_of_format_1_load() {
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/moves-format-1");
        let JournalEntries { outgoing, incoming, deletes } = MigrationJournal(fixtures).entries();
        assert_eq!(
            (outgoing[0].1.phase, incoming[0].1.phase),
            (SourcePhase::Committed, DestinationPhase::Ready)
        );
        assert_eq!(outgoing[0].1.sent.as_ref().unwrap().purge.as_ref().unwrap().0, 3);
        assert_eq!(deletes[0].1.forget, ["10.0.0.9:7472"]);
    }
}
