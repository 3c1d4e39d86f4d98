//! The source's side once the outcome is decided, or after a crash: applies the outcome on this
//! host, and tells the destination.

use std::sync::Arc;

use yagura_api::channel::Channel;
use yagura_api::identity::Role;
use yagura_api::peer::Verdict;
use yagura_api::peer::reply::Reply;
use yagura_api::peer::request::Request;
use yagura_migration::protocol::phase::{DestinationState, SourcePhase};
use yagura_migration::protocol::{receive_reply, send_request};

use super::journal::Outgoing;
use super::{delete_pages, in_background, retry_with_backoff};
use crate::error::{About, Error};
use crate::registry::Registry;
use crate::{block_on, lock};

/// Finishes an outgoing migration. Each step may be repeated after a failure or a crash.
pub struct Finalizer {
    pub registry: Arc<Registry>,
    pub id: String,
    pub entry: Outgoing,
}

/// Decides a committed migration without the destination, which is still told if it comes back.
/// Returns whether there was such a migration.
pub fn resolve(registry: &Arc<Registry>, id: String, keep: bool) -> Result<bool, Error> {
    let mutex = registry.migrations.lock_for(&id);
    let _guard = lock(&mutex);
    let entry = registry
        .journal
        .load::<Outgoing>(&id)?
        .filter(|entry| entry.phase == SourcePhase::Committed);
    let Some(mut finalizer) =
        entry.map(|entry| Finalizer { registry: registry.clone(), id, entry })
    else {
        return Ok(false);
    };
    if keep {
        finalizer.enter(SourcePhase::Stopped).and_then(|()| finalizer.roll_back())?;
    } else {
        finalizer.enter(SourcePhase::Gone)?;
        block_on(registry.remove_migrating_vm(&finalizer.id))?;
    }
    Ok(true)
}

impl Finalizer {
    pub fn save(&self) -> Result<(), Error> {
        self.registry.journal.save(&self.id, &self.entry)
    }

    /// A phase that cannot be journaled is not entered.
    pub fn enter(&mut self, phase: SourcePhase) -> Result<(), Error> {
        let entry = Outgoing { phase, ..self.entry.clone() };
        self.registry.journal.save(&self.id, &entry).map(|()| self.entry = entry)
    }

    /// Unless the migration is committed, puts the VM back as it was.
    fn roll_back(&mut self) -> Result<(), Error> {
        if self.entry.phase.interrupted() != SourcePhase::Aborted {
            return Ok(());
        }
        // The VM's record may never have been marked as migrating, or the VM may have stopped.
        let Some(vm) = self.registry.migrating_vm(&self.id)? else { return Ok(()) };
        let resume = self.entry.phase == SourcePhase::Stopped && self.entry.resume;
        block_on(vm.qmp.roll_back(resume)).about(vm.name())?;
        vm.sessions.reopen();
        // An operator may still start the destination's copy, which would use the next epochs.
        let last = vm
            .paging
            .pager()
            .filter(|_| self.entry.awaited)
            .map(|pager| pager.table().last_epoch());
        vm.start_evicting(last.map_or(0, |last| last + 256))?;
        // Only now, so that a crash in between cannot leave the VM stopped.
        self.enter(SourcePhase::Aborted)?;
        vm.change_record(|record| record.migration = None)
    }

    /// Retries [`Self::finish`] in the background until it succeeds.
    pub fn finish_later(mut self) {
        in_background(&self.registry.clone(), move |_| {
            retry_with_backoff("finish an outgoing migration", || {
                match self.finish(None, &mut || {})? {
                    SourcePhase::Committed => Err(Error::CannotMigrate(
                        self.entry.vm.clone(),
                        "the destination does not know whether its copy of the VM ever ran. See \
                         `yagura vm resolve`"
                            .into(),
                    )),
                    _ => Ok(()),
                }
            });
        });
    }

