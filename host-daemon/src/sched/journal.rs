//! Signals sent through guest memory, each written down first, so that they can be undone by whoever
//! comes after: the keeper, or the next daemon.
//!
//! ```text
//! note "paused" and who may be stopped -> stop the VM -> post -> resume and ring -> note who is
//! ```

use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;
use yagura_guest_ram::{Access, GuestRam, Pin};
use yagura_introspect::{Addressee, Letter, Mailbox};
use yagura_qemu::args::VmDir;
use yagura_qemu::{Bell, Process, Qmp};

use crate::error::{About, Error};
use crate::stored::{self, Durability};

const FORMAT: u32 = 1;

#[derive(Clone, PartialEq, Deserialize, Serialize)]
struct Entry {
    mailbox: Mailbox,
    /// Whether a pause of the VM is ours.
    paused: bool,
    stopped: Vec<Addressee>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    /// There was nothing to do.
    Done,
    Sent,
    /// For the guest to read, or to be resumed.
    Waiting,
}

pub struct Journal {
    vm: String,
    file: PathBuf,
    entry: Option<Entry>,
    /// On a split VM, a keeper can reach only what is resident and counts as written.
    pin: Option<Pin>,
    pub bell: Bell,
}

impl Journal {
    pub fn exists(dir: &VmDir) -> bool {
        dir.0.join("holds.json").exists()
    }

    /// Takes over from an earlier daemon. The processes that it has stopped may lie in hot-plugged memory.
    pub async fn reopen(
        vm: &str,
        dir: &VmDir,
        ram: &Arc<GuestRam>,
        (qmp, qemu): (&Qmp, &Process),
    ) -> Result<Self, Error> {
        if Self::exists(dir) {
            let hotplugged = qmp.hotplugged_memory().await.about(vm)?;
            ram.set_hotplugged(qemu.pid(), &hotplugged).about(vm)?;
        }
        let (vm, dir, ram) = (vm.to_owned(), dir.clone(), ram.with_hotplugged());
        // On a split VM, it waits for pages.
        spawn_blocking(move || Self::open(&vm, &dir, &ram)).await?
    }

    fn open(vm: &str, dir: &VmDir, ram: &GuestRam) -> Result<Self, Error> {
        let file = dir.0.join("holds.json");
        let entry = file.exists().then(|| stored::load(&file, FORMAT)).transpose()?;
        let mut journal =
            Self { vm: vm.into(), file, entry: None, pin: None, bell: Bell::new(dir) };
        // It is on disk already.
        let noted = journal.note(ram, entry);
        if journal.is_empty() { noted.map(|()| journal) } else { Ok(journal) }
    }

    pub fn is_empty(&self) -> bool {
        self.entry.is_none()
    }

    pub fn stopped(&self) -> &[Addressee] {
        self.entry.as_ref().map_or(&[], |entry| &entry.stopped)
    }

    /// The entry counts from now on even if it cannot be saved.
    fn note(&mut self, ram: &GuestRam, entry: Option<Entry>) -> Result<(), Error> {
        let entry = entry.filter(|entry| entry.paused || !entry.stopped.is_empty());
        if entry == self.entry {
            return Ok(());
        }
        let frames = |Entry { mailbox, stopped, .. }: &Entry| mailbox.frames(stopped);
        let [old, new] =
            [&self.entry, &entry].map(|entry| entry.as_ref().map(frames).unwrap_or_default());
        if !new.is_subset(&old) {
            let pin = ram.pin(new.into_iter().map(|frame| (frame, 1)), Access::Write);
            self.pin = Some(pin.about(&self.vm)?);
        }
        self.entry = entry;
        if let Some(entry) = &self.entry {
            return stored::save(&self.file, FORMAT, entry, Durability::Daemon);
        }
        self.pin = None;
        let _ = std::fs::remove_file(&self.file);
        Ok(())
    }

    /// Ends a pause of ours that was cut short.
    pub async fn resume(&mut self, qmp: &Qmp, ram: &GuestRam) -> Result<(), Error> {
        let Some(entry) = self.entry.clone().filter(|entry| entry.paused) else { return Ok(()) };
        if qmp.status().await.about(&self.vm)? == "paused" {
            if entry.mailbox.is_current(ram) {
                let _ = entry.mailbox.post(ram, &[]);
            }
            qmp.run("cont").await.about(&self.vm)?;
        }
        let _ = self.note(ram, Some(Entry { paused: false, ..entry }));
        Ok(())
    }

