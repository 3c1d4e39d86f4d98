//! Paging memory that has arrived in huge pages.

use std::fs::File;
use std::io::{PipeReader, PipeWriter};
use std::time::Duration;

use rustix::pipe::{SpliceFlags, splice};
use yagura_api::peer::Pages;

use super::*;
use crate::{HUGE, PageMeta};

/// Receives every page as part of a huge page, with each of its words set to `word`.
fn arrive(word: u64) -> (Guest, Arc<Pager>) {
    let (guest, pager) = Guest::new(1, 2 * PAGES, false);
    pager.suspend_eviction(true);
    pager.start_receiving().unwrap();
    let (file, contents) =
        (&pager.shared.file, word.to_ne_bytes().repeat(HUGE as usize * PAGE / 8));
    for first in (0..PAGES).step_by(HUGE as usize) {
        pager.add_huge_page(first).unwrap();
        file.fill(first * PAGE as u64, &contents).unwrap();
    }
    pager.finish_receiving().unwrap();
    assert_eq!(file.splitter().unwrap().large_pages(0..PAGES).unwrap().len() as u64, PAGES);
    (guest, pager)
}

/// Holds a reference to the huge page of each of `pages`, as direct I/O does, so none can be split.
fn pin_in_kernel(
    guest: &Guest,
    pages: impl IntoIterator<Item = u64>,
) -> Vec<(PipeReader, PipeWriter)> {
    let file = File::open(guest.ram.shared().unwrap().path()).unwrap();
    let pin = |page: u64| {
        let (pipe, mut offset) = (std::io::pipe().unwrap(), page * PAGE as u64);
        splice(&file, Some(&mut offset), &pipe.1, None, PAGE, SpliceFlags::empty()).unwrap();
        pipe
    };
    pages.into_iter().map(pin).collect()
}

fn wait_until(what: &str, condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

fn first_page_without(guest: &Guest, word: u64) -> Option<u64> {
    (0..PAGES).find(|&page| guest.word(page).load(Relaxed) != word)
}

#[test]
fn no_part_of_a_pinned_huge_page_is_evicted_even_by_the_next_daemon() {
    // With zero bytes, and without.
    for (word, restarts) in [(7, false), (u64::MAX, false), (7, true)] {
        let (guest, mut pager) = arrive(word);
        let _pins = pin_in_kernel(&guest, [0, 3 * HUGE + 9]);
        match restarts {
            true => pager = guest.restart(&pager),
            false => pager.suspend_eviction(false),
        }
        wait_until("the rest is evicted", || pager.shared.state().occupied <= KEEP);
        let is_resident = |page| pager.table().status(page).is_resident();
        assert!((0..HUGE).chain(3 * HUGE..4 * HUGE).all(is_resident));
        assert_eq!(first_page_without(&guest, word), None);
        assert!(guest.resident() <= KEEP);
    }
}

#[test]
fn if_no_huge_page_can_be_split_the_guest_runs_on_and_the_status_says_why() {
    let (guest, pager) = arrive(7);
    let pins = pin_in_kernel(&guest, (0..PAGES).step_by(HUGE as usize));
    pager.suspend_eviction(false);
    wait_until("the pager gives up", || pager.stats().pinned.is_some_and(|it| it.contains("huge")));
    assert_eq!(first_page_without(&guest, 7), None);
    drop(pins);
    wait_until("pages are evicted", || guest.resident() <= KEEP && pager.stats().pinned.is_none());
    assert_eq!(first_page_without(&guest, 7), None);
}

#[test]
fn no_write_is_lost_while_huge_pages_are_split() {
    let ((guest, pager), stop) = (arrive(0), AtomicBool::new(false));
    thread::scope(|scope| {
        let (guest, stop) = (&guest, &stop);
        let counters = [0, 1, 2].map(|third| scope.spawn(move || guest.count(third, stop)));
        thread::sleep(Duration::from_millis(20));
        pager.suspend_eviction(false);
        let has_failed = || counters.iter().any(|counter| counter.is_finished());
        wait_until("pages come back", || pager.stats().page_ins > 3000 || has_failed());
        stop.store(true, Relaxed);
    });
}

#[test]
fn a_hole_that_was_touched_while_pages_arrived_does_not_pass_for_a_remote_page() {
    let (guest, pager) = Guest::new(1, 2 * PAGES, false);
    pager.start_receiving().unwrap();
    guest.word(5).load(Relaxed);
    let stored = vec![PageMeta { number: 5, stores: 1, ..PageMeta::default() }];
    pager.record_incoming(&Pages { stored, ..Pages::default() }, 1).unwrap();
    assert_eq!(guest.resident(), 1);
    pager.finish_receiving().unwrap();
    assert_eq!(guest.resident(), 0);
}
