//! A job's report, and the means to cancel it.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use yagura_api::Job;
use yagura_api::channel::{Channel, ShutdownHandle};

use crate::{Error, Result, lock};

pub struct Progress {
    job: Mutex<Job>,
    cancel_state: Mutex<CancelState>,
    cancelled: Condvar,
}

enum CancelState {
    /// With the connections that a cancel shuts down.
    Open(Vec<ShutdownHandle>),
    Cancelled,
    Committed,
}

impl CancelState {
    fn disconnect(&mut self) {
        if let Self::Open(handles) = self {
            handles.drain(..).for_each(|handle| handle.shutdown());
        }
    }
}

/// Works out the rate and the time left, after the job has been sending memory for `time`.
pub(crate) fn update_rate(job: &mut Job, time: Duration) {
    job.rate = ((job.bytes_sent - job.disk_bytes) as f64 / time.as_secs_f64()) as u64;
    job.eta_ms = job.bytes_left.saturating_mul(1000).checked_div(job.rate);
}

impl Progress {
    pub fn new(job: Job) -> Self {
        Self {
            job: job.into(),
            cancel_state: CancelState::Open(Vec::new()).into(),
            cancelled: Condvar::new(),
        }
    }

    pub fn report(&self) -> Job {
        lock(&self.job).clone()
    }

    pub fn update(&self, change: impl FnOnce(&mut Job)) {
        change(&mut lock(&self.job));
    }

    /// Counts bytes of disk images, which the job has been sending for `time`. Without that, they are
    /// the guest's writes, which a mirror passes on while the memory is sent.
    pub fn add_disk_bytes(&self, bytes: u64, time: Option<Duration>) {
        self.update(|job| {
            (job.bytes_sent, job.disk_bytes) = (job.bytes_sent + bytes, job.disk_bytes + bytes);
            if let Some(time) = time {
                job.bytes_left = job.bytes_left.saturating_sub(bytes);
                job.rate = (job.disk_bytes as f64 / time.as_secs_f64()) as u64;
                job.eta_ms = job.bytes_left.saturating_mul(1000).checked_div(job.rate);
            }
        });
    }

    /// How many bytes of memory the job has sent.
    pub(crate) fn memory_bytes(&self) -> u64 {
        let job = lock(&self.job);
        job.bytes_sent - job.disk_bytes
    }

    pub fn phase(&self, phase: impl Into<String>) {
        self.update(|job| job.phase = phase.into());
    }

    pub fn warn(&self, warning: impl Into<String>) {
        let warning = warning.into();
        self.update(|job| {
            job.warnings.extend((!job.warnings.contains(&warning)).then_some(warning))
        });
    }

    /// Returns false if it is too late.
    pub fn cancel(&self) -> bool {
        let mut cancel_state = lock(&self.cancel_state);
        if matches!(*cancel_state, CancelState::Committed) {
            return false;
        }
        cancel_state.disconnect();
        *cancel_state = CancelState::Cancelled;
        self.cancelled.notify_all();
        true
    }

    /// Shuts down the job's connections, as a cancel would.
    pub fn disconnect(&self) {
        lock(&self.cancel_state).disconnect();
    }

    pub fn disconnect_on_cancel(&self, channel: &Channel) -> Result<()> {
        match &mut *lock(&self.cancel_state) {
            CancelState::Open(handles) => handles.push(channel.shutdown_handle()?),
            CancelState::Cancelled => return Err(Error::Cancelled),
            CancelState::Committed => {}
        }
        Ok(())
    }

    /// Fails if the job is cancelled. Otherwise, it no longer can be.
    pub fn commit(&self) -> Result<()> {
        let mut cancel_state = lock(&self.cancel_state);
        if matches!(*cancel_state, CancelState::Cancelled) {
            return Err(Error::Cancelled);
        }
        *cancel_state = CancelState::Committed;
        Ok(())
    }

    /// Sleeps, and fails as soon as the job is cancelled.
    pub fn sleep(&self, time: Duration) -> Result<()> {
        let is_active =
            |cancel_state: &mut CancelState| !matches!(cancel_state, CancelState::Cancelled);
        let waited = self.cancelled.wait_timeout_while(lock(&self.cancel_state), time, is_active);
        if is_active(&mut waited.unwrap_or_else(PoisonError::into_inner).0) {
            Ok(())
        } else {
            Err(Error::Cancelled)
        }
    }

    pub fn check(&self) -> Result<()> {
        self.sleep(Duration::ZERO)
    }
}
