//! Changing the budget of a pager that is in use.

use super::*;
use crate::Error;

const BYTES: u64 = KEEP * PAGE as u64;

fn lower(pager: &Pager, keep_bytes: u64) -> Result<()> {
    pager.lower_keep(keep_bytes, &Progress::new(Default::default()))
}

fn fill(guest: &Guest) {
    (0..PAGES).for_each(|page| guest.word(page).store(page + 1, Relaxed));
}

#[test]
fn no_write_is_lost_while_the_budget_goes_down_and_up() {
    let ((guest, pager), stop) = (Guest::new(1, 2 * PAGES, false), AtomicBool::new(false));
    let resident: Vec<_> = thread::scope(|scope| {
        let (guest, stop) = (&guest, &stop);
        let counters = [0, 1, 2].map(|third| scope.spawn(move || guest.count(third, stop)));
        let round = |_| {
            pager.set_keep(2 * BYTES);
            let deadline = Instant::now() + std::time::Duration::from_secs(60);
            while guest.resident() <= KEEP
                && Instant::now() < deadline
                && !counters.iter().any(|counter| counter.is_finished())
            {
                thread::sleep(std::time::Duration::from_millis(1));
            }
            (guest.resident(), lower(&pager, BYTES / 2).map(|()| guest.resident()))
        };
        let resident = (0..3).map(round).collect();
        stop.store(true, Relaxed);
        resident
    });
    for (raised, lowered) in resident {
        assert!(raised > KEEP && lowered.unwrap() <= KEEP / 2);
    }
}

#[test]
fn a_budget_is_not_lowered_below_twice_the_pinned_memory() {
    let (guest, pager) = Guest::new(1, 2 * PAGES, false);
    let pin = guest.ram.pin([(0, KEEP / 4 + 1)], Access::Read).unwrap();
    let error = lower(&pager, BYTES / 2).unwrap_err().to_string();
    assert!(error.contains("have pinned 2 MiB") && error.contains("at least 5 MiB"), "{error}");
    drop((pin, guest.ram.pin([(4096, KEEP / 8)], Access::Read).unwrap()));

    lower(&pager, BYTES / 2).unwrap();
    assert!(guest.ram.pin([(0, KEEP / 4 + 1)], Access::Read).is_err());
}

#[test]
fn the_old_budget_applies_again_after_a_cancel_or_a_full_store() {
    let (guest, pager) = Guest::new(1, PAGES - KEEP + 1024, false);
    fill(&guest);
    let cancelled = Progress::new(Default::default());
    cancelled.cancel();
    assert!(matches!(pager.lower_keep(BYTES / 8, &cancelled), Err(Error::Cancelled)));
    let error = lower(&pager, BYTES / 8).unwrap_err().to_string();
    assert!(error.contains("the store is full"), "{error}");

    assert_eq!(pager.shared.state().budget.max_pages, KEEP);
    (0..PAGES).for_each(|page| assert_eq!(guest.word(page).load(Relaxed), page + 1));
}
