//! Page stores for split VMs. A store sees neither encryption keys nor authentication tags, and is
//! not trusted: the reader of a page verifies it.
#![forbid(unsafe_code)]

mod client;
mod folder;
mod instance;
mod page_file;
mod saved;
mod server;
mod valkey;

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

pub use client::Remote;
pub use folder::Folder;
pub use instance::{Instance, Machine};
pub use page_file::unfilled_bytes;
pub use server::{serve, serve_connection};
pub use valkey::{Valkey, cluster_nodes, without_secrets};

pub const PAGE: usize = 4096;
/// The most pages in one put or get.
pub const MAX_PAGES: usize = 1024;
/// How many times pages are sent before corruption in transit counts as a failure.
const ATTEMPTS: usize = 4;

/// Names a page's contents within a space. Contents never change under one key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub page: u64,
    pub version: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the store is full. Give the VM another store, or raise this store's capacity and check \
         its free space. See stalled.md in the manual"
    )]
    Full,
    /// Lists at least one of the missing pages, but maybe not all.
    #[error("the store does not have page {}. Check that it runs with its previous --dir and \
        --save-dir. See stalled.md in the manual", .0.first().unwrap_or(&0))]
    Missing(Vec<u64>),
    #[error(
        "the store has lost this VM's pages, or never had room reserved for them. Check \
         that it runs with its previous --dir and --save-dir. See stalled.md in the manual"
    )]
    Unknown,
    #[error("{0}")]
    Refused(String),
    #[error("{}", .0.with_advice("The store must be running, and reachable from this host"))]
    Unreachable(#[from] yagura_api::channel::Error),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A space contains one VM's pages. Its name is random, and knowing the name grants access to it.
///
/// Every call is idempotent. Sizes are in pages.
pub trait Store: Send + Sync {
    fn instance(&self) -> Result<Instance>;

    /// The most that could be reserved for a space.
    fn room(&self, space: &str) -> Result<u64>;

    /// Creates the space if necessary, and reserves room for it. A space may exceed its reservation
    /// while the store has unreserved room.
    fn reserve(&self, space: &str, pages: u64) -> Result<()>;

    /// `data` is the pages, concatenated. Succeeds only if they arrived unchanged. With no keys, it
    /// tests whether the space still exists.
    fn put(&self, space: &str, keys: &[Key], data: &[u8]) -> Result<()>;

    fn get(&self, space: &str, keys: &[Key], data: &mut [u8]) -> Result<()>;

    fn delete(&self, space: &str, keys: &[Key]) -> Result<()>;

    /// Deletes every page of some versions.
    fn purge(&self, space: &str, versions: RangeInclusive<u64>) -> Result<()>;

    /// Deletes a space.
    fn forget(&self, space: &str) -> Result<()>;

    /// The same store with another timeout, for a caller that can fall back on another store.
    fn with_timeout(&self, _: Duration) -> Option<Arc<dyn Store>> {
        None
    }
}

/// No invariant here spans a panic, so a poisoned lock is as good as any.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
