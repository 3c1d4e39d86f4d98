//! Authenticates the bulk that travels beside TLS, without encrypting it again.

use graviola::aead::AesGcm;
use ring::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};

pub const KEY_BYTES: usize = 16;
pub type Tag = [u8; 16];

/// For one direction of one connection.
pub struct Gmac {
    key: Key,
    /// How many tags it has made, which is the next one's nonce.
    count: u64,
}

enum Key {
    /// Several times faster than ring, which hashes associated data one block at a time.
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

impl Gmac {
    pub fn new(key: &[u8; KEY_BYTES]) -> Self {
        if !has_graviola() {
            return Self::portable(key);
        }
        Self { key: Key::Graviola(AesGcm::new(key).into()), count: 0 }
    }

    fn portable(key: &[u8; KEY_BYTES]) -> Self {
        let key = UnboundKey::new(&AES_128_GCM, key).expect("it has the right length");
        Self { key: Key::Ring(LessSafeKey::new(key).into()), count: 0 }
    }

    pub fn next_tag(&mut self, bulk: &[u8]) -> Tag {
        let (mut nonce, mut tag) = ([0; 12], Tag::default());
        nonce[..8].copy_from_slice(&self.count.to_le_bytes());
        self.count += 1;
        match &self.key {
            Key::Graviola(key) => key.encrypt(&nonce, bulk, &mut [], &mut tag),
            Key::Ring(key) => {
                let nonce = Nonce::assume_unique_for_key(nonce);
                let made = key.seal_in_place_separate_tag(nonce, Aad::from(bulk), &mut []);
                tag.copy_from_slice(made.expect("a bulk is not too long").as_ref());
            }
        }
        tag
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_with_any_cpu_agree_and_no_tag_repeats() {
        let (mut fast, mut portable) = (Gmac::new(&[1; 16]), Gmac::portable(&[1; 16]));
        let bulk: Vec<u8> = (0..3 * 4096u32).map(|at| (at % 251) as u8).collect();
        let tags = [(); 2].map(|()| fast.next_tag(&bulk));
        assert_eq!(tags, [(); 2].map(|()| portable.next_tag(&bulk)));
        assert_ne!(tags[0], tags[1]);
    }
}
