//! Migrates a running VM's memory, and pages it afterwards.
//!
//! ```text
//! source: Tracker -> Sender --encrypted pages, tags in TLS--> Receiver -> RAM file
//!                       `--encrypted pages--> Stores <--encrypted pages--> Pager <-faults- QEMU
//! ```
//!
//! Pages are named by their number in the RAM file. Everything here blocks, on threads of its own.

mod bitmap;
mod classifier;
mod crypto;
pub mod pager;
pub mod policy;
mod progress;
pub mod protocol;
mod receive;
pub mod send;
mod stores;
mod table;
mod track;

use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use classifier::PageClassifier;
pub use crypto::{PageEncryptor, PageKeys, Secret, has_gmac, random_name, versions_of};
pub use progress::Progress;
pub use receive::{Receiver, Sink};
pub use stores::{MAX_STORES, NamedStore, Stores};
pub use table::Table;
pub use track::{ReadTracker, Tracker};

pub const PAGE: usize = 4096;
/// How many pages a huge page has.
const HUGE: u64 = yagura_guest_ram::PAGES_PER_HUGE_PAGE;

/// What is needed to find one version of a page in the stores, and to verify it.
pub type PageMeta = yagura_api::peer::Page;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Ram(#[from] yagura_guest_ram::Error),
    #[error("cannot {}: {}", .0, yagura_wire::os_error::with_remedy(.1))]
    Io(&'static str, io::Error),
    #[error("store {0}: {1}")]
    Store(String, yagura_page_store::Error),
    #[error(
        "store {store}: the replica of page {page} failed its integrity check: it was modified, \
         swapped or replayed. Start any other store that has a replica"
    )]
    CorruptedInStore { store: String, page: u64 },
    #[error(
        "page {0} failed its integrity check: it was modified in transit. Check the network \
         between the hosts"
    )]
    Corrupted(u64),
    #[error(
        "lost the connection to the other host: {}",
        .0.with_advice("Check the network and that host's daemon")
    )]
    Link(#[from] yagura_api::channel::Error),
    /// With the other host's error message.
    #[error("{0}")]
    Refused(String),
    #[error("{}", .0.why)]
    OtherImage(yagura_api::peer::OtherImage),
    #[error(
        "the other host violated the migration protocol: {0}. Report a bug, with both daemons' \
         logs"
    )]
    Protocol(&'static str),
    #[error(
        "the record of the VM's remote pages (the .split file beside its RAM file) is unusable: \
         {0}"
    )]
    Table(String),
    #[error("cannot evict pages to make room for a page: {0}")]
    NoRoom(String),
    #[error(
        "the migration does not converge: even when throttled, the guest writes faster than its \
         pages can be sent. Raise --downtime, or --bandwidth if you set it"
    )]
    NotConverging,
    #[error(transparent)]
    Vmm(#[from] yagura_vmm::Error),
    /// With the daemon's error message.
    #[error("{0}")]
    Machine(String),
    #[error("the VM's memory can be neither copied nor evicted while {0}")]
    Pinned(String),
    /// With the stores' problems.
    #[error("no other store is healthy enough to take the VM's pages{}. Repair a store, or add \
         one with `yagura store add`", .0.iter().flat_map(|problem| ["; ", problem]).collect::<String>())]
    NoHealthyStore(Vec<String>),
    #[error(
        "store {0} already has this VM's pages: it is one of the VM's stores under another \
         address, or has not yet deleted the pages that were drained from it. Use another store, \
         or try again later"
    )]
    SpaceExists(String),
    #[error("the job was cancelled")]
    Cancelled,
}

impl From<yagura_guest_ram::UffdError> for Error {
    fn from(error: yagura_guest_ram::UffdError) -> Self {
        Self::Io(error.action, error.errno.into())
    }
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Waits for the writes that write-protection does not see.
///
/// A direct read from a disk pins its page first and writes to it later, past any protection that came
/// in between. So does a CPU that runs a nested guest. The order is always: protect, drain, copy.
/// Either call fails with [`Error::Pinned`] if such writes do not end, and the VM may grow instead.
pub trait Drain: Send + Sync {
    /// Whether there can be any. It is asked each time, since devices come and go, and never waits for a page.
    fn is_needed(&self) -> Result<bool>;

    /// Returns once those that were under way have ended.
    fn wait(&self) -> Result<()>;
}

/// Makes the allocator return large buffers to the system when they are freed. By default glibc
/// learns to keep them, in each of the many threads that migrations start, so the daemon would keep
/// growing.
pub fn return_large_buffers() {
    // SAFETY: it only sets parameters of the allocator.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 512 << 10);
        // Smaller buffers stay, or each request to Valkey would fault its own in again.
        libc::mallopt(libc::M_TRIM_THRESHOLD, 1 << 20);
    }
}

trait IoContext<T> {
    fn io_context(self, what: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn io_context(self, what: &'static str) -> Result<T> {
        self.map_err(|error| Error::Io(what, error.into()))
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Groups sorted page numbers into runs, each with the index of its first page in `pages`.
fn runs(pages: &[u64]) -> impl Iterator<Item = (usize, std::ops::Range<u64>)> {
    pages.chunk_by(|a, b| a + 1 == *b).scan(0, |at, run| {
        *at += run.len();
        Some((*at - run.len(), run[0]..run[0] + run.len() as u64))
    })
}

/// Reads sorted pages from the file, end to end.
fn load(file: &yagura_guest_ram::SharedRam, pages: &[u64], buffer: &mut [u8]) -> Result<()> {
    load_with(|offset, part| file.load(offset, part), pages, buffer)
}

fn load_with(
    read_at: impl Fn(u64, &mut [u8]) -> Result<(), yagura_guest_ram::Error>,
    pages: &[u64],
    buffer: &mut [u8],
) -> Result<()> {
    for (at, run) in runs(pages) {
        read_at(run.start * PAGE as u64, &mut buffer[at * PAGE..][..run.count() * PAGE])?;
    }
    Ok(())
}

/// Keeps the pages for which `wanted` holds, closing the gaps in their contents.
fn retain(pages: &mut Vec<u64>, contents: &mut [u8], mut wanted: impl FnMut(u64, &[u8]) -> bool) {
    let (mut from, mut to) = (0, 0);
    pages.retain(|&page| {
        let keep = wanted(page, &contents[from..from + PAGE]);
        if keep && from != to {
            contents.copy_within(from..from + PAGE, to);
        }
        (from, to) = (from + PAGE, to + usize::from(keep) * PAGE);
        keep
    });
}

/// The pages of the huge page that contains `page`.
fn huge_page_of(page: u64) -> std::ops::Range<u64> {
    page / HUGE * HUGE..(page / HUGE + 1) * HUGE
}

fn is_zero(page: &[u8]) -> bool {
    page == [0; PAGE]
}
