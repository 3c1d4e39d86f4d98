//! Reading pages back: from any store that has them right, and noting which copies are bad.

use yagura_page_store::{self as store, Store};

use super::member::{Member, READS};
use super::{Stores, keys};
use crate::{Error, Keys, PAGE, Result, Stamp};

/// A copy that its store did not return intact, in several attempts.
#[derive(Clone, Copy, Debug)]
pub struct BadCopy {
    pub place: usize,
    pub page: u64,
    pub version: u64,
    /// Or else it fails its check.
    pub is_missing: bool,
}

/// Pages that are being read, with a place for each in `data`.
struct Reading<'a> {
    opener: &'a Keys,
    stamps: &'a [Stamp],
    data: &'a mut [u8],
    /// The indexes of those that are not there yet.
    pending: Vec<usize>,
}

impl Reading<'_> {
    /// Asks a store once for some of the pages. Returns those that it did not deliver, each with
    /// whether it is missing.
    fn attempt(
        &mut self,
        asked: &[usize],
        get: &impl Fn(&[Stamp], &mut [u8]) -> Result<()>,
    ) -> Result<Vec<(usize, bool)>> {
        let (stamps, mut scratch) =
            (Vec::from_iter(asked.iter().map(|&at| self.stamps[at])), Vec::new());
        let is_all = asked.len() == self.stamps.len();
        let buffer = if is_all {
            &mut *self.data
        } else {
            scratch.resize(asked.len() * PAGE, 0);
            &mut scratch[..]
        };
        match get(&stamps, buffer) {
            Ok(()) => {}
            Err(Error::Store(name, store::Error::Missing(mut pages))) => {
                pages.sort_unstable();
                let missing = asked
                    .iter()
                    .filter(|&&at| pages.binary_search(&self.stamps[at].number).is_ok());
                let missing: Vec<_> = missing.map(|&at| (at, true)).collect();
                let error = Error::Store(name, store::Error::Missing(pages));
                return if missing.is_empty() { Err(error) } else { Ok(missing) };
            }
            Err(error) => return Err(error),
        }
        let failed: Vec<_> =
            self.opener.open(&stamps, buffer).into_iter().map(|index| asked[index]).collect();
        for (&at, page) in asked.iter().zip(scratch.chunks_exact(PAGE)) {
            self.data[at * PAGE..][..PAGE].copy_from_slice(page);
        }
        self.pending
            .retain(|at| asked.binary_search(at).is_err() || failed.binary_search(at).is_ok());
        Ok(failed.into_iter().map(|at| (at, false)).collect())
    }

    /// Takes what one store has intact of the pending pages, and returns its bad copies.
    fn take_from(
        &mut self,
        space: &str,
        place: usize,
        member: &Member,
        store: &dyn Store,
    ) -> Result<Vec<BadCopy>> {
        let get =
            |stamps: &[Stamp], data: &mut [u8]| member.note(store.get(space, &keys(stamps), data));
        let (mut asked, mut failures, mut bad) = (self.pending.clone(), Vec::new(), Vec::new());
        while !asked.is_empty() {
            for (at, is_missing) in self.attempt(&asked, &get)? {
                failures.resize(self.stamps.len(), 0);
                failures[at] += 1;
                if failures[at] == READS {
                    let Stamp { number: page, version, .. } = self.stamps[at];
                    bad.push(BadCopy { place, page, version, is_missing });
                }
            }
            asked = self.pending.iter().copied().filter(|&at| failures[at] < READS).collect();
        }
        Ok(bad)
    }
}

impl Stores {
    /// Gets pages, and opens them. Returns the indexes of those that cannot be had, with the cause.
    pub(crate) fn get_each(
        &self,
        opener: &Keys,
        stamps: &[Stamp],
        mut data: &mut [u8],
        bad: &mut Vec<BadCopy>,
    ) -> Option<(Vec<usize>, Error)> {
        let (mut unread, mut cause, mut first) = (Vec::new(), None, 0);
        for alike in stamps.chunk_by(|a, b| a.stores == b.stores) {
            let data =
                data.split_off_mut(..alike.len() * PAGE).expect("there is room for each page");
            let mut reading =
                Reading { opener, stamps: alike, data, pending: (0..alike.len()).collect() };
            let outcome = self.read(&mut reading, bad);
            unread.extend(reading.pending.iter().map(|at| first + at));
            first += alike.len();
            match outcome {
                // It would be waited for again and again.
                Err(away @ Error::Store(_, store::Error::Unreachable(_))) => {
                    unread.extend(first..stamps.len());
                    return Some((unread, away));
                }
                outcome => cause = cause.or(outcome.err()),
            }
        }
        cause.map(|cause| (unread, cause))
    }

    /// The same, for whoever needs all of them.
    pub(crate) fn get(
        &self,
        opener: &Keys,
        stamps: &[Stamp],
        data: &mut [u8],
        bad: &mut Vec<BadCopy>,
    ) -> Result<()> {
        self.get_each(opener, stamps, data, bad).map_or(Ok(()), |(_, cause)| Err(cause))
    }

    /// For pages that are in the same stores.
    fn read(&self, reading: &mut Reading, bad: &mut Vec<BadCopy>) -> Result<()> {
        let first = reading.stamps[0];
        let holders = self.in_order(first.stores, |health| health.vouches_for(&first));
        let hastily = holders
            .iter()
            .filter(|_| holders.len() > 1)
            .map(|holder| (holder, &holder.member.hasty));
        let (mut answered, mut cause) = (0u32, None);
        // One that is only slow is better than none.
        for (holder, store) in
            hastily.chain(holders.iter().map(|holder| (holder, &holder.member.store)))
        {
            if answered & holder.bit() != 0 {
                continue;
            }
            match reading.take_from(&self.space, holder.place, &holder.member, &**store) {
                Ok(its) => {
                    let Some(&BadCopy { page, is_missing, .. }) = its.first() else {
                        return Ok(());
                    };
                    answered |= holder.bit();
                    bad.extend(its);
                    cause = Some(match is_missing {
                        true => holder.member.named(store::Error::Missing(vec![page])),
                        false => Error::ForgedByStore { store: holder.member.name.clone(), page },
                    });
                }
                Err(error) => cause = Some(error),
            }
        }
        // A copy that was written off may be back, as when its store runs with the right folder again.
        for other in self.in_order(!first.stores, |health| health.down.is_none()) {
            if other.is_preferred {
                let _ = reading.take_from(
                    &self.space,
                    other.place,
                    &other.member,
                    &*other.member.hasty,
                );
            }
        }
        match cause {
            _ if reading.pending.is_empty() => Ok(()),
            Some(cause) => Err(cause),
            None => Err(Error::Table(format!("page {} is in no store", first.number))),
        }
    }

    /// Reads one store's copies of some pages, and returns those that are bad.
    pub(crate) fn check(
        &self,
        place: usize,
        opener: &Keys,
        stamps: &[Stamp],
        data: &mut [u8],
    ) -> Result<Vec<BadCopy>> {
        let Some(member) = self.members().get(place).cloned().flatten() else {
            return Ok(Vec::new());
        };
        let mut reading = Reading { opener, stamps, data, pending: (0..stamps.len()).collect() };
        reading.take_from(&self.space, place, &member, &*member.hasty)
    }
}
