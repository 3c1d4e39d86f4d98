//! A real pager over this process's own mapping. It takes the right to use userfaultfd.

mod huge;
mod replicas;
mod resize;

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use memmap2::{MmapRaw, UncheckedAdvice};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use yagura_guest_ram::{GuestAddress, GuestRam, Region, allocated_bytes, split_marker};
use yagura_page_store::Store;

use self::replicas::FaultyStore;
use super::*;
use crate::Secret;

const PAGES: u64 = 8192;
const KEEP: u64 = 2048;

struct Guest {
    dir: tempfile::TempDir,
    ram: Arc<GuestRam>,
    map: MmapRaw,
    /// As QEMU's copy does, this keeps faults waiting while there is no pager.
    uffd: Uffd,
    stores: Vec<Arc<FaultyStore>>,
    split: Split,
}

type Wait = Box<dyn Fn() -> Result<()> + Send + Sync>;

struct FakeDrain(Option<Wait>);

impl Drain for FakeDrain {
    fn is_needed(&self) -> Result<bool> {
        Ok(self.0.is_some())
    }

    fn wait(&self) -> Result<()> {
        self.0.iter().try_for_each(|wait| wait())
    }
}

impl Guest {
    fn new(replicas: u32, store_pages: u64, random_eviction: bool) -> (Self, Arc<Pager>) {
        let dir = tempfile::tempdir_in("/dev/shm").unwrap();
        let path = dir.path().join("ram");
        yagura_guest_ram::create_file(&path, PAGES * PAGE as u64).unwrap();
        let ram = GuestRam::open(
            &path,
            vec![Region { start: GuestAddress(0), extent: Extent::of(0..PAGES) }],
        );
        let map =
            MmapRaw::map_raw(&std::fs::File::options().read(true).write(true).open(&path).unwrap())
                .unwrap();
        let uffd = Uffd::for_mapping(&map).expect("these tests need root, for userfaultfd");
        let open =
            |n: u32| FaultyStore::open(dir.path().join(n.to_string()), store_pages * PAGE as u64);
        let stores: Vec<_> = (0..replicas).map(open).map(Arc::new).collect();
        stores.iter().for_each(|store| store.reserve("vm", 0).unwrap());
        let keep_bytes = KEEP * PAGE as u64;
        let split = Split {
            drained: Vec::new(),
            space: "vm".into(),
            stores: vec![],
            replicas,
            keep_bytes,
            protect: Protect::All,
            random_eviction,
        };
        let guest = Self { dir, ram: ram.unwrap().into(), map, uffd, stores, split };
        let table = Table::create(&split_marker(&path), PAGES, &Secret::random(), 0).unwrap();
        let pager = guest.start(Pager::new, table);
        (guest, pager)
    }

    fn start(&self, how: fn(&Split, Parts) -> Result<Arc<Pager>>, table: Table) -> Arc<Pager> {
        let uffd = Uffd::new(
            self.uffd.as_fd().try_clone_to_owned().unwrap(),
            self.map.as_ptr() as u64,
            PAGES,
        );
        let named =
            self.stores.iter().map(|store| Some(("s".into(), store.clone() as Arc<dyn Store>)));
        let stores = Stores::new("vm", named.collect(), self.split.replicas)
            .unwrap()
            .ignoring_machines(true);
        let pager = how(
            &self.split,
            Parts {
                file: self.ram.shared().unwrap().clone(),
                uffd,
                pid: std::process::id(),
                table,
                stores,
                threads: 4,
            },
        )
        .unwrap();
        self.evict(&pager, Protect::All, None);
        while pager.shared.state().replica_stats.is_none() {
            thread::sleep(std::time::Duration::from_millis(1));
        }
        pager
    }

    /// As a new daemon does.
    fn restart(&self, pager: &Pager) -> Arc<Pager> {
        pager.stop();
        self.start(
            Pager::resume,
            Table::open(&split_marker(self.ram.shared().unwrap().path()), PAGES).unwrap(),
        )
    }

    fn evict(&self, pager: &Pager, protect: Protect, wait: Option<Wait>) {
        let classifier = PageClassifier::new(protect, self.ram.clone()).into();
        pager.start_evicting(0, classifier, Box::new(FakeDrain(wait))).unwrap();
    }

    fn word(&self, page: u64) -> &AtomicU64 {
        // SAFETY: within the mapping, aligned, and only ever used as an atomic.
        unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().add(page as usize * PAGE).cast()) }
    }

    /// Counts up in a third of the pages, at random, until told to stop.
    fn count(&self, third: u64, stop: &AtomicBool) {
        let (mut expected, mut random) = (vec![0; PAGES as usize], fastrand::Rng::with_seed(third));
        while !stop.load(Relaxed) {
            let page = random.u64(..PAGES / 3) * 3 + third;
            assert_eq!(self.word(page).load(Relaxed), expected[page as usize], "page {page}");
            if random.bool() {
                expected[page as usize] = random.u64(..3);
                self.word(page).store(expected[page as usize], Relaxed);
            }
        }
    }

    fn resident(&self) -> u64 {
        allocated_bytes(self.ram.shared().unwrap().path()) / PAGE as u64
    }
}

