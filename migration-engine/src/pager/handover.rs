//! A pager's part in a migration, at either end.

use yagura_api::peer::Pages;

use super::{Busy, Pager};
use crate::bitmap::Bitmap;
use crate::table::Status;
use crate::{Error, PAGE, Result, Stamp, runs, versions_of};

/// What a split VM has of a page.
#[derive(Clone, Copy)]
pub(crate) enum Found {
    Zero,
    /// With its copy in a store, if that is current.
    Contents(Option<Stamp>),
    Stored(Stamp),
}

impl Pager {
    /// Notes pages from the sender with this `epoch`. The carried ones are in the file already.
    pub(crate) fn arrive(&self, pages: &Pages, epoch: u32) -> Result<()> {
        let (shared, mut holes, mut garbage) = (&self.shared, Vec::new(), Vec::new());
        let carried = pages.carried.iter().map(|stamp| (stamp.number, Status::Dirty, None));
        let stored = pages.stored.iter().map(|&stamp| (stamp.number, Status::Remote, Some(stamp)));
        let zero = pages.zero.iter().map(|&page| (page, Status::Zero, None));
        let mut state = shared.state();
        for (page, status, copy) in carried.chain(stored).chain(zero) {
            if status != Status::Zero {
                shared.table.make_room(page)?;
            }
            let was = shared.table.status(page);
            // Older copies are the source's until the commit.
            let old = shared.table.set(page, status, copy);
            garbage.extend(old.filter(|old| versions_of(epoch).contains(&old.version)));
            state.remote = state.remote + u64::from(status == Status::Remote)
                - u64::from(was == Status::Remote);
            state.occupied =
                state.occupied + u64::from(status.is_resident()) - u64::from(was.is_resident());
            if status.is_resident() {
                state.clock.add(page);
                if pages.hot {
                    state.clock.was_hot(&shared.heat, page);
                }
            } else if was.is_resident() {
                state.clock.remove(page);
                holes.push(page);
            }
        }
        drop(state);
        shared.stores.discard(garbage);
        Ok(shared.file.punch(runs(&holes).map(|(_, run)| run))?)
    }

    pub(crate) fn start_log(&self) -> Result<()> {
        let pages = self.shared.table.pages();
        self.shared.state().log = Some(Bitmap::new(pages));
        // Any other page is logged when it comes in.
        let mut used = Bitmap::new(pages);
        used.extend(self.shared.table.used());
        used.runs().try_for_each(|run| self.shared.uffd.protect(run, true))
    }

    pub(crate) fn take_log(&self) -> Result<Bitmap> {
        let written = self.shared.state().log.as_mut().map(Bitmap::take).unwrap_or_default();
        written.runs().try_for_each(|run| self.shared.uffd.protect(run, true))?;
        Ok(written)
    }

    pub(crate) fn stop_log(&self) {
        self.shared.state().log = None;
    }

    /// The pages that may hold anything but zeros.
    pub(crate) fn touched(&self) -> Bitmap {
        let table = &self.shared.table;
        // One that began to be filled before the log did is logged when it is in.
        let mut touched = Bitmap::new(table.pages());
        touched.extend(table.used().filter(|&page| table.status(page) != Status::Zero));
        touched
    }

    /// Reads sorted pages into their places in `buffer`. Remote ones are read too if `fetch`, but
    /// stay remote.
    pub(crate) fn read(&self, pages: &[u64], buffer: &mut [u8], fetch: bool) -> Result<Vec<Found>> {
        let (shared, census) = (&self.shared, self.shared.stores.census());
        loop {
            let (steady, state) = (shared.file.steady(), shared.state());
            if pages.iter().any(|page| state.busy.get(page) == Some(&Busy::Fetching)) {
                drop(steady);
                drop(shared.wait(state));
                continue;
            }
            let find = |&page: &u64| match (shared.table.status(page), shared.table.stamp(page)) {
                (Status::Zero, _) => Ok(Found::Zero),
                (Status::Dirty, _) => Ok(Found::Contents(None)),
                (Status::Clean, copy) => {
                    Ok(Found::Contents(copy.filter(|copy| census.suffices(copy))))
                }
                (Status::Remote, copy) => copy
                    .map(Found::Stored)
                    .ok_or_else(|| Error::Table(format!("page {page} is in no store"))),
            };
            let mut found = pages.iter().map(find).collect::<Result<Vec<_>>>()?;
            drop(state);
            if found.iter().any(|found| matches!(found, Found::Contents(_))) {
                crate::load(&shared.file, pages, buffer)?;
            }
            drop(steady);
            if !fetch {
                return Ok(found);
            }
            let is_outdated = |found: &Found| matches!(found, Found::Stored(copy) if !shared.table.has_version(copy));
            match self.read_stored(&mut found, buffer) {
                // It was written and evicted again meanwhile, and this copy deleted.
                Err(Error::Store(_, yagura_page_store::Error::Missing(_)))
                    if found.iter().any(is_outdated) => {}
                outcome => return outcome.map(|()| found),
            }
        }
    }

    fn read_stored(&self, found: &mut [Found], mut buffer: &mut [u8]) -> Result<()> {
        let stored =
            |found: &Found| if let Found::Stored(copy) = found { Some(*copy) } else { None };
        for alike in found.chunk_by_mut(|a, b| stored(a).is_some() == stored(b).is_some()) {
            let part =
                buffer.split_off_mut(..alike.len() * PAGE).expect("there is room for each page");
            let copies: Vec<_> = alike.iter().filter_map(stored).collect();
            if !copies.is_empty() {
                let mut bad = Vec::new();
                let got = self.shared.stores.get(&self.shared.keys, &copies, part, &mut bad);
                self.shared.write_off(&mut self.shared.state(), &bad);
                got?;
                alike.fill(Found::Contents(None));
            }
        }
        Ok(())
    }

    /// After the VM has left, and this pager has stopped: deletes the copies that did not go with it.
    pub(crate) fn discard_all_but(&self, handed_over: &Bitmap) {
        let table = &self.shared.table;
        let left = table.used().filter(|&page| !handed_over.has(page));
        self.shared.stores.discard(left.filter_map(|page| table.stamp(page)).collect());
    }
}
