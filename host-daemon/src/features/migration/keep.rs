//! `yagura keep`: changes how much of a split VM's memory may be resident.
//!
//! The limit in the VM's record is the one that a restarted daemon applies. The stores have room
//! reserved for that limit throughout: their reservations grow before a lower limit is saved, and
//! shrink after a higher one is.

use std::sync::{Arc, Mutex};

use yagura_api::Job;
use yagura_api::set_keep_request::Keep;
use yagura_config::Size;
use yagura_migration::Progress;
use yagura_migration::pager::{MIN_KEEP_BYTES, Pager, Split};

use super::host::Migrations;
use super::plan::HAS_DUPLICATE;
use super::stores::require_stable_split;
use super::{capacity, reservation};
use crate::host::error::{About, Error};
use crate::host::sync::lock;
use crate::vm::instance::Vm;

const ACTION: &str = "change how much memory it keeps";

/// Locked from the check of the host's room until the new limit is saved, so that no room is given
/// out twice.
static RAISING: Mutex<()> = Mutex::new(());

pub fn start(host: &Migrations, vm: Arc<Vm>, keep: Keep) -> Result<Job, Error> {
    let registry = &host.registry;
    // Otherwise `Jobs::start` names the job that is in the way.
    if !registry.jobs.is_busy(vm.name()) {
        require_stable_split(&vm, ACTION)?;
    }
    let memory = vm.record().spec.memory_bytes();
    let keep_bytes = match keep {
        Keep::KeepBytes(bytes) => bytes,
        Keep::KeepPercent(percent) => (memory as f64 * percent / 100.0) as u64,
    };
    if !(MIN_KEEP_BYTES..=memory).contains(&keep_bytes) {
        return Err(Error::InvalidRequest(format!(
            "{}: the amount to keep must be between {} and the VM's {}",
            vm.name(),
            Size(MIN_KEEP_BYTES),
            Size(memory)
        )));
    }
    let job =
        Job { kind: "keep".into(), vm: vm.name().into(), main_bytes: keep_bytes, ..Job::default() };
    let ours = host.clone();
    registry.jobs.start(job, move |progress| {
        let (pager, split) = require_stable_split(&vm, ACTION)?;
        let change = Change { vm: &vm, pager: &pager, split: &split, keep_bytes, progress };
        if vm.record().has_duplicate {
            return Err(change.refusal(HAS_DUPLICATE));
        }
        if keep_bytes < split.keep_bytes { change.lower() } else { change.raise(&ours) }
    })
}

struct Change<'a> {
    vm: &'a Vm,
    pager: &'a Pager,
    /// As it was before the change.
    split: &'a Split,
    keep_bytes: u64,
    progress: &'a Progress,
}

impl Change<'_> {
    fn refusal(&self, why: impl std::fmt::Display) -> Error {
        let (old, new) = (Size(self.split.keep_bytes), Size(self.keep_bytes));
        Error::Refused(format!(
            "{}: cannot change the limit from {old} to {new}: {why}",
            self.vm.name()
        ))
    }

    fn raise(&self, Migrations { registry, admissions, .. }: &Migrations) -> Result<(), Error> {
        self.progress.phase("checking this host's room");
        let (record, more) = (self.vm.record(), self.keep_bytes - self.split.keep_bytes);
        let guard = lock(&RAISING);
        let _admission = admissions.admit(registry, self.vm.name(), self.keep_bytes)?;
        capacity::check_space(registry, &record, more)?;
        capacity::check_memory(registry, &record, more)?;
        self.commit()?;
        drop(guard);
        self.pager.set_keep(self.keep_bytes);
        self.release_room(self.keep_bytes);
        Ok(())
    }

    fn lower(&self) -> Result<(), Error> {
        self.progress.phase("reserving room in the stores");
        let shares = self.shares(self.keep_bytes).map_err(|why| self.refusal(why))?;
        let evict = || {
            self.reserve(&shares).map_err(|why| self.refusal(why))?;
            self.progress.phase("evicting");
            let lowered = self.pager.lower_keep(self.keep_bytes, self.progress);
            lowered.map_err(|why| self.refusal(why)).and_then(|()| self.commit())
        };
        evict().inspect_err(|_| {
            self.pager.set_keep(self.split.keep_bytes);
            self.release_room(self.split.keep_bytes);
        })
    }

    fn commit(&self) -> Result<(), Error> {
        self.progress.commit().about(self.vm.name())?;
        self.vm.change_record(|record| {
            record.split.iter_mut().for_each(|split| split.keep_bytes = self.keep_bytes)
        })
    }

    /// How many pages each store must reserve for a limit.
    fn shares(&self, keep_bytes: u64) -> Result<Vec<u64>, String> {
        let record = self.vm.record();
        let used = match record.spec.overcommit {
            true => {
                let resident = yagura_guest_ram::allocated_bytes(&record.ram_file);
                resident + self.pager.stats().remote_bytes
            }
            false => record.spec.memory_bytes(),
        };
        let room = self.pager.stores().room().map_err(|error| error.to_string())?;
        let replicas = record.stores().count().min(self.split.replicas as usize);
        reservation::shares(reservation::remote_pages(used, keep_bytes), replicas, &room)
            .map_err(|why| format!("{why}. Keep more, or add a store with `yagura store add`"))
    }

    fn reserve(&self, shares: &[u64]) -> Result<(), String> {
        // A reservation would recreate the space of a VM that has stopped and been deleted.
        let _guard = self.vm.lock_record().map_err(|error| error.to_string())?;
        self.pager.stores().reserve(|place| shares.get(place).copied()).map_err(|it| it.to_string())
    }

    /// Shrinks the stores' reservations to what a limit needs.
    fn release_room(&self, keep_bytes: u64) {
        self.progress.phase("releasing room in the stores");
        if let Err(why) = self.shares(keep_bytes).and_then(|shares| self.reserve(&shares)) {
            self.progress.warn(format!("cannot update the room that the stores reserve: {why}"));
        }
    }
}
