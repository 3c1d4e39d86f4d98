//! A store in a folder, with a file for each space. On a tmpfs it survives a restart of its
//! process, but survives a reboot only if it is saved.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::ops::RangeInclusive;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard};

use crate::page_file::{PageFile, SLOTS, store_error};
use crate::{Error, Instance, Key, Machine, PAGE, Result, Store, lock, saved};

const EXTENSION: &str = "pages";
const MAX_SPACES: usize = 4096;

type Spaces = HashMap<String, Arc<PageFile>>;

pub struct Folder {
    path: PathBuf,
    /// In segments.
    capacity: u64,
    /// What a space has reserved or uses grows only under this lock.
    spaces: Mutex<Spaces>,
    instance: Instance,
    /// Whether the store has been saved, and may no longer change. Each change takes the read lock.
    is_saved: RwLock<bool>,
    _dir_lock: File,
}

pub(crate) fn space_files(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files =
        fs::read_dir(folder)?.map(|file| Ok(file?.path())).collect::<io::Result<Vec<_>>>()?;
    files.retain(|file| file.extension() == Some(EXTENSION.as_ref()));
    Ok(files)
}

impl Folder {
    /// Creates the folder if necessary, and loads the pages that an earlier store left there.
    pub fn open(path: &Path, capacity_bytes: u64) -> io::Result<Self> {
        Self::restore(path, capacity_bytes, None)
    }

    /// Like [`Self::open`], but also restores the pages that [`Self::save`] left in `saved`.
    pub fn restore(path: &Path, capacity_bytes: u64, saved: Option<&Path>) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        let (dir_lock, mut spaces) = (File::open(path)?, Spaces::new());
        let (owner, mode) = dir_lock.metadata().map(|folder| (folder.uid(), folder.mode()))?;
        if owner != rustix::process::geteuid().as_raw() || mode & 0o002 != 0 {
            return Err(io::Error::other(
                "the directory belongs to another user, or other users can write to it. Give the \
                 store a --dir that the store's user owns, with mode 0700",
            ));
        }
        dir_lock.try_lock().map_err(|_| {
            io::Error::other("another store is using the directory. Give this store its own --dir")
        })?;
        if let Some(saved) = saved {
            let named = |error| format!("cannot restore the pages in {}: {error}", saved.display());
            saved::restore(saved, path).map_err(|error| io::Error::other(named(error)))?;
        }
        for file in space_files(path)? {
            let page_file = PageFile::open(&file)
                .map_err(|error| io::Error::other(format!("{}: {error}", file.display())))?;
            spaces.insert(
                file.file_stem().unwrap_or_default().to_string_lossy().into(),
                page_file.into(),
            );
        }
        let capacity = capacity_bytes / (SLOTS * PAGE) as u64;
        let (instance, is_saved) =
            (Instance::new(fastrand::u64(..), Machine::local()), false.into());
        Ok(Self {
            path: path.into(),
            capacity,
            spaces: spaces.into(),
            instance,
            is_saved,
            _dir_lock: dir_lock,
        })
    }

    /// Copies all pages to a folder, and syncs them. From here on they can only be read.
    pub fn save(&self, saved: &Path) -> io::Result<()> {
        *self.is_saved.write().unwrap_or_else(PoisonError::into_inner) = true;
        saved::copy_spaces(&self.path, saved)
    }

    fn begin_change(&self) -> Result<RwLockReadGuard<'_, bool>> {
        let is_saved = self.is_saved.read().unwrap_or_else(PoisonError::into_inner);
        if *is_saved {
            Err(Error::Refused(
                "the store is shutting down. It accepts pages again once it has restarted".into(),
            ))
        } else {
            Ok(is_saved)
        }
    }

    /// How many pages it holds.
    pub fn pages(&self) -> usize {
        let page_files: Vec<_> = lock(&self.spaces).values().cloned().collect();
        page_files.iter().map(|page_file| page_file.pages()).sum()
    }

    fn page_file(&self, space: &str) -> Option<Arc<PageFile>> {
        lock(&self.spaces).get(space).cloned()
    }

    fn file(&self, space: &str) -> Result<PathBuf> {
        match (1..=64).contains(&space.len())
            && space.bytes().all(|byte| byte.is_ascii_alphanumeric())
        {
            true => Ok(self.path.join(space).with_extension(EXTENSION)),
            false => Err(Error::Refused(
                "the daemon sent an invalid name for the VM's pages: expected 1 to 64 letters and \
                 digits. This is a bug in Yagura; please report it"
                    .into(),
            )),
        }
    }

    /// How many segments are available to `space`: those that no other space uses or has reserved.
    fn available_segments(&self, spaces: &Spaces, space: &str) -> u64 {
        let others = spaces.iter().filter(|(name, _)| *name != space);
        let charges = others.map(|(_, page_file)| {
            page_file.reserved.load(Relaxed).max(page_file.used.load(Relaxed))
        });
        charges.fold(self.capacity, u64::saturating_sub)
    }
}