#[test]
fn no_write_is_lost_to_eviction_or_to_a_change_of_pager() {
    // The store has no room for copies of resident pages.
    let ((guest, mut pager), stop) =
        (Guest::new(1, PAGES - KEEP + 1024, true), AtomicBool::new(false));
    thread::scope(|scope| {
        let (guest, stop) = (&guest, &stop);
        let counters = [0, 1, 2].map(|third| scope.spawn(move || guest.count(third, stop)));
        let mut max_pages = 0;
        for _ in 0..10 {
            while pager.stats().page_ins < 3000
                && !counters.iter().any(|counter| counter.is_finished())
            {
                max_pages = guest.resident().max(max_pages);
                thread::sleep(std::time::Duration::from_millis(1));
            }
            // As if the daemon had died: no fault gets in past the budget while it stops.
            pager.shared.queue.close();
            thread::sleep(std::time::Duration::from_millis(5));
            pager = guest.restart(&pager);
        }
        stop.store(true, Relaxed);
        assert!(max_pages <= KEEP + 512, "{max_pages}");
    });
}

#[test]
fn clean_pages_are_not_sent_again_and_pinned_ones_stay() {
    let (guest, pager) = Guest::new(1, 2 * PAGES, false);
    let pin = guest.ram.pin([(100, 4)], Access::Write).unwrap();
    let sweep = || (0..PAGES).for_each(|page| assert_eq!(guest.word(page).load(Relaxed), page + 1));
    (0..PAGES).for_each(|page| guest.word(page).store(page + 1, Relaxed));
    while (200..PAGES).any(|page| pager.table().status(page) == Status::Dirty) {
        sweep();
    }
    let metas = || (200..PAGES).map(|page| pager.table().meta(page)).collect::<Vec<_>>();
    let (before, outs) = (metas(), pager.stats().page_outs);
    sweep();
    assert!(metas() == before && pager.stats().page_outs > outs + KEEP);
    assert!((100..104).all(|page| pager.table().status(page) == Status::Dirty));
    assert!(guest.resident() <= KEEP);
    drop(pin);

    // Dropping the mapping's entries, as the measuring of reads does, keeps clean pages protected.
    // SAFETY: the mapping is shared, so its contents stay.
    unsafe { guest.map.unchecked_advise(UncheckedAdvice::DontNeed).unwrap() };
    guest.word(PAGES - 1).store(7, Relaxed);
    guest.ram.write(GuestAddress(300 * PAGE as u64), &9u64.to_ne_bytes()).unwrap();
    for _ in 0..20 {
        (400..PAGES - 1).for_each(|page| _ = guest.word(page).load(Relaxed));
    }
    pager.unsplit(&Progress::new(Default::default())).unwrap();
    assert_eq!([PAGES - 1, 300, 301].map(|page| guest.word(page).load(Relaxed)), [7, 9, 302]);
    assert_eq!(guest.resident(), PAGES);
}

#[test]
fn pages_that_came_in_for_a_write_are_sent_again_only_if_they_changed() {
    for protect in [Protect::All, Protect::None] {
        let (guest, pager) = Guest::new(1, 2 * PAGES, false);
        guest.evict(&pager, protect, None);
        let add = |amount: u64, expected: u64| {
            for page in 0..PAGES {
                assert_eq!(guest.word(page).fetch_add(amount, Relaxed), expected, "page {page}");
            }
        };
        // As with KVM's asynchronous faults, each page is asked for as if to write it.
        let touch = |value| (0..PAGES).for_each(|page| guest.word(page).store(value, Relaxed));
        add(1, 0);
        while (0..PAGES).any(|page| pager.table().meta(page).is_none()) {
            touch(1);
        }
        let before = pager.stats();
        touch(1);
        let after = pager.stats();
        assert!(after.page_outs > before.page_outs + KEEP);
        assert!(
            after.uploads <= before.uploads + KEEP / 16,
            "{} {}",
            before.uploads,
            after.uploads
        );
        add(1, 1);
        add(1, 2);
    }
}

#[test]
fn while_a_device_pins_memory_the_guest_runs_on_and_nothing_written_is_evicted() {
    let ((guest, pager), is_pinned) =
        (Guest::new(1, 2 * PAGES, false), Arc::new(AtomicBool::new(true)));
    let flag = is_pinned.clone();
    let wait = move || match flag.load(Relaxed) {
        true => Err(crate::Error::Pinned("it has a VFIO device".into())),
        false => Ok(()),
    };
    guest.evict(&pager, Protect::All, Some(Box::new(wait)));
    (0..PAGES).for_each(|page| guest.word(page).store(1, Relaxed));
    assert_eq!(guest.resident(), PAGES);
    assert!(pager.stats().pinned.unwrap().contains("VFIO"));
    is_pinned.store(false, Relaxed);
    while guest.resident() > KEEP {
        thread::sleep(std::time::Duration::from_millis(10));
    }
    assert_eq!(pager.stats().pinned, None);
}

