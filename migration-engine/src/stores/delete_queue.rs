//! Deletes replicas in the background.

use std::sync::{Condvar, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use yagura_page_store::{Key, Store};

use crate::lock;

/// The keys that one store has yet to delete. Any that it never deletes are removed with the space.
#[derive(Default)]
pub struct DeleteQueue {
    contents: Mutex<Contents>,
    changed: Condvar,
}

#[derive(Default)]
struct Contents {
    keys: Vec<Key>,
    closed: bool,
}

impl DeleteQueue {
    /// A store that refuses to delete must not fill our memory too.
    const MAX_KEYS: usize = 1 << 21;

    pub fn add(&self, keys: Vec<Key>) {
        let mut contents = lock(&self.contents);
        let room = Self::MAX_KEYS.saturating_sub(contents.keys.len());
        contents.keys.extend(keys.into_iter().take(room));
        self.changed.notify_one();
    }

    pub fn close(&self) {
        lock(&self.contents).closed = true;
        self.changed.notify_one();
    }

    pub fn run(&self, space: &str, store: &dyn Store) {
        loop {
            let waited = self
                .changed
                .wait_while(lock(&self.contents), |queue| queue.keys.is_empty() && !queue.closed);
            let mut contents = waited.unwrap_or_else(PoisonError::into_inner);
            let (keys, is_last) = (std::mem::take(&mut contents.keys), contents.closed);
            drop(contents);
            if !keys.is_empty() && store.delete(space, &keys).is_err() && !is_last {
                self.add(keys);
                thread::sleep(Duration::from_secs(1));
            }
            if is_last {
                return;
            }
        }
    }
}
