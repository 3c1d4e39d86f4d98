//! Splits the huge pages that a migration has left, before a part of one is evicted.
//!
//! A hole in a huge page may turn out to be zeros, which the guest would read in place of the remote
//! page. So only a page that the kernel shows to be small is evicted. Nothing makes a huge page
//! while the VM is paged, so a small page stays small.

use std::io;
use std::os::fd::AsFd;

use yagura_guest_ram::Splitter;

use super::{Busy, Shared};
use crate::{HUGE, huge_page_of, runs};

impl Shared {
    /// Cancels the eviction of those of the sorted `victims` that stay part of a huge page, and removes
    /// them. Nothing may write to a victim without cancelling its eviction first.
    pub(super) fn split_huge_pages(&self, victims: &mut Vec<u64>) {
        let mut unsplit = Vec::new();
        for part in victims.chunk_by(|a, b| a / HUGE == b / HUGE) {
            if self.state().huge.has(part[0]) {
                let large = self.splitter.as_ref().ok().map(|it| self.split_huge_page(it, part));
                unsplit.extend(large.and_then(Result::ok).unwrap_or(part.into()));
            }
        }
        let mut state = self.state();
        unsplit.iter().for_each(|&page| state.cancel_eviction(page));
        state.unsplit_victims += unsplit.len() as u64;
        victims.retain(|page| unsplit.binary_search(page).is_err());
    }

    /// For victims in one huge page. Returns those that may still be part of it.
    fn split_huge_page(&self, splitter: &Splitter, victims: &[u64]) -> io::Result<Vec<u64>> {
        let large_among = |pages: &[u64]| {
            let each = runs(pages).map(|(_, run)| splitter.large_pages(run));
            each.collect::<io::Result<Vec<_>>>().map(|all| all.concat())
        };
        let all = huge_page_of(victims[0]);
        self.file.unmap(all.clone());
        splitter.split(victims[0], (self.process.as_fd(), self.uffd.base()))?;
        // Only this thread ends a page's residence.
        let resident: Vec<_> =
            all.clone().filter(|&page| self.table.status(page).is_resident()).collect();
        let mut large = large_among(&resident)?;
        if large.is_empty() {
            let mut state = self.state();
            all.for_each(|page| _ = state.huge.remove(page));
        }
        large.retain(|page| victims.binary_search(page).is_ok());
        for &page in &large {
            // The lock keeps the eviction from being cancelled, and so the page from changing.
            let state = self.state();
            if state.busy.get(&page) == Some(&Busy::Evicting) {
                splitter.split_unchanging(page)?;
            }
        }
        large_among(&large)
    }

    /// Why the VM must exceed its budget, if every resident page has been tried in vain.
    pub(super) fn unsplittable(&self, unsplit_victims: u64, occupied: u64) -> Option<String> {
        (unsplit_victims >= occupied).then(|| {
            let cause = match &self.splitter {
                Ok(_) => "another process maps them, or a device has pinned them".into(),
                Err(error) => format!("the daemon cannot read /proc/kpageflags: {error}"),
            };
            format!("no page can be evicted, because the VM's huge pages cannot be split: {cause}")
        })
    }
}