/// Makes each drain wait for QEMU's big lock, and the first one fail if asked to. Returns the lock.
fn drain_behind_a_lock(guest: &Guest, pager: &Pager, first_fails: bool) -> Arc<Mutex<()>> {
    let (big_lock, fails) = (Arc::new(Mutex::new(())), AtomicBool::new(first_fails));
    let drain_lock = big_lock.clone();
    let drain = move || match fails.swap(false, Relaxed) {
        true => Err(crate::Error::Machine("no answer".into())),
        false => {
            drop(lock(&drain_lock));
            Ok(())
        }
    };
    guest.evict(pager, Protect::All, Some(Box::new(drain)));
    big_lock
}

/// Reads pages under the lock. Returns whether the reads finished before the lock was released.
fn reads_under(big_lock: &Mutex<()>, guest: &Guest, pages: u64) -> bool {
    let (held, (done, wait)) = (lock(big_lock), std::sync::mpsc::channel());
    thread::scope(|scope| {
        scope.spawn(move || {
            (0..pages).for_each(|page| assert_eq!(guest.word(page).load(Relaxed), 0));
            done.send(())
        });
        let has_ended = wait.recv_timeout(std::time::Duration::from_secs(30)).is_ok();
        drop(held);
        has_ended
    })
}

#[test]
fn copying_a_paused_guest_does_not_deadlock_with_a_drain() {
    let (guest, pager) = Guest::new(1, 2 * PAGES, false);
    let big_lock = drain_behind_a_lock(&guest, &pager, false);
    pager.set_paused(true);
    assert!(reads_under(&big_lock, &guest, PAGES));
}

#[test]
fn a_failed_drain_does_not_block_a_fault_that_the_next_drain_waits_for() {
    let (guest, pager) = Guest::new(1, 2 * PAGES, false);
    assert!(reads_under(&drain_behind_a_lock(&guest, &pager, true), &guest, KEEP + 16));
}

#[derive(Clone, Debug)]
enum Step {
    Read(std::ops::Range<u64>),
    Write(std::ops::Range<u64>, u64),
    HostWrite(u64, u64),
    Pin(u64),
    ChangePager,
    LoseStore(usize),
    DrainStore(usize),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let run = || (0..PAGES, 1..2 * KEEP).prop_map(|(first, len)| first..PAGES.min(first + len));
    let step = prop_oneof![
        4 => run().prop_map(Step::Read),
        // Zero among them, which is stored nowhere.
        6 => (run(), 0..3u64).prop_map(|(run, value)| Step::Write(run, value)),
        2 => (0..PAGES, any::<u64>()).prop_map(|(page, value)| Step::HostWrite(page, value)),
        1 => (0..PAGES).prop_map(Step::Pin),
        2 => Just(Step::ChangePager),
        1 => (0..2usize).prop_map(Step::LoseStore),
        1 => (0..2usize).prop_map(Step::DrainStore),
    ];
    prop::collection::vec(step, 8..20)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 6, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
    #[test]
    fn memory_is_what_was_written_whatever_happens_to_its_pages(steps in steps()) {
        let ((guest, mut pager), mut pins) = (Guest::new(2, 2 * PAGES, false), Vec::new());
        let mut expected = vec![0; PAGES as usize];
        let wait_for_replicas = |pager: &Pager, other: usize| {
            let deadline = std::time::Instant::now() + std::time::Duration::from_secs(120);
            while guest.stores.iter().any(|store| store.put("vm", &[], &[]).is_err()) || pager.pages_per_store()[other].1 > 0 {
                assert!(std::time::Instant::now() < deadline, "the pages are never re-replicated");
                thread::sleep(std::time::Duration::from_millis(20));
            }
        };
        for step in steps.into_iter().chain([Step::Read(0..PAGES)]) {
            match step {
                Step::Read(mut run) => {
                    prop_assert_eq!(run.find(|&page| guest.word(page).load(Relaxed) != expected[page as usize]), None);
                }
                Step::Write(run, value) => run.for_each(|page| {
                    expected[page as usize] = value * page;
                    guest.word(page).store(value * page, Relaxed);
                }),
                Step::HostWrite(page, value) => {
                    expected[page as usize] = value;
                    guest.ram.write(GuestAddress(page * PAGE as u64), &value.to_ne_bytes()).unwrap();
                }
                Step::Pin(page) => pins.push((page, guest.ram.pin([(page, 1)], Access::Read).unwrap())),
                Step::ChangePager => pager = guest.restart(&pager),
                Step::LoseStore(store_index) => {
                    guest.stores[store_index].forget("vm").unwrap();
                    wait_for_replicas(&pager, 1 - store_index);
                }
                Step::DrainStore(store_index) => {
                    pager.drain(store_index, &Progress::new(Default::default())).unwrap();
                    prop_assert_eq!(pager.pages_per_store()[store_index].0, 0);
                    pager.stores().set_draining(store_index, false);
                    wait_for_replicas(&pager, 1 - store_index);
                }
            }
            prop_assert!(pins.iter().all(|(page, _)| pager.table().status(*page).is_resident()));
        }
        pager.stop();
    }
}
