//! What to evict, and what to read ahead.
//!
//! Access to a resident page leaves no trace, so the clock learns from faults: a chunk that is
//! faulted in soon after its eviction is skipped for twice as many turns the next time.

use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// Pages are chosen in chunks, which are far cheaper to protect and to punch than single pages.
const CHUNK: u64 = u16::BITS as u64;
const MAX_LEVEL: u8 = 4;
const MAX_READ_AHEAD: u64 = 64;

/// How many more times the clock hand skips each chunk. It is separate from the clock so that the
/// host's own reads can raise it without a lock.
pub struct Heat(Box<[AtomicU8]>);

impl Heat {
    pub fn new(pages: u64) -> Self {
        Self((0..pages.div_ceil(CHUNK)).map(|_| AtomicU8::new(0)).collect())
    }

    #[inline]
    pub fn raise(&self, page: u64, to: u8) {
        let heat = &self.0[(page / CHUNK) as usize];
        if heat.load(Relaxed) < to {
            heat.store(to, Relaxed);
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Chunk {
    /// A bit for each page.
    resident: u16,
    level: u8,
    /// The value of `Clock::chosen` when this chunk was last evicted, unless it was faulted in
    /// since.
    evicted_at: Option<std::num::NonZeroU32>,
}

pub struct Clock {
    chunks: Vec<Chunk>,
    hand: usize,
    chosen: u32,
    /// A fault counts as soon after an eviction if fewer than this many chunks were evicted in
    /// between.
    soon: u32,
    random: Option<fastrand::Rng>,
}

impl Clock {
    pub fn new(pages: u64, budget: u64, random: bool) -> Self {
        let chunks = vec![Chunk::default(); pages.div_ceil(CHUNK) as usize];
        let random = random.then(fastrand::Rng::new);
        let mut clock = Self { chunks, hand: 0, chosen: 0, soon: 0, random };
        clock.set_budget(budget);
        clock
    }

    pub fn set_budget(&mut self, pages: u64) {
        self.soon = (pages / CHUNK / 2) as u32;
    }

    pub fn add(&mut self, page: u64) {
        self.chunks[(page / CHUNK) as usize].resident |= 1 << (page % CHUNK);
    }

    pub fn remove(&mut self, page: u64) {
        self.chunks[(page / CHUNK) as usize].resident &= !(1 << (page % CHUNK));
    }

    /// Records a fault.
    pub fn used(&mut self, heat: &Heat, page: u64) {
        let chunk = &mut self.chunks[(page / CHUNK) as usize];
        if let Some(evicted_at) = chunk.evicted_at.take() {
            let soon = self.chosen.wrapping_sub(evicted_at.get()) < self.soon;
            chunk.level = if soon { MAX_LEVEL.min(chunk.level + 1) } else { chunk.level / 2 };
        }
        heat.raise(page, 1 << chunk.level);
    }

    /// Records that the source of the migration saw the page in use.
    pub fn was_hot(&mut self, heat: &Heat, page: u64) {
        self.chunks[(page / CHUNK) as usize].level = MAX_LEVEL / 2;
        self.used(heat, page);
    }

    fn pages(&self, index: usize) -> impl Iterator<Item = u64> + use<> {
        let resident = self.chunks[index].resident;
        (0..CHUNK)
            .filter(move |bit| resident >> bit & 1 == 1)
            .map(move |bit| index as u64 * CHUNK + bit)
    }

    pub fn resident(&self) -> impl Iterator<Item = u64> {
        (0..self.chunks.len()).flat_map(|index| self.pages(index))
    }

    /// Offers resident pages, the coldest first, until `take` has said yes to `count` of them.
    pub fn choose(&mut self, heat: &Heat, count: u64, mut take: impl FnMut(u64) -> bool) {
        let mut taken = 0;
        // By then every chunk has been cold once.
        for _ in 0..self.chunks.len() * (2 + (1 << MAX_LEVEL)) {
            self.hand = match &mut self.random {
                Some(random) => random.usize(..self.chunks.len()),
                None => (self.hand + 1) % self.chunks.len(),
            };
            if self.chunks[self.hand].resident == 0 {
                continue;
            }
            if let (None, warmth @ 1..) = (&self.random, heat.0[self.hand].load(Relaxed)) {
                heat.0[self.hand].store(warmth - 1, Relaxed);
                continue;
            }
            self.chosen = self.chosen.wrapping_add(1);
            self.chunks[self.hand].evicted_at = self.chosen.try_into().ok();
            for page in self.pages(self.hand) {
                taken += u64::from(take(page));
                if taken == count {
                    return;
                }
            }
        }
    }
}

/// Follows a few streams of faults, and reads further ahead the longer one goes on.
#[derive(Default)]
pub struct ReadAhead {
    /// The pages last fetched for each stream, the latest first.
    streams: [Range<u64>; 8],
}

impl ReadAhead {
    /// How many pages to fetch for a fault.
    pub fn window(&self, page: u64) -> u64 {
        let stream = self.streams.iter().find(|stream| stream.end == page && !stream.is_empty());
        stream.map_or(1, |stream| MAX_READ_AHEAD.min(4 * (stream.end - stream.start)))
    }

    pub fn fetched(&mut self, pages: Range<u64>) {
        let old = self.streams.iter().position(|stream| stream.end == pages.start);
        let last = old.unwrap_or(self.streams.len() - 1);
        self.streams[..=last].rotate_right(1);
        self.streams[0] = pages;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_working_set_stays_resident_during_a_scan() {
        const PAGES: u64 = 64 * 1024;
        const BUDGET: u64 = 4096;
        let misses = |random| {
            let (mut clock, heat) = (Clock::new(PAGES, BUDGET, random), Heat::new(PAGES));
            let (mut resident, mut misses) = (BTreeSet::new(), 0);
            for step in 0..4 * PAGES {
                for (page, is_hot) in [(1024 + step % (PAGES - 1024), false), (step % 1024, true)] {
                    if resident.insert(page) {
                        clock.add(page);
                        clock.used(&heat, page);
                        misses += u64::from(is_hot);
                    }
                }
                if resident.len() as u64 > BUDGET {
                    let mut victims = Vec::new();
                    clock.choose(&heat, 128, |page| {
                        resident.remove(&page).then(|| victims.push(page)).is_some()
                    });
                    victims.into_iter().for_each(|page| clock.remove(page));
                }
            }
            misses
        };
        assert!(misses(false) * 4 < misses(true), "{} and {}", misses(false), misses(true));
    }

    #[test]
    fn only_sequential_faults_are_read_ahead() {
        let (mut ahead, mut page, mut windows) = (ReadAhead::default(), 1000, Vec::new());
        for stray in 0..5 {
            windows.push(ahead.window(page));
            ahead.fetched(page..page + windows[stray]);
            page += windows[stray];
            assert_eq!(ahead.window(10 * stray as u64), 1);
            ahead.fetched(10 * stray as u64..10 * stray as u64 + 1);
        }
        assert_eq!(windows, [1, 4, 16, 64, 64]);
    }
}
