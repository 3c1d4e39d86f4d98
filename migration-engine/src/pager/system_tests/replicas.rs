//! Stores that damage, lose and forget pages.

use std::fs;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::RwLock;
use std::time::Duration;

use yagura_page_store::{self as store, Folder, Instance, Key};

use super::*;
use crate::PageMeta;

/// The real store, which can be restarted and can have its answers changed.
pub struct FaultyStore {
    path: PathBuf,
    capacity: u64,
    folder: RwLock<Option<Folder>>,
    /// How many of the next reads have a bit flipped.
    flips: AtomicU64,
    pages_put: AtomicU64,
    /// While it is set, reads fail.
    is_unreadable: AtomicBool,
}

impl FaultyStore {
    pub fn open(path: PathBuf, capacity: u64) -> Self {
        let folder = Some(Folder::open(&path, capacity).unwrap()).into();
        let (flips, pages_put, is_unreadable) = Default::default();
        Self { path, capacity, folder, flips, pages_put, is_unreadable }
    }

    fn with<T>(&self, work: impl FnOnce(&Folder) -> T) -> T {
        work(self.folder.read().unwrap().as_ref().unwrap())
    }

    fn file(&self) -> PathBuf {
        self.path.join("vm.pages")
    }

    fn restart_with(&self, contents: &[u8]) {
        let mut folder = self.folder.write().unwrap();
        *folder = None;
        fs::write(self.file(), contents).unwrap();
        *folder = Some(Folder::open(&self.path, self.capacity).unwrap());
    }

    /// Corrupts a replica without a restart, so that the pager does not notice.
    fn damage(&self, meta: &PageMeta) {
        let key = [Key { page: meta.number, version: meta.version }];
        self.with(|folder| folder.put("vm", &key, &[1; PAGE])).unwrap();
    }
}

impl Store for FaultyStore {
    fn instance(&self) -> store::Result<Instance> {
        self.with(Folder::instance)
    }

    fn room(&self, space: &str) -> store::Result<u64> {
        self.with(|folder| folder.room(space))
    }

    fn reserve(&self, space: &str, pages: u64) -> store::Result<()> {
        self.with(|folder| folder.reserve(space, pages))
    }

    fn put(&self, space: &str, keys: &[Key], data: &[u8]) -> store::Result<()> {
        self.pages_put
            .fetch_add(keys.iter().filter(|key| key.version != 0).count() as u64, Relaxed);
        self.with(|folder| folder.put(space, keys, data))
    }

    fn get(&self, space: &str, keys: &[Key], data: &mut [u8]) -> store::Result<()> {
        if self.is_unreadable.load(Relaxed) {
            return Err(store::Error::Refused("its disk has failed".into()));
        }
        self.with(|folder| folder.get(space, keys, data))?;
        data[0] ^=
            u8::from(self.flips.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok());
        Ok(())
    }

    fn delete(&self, space: &str, keys: &[Key]) -> store::Result<()> {
        self.with(|folder| folder.delete(space, keys))
    }

    fn purge(&self, space: &str, versions: RangeInclusive<u64>) -> store::Result<()> {
        self.with(|folder| folder.purge(space, versions))
    }

    fn forget(&self, space: &str) -> store::Result<()> {
        self.with(|folder| folder.forget(space))
    }
}

