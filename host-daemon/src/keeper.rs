//! A small process that outlives the daemon, so that no VM is left waiting for a dead daemon.
//!
//! Once the daemon is gone, the keeper replays each VM's pause journal. It rolls back an uncommitted
//! migration, ends a brief pause, and carries out a deferred reboot once no tool maps the VM's RAM.
//! It also continues the processes that were stopped through guest memory. As soon as a new daemon
//! starts, the keeper leaves all of that to it.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, sleep, timeout_at};
use yagura_migration::protocol::{self, DiskPlace, OldDisk, PendingMigration};
use yagura_vmm::{RunState, VmDir, Vmm};
use yagura_wire::endpoints::STATE_LOCK;

use crate::features::{migration, scheduling};
use crate::host::config::VMS;
use crate::host::error::{About, Error};
use crate::host::state_lock::MAX_KEEPER_TIME;
use crate::host::sync::block_on;
use crate::vm::migration_journal::MigrationJournal;
use crate::vm::pause::Pauses;
use crate::vm::pause_journal::{PauseJournal, Reason};
use crate::vm::qemu::examine;
use crate::vm::record::Record;

/// Starts `command`, which must call [`run_keeper`]. The keeper wakes when the returned child is
/// dropped, which closes its pipe.
pub(crate) fn start(mut command: Command, state_dir: &Path) -> io::Result<Child> {
    use std::os::unix::process::CommandExt;
    command.arg(state_dir).process_group(0);
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
}

/// The keeper's main function.
pub async fn run_keeper(state_dir: &Path) -> io::Result<()> {
    io::copy(&mut io::stdin(), &mut io::sink())?;
    // The dying daemon may hold the lock a moment longer than the pipe.
    let mut refusals = 0;
    while refusals < 20 {
        let lock = File::open(state_dir.join(STATE_LOCK))?;
        if lock.try_lock().is_err() {
            refusals += 1;
        } else if recover_all(state_dir).await? {
            break;
        }
        drop(lock);
        sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

/// Returns whether all VMs are recovered, so that none waits for the daemon any more.
async fn recover_all(state_dir: &Path) -> io::Result<bool> {
    let journal = MigrationJournal::existing(state_dir);
    // The daemon may have failed before it got to this.
    migration::move_pauses_to_their_journal(&state_dir.join(VMS), &journal)
        .map_err(io::Error::other)?;
    let (deadline, mut recoveries) = (Instant::now() + MAX_KEEPER_TIME, JoinSet::new());
    for found in fs::read_dir(state_dir.join(VMS))? {
        let (dir, journal) = (VmDir(found?.path()), journal.clone());
        // A step that fails is not retried.
        recoveries.spawn(async move { recover(&dir, journal, deadline).await.unwrap_or(true) });
    }
    Ok(!recoveries.join_all().await.contains(&false))
}

/// Returns whether the VM is recovered. Nothing that it starts goes on after the deadline.
async fn recover(dir: &VmDir, journal: MigrationJournal, deadline: Instant) -> Result<bool, Error> {
    let (record, entries) = (Record::load(dir)?, PauseJournal::of(dir));
    let is_outgoing = matches!(record.migration, Some(PendingMigration::Out(_)));
    if entries.is_empty() && !is_outgoing && !scheduling::has_held_processes(dir) {
        return Ok(true);
    }
    let Some(process) = examine::find_process(&record, dir)? else { return Ok(true) };
    let connect = process.clone().connect(record.endpoint(), dir);
    let Ok(connected) = timeout_at(deadline, connect).await else { return Ok(false) };
    let (vmm, _events) = connected.about(&record.spec.name)?;
    let pauses = Arc::new(Pauses::new(vmm.clone(), entries));

    if let Some(pending) = record.migration.clone() {
        let (vmm, pauses, name) = (vmm.clone(), pauses.clone(), record.spec.name.clone());
        let roll_back = move |disks: &[OldDisk]| {
            disks
                .iter()
                .try_for_each(|disk| migration::move_old_disk(disk, DiskPlace::Original))?;
            let undo = async {
                vmm.roll_back().await?;
                pauses.resume(Reason::Migration).await
            };
            let awaited = "the rollback of a migration";
            let late = Error::Timeout { vm: name.clone(), timeout: MAX_KEEPER_TIME, awaited };
            Ok(block_on(timeout_at(deadline, undo)).map_err(|_| late)?.about(&name)?)
        };
        let work = move || protocol::roll_back_without_daemon(&journal, &pending, roll_back);
        let _ = spawn_blocking(work).await;
    }
    let rest = async {
        let continued =
            scheduling::continue_held_processes((&record, dir), (&vmm, &*process), &pauses).await;
        let _ = pauses.replay().await;
        continued.unwrap_or(true) & finish_boot(&record, &*vmm, &pauses).await.unwrap_or(true)
    };
    Ok(Instant::now() < deadline && timeout_at(deadline, rest).await.unwrap_or(false))
}

/// Starts a guest that has not started yet, or stops deferring its reboots. Returns false while a
/// tool still maps its RAM.
async fn finish_boot(record: &Record, vmm: &dyn Vmm, pauses: &Pauses) -> yagura_vmm::Result<bool> {
    if !pauses.journal.contains(Reason::Boot) {
        return Ok(true);
    }
    if yagura_guest_ram::has_open_grant(&record.ram_file).unwrap_or(false) {
        return Ok(false);
    }
    if !record.spec.never_reboots() {
        vmm.defer_reboots(false).await?;
        if vmm.state().await? == RunState::ShutDown {
            vmm.finish_deferred_reboot().await?;
        }
    }
    pauses.resume(Reason::Boot).await.map(|()| true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_state_folder_that_is_being_deleted_is_not_created_again() {
        let parent = tempfile::tempdir().unwrap();
        let state_dir = parent.path().join("state");
        fs::create_dir_all(state_dir.join(VMS)).unwrap();
        assert!(recover_all(&state_dir).await.unwrap());
        fs::remove_dir(state_dir.join(VMS)).and_then(|()| fs::remove_dir(&state_dir)).unwrap();

        recover_all(&state_dir).await.unwrap_err();
        assert!(!state_dir.exists());
    }
}
