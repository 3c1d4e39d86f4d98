//! The one record of why Yagura has a VM paused. Whatever is not in it is another program's pause,
//! which Yagura never undoes.
//!
//! Each entry is an empty file in the VM's `pauses` folder, so that it can be removed even on a full
//! disk. None is synced, since no VM outlives its host.

use std::fs::{self, File};
use std::path::PathBuf;

use yagura_vmm::{RunState, VmDir};

use crate::host::error::{Context, Error};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// The hypervisor waits for Yagura to start the guest, or will wait for it to carry out a reboot.
    Boot,
    /// The watch is confirming or repairing a finding.
    Watch,
    /// The scheduler is sending signals through guest memory.
    Signals,
    /// The guest ran until a switchover, and is resumed on whichever host keeps it.
    Migration,
}

impl Reason {
    const ALL: [Self; 4] = [Self::Boot, Self::Watch, Self::Signals, Self::Migration];
    /// The pauses that last only a moment, and that anyone who finds them may end.
    pub const BRIEF: [Self; 2] = [Self::Watch, Self::Signals];

    fn file_name(self) -> &'static str {
        match self {
            Self::Boot => "boot",
            Self::Watch => "watch",
            Self::Signals => "signals",
            Self::Migration => "migration",
        }
    }

    /// Whether a pause for this reason leaves a guest in this state. If not, the guest runs, or has
    /// also stopped for another reason.
    pub fn explains(self, state: &RunState) -> bool {
        match state {
            // The guest may also have reset itself just as it was being paused.
            RunState::NotStarted => true,
            RunState::Paused => self != Self::Boot,
            RunState::Migrated => self == Self::Migration,
            _ => false,
        }
    }
}

pub struct PauseJournal(VmDir);

impl PauseJournal {
    pub fn of(dir: &VmDir) -> Self {
        Self(dir.clone())
    }

    fn path(&self, reason: Reason) -> PathBuf {
        self.0.0.join("pauses").join(reason.file_name())
    }

    /// Also where release 0.1.0 kept two of the entries. They are read in place, since moving them
    /// would fail on a full disk.
    fn paths(&self, reason: Reason) -> impl Iterator<Item = PathBuf> {
        let older = match reason {
            Reason::Boot => Some("held"),
            Reason::Watch => Some("paused"),
            Reason::Signals | Reason::Migration => None,
        };
        [self.path(reason)].into_iter().chain(older.map(|name| self.0.0.join(name)))
    }

    pub fn add(&self, reason: Reason) -> Result<(), Error> {
        let path = self.path(reason);
        // If the folder is missing after this, creating the entry reports it.
        let _ = fs::create_dir(path.with_file_name(""));
        File::create(&path).map(drop).at(&path)
    }

    pub fn contains(&self, reason: Reason) -> bool {
        self.paths(reason).any(|path| path.exists())
    }

    pub fn is_empty(&self) -> bool {
        !Reason::ALL.into_iter().any(|reason| self.contains(reason))
    }

    /// Gives up a pause without resuming the guest.
    pub fn remove(&self, reason: Reason) {
        self.paths(reason).for_each(|path| _ = fs::remove_file(path));
    }

    /// Once the hypervisor has exited, so that no entry applies to the VM's next run.
    pub fn clear(&self) {
        Reason::ALL.into_iter().for_each(|reason| self.remove(reason));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_marker_files_of_release_0_1_0_count_as_entries() {
        let folder = tempfile::tempdir().unwrap();
        let dir = VmDir(folder.path().into());
        ["held", "paused"].iter().for_each(|name| fs::write(dir.0.join(name), "").unwrap());
        let journal = PauseJournal::of(&dir);
        journal.add(Reason::Migration).unwrap();
        assert_eq!(Reason::ALL.map(|reason| journal.contains(reason)), [true, true, false, true]);

        journal.clear();
        assert!(journal.is_empty());
    }
}
