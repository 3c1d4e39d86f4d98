//! Encrypts and authenticates pages with AES-256-GCM.
//!
//! Each encryptor, be it a migration's source or one daemon's pager, has its own epoch, and its key
//! is derived from the VM's secret, its space and that epoch. A version is the epoch and a count of
//! the encryptor's batches; the nonce is that count and the page's number. So no nonce repeats
//! under a key, and a replica authenticates only as the VM, page and version that it was encrypted
//! for.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use ring::aead::AES_256_GCM;
use ring::hkdf::{HKDF_SHA256, Prk, Salt};
use ring::rand::SystemRandom;
use yagura_api::aes_gcm::{Key, Nonce};
use yagura_api::peer::Protection;

use crate::{PAGE, PageMeta, lock};

const COUNT_BITS: u32 = 40;
pub(crate) const LAST_EPOCH: u32 = (1 << (64 - COUNT_BITS)) - 1;

/// The secret from which all of a VM's keys are derived. It has no `Debug`, so that it cannot end
/// up in a log.
#[derive(Clone)]
pub struct Secret(pub [u8; 32]);

impl Drop for Secret {
    fn drop(&mut self) {
        zeroize::Zeroize::zeroize(&mut self.0);
    }
}

impl Secret {
    pub fn random() -> Self {
        Self(ring::rand::generate(&SystemRandom::new()).expect("Linux has getrandom").expose())
    }
}

