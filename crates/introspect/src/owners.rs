//! Which processes a page belongs to.

use std::ops::Range;
use std::time::Instant;

use yagura_guest_ram::GuestAddress;

use crate::Result;

pub trait PageOwners: Send + Sync {
    /// The processes that map the page at an address.
    fn page_users(&self, page: GuestAddress, deadline: Instant) -> Result<Vec<PageUser>>;

    /// Lets `work` look up the owners of pages without fetching any remote page. Fails if even the
    /// process list cannot be read that way.
    fn survey(&self, deadline: Instant, work: &mut dyn FnMut(&dyn Survey)) -> Result<()>;

    /// Fetches the remote pages that every survey needs.
    fn prepare_survey(&self, deadline: Instant) -> Result<()>;
}

/// A process that maps a page, and where.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PageUser {
    pub pid: u32,
    pub address: u64,
}

/// A process that has its own address space.
#[derive(Clone, Debug)]
pub struct Owner {
    pub pid: u32,
    pub start_ns: u64,
    pub name: Vec<u8>,
}

/// What a page contains, if that is certain.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PageKind {
    /// Part of the system's own image.
    KernelCode,
    /// Part of a file that is mapped executable, and that no process maps for writing.
    UserCode,
    Anonymous,
}

/// The kinds of pages that a caller asks about. Ruling out a kind takes far less time than confirming it.
#[derive(Clone, Copy)]
pub struct PageKinds {
    pub code: bool,
    pub anonymous: bool,
}

/// The guest's processes and their pages, as far as resident memory shows them. Owners are
/// identified by their index in [`Self::owners`]. `None` means that the answer is uncertain.
pub trait Survey {
    fn owners(&self) -> &[Owner];

    /// Classifies a page of a `wanted` kind, and fills `users` with every owner that may map it and the address of
    /// that mapping.
    fn page_kind(
        &self,
        page: GuestAddress,
        wanted: PageKinds,
        users: &mut Vec<(usize, u64)>,
    ) -> Option<PageKind>;

    /// The address range of the code of an owner's main program.
    fn code(&self, owner: usize) -> Option<Range<u64>>;

    fn read(&self, owner: usize, address: u64, buffer: &mut [u8]) -> Option<()>;
}
