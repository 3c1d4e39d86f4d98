//! Sends signals through guest memory. Each is journaled first, so that the keeper or the next
//! daemon can undo it.
//!
//! ```text
//! journal "paused" and the tasks that may be stopped -> pause the VM -> post the signals
//!     -> resume the VM and ring the doorbell -> journal the tasks that are stopped
//! ```

use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;
use yagura_config::atomic::Durability;
use yagura_guest_ram::{Access, GuestRam, Pin};
use yagura_introspect::{Mailbox, Signal, TargetTask};
use yagura_qemu::args::VmDir;
use yagura_qemu::{Process, Qmp, QtestClient};

use crate::error::{About, Error};
use crate::stored;

const FORMAT: u32 = 1;

#[derive(Clone, PartialEq, Deserialize, Serialize)]
struct Entry {
    mailbox: Mailbox,
    /// Whether the VM was paused in order to send signals.
    paused: bool,
    stopped: Vec<TargetTask>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    /// There was nothing to do.
    Done,
    Sent,
    /// Waiting for the guest to read the mailbox, or for the VM to be resumed.
    Waiting,
}

pub struct SignalJournal {
    vm: String,
    file: PathBuf,
    entry: Option<Entry>,
    /// On a split VM, the keeper can only access pages that are resident and marked as written.
    pin: Option<Pin>,
    pub doorbell: QtestClient,
}

impl SignalJournal {
    pub fn exists(dir: &VmDir) -> bool {
        dir.0.join("holds.json").exists()
    }

    /// Takes over from an earlier daemon. The processes that it has stopped may lie in hot-plugged
    /// memory.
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
            Self { vm: vm.into(), file, entry: None, pin: None, doorbell: QtestClient::new(dir) };
        // It is on disk already.
        let saved = journal.set_entry(ram, entry);
        if journal.is_empty() { saved.map(|()| journal) } else { Ok(journal) }
    }

    pub fn is_empty(&self) -> bool {
        self.entry.is_none()
    }

    pub fn stopped(&self) -> &[TargetTask] {
        self.entry.as_ref().map_or(&[], |entry| &entry.stopped)
    }

    /// The entry takes effect even if it cannot be saved.
    fn set_entry(&mut self, ram: &GuestRam, entry: Option<Entry>) -> Result<(), Error> {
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
            return stored::save(&self.file, FORMAT, entry, Durability::Process);
        }
        self.pin = None;
        let _ = std::fs::remove_file(&self.file);
        Ok(())
    }

    /// Resumes the VM if sending signals was interrupted while it was paused.
    pub async fn resume(&mut self, qmp: &Qmp, ram: &GuestRam) -> Result<(), Error> {
        let Some(entry) = self.entry.clone().filter(|entry| entry.paused) else { return Ok(()) };
        if qmp.status().await.about(&self.vm)? == "paused" {
            if entry.mailbox.is_current(ram) {
                let _ = entry.mailbox.post(ram, &[]);
            }
            qmp.run("cont").await.about(&self.vm)?;
        }
        let _ = self.set_entry(ram, Some(Entry { paused: false, ..entry }));
        Ok(())
    }

    /// Whether the mailbox belongs to the running kernel, and not to one that firmware or a kexec
    /// has replaced.
    async fn is_mailbox_live(
        &self,
        qmp: &Qmp,
        ram: &GuestRam,
        mailbox: &Mailbox,
    ) -> Result<bool, Error> {
        let tables = qmp.page_tables().await.about(&self.vm)?;
        Ok(mailbox.is_current(ram) && tables.into_iter().any(|cr3| mailbox.runs_on(ram, cr3)))
    }

    pub fn is_for_another_boot(&self, mailbox: &Mailbox) -> bool {
        self.entry.as_ref().is_some_and(|entry| !entry.mailbox.is_same_boot(mailbox))
    }

    /// Clears the journal, after a reset or a kexec.
    pub fn clear(&mut self, ram: &GuestRam) -> Result<(), Error> {
        self.set_entry(ram, None)
    }

    /// Whether the guest has read all posted signals. If not, rings the doorbell again.
    pub async fn is_read(&mut self, ram: &GuestRam, mailbox: &Mailbox) -> Result<bool, Error> {
        let is_read = mailbox.is_empty(ram).about(&self.vm)?;
        if !is_read {
            self.doorbell.send_interrupt(mailbox.vector()).await;
        }
        Ok(is_read)
    }

    /// Sends as many of `signals` as fit in the mailbox, unless another program has paused the VM.
    /// `stopped` lists the tasks that Yagura had stopped before this call.
    pub async fn send(
        &mut self,
        (qmp, ram): (&Qmp, &GuestRam),
        mailbox: &Mailbox,
        mut stopped: Vec<TargetTask>,
        signals: &[(TargetTask, Signal)],
    ) -> Result<Step, Error> {
        let entry = |paused, stopped| Some(Entry { mailbox: mailbox.clone(), paused, stopped });
        if signals.is_empty() {
            return self.set_entry(ram, entry(false, stopped)).map(|()| Step::Done);
        }
        if qmp.status().await.about(&self.vm)? != "running" {
            return Ok(Step::Waiting);
        }
        let signals = &signals[..signals.len().min(mailbox.capacity())];
        let stopping = signals.iter().filter(|(_, signal)| *signal == Signal::Stop);
        let before = stopped.clone();
        stopped.extend(stopping.map(|(task, _)| *task).filter(|task| !before.contains(task)));
        // A full disk must not keep anything stopped.
        if let Err(error) = self.set_entry(ram, entry(true, stopped.clone()))
            && stopped != before
        {
            return self.set_entry(ram, entry(false, before)).and(Err(error));
        }

        let posted = match qmp.pause().await.about(&self.vm)? {
            false => Ok(false),
            true => {
                let is_mailbox_live = self.is_mailbox_live(qmp, ram, mailbox).await;
                let posted = is_mailbox_live
                    .and_then(|is| Ok(is && mailbox.post(ram, signals).about(&self.vm)?));
                tokio::join!(qmp.run("cont"), self.doorbell.send_interrupt(mailbox.vector()))
                    .0
                    .about(&self.vm)?;
                posted
            }
        };
        match posted {
            Ok(true) => stopped.retain(|one| !signals.contains(&(*one, Signal::Continue))),
            Ok(false) => stopped = before,
            Err(_) => {}
        }
        let _ = self.set_entry(ram, entry(false, stopped));
        posted.map(|posted| if posted { Step::Sent } else { Step::Waiting })
    }

    /// Takes one step towards continuing all stopped tasks, using only the journal.
    pub async fn undo(&mut self, qmp: &Qmp, ram: &GuestRam) -> Result<Step, Error> {
        self.resume(qmp, ram).await?;
        let Some(Entry { mailbox, stopped, .. }) = self.entry.clone() else {
            return Ok(Step::Done);
        };
        if !mailbox.is_current(ram) {
            return self.clear(ram).map(|()| Step::Done);
        }
        if !self.is_read(ram, &mailbox).await? {
            return Ok(Step::Waiting);
        }
        let signals: Vec<_> = stopped.iter().map(|&task| (task, Signal::Continue)).collect();
        self.send((qmp, ram), &mailbox, stopped, &signals).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_journal_of_format_1_loads() {
        let file = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/holds-format-1.json");
        let entry: Entry = stored::load(file.as_ref(), FORMAT).unwrap();
        assert_eq!((entry.paused, entry.stopped.len(), entry.mailbox.capacity()), (false, 1, 38));
    }
}
