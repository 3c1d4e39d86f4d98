//! What each page of RAM is used for.

use std::time::Instant;

use yagura_guest_ram::GuestAddress;

use crate::Result;

pub trait PageUsage {
    /// How many pages [`Self::classify`] visits.
    fn page_count(&self) -> u64;

    /// Visits all of RAM in address order.
    fn classify(&self, deadline: Instant, visit: &mut dyn FnMut(PageRun)) -> Result<()>;

    /// Whether a free page may be replaced by zeros. Kernels that poison free pages check their
    /// contents.
    fn ignores_free_pages(&self) -> bool;

    /// Visits the free runs among `pages` pages from `start` on. A running guest can, very rarely,
    /// make a page in use look free.
    fn free_runs(
        &self,
        start: GuestAddress,
        pages: u64,
        deadline: Instant,
        visit: &mut dyn FnMut(PageRun),
    ) -> Result<()>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageClass {
    Free,
    KernelCode,
    UserCode,
    PageCache,
    Anonymous,
    /// Other kernel memory, and any page whose class is uncertain.
    Kernel,
}

impl PageClass {
    /// In the order of their numbers.
    pub const ALL: [Self; 6] = [
        Self::Free,
        Self::KernelCode,
        Self::UserCode,
        Self::PageCache,
        Self::Anonymous,
        Self::Kernel,
    ];
}

/// Consecutive pages of one class.
#[derive(Clone, Copy, Debug)]
pub struct PageRun {
    pub start: GuestAddress,
    pub pages: u64,
    pub class: PageClass,
}
