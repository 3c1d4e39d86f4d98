//! Authenticates the bulk that travels beside TLS, without encrypting it again.

use crate::aes_gcm::Key;
pub use crate::aes_gcm::Tag;

pub const KEY_BYTES: usize = 16;

/// For one direction of one connection.
pub struct Gmac {
    key: Key,
    /// How many tags it has made, which is the next one's nonce.
    count: u64,
}

impl Gmac {
    pub fn new(key: &[u8; KEY_BYTES]) -> Self {
        Self { key: Key::new(key), count: 0 }
    }

    pub fn next_tag(&mut self, bulk: &[u8]) -> Tag {
        let mut nonce = [0; 12];
        nonce[..8].copy_from_slice(&self.count.to_le_bytes());
        self.count += 1;
        self.key.gmac(&nonce, bulk)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_tag_repeats() {
        let mut gmac = Gmac::new(&[1; 16]);
        assert_ne!(gmac.next_tag(b"pages"), gmac.next_tag(b"pages"));
    }
}
