//! A fixed-layout frame for the bpf() commands that touch one map element.
//!
//! Tools issue these by the thousand, and decoding protobuf in the guest would cost as much as the
//! call itself. The request is [`Element`], the key, and the value if it is an input. The reply is the
//! result as an `i32`, then the value if it is an output and the call succeeded.

/// Takes the place of a frame's length prefix, and exceeds every valid length.
pub const MARK: [u8; 4] = *b"elm\xff";
/// The encoded size of [`Element`], after the mark.
pub const SIZE: usize = 24;
/// The maximum size of key and value together; larger elements travel as ordinary calls.
pub const MAX_DATA: usize = 4096;

/// One call. A length of zero stands for a null pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Element {
    pub flags: u64,
    pub fd: u32,
    pub command: u32,
    pub key_len: u16,
    pub value_len: u16,
    pub value_goes_in: bool,
}

impl Element {
    /// The bytes that follow the mark.
    #[inline]
    pub fn encode(&self) -> [u8; SIZE] {
        let words = [
            self.flags,
            u64::from(self.fd) | u64::from(self.command) << 32,
            u64::from(self.key_len)
                | u64::from(self.value_len) << 16
                | u64::from(self.value_goes_in) << 32,
        ];
        let mut bytes = [0; SIZE];
        bytes.copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        bytes
    }

    /// The inverse of [`Self::encode`].
    #[inline]
    pub fn decode(bytes: &[u8; SIZE]) -> Self {
        let word = |i: usize| u64::from_le_bytes(bytes.as_chunks().0[i]);
        Self {
            flags: word(0),
            fd: word(1) as u32,
            command: (word(1) >> 32) as u32,
            key_len: word(2) as u16,
            value_len: (word(2) >> 16) as u16,
            value_goes_in: word(2) >> 32 != 0,
        }
    }

    /// How many bytes follow the request's header.
    #[inline]
    pub fn bytes_in(&self) -> usize {
        usize::from(self.key_len) + if self.value_goes_in { self.value_len.into() } else { 0 }
    }

    /// How many bytes follow `result` in the reply.
    #[inline]
    pub fn bytes_out(&self, result: i32) -> usize {
        if self.value_goes_in || result < 0 { 0 } else { self.value_len.into() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_element_round_trips() {
        let element = Element {
            flags: 1 << 63 | 4,
            fd: u32::MAX,
            command: 21,
            key_len: 512,
            value_len: 3000,
            value_goes_in: true,
        };
        assert_eq!(Element::decode(&element.encode()), element);
        assert!(u32::from_le_bytes(MARK) as usize > crate::frame::MAX_FRAME);
    }
}
