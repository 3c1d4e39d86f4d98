//! A small process that outlives the daemon, so that no VM is left waiting for a dead one.
//!
//! Once the daemon is gone, it waits for each VM's loans to come back, lets reboots happen again,
//! and carries out one that was being held. It resumes a VM that was stopped for a migration that is
//! not committed, or by its watcher, and continues the processes that were stopped through guest memory.
//! It leaves all that to a new daemon as soon as there is one.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use yagura_guest_ram::GuestRam;
use yagura_migration::switchover::Departure;
use yagura_qemu::args::VmDir;
use yagura_qemu::{Error, Process, Qmp};

use crate::error::{About, Context};
use crate::loans::Hold;
use crate::moves::ledger::{Ledger, Outgoing};
use crate::record::{Moving, Record};
use crate::sched::{Journal, Step};
use crate::watch;

/// Locked by whoever may talk to the VMs of a state folder.
pub(crate) const STATE_LOCK: &str = "state.lock";
/// The longest that a keeper holds that lock.
pub(crate) const TURN: Duration = Duration::from_secs(3);

/// Starts `command`, which must call [`keep`]. It wakes when the child, and its pipe, is dropped.
pub(crate) fn start(mut command: Command, state_dir: &Path) -> io::Result<Child> {
    use std::os::unix::process::CommandExt;
    command.arg(state_dir).process_group(0);
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
}

/// The keeper's whole life.
pub async fn keep(state_dir: &Path) -> io::Result<()> {
    io::copy(&mut io::stdin(), &mut io::sink())?;
    // The dying daemon may hold the lock a moment longer than the pipe.
    let mut refusals = 0;
    while refusals < 20 {
        let lock = File::open(state_dir.join(STATE_LOCK))?;
        if lock.try_lock().is_err() {
            refusals += 1;
        } else if timeout(TURN, free_all(state_dir)).await.unwrap_or(Ok(false))? {
            break;
        }
        drop(lock);
        sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

/// Returns whether no VM is held any more.
async fn free_all(state_dir: &Path) -> io::Result<bool> {
    let mut freeing = tokio::task::JoinSet::new();
    for found in fs::read_dir(state_dir.join(crate::config::VMS))? {
        let (dir, ledger) =
            (VmDir(found?.path()), Ledger::open(state_dir).map_err(io::Error::other)?);
        freeing.spawn(async move {
            let _ = roll_back(&dir, &ledger).await;
            let _ = end_pause(&dir).await;
            // What fails is given up.
            continue_all(&dir).await.unwrap_or(true) & free(&dir).await.unwrap_or(true)
        });
    }
    Ok(!freeing.join_all().await.contains(&false))
}

async fn roll_back(dir: &VmDir, ledger: &Ledger) -> Result<(), Error> {
    let Ok(record) = Record::load(dir) else { return Ok(()) };
    let Some(Moving::Out(id)) = record.moving.clone() else { return Ok(()) };
    if let Ok(Some(note @ Outgoing { phase: Departure::Stopped, .. })) = ledger.load(&id) {
        let (qmp, _events) = record.monitor(dir).await?;
        qmp.roll_back(note.resume).await?;
        let _ = ledger.save(&id, &Outgoing { phase: note.phase.interrupted(), ..note });
    }
    Ok(())
}

async fn end_pause(dir: &VmDir) -> Result<(), Error> {
    let (true, Ok(record)) = (watch::has_paused(dir), Record::load(dir)) else { return Ok(()) };
    let (qmp, _events) = record.monitor(dir).await?;
    watch::end_pause(dir, &qmp).await
}

async fn continue_all(dir: &VmDir) -> Result<bool, crate::Error> {
    if !Journal::exists(dir) {
        return Ok(true);
    }
    let Record { spec, ram_file, .. } = Record::load(dir)?;
    let name = &spec.name;
    let (qmp, _events) = Qmp::connect(&dir.monitor()).await.about(name)?;
    let ram = GuestRam::open(&ram_file, qmp.ram_regions().await.about(name)?).about(name)?;
    let Some(qemu) = Process::find(dir).at(&dir.0)? else { return Ok(true) };
    let ram = Arc::new(ram);
    let mut journal = Journal::reopen(name, dir, &ram, (&qmp, &qemu)).await?;
    loop {
        match journal.undo(&qmp, &ram.with_hotplugged()).await? {
            Step::Sent => sleep(Duration::from_millis(10)).await,
            step => return Ok(step == Step::Done),
        }
    }
}

async fn free(dir: &VmDir) -> Result<bool, Error> {
    let hold = Hold::new(dir);
    let (true, Ok(record)) = (hold.is_noted(), Record::load(dir)) else { return Ok(true) };
    if yagura_guest_ram::is_lent(&record.ram_file).unwrap_or(false) {
        return Ok(false);
    }
    let (qmp, _events) = record.monitor(dir).await?;
    if !record.spec.never_reboots() {
        qmp.hold_reboots(false).await?;
        if qmp.status().await? == "shutdown" {
            qmp.reset().await?;
        }
    }
    if qmp.status().await? == "prelaunch" {
        qmp.run("cont").await?;
    }
    hold.clear();
    Ok(true)
}
