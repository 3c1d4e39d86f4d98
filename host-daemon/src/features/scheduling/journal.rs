//! Sends signals through guest memory. Each is journaled first, so that the keeper or the next
//! daemon can undo it.
//!
//! ```text
//! journal the tasks that may be stopped -> pause the VM -> post the signals
//!     -> resume the VM and interrupt it -> journal the tasks that are stopped
//! ```

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use yagura_config::atomic::Durability;
use yagura_guest_ram::{Access, GuestRam, Pin};
use yagura_introspect::{Mailbox, Signal, TargetTask};
use yagura_vmm::{RunState, VmDir, Vmm, VmmProcess};

use crate::host::error::{About, Error};
use crate::host::stored;
use crate::vm::pause::{PauseGuard, Pauses};
use crate::vm::pause_journal::{PauseJournal, Reason};
use crate::vm::record::Record;

const FORMAT: u32 = 1;

#[derive(Clone, PartialEq, Deserialize, Serialize)]
struct Entry {
    mailbox: Mailbox,
    /// Only set in a journal from release 0.1.0, until it is moved to the VM's pause journal.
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
    vmm: Arc<dyn Vmm>,
    file: PathBuf,
    entry: Option<Entry>,
    /// On a split VM, the keeper can only access pages that are resident and marked as written.
    pin: Option<Pin>,
}

fn path(dir: &VmDir) -> PathBuf {
    dir.0.join("holds.json")
}

pub fn has_held_processes(dir: &VmDir) -> bool {
    path(dir).exists()
}

/// For the keeper: continues the processes that a dead daemon has stopped through guest memory.
/// Returns false if the guest cannot take the signals yet.
pub async fn continue_held_processes(
    (record, dir): (&Record, &VmDir),
    (vmm, process): (&Arc<dyn Vmm>, &dyn VmmProcess),
    pauses: &Pauses,
) -> Result<bool, Error> {
    if !has_held_processes(dir) {
        return Ok(true);
    }
    let name = &record.spec.name;
    let regions = vmm.ram_regions().await.about(name)?;
    let ram = Arc::new(GuestRam::open(&record.ram_file, regions).about(name)?);
    let mut journal = SignalJournal::open(name, dir, &ram, (vmm, process), &pauses.journal).await?;
    pauses.replay().await.about(name)?;
    loop {
        match journal.undo(&mut pauses.lock().await, &ram.with_hotplugged()).await? {
            Step::Sent => sleep(Duration::from_millis(10)).await,
            step => return Ok(step == Step::Done),
        }
    }
}

impl SignalJournal {
    /// Takes over from an earlier daemon. Call it before that daemon's pauses are ended.
    pub async fn open(
        vm: &str,
        dir: &VmDir,
        ram: &Arc<GuestRam>,
        (vmm, process): (&Arc<dyn Vmm>, &dyn VmmProcess),
        pauses: &PauseJournal,
    ) -> Result<Self, Error> {
        let mut journal =
            Self { vm: vm.into(), vmm: vmm.clone(), file: path(dir), entry: None, pin: None };
        if !journal.file.exists() {
            return Ok(journal);
        }
        // The stopped processes may lie in hot-plugged memory.
        let hotplugged = vmm.hotplugged_memory().await.about(vm)?;
        ram.set_hotplugged(process.pid(), &hotplugged).about(vm)?;

        let mut entry: Entry = stored::load(&journal.file, FORMAT)?;
        if std::mem::take(&mut entry.paused) {
            pauses.add(Reason::Signals)?;
        }
        let was_posting =
            pauses.contains(Reason::Signals) && vmm.state().await.about(vm)? == RunState::Paused;
        let ram = ram.with_hotplugged();
        // On a split VM, it waits for pages.
        let restore = move || {
            let mailbox = entry.mailbox.clone();
            // It is on disk already, so only a failure to pin its pages matters.
            if let Err(error) = journal.set_entry(&ram, Some(entry))
                && journal.is_empty()
            {
                return Err(error);
            }
            // The signals may be half written.
            if was_posting && mailbox.is_current(&ram) {
                let _ = mailbox.post(&ram, &[]);
            }
            Ok(journal)
        };
        spawn_blocking(restore).await?
    }

