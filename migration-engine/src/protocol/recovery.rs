//! Finishes migrations that were interrupted: by the next daemon, by the keeper, or by the operator.

use std::collections::BTreeSet;

use super::deletion::delete_later;
use super::error::Result;
use super::finalizer::Finalizer;
use super::host::Host;
use super::journal::{Incoming, Journal, OldDisk, Outgoing, PendingDeletes, PendingMigration};
use super::phase::{DestinationPhase, SourcePhase};
use super::verdict;

/// The work that an earlier daemon has left. It must be read before the VMs are, since finding a
/// stopped VM adds deletions that are already under way.
pub struct Unfinished {
    outgoing: Vec<(String, Outgoing)>,
    incoming: Vec<(String, Incoming)>,
    deletes: Vec<(String, PendingDeletes)>,
}

impl Unfinished {
    pub fn read(journal: &impl Journal) -> Self {
        Self { outgoing: journal.all(), incoming: journal.all(), deletes: journal.all() }
    }
}

/// Continues an earlier daemon's work in the background. The host must know its VMs by now.
pub fn recover(host: &impl Host, unfinished: Unfinished) {
    let splits = host.splits();
    for (id, deletes) in unfinished.deletes {
        // The daemon died after it had journaled the deletion, but before the VM gave the pages up.
        let is_listed = |store: &String| !store.is_empty() && deletes.forget.contains(store);
        if splits.iter().any(|it| it.space == deletes.space && it.stores.iter().any(is_listed)) {
            host.journal().remove::<PendingDeletes>(&id);
        } else {
            delete_later(host.stores(), id, deletes);
        }
    }
    for (id, entry) in unfinished.outgoing {
        Finalizer { host, id, entry }.finish_later();
    }
    // An abort that overtakes the start of a hypervisor leaves a VM without an entry.
    let journaled = unfinished.incoming.into_iter().map(|(id, _)| id);
    for id in BTreeSet::from_iter(journaled.chain(host.incoming_ids())) {
        verdict::finish_later(host, &id);
    }
}

/// For the keeper: if the daemon died between pausing a VM and the commit, has `roll_back` give
/// the disks their names back, cancel the hypervisor's migration and resume the VM. The next daemon does
/// the rest.
pub fn roll_back_without_daemon(
    journal: &impl Journal,
    migration: &PendingMigration,
    roll_back: impl FnOnce(&[OldDisk]) -> Result<()>,
) -> Result<()> {
    let PendingMigration::Out(id) = migration else { return Ok(()) };
    let Some(entry @ Outgoing { phase: SourcePhase::Stopped, .. }) = journal.load(id)? else {
        return Ok(());
    };
    roll_back(&entry.old_disks)?;
    journal.save(id, &Outgoing { phase: entry.phase.interrupted(), ..entry })
}

/// Decides a migration by the operator's word in place of the other host's: `keep` this host's copy,
/// or discard it. Returns whether the migration was waiting for that host.
pub fn resolve(host: &impl Host, migration: &PendingMigration, keep: bool) -> Result<bool> {
    match migration {
        PendingMigration::Out(id) => host.exclusively(id, || resolve_outgoing(host, id, keep)),
        PendingMigration::In(id) => {
            let mut was_ready = false;
            let step = |phase: DestinationPhase| {
                was_ready = phase == DestinationPhase::Ready;
                if was_ready { phase.after_verdict(keep) } else { phase }
            };
            verdict::advance(host, id, step, drop).map(|()| was_ready)
        }
    }
}

/// The destination is still told of the outcome if it comes back.
fn resolve_outgoing(host: &impl Host, id: &str, keep: bool) -> Result<bool> {
    let entry = host.journal().load::<Outgoing>(id)?;
    let Some(entry) = entry.filter(|entry| entry.phase == SourcePhase::Committed) else {
        return Ok(false);
    };
    let mut finalizer = Finalizer { host, id: id.into(), entry };
    if keep {
        finalizer.withdraw_commit()?;
    } else {
        finalizer.enter(SourcePhase::Gone)?;
        host.destroy_vm(id)?;
    }
    Ok(true)
}
