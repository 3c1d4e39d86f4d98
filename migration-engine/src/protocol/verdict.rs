//! Applies the outcome of an incoming migration on the destination: runs its copy, or discards it.

use yagura_config::atomic::Durability;

use super::background::retry;
use super::error::Result;
use super::host::{Host, MigratingVm, ResumeError};
use super::journal::{Incoming, Journal, JournalEntry};
use super::phase::{DestinationPhase, DestinationState};

/// After an error, a lost connection or a crash: takes, in the background, every step that does not
/// need the source's verdict.
pub(super) fn finish_later(host: &impl Host, id: &str) {
    let id = id.to_owned();
    host.spawn(move |host| {
        retry(host, "finish an incoming migration", || {
            advance(host, &id, DestinationPhase::interrupted, drop)
        })
    });
}

/// Journals the phase that `step` returns, and brings the VM into line with it. `answer` is called
/// as soon as the state of this host's copy is certain.
pub(super) fn advance(
    host: &impl Host,
    id: &str,
    step: impl FnOnce(DestinationPhase) -> DestinationPhase,
    answer: impl FnOnce(DestinationState),
) -> Result<()> {
    host.exclusively(id, || {
        // After a reboot, an undecided entry may hide a later one that was never synced.
        let is_reliable = |entry: &Incoming| {
            !entry.files.is_empty()
                || entry.boot == host.boot_id()
                || entry.phase.state() != DestinationState::Unknown
        };
        match host.journal().load::<Incoming>(id)?.filter(is_reliable) {
            Some(entry) => enter_phase(host, id, &entry, step(entry.phase), answer),
            None => {
                // The migration may have been dropped while its hypervisor was still starting.
                host.destroy_vm(id)?;
                // An unreliable entry says no more than none, and the source may never ask again.
                host.journal().remove::<Incoming>(id);
                answer(DestinationState::Unknown);
                Ok(())
            }
        }
    })
}

fn enter_phase(
    host: &impl Host,
    id: &str,
    entry: &Incoming,
    mut phase: DestinationPhase,
    answer: impl FnOnce(DestinationState),
) -> Result<()> {
    let vm = if phase == DestinationPhase::Dropped { None } else { host.migrating_vm(id)? };
    if vm.is_none() {
        phase = entry.phase.after_qemu_exit();
    }
    let save = |phase| host.journal().save(id, &Incoming { phase, ..entry.clone() });
    // The source cannot have committed before the destination was ready, so it may never ask. A
    // `Dropped` entry would then stay for good after a crash.
    let is_awaited = entry.phase != DestinationPhase::Receiving;
    // A write that has failed may be readable and yet not be synced. A reboot must not undo a phase
    // that the source has been told of, or under which the disks have been written.
    let must_sync = Incoming { phase, ..entry.clone() }.durability() == Durability::Host;
    if (phase != entry.phase || must_sync) && is_awaited {
        vm.as_ref().map_or_else(|| save(phase), |vm| vm.unless_stopped(|| save(phase)))?;
    }

    let paused = vm.as_ref().filter(|vm| vm.has_recorded_pause());
    let resumed = paused.filter(|_| phase == DestinationPhase::Running).map(MigratingVm::resume);
    let was_resumed = resumed.is_some();
    match resumed {
        // The guest has not run, so the source's copy is still valid.
        Some(Err(ResumeError::Refused(error))) if entry.phase != DestinationPhase::Running => {
            tracing::error!(%error, "cannot resume an incoming VM, so this host's copy is discarded");
            phase = DestinationPhase::Dropped;
            save(phase)?;
        }
        resumed => resumed.unwrap_or(Ok(()))?,
    }

    if phase == DestinationPhase::Dropped {
        host.destroy_vm(id)?;
        host.discard_files(id, &entry.files, is_awaited)?;
        if !is_awaited {
            host.journal().remove::<Incoming>(id);
        }
    }
    answer(phase.state());
    if phase != DestinationPhase::Running {
        return Ok(());
    }
    host.define_vm(id)?;
    host.keep_files(id, &entry.files)?;
    match vm {
        Some(vm) => vm.finish_incoming(entry.epoch, was_resumed),
        None => host.clear_migration_if_stopped(id),
    }
}
