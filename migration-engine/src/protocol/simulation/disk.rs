//! A journal whose writes can fail, or be lost in a reboot unless they were synced.

use yagura_config::atomic::Durability;

use super::daemon::Daemon;
use super::scheduler::call;
use super::world::{Event, World, require};
use crate::protocol::phase::SourcePhase;
use crate::protocol::{Incoming, Journal, JournalEntry, Outgoing, PendingDeletes, Result};

pub struct File {
    kind: &'static str,
    id: String,
    /// The last synced version, and those written since. `None` is before the file existed.
    versions: Vec<Option<String>>,
}

impl File {
    pub fn read<E: JournalEntry>(&self) -> Option<E> {
        self.versions.last()?.as_deref().filter(|_| self.kind == E::KIND).map(parse)
    }

    pub fn exists(&self) -> bool {
        matches!(self.versions.last(), Some(Some(_)))
    }

    pub fn unsynced_writes(&self) -> usize {
        self.versions.len() - 1
    }

    pub fn lose_unsynced_writes(&mut self, count: usize) {
        let kept = self.versions.len().saturating_sub(count + 1);
        self.versions = vec![self.versions.swap_remove(kept)];
    }
}

fn parse<E: JournalEntry>(text: &str) -> E {
    serde_json::from_str(text).unwrap()
}

impl World {
    fn note_phase(&mut self, kind: &str, text: &str) {
        if kind == Outgoing::KIND {
            let Outgoing { phase, .. } = parse(text);
            self.history.source_phase = Some(phase);
            self.trace.push(Event::Outgoing(phase));
        } else if kind == Incoming::KIND {
            let Incoming { phase, .. } = parse(text);
            self.history.destination_phase = Some(phase);
            self.trace.push(Event::Incoming(phase));
        }
    }

    fn write(&mut self, host: usize, file: File, durability: Durability) -> Result<()> {
        let File { kind, id, mut versions } = file;
        let (failure, must_sync) =
            (self.hosts[host].failing_write.take(), durability == Durability::Host);
        self.history.deletion_was_not_journaled[host] |=
            failure.is_some() && kind == PendingDeletes::KIND;
        self.history.last_write_failed |= failure.is_some()
            && kind == Outgoing::KIND
            && matches!(self.history.source_phase, Some(SourcePhase::Aborted | SourcePhase::Gone));
        // Only the sync of the folder can fail after the file has been replaced.
        require(failure.is_none_or(|is_late| is_late && must_sync), "cannot write")?;
        versions.iter().flatten().for_each(|text| self.note_phase(kind, text));

        let files = &mut self.hosts[host].journal;
        let index = files.iter().position(|it| it.kind == kind && it.id == id);
        let earlier = index.map_or_else(|| vec![None], |index| files.remove(index).versions);
        if !must_sync || failure.is_some() {
            versions.splice(..0, earlier);
        }
        files.push(File { kind, id, versions });
        require(failure.is_none(), "cannot sync")
    }
}

impl Journal for Daemon {
    fn save<E: JournalEntry>(&self, id: &str, entry: &E) -> Result<()> {
        let versions = vec![Some(serde_json::to_string(entry).unwrap())];
        let file = File { kind: E::KIND, id: id.into(), versions };
        call(self.0, "save an entry", |w| w.write(self.0, file, entry.durability()))
    }

    fn load<E: JournalEntry>(&self, id: &str) -> Result<Option<E>> {
        call(self.0, "load an entry", |w| {
            Ok(w.hosts[self.0].journal.iter().filter(|file| file.id == id).find_map(File::read))
        })
    }

    fn remove<E: JournalEntry>(&self, id: &str) {
        call(self.0, "remove an entry", |w| {
            w.hosts[self.0].journal.retain(|file| file.kind != E::KIND || file.id != id)
        })
    }

    fn all<E: JournalEntry>(&self) -> Vec<(String, E)> {
        let read = |file: &File| Some((file.id.clone(), file.read()?));
        call(self.0, "list entries", |w| w.hosts[self.0].journal.iter().filter_map(read).collect())
    }
}
