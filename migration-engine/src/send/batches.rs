//! Cuts the pages of a round into batches, in the order in which they get room on the main host.
//!
//! Pages that nearly fill an aligned 2 MiB travel as one batch, so that the destination can put them in
//! a huge page. The rest of that huge page then takes up room too, and none of it goes to a store.

use crate::bitmap::Bitmap;
use crate::{HUGE, huge_page_of};

/// For fewer pages, another thread is not worth starting.
pub const MIN_BATCH: u64 = 64;

/// Where the destination believes each page to be. Those in no set, it believes to be zero.
pub struct Placement {
    pub main: Bitmap,
    pub stored: Bitmap,
    /// Those of `stored` whose replicas were written by the source's pager.
    pub handed_over: Bitmap,
    /// All pages of the huge pages on the main host, whether or not they are in `main`.
    pub huge: Bitmap,
    /// How many pages are in `main` or `huge`.
    pub used: u64,
}

impl Placement {
    pub fn new(pages: u64) -> Self {
        let [main, stored, handed_over, huge] = [(); 4].map(|()| Bitmap::new(pages));
        Self { main, stored, handed_over, huge, used: 0 }
    }

    /// Gives the main host as many of a batch's `pages` as it has room for. Returns how many, and
    /// the first page of the huge page that they go into.
    pub fn admit(&mut self, pages: &[u64], batch: &Batch) -> (usize, Option<u64>) {
        let room = batch.limit.saturating_sub(self.used);
        let huge_page = pages.first().zip(batch.dense).and_then(|(&page, dense)| {
            let earlier = self.main.count_in_huge_page(page);
            (earlier + pages.len() as u64 >= dense && HUGE - earlier <= room).then(|| {
                self.used += HUGE - earlier;
                self.huge.add_run(huge_page_of(page));
                huge_page_of(page).start
            })
        });
        let carried =
            if huge_page.is_some() { pages.len() } else { pages.len().min(room as usize) };
        self.used += pages[..carried].iter().filter(|&&page| !self.huge.has(page)).count() as u64;
        self.main.extend(pages[..carried].iter().copied());
        (carried, huge_page)
    }
}

/// The pages to send, from the first to get room to the last. No page is in two sets.
pub struct Ranks {
    /// The main host has an older version of them.
    pub had_room: Bitmap,
    /// The guest was seen to use them.
    pub hot: Bitmap,
    /// The guest's kernel and code.
    pub essential: Bitmap,
    pub cold: Bitmap,
    /// They go to stores in any case.
    pub excess: Bitmap,
}

impl Ranks {
    /// No pages, of a memory as large as that of `like`.
    pub fn empty(like: &Bitmap) -> Self {
        let [had_room, hot, essential, cold, excess] = [(); 5].map(|()| like.like());
        Self { had_room, hot, essential, cold, excess }
    }

    pub fn count(&self) -> u64 {
        let Self { had_room, hot, essential, cold, excess } = self;
        [had_room, hot, essential, cold, excess].into_iter().map(Bitmap::count).sum()
    }
}

/// Sorted pages that one stream sends at one go.
#[derive(Default)]
pub struct Batch {
    pub pages: Vec<u64>,
    /// Whether the guest was seen to use them all, or else which of them.
    pub hot: bool,
    pub hot_pages: Vec<u64>,
    /// How full they may make the main host.
    pub limit: u64,
    /// If set, they make a huge page, provided that it gets this many pages that are not zero.
    pub dense: Option<u64>,
    /// Whether even those that are in a store already must go to the main host.
    pub must_fetch: bool,
}

/// Some of the main host's room is left for pages that turn out to be hot later.
pub fn room_for_cold(room: u64) -> u64 {
    room - room / 16
}

pub struct Batches {
    /// How many pages the main host may be given.
    room: u64,
    dense: Option<u64>,
    /// The pages that are not part of a new huge page.
    sparse: Ranks,
    hot: Bitmap,
    /// Pages in the huge pages that the main host already has.
    in_huge: Bitmap,
    /// Pages for new huge pages: those that have a page of a higher rank than cold, and the others.
    warm_huge: Bitmap,
    cold_huge: Bitmap,
}

impl Batches {
    /// `known` is the pages that the destination does not believe to be zero. A huge page needs
    /// `dense` pages, and without that number none is made.
    pub fn new(
        ranks: Ranks,
        placement: &Placement,
        known: &Bitmap,
        room: u64,
        dense: Option<u64>,
    ) -> Self {
        let Ranks { had_room, hot, essential, cold, excess } = ranks;
        let warm = had_room.clone().or(&hot).or(&essential);
        let (all, mut huge) = (warm.clone().or(&cold), [warm.like(), warm.like()]);
        let is_dense = |&first: &u64| {
            let count = |set: &Bitmap| set.count_in_huge_page(first);
            dense.is_some_and(|dense| count(&all) + count(&placement.main) >= dense)
                && [known, &placement.stored, &placement.huge, &excess].map(count) == [0; 4]
        };
        let mut candidates: Vec<_> = all.huge_pages().filter(is_dense).collect();
        candidates.sort_by_cached_key(|&first| HUGE - warm.count_in_huge_page(first));
        // The cold pages of a huge page must not take the room of another's warm ones.
        let mut spare = room_for_cold(room).saturating_sub(placement.used + warm.count());
        for first in candidates {
            match HUGE - warm.count_in_huge_page(first) {
                HUGE => huge[1].add_run(huge_page_of(first)),
                more if more <= spare => {
                    spare -= more;
                    huge[0].add_run(huge_page_of(first));
                }
                _ => {}
            }
        }
        let [warm_huge, cold_huge] = huge.map(|pages| pages.and(&all));
        let in_huge = all.or(&excess).and(&placement.huge);
        let (taken, all_hot) = (in_huge.clone().or(&warm_huge).or(&cold_huge), hot.clone());
        let [had_room, hot, essential, cold, excess] =
            [had_room, hot, essential, cold, excess].map(|pages| pages.without(&taken));
        let sparse = Ranks { had_room, hot, essential, cold, excess };
        Self { room, dense, sparse, hot: all_hot, in_huge, warm_huge, cold_huge }
    }

