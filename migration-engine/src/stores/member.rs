//! One of a VM's stores, and what is known of its health.

use std::num::NonZeroU64;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use yagura_page_store::{Error as StoreError, Instance, Key, PAGE, Store};

use super::delete_queue::DeleteQueue;
use crate::{Error, IoContext, PageMeta, Result, lock};

/// The timeout for a store while there is another to fall back on.
const SHORT_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a store may be down before its pages are re-replicated. A restart takes less.
const GRACE: Duration = Duration::from_secs(10);
/// How often a page must come back wrong before that is blamed on the store, and not on the network.
pub const READS: u8 = 3;

pub struct Member {
    pub name: String,
    pub store: Arc<dyn Store>,
    pub short_timeout_store: Arc<dyn Store>,
    pub delete_queue: Arc<DeleteQueue>,
    health: Mutex<Health>,
}

/// The replicas in a store that are still to be verified.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unverified {
    pub from_page: u64,
    /// Later versions were stored after verification became necessary.
    pub below_version: u64,
    /// The instance that is being checked, once the store has answered.
    pub instance: Option<NonZeroU64>,
}

impl Unverified {
    pub const ALL: Self = Self { from_page: 0, below_version: u64::MAX, instance: None };

    pub fn covers(&self, meta: &PageMeta) -> bool {
        meta.number >= self.from_page && meta.version < self.below_version
    }
}

#[derive(Clone)]
pub struct Health {
    /// Since when it has failed, and how.
    pub down: Option<(Instant, String)>,
    /// It has no space for the VM, and so takes no pages.
    pub has_lost_space: bool,
    /// It has returned a damaged replica, so the next probe tries it with a test page.
    pub is_suspect: bool,
    /// It has failed that test, and not passed one since.
    pub damages_pages: bool,
    pub is_draining: bool,
    pub unverified: Option<Unverified>,
    /// How many damaged replicas it has returned since its replicas were last verified.
    pub damaged_replicas: u64,
    /// From its last reply.
    pub instance: Option<Instance>,
    /// A bit for each store on the same machine.
    pub neighbours: u32,
}

impl Health {
    /// Whether its replicas may be good, so that they need not be re-replicated.
    pub fn may_have_replicas(&self) -> bool {
        !(self.has_lost_space || self.damages_pages || self.is_draining)
            && self.down.as_ref().is_none_or(|(since, _)| since.elapsed() < GRACE)
    }

    /// Whether it should be given pages.
    pub fn is_healthy(&self) -> bool {
        self.down.is_none() && self.may_have_replicas()
    }

    /// Whether its replica of this page is known to be good.
    pub fn has_verified_replica(&self, meta: &PageMeta) -> bool {
        self.is_healthy() && !self.unverified.is_some_and(|unverified| unverified.covers(meta))
    }
}

impl Member {
    pub fn new(space: &str, name: String, store: Arc<dyn Store>) -> Result<Arc<Self>> {
        let (delete_queue, space) = (Arc::new(DeleteQueue::default()), space.to_owned());
        let (queue, thread_store) = (delete_queue.clone(), store.clone());
        let deleter = thread::Builder::new().name("deleter".into());
        deleter.spawn(move || queue.run(&space, &*thread_store)).io_context("start a thread")?;
        let short_timeout_store = store.with_timeout(SHORT_TIMEOUT).unwrap_or(store.clone());
        let health = Health {
            down: None,
            has_lost_space: false,
            is_suspect: false,
            damages_pages: false,
            is_draining: false,
            unverified: Some(Unverified::ALL),
            damaged_replicas: 0,
            instance: None,
            neighbours: 0,
        };
        Ok(Arc::new(Self { name, store, short_timeout_store, delete_queue, health: health.into() }))
    }

    pub fn health(&self) -> MutexGuard<'_, Health> {
        lock(&self.health)
    }

    pub fn named(&self, error: StoreError) -> Error {
        Error::Store(self.name.clone(), error)
    }

    /// Updates the store's health from a call's outcome.
    pub fn record_outcome<T>(&self, outcome: Result<T, StoreError>) -> Result<T> {
        let mut health = self.health();
        match &outcome {
            Ok(_) | Err(StoreError::Full | StoreError::Missing(_)) => {
                health
                    .down
                    .take()
                    .inspect(|_| tracing::info!(store = self.name, "a store has recovered"));
            }
            Err(StoreError::Unknown) => (health.has_lost_space, health.down) = (true, None),
            Err(error) => {
                let since = health.down.as_ref().map(|(since, _)| *since);
                if since.is_none() {
                    tracing::warn!(store = self.name, %error, "a store has failed. See `yagura store list`");
                }
                health.down = Some((since.unwrap_or_else(Instant::now), error.to_string()));
            }
        }
        outcome.map_err(|error| self.named(error))
    }

    /// Asks whether the store is reachable, which instance it is, and whether it still has the
    /// space.
    pub fn probe(&self, space: &str) -> Option<Instance> {
        let Health { down, is_suspect, damages_pages, .. } = self.health().clone();
        let mut instance = None;
        let mut ask = || {
            let has_space = match self.short_timeout_store.put(space, &[], &[]) {
                Err(StoreError::Unknown) => false,
                answer => answer.map(|()| true)?,
            };
            instance = Some(self.short_timeout_store.instance()?);
            if !has_space {
                return Err(StoreError::Unknown);
            }
            // One that answers may still be unable to read.
            let needs_test = down.is_some() || is_suspect || damages_pages;
            needs_test.then(|| self.passes_test(space)).transpose()
        };
        if let Ok(Some(has_passed)) = self.record_outcome(ask()) {
            let mut health = self.health();
            (health.is_suspect, health.damages_pages) = (false, !has_passed);
            match (damages_pages, has_passed) {
                (false, false) => tracing::error!(
                    store = self.name,
                    "a store returned a corrupted test page; sending it no more pages. Check \
                     that store's machine, or run `yagura store drain`"
                ),
                (true, true) => tracing::info!(
                    store = self.name,
                    "a store returned an intact test page; sending it pages again"
                ),
                _ => {}
            }
        }
        instance.inspect(|instance| self.health().instance = Some(instance.clone()))
    }

    /// Whether it returns a page as it was given.
    fn passes_test(&self, space: &str) -> Result<bool, StoreError> {
        // No encryptor uses version 0. During a migration, the other host tests the store too.
        let key = [Key { page: fastrand::u32(..).into(), version: 0 }];
        let (mut given, mut returned) = ([0; PAGE], [0; PAGE]);
        fastrand::fill(&mut given);
        self.short_timeout_store.put(space, &key, &given)?;
        let mut reads =
            (0..READS).map(|_| match self.short_timeout_store.get(space, &key, &mut returned) {
                Err(StoreError::Missing(_)) => Ok(false),
                read => read.map(|()| returned == given),
            });
        let has_passed = reads.find(|read| !matches!(read, Ok(false))).unwrap_or(Ok(false));
        self.delete_queue.add(key.into());
        has_passed
    }

    /// Describes what is wrong with the store, if anything.
    pub fn problem(&self) -> Option<String> {
        let problem = match &*self.health() {
            Health { down: Some((since, why)), .. } => {
                format!("{why} (failing for {} s)", since.elapsed().as_secs())
            }
            Health { damages_pages: true, .. } => {
                "a test page failed its integrity check, so the store gets no pages until a test passes".into()
            }
            Health { has_lost_space: true, .. } => StoreError::Unknown.to_string(),
            _ => return None,
        };
        Some(format!("store {}: {problem}", self.name))
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.delete_queue.close();
    }
}
