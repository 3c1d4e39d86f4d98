//! Holds processes without a proxy, by signals sent through guest memory. Exactly the processes
//! that the scheduler names are kept stopped.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};
use yagura_introspect::{GuestOs, Signal};
use yagura_wire::hold::LEASE;

use super::journal::{SignalJournal, Step};
use crate::error::{About, Error};
use crate::vm::Vm;
use crate::{introspection, lock};

/// The VM is paused once for every few dozen signals, so a guest must not be able to demand an
/// unlimited number.
const MAX_HELD: usize = 1024;

/// The processes to hold, valid for one boot of the guest.
#[derive(Clone)]
pub struct HoldRequest {
    pub os: Arc<dyn GuestOs>,
    pub resets: u64,
    /// Pids, with their start times.
    pub processes: BTreeSet<(u32, u64)>,
    pub issued: Instant,
}

struct State {
    journal: SignalJournal,
    /// The VM's reset count, which identifies the boot that the journal is for.
    resets: u64,
}

pub struct Signals {
    state: tokio::sync::Mutex<State>,
    request: Mutex<Option<HoldRequest>>,
    changed: Notify,
    suspensions: AtomicUsize,
    problem: Mutex<Option<String>>,
}

/// The exclusive right to pause the VM.
pub struct PauseGuard<'a>(tokio::sync::MutexGuard<'a, State>);

impl PauseGuard<'_> {
    /// The doorbell is behind this lock because QEMU accepts only one connection to it.
    pub fn doorbell(&mut self) -> &mut yagura_qemu::QtestClient {
        &mut self.0.journal.doorbell
    }
}

/// While this guard lives, no process is held, and the VM is not paused to send signals.
pub struct Suspension(Arc<Vm>);

impl Drop for Suspension {
    fn drop(&mut self) {
        self.0.signals.suspensions.fetch_sub(1, SeqCst);
        self.0.signals.wake();
    }
}

impl Signals {
    pub fn new(journal: SignalJournal) -> Self {
        let (request, changed, suspensions, problem) = Default::default();
        Self { state: State { journal, resets: 0 }.into(), request, changed, suspensions, problem }
    }

    pub fn request(&self, request: HoldRequest) {
        *lock(&self.request) = Some(request);
        self.wake();
    }

    pub fn wake(&self) {
        self.changed.notify_one();
    }

    /// While the guard lives, no other part of the daemon pauses the VM to send signals or to check
    /// it.
    pub async fn lock_pauses(&self) -> PauseGuard<'_> {
        PauseGuard(self.state.lock().await)
    }

    /// Why the requested processes are not held.
    pub fn problem(&self, vm: &Vm) -> Option<String> {
        let migration = self
            .is_suspended(vm)
            .then(|| format!("{}: no process is held while the VM is migrating", vm.name()));
        migration.or(lock(&self.problem).clone())
    }

    pub fn is_suspended(&self, vm: &Vm) -> bool {
        self.suspensions.load(SeqCst) > 0 || vm.record().migration.is_some()
    }

    /// Continues all held processes before a migration, since the destination does not get the
    /// signal journal.
    pub async fn suspend(vm: &Arc<Vm>) -> Result<Suspension, Error> {
        if vm.holds_through_memory() {
            vm.holds.log_interruptions(vm, "nothing is held through memory during a migration");
        }
        vm.signals.suspensions.fetch_add(1, SeqCst);
        let suspension = Suspension(vm.clone());
        vm.signals.apply(vm).await.map(|()| suspension)
    }

    /// Applies hold requests for as long as the VM lives.
    pub async fn run(&self, vm: &Vm) {
        loop {
            let applied = self.apply(vm).await;
            let is_idle = applied.is_ok() && self.state.lock().await.journal.is_empty();
            let time_limit = if is_idle { Duration::MAX } else { LEASE / 5 };
            let _ = timeout(time_limit, self.changed.notified()).await;
        }
    }

    /// Returns once the guest has received every signal that the last request needs.
    pub async fn apply(&self, vm: &Vm) -> Result<(), Error> {
        let (mut since, mut stop_again) = (Instant::now(), true);
        let outcome = loop {
            match self.step(vm, stop_again).await {
                Ok(Step::Sent) => (since, stop_again) = (Instant::now(), false),
                Ok(Step::Waiting) if since.elapsed() < 2 * LEASE => {}
                Ok(Step::Waiting) => break Err(Error::SignalsIgnored(vm.name().into())),
                done => break done.map(drop),
            }
            sleep(Duration::from_millis(1) + since.elapsed().min(LEASE) / 16).await;
        };
        *lock(&self.problem) = outcome.as_ref().err().map(Error::to_string);
        outcome
    }

    /// With `stop_again`, a process that the guest has continued is stopped again. Doing so on
    /// every step would let a guest keep the daemon busy.
    async fn step(&self, vm: &Vm, stop_again: bool) -> Result<Step, Error> {
        let State { journal, resets } = &mut *self.state.lock().await;
        let ram = &vm.ram.with_hotplugged();
        journal.resume(&vm.qmp, ram).await?;
        if std::mem::replace(resets, vm.resets()) != *resets {
            journal.clear(ram)?;
        }
        let is_in_force = |request: &HoldRequest| {
            request.resets == *resets
                && request.issued.elapsed() < LEASE
                && !request.processes.is_empty()
        };
        let request = lock(&self.request).clone().filter(is_in_force);
        let Some(request) = request.filter(|_| !self.is_suspended(vm)) else {
            return journal.undo(&vm.qmp, ram).await;
        };
        if request.processes.len() > MAX_HELD {
            journal.undo(&vm.qmp, ram).await?;
            return Err(Error::TooManyHeld(vm.name().into(), MAX_HELD));
        }
        let mailbox =
            request.os.process_control().and_then(|control| control.mailbox()).about(vm.name())?;
        if journal.is_for_another_boot(mailbox) {
            journal.clear(ram)?;
        }
        if !journal.is_read(ram, mailbox).await? {
            return Ok(Step::Waiting);
        }

        let ours: BTreeSet<_> =
            journal.stopped().iter().map(|task| (task.pid, task.start_ns)).collect();
        let found = block_in_place(|| {
            request
                .os
                .process_control()?
                .find_targets(&(&ours | &request.processes), introspection::deadline())
        });
        if found.is_err() {
            journal.undo(&vm.qmp, ram).await?;
        }
        let (mut stopped, mut signals) = (Vec::new(), Vec::new());
        for (task, is_stopped) in found.about(vm.name())? {
            let id = (task.pid, task.start_ns);
            stopped.extend(ours.contains(&id).then_some(task));
            match request.processes.contains(&id) {
                // A process that its own user has stopped is left for that user to continue.
                true if is_stopped || !stop_again && ours.contains(&id) => {}
                true => signals.push((task, Signal::Stop)),
                false => signals.push((task, Signal::Continue)),
            }
        }
        journal.send((&vm.qmp, ram), mailbox, stopped, &signals).await
    }
}