    /// Batches that make no huge page have up to `size` pages.
    pub fn iter(&self, size: usize) -> impl Iterator<Item = Batch> + Send {
        let (Ranks { had_room, hot, essential, cold, excess }, room) = (&self.sparse, self.room);
        cut(&self.in_huge, size, true, u64::MAX)
            .map(|batch| Batch { must_fetch: true, ..batch })
            .chain(cut(had_room, size, true, room))
            .chain(cut(hot, size, true, room))
            .chain(cut(essential, size, false, room_for_cold(room)))
            .chain(self.huge_pages(&self.warm_huge, room))
            .chain(self.huge_pages(&self.cold_huge, room_for_cold(room)))
            .chain(cut(cold, size, false, room_for_cold(room)))
            .chain(cut(excess, size, false, 0))
    }

    fn huge_pages(&self, among: &Bitmap, limit: u64) -> impl Iterator<Item = Batch> + Send {
        among.huge_pages().map(move |first| {
            let pages: Vec<_> = huge_page_of(first).filter(|&page| among.has(page)).collect();
            let hot_pages = pages.iter().copied().filter(|&page| self.hot.has(page)).collect();
            Batch { pages, hot: false, hot_pages, limit, dense: self.dense, must_fetch: false }
        })
    }
}

fn cut(pages: &Bitmap, size: usize, hot: bool, limit: u64) -> impl Iterator<Item = Batch> + Send {
    let mut pages = pages.pages();
    std::iter::from_fn(move || {
        let pages: Vec<_> = pages.by_ref().take(size).collect();
        (!pages.is_empty()).then(|| Batch { pages, hot, limit, ..Batch::default() })
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const PAGES: u64 = 8 * HUGE;
    const DENSE: u64 = HUGE / 8 * 7;

    /// Sends one round, as the streams do.
    fn send(placement: &mut Placement, mut ranks: Ranks, room: u64) {
        let known = placement.main.clone().or(&placement.stored);
        let all = ranks.hot.clone().or(&ranks.cold);
        ranks.had_room = placement.main.clone().and(&all);
        (ranks.hot, ranks.cold) =
            (ranks.hot.without(&ranks.had_room), ranks.cold.without(&ranks.had_room));
        for set in [&mut placement.main, &mut placement.stored] {
            *set = set.take().without(&all);
        }
        placement.used = placement.main.clone().or(&placement.huge).count();
        let mut sent = Vec::new();
        for batch in Batches::new(ranks, placement, &known, room, Some(DENSE)).iter(100) {
            // The source's pager may have evicted any page by now.
            assert!(batch.must_fetch || !batch.pages.iter().any(|&page| placement.huge.has(page)));
            let (carried, _) = placement.admit(&batch.pages, &batch);
            placement.stored.extend(batch.pages[carried..].iter().copied());
            sent.extend(batch.pages);
        }
        sent.sort_unstable();
        assert!(all.pages().eq(sent));
    }

    fn ranks(hot: impl IntoIterator<Item = u64>, used: impl IntoIterator<Item = u64>) -> Ranks {
        let mut ranks = Ranks::empty(&Bitmap::new(PAGES));
        ranks.hot.extend(hot);
        ranks.cold.extend(used.into_iter().filter(|&page| !ranks.hot.has(page)));
        ranks
    }

    #[test]
    fn dense_pages_become_huge_pages_but_displace_no_hot_page() {
        let mut placement = Placement::new(PAGES);
        send(&mut placement, ranks((0..PAGES).step_by(8), 0..PAGES), 4 * HUGE);
        assert!((0..PAGES).step_by(8).all(|page| placement.main.has(page)));
        assert_eq!(placement.huge.count(), 3 * HUGE);
    }

    fn runs() -> impl Strategy<Value = Vec<u64>> {
        let run = (0..PAGES, 0..2 * HUGE).prop_map(|(first, len)| first..PAGES.min(first + len));
        prop::collection::vec(run, 0..6).prop_map(|runs| runs.into_iter().flatten().collect())
    }

    proptest! {
        #[test]
        fn no_page_of_a_huge_page_is_stored_and_the_main_host_is_never_overfull(
            rounds in prop::collection::vec((runs(), runs()), 1..4),
            room in 0..PAGES,
        ) {
            let mut placement = Placement::new(PAGES);
            for (hot, used) in rounds {
                send(&mut placement, ranks(hot, used), room);
                prop_assert_eq!(placement.stored.clone().and(&placement.huge).count(), 0);
                prop_assert_eq!(placement.used, placement.main.clone().or(&placement.huge).count());
                prop_assert!(placement.used <= room);
            }
        }
    }
}
