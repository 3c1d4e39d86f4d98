//! Pauses a VM and resumes it. Every pause that Yagura will end is journaled first, and
//! [`Pauses::resume_guest`] is the only function that resumes a VM, in the daemon and in the keeper.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::sleep;
use yagura_vmm::{Result, Vmm};

use crate::vm::pause_journal::{PauseJournal, Reason};

pub struct Pauses {
    vmm: Arc<dyn Vmm>,
    pub journal: PauseJournal,
    /// The brief pause that has begun and not ended, even if it could not be journaled.
    brief: tokio::sync::Mutex<Option<Reason>>,
    abandoned: Notify,
}

/// The exclusive right to pause a VM briefly. If it is dropped during its pause, as after an error,
/// [`Pauses::run`] resumes the VM.
pub struct PauseGuard<'a> {
    pauses: &'a Pauses,
    reason: tokio::sync::MutexGuard<'a, Option<Reason>>,
}

impl Pauses {
    pub fn new(vmm: Arc<dyn Vmm>, journal: PauseJournal) -> Self {
        Self { vmm, journal, brief: None.into(), abandoned: Notify::new() }
    }

    pub async fn lock(&self) -> PauseGuard<'_> {
        PauseGuard { pauses: self, reason: self.brief.lock().await }
    }

    /// Pauses the VM for longer than a moment. Yagura resumes it only if the caller has journaled a
    /// reason.
    pub async fn pause_until_resumed(&self) -> Result<()> {
        let mut guard = self.lock().await;
        guard.resume().await?;
        self.vmm.pause().await.map(drop)
    }

    /// Ends the pause with this reason, if the journal has one.
    pub async fn resume(&self, reason: Reason) -> Result<()> {
        if self.journal.contains(reason) { self.end(reason).await } else { Ok(()) }
    }

    /// Resumes the guest, unless it runs or has also stopped for another reason.
    async fn end(&self, reason: Reason) -> Result<()> {
        if reason.explains(&self.vmm.state().await?) {
            return self.resume_guest(reason).await;
        }
        self.journal.remove(reason);
        Ok(())
    }

    /// For a pause that is certainly ours. Its entry is removed last, so that a crash cannot leave
    /// the guest paused.
    pub async fn resume_guest(&self, reason: Reason) -> Result<()> {
        self.vmm.resume().await.map(|()| self.journal.remove(reason))
    }

    /// Ends the brief pauses that a dead daemon has left.
    pub async fn replay(&self) -> Result<()> {
        for reason in Reason::BRIEF {
            self.resume(reason).await?;
        }
        Ok(())
    }

    /// Ends the pauses of dropped guards, for as long as the VM lives.
    pub async fn run(&self) -> Infallible {
        loop {
            self.abandoned.notified().await;
            let resumed = self.lock().await.resume().await;
            if resumed.is_err() {
                // That guard was dropped during the pause too, which asks for another attempt.
                sleep(Duration::from_millis(200)).await;
            }
        }
    }
}

impl PauseGuard<'_> {
    /// Returns false if another program has paused the VM, which is then not ours to resume.
    pub async fn pause(&mut self, reason: Reason) -> Result<bool> {
        self.resume().await?;
        // On a full disk, the repair or release that needs this pause matters more than the risk
        // that the daemon dies during it.
        let _ = self.pauses.journal.add(reason);
        *self.reason = Some(reason);
        let is_ours = self.pauses.vmm.pause().await?;
        if !is_ours {
            self.pauses.journal.remove(reason);
            *self.reason = None;
        }
        Ok(is_ours)
    }

    /// Does nothing unless [`Self::pause`] has paused the VM.
    pub async fn resume(&mut self) -> Result<()> {
        if let Some(reason) = *self.reason {
            self.pauses.end(reason).await?;
            *self.reason = None;
        }
        Ok(())
    }
}

impl Drop for PauseGuard<'_> {
    fn drop(&mut self) {
        if self.reason.is_some() {
            self.pauses.abandoned.notify_one();
        }
    }
}
