//! The source's side once the outcome is decided, or after a crash: applies the outcome on this
//! host, and tells the destination.

use yagura_api::peer::Verdict;
use yagura_api::peer::reply::Reply;
use yagura_api::peer::request::Request;

use super::background::retry;
use super::deletion::delete_pages;
use super::error::{Error, Result};
use super::host::{DiskPlace, Host, MigratingVm};
use super::journal::{Journal, Outgoing};
use super::link::{receive_reply, send_request};
use super::phase::{DestinationState, SourcePhase};

/// Finishes an outgoing migration. Each step may be repeated after a failure or a crash.
pub(super) struct Finalizer<'a, H> {
    pub host: &'a H,
    pub id: String,
    pub entry: Outgoing,
}

impl<H: Host> Finalizer<'_, H> {
    pub fn save(&self) -> Result<()> {
        self.host.journal().save(&self.id, &self.entry)
    }

    /// A phase that cannot be journaled is not entered.
    pub fn enter(&mut self, phase: SourcePhase) -> Result<()> {
        let entry = Outgoing { phase, ..self.entry.clone() };
        self.host.journal().save(&self.id, &entry).map(|()| self.entry = entry)
    }

    /// Unless the migration is committed, puts the VM back as it was.
    fn roll_back(&mut self) -> Result<()> {
        if self.entry.phase.interrupted() != SourcePhase::Aborted {
            return Ok(());
        }
        // The VM's record may never have been marked as migrating, or the VM may have stopped.
        let Some(vm) = self.host.migrating_vm(&self.id)? else { return Ok(()) };
        self.host.move_disks(&self.entry.old_disks, DiskPlace::Original)?;
        vm.cancel_outgoing()?;
        vm.resume()?;
        vm.restore_after_abort(self.entry.awaited)?;
        // Only now, so that a crash in between cannot leave the VM paused.
        vm.unless_stopped(|| self.enter(SourcePhase::Aborted))?;
        vm.set_outgoing(None)
    }

    /// Withdraws a commit, once it is known that the destination's copy will never run.
    pub fn withdraw_commit(&mut self) -> Result<()> {
        self.enter(SourcePhase::Stopped).and_then(|()| self.roll_back())
    }

    /// Retries [`Self::finish`] in the background until it succeeds.
    pub fn finish_later(&self) {
        let (id, entry) = (self.id.clone(), self.entry.clone());
        self.host.spawn(move |host| {
            let mut finalizer = Finalizer { host, id, entry };
            retry(host, "finish an outgoing migration", || {
                if finalizer.finish(None, &mut || {})? != SourcePhase::Committed {
                    return Ok(());
                }
                let Outgoing { vm, to, .. } = finalizer.entry.clone();
                Err(Error::InDoubt { vm, host: to })
            });
        });
    }

    fn send_verdict(&self, link: Option<H::Link>) -> Result<(DestinationState, H::Link)> {
        let (to, commit) = (&self.entry.to, self.entry.phase.verdict() == Some(true));
        let mut link = link.map_or_else(|| self.host.connect(to), Ok)?;
        let verdict = Request::Verdict(Verdict { id: self.id.clone(), commit });
        match send_request(&mut link, verdict, &[]).and_then(|()| receive_reply(&mut link)) {
            Ok(Reply::Fate(state)) => {
                Ok((DestinationState::try_from(state).unwrap_or(DestinationState::Unknown), link))
            }
            Ok(_) => Err(crate::Error::Protocol(
                "expected the destination's state in reply to the commit or abort",
            )),
            Err(error) => Err(error),
        }
        .map_err(|error| Error::Exchange(to.clone(), error))
    }

    /// Rolls back unless committed, sends the verdict to the destination, and acts on its answer.
    /// `on_running` is called as soon as the VM is known to run on the destination. Returns `Gone`
    /// or `Aborted`, or `Committed` if the destination does not know whether its copy ran.
    pub fn finish(
        &mut self,
        link: Option<H::Link>,
        on_running: &mut dyn FnMut(),
    ) -> Result<SourcePhase> {
        let (host, id) = (self.host, self.id.clone());
        host.exclusively(&id, || self.finish_exclusively(link, on_running))
    }

    fn finish_exclusively(
        &mut self,
        link: Option<H::Link>,
        on_running: &mut dyn FnMut(),
    ) -> Result<SourcePhase> {
        if self.entry.phase == SourcePhase::Committed {
            // The operator may have resolved the migration manually.
            self.entry = self.host.journal().load(&self.id)?.unwrap_or(self.entry.clone());
        }
        // The destination is told even if this fails: it may be holding the disks.
        let rolled_back = self.roll_back();
        let (state, link) = match self.send_verdict(link) {
            Ok((state, link)) => (state, Some(link)),
            // A destination that never reached the point of waiting for a verdict discards its copy
            // by itself.
            Err(_) if !self.entry.awaited => (DestinationState::Dropped, None),
            Err(error) => return rolled_back.and(Err(error)),
        };
        rolled_back.or_else(|_| self.roll_back())?;

        if self.entry.phase == SourcePhase::Committed {
            match self.entry.phase.after_reply(state) {
                SourcePhase::Gone => {
                    on_running();
                    self.enter(SourcePhase::Gone)?;
                }
                SourcePhase::Aborted => self.withdraw_commit()?,
                _ if self.host.migrating_vm(&self.id)?.is_some() => return Ok(self.entry.phase),
                // This host's copy was stopped by force. The outcome is too uncertain to delete any
                // page.
                _ => (self.entry.sent, self.entry.had) = (None, None),
            }
        }
        if (self.entry.phase, state) == (SourcePhase::Aborted, DestinationState::Running) {
            // Only an operator who was wrong about the other host can bring this about.
            tracing::error!(
                vm = self.entry.vm,
                other = self.entry.to,
                "the VM has run on both hosts. The copy on this host is paused, and no stored \
                 page is deleted. Stop one copy with `yagura vm stop --force`, and check the \
                 VM's disks"
            );
            self.host.pause_duplicate(&self.entry.vm)?;
            self.entry.had = None;
        }
        let end = self.clean_up(state)?;
        self.forget(link);
        Ok(end)
    }

    /// Removes the copy and the stored pages that the outcome has left unused, and journals it.
    fn clean_up(&mut self, state: DestinationState) -> Result<SourcePhase> {
        // A destination can run although the phase is not `Gone`, if this host crashed after a
        // commit that never reached its disk.
        let has_left = self.entry.phase == SourcePhase::Gone || state == DestinationState::Running;
        if has_left {
            self.host.destroy_vm(&self.id)?;
        }
        let place = match (self.entry.phase, state) {
            // An operator has gone on with this host's disks, or has given them up.
            (SourcePhase::Aborted, DestinationState::Running) => None,
            (_, DestinationState::Running) => Some(DiskPlace::Retired),
            (SourcePhase::Committed | SourcePhase::Gone, _) => None,
            _ => Some(DiskPlace::Original),
        };
        place.map_or(Ok(()), |place| self.host.move_disks(&self.entry.old_disks, place))?;
        self.entry.old_disks.clear();
        // If the phase is still `Stopped` or `Committed`, the VM has ended, and its pages were kept
        // because the outcome was in doubt.
        let had_is_free = if has_left { !self.entry.hands_over } else { self.entry.is_in_doubt() };
        let sent = self.entry.sent.take().filter(|_| !has_left);
        let had = self.entry.had.take().filter(|_| had_is_free);
        sent.into_iter().chain(had).for_each(|deletes| delete_pages(self.host.stores(), deletes));

        // Once the destination has forgotten the migration, only this host's journal records how it
        // ended. It is written even if it is readable already, since a failed write may not be synced.
        let end = if has_left { SourcePhase::Gone } else { SourcePhase::Aborted };
        self.enter(end)?;
        if !has_left {
            self.host.clear_migration_if_stopped(&self.id)?;
        }
        Ok(end)
    }

    /// Removes the destination's journal entry, and then this host's.
    fn forget(&self, link: Option<H::Link>) {
        let send_done = |mut link| {
            send_request(&mut link, Request::Done(true), &[])
                .and_then(|()| receive_reply(&mut link))
        };
        match link.map(send_done) {
            Some(Err(_)) if self.save().is_ok() => self.finish_later(),
            _ => self.host.journal().remove::<Outgoing>(&self.id),
        }
    }
}
