//! What must hold after every step, and once all faults have healed.

use super::disk::File;
use super::jobs::SENDING_EPOCH;
use super::world::{DESTINATION, LocalDisk, Machine, PAGES, SOURCE, Space, World};
use crate::protocol::Incoming;
use crate::protocol::phase::SourcePhase;

/// The error says which invariant is violated.
pub type Checked<T = ()> = Result<T, &'static str>;

pub fn ensure(condition: bool, violation: &'static str) -> Checked {
    if condition { Ok(()) } else { Err(violation) }
}

pub fn check_step(w: &World) -> Checked {
    let (history, runs) = (&w.history, w.hosts.each_ref().map(Machine::is_running));
    if !history.operator_was_wrong {
        ensure(runs != [true; 2], "both copies run")?;
        ensure(
            !(runs[SOURCE] && history.destination_has_run),
            "the source's copy runs after the destination's has",
        )?;
    }
    let is_committed = history.source_phase.is_some_and(|phase| !phase.owns_vm());
    ensure(!(runs[SOURCE] && is_committed), "the source's copy runs after its commit")?;
    ensure(!history.paused_by_user || runs == [false; 2], "a VM that its user paused runs")?;
    if let Some((last, earlier)) = history.epochs.split_last() {
        ensure(!earlier.contains(last), "an epoch is used twice")?;
    }
    for host in [SOURCE, DESTINATION] {
        if runs[host] || may_yet_run(w, host) {
            check_pages(w, host)?;
        }
    }
    if history.has_local_disk && !history.operator_was_wrong {
        let is_current = |disk: Option<LocalDisk>| {
            disk.is_some_and(|disk| disk.contents == history.latest_on_disk)
        };
        let mut all = w.hosts.iter().flat_map(|host| [host.disk, host.old_disk]);
        ensure(all.any(is_current), "no host has the current disk")?;
        let can_boot_old_disk = history.destination_has_run && w.hosts[SOURCE].disk.is_some();
        ensure(!can_boot_old_disk, "the old disk is in place after the destination has run")?;
        let is_stale = |host: usize| runs[host] && !is_current(w.hosts[host].disk);
        ensure(!is_stale(SOURCE) && !is_stale(DESTINATION), "a copy runs on an outdated disk")?;
    }
    Ok(())
}

/// Only the host that owns the VM has an image at the disk's path, even if the VM has stopped.
fn check_disks(w: &World) -> Checked {
    let [source, destination] = &w.hosts;
    match destination.disk {
        _ if !w.history.has_local_disk || w.history.operator_was_wrong => Ok(()),
        None => {
            ensure(source.disk.is_some(), "the source's disk was retired although the VM stayed")
        }
        Some(disk) => {
            ensure(w.destination_owns_vm() && !disk.is_provisional, "a copy of the disk is left")?;
            ensure(
                source.disk.is_none() && source.old_disk.is_some(),
                "the old disk can still be used",
            )
        }
    }
}

fn may_yet_run(w: &World, host: usize) -> bool {
    let phase = w.history.source_phase;
    w.hosts[host].qemu.is_some()
        && match host {
            SOURCE => !w.destination_owns_vm(),
            _ => w.destination_owns_vm() || phase == Some(SourcePhase::Committed),
        }
}

fn check_pages(w: &World, host: usize) -> Checked {
    ensure(
        (0..PAGES).all(|page| w.read(host, page) == Some(w.history.latest[host][page])),
        ["the source's copy has lost a page", "the destination's copy has lost a page"][host],
    )
}

/// Returns the outcome.
pub fn check_end(w: &World) -> Checked<&'static str> {
    let is_left = |file: &File| {
        file.exists() && !(w.history.last_write_failed && file.read::<Incoming>().is_some())
    };
    for host in &w.hosts {
        ensure(!host.journal.iter().any(is_left), "a journal entry is left")?;
        ensure(host.migration().is_none(), "a VM's record still names the migration")?;
    }
    let outcome = match w.hosts.each_ref().map(|host| host.qemu.is_some()) {
        [true, true] => {
            ensure(w.history.operator_was_wrong, "two copies are left")?;
            ensure(!w.hosts[SOURCE].is_running(), "the duplicate was not paused")?;
            check_pages(w, SOURCE).and(check_survivor(w, DESTINATION))?;
            "the duplicate is paused"
        }
        [true, false] => check_survivor(w, SOURCE).map(|()| "the VM stayed")?,
        [false, true] => check_survivor(w, DESTINATION).map(|()| "the VM moved")?,
        [false, false] => {
            let owner = if w.destination_owns_vm() { DESTINATION } else { SOURCE };
            ensure(w.history.destroyed_by_fault[owner], "the protocol destroyed the VM")?;
            "a fault destroyed the VM"
        }
    };
    check_disks(w)?;
    let has_leaked = w.spaces.iter().any(|space| is_leaked(w, space));
    ensure(!has_leaked || may_keep_pages(w), "pages have leaked")?;
    Ok(outcome)
}

fn check_survivor(w: &World, host: usize) -> Checked {
    let machine = &w.hosts[host];
    let (qemu, record) = machine.qemu.as_ref().zip(machine.record.as_ref()).ok_or("no record")?;
    ensure(qemu.is_running != w.history.paused_by_user, "the VM is left paused")?;
    ensure(
        !qemu.is_migrating && qemu.mirror.is_none() && !record.has_recorded_pause,
        "the VM is left migrating",
    )?;
    ensure(qemu.is_evicting == record.split.is_some(), "eviction is left suspended")?;
    ensure(machine.is_defined, "the VM is left without a definition")?;
    check_pages(w, host)
}

/// The protocol keeps pages if it cannot tell whose they are, and deletes them even if it cannot
/// journal that, in which case a crash ends the deletion.
fn may_keep_pages(w: &World) -> bool {
    let is_ownerless = w.hosts.iter().all(|host| host.qemu.is_none());
    let had_duplicate =
        w.history.operator_was_wrong && w.history.source_went_on && w.destination_owns_vm();
    w.history.outcome_was_lost && is_ownerless || had_duplicate || w.history.deletion_was_lost
}

fn is_leaked(w: &World, space: &Space) -> bool {
    let uses = |host: usize| {
        let split = w.hosts[host].split();
        split.is_some_and(|it| it.space == space.name && it.stores.contains(&space.store))
    };
    let has_sent_pages = space.pages.iter().any(|(key, _)| key.epoch == SENDING_EPOCH);
    let was_sent = has_sent_pages && w.history.source_phase.is_some();
    !uses(DESTINATION) && (!uses(SOURCE) || was_sent)
}
