//! Background jobs, which outlive the request that started them. Only the most recent are
//! remembered, and none survives a restart of the daemon.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::watch;
use yagura_api::Job;
use yagura_migration::Progress;

use crate::host::error::Error;
use crate::host::sync::{lock, spawn_thread};

const MAX_JOBS: usize = 100;
const RUNNING: &str = "running";

#[derive(Clone)]
struct Entry {
    progress: Arc<Progress>,
    started: Instant,
    /// Closes when the job has ended.
    ended: watch::Receiver<()>,
}

impl Entry {
    fn report(&self) -> Job {
        let mut job = self.progress.report();
        if job.total_ms == 0.0 {
            job.total_ms = millis(self.started.elapsed());
        }
        job
    }
}

pub fn millis(time: Duration) -> f64 {
    time.as_micros() as f64 / 1000.0
}

#[derive(Default)]
pub struct Jobs(Mutex<BTreeMap<u64, Entry>>);

impl Jobs {
    /// Runs `work` on a thread of its own, which may block on the runtime. What it returns is
    /// dropped only after the job has ended. A VM has one job at a time.
    pub fn start<T>(
        &self,
        job: Job,
        work: impl FnOnce(&Arc<Progress>) -> Result<T, Error> + Send + 'static,
    ) -> Result<Job, Error> {
        let mut all = lock(&self.0);
        let mut others = all.values().map(Entry::report);
        if let Some(other) = others.find(|other| other.vm == job.vm && other.state == RUNNING) {
            return Err(Error::Busy { vm: job.vm, job: other.id });
        }
        let id = all.last_key_value().map_or(1, |(id, _)| id + 1);
        let progress = Arc::new(Progress::new(Job { id, state: RUNNING.into(), ..job }));
        let (end, ended) = watch::channel(());
        let entry = Entry { progress, started: Instant::now(), ended };
        let ours = entry.clone();
        let run = move || {
            let outcome = catch_unwind(AssertUnwindSafe(|| work(&ours.progress)));
            let (state, error) = match &outcome {
                Ok(Ok(_)) => ("done", None),
                _ if ours.progress.check().is_err() => match ours.report().error {
                    None => ("cancelled", None),
                    why => ("failed", why),
                },
                Ok(Err(error)) => ("failed", Some(error.to_string())),
                Err(_) => (
                    "failed",
                    Some("internal error. See the daemon's log, and report it as a bug".into()),
                ),
            };
            let Job { vm, kind, total_ms, .. } = ours.report();
            tracing::info!(vm, id, kind, state, error, "a job has ended");
            ours.progress.update(|job| {
                (job.state, job.phase, job.error) = (state.into(), state.into(), error);
                (job.total_ms, job.eta_ms) = (total_ms, None);
            });
            drop(end);
        };
        spawn_thread(&format!("job-{id}"), run).map_err(Error::Thread)?;
        let excess = all.len().saturating_sub(MAX_JOBS);
        all.extract_if(.., |_, entry| entry.report().state != RUNNING).take(excess).for_each(drop);
        Ok(all.entry(id).or_insert(entry).report())
    }

    pub fn is_busy(&self, vm: &str) -> bool {
        self.list().iter().any(|job| job.vm == vm && job.state == RUNNING)
    }

    pub fn list(&self) -> Vec<Job> {
        lock(&self.0).values().map(Entry::report).collect()
    }

    fn entry(&self, id: u64) -> Result<Entry, Error> {
        lock(&self.0).get(&id).cloned().ok_or(Error::UnknownJob(id))
    }

    pub fn vm_of(&self, id: u64) -> Result<String, Error> {
        Ok(self.entry(id)?.report().vm)
    }

    pub async fn wait(&self, id: u64, time_limit: Duration) -> Result<Job, Error> {
        let mut entry = self.entry(id)?;
        let _ = tokio::time::timeout(time_limit, entry.ended.changed()).await;
        Ok(entry.report())
    }

    pub fn cancel(&self, id: u64) -> Result<Job, Error> {
        let entry = self.entry(id)?;
        match entry.report().state {
            state if state != RUNNING => Err(Error::NotCancellable(
                id,
                format!(
                    "it has already ended ({state}). See \
                     `yagura job list`"
                ),
            )),
            _ if entry.progress.cancel() => Ok(entry.report()),
            _ => Err(Error::NotCancellable(
                id,
                "it is past its commit point. Wait for it with `yagura job wait`".into(),
            )),
        }
    }

    /// Makes the job that runs for a VM fail, unless it is past its commit point.
    pub fn abandon(&self, vm: &str, why: &str) {
        for Entry { progress, .. } in lock(&self.0).values() {
            progress.update(|job| {
                if job.vm == vm
                    && job.state == RUNNING
                    && progress.check().is_ok()
                    && progress.cancel()
                {
                    job.error = Some(format!("{vm}: {why}"));
                }
            });
        }
    }

    /// The host that a VM of this name was last migrated to.
    pub fn destination_of(&self, vm: &str) -> Option<String> {
        let moved = |job: &Job| job.vm == vm && job.kind == "migrate" && job.state == "done";
        self.list().into_iter().rfind(moved)?.to
    }
}
