//! A sparse set of pages, which allocates only for the parts of memory that it has pages in.

use std::ops::Range;

use crate::HUGE;

/// The words of a block, which stands for 128 MiB.
const WORDS: usize = 512;
pub const BLOCK: u64 = 64 * WORDS as u64;

#[derive(Clone, Debug, Default)]
pub struct Bitmap(Vec<Option<Box<[u64; WORDS]>>>);

impl Bitmap {
    /// An empty one, for pages below `pages`.
    pub fn new(pages: u64) -> Self {
        Self(vec![None; pages.div_ceil(BLOCK) as usize])
    }

    /// An empty one of the same size.
    pub fn like(&self) -> Self {
        Self(vec![None; self.0.len()])
    }

    /// Leaves this one empty.
    pub fn take(&mut self) -> Self {
        let empty = self.like();
        std::mem::replace(self, empty)
    }

    pub fn has(&self, page: u64) -> bool {
        let block = self.0[(page / BLOCK) as usize].as_ref();
        block.is_some_and(|words| words[(page % BLOCK / 64) as usize] >> (page % 64) & 1 == 1)
    }

    fn word(&mut self, page: u64) -> &mut u64 {
        &mut self.0[(page / BLOCK) as usize].get_or_insert_with(|| Box::new([0; WORDS]))
            [(page % BLOCK / 64) as usize]
    }

    pub fn add(&mut self, page: u64) {
        *self.word(page) |= 1 << (page % 64);
    }

    /// Returns whether the page was in the set.
    pub fn remove(&mut self, page: u64) -> bool {
        let was_in = self.has(page);
        if was_in {
            *self.word(page) &= !(1 << (page % 64));
        }
        was_in
    }

    pub fn add_run(&mut self, mut run: Range<u64>) {
        while !run.is_empty() {
            let len = (64 - run.start % 64).min(run.end - run.start);
            *self.word(run.start) |= u64::MAX >> (64 - len) << (run.start % 64);
            run.start += len;
        }
    }

    pub fn count(&self) -> u64 {
        self.0
            .iter()
            .flatten()
            .flat_map(|words| &**words)
            .map(|word| u64::from(word.count_ones()))
            .sum()
    }

    /// The words of the huge page that contains `page`.
    fn huge_page_words(&self, page: u64) -> &[u64] {
        let (block, first) = (&self.0[(page / BLOCK) as usize], page % BLOCK / HUGE * HUGE / 64);
        block.as_ref().map_or(&[], |words| &words[first as usize..][..HUGE as usize / 64])
    }

    /// How many pages it has in the huge page that contains `page`.
    pub fn count_in_huge_page(&self, page: u64) -> u64 {
        self.huge_page_words(page).iter().map(|word| u64::from(word.count_ones())).sum()
    }

    /// The first page of each huge page in which it has any.
    pub fn huge_pages(&self) -> impl Iterator<Item = u64> {
        let from = |page| self.next(page, true).map(|page| page / HUGE * HUGE);
        std::iter::successors(from(0), move |first| from(first + HUGE))
    }

    fn combine(mut self, other: &Self, how: impl Fn(u64, u64) -> u64) -> Self {
        for (ours, theirs) in self.0.iter_mut().zip(&other.0) {
            match (&mut *ours, theirs) {
                (Some(ours), Some(theirs)) => ours
                    .iter_mut()
                    .zip(&**theirs)
                    .for_each(|(ours, &theirs)| *ours = how(*ours, theirs)),
                (Some(_), None) if how(1, 0) == 0 => *ours = None,
                (None, Some(_)) if how(0, 1) == 1 => ours.clone_from(theirs),
                _ => {}
            }
        }
        self
    }

    pub fn or(self, other: &Self) -> Self {
        self.combine(other, |a, b| a | b)
    }

    pub fn and(self, other: &Self) -> Self {
        self.combine(other, |a, b| a & b)
    }

    pub fn without(self, other: &Self) -> Self {
        self.combine(other, |a, b| a & !b)
    }

    /// The first page from `from` on that is in the set, or that is not.
    fn next(&self, mut from: u64, is_in: bool) -> Option<u64> {
        let flip = if is_in { 0 } else { u64::MAX };
        loop {
            from = match self.0.get((from / BLOCK) as usize)? {
                None if is_in => (from / BLOCK + 1) * BLOCK,
                None => return Some(from),
                Some(words) => match (words[(from % BLOCK / 64) as usize] ^ flip) >> (from % 64) {
                    0 => (from / 64 + 1) * 64,
                    bits => return Some(from + u64::from(bits.trailing_zeros())),
                },
            };
        }
    }

    pub fn runs(&self) -> impl Iterator<Item = Range<u64>> {
        let mut end = 0;
        std::iter::from_fn(move || {
            let start = self.next(end, true)?;
            end = self.next(start, false).unwrap_or(self.0.len() as u64 * BLOCK);
            Some(start..end)
        })
    }

    pub fn pages(&self) -> impl Iterator<Item = u64> {
        self.runs().flatten()
    }
}

impl Extend<u64> for Bitmap {
    fn extend<I: IntoIterator<Item = u64>>(&mut self, pages: I) {
        pages.into_iter().for_each(|page| self.add(page));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    const PAGES: u64 = 3 * BLOCK;

    fn both() -> impl Strategy<Value = (Bitmap, BTreeSet<u64>)> {
        // Around the edges of blocks.
        prop::collection::vec((1..=3u64, 0..300u64, 0..200u64), 0..4).prop_map(|runs| {
            let (mut bitmap, mut set) = (Bitmap::new(PAGES), BTreeSet::new());
            for (block, before, len) in runs {
                let run = block * BLOCK - before..PAGES.min(block * BLOCK - before + len);
                bitmap.add_run(run.clone());
                set.extend(run);
            }
            (bitmap, set)
        })
    }

    proptest! {
        #[test]
        fn behaves_like_a_btree_set((a, one) in both(), (b, other) in both()) {
            prop_assert_eq!(a.count(), one.len() as u64);
            prop_assert!(other.iter().all(|&page| a.has(page) == one.contains(&page)));
            let huge_pages: BTreeSet<_> = one.iter().map(|page| page / HUGE * HUGE).collect();
            prop_assert!(a.huge_pages().eq(huge_pages));
            for first in a.huge_pages() {
                prop_assert_eq!(a.count_in_huge_page(first + 7), one.range(first..first + HUGE).count() as u64);
            }
            prop_assert!(a.clone().or(&b).pages().eq(&one | &other));
            prop_assert!(a.clone().and(&b).pages().eq(&one & &other));
            prop_assert!(a.without(&b).pages().eq(&one - &other));
        }
    }
}
