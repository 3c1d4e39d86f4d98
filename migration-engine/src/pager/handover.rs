//! The pager's part in a migration, on the source.

use yagura_api::peer::Protection;

use super::{Busy, Pager};
use crate::bitmap::Bitmap;
use crate::table::Status;
use crate::{Error, PAGE, PageMeta, Result};

/// Where a split VM's page is.
#[derive(Clone, Copy)]
pub(crate) enum PageLocation {
    Zero,
    /// With its replica in a store, if that is current.
    Contents(Option<PageMeta>),
    Stored(PageMeta),
}

impl Pager {
    /// Whether any replica is, or may yet be, authenticated by [`Protection::Gmac`].
    pub fn may_store_gmac(&self) -> bool {
        let (table, evictor) = (&self.shared.table, self.shared.state().evictor.clone());
        let mut metas = table.used().filter_map(|page| table.meta(page));
        evictor.is_some_and(|evictor| evictor.classifier.is_selective())
            || metas.any(|meta| meta.protection() == Protection::Gmac)
    }

    pub(crate) fn start_dirty_log(&self) -> Result<()> {
        let pages = self.shared.table.pages();
        self.shared.state().dirty_log = Some(Bitmap::new(pages));
        // Any other page is logged when it comes in.
        let mut used = Bitmap::new(pages);
        used.extend(self.shared.table.used());
        Ok(used.runs().try_for_each(|run| self.shared.uffd.protect(run, true))?)
    }

    pub(crate) fn take_dirty_log(&self) -> Result<Bitmap> {
        let written = self.shared.state().dirty_log.as_mut().map(Bitmap::take).unwrap_or_default();
        written.runs().try_for_each(|run| self.shared.uffd.protect(run, true))?;
        Ok(written)
    }

    pub(crate) fn stop_dirty_log(&self) {
        self.shared.state().dirty_log = None;
    }

    /// The pages that may hold anything but zeros.
    pub(crate) fn touched(&self) -> Bitmap {
        let table = &self.shared.table;
        // A page whose fetch began before the dirty log started is logged when the fetch ends.
        let mut touched = Bitmap::new(table.pages());
        touched.extend(table.used().filter(|&page| table.status(page) != Status::Zero));
        touched
    }

    /// Reads sorted pages into their positions in `buffer`. Remote ones are read too if `fetch`,
    /// but stay remote.
    pub(crate) fn read(
        &self,
        pages: &[u64],
        buffer: &mut [u8],
        fetch: bool,
    ) -> Result<Vec<PageLocation>> {
        let (shared, snapshot) = (&self.shared, self.shared.stores.snapshot());
        loop {
            let (steady, state) = (shared.file.suspend_eviction(), shared.state());
            if pages.iter().any(|page| state.busy.get(page) == Some(&Busy::Fetching)) {
                drop(steady);
                drop(shared.wait(state));
                continue;
            }
            let find = |&page: &u64| match (shared.table.status(page), shared.table.meta(page)) {
                (Status::Zero, _) => Ok(PageLocation::Zero),
                (Status::Dirty, _) => Ok(PageLocation::Contents(None)),
                (Status::Clean, copy) => Ok(PageLocation::Contents(
                    copy.filter(|copy| snapshot.has_enough_replicas(copy)),
                )),
                (Status::Remote, copy) => copy.map(PageLocation::Stored).ok_or_else(|| {
                    Error::Table(format!(
                        "page {page} is in no store. See \
                         stalled.md in the manual, and report a bug"
                    ))
                }),
            };
            let mut found = pages.iter().map(find).collect::<Result<Vec<_>>>()?;
            drop(state);
            if found.iter().any(|found| matches!(found, PageLocation::Contents(_))) {
                crate::load(&shared.file, pages, buffer)?;
            }
            drop(steady);
            if !fetch {
                return Ok(found);
            }
            let is_outdated = |found: &PageLocation| matches!(found, PageLocation::Stored(copy) if !shared.table.has_version(copy));
            match self.read_stored(&mut found, buffer) {
                // It was written and evicted again meanwhile, and this version deleted.
                Err(Error::Store(_, yagura_page_store::Error::Missing(_)))
                    if found.iter().any(is_outdated) => {}
                outcome => return outcome.map(|()| found),
            }
        }
    }

    fn read_stored(&self, found: &mut [PageLocation], mut buffer: &mut [u8]) -> Result<()> {
        let stored = |found: &PageLocation| {
            if let PageLocation::Stored(copy) = found { Some(*copy) } else { None }
        };
        for alike in found.chunk_by_mut(|a, b| stored(a).is_some() == stored(b).is_some()) {
            let part =
                buffer.split_off_mut(..alike.len() * PAGE).expect("there is room for each page");
            let copies: Vec<_> = alike.iter().filter_map(stored).collect();
            if !copies.is_empty() {
                let mut bad = Vec::new();
                let got = self.shared.stores.get(&self.shared.keys, &copies, part, &mut bad);
                self.shared.record_bad_replicas(&mut self.shared.state(), &bad);
                got?;
                alike.fill(PageLocation::Contents(None));
            }
        }
        Ok(())
    }

    /// Deletes the replicas that were not handed over. Call it after the VM has migrated and this
    /// pager has stopped.
    pub(crate) fn discard_all_but(&self, handed_over: &Bitmap) {
        let table = &self.shared.table;
        let left = table.used().filter(|&page| !handed_over.has(page));
        self.shared.stores.discard(left.filter_map(|page| table.meta(page)).collect());
    }
}