impl Store for Folder {
    fn instance(&self) -> Result<Instance> {
        Ok(self.instance.clone())
    }

    fn room(&self, space: &str) -> Result<u64> {
        Ok(self.available_segments(&lock(&self.spaces), space) * SLOTS as u64)
    }

    fn reserve(&self, space: &str, pages: u64) -> Result<()> {
        let _change_guard = self.begin_change()?;
        let (mut spaces, segments) = (lock(&self.spaces), pages.div_ceil(SLOTS as u64));
        if segments > self.available_segments(&spaces, space) {
            return Err(Error::Full);
        }
        if !spaces.contains_key(space) {
            if spaces.len() >= MAX_SPACES {
                return Err(Error::Refused(format!(
                    "the store already serves its maximum of {MAX_SPACES} VMs. Use another store"
                )));
            }
            spaces.insert(
                space.into(),
                PageFile::create(&self.file(space)?).map_err(store_error)?.into(),
            );
        }
        spaces[space].reserve(segments).map_err(store_error)
    }

    fn put(&self, space: &str, keys: &[Key], data: &[u8]) -> Result<()> {
        let _change_guard = self.begin_change()?;
        let page_file = self.page_file(space).ok_or(Error::Unknown)?;
        page_file.put(keys, data, || {
            let spaces = lock(&self.spaces);
            let has_room = page_file.used.load(Relaxed) < self.available_segments(&spaces, space);
            page_file.used.fetch_add(has_room.into(), Relaxed);
            has_room
        })
    }

    fn get(&self, space: &str, keys: &[Key], data: &mut [u8]) -> Result<()> {
        self.page_file(space).ok_or(Error::Unknown)?.get(keys, data)
    }

    fn delete(&self, space: &str, keys: &[Key]) -> Result<()> {
        let _change_guard = self.begin_change()?;
        let Some(page_file) = self.page_file(space) else { return Ok(()) };
        page_file.remove(|slots| keys.iter().filter_map(|key| slots.remove(key)).collect())
    }

    fn purge(&self, space: &str, versions: RangeInclusive<u64>) -> Result<()> {
        let _change_guard = self.begin_change()?;
        let Some(page_file) = self.page_file(space) else { return Ok(()) };
        page_file.remove(|slots| {
            slots
                .extract_if(|key, _| versions.contains(&key.version))
                .map(|(_, slot)| slot)
                .collect()
        })
    }