#[track_caller]
fn eventually(what: &str, holds: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !holds() {
        assert!(Instant::now() < deadline, "it never happens that {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

impl Guest {
    fn fill(&self, pager: &Pager, value: u64) {
        (0..PAGES).for_each(|page| self.word(page).store(value + page, Relaxed));
        eventually("all is at rest", || {
            let state = pager.shared.state();
            !state.evicting && state.occupied <= state.budget.eviction_threshold()
        });
        is_replicated(pager);
    }

    #[track_caller]
    fn expect(&self, value: u64) {
        assert_eq!((0..PAGES).find(|&page| self.word(page).load(Relaxed) != value + page), None);
    }

    fn pages_put(&self) -> u64 {
        self.stores.iter().map(|store| store.pages_put.load(Relaxed)).sum()
    }
}

#[track_caller]
fn is_replicated(pager: &Pager) {
    eventually("each page has its verified copies", || {
        let snapshot = pager.stores().snapshot();
        let is_under_replicated =
            |meta: PageMeta| snapshot.verified(&meta).stores < snapshot.replicas;
        !pager.shared.remote_metas().any(is_under_replicated) && pager.stats().short_bytes == 0
    });
}

#[test]
fn a_bad_read_is_retried_and_only_a_bad_page_is_repaired() {
    let (guest, pager) = Guest::new(2, 2 * PAGES, false);
    guest.fill(&pager, 1);
    guest.stores[0].flips.store(2, Relaxed);
    eventually("the scrub has met both", || guest.stores[0].flips.load(Relaxed) == 0);
    assert_eq!((pager.stats().bad_copies, pager.stores().problems()), (0, vec![]));

    // Nobody but the scrub reads it.
    let (before, next) = (guest.pages_put(), pager.table().scrub_page().load(Relaxed) + 512);
    let meta = pager.shared.remote_metas().find(|meta| meta.number >= next).unwrap();
    guest.stores[1].damage(&meta);
    eventually("it has new copies", || !pager.table().has_version(&meta));
    is_replicated(&pager);
    assert_eq!((guest.pages_put() - before, pager.stats().bad_copies), (2, 1));
    guest.stores[0].forget("vm").unwrap();
    guest.expect(1);
}

#[test]
fn a_store_that_corrupts_every_page_is_excluded_and_refilled_once_it_recovers() {
    let (guest, pager) = Guest::new(2, 2 * PAGES, false);
    guest.fill(&pager, 1);
    guest.stores[0].flips.store(u64::MAX, Relaxed);
    eventually("it is found out", || {
        pager.stores().problems().concat().contains("failed its integrity check")
    });
    let before = guest.stores[0].pages_put.load(Relaxed);
    (0..PAGES).for_each(|page| guest.word(page).store(2 + page, Relaxed));
    assert_eq!(guest.stores[0].pages_put.load(Relaxed), before);
    eventually("the lack shows", || pager.stats().short_bytes > 0);

    guest.stores[0].flips.store(0, Relaxed);
    is_replicated(&pager);
    guest.stores[1].is_unreadable.store(true, Relaxed);
    guest.expect(2);
}

#[test]
fn a_store_restarted_from_an_older_state_is_repaired_after_a_daemon_restart() {
    let (guest, pager) = Guest::new(2, 3 * PAGES, false);
    guest.fill(&pager, 1);
    let older = fs::read(guest.stores[0].file()).unwrap();
    guest.fill(&pager, 2);

    // What has been verified stays so.
    let pager = guest.restart(&pager);
    assert_eq!((pager.stats().short_bytes, pager.stats().unverified_bytes), (0, 0));

    pager.stop();
    guest.stores[0].restart_with(&older);
    guest.stores[0].is_unreadable.store(true, Relaxed);
    let pager = guest.restart(&pager);
    assert_eq!(pager.stats().short_bytes, pager.stats().remote_bytes);
    guest.stores[0].is_unreadable.store(false, Relaxed);
    is_replicated(&pager);
    assert!(pager.stats().bad_copies > PAGES / 2);
    guest.stores[1].is_unreadable.store(true, Relaxed);
    guest.expect(2);
}

#[test]
fn the_only_replica_counts_again_when_its_store_recovers_it() {
    let (guest, pager) = Guest::new(1, 3 * PAGES, false);
    let empty = fs::read(guest.stores[0].file()).unwrap();
    guest.fill(&pager, 1);
    let whole = fs::read(guest.stores[0].file()).unwrap();
    guest.stores[0].restart_with(&empty);
    eventually("the loss shows", || pager.stats().unreadable_bytes == pager.stats().remote_bytes);
    guest.stores[0].restart_with(&whole);
    is_replicated(&pager);
    guest.expect(1);
}

#[test]
fn two_stores_on_one_machine_count_as_one() {
    let (guest, pager) = Guest::new(2, PAGES, false);
    pager.stop();
    let named =
        guest.stores.iter().map(|store| Some(("s".into(), store.clone() as Arc<dyn Store>)));
    let stores = Stores::new("vm", named.collect(), 2).unwrap();
    stores.identify().unwrap();
    assert_eq!((stores.machines(None), stores.problems().len()), (1, 1));
    let mut metas = [PageMeta { version: 1, ..PageMeta::default() }];
    assert!(stores.put(&mut metas, &[0; PAGE], 2).is_err());
    stores.put(&mut metas, &[0; PAGE], 1).unwrap();
    assert_eq!((metas[0].stores, stores.snapshot().plausible(&metas[0]).machines), (0b11, 1));
}

/// The files were written by the pager and the stores of commit 4b30e12.
#[test]
fn a_vm_that_was_split_in_format_1_keeps_its_pages() {
    let (guest, pager) = Guest::new(2, PAGES, false);
    pager.stop();
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/split-format-1");
    fs::copy(fixtures.join("ram.split"), guest.dir.path().join("ram.split")).unwrap();
    for (store_index, store) in guest.stores.iter().enumerate() {
        store.restart_with(&fs::read(fixtures.join(format!("{store_index}.pages"))).unwrap());
    }
    let pager = guest.restart(&pager);
    is_replicated(&pager);
    assert_eq!(
        (pager.stats().remote_bytes, pager.stats().bad_copies, guest.pages_put()),
        (6 * PAGE as u64, 0, 0)
    );
    assert_eq!(
        [0, 1, 2, 3, 4, 5].map(|page| guest.word(page * 1000).load(Relaxed)),
        [1, 2, 3, 4, 5, 6]
    );
}
