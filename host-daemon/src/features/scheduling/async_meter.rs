//! Keeps one guest's meter from blocking the scheduler loop, which all guests share.
//!
//! Reading a split VM can wait for a store, and a hostile guest can make a reading slow. Such a
//! guest is read on its own thread, and the results are reported in whichever quantum they are
//! ready.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use yagura_introspect::{Activity, Error, Fault, Meter, Result};

use crate::host::sync::lock;

/// Once a reading has taken this long, the guest is never read on the loop's thread again.
const SLOW: Duration = Duration::from_millis(50);
/// How long the loop waits for the other thread.
const POLL_TIMEOUT: Duration = Duration::from_millis(2);

type Task = Box<dyn FnOnce(&mut dyn Meter, &mut Vec<Activity>) -> Result<bool> + Send>;
type Outcome = (Vec<Activity>, Result<bool>);

pub struct AsyncMeter {
    meter: Arc<Mutex<Box<dyn Meter>>>,
    is_slow: Arc<AtomicBool>,
    thread: Option<(Sender<Task>, Receiver<Outcome>)>,
    is_busy: bool,
    /// Activity that has been read but not reported yet.
    activities: Vec<Activity>,
    /// The meter's earlier answers, so that holds last while it is busy.
    starts: RefCell<BTreeMap<(u32, u64), u64>>,
}

impl AsyncMeter {
    /// `is_slow` outlives the meter, so that a guest gains nothing by having its meter recreated.
    pub fn new(meter: Box<dyn Meter>, is_slow: Arc<AtomicBool>) -> Self {
        let (thread, is_busy, activities, starts) = Default::default();
        Self { meter: Arc::new(meter.into()), is_slow, thread, is_busy, activities, starts }
    }

    /// The outcome of the running task, if it finishes in time.
    fn collect(&mut self, until: Instant) -> Result<Option<bool>> {
        let Some((_, outcomes)) = self.thread.as_ref().filter(|_| self.is_busy) else {
            return Ok(None);
        };
        match outcomes.recv_timeout(until.saturating_duration_since(Instant::now())) {
            Ok((activities, outcome)) => {
                self.is_busy = false;
                self.activities.extend(activities);
                outcome.map(Some)
            }
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => Err(Error::MeterEnded),
        }
    }

    /// `None` if the task has not finished, or not even started. Without `until`, waits only
    /// briefly.
    fn run(&mut self, task: Task, until: Option<Instant>) -> Result<Option<bool>> {
        let started = Instant::now();
        if !self.is_slow.load(Relaxed) {
            let outcome = task(&mut **lock(&self.meter), &mut self.activities);
            self.is_slow.store(started.elapsed() > SLOW, Relaxed);
            return outcome.map(Some);
        }
        self.collect(until.unwrap_or(started))?;
        if self.is_busy {
            return Ok(None);
        }
        let thread = self.thread.take().map_or_else(|| self.spawn(), Ok)?;
        self.is_busy = self.thread.insert(thread).0.send(task).is_ok();
        self.collect(until.unwrap_or(started + POLL_TIMEOUT))
    }

    fn spawn(&self) -> Result<(Sender<Task>, Receiver<Outcome>)> {
        let ((tasks, inbox), (outbox, outcomes)) = (mpsc::channel::<Task>(), mpsc::channel());
        let meter = self.meter.clone();
        let serve = move || {
            // A guest must not be able to consume CPU time at the loop's priority.
            let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), 0);
            for task in inbox {
                let mut activities = Vec::new();
                let outcome = task(&mut **lock(&meter), &mut activities);
                let _ = outbox.send((activities, outcome));
            }
        };
        let thread = std::thread::Builder::new().name("meter".into()).spawn(serve);
        thread.map(|_| (tasks, outcomes)).map_err(|_| Error::MeterEnded)
    }
}

impl Meter for AsyncMeter {
    fn read(
        &mut self,
        now: Instant,
        deadline: Instant,
        fresh: bool,
        report: &mut dyn FnMut(Activity),
    ) -> Result<()> {
        let read: Task = Box::new(move |meter, activities| {
            meter.read(now, deadline, fresh, &mut |one| activities.push(one)).map(|()| true)
        });
        let outcome = self.run(read, fresh.then_some(deadline));
        for activity in self.activities.drain(..) {
            if let Activity::Ended { pid } = activity {
                self.starts.get_mut().retain(|(other, _), _| *other != pid);
            }
            report(activity);
        }
        if outcome?.is_none() && fresh { Err(Fault::Deadline.into()) } else { Ok(()) }
    }

    fn visible_start_ns(&self, pid: u32, start_ns: u64) -> Option<u64> {
        let mut starts = self.starts.borrow_mut();
        if let Ok(meter) = self.meter.try_lock() {
            starts.insert((pid, start_ns), meter.visible_start_ns(pid, start_ns)?);
        }
        starts.get(&(pid, start_ns)).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each reading waits for the number that it is to report.
    struct Stalled(Receiver<u64>);

    impl Meter for Stalled {
        fn read(
            &mut self,
            _: Instant,
            _: Instant,
            _: bool,
            report: &mut dyn FnMut(Activity),
        ) -> Result<()> {
            let ns = self.0.recv_timeout(Duration::from_secs(60)).map_err(|_| Error::MeterEnded)?;
            report(Activity::Ran { pid: 7, ns, runnable: true });
            Ok(())
        }

        fn visible_start_ns(&self, _: u32, start_ns: u64) -> Option<u64> {
            Some(start_ns + 1)
        }
    }

    #[test]
    fn a_stalled_reading_does_not_block_the_loop_lose_activity_or_end_a_hold() {
        let (numbers, inbox) = mpsc::channel();
        let mut meter = AsyncMeter::new(Box::new(Stalled(inbox)), Arc::new(true.into()));
        let (far, mut seen) = (Instant::now() + Duration::from_secs(600), Vec::new());
        assert_eq!(meter.visible_start_ns(7, 1), Some(2));
        for _ in 0..3 {
            meter.read(Instant::now(), far, false, &mut |one| seen.push(one)).unwrap();
        }
        let urgent = meter.read(Instant::now(), Instant::now(), true, &mut |one| seen.push(one));
        assert!(matches!(urgent, Err(Error::Fault(Fault::Deadline))));
        assert!(seen.is_empty());
        assert_eq!(meter.visible_start_ns(7, 1), Some(2));

        [5, 6].into_iter().for_each(|ns| numbers.send(ns).unwrap());
        meter.read(Instant::now(), far, true, &mut |one| seen.push(one)).unwrap();
        assert!(matches!(seen[..], [Activity::Ran { ns: 5, .. }, Activity::Ran { ns: 6, .. }]));
    }
}
