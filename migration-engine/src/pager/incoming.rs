//! The pager's part in a migration, on the destination.

use yagura_api::peer::Pages;

use super::{Pager, Shared, State};
use crate::bitmap::Bitmap;
use crate::table::Status;
use crate::{Error, HUGE, PAGE, PageMeta, Result, huge_page_of, runs, versions_of};

impl Shared {
    /// Returns the page's earlier status, and its earlier replica.
    fn set_incoming(
        &self,
        state: &mut State,
        page: u64,
        status: Status,
        copy: Option<PageMeta>,
    ) -> Result<(Status, Option<PageMeta>)> {
        if status != Status::Zero {
            self.table.make_room(page)?;
        }
        let (was, is_remote) = (self.table.status(page), |it| u64::from(it == Status::Remote));
        state.remote = state.remote + is_remote(status) - is_remote(was);
        state.occupied =
            state.occupied + u64::from(status.is_resident()) - u64::from(was.is_resident());
        match status.is_resident() {
            true => state.clock.add(page),
            false => state.clock.remove(page),
        }
        Ok((was, self.table.set(page, status, copy)))
    }
}

impl Pager {
    /// Stops handling faults, since the kernel makes no huge page of holes that a userfaultfd handles.
    pub(crate) fn start_receiving(&self) -> Result<()> {
        Ok(self.shared.uffd.unregister()?)
    }

    pub(crate) fn finish_receiving(&self) -> Result<()> {
        let shared = &self.shared;
        shared.uffd.register_range(yagura_guest_ram::Mode::Page)?;
        let state = shared.state();
        if shared.file.allocated_pages()? == state.occupied {
            return Ok(());
        }
        // Something has touched a hole meanwhile, and its zeros must not pass for a remote page.
        let mut filled = Bitmap::new(shared.table.pages());
        shared.file.filled(|run| filled.add_run(run))?;
        let stray: Vec<_> =
            filled.pages().filter(|&page| !shared.table.status(page).is_resident()).collect();
        drop(state);
        Ok(shared.file.punch(runs(&stray).map(|(_, run)| run))?)
    }

    /// Makes the 2 MiB from `first` on resident as one huge page, if this pager could split that again.
    pub(crate) fn add_huge_page(&self, first: u64) -> Result<()> {
        let (shared, pages) = (&self.shared, huge_page_of(first));
        if shared.splitter.is_err() {
            return Ok(());
        }
        // Outside the lock, which all streams share.
        pages.clone().try_for_each(|page| shared.table.make_room(page))?;
        let mut state = shared.state();
        for page in pages.clone() {
            if shared.set_incoming(&mut state, page, Status::Dirty, None)?.0 == Status::Remote {
                return Err(Error::Protocol("received a huge page that has a stored page"));
            }
        }
        shared.table.set_has_huge_pages();
        state.huge.add_run(pages.clone());
        drop(state);
        if shared.file.make_huge(first) { Ok(()) } else { Ok(shared.file.allocate(pages)?) }
    }

    /// Records pages from the sender with this `epoch`. The carried ones are in the file already.
    pub(crate) fn record_incoming(&self, pages: &Pages, epoch: u32) -> Result<()> {
        let shared = &self.shared;
        let (mut holes, mut cleared, mut garbage) = (Vec::new(), Vec::new(), Vec::new());
        // Those of a huge page are resident already.
        let is_recorded = pages.huge_page.is_some_and(|first| {
            let is_within = |meta: &PageMeta| meta.number / HUGE == first / HUGE;
            !pages.carried.is_empty()
                && pages.carried.iter().all(is_within)
                && shared.state().huge.has(first)
        });
        let carried = if is_recorded { &[] } else { &pages.carried[..] };
        let carried = carried.iter().map(|meta| (meta.number, Status::Dirty, None));
        let stored = pages.stored.iter().map(|&meta| (meta.number, Status::Remote, Some(meta)));
        let zero = pages.zero.iter().map(|&page| (page, Status::Zero, None));
        pages.stored.iter().try_for_each(|meta| shared.table.make_room(meta.number))?;
        let mut state = shared.state();
        for (page, status, copy) in carried.chain(stored).chain(zero) {
            match status {
                Status::Remote if state.huge.has(page) => {
                    return Err(Error::Protocol("received a stored page within a huge page"));
                }
                Status::Zero if state.huge.has(page) => cleared.push(page),
                _ => {
                    let (was, old) = shared.set_incoming(&mut state, page, status, copy)?;
                    // Older replicas belong to the source until the commit.
                    garbage.extend(old.filter(|old| versions_of(epoch).contains(&old.version)));
                    holes.extend((was.is_resident() && !status.is_resident()).then_some(page));
                }
            }
        }
        let all_hot = pages.carried.iter().map(|meta| &meta.number).filter(|_| pages.hot);
        all_hot.chain(&pages.hot_pages).for_each(|&page| state.clock.was_hot(&shared.heat, page));
        drop(state);
        shared.stores.discard(garbage);
        cleared.iter().try_for_each(|page| shared.file.fill(page * PAGE as u64, &[0; PAGE]))?;
        Ok(shared.file.punch(runs(&holes).map(|(_, run)| run))?)
    }
}
