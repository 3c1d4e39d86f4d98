//! Places for the pages of split VMs. A store sees neither a key nor a tag, and is believed in
//! nothing: whoever gets a page from it checks that page.
#![forbid(unsafe_code)]

mod client;
mod folder;
mod instance;
mod saved;
mod server;
mod shelf;
mod valkey;

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

pub use client::Remote;
pub use folder::Folder;
pub use instance::{Instance, Machine};
pub use server::{attend, serve};
pub use valkey::{Valkey, cluster_nodes, without_secrets};

pub const PAGE: usize = 4096;
/// The most pages in one put or get.
pub const MOST_PAGES: usize = 1024;
/// How often pages are sent before it counts as a failure that they arrive changed.
const ATTEMPTS: usize = 4;

/// Names a page's contents within a space. Contents never change under one key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub page: u64,
    pub version: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is full")]
    Full,
    /// At least one of those that were asked for, and maybe not all.
    #[error("it does not have page {}", .0.first().unwrap_or(&0))]
    Missing(Vec<u64>),
    #[error("it has lost this VM's pages, or never had room reserved for them")]
    Unknown,
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Unreachable(#[from] yagura_api::channel::Error),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A space holds one VM's pages. Its name is random, and knowing it is the right to use it.
///
/// Every call may be repeated without harm. Sizes are in pages.
pub trait Store: Send + Sync {
    fn instance(&self) -> Result<Instance>;

    /// The most that could be reserved for a space.
    fn room(&self, space: &str) -> Result<u64>;

    /// Makes a space if need be, and keeps room for it. It may take more while others leave some.
    fn reserve(&self, space: &str, pages: u64) -> Result<()>;

    /// `data` is the pages, end to end. It succeeds only if they arrived unchanged. With none, it tells
    /// whether the space is still there.
    fn put(&self, space: &str, keys: &[Key], data: &[u8]) -> Result<()>;

    fn get(&self, space: &str, keys: &[Key], data: &mut [u8]) -> Result<()>;

    fn delete(&self, space: &str, keys: &[Key]) -> Result<()>;

    /// Deletes every page of some versions.
    fn purge(&self, space: &str, versions: RangeInclusive<u64>) -> Result<()>;

    /// Deletes a space.
    fn forget(&self, space: &str) -> Result<()>;

    /// The same store, for a caller who has another to turn to.
    fn with_patience(&self, _: Duration) -> Option<Arc<dyn Store>> {
        None
    }
}

/// No invariant here spans a panic, so a poisoned lock is as good as any.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