    /// Whether the mailbox is of the kernel that runs, and not of one that firmware or a kexec has left.
    async fn is_attended(
        &self,
        qmp: &Qmp,
        ram: &GuestRam,
        mailbox: &Mailbox,
    ) -> Result<bool, Error> {
        let tables = qmp.page_tables().await.about(&self.vm)?;
        Ok(mailbox.is_current(ram) && tables.into_iter().any(|cr3| mailbox.runs_on(ram, cr3)))
    }

    pub fn is_about_another(&self, mailbox: &Mailbox) -> bool {
        self.entry.as_ref().is_some_and(|entry| !entry.mailbox.is_of_one_boot_with(mailbox))
    }

    /// After a reset, or a kexec.
    pub fn void(&mut self, ram: &GuestRam) -> Result<(), Error> {
        self.note(ram, None)
    }

    /// Whether the guest has read all that was posted. It is urged to if not.
    pub async fn is_read(&mut self, ram: &GuestRam, mailbox: &Mailbox) -> Result<bool, Error> {
        let is_read = mailbox.is_empty(ram).about(&self.vm)?;
        if !is_read {
            self.bell.ring(Mailbox::VECTOR).await;
        }
        Ok(is_read)
    }

    /// Sends as many of `letters` as go at once, unless someone else has paused the VM. `stopped` is who
    /// is stopped by us before that.
    pub async fn send(
        &mut self,
        (qmp, ram): (&Qmp, &GuestRam),
        mailbox: &Mailbox,
        mut stopped: Vec<Addressee>,
        letters: &[(Addressee, Letter)],
    ) -> Result<Step, Error> {
        let entry = |paused, stopped| Some(Entry { mailbox: mailbox.clone(), paused, stopped });
        if letters.is_empty() {
            return self.note(ram, entry(false, stopped)).map(|()| Step::Done);
        }
        if qmp.status().await.about(&self.vm)? != "running" {
            return Ok(Step::Waiting);
        }
        let letters = &letters[..letters.len().min(mailbox.capacity())];
        let stopping = letters.iter().filter(|(_, letter)| *letter == Letter::Stop);
        let before = stopped.clone();
        stopped.extend(stopping.map(|(to, _)| *to).filter(|to| !before.contains(to)));
        // A full disk must not keep anything stopped.
        if let Err(error) = self.note(ram, entry(true, stopped.clone()))
            && stopped != before
        {
            return self.note(ram, entry(false, before)).and(Err(error));
        }

        let posted = match qmp.pause().await.about(&self.vm)? {
            false => Ok(false),
            true => {
                let is_attended = self.is_attended(qmp, ram, mailbox).await;
                let posted = is_attended
                    .and_then(|is| Ok(is && mailbox.post(ram, letters).about(&self.vm)?));
                tokio::join!(qmp.run("cont"), self.bell.ring(Mailbox::VECTOR)).0.about(&self.vm)?;
                posted
            }
        };
        match posted {
            Ok(true) => stopped.retain(|one| !letters.contains(&(*one, Letter::Continue))),
            Ok(false) => stopped = before,
            Err(_) => {}
        }
        let _ = self.note(ram, entry(false, stopped));
        posted.map(|posted| if posted { Step::Sent } else { Step::Waiting })
    }

    /// One step towards letting everything go, by the journal alone.
    pub async fn undo(&mut self, qmp: &Qmp, ram: &GuestRam) -> Result<Step, Error> {
        self.resume(qmp, ram).await?;
        let Some(Entry { mailbox, stopped, .. }) = self.entry.clone() else {
            return Ok(Step::Done);
        };
        if !mailbox.is_current(ram) {
            return self.void(ram).map(|()| Step::Done);
        }
        if !self.is_read(ram, &mailbox).await? {
            return Ok(Step::Waiting);
        }
        let letters: Vec<_> = stopped.iter().map(|&to| (to, Letter::Continue)).collect();
        self.send((qmp, ram), &mailbox, stopped, &letters).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_journal_of_format_1_opens() {
        let file = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/holds-format-1.json");
        let entry: Entry = stored::load(file.as_ref(), FORMAT).unwrap();
        assert_eq!((entry.paused, entry.stopped.len(), entry.mailbox.capacity()), (false, 1, 38));
    }
}
