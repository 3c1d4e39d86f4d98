//! Keeps one guest's meter from holding up the loop that all guests share.
//!
//! A reading of a split VM can wait for a store, and a hostile guest can drag one out. Such a guest is read
//! on a thread of its own, and its news comes in whichever quantum it is ready.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use yagura_introspect::{Activity, Error, Fault, Meter, Result};

use crate::lock;

/// A guest whose reading has once taken this long is not trusted with the loop's thread again.
const SLOW: Duration = Duration::from_millis(50);
/// How long the loop waits for the other thread.
const GLANCE: Duration = Duration::from_millis(2);

type Errand = Box<dyn FnOnce(&mut dyn Meter, &mut Vec<Activity>) -> Result<bool> + Send>;
type Outcome = (Vec<Activity>, Result<bool>);

pub struct Aloof {
    meter: Arc<Mutex<Box<dyn Meter>>>,
    is_suspect: Arc<AtomicBool>,
    thread: Option<(Sender<Errand>, Receiver<Outcome>)>,
    is_busy: bool,
    /// What has come in, and is not passed on yet.
    news: Vec<Activity>,
    /// The meter's earlier answers, so that holds last while it is busy.
    starts: RefCell<BTreeMap<(u32, u64), u64>>,
}

impl Aloof {
    /// `is_suspect` outlasts this, so that a guest gains nothing by having its meter made anew.
    pub fn new(meter: Box<dyn Meter>, is_suspect: Arc<AtomicBool>) -> Self {
        let (thread, is_busy, news, starts) = Default::default();
        Self { meter: Arc::new(meter.into()), is_suspect, thread, is_busy, news, starts }
    }

    /// The outcome of the errand that is under way, if it comes in time.
    fn collect(&mut self, until: Instant) -> Result<Option<bool>> {
        let Some((_, outcomes)) = self.thread.as_ref().filter(|_| self.is_busy) else {
            return Ok(None);
        };
        match outcomes.recv_timeout(until.saturating_duration_since(Instant::now())) {
            Ok((news, outcome)) => {
                self.is_busy = false;
                self.news.extend(news);
                outcome.map(Some)
            }
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => Err(Error::Unmetered),
        }
    }

    /// `None` if it is not done yet, or not even begun. Without `until`, it only glances.
    fn run(&mut self, errand: Errand, until: Option<Instant>) -> Result<Option<bool>> {
        let started = Instant::now();
        if !self.is_suspect.load(Relaxed) {
            let outcome = errand(&mut **lock(&self.meter), &mut self.news);
            self.is_suspect.store(started.elapsed() > SLOW, Relaxed);
            return outcome.map(Some);
        }
        self.collect(until.unwrap_or(started))?;
        if self.is_busy {
            return Ok(None);
        }
        let thread = self.thread.take().map_or_else(|| self.spawn(), Ok)?;
        self.is_busy = self.thread.insert(thread).0.send(errand).is_ok();
        self.collect(until.unwrap_or(started + GLANCE))
    }

    fn spawn(&self) -> Result<(Sender<Errand>, Receiver<Outcome>)> {
        let ((errands, inbox), (outbox, outcomes)) = (mpsc::channel::<Errand>(), mpsc::channel());
        let meter = self.meter.clone();
        let serve = move || {
            // The loop's priority is not for a guest to spend.
            let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), 0);
            for errand in inbox {
                let mut news = Vec::new();
                let outcome = errand(&mut **lock(&meter), &mut news);
                let _ = outbox.send((news, outcome));
            }
        };
        let thread = std::thread::Builder::new().name("meter".into()).spawn(serve);
        thread.map(|_| (errands, outcomes)).map_err(|_| Error::Unmetered)
    }
}

impl Meter for Aloof {
    fn read(
        &mut self,
        now: Instant,
        deadline: Instant,
        fresh: bool,
        report: &mut dyn FnMut(Activity),
    ) -> Result<()> {
        let read: Errand = Box::new(move |meter, news| {
            meter.read(now, deadline, fresh, &mut |one| news.push(one)).map(|()| true)
        });
        let outcome = self.run(read, fresh.then_some(deadline));
        for activity in self.news.drain(..) {
            if let Activity::Ended { pid } = activity {
                self.starts.get_mut().retain(|(its, _), _| *its != pid);
            }
            report(activity);
        }
        if outcome?.is_none() && fresh { Err(Fault::Deadline.into()) } else { Ok(()) }
    }

    fn shown_start_ns(&self, pid: u32, start_ns: u64) -> Option<u64> {
        let mut starts = self.starts.borrow_mut();
        if let Ok(meter) = self.meter.try_lock() {
            starts.insert((pid, start_ns), meter.shown_start_ns(pid, start_ns)?);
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
            let ns = self.0.recv_timeout(Duration::from_secs(60)).map_err(|_| Error::Unmetered)?;
            report(Activity::Ran { pid: 7, ns, runnable: true });
            Ok(())
        }

        fn shown_start_ns(&self, _: u32, start_ns: u64) -> Option<u64> {
            Some(start_ns + 1)
        }
    }

    #[test]
    fn a_reading_that_waits_keeps_neither_the_loop_nor_its_news_nor_ends_a_hold() {
        let (numbers, inbox) = mpsc::channel();
        let mut meter = Aloof::new(Box::new(Stalled(inbox)), Arc::new(true.into()));
        let (far, mut seen) = (Instant::now() + Duration::from_secs(600), Vec::new());
        assert_eq!(meter.shown_start_ns(7, 1), Some(2));
        for _ in 0..3 {
            meter.read(Instant::now(), far, false, &mut |one| seen.push(one)).unwrap();
        }
        let urgent = meter.read(Instant::now(), Instant::now(), true, &mut |one| seen.push(one));
        assert!(matches!(urgent, Err(Error::Fault(Fault::Deadline))));
        assert!(seen.is_empty());
        assert_eq!(meter.shown_start_ns(7, 1), Some(2));

        [5, 6].into_iter().for_each(|ns| numbers.send(ns).unwrap());
        meter.read(Instant::now(), far, true, &mut |one| seen.push(one)).unwrap();
        assert!(matches!(seen[..], [Activity::Ran { ns: 5, .. }, Activity::Ran { ns: 6, .. }]));
    }
}