    pub fn is_empty(&self) -> bool {
        self.entry.is_none()
    }

    pub fn stopped(&self) -> &[TargetTask] {
        self.entry.as_ref().map_or(&[], |entry| &entry.stopped)
    }

    /// The entry takes effect even if it cannot be saved.
    fn set_entry(&mut self, ram: &GuestRam, entry: Option<Entry>) -> Result<(), Error> {
        let entry = entry.filter(|entry| !entry.stopped.is_empty());
        if entry == self.entry && (entry.is_some() || !self.file.exists()) {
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

    /// Whether the mailbox belongs to the running kernel, and not to one that firmware or a kexec
    /// has replaced.
    async fn is_mailbox_live(&self, ram: &GuestRam, mailbox: &Mailbox) -> Result<bool, Error> {
        let cpus = self.vmm.registers().await.about(&self.vm)?;
        Ok(mailbox.is_current(ram) && cpus.into_iter().any(|(cr3, _)| mailbox.runs_on(ram, cr3)))
    }

    pub fn is_for_another_boot(&self, mailbox: &Mailbox) -> bool {
        self.entry.as_ref().is_some_and(|entry| !entry.mailbox.is_same_boot(mailbox))
    }

    /// Clears the journal, after a reset or a kexec.
    pub fn clear(&mut self, ram: &GuestRam) -> Result<(), Error> {
        self.set_entry(ram, None)
    }

    /// Whether the guest has read all posted signals. If not, interrupts it again.
    pub async fn is_read(&mut self, ram: &GuestRam, mailbox: &Mailbox) -> Result<bool, Error> {
        let is_read = mailbox.is_empty(ram).about(&self.vm)?;
        if !is_read {
            self.vmm.interrupt(mailbox.vector()).await;
        }
        Ok(is_read)
    }

    /// Sends as many of `signals` as fit in the mailbox, unless another program has paused the VM.
    /// `stopped` lists the tasks that Yagura had stopped before this call.
    pub async fn send(
        &mut self,
        (guard, ram): (&mut PauseGuard<'_>, &GuestRam),
        mailbox: &Mailbox,
        mut stopped: Vec<TargetTask>,
        signals: &[(TargetTask, Signal)],
    ) -> Result<Step, Error> {
        let entry = |stopped| Some(Entry { mailbox: mailbox.clone(), paused: false, stopped });
        if signals.is_empty() {
            return self.set_entry(ram, entry(stopped)).map(|()| Step::Done);
        }
        if self.vmm.state().await.about(&self.vm)? != RunState::Running {
            return Ok(Step::Waiting);
        }
        let signals = &signals[..signals.len().min(mailbox.capacity())];
        let stopping = signals.iter().filter(|(_, signal)| *signal == Signal::Stop);
        let before = stopped.clone();
        stopped.extend(stopping.map(|(task, _)| *task).filter(|task| !before.contains(task)));
        // A full disk must not keep anything stopped.
        if let Err(error) = self.set_entry(ram, entry(stopped.clone()))
            && stopped != before
        {
            return self.set_entry(ram, entry(before)).and(Err(error));
        }

        let posted = match guard.pause(Reason::Signals).await.about(&self.vm)? {
            false => Ok(false),
            true => {
                let is_mailbox_live = self.is_mailbox_live(ram, mailbox).await;
                let posted = is_mailbox_live
                    .and_then(|is| Ok(is && mailbox.post(ram, signals).about(&self.vm)?));
                tokio::join!(guard.resume(), self.vmm.interrupt(mailbox.vector()))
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
        let _ = self.set_entry(ram, entry(stopped));
        posted.map(|posted| if posted { Step::Sent } else { Step::Waiting })
    }

    /// Takes one step towards continuing all stopped tasks, using only the journal.
    pub async fn undo(
        &mut self,
        guard: &mut PauseGuard<'_>,
        ram: &GuestRam,
    ) -> Result<Step, Error> {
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
        self.send((guard, ram), &mailbox, stopped, &signals).await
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