/// Returns an unguessable name.
pub fn random_name() -> String {
    Secret::random().0[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Whether a host with this version of the protocol knows [`Protection::Gmac`].
pub fn has_gmac(protocol_version: u32) -> bool {
    protocol_version >= 2
}

pub fn versions_of(epoch: u32) -> RangeInclusive<u64> {
    let first = u64::from(epoch) << COUNT_BITS;
    first..=first | ((1 << COUNT_BITS) - 1)
}

fn nonce(page: u64, version: u64) -> Nonce {
    let mut nonce = [0; 12];
    nonce[..7].copy_from_slice(&page.to_le_bytes()[..7]);
    nonce[7..].copy_from_slice(&version.to_le_bytes()[..5]);
    nonce
}

/// The tag that a page gets, without changing the page.
fn check_tag(key: &Key, meta: &PageMeta, data: &[u8]) -> u128 {
    let nonce = nonce(meta.number, meta.version);
    u128::from_le_bytes(match meta.protection() {
        Protection::Gmac => key.gmac(&nonce, data),
        _ => key.encrypt(&nonce, &mut <[u8; PAGE]>::try_from(data).expect("it is one page")),
    })
}

fn tag_of(meta: &PageMeta) -> u128 {
    u128::from(meta.tag_high) << 64 | u128::from(meta.tag_low)
}

pub struct PageKeys {
    root: Prk,
    derived: Mutex<BTreeMap<u32, Arc<Key>>>,
}

impl PageKeys {
    pub fn new(secret: &Secret, space: &str) -> Self {
        let root = Salt::new(HKDF_SHA256, space.as_bytes()).extract(&secret.0);
        Self { root, derived: Mutex::default() }
    }

    fn key(&self, epoch: u32) -> Arc<Key> {
        let derive = || {
            let info: [&[u8]; 2] = [b"yagura page key 1", &epoch.to_le_bytes()];
            let mut bytes = Secret([0; 32]);
            let derived =
                self.root.expand(&info, &AES_256_GCM).and_then(|it| it.fill(&mut bytes.0));
            derived.expect("a key has 32 bytes");
            Arc::new(Key::new(&bytes.0))
        };
        lock(&self.derived).entry(epoch).or_insert_with(derive).clone()
    }

    /// `epoch` must be above zero, and never be given to a second encryptor.
    pub fn encryptor(&self, epoch: u32) -> PageEncryptor {
        let next = AtomicU64::new(*versions_of(epoch).start());
        PageEncryptor { key: self.key(epoch), next, unencrypted: Protection::Gmac }
    }

    /// The tag that `data` would have as this version of this page. That uses the nonce a second time, so
    /// only those who have the key may see the result.
    fn tag_for(&self, meta: &PageMeta, data: &[u8]) -> u128 {
        let key = self.key((meta.version >> COUNT_BITS) as u32);
        check_tag(&key, meta, data)
    }

    /// Whether the replica has exactly this data. An unprotected one needs [`Self::tag_bare`]
    /// first.
    pub(crate) fn is_replica_of(&self, meta: &PageMeta, data: &[u8]) -> bool {
        self.tag_for(meta, data) ^ tag_of(meta) == 0
    }

    /// Computes the tags of unprotected replicas, which are stored without one, from the data read
    /// from them.
    pub(crate) fn tag_bare(&self, metas: &mut [PageMeta], data: &[u8]) {
        let pages = metas.iter_mut().zip(data.chunks_exact(PAGE));
        for (meta, data) in pages.filter(|(meta, _)| meta.protection() == Protection::Bare) {
            let tag = self.tag_for(meta, data);
            (meta.tag_low, meta.tag_high) = (tag as u64, (tag >> 64) as u64);
        }
    }

    /// Decrypts and authenticates pages in place. Returns the indexes of those that fail.
    #[must_use]
    pub fn decrypt(&self, metas: &[PageMeta], data: &mut [u8]) -> Vec<usize> {
        let (mut pages, mut failed) = (data.chunks_exact_mut(PAGE).enumerate(), Vec::new());
        for batch in metas.chunk_by(|a, b| a.version == b.version) {
            let key = self.key((batch[0].version >> COUNT_BITS) as u32);
            for (meta, (index, data)) in batch.iter().zip(&mut pages) {
                let tag = tag_of(meta);
                let good = match meta.protection() {
                    Protection::Bare => true,
                    Protection::Checked | Protection::Gmac => {
                        check_tag(&key, meta, data) ^ tag == 0
                    }
                    Protection::Sealed => {
                        key.decrypt(&nonce(meta.number, meta.version), data, tag.to_le_bytes())
                    }
                };
                failed.extend((!good).then_some(index));
            }
        }
        failed
    }
}

pub struct PageEncryptor {
    key: Arc<Key>,
    next: AtomicU64,
    /// How it authenticates the pages that it does not encrypt.
    unencrypted: Protection,
}

impl PageEncryptor {
    /// Uses only what a destination with this version of the protocol can verify.
    pub fn for_protocol(self, version: u32) -> Self {
        if has_gmac(version) { self } else { Self { unencrypted: Protection::Checked, ..self } }
    }

    pub fn next_version(&self) -> u64 {
        self.next.load(Ordering::Relaxed)
    }

    /// Encrypts or only authenticates pages in place, as a new version. No page may be listed
    /// twice.
    pub fn encrypt(
        &self,
        pages: &[u64],
        protections: &[Protection],
        data: &mut [u8],
    ) -> Vec<PageMeta> {
        // At a batch every 100 microseconds, that is three years away.
        let step = |version: u64| (version.trailing_ones() < COUNT_BITS).then_some(version + 1);
        let version = self.next.fetch_update(Ordering::Relaxed, Ordering::Relaxed, step);
        let version = version.expect("an epoch does not run out of versions");
        let protect = |((&number, &protection), data): ((&u64, &Protection), &mut [u8])| {
            let protection =
                if protection == Protection::Checked { self.unencrypted } else { protection };
            let meta =
                PageMeta { number, version, protection: protection.into(), ..PageMeta::default() };
            let tag = match protection {
                Protection::Sealed => {
                    u128::from_le_bytes(self.key.encrypt(&nonce(number, version), data))
                }
                Protection::Checked | Protection::Gmac => check_tag(&self.key, &meta, data),
                Protection::Bare => 0,
            };
            PageMeta { tag_low: tag as u64, tag_high: (tag >> 64) as u64, ..meta }
        };
        pages.iter().zip(protections).zip(data.chunks_exact_mut(PAGE)).map(protect).collect()
    }
}

#[cfg(test)]
mod tests {
    use Protection::{Checked, Gmac, Sealed};

    use super::*;

    #[test]
    fn a_replica_authenticates_only_for_its_own_vm_page_and_version() {
        let secret = Secret::random();
        let keys = PageKeys::new(&secret, "web");
        for (protection, protocol, used) in
            [(Sealed, 2, Sealed), (Checked, 1, Checked), (Checked, 2, Gmac)]
        {
            let (writer, mut protected) = (keys.encryptor(1).for_protocol(protocol), [7; PAGE]);
            let meta = writer.encrypt(&[5], &[protection], &mut protected)[0];
            assert_eq!((protected == [7; PAGE], meta.protection()), (protection == Checked, used));
            assert!(
                keys.is_replica_of(&meta, &[7; PAGE]) && !keys.is_replica_of(&meta, &[8; PAGE])
            );
            let decrypt = |keys: &PageKeys, meta: PageMeta, mut data: [u8; PAGE]| {
                if keys.decrypt(&[meta], &mut data).is_empty() {
                    Ok(data)
                } else {
                    Err(meta.number)
                }
            };
            assert_eq!(decrypt(&keys, meta, protected), Ok([7; PAGE]));

            let mut flipped = protected;
            flipped[4095] ^= 1;
            assert_eq!(decrypt(&keys, meta, flipped), Err(5));
            assert_eq!(decrypt(&PageKeys::new(&secret, "mail"), meta, protected), Err(5));
            assert_eq!(decrypt(&keys, PageMeta { number: 6, ..meta }, protected), Err(6));
            for version in [meta.version + 1, *versions_of(2).start()] {
                assert_eq!(decrypt(&keys, PageMeta { version, ..meta }, protected), Err(5));
            }
        }
    }

    #[test]
    fn no_two_versions_or_pages_share_a_key_stream() {
        let keys = PageKeys::new(&Secret::random(), "web");
        let (first, second) = (keys.encryptor(1), keys.encryptor(2));
        let mut seen = std::collections::BTreeSet::new();
        for (writer, page) in [(&first, 0), (&first, 0), (&first, 1), (&second, 0)] {
            let mut data = [0; PAGE];
            writer.encrypt(&[page], &[Protection::Sealed], &mut data);
            assert!(seen.insert(data));
        }
    }
}