    fn forget(&self, space: &str) -> Result<()> {
        let _change_guard = self.begin_change()?;
        let mut spaces = lock(&self.spaces);
        if spaces.contains_key(space) {
            fs::remove_file(self.file(space)?).map_err(store_error)?;
        }
        // Its memory is freed when the file closes, after the lock is gone.
        let _page_file = spaces.remove(space);
        drop(spaces);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SEGMENT: u64 = SLOTS as u64;

    fn fill(store: &Folder, space: &str, version: u64) -> Result<()> {
        let keys: Vec<_> = (0..SEGMENT).map(|page| Key { page, version }).collect();
        store.put(space, &keys, &vec![version as u8; SLOTS * PAGE])
    }

    #[test]
    fn reservations_are_enforced_deletes_free_room_and_both_survive_a_restart() {
        let dir = tempfile::tempdir().unwrap();
        let open = || Folder::open(dir.path(), 3 * SEGMENT * PAGE as u64);
        let store = open().unwrap();
        assert!(open().is_err() && store.reserve("../a", 0).is_err());
        store.reserve("a", SEGMENT).and(store.reserve("b", SEGMENT)).unwrap();
        fill(&store, "a", 1).and(fill(&store, "a", 2)).unwrap();
        assert!(matches!(fill(&store, "a", 3), Err(Error::Full)));
        assert!(matches!(store.reserve("c", 1), Err(Error::Full)));
        fill(&store, "b", 9).unwrap();

        store.purge("a", 0..=1).unwrap();
        fill(&store, "a", 3).unwrap();
        store.delete("a", &[Key { page: 7, version: 3 }]).unwrap();
        drop(store);
        let store = open().unwrap();
        let (mut page, key) = ([0; PAGE], |version| [Key { page: 7, version }]);
        store.get("a", &key(2), &mut page).unwrap();
        assert_eq!(page, [2; PAGE]);
        for (space, version) in [("a", 1), ("a", 9), ("a", 3)] {
            assert!(
                matches!(store.get(space, &key(version), &mut page), Err(Error::Missing(pages)) if pages == [7])
            );
        }
        store.forget("a").unwrap();
        assert_eq!((store.pages(), store.room("c").unwrap()), (SLOTS, 2 * SEGMENT));
        assert!(matches!(fill(&store, "a", 4), Err(Error::Unknown)));
    }

    #[test]
    fn concurrent_puts_of_any_size_survive_a_restart_and_take_little_more_than_their_room() {
        let dir = tempfile::tempdir_in("/dev/shm").unwrap();
        let (open, sizes) =
            (|| Folder::open(dir.path(), 1 << 30).unwrap(), [512, 490, 1024, 3, 64, 300]);
        let keys = |version: usize| {
            let pages = 0..sizes[version % sizes.len()];
            Vec::from_iter(pages.map(|page| Key { page, version: version as u64 }))
        };
        let contents = |keys: &[Key]| {
            let page = |key: &Key| (key.page << 16 | key.version).to_le_bytes().repeat(PAGE / 8);
            keys.iter().flat_map(page).collect::<Vec<_>>()
        };
        let store = open();
        store.reserve("a", 64 * SEGMENT).unwrap();
        std::thread::scope(|scope| {
            for keys in (0..24).map(keys) {
                let store = &store;
                scope.spawn(move || store.put("a", &keys, &contents(&keys)).unwrap());
            }
        });
        let allocated = || dir.path().join("a.pages").metadata().unwrap().blocks() / 8;
        assert!(allocated() <= store.pages() as u64 + 4 * SEGMENT, "{}", allocated());
        drop(store);
        let store = open();
        for keys in (0..24).map(keys) {
            let mut read = vec![0; keys.len() * PAGE];
            store.get("a", &keys, &mut read).unwrap();
            assert!(read == contents(&keys));
        }
        store.purge("a", 0..=24).unwrap();
        assert!(allocated() <= SEGMENT, "{}", allocated());
    }

    #[test]
    fn saved_pages_come_back_after_a_reboot_and_never_replace_newer_ones() {
        let dir = tempfile::tempdir().unwrap();
        let (path, saved) = (dir.path().join("pages"), dir.path().join("saved"));
        let open = || Folder::restore(&path, 1 << 30, Some(&saved)).unwrap();
        let store = open();
        store.reserve("a", 0).and(fill(&store, "a", 1)).and(fill(&store, "a", 2)).unwrap();
        store.purge("a", 1..=1).unwrap();
        store.save(&saved).unwrap();
        assert!(fill(&store, "a", 3).is_err() && store.forget("a").is_err());
        let first = store.instance().unwrap().id;
        drop(store);

        let store = open();
        assert_ne!(store.instance().unwrap().id, first);
        fill(&store, "a", 3).unwrap();
        store.save(&saved).unwrap();
        drop(store);
        fs::remove_dir_all(&path).unwrap();

        let (store, mut page) = (open(), [0; PAGE]);
        for version in [2, 3] {
            store.get("a", &[Key { page: 7, version }], &mut page).unwrap();
            assert_eq!(page, [version as u8; PAGE]);
        }
        assert_eq!((store.pages(), fs::read_dir(&saved).unwrap().count()), (2 * SLOTS, 0));
    }

    /// Builds the file from the format's description, independently of the code that writes it.
    #[test]
    fn a_space_of_format_1_opens() {
        let (dir, mut words) = (tempfile::tempdir().unwrap(), vec![0u64; 512 + 1024 + 2 * 512]);
        words[..3].copy_from_slice(&[u64::from_le_bytes(*b"YAGURAST"), 1, 2]);
        (words[514], words[515], words[2048]) = (8, 5, 42);
        let open = |words: &[u64]| {
            fs::write(
                dir.path().join("vm.pages"),
                words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>(),
            )
            .unwrap();
            Folder::open(dir.path(), 3 * SEGMENT * PAGE as u64)
        };
        let (store, mut page) = (open(&words).unwrap(), [0; PAGE]);
        store.get("vm", &[Key { page: 7, version: 5 }], &mut page).unwrap();
        assert_eq!((page[0], store.pages(), store.room("other").unwrap()), (42, 1, SEGMENT));
        drop(store);
        words[1] = 2;
        assert!(open(&words).err().unwrap().to_string().contains("has format 2"));
    }
}
