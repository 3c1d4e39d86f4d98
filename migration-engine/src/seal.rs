//! Sealing pages with AES-256-GCM.
//!
//! Each writer, be it a migration's source or one daemon's pager, has an epoch of its own, and its
//! key is derived from the VM's secret, its space and that epoch. A version is the epoch and a count
//! of the writer's batches; the nonce is that count and the page's number. So no nonce repeats under
//! a key, and a copy opens only as the page and version of the VM that it was sealed as.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, Tag, UnboundKey};
use ring::hkdf::{HKDF_SHA256, Prk, Salt};
use ring::rand::SystemRandom;
use yagura_api::peer::Protection;

use crate::{PAGE, Stamp, lock};

const COUNT_BITS: u32 = 40;
pub(crate) const LAST_EPOCH: u32 = (1 << (64 - COUNT_BITS)) - 1;

/// What all of a VM's keys come from. It has no `Debug`, so that it cannot end up in a log.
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

/// One that nobody can guess.
pub fn random_name() -> String {
    Secret::random().0[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn versions_of(epoch: u32) -> RangeInclusive<u64> {
    let first = u64::from(epoch) << COUNT_BITS;
    first..=first | ((1 << COUNT_BITS) - 1)
}

fn nonce(page: u64, version: u64) -> Nonce {
    let mut nonce = [0; 12];
    nonce[..7].copy_from_slice(&page.to_le_bytes()[..7]);
    nonce[7..].copy_from_slice(&version.to_le_bytes()[..5]);
    Nonce::assume_unique_for_key(nonce)
}

fn encrypt(key: &LessSafeKey, page: u64, version: u64, data: &mut [u8]) -> u128 {
    let tag = key.seal_in_place_separate_tag(nonce(page, version), Aad::empty(), data);
    let tag = tag.expect("a page is not too long");
    u128::from_le_bytes(tag.as_ref().try_into().expect("a tag has 16 bytes"))
}

/// The tag that a page would have if it were encrypted. GMAC alone would be several times slower.
fn check_tag(key: &LessSafeKey, page: u64, version: u64, data: &[u8]) -> u128 {
    let mut copy = [0; PAGE];
    copy.copy_from_slice(data);
    encrypt(key, page, version, &mut copy)
}

fn tag_of(stamp: &Stamp) -> u128 {
    u128::from(stamp.tag_high) << 64 | u128::from(stamp.tag_low)
}

pub struct Keys {
    root: Prk,
    derived: Mutex<BTreeMap<u32, Arc<LessSafeKey>>>,
}

impl Keys {
    pub fn new(secret: &Secret, space: &str) -> Self {
        let root = Salt::new(HKDF_SHA256, space.as_bytes()).extract(&secret.0);
        Self { root, derived: Mutex::default() }
    }

    fn key(&self, epoch: u32) -> Arc<LessSafeKey> {
        let derive = || {
            let info: [&[u8]; 2] = [b"yagura page key 1", &epoch.to_le_bytes()];
            let bytes = self.root.expand(&info, &AES_256_GCM).expect("a key is not too long");
            Arc::new(LessSafeKey::new(UnboundKey::from(bytes)))
        };
        lock(&self.derived).entry(epoch).or_insert_with(derive).clone()
    }

    /// `epoch` must be above zero, and never be given to a second writer.
    pub fn writer(&self, epoch: u32) -> Writer {
        Writer { key: self.key(epoch), next: AtomicU64::new(*versions_of(epoch).start()) }
    }

    /// The tag that `data` would have as this version of this page. That uses the nonce a second time, so
    /// only those who have the key may see the result.
    fn tag_for(&self, stamp: &Stamp, data: &[u8]) -> u128 {
        let key = self.key((stamp.version >> COUNT_BITS) as u32);
        check_tag(&key, stamp.number, stamp.version, data)
    }

    /// Whether the copy has just this data. An unprotected one needs [`Self::tag_bare`] first.
    pub(crate) fn is_copy_of(&self, stamp: &Stamp, data: &[u8]) -> bool {
        self.tag_for(stamp, data) ^ tag_of(stamp) == 0
    }

    /// Gives unprotected copies, which are stored without a tag, that of the data that came from them.
    pub(crate) fn tag_bare(&self, stamps: &mut [Stamp], data: &[u8]) {
        let pages = stamps.iter_mut().zip(data.chunks_exact(PAGE));
        for (stamp, data) in pages.filter(|(stamp, _)| stamp.protection() == Protection::Bare) {
            let tag = self.tag_for(stamp, data);
            (stamp.tag_low, stamp.tag_high) = (tag as u64, (tag >> 64) as u64);
        }
    }

    /// Opens pages in place. Returns the indexes of those that are not what was sealed.
    #[must_use]
    pub fn open(&self, stamps: &[Stamp], data: &mut [u8]) -> Vec<usize> {
        let (mut pages, mut failed) = (data.chunks_exact_mut(PAGE).enumerate(), Vec::new());
        for batch in stamps.chunk_by(|a, b| a.version == b.version) {
            let key = self.key((batch[0].version >> COUNT_BITS) as u32);
            for (stamp, (index, data)) in batch.iter().zip(&mut pages) {
                let tag = tag_of(stamp);
                let good = match stamp.protection() {
                    Protection::Bare => true,
                    Protection::Checked => {
                        check_tag(&key, stamp.number, stamp.version, data) ^ tag == 0
                    }
                    Protection::Sealed => {
                        let (nonce, tag) =
                            (nonce(stamp.number, stamp.version), Tag::from(tag.to_le_bytes()));
                        key.open_in_place_separate_tag(nonce, Aad::empty(), tag, data, 0..).is_ok()
                    }
                };
                failed.extend((!good).then_some(index));
            }
        }
        failed
    }
}

pub struct Writer {
    key: Arc<LessSafeKey>,
    next: AtomicU64,
}

impl Writer {
    pub fn next_version(&self) -> u64 {
        self.next.load(Ordering::Relaxed)
    }

    /// Seals pages in place, as a new version. No page may be named twice.
    pub fn seal(&self, pages: &[u64], protections: &[Protection], data: &mut [u8]) -> Vec<Stamp> {
        // At a batch every 100 microseconds, that is three years away.
        let step = |version: u64| (version.trailing_ones() < COUNT_BITS).then_some(version + 1);
        let version = self.next.fetch_update(Ordering::Relaxed, Ordering::Relaxed, step);
        let version = version.expect("an epoch does not run out of versions");
        let seal = |((&number, &protection), data): ((&u64, &Protection), &mut [u8])| {
            let tag = match protection {
                Protection::Sealed => encrypt(&self.key, number, version, data),
                Protection::Checked => check_tag(&self.key, number, version, data),
                Protection::Bare => 0,
            };
            let (tag_low, tag_high) = (tag as u64, (tag >> 64) as u64);
            Stamp {
                number,
                version,
                tag_low,
                tag_high,
                protection: protection.into(),
                ..Stamp::default()
            }
        };
        pages.iter().zip(protections).zip(data.chunks_exact_mut(PAGE)).map(seal).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_opens_only_as_what_it_was_sealed_as() {
        let secret = Secret::random();
        let keys = Keys::new(&secret, "web");
        for protection in [Protection::Sealed, Protection::Checked] {
            let (writer, mut sealed) = (keys.writer(1), [7; PAGE]);
            let stamp = writer.seal(&[5], &[protection], &mut sealed)[0];
            assert_eq!(sealed == [7; PAGE], protection == Protection::Checked);
            let open = |keys: &Keys, stamp: Stamp, mut data: [u8; PAGE]| {
                if keys.open(&[stamp], &mut data).is_empty() { Ok(data) } else { Err(stamp.number) }
            };
            assert_eq!(open(&keys, stamp, sealed), Ok([7; PAGE]));

            let mut flipped = sealed;
            flipped[4095] ^= 1;
            assert_eq!(open(&keys, stamp, flipped), Err(5));
            assert_eq!(open(&Keys::new(&secret, "mail"), stamp, sealed), Err(5));
            assert_eq!(open(&keys, Stamp { number: 6, ..stamp }, sealed), Err(6));
            for version in [stamp.version + 1, *versions_of(2).start()] {
                assert_eq!(open(&keys, Stamp { version, ..stamp }, sealed), Err(5));
            }
        }
    }

    #[test]
    fn no_two_copies_share_a_key_stream() {
        let keys = Keys::new(&Secret::random(), "web");
        let (first, second) = (keys.writer(1), keys.writer(2));
        let mut seen = std::collections::BTreeSet::new();
        for (writer, page) in [(&first, 0), (&first, 0), (&first, 1), (&second, 0)] {
            let mut data = [0; PAGE];
            writer.seal(&[page], &[Protection::Sealed], &mut data);
            assert!(seen.insert(data));
        }
    }
}
