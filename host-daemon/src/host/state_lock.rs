//! The locks that keep two daemons, or a daemon and a keeper, from controlling the same VMs.

use std::fs::File;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::host::error::{Context, Error};

/// The longest that a keeper holds the state folder's lock.
pub const MAX_KEEPER_TIME: Duration = Duration::from_secs(3);

pub async fn lock_file(path: &Path, time_limit: Duration) -> Result<File, Error> {
    let (file, deadline) = (File::create(path).at(path)?, Instant::now() + time_limit);
    while file.try_lock().is_err() {
        if Instant::now() >= deadline {
            return Err(Error::AlreadyRunning(path.into()));
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok(file)
}
