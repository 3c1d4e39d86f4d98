//! Holds processes without a proxy, by signals sent through guest memory. Exactly the processes
//! that the scheduler names are kept stopped.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use tokio::sync::Notify;
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};
use yagura_introspect::{GuestOs, Signal};
use yagura_wire::hold::LEASE;

use super::journal::{SignalJournal, Step};
use crate::host::error::{About, Error};
use crate::host::sync::lock;
use crate::vm::events::{Intent, Subscriber, VmEvent};
use crate::vm::introspector;
use crate::vm::machine::Machine;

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
    machine: Arc<Machine>,
    state: tokio::sync::Mutex<State>,
    request: Mutex<Option<HoldRequest>>,
    changed: Notify,

    problem: Mutex<Option<String>>,
}

impl Signals {
    pub async fn open(machine: Arc<Machine>) -> Result<Self, Error> {
        let Machine { dir, ram, vmm, process, pauses, .. } = &*machine;
        let journal =
            SignalJournal::open(machine.name(), dir, ram, (vmm, &**process), &pauses.journal)
                .await?;
        let (request, changed, problem) = Default::default();
        Ok(Self { machine, state: State { journal, resets: 0 }.into(), request, changed, problem })
    }

    pub fn request(&self, request: HoldRequest) {
        *lock(&self.request) = Some(request);
        self.wake();
    }

    fn wake(&self) {
        self.changed.notify_one();
    }

    /// Why the requested processes are not held.
    pub fn problem(&self) -> Option<String> {
        let vm = &self.machine;
        let migration = vm.is_migrating().then(|| {
            format!(
                "{}: no process is held while the VM is migrating. Try again after the migration",
                vm.name()
            )
        });
        migration.or(lock(&self.problem).clone())
    }

    /// Applies hold requests for as long as the VM lives.
    pub async fn run(&self) {
        loop {
            let applied = self.apply().await;
            let is_idle = applied.is_ok() && self.state.lock().await.journal.is_empty();
            let time_limit = if is_idle { Duration::MAX } else { LEASE / 5 };
            let _ = timeout(time_limit, self.changed.notified()).await;
        }
    }

    /// Returns once the guest has received every signal that the last request needs.
    pub async fn apply(&self) -> Result<(), Error> {
        let vm = &self.machine;
        let (mut since, mut stop_again) = (Instant::now(), true);
        let outcome = loop {
            match self.step(stop_again).await {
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
    async fn step(&self, stop_again: bool) -> Result<Step, Error> {
        let vm = &self.machine;
        let guard = &mut vm.pauses.lock().await;
        let State { journal, resets } = &mut *self.state.lock().await;
        let ram = &vm.ram.with_hotplugged();
        guard.resume().await.about(vm.name())?;
        if std::mem::replace(resets, vm.resets()) != *resets {
            journal.clear(ram)?;
        }
        let is_in_force = |request: &HoldRequest| {
            request.resets == *resets
                && request.issued.elapsed() < LEASE
                && !request.processes.is_empty()
        };
        let request = lock(&self.request).clone().filter(is_in_force);
        let Some(request) = request.filter(|_| !vm.is_migrating()) else {
            return journal.undo(guard, ram).await;
        };
        if request.processes.len() > MAX_HELD {
            journal.undo(guard, ram).await?;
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
                .find_targets(&(&ours | &request.processes), introspector::deadline())
        });
        if found.is_err() {
            journal.undo(guard, ram).await?;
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
        journal.send((guard, ram), mailbox, stopped, &signals).await
    }
}

#[async_trait]
impl Subscriber for Signals {
    fn notify(&self, event: VmEvent) {
        if matches!(event, VmEvent::Reset | VmEvent::MigrationAttemptEnded) {
            self.wake();
        }
    }

    /// Continues all held processes before a migration, since the destination does not get the
    /// signal journal.
    async fn prepare(&self, intent: Intent) -> Result<(), Error> {
        if intent == Intent::Migrate { self.apply().await } else { Ok(()) }
    }
}