    fn send_verdict(&self, channel: Option<Channel>) -> Result<(DestinationState, Channel), Error> {
        let (to, commit) = (&self.entry.to, self.entry.phase.verdict() == Some(true));
        let identity = || self.registry.config.identity();
        let connect = || {
            Channel::connect(to, &identity()?, Role::Host)
                .map_err(|error| Error::Peer(to.clone(), error))
        };
        let mut channel = channel.map_or_else(connect, Ok)?;
        send_request(&mut channel, Request::Verdict(Verdict { id: self.id.clone(), commit }), &[])
            .about(to)?;
        match receive_reply(&mut channel).about(to)? {
            Reply::Fate(state) => Ok((
                DestinationState::try_from(state).unwrap_or(DestinationState::Unknown),
                channel,
            )),
            _ => Err(yagura_migration::Error::Protocol(
                "expected the destination's state in reply to the commit or abort",
            ))
            .about(to),
        }
    }

    /// Rolls back unless committed, sends the verdict to the destination, and acts on its answer.
    /// `running` is called as soon as the VM is known to run on the destination. Returns `Gone` or
    /// `Aborted`, or `Committed` if the destination does not know whether its copy ran.
    pub fn finish(
        &mut self,
        channel: Option<Channel>,
        running: &mut dyn FnMut(),
    ) -> Result<SourcePhase, Error> {
        let mutex = self.registry.migrations.lock_for(&self.id);
        let _guard = lock(&mutex);
        if self.entry.phase == SourcePhase::Committed {
            // The operator may have resolved the migration by hand.
            self.entry = self.registry.journal.load(&self.id)?.unwrap_or(self.entry.clone());
        }
        // The destination is told even if this fails: it may be holding the disks.
        let rolled_back = self.roll_back();
        let (state, channel) = match self.send_verdict(channel) {
            Ok((state, channel)) => (state, Some(channel)),
            // A destination that never reached the point of waiting for a verdict discards its copy
            // by itself.
            Err(_) if !self.entry.awaited => (DestinationState::Dropped, None),
            Err(error) => return rolled_back.and(Err(error)),
        };
        rolled_back.or_else(|_| self.roll_back())?;
        if self.entry.phase == SourcePhase::Committed {
            match self.entry.phase.after_reply(state) {
                SourcePhase::Gone => {
                    running();
                    self.enter(SourcePhase::Gone)?;
                }
                SourcePhase::Aborted => {
                    self.enter(SourcePhase::Stopped).and_then(|()| self.roll_back())?
                }
                _ if self.registry.migrating_vm(&self.id)?.is_some() => {
                    return Ok(self.entry.phase);
                }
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
                "the VM has run on both hosts. The copy on this host is paused, and no \
                 stored page is deleted"
            );
            if let Ok(vm) = self.registry.live(&self.entry.vm) {
                vm.change_record(|record| record.has_duplicate = record.split.is_some())?;
                vm.paging.pager().inspect(|pager| pager.suspend_eviction(true));
                block_on(vm.qmp.run("stop")).about(vm.name())?;
            }
            self.entry.had = None;
        }
        if self.entry.phase == SourcePhase::Gone {
            block_on(self.registry.remove_migrating_vm(&self.id))?;
        }
        // A destination can run although the phase is not `Gone`, if this host crashed after a
        // commit that never reached its disk.
        let left = self.entry.phase == SourcePhase::Gone || state == DestinationState::Running;
        // If the phase is still `Stopped` or `Committed`, the VM has ended, and its pages were kept
        // because the outcome was in doubt.
        let had_is_free = if left { !self.entry.hands_over } else { self.entry.is_in_doubt() };
        let (sent, had) = (
            self.entry.sent.clone().filter(|_| !left),
            self.entry.had.clone().filter(|_| had_is_free),
        );
        sent.into_iter().chain(had).for_each(|deletes| delete_pages(&self.registry, deletes));
        let end = if left { SourcePhase::Gone } else { SourcePhase::Aborted };
        (self.entry.sent, self.entry.had) = (None, None);
        // Once the destination has forgotten the migration, only this host's journal records how it
        // ended.
        if self.entry.phase != end {
            self.enter(end)?;
        }
        if !left {
            self.registry.clear_migration_if_stopped(&self.id)?;
        }
        let forget = |mut channel| {
            send_request(&mut channel, Request::Done(true), &[])
                .and_then(|()| receive_reply(&mut channel))
        };
        match channel.map(forget) {
            Some(Err(_)) if self.save().is_ok() => Self {
                registry: self.registry.clone(),
                id: self.id.clone(),
                entry: self.entry.clone(),
            }
            .finish_later(),
            _ => self.registry.journal.remove::<Outgoing>(&self.id),
        }
        Ok(end)
    }
}
