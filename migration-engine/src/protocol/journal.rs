//! The entries of the migration journal, which outlive both the daemon and the VM that they are
//! about.

use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use yagura_config::atomic::Durability;

use super::error::Result;
use super::phase::{DestinationPhase, SourcePhase};
use crate::pager::Split;

/// Entries by id. Each kind of entry has ids of its own.
pub trait Journal {
    /// Replaces the entry atomically, with its [`JournalEntry::durability`].
    fn save<E: JournalEntry>(&self, id: &str, entry: &E) -> Result<()>;

    fn load<E: JournalEntry>(&self, id: &str) -> Result<Option<E>>;

    /// Must be durable: an entry that reappeared after a crash could delete pages that are in use
    /// by then.
    fn remove<E: JournalEntry>(&self, id: &str);

    fn all<E: JournalEntry>(&self) -> Vec<(String, E)>;
}

pub trait JournalEntry: Serialize + DeserializeOwned {
    /// The extension of the entry's file.
    const KIND: &str;

    fn durability(&self) -> Durability {
        Durability::Host
    }
}

/// The direction and id of a VM's unfinished migration, as kept in the VM's own record.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum PendingMigration {
    In(String),
    Out(String),
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Outgoing {
    pub vm: String,
    pub phase: SourcePhase,
    /// The destination's address.
    pub to: String,
    /// Whether the destination may be waiting for a verdict.
    pub awaited: bool,
    /// Only set in an entry from release 0.1.0, until the daemon has moved it to the VM's pause
    /// journal.
    pub resume: bool,
    /// The pages to delete from stores if the VM stays on this host.
    pub sent: Option<PendingDeletes>,
    /// The pages that the VM had in stores before the migration.
    pub had: Option<PendingDeletes>,
    /// Whether the destination takes over the pages in `had`.
    pub hands_over: bool,
    /// The images that are out of date once the VM has run on the destination's copies of them.
    #[serde(default)]
    pub old_disks: Vec<OldDisk>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct OldDisk {
    pub path: PathBuf,
    /// Tells the file from a later one at the same path, as after the VM has come back.
    pub stamp: String,
    pub renamed_path: PathBuf,
    /// Whether it is deleted, and not just renamed, once the VM is known to run on the destination.
    pub is_unwanted: bool,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Incoming {
    pub phase: DestinationPhase,
    /// See [`Outgoing::resume`].
    pub resume: bool,
    /// The last epoch that the source has used.
    pub epoch: u32,
    /// The host's boot id. After a reboot, this entry may be older than the last one that was
    /// written.
    pub boot: String,
    /// The files that this host creates for the VM, each after the directories that it creates for it.
    #[serde(default)]
    pub files: Vec<PathBuf>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct PendingDeletes {
    pub space: String,
    /// The stores that must delete the whole space.
    pub forget: Vec<String>,
    /// An epoch, and the stores that must delete only that epoch.
    pub purge: Option<(u32, Vec<String>)>,
}

impl PendingMigration {
    pub fn id(&self) -> &str {
        let (Self::In(id) | Self::Out(id)) = self;
        id
    }
}

impl Outgoing {
    /// The first entry of a migration. `before` is how the VM is split on the source, and `after`
    /// how it will be on the destination. If both have the same space, the VM keeps its
    /// stores, which come first in `after`. The source sends pages under `epoch`.
    pub fn new(
        vm: &str,
        to: &str,
        (before, after): (Option<&Split>, Option<&Split>),
        epoch: u32,
    ) -> Self {
        let kept = before.filter(|before| after.is_some_and(|after| after.space == before.space));
        // The deletion may run much later, while the VM still uses the same space in its old
        // stores.
        let sent = after.map(|after| match kept {
            Some(before) => PendingDeletes {
                space: after.space.clone(),
                forget: after.stores[before.stores.len()..].into(),
                purge: Some((epoch, before.stores.clone())),
            },
            None => PendingDeletes::all(after),
        });
        Self {
            vm: vm.into(),
            phase: SourcePhase::Copying,
            to: to.into(),
            awaited: false,
            resume: false,
            sent,
            had: before.map(PendingDeletes::all),
            hands_over: kept.is_some(),
            old_disks: Vec::new(),
        }
    }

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
    const KIND: &str = "out";

    /// If a lost commit is read back as `Stopped`, the source sends an abort, which a destination
    /// that runs the VM ignores.
    fn durability(&self) -> Durability {
        if self.phase == SourcePhase::Committed { Durability::Process } else { Durability::Host }
    }
}

impl JournalEntry for Incoming {
    const KIND: &str = "in";

    /// Disks outlive a reboot, after which only this entry can tell whether they are current.
    fn durability(&self) -> Durability {
        match self.phase {
            _ if !self.files.is_empty() => Durability::Host,
            DestinationPhase::Ready | DestinationPhase::Running => Durability::Process,
            DestinationPhase::Receiving | DestinationPhase::Dropped => Durability::Host,
        }
    }
}

impl JournalEntry for PendingDeletes {
    const KIND: &str = "free";
}
