//! The sub-host of the SEmigrate paper's baseline: a store that receives pages over TLS and
//! re-encrypts them.

use std::collections::HashMap;
use std::net::TcpListener;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::anyhow;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, Tag, UnboundKey};
use ring::rand::{SystemRandom, generate};
use yagura_api::identity::Identity;
use yagura_page_store::{Error, Folder, Instance, Key, PAGE, Result, Store};

type Tags = HashMap<Key, Tag>;

/// Supports only one VM at a time, because its tags and nonces do not include the space.
struct Encrypting {
    folder: Folder,
    key: LessSafeKey,
    tags: Mutex<Tags>,
}

/// Prints the listening address, and then serves.
pub fn serve(identity: &Path, dir: &Path) -> anyhow::Result<()> {
    let secret = generate::<[u8; 32]>(&SystemRandom::new());
    let key = secret.and_then(|secret| UnboundKey::new(&AES_256_GCM, &secret.expose()));
    let store = Encrypting {
        folder: Folder::open(dir, 1 << 40)?,
        key: LessSafeKey::new(key.map_err(|_| anyhow!("cannot make a key"))?),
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
    Nonce::assume_unique_for_key(nonce)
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
        let mut data = data.to_vec();
        let seal = |(key, page): (&Key, &mut [u8])| {
            let tag = self.key.seal_in_place_separate_tag(nonce(key), Aad::empty(), page);
            (*key, tag.expect("a page is not too long"))
        };
        let tags: Vec<_> = keys.iter().zip(data.chunks_mut(PAGE)).map(seal).collect();
        self.tags().extend(tags);
        self.folder.put(space, keys, &data)
    }

    fn get(&self, space: &str, keys: &[Key], data: &mut [u8]) -> Result<()> {
        self.folder.get(space, keys, data)?;
        for (key, page) in keys.iter().zip(data.chunks_mut(PAGE)) {
            let tag = *self.tags().get(key).ok_or_else(|| Error::Missing(vec![key.page]))?;
            let opened =
                self.key.open_in_place_separate_tag(nonce(key), Aad::empty(), tag, page, 0..);
            opened.map_err(|_| Error::Missing(vec![key.page]))?;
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
