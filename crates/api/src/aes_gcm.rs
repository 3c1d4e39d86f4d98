//! AES-GCM, by the fastest implementation that the CPU allows.

use graviola::aead::AesGcm;
use ring::aead::{AES_128_GCM, AES_256_GCM, Aad, LessSafeKey, UnboundKey};

pub type Nonce = [u8; 12];
pub type Tag = [u8; 16];

pub struct Key {
    /// graviola encrypts faster than ring with AVX-512, but half as fast with only AVX2.
    cipher: Implementation,
    /// ring hashes associated data one block at a time, so graviola is faster wherever it runs.
    gmac: Implementation,
}

enum Implementation {
    Graviola(Box<AesGcm>),
    Ring(Box<LessSafeKey>),
}

/// graviola panics on a CPU that lacks any of these.
fn has_graviola() -> bool {
    is_x86_feature_detected!("aes")
        && is_x86_feature_detected!("pclmulqdq")
        && is_x86_feature_detected!("bmi1")
        && is_x86_feature_detected!("bmi2")
        && is_x86_feature_detected!("adx")
        && is_x86_feature_detected!("avx")
        && is_x86_feature_detected!("avx2")
}

/// What graviola's AVX-512 code needs.
fn has_avx512() -> bool {
    is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512vl")
        && is_x86_feature_detected!("vaes")
        && is_x86_feature_detected!("vpclmulqdq")
}

fn ring_nonce(nonce: &Nonce) -> ring::aead::Nonce {
    ring::aead::Nonce::assume_unique_for_key(*nonce)
}

impl Implementation {
    fn new(bytes: &[u8], prefers_graviola: bool) -> Self {
        if prefers_graviola && has_graviola() {
            return Self::Graviola(AesGcm::new(bytes).into());
        }
        let algorithm = if bytes.len() == 16 { &AES_128_GCM } else { &AES_256_GCM };
        let key = UnboundKey::new(algorithm, bytes).expect("it has the right length");
        Self::Ring(LessSafeKey::new(key).into())
    }

    fn seal(&self, nonce: &Nonce, associated: &[u8], data: &mut [u8]) -> Tag {
        let mut tag = Tag::default();
        match self {
            Self::Graviola(key) => key.encrypt(nonce, associated, data, &mut tag),
            Self::Ring(key) => {
                let made =
                    key.seal_in_place_separate_tag(ring_nonce(nonce), Aad::from(associated), data);
                tag.copy_from_slice(made.expect("the data is not too long").as_ref());
            }
        }
        tag
    }
}

impl Key {
    /// From 16 or 32 bytes.
    pub fn new(bytes: &[u8]) -> Self {
        Self {
            cipher: Implementation::new(bytes, has_avx512()),
            gmac: Implementation::new(bytes, true),
        }
    }

    pub fn encrypt(&self, nonce: &Nonce, data: &mut [u8]) -> Tag {
        self.cipher.seal(nonce, &[], data)
    }

    /// Returns whether the data is authentic. If not, it is left in no particular state.
    #[must_use]
    pub fn decrypt(&self, nonce: &Nonce, data: &mut [u8], tag: Tag) -> bool {
        match &self.cipher {
            Implementation::Graviola(key) => key.decrypt(nonce, &[], data, &tag).is_ok(),
            Implementation::Ring(key) => {
                let (nonce, tag) = (ring_nonce(nonce), tag.into());
                key.open_in_place_separate_tag(nonce, Aad::empty(), tag, data, 0..).is_ok()
            }
        }
    }

    /// Authenticates the data without encrypting it. With AVX-512, that takes half of the time.
    pub fn gmac(&self, nonce: &Nonce, data: &[u8]) -> Tag {
        self.gmac.seal(nonce, data, &mut [])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_with_any_cpu_agree() {
        let plain: Vec<u8> = (0..3 * 4096u32).map(|at| (at % 251) as u8).collect();
        for bytes in [&[1; 16][..], &[1; 32]] {
            let [graviola, ring] = [true, false].map(|prefers_graviola| Key {
                cipher: Implementation::new(bytes, prefers_graviola),
                gmac: Implementation::new(bytes, prefers_graviola),
            });
            let nonce = &[2; 12];
            assert_eq!(graviola.gmac(nonce, &plain), ring.gmac(nonce, &plain));
            for (sender, receiver) in [(&graviola, &ring), (&ring, &graviola)] {
                let mut data = plain.clone();
                let tag = sender.encrypt(nonce, &mut data);
                assert!(data != plain && !receiver.decrypt(&[3; 12], &mut data.clone(), tag));
                assert!(receiver.decrypt(nonce, &mut data, tag) && data == plain);
            }
        }
    }
}
