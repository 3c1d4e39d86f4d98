//! One of a VM's stores, and what is known of its health.

use std::num::NonZeroU64;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use yagura_page_store::{Error as StoreError, Instance, Key, PAGE, Store};

use super::bin::Bin;
use crate::{Doing, Error, Result, Stamp, lock};

/// How long a store is waited for while there is another to turn to.
const HASTE: Duration = Duration::from_secs(1);
/// How long it may be down before its pages are copied to others. A restart takes less.
const GRACE: Duration = Duration::from_secs(10);
/// How often a page must come back wrong before that is blamed on the store, and not on the network.
pub const READS: u8 = 3;

pub struct Member {
    pub name: String,
    pub store: Arc<dyn Store>,
    pub hasty: Arc<dyn Store>,
    pub bin: Arc<Bin>,
    health: Mutex<Health>,
}

/// The copies in a store that are still to be checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unverified {
    pub from_page: u64,
    /// Later ones were stored after the doubt arose.
    pub below_version: u64,
    /// The instance that is being checked, once the store has answered.
    pub instance: Option<NonZeroU64>,
}

impl Unverified {
    pub const ALL: Self = Self { from_page: 0, below_version: u64::MAX, instance: None };

    pub fn covers(&self, stamp: &Stamp) -> bool {
        stamp.number >= self.from_page && stamp.version < self.below_version
    }
}

#[derive(Clone)]
pub struct Health {
    /// Since when it has failed, and how.
    pub down: Option<(Instant, String)>,
    /// It has no space for the VM, and so takes no pages.
    pub has_lost_space: bool,
    /// It has returned a damaged copy, so the next probe tries it with a test page.
    pub is_suspect: bool,
    /// It has failed that test, and not passed one since.
    pub damages_pages: bool,
    pub is_draining: bool,
    pub unverified: Option<Unverified>,
    /// How many damaged copies it has returned since its copies were last verified.
    pub damaged_copies: u64,
    /// As it last answered.
    pub instance: Option<Instance>,
    /// A bit for each store on the same machine.
    pub neighbours: u32,
}

impl Health {
    /// Whether its copies may be good, so that no others need be made.
    pub fn may_have_copies(&self) -> bool {
        !(self.has_lost_space || self.damages_pages || self.is_draining)
            && self.down.as_ref().is_none_or(|(since, _)| since.elapsed() < GRACE)
    }

    /// Whether it is to be given pages.
    pub fn is_sound(&self) -> bool {
        self.down.is_none() && self.may_have_copies()
    }

    /// Whether its copy is known to be good.
    pub fn vouches_for(&self, stamp: &Stamp) -> bool {
        self.is_sound() && !self.unverified.is_some_and(|unverified| unverified.covers(stamp))
    }
}

impl Member {
    pub fn new(space: &str, name: String, store: Arc<dyn Store>) -> Result<Arc<Self>> {
        let (bin, space) = (Arc::new(Bin::default()), space.to_owned());
        let (swept, its) = (bin.clone(), store.clone());
        let sweeper = thread::Builder::new().name("sweeper".into());
        sweeper.spawn(move || swept.sweep(&space, &*its)).doing("start a thread")?;
        let hasty = store.with_patience(HASTE).unwrap_or(store.clone());
        let health = Health {
            down: None,
            has_lost_space: false,
            is_suspect: false,
            damages_pages: false,
            is_draining: false,
            unverified: Some(Unverified::ALL),
            damaged_copies: 0,
            instance: None,
            neighbours: 0,
        };
        Ok(Arc::new(Self { name, store, hasty, bin, health: health.into() }))
    }

    pub fn health(&self) -> MutexGuard<'_, Health> {
        lock(&self.health)
    }

    pub fn named(&self, error: StoreError) -> Error {
        Error::Store(self.name.clone(), error)
    }

    /// Learns from a call's outcome.
    pub fn note<T>(&self, outcome: Result<T, StoreError>) -> Result<T> {
        let mut health = self.health();
        match &outcome {
            Ok(_) | Err(StoreError::Full | StoreError::Missing(_)) => {
                health
                    .down
                    .take()
                    .inspect(|_| tracing::info!(store = self.name, "a store is back"));
            }
            Err(StoreError::Unknown) => (health.has_lost_space, health.down) = (true, None),
            Err(error) => {
                let since = health.down.as_ref().map(|(since, _)| *since);
                if since.is_none() {
                    tracing::warn!(store = self.name, %error, "a store has failed");
                }
                health.down = Some((since.unwrap_or_else(Instant::now), error.to_string()));
            }
        }
        outcome.map_err(|error| self.named(error))
    }

    /// Asks whether it is there, which instance it is, and whether it still has the space.
    pub fn probe(&self, space: &str) -> Option<Instance> {
        let Health { down, is_suspect, damages_pages, .. } = self.health().clone();
        let mut instance = None;
        let mut ask = || {
            let has_space = match self.hasty.put(space, &[], &[]) {
                Err(StoreError::Unknown) => false,
                answer => answer.map(|()| true)?,
            };
            instance = Some(self.hasty.instance()?);
            if !has_space {
                return Err(StoreError::Unknown);
            }
            // One that answers may still be unable to read.
            let needs_test = down.is_some() || is_suspect || damages_pages;
            needs_test.then(|| self.passes_test(space)).transpose()
        };
        if let Ok(Some(has_passed)) = self.note(ask()) {
            let mut health = self.health();
            (health.is_suspect, health.damages_pages) = (false, !has_passed);
            match (damages_pages, has_passed) {
                (false, false) => tracing::error!(store = self.name, "a store damages pages"),
                (true, true) => tracing::info!(store = self.name, "a store is good again"),
                _ => {}
            }
        }
        instance.inspect(|instance| self.health().instance = Some(instance.clone()))
    }

    /// Whether it returns a page as it was given.
    fn passes_test(&self, space: &str) -> Result<bool, StoreError> {
        // No writer has this version. During a migration, the other host tests it too.
        let key = [Key { page: fastrand::u32(..).into(), version: 0 }];
        let (mut given, mut returned) = ([0; PAGE], [0; PAGE]);
        fastrand::fill(&mut given);
        self.hasty.put(space, &key, &given)?;
        let mut reads = (0..READS).map(|_| match self.hasty.get(space, &key, &mut returned) {
            Err(StoreError::Missing(_)) => Ok(false),
            read => read.map(|()| returned == given),
        });
        let has_passed = reads.find(|read| !matches!(read, Ok(false))).unwrap_or(Ok(false));
        self.bin.add(key.into());
        has_passed
    }

    /// What is wrong with it, in words.
    pub fn problem(&self) -> Option<String> {
        let problem = match &*self.health() {
            Health { down: Some((since, why)), .. } => {
                format!("{why}, for {} s", since.elapsed().as_secs())
            }
            Health { damages_pages: true, .. } => {
                "a test page fails its check, so it is given no pages until one passes".into()
            }
            Health { has_lost_space: true, .. } => StoreError::Unknown.to_string(),
            _ => return None,
        };
        Some(format!("store {}: {problem}", self.name))
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.bin.close();
    }
}
