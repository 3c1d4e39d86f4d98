//! Reads pages from any store that has them intact, and records which replicas are bad.

use yagura_page_store::{self as store, Store};

use super::member::{Member, READS};
use super::{Stores, keys};
use crate::{Error, PAGE, PageKeys, PageMeta, Result};

/// A replica that its store did not return intact, in several attempts.
#[derive(Clone, Copy, Debug)]
pub struct BadReplica {
    pub store_index: usize,
    pub page: u64,
    pub version: u64,
    /// If false, the replica failed its integrity check.
    pub is_missing: bool,
}

/// Pages that are being read, each into its position in `data`.
struct PendingRead<'a> {
    page_keys: &'a PageKeys,
    metas: &'a [PageMeta],
    data: &'a mut [u8],
    /// The indexes of those that are not there yet.
    pending: Vec<usize>,
}

impl PendingRead<'_> {
    /// Asks a store once for some of the pages. Returns those that it did not deliver, each with
    /// whether it is missing.
    fn attempt(
        &mut self,
        asked: &[usize],
        get: &impl Fn(&[PageMeta], &mut [u8]) -> Result<()>,
    ) -> Result<Vec<(usize, bool)>> {
        let (metas, mut scratch) =
            (Vec::from_iter(asked.iter().map(|&at| self.metas[at])), Vec::new());
        let is_all = asked.len() == self.metas.len();
        let buffer = if is_all {
            &mut *self.data
        } else {
            scratch.resize(asked.len() * PAGE, 0);
            &mut scratch[..]
        };
        match get(&metas, buffer) {
            Ok(()) => {}
            Err(Error::Store(name, store::Error::Missing(mut pages))) => {
                pages.sort_unstable();
                let missing =
                    asked.iter().filter(|&&at| pages.binary_search(&self.metas[at].number).is_ok());
                let missing: Vec<_> = missing.map(|&at| (at, true)).collect();
                let error = Error::Store(name, store::Error::Missing(pages));
                return if missing.is_empty() { Err(error) } else { Ok(missing) };
            }
            Err(error) => return Err(error),
        }
        let failed: Vec<_> =
            self.page_keys.decrypt(&metas, buffer).into_iter().map(|index| asked[index]).collect();
        for (&at, page) in asked.iter().zip(scratch.chunks_exact(PAGE)) {
            self.data[at * PAGE..][..PAGE].copy_from_slice(page);
        }
        self.pending
            .retain(|at| asked.binary_search(at).is_err() || failed.binary_search(at).is_ok());
        Ok(failed.into_iter().map(|at| (at, false)).collect())
    }

    /// Reads the pending pages that one store has intact, and returns its bad replicas.
    fn read_from(
        &mut self,
        space: &str,
        store_index: usize,
        member: &Member,
        store: &dyn Store,
    ) -> Result<Vec<BadReplica>> {
        let get = |metas: &[PageMeta], data: &mut [u8]| {
            member.record_outcome(store.get(space, &keys(metas), data))
        };
        let (mut asked, mut failures, mut bad) = (self.pending.clone(), Vec::new(), Vec::new());
        while !asked.is_empty() {
            for (at, is_missing) in self.attempt(&asked, &get)? {
                failures.resize(self.metas.len(), 0);
                failures[at] += 1;
                if failures[at] == READS {
                    let PageMeta { number: page, version, .. } = self.metas[at];
                    bad.push(BadReplica { store_index, page, version, is_missing });
                }
            }
            asked = self.pending.iter().copied().filter(|&at| failures[at] < READS).collect();
        }
        Ok(bad)
    }
}

impl Stores {
    /// Reads and decrypts pages. Returns the indexes of those that are unavailable, with the cause.
    pub(crate) fn get_each(
        &self,
        page_keys: &PageKeys,
        metas: &[PageMeta],
        mut data: &mut [u8],
        bad: &mut Vec<BadReplica>,
    ) -> Option<(Vec<usize>, Error)> {
        let (mut unread, mut cause, mut first) = (Vec::new(), None, 0);
        for alike in metas.chunk_by(|a, b| a.stores == b.stores) {
            let data =
                data.split_off_mut(..alike.len() * PAGE).expect("there is room for each page");
            let mut request =
                PendingRead { page_keys, metas: alike, data, pending: (0..alike.len()).collect() };
            let outcome = self.read(&mut request, bad);
            unread.extend(request.pending.iter().map(|at| first + at));
            first += alike.len();
            match outcome {
                // An unreachable store would time out for every group.
                Err(unreachable @ Error::Store(_, store::Error::Unreachable(_))) => {
                    unread.extend(first..metas.len());
                    return Some((unread, unreachable));
                }
                outcome => cause = cause.or(outcome.err()),
            }
        }
        cause.map(|cause| (unread, cause))
    }

    /// Like [`Self::get_each`], but fails unless all pages are read.
    pub(crate) fn get(
        &self,
        page_keys: &PageKeys,
        metas: &[PageMeta],
        data: &mut [u8],
        bad: &mut Vec<BadReplica>,
    ) -> Result<()> {
        self.get_each(page_keys, metas, data, bad).map_or(Ok(()), |(_, cause)| Err(cause))
    }

    /// For pages that are in the same stores.
    fn read(&self, request: &mut PendingRead, bad: &mut Vec<BadReplica>) -> Result<()> {
        let first = request.metas[0];
        let holders = self.in_order(first.stores, |health| health.has_verified_replica(&first));
        let short_attempts = holders
            .iter()
            .filter(|_| holders.len() > 1)
            .map(|holder| (holder, &holder.member.short_timeout_store));
        let (mut answered, mut cause) = (0u32, None);
        // Try the short timeout first, and then the full one: a slow store is better than none.
        for (holder, store) in
            short_attempts.chain(holders.iter().map(|holder| (holder, &holder.member.store)))
        {
            if answered & holder.bit() != 0 {
                continue;
            }
            match request.read_from(&self.space, holder.store_index, &holder.member, &**store) {
                Ok(bad_replicas) => {
                    let Some(&BadReplica { page, is_missing, .. }) = bad_replicas.first() else {
                        return Ok(());
                    };
                    answered |= holder.bit();
                    bad.extend(bad_replicas);
                    cause = Some(match is_missing {
                        true => holder.member.named(store::Error::Missing(vec![page])),
                        false => {
                            Error::CorruptedInStore { store: holder.member.name.clone(), page }
                        }
                    });
                }
                Err(error) => cause = Some(error),
            }
        }
        // A discounted replica may be back, as when its store is restarted with the right folder.
        for other in self.in_order(!first.stores, |health| health.down.is_none()) {
            if other.is_preferred {
                let _ = request.read_from(
                    &self.space,
                    other.store_index,
                    &other.member,
                    &*other.member.short_timeout_store,
                );
            }
        }
        match cause {
            _ if request.pending.is_empty() => Ok(()),
            Some(cause) => Err(cause),
            None => Err(Error::Table(format!(
                "page {} is in no store. See stalled.md in the \
                 manual, and report a bug",
                first.number
            ))),
        }
    }

    /// Reads one store's replicas of some pages, and returns those that are bad.
    pub(crate) fn check(
        &self,
        store_index: usize,
        page_keys: &PageKeys,
        metas: &[PageMeta],
        data: &mut [u8],
    ) -> Result<Vec<BadReplica>> {
        let Some(member) = self.members().get(store_index).cloned().flatten() else {
            return Ok(Vec::new());
        };
        let mut request =
            PendingRead { page_keys, metas, data, pending: (0..metas.len()).collect() };
        request.read_from(&self.space, store_index, &member, &*member.short_timeout_store)
    }
}
