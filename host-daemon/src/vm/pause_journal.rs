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
            RunState::Migrated | RunState::Incoming => self == Self::Migration,
            _ => false,
        }
    }
}

pub struct PauseJournal(PathBuf);

impl PauseJournal {
    pub fn open(dir: &VmDir) -> Result<Self, Error> {
        let journal = Self(Self::folder(dir));
        fs::create_dir_all(&journal.0).at(&journal.0)?;
        // Release 0.2.0 kept these two entries beside the record.
        for (name, reason) in [("held", Reason::Boot), ("paused", Reason::Watch)] {
            let file = dir.0.join(name);
            if file.exists() {
                fs::rename(&file, journal.path(reason)).at(&file)?;
            }
        }
        Ok(journal)
    }

    /// Once the hypervisor has exited, so that no entry applies to the VM's next run.
    pub fn discard(dir: &VmDir) {
        let _ = fs::remove_dir_all(Self::folder(dir));
    }

    fn folder(dir: &VmDir) -> PathBuf {
        dir.0.join("pauses")
    }

    fn path(&self, reason: Reason) -> PathBuf {
        self.0.join(reason.file_name())
    }

    pub fn add(&self, reason: Reason) -> Result<(), Error> {
        File::create(self.path(reason)).map(drop).at(&self.path(reason))
    }

    pub fn contains(&self, reason: Reason) -> bool {
        self.path(reason).exists()
    }

    pub fn is_empty(&self) -> bool {
        fs::read_dir(&self.0).is_ok_and(|mut entries| entries.next().is_none())
    }

    /// Gives up a pause without resuming the guest.
    pub fn remove(&self, reason: Reason) {
        let _ = fs::remove_file(self.path(reason));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_marker_files_of_release_0_2_0_become_entries_once() {
        let folder = tempfile::tempdir().unwrap();
        let dir = VmDir(folder.path().into());
        ["held", "paused"].iter().for_each(|name| fs::write(dir.0.join(name), "").unwrap());
        let journal = PauseJournal::open(&dir).unwrap();
        let all = [Reason::Boot, Reason::Watch, Reason::Signals, Reason::Migration];
        assert_eq!(all.map(|reason| journal.contains(reason)), [true, true, false, false]);

        all.into_iter().for_each(|reason| journal.remove(reason));
        assert!(PauseJournal::open(&dir).unwrap().is_empty());
    }
}
