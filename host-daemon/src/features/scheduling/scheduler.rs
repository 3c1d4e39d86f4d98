//! Runs the scheduler's loop on a thread of its own, and keeps it supplied with VMs.
//!
//! With no policy and nothing held, the thread sleeps and no guest is read.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::sync::{oneshot, watch};
use tokio::task::block_in_place;
use tokio::time::sleep;
use yagura_config::atomic::Durability;
use yagura_scheduler::{Engine, Policy};
use yagura_wire::backoff::Backoff;

use super::guest::ScheduledVm;
use crate::features::scheduling::holds::Holds;
use crate::features::scheduling::signals::Signals;
use crate::host::commands::MeterCommand;
use crate::host::error::Error;
use crate::host::stored;
use crate::host::sync::lock;
use crate::vm::events::Subscriber;
use crate::vm::feature::Feature;
use crate::vm::instance::Vm;
use crate::vm::machine::Machine;

const FILE: &str = "sched.json";
const FORMAT: u32 = 1;
/// How long CPU accounting keeps running after a manual hold, in case another follows.
pub(super) const LINGER: Duration = Duration::from_secs(15);

/// A policy as it was applied.
#[derive(Clone, Deserialize, Serialize)]
pub struct Applied {
    pub path: PathBuf,
    pub contents: String,
    pub dry_run: bool,
}

impl Applied {
    pub fn parse(&self) -> Result<Policy, Error> {
        Ok(Policy::parse(&self.path, self.contents.as_bytes())?)
    }
}

/// The state that the scheduler's thread owns.
#[derive(Default)]
pub(super) struct Loop {
    pub engine: Engine,
    pub applied: Option<Applied>,
    /// Why the last policy was dropped.
    pub failure: Option<String>,
    pub wanted_until: Option<Instant>,
    pub quanta: u64,
    pub late_quanta: u64,
}

type Task = Box<dyn FnOnce(&mut Loop) + Send>;

pub struct Scheduler {
    tasks: mpsc::Sender<Task>,
    pub(super) active: watch::Receiver<bool>,
    pub(super) file: PathBuf,
    meter: MeterCommand,
    /// Why VMs cannot be read.
    pub(super) unreadable: Mutex<BTreeMap<String, String>>,
}

