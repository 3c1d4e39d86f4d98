//! The sub-host of the SEmigrate paper's baseline: a store that receives pages over TLS and
//! re-encrypts them.

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::TcpListener;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use yagura_api::aes_gcm::{self, Nonce, Tag};
use yagura_api::identity::Identity;
use yagura_migration::Secret;
use yagura_page_store::{Error, Folder, Instance, Key, PAGE, Result, Store};

type Tags = HashMap<Key, Tag>;

/// Supports only one VM at a time, because its tags and nonces do not include the space.
struct Encrypting {
    folder: Folder,
    key: aes_gcm::Key,
    tags: Mutex<Tags>,
}

/// Prints the listening address, and then serves.
pub fn serve(identity: &Path, dir: &Path) -> anyhow::Result<()> {
    let store = Encrypting {
        folder: Folder::open(dir, 1 << 40)?,
        key: aes_gcm::Key::new(&Secret::random().0),
        tags: Mutex::default(),
    };
    let (listener, identity) = (TcpListener::bind("127.0.0.1:0")?, Identity::load(identity)?);
    println!("{}", listener.local_addr()?);
    yagura_page_store::serve(&listener, &identity, Arc::new(store))
}

fn nonce(key: &Key) -> Nonce {
    let mut nonce = [0; 12];
    nonce[..8].copy_from_slice(&key.version.to_le_bytes());
    nonce[8..].copy_from_slice(&(key.page as u32).to_le_bytes());
    nonce
}

impl Encrypting {
    fn tags(&self) -> MutexGuard<'_, Tags> {
        self.tags.lock().expect("nothing panics while holding this lock")
    }
}

impl Store for Encrypting {
    fn instance(&self) -> Result<Instance> {
        self.folder.instance()
    }

    fn room(&self, space: &str) -> Result<u64> {
        self.folder.room(space)
    }

    fn reserve(&self, space: &str, pages: u64) -> Result<()> {
        self.folder.reserve(space, pages)
    }

    fn put(&self, space: &str, keys: &[Key], data: &[u8]) -> Result<()> {
        thread_local!(static COPY: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
        COPY.with_borrow_mut(|copy| {
            data.clone_into(copy);
            let encrypt = |(key, page)| (key, self.key.encrypt(&nonce(&key), page));
            let tags: Vec<_> =
                keys.iter().copied().zip(copy.chunks_mut(PAGE)).map(encrypt).collect();
            self.tags().extend(tags);
            self.folder.put(space, keys, copy)
        })
    }

    fn get(&self, space: &str, keys: &[Key], data: &mut [u8]) -> Result<()> {
        self.folder.get(space, keys, data)?;
        for (key, page) in keys.iter().zip(data.chunks_mut(PAGE)) {
            let tag = self.tags().get(key).copied();
            if !tag.is_some_and(|tag| self.key.decrypt(&nonce(key), page, tag)) {
                return Err(Error::Missing(vec![key.page]));
            }
        }
        Ok(())
    }

    fn delete(&self, space: &str, keys: &[Key]) -> Result<()> {
        self.folder.delete(space, keys)
    }

    fn purge(&self, space: &str, versions: RangeInclusive<u64>) -> Result<()> {
        self.folder.purge(space, versions)
    }

    fn forget(&self, space: &str) -> Result<()> {
        self.tags().clear();
        self.folder.forget(space)
    }
}
