//! Holds processes with no agent: keeps those that the scheduler names stopped, and no others.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};
use yagura_introspect::{GuestOs, Letter};
use yagura_wire::hold::LEASE;

use super::journal::{Journal, Step};
use crate::error::{About, Error};
use crate::vm::Vm;
use crate::{lock, sight};

/// Some dozens of signals take a pause each, so a guest must not be able to call for any number.
const MOST_HELD: usize = 1024;

/// Of one boot.
#[derive(Clone)]
pub struct Order {
    pub os: Arc<dyn GuestOs>,
    pub resets: u64,
    /// Pids, with their starts.
    pub processes: BTreeSet<(u32, u64)>,
    pub given: Instant,
}

struct State {
    journal: Journal,
    /// The boot that the journal is about.
    resets: u64,
}

pub struct Signals {
    state: tokio::sync::Mutex<State>,
    order: Mutex<Option<Order>>,
    changed: Notify,
    suspensions: AtomicUsize,
    problem: Mutex<Option<String>>,
}

/// The one right to pause the VM.
pub struct Turn<'a>(tokio::sync::MutexGuard<'a, State>);

impl Turn<'_> {
    /// QEMU takes one connection to it.
    pub fn bell(&mut self) -> &mut yagura_qemu::Bell {
        &mut self.0.journal.bell
    }
}

/// While it lives, nothing is held and the VM is not paused for it.
pub struct Suspension(Arc<Vm>);

impl Drop for Suspension {
    fn drop(&mut self) {
        self.0.signals.suspensions.fetch_sub(1, SeqCst);
        self.0.signals.wake();
    }
}

impl Signals {
    pub fn new(journal: Journal) -> Self {
        let (order, changed, suspensions, problem) = Default::default();
        Self { state: State { journal, resets: 0 }.into(), order, changed, suspensions, problem }
    }

    pub fn order(&self, order: Order) {
        *lock(&self.order) = Some(order);
        self.wake();
    }

    pub fn wake(&self) {
        self.changed.notify_one();
    }

    /// Until this is dropped, no pause of the VM is ours.
    pub async fn between_pauses(&self) -> Turn<'_> {
        Turn(self.state.lock().await)
    }

    /// Why what is ordered is not held.
    pub fn problem(&self, vm: &Vm) -> Option<String> {
        let moving =
            self.is_suspended(vm).then(|| format!("{}: nothing is held while it moves", vm.name()));
        moving.or(lock(&self.problem).clone())
    }

    pub fn is_suspended(&self, vm: &Vm) -> bool {
        self.suspensions.load(SeqCst) > 0 || vm.record().moving.is_some()
    }

    /// Lets everything go, for a migration: the other host knows nothing of it.
    pub async fn suspend(vm: &Arc<Vm>) -> Result<Suspension, Error> {
        if vm.is_signalled() {
            vm.holds.log_interruptions(vm, "nothing is held through memory during a migration");
        }
        vm.signals.suspensions.fetch_add(1, SeqCst);
        let suspension = Suspension(vm.clone());
        vm.signals.settle(vm).await.map(|()| suspension)
    }

    /// Carries out orders for as long as the VM lives.
    pub async fn tend(&self, vm: &Vm) {
        loop {
            let settled = self.settle(vm).await;
            let is_idle = settled.is_ok() && self.state.lock().await.journal.is_empty();
            let patience = if is_idle { Duration::MAX } else { LEASE / 5 };
            let _ = timeout(patience, self.changed.notified()).await;
        }
    }

    /// Returns once the guest has had every signal that the last order calls for.
    pub async fn settle(&self, vm: &Vm) -> Result<(), Error> {
        let (mut since, mut insists) = (Instant::now(), true);
        let outcome = loop {
            match self.step(vm, insists).await {
                Ok(Step::Sent) => (since, insists) = (Instant::now(), false),
                Ok(Step::Waiting) if since.elapsed() < 2 * LEASE => {}
                Ok(Step::Waiting) => break Err(Error::Deaf(vm.name().into())),
                done => break done.map(drop),
            }
            sleep(Duration::from_millis(1) + since.elapsed().min(LEASE) / 16).await;
        };
        *lock(&self.problem) = outcome.as_ref().err().map(Error::to_string);
        outcome
    }

    /// If it `insists`, one that the guest has continued is stopped again. Doing so every time would
    /// let a guest keep us busy.
    async fn step(&self, vm: &Vm, insists: bool) -> Result<Step, Error> {
        let State { journal, resets } = &mut *self.state.lock().await;
        let ram = &vm.ram.with_hotplugged();
        journal.resume(&vm.qmp, ram).await?;
        if std::mem::replace(resets, vm.resets()) != *resets {
            journal.void(ram)?;
        }
        let is_in_force = |order: &Order| {
            order.resets == *resets && order.given.elapsed() < LEASE && !order.processes.is_empty()
        };
        let order = lock(&self.order).clone().filter(is_in_force);
        let Some(order) = order.filter(|_| !self.is_suspended(vm)) else {
            return journal.undo(&vm.qmp, ram).await;
        };
        if order.processes.len() > MOST_HELD {
            journal.undo(&vm.qmp, ram).await?;
            return Err(Error::TooManyHeld(vm.name().into(), MOST_HELD));
        }
        let mailbox = order.os.mailbox().about(vm.name())?;
        if journal.is_about_another(mailbox) {
            journal.void(ram)?;
        }
        if !journal.is_read(ram, mailbox).await? {
            return Ok(Step::Waiting);
        }

        let ours: BTreeSet<_> = journal.stopped().iter().map(|to| (to.pid, to.start_ns)).collect();
        let found =
            block_in_place(|| order.os.addressees(&(&ours | &order.processes), sight::deadline()));
        if found.is_err() {
            journal.undo(&vm.qmp, ram).await?;
        }
        let (mut stopped, mut letters) = (Vec::new(), Vec::new());
        for (to, is_stopped) in found.about(vm.name())? {
            let id = (to.pid, to.start_ns);
            stopped.extend(ours.contains(&id).then_some(to));
            match order.processes.contains(&id) {
                // One that its own user has stopped is theirs to continue.
                true if is_stopped || !insists && ours.contains(&id) => {}
                true => letters.push((to, Letter::Stop)),
                false => letters.push((to, Letter::Continue)),
            }
        }
        journal.send((&vm.qmp, ram), mailbox, stopped, &letters).await
    }
}