impl Loop {
    fn run(mut self, tasks: &mpsc::Receiver<Task>, active: &watch::Sender<bool>, file: &Path) {
        // Raise the priority so that busy vCPUs do not delay the loop. This only works for root.
        let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), -20);
        // When the last tick was due, so that delays do not add up.
        let (mut last, mut was_active) = (None::<Instant>, false);
        // A task can shorten the interval, which does not make the next tick late.
        let mut has_timed_out = false;
        loop {
            let now = Instant::now();
            let is_active =
                self.engine.is_active() || self.wanted_until.is_some_and(|until| now < until);
            if is_active != std::mem::replace(&mut was_active, is_active) {
                active.send_replace(is_active);
                last = None;
            }
            let next = |engine: &Engine, last: Option<Instant>| {
                last.map_or(now, |last| last + engine.quantum() * engine.quanta_to_next_tick())
            };
            let due = next(&self.engine, last);
            if !is_active {
                self.engine.clear();
            } else if now >= due {
                let is_late = due + self.engine.quantum() <= now;
                self.tick(now, file);
                last = Some(if is_late { now } else { due });
                self.late_quanta += u64::from(is_late && has_timed_out);
            }
            match tasks.recv_timeout(if is_active {
                next(&self.engine, last).saturating_duration_since(Instant::now())
            } else {
                Duration::MAX
            }) {
                Ok(task) => {
                    task(&mut self);
                    has_timed_out = false;
                }
                Err(mpsc::RecvTimeoutError::Timeout) => has_timed_out = true,
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    pub fn tick(&mut self, now: Instant, file: &Path) {
        self.quanta += u64::from(self.engine.quanta_to_next_tick());
        if let Err(error) = self.engine.tick(now) {
            let failure = yagura_wire::text::printable(&error.to_string());
            tracing::error!(
                error = failure,
                "the scheduling policy failed, and is no longer applied. Correct it, and run \
                 `yagura sched apply` again"
            );
            (self.applied, self.failure) = (None, Some(failure));
            let _ = std::fs::remove_file(file);
        }
    }

    fn set_policy(&mut self, applied: Applied, policy: Policy) {
        self.engine.apply(Some(policy), applied.dry_run);
        (self.applied, self.failure, self.quanta, self.late_quanta) = (Some(applied), None, 0, 0);
    }
}

impl Scheduler {
    /// Starts the thread, with the policy that the previous daemon had applied.
    pub fn start(state_dir: &Path, meter: MeterCommand) -> Result<Self, Error> {
        let (file, mut state) = (state_dir.join(FILE), Loop::default());
        let load = || {
            stored::load(&file, FORMAT).and_then(|applied: Applied| Ok((applied.parse()?, applied)))
        };
        match file.exists().then(load) {
            Some(Ok((policy, applied))) => state.set_policy(applied, policy),
            Some(Err(error)) => state.failure = Some(error.to_string()),
            None => {}
        }
        let ((tasks, inbox), (activity, active), theirs) =
            (mpsc::channel(), watch::channel(false), file.clone());
        let thread = std::thread::Builder::new().name("scheduler".into());
        thread.spawn(move || state.run(&inbox, &activity, &theirs)).map_err(Error::Thread)?;
        Ok(Self { tasks, active, file, meter, unreadable: Mutex::default() })
    }

    /// Runs `task` on the scheduler's thread, between two quanta.
    pub(super) async fn run_on_loop<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Loop) -> T + Send + 'static,
    ) -> Result<T, Error> {
        let (answer, answered) = oneshot::channel();
        let _ = self.tasks.send(Box::new(move |state| _ = answer.send(task(state))));
        let why =
            "the scheduler's thread has exited. Restart the daemon, and report a bug with its log";
        answered.await.map_err(|_| Error::Refused(why.into()))
    }

    /// A bad policy leaves the old one in force.
    pub async fn apply(&self, applied: Applied) -> Result<(), Error> {
        let (policy, file) = (block_in_place(|| applied.parse())?, self.file.clone());
        // Save on the scheduler's thread, so that the file always matches the policy in force.
        self.run_on_loop(move |state| {
            stored::save(&file, FORMAT, &applied, Durability::Host)
                .map(|()| state.set_policy(applied, policy))
        })
        .await?
    }

    pub async fn clear(&self, vms: Vec<Arc<Vm>>) -> Result<(), Error> {
        let file = self.file.clone();
        let clear = move |state: &mut Loop| {
            vms.iter().for_each(|vm| vm.subscriber::<Holds>().end_all("`yagura sched clear`"));
            state.engine.clear();
            *state = Loop::default();
            let _ = std::fs::remove_file(file);
        };
        self.run_on_loop(clear).await
    }

    /// Keeps a VM registered with the loop whenever the loop is active, across the VM's reboots.
    async fn manage_vm(&self, vm: &Arc<Vm>) -> Infallible {
        let _registration = Registration(self, vm.name());
        let mut backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(4));
        let (mut active, mut delay, name) =
            (self.active.clone(), Duration::ZERO, vm.name().to_owned());
        let is_slow = Arc::new(AtomicBool::new(false));
        while vm.is_incoming() {
            sleep(Duration::from_millis(20)).await;
        }
        vm.subscriber::<Holds>().load();
        loop {
            if !vm.subscriber::<Holds>().manual().is_empty() {
                let _ = self
                    .tasks
                    .send(Box::new(|state| state.wanted_until = Some(Instant::now() + LINGER)));
            }
            if active.wait_for(|&active| active).await.is_err() {
                return std::future::pending().await;
            }
            let (started, name) = (Instant::now(), name.clone());
            let lost = match ScheduledVm::new(vm, self.meter, &is_slow).await {
                Ok((guest, lost)) => {
                    lock(&self.unreadable).remove(&name);
                    let _ = self
                        .tasks
                        .send(Box::new(move |state| state.engine.add(&name, Box::new(guest))));
                    lost.await.ok()
                }
                Err(error) => Some(error),
            };
            if let Some(error) = lost {
                lock(&self.unreadable).insert(vm.name().into(), error.to_string());
                // The guest may be booting. Back off, so that a guest that is never readable costs
                // little.
                if started.elapsed() > 10 * delay {
                    backoff.reset();
                }
                delay = backoff.next_delay();
                sleep(delay).await;
            }
        }
    }
}

/// Removes a VM from the loop when its task is cancelled.
struct Registration<'a>(&'a Scheduler, &'a str);

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        let (scheduler, vm) = (self.0, self.1.to_owned());
        lock(&scheduler.unreadable).remove(&vm);
        let _ = scheduler.tasks.send(Box::new(move |state| state.engine.remove(&vm)));
    }
}

#[async_trait]
impl Feature for Scheduler {
    async fn subscribe(&self, vm: &Arc<Machine>) -> Result<Vec<Arc<dyn Subscriber>>, Error> {
        Ok(vec![Arc::new(Holds::new(vm.clone())), Arc::new(Signals::open(vm.clone()).await?)])
    }

    async fn run(&self, vm: &Arc<Vm>) {
        let (holds, signals) = (vm.subscriber::<Holds>(), vm.subscriber::<Signals>());
        tokio::join!(self.manage_vm(vm), holds.follow(), signals.run());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_policy_of_format_1_loads() {
        let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/sched-format-1.json");
        let applied: Applied = stored::load(&file, FORMAT).unwrap();
        assert_eq!(
            (applied.parse().unwrap().quantum(), applied.dry_run),
            (Duration::from_millis(5), true)
        );
    }
}
