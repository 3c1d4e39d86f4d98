//! Helpers for code that mixes threads and async tasks.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, thread};

use tokio::runtime::Handle;

/// For threads that have entered the runtime but are not its workers.
pub fn block_on<F: Future>(future: F) -> F::Output {
    Handle::current().block_on(future)
}

/// Ignores poisoning, since no invariant here spans a panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work` on a new thread that may block on the runtime.
pub fn spawn_thread(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let runtime = Handle::current();
    let run = move || {
        let _runtime = runtime.enter();
        work();
    };
    thread::Builder::new().name(name.into()).spawn(run).map(drop)
}
