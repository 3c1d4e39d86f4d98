//! A small process that outlives the daemon, so that no VM is left waiting for a dead daemon.
//!
//! Once the daemon is gone, the keeper waits until no tool maps a VM's RAM, stops deferring its
//! resets, and carries out a deferred one. It resumes a VM that was paused by its watcher or for an
//! uncommitted migration, and continues the processes that were stopped through guest memory. As
//! soon as a new daemon starts, the keeper leaves all of that to it.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use yagura_guest_ram::GuestRam;
use yagura_migration::protocol::phase::SourcePhase;
use yagura_qemu::args::VmDir;
use yagura_qemu::{Error, Process, Qmp};

use crate::error::{About, Context};
use crate::migration::journal::{MigrationJournal, Outgoing};
use crate::record::{PendingMigration, Record};
use crate::sched::{SignalJournal, Step};
use crate::tool_sessions::ResumeMarker;
use crate::watch;

/// Locked by the process that controls the VMs of a state folder.
pub(crate) const STATE_LOCK: &str = "state.lock";
/// The longest that a keeper holds that lock.
pub(crate) const MAX_LOCK_TIME: Duration = Duration::from_secs(3);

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
        } else if timeout(MAX_LOCK_TIME, recover_all(state_dir)).await.unwrap_or(Ok(false))? {
            break;
        }
        drop(lock);
        sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

/// Returns whether all VMs are recovered, so that none waits for the daemon any more.
async fn recover_all(state_dir: &Path) -> io::Result<bool> {
    let mut recoveries = tokio::task::JoinSet::new();
    for found in fs::read_dir(state_dir.join(crate::config::VMS))? {
        let (dir, journal) =
            (VmDir(found?.path()), MigrationJournal::open(state_dir).map_err(io::Error::other)?);
        recoveries.spawn(async move {
            let _ = roll_back(&dir, &journal).await;
            let _ = end_pause(&dir).await;
            // A step that fails is not retried.
            continue_all(&dir).await.unwrap_or(true)
                & finish_deferred_reset(&dir).await.unwrap_or(true)
        });
    }
    Ok(!recoveries.join_all().await.contains(&false))
}

async fn roll_back(dir: &VmDir, journal: &MigrationJournal) -> Result<(), Error> {
    let Ok(record) = Record::load(dir) else { return Ok(()) };
    let Some(PendingMigration::Out(id)) = record.migration.clone() else { return Ok(()) };
    if let Ok(Some(entry @ Outgoing { phase: SourcePhase::Stopped, .. })) = journal.load(&id) {
        let (qmp, _events) = record.monitor(dir).await?;
        qmp.roll_back(entry.resume).await?;
        let _ = journal.save(&id, &Outgoing { phase: entry.phase.interrupted(), ..entry });
    }
    Ok(())
}

async fn end_pause(dir: &VmDir) -> Result<(), Error> {
    let (true, Ok(record)) = (watch::has_paused(dir), Record::load(dir)) else { return Ok(()) };
    let (qmp, _events) = record.monitor(dir).await?;
    watch::end_pause(dir, &qmp).await
}

async fn continue_all(dir: &VmDir) -> Result<bool, crate::Error> {
    if !SignalJournal::exists(dir) {
        return Ok(true);
    }
    let Record { spec, ram_file, .. } = Record::load(dir)?;
    let name = &spec.name;
    let (qmp, _events) = Qmp::connect(&dir.monitor()).await.about(name)?;
    let ram = GuestRam::open(&ram_file, qmp.ram_regions().await.about(name)?).about(name)?;
    let Some(qemu) = Process::find(dir).at(&dir.0)? else { return Ok(true) };
    let ram = Arc::new(ram);
    let mut journal = SignalJournal::reopen(name, dir, &ram, (&qmp, &qemu)).await?;
    loop {
        match journal.undo(&qmp, &ram.with_hotplugged()).await? {
            Step::Sent => sleep(Duration::from_millis(10)).await,
            step => return Ok(step == Step::Done),
        }
    }
}

async fn finish_deferred_reset(dir: &VmDir) -> Result<bool, Error> {
    let marker = ResumeMarker::new(dir);
    let (true, Ok(record)) = (marker.exists(), Record::load(dir)) else { return Ok(true) };
    if yagura_guest_ram::has_open_grant(&record.ram_file).unwrap_or(false) {
        return Ok(false);
    }
    let (qmp, _events) = record.monitor(dir).await?;
    if !record.spec.never_reboots() {
        qmp.defer_reboots(false).await?;
        if qmp.status().await? == "shutdown" {
            qmp.reset().await?;
        }
    }
    if qmp.status().await? == "prelaunch" {
        qmp.run("cont").await?;
    }
    marker.clear();
    Ok(true)
}
