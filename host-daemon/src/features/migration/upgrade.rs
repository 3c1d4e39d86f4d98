//! Takes over the migrations that release 0.1.0 has left unfinished.

use std::fs;
use std::path::Path;

use yagura_migration::protocol::Journal;
use yagura_migration::protocol::phase::{DestinationPhase, SourcePhase};
use yagura_migration::protocol::{Incoming, Outgoing, PendingMigration};
use yagura_vmm::VmDir;

use crate::host::error::{Context, Error};
use crate::vm::migration_journal::MigrationJournal;
use crate::vm::pause_journal::{PauseJournal, Reason};
use crate::vm::record::Record;

/// That release noted in the migration journal whether a VM must be resumed. Call this before
/// anything else reads that journal.
pub fn move_pauses_to_their_journal(vms: &Path, journal: &MigrationJournal) -> Result<(), Error> {
    for found in fs::read_dir(vms).at(vms)? {
        let dir = VmDir(found.at(vms)?.path());
        let record_pause = || PauseJournal::of(&dir).add(Reason::Migration);
        // An unreadable record or entry is reported by those who need it.
        match Record::load(&dir).ok().and_then(|record| record.migration) {
            Some(PendingMigration::Out(id)) => {
                if let Ok(Some(entry @ Outgoing { resume: true, .. })) = journal.load(&id) {
                    if matches!(entry.phase, SourcePhase::Stopped | SourcePhase::Committed) {
                        record_pause()?;
                    }
                    journal.save(&id, &Outgoing { resume: false, ..entry })?;
                }
            }
            Some(PendingMigration::In(id)) => {
                if let Ok(Some(entry @ Incoming { resume: true, .. })) = journal.load(&id) {
                    if entry.phase != DestinationPhase::Dropped {
                        record_pause()?;
                    }
                    journal.save(&id, &Incoming { resume: false, ..entry })?;
                }
            }
            None => {}
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_migration_of_release_0_1_0_still_resumes_its_vm_and_only_once() {
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures");
        for (entry, migration) in [("a1.out", r#""out": "a1""#), ("b2.in", r#""in": "b2""#)] {
            let state = tempfile::tempdir().unwrap();
            let (journal, vms) =
                (MigrationJournal::create(state.path()).unwrap(), state.path().join("vms"));
            let (dir, moves) = (VmDir(vms.join("web")), state.path().join("moves"));
            fs::create_dir_all(&dir.0).unwrap();
            fs::copy(fixtures.join("moves-format-1").join(entry), moves.join(entry)).unwrap();
            let record = fs::read_to_string(fixtures.join("vm-format-1-split.json")).unwrap();
            fs::write(dir.0.join("vm.json"), record.replace(r#""out": "a1""#, migration)).unwrap();

            let pauses = PauseJournal::of(&dir);
            for is_first in [true, false] {
                move_pauses_to_their_journal(&vms, &journal).unwrap();
                assert_eq!(pauses.contains(Reason::Migration), is_first, "{entry}");
                pauses.remove(Reason::Migration);
            }
        }
    }
}
