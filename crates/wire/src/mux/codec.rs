//! Packets on a serial port, and finding their boundaries again after either end restarts.

/// The longest payload.
pub const MAX_DATA: usize = 16 << 10;
const START: u8 = 0xa5;
const END: u8 = 0x5a;
const HEADER: usize = 8;
const SYNC: [u8; 8] = *b"yagura\x00\x01";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Open = 1,
    Data = 2,
    /// The receiver has consumed another half of the window.
    Credit = 3,
    Close = 4,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Item {
    Packet(Kind, u32, Vec<u8>),
    /// A sync mark with its nonce. Packets follow only once [`Decoder::lock`] is called.
    Sync(u64),
    /// An invalid packet was read, so the packet boundaries are lost.
    Lost,
}

pub fn put_packet(out: &mut Vec<u8>, kind: Kind, channel: u32, data: &[u8]) {
    out.extend([START, kind as u8]);
    out.extend((data.len() as u16).to_le_bytes());
    out.extend(channel.to_le_bytes());
    out.extend(data);
    out.push(END);
}

/// Appends a break: enough zeros to invalidate the packet that the peer is reading or expects next.
pub fn put_break(out: &mut Vec<u8>) {
    out.resize(out.len() + HEADER + MAX_DATA + 1, 0);
}

pub fn put_sync(out: &mut Vec<u8>, nonce: u64) {
    out.extend(SYNC);
    out.extend(nonce.to_le_bytes());
}

#[derive(Default)]
pub struct Decoder {
    bytes: Vec<u8>,
    locked: bool,
}

impl Decoder {
    pub fn feed(&mut self, bytes: &[u8]) {
        self.bytes.extend(bytes);
    }

    /// Whether packets, rather than a sync mark, are expected.
    pub fn is_locked(&self) -> bool {
        self.locked
    }

    pub fn lock(&mut self, locked: bool) {
        self.locked = locked;
    }

    pub fn next(&mut self) -> Option<Item> {
        if self.locked { self.packet() } else { self.sync() }
    }

    fn sync(&mut self) -> Option<Item> {
        const LEN: usize = SYNC.len() + 8;
        let Some(at) = self.bytes.windows(LEN).position(|window| window.starts_with(&SYNC)) else {
            self.bytes.drain(..self.bytes.len().saturating_sub(LEN));
            return None;
        };
        let nonce = u64::from_le_bytes(*self.bytes[at + SYNC.len()..].first_chunk()?);
        self.bytes.drain(..at + LEN);
        Some(Item::Sync(nonce))
    }

    fn packet(&mut self) -> Option<Item> {
        let [start, kind, l0, l1, channel @ ..] = *self.bytes.first_chunk::<HEADER>()?;
        let len = usize::from(u16::from_le_bytes([l0, l1]));
        let kinds = [Kind::Open, Kind::Data, Kind::Credit, Kind::Close];
        match kinds.into_iter().find(|&known| known as u8 == kind) {
            Some(kind)
                if start == START && len <= MAX_DATA && *self.bytes.get(HEADER + len)? == END =>
            {
                let data = self.bytes[HEADER..][..len].to_vec();
                self.bytes.drain(..=HEADER + len);
                Some(Item::Packet(kind, u32::from_le_bytes(channel), data))
            }
            _ => {
                self.locked = false;
                Some(Item::Lost)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_truncated_packet_is_never_delivered_and_the_next_sync_is_found(
            len in 0..=MAX_DATA, cut: prop::sample::Index, chunk in 1..5000usize,
        ) {
            let mut bytes = Vec::new();
            put_packet(&mut bytes, Kind::Data, 1, &vec![7; len]);
            bytes.truncate(cut.index(bytes.len()));
            put_break(&mut bytes);
            put_sync(&mut bytes, 42);
            put_packet(&mut bytes, Kind::Data, 2, b"hi");

            let (mut decoder, mut items) = (Decoder::default(), Vec::new());
            decoder.lock(true);
            for chunk in bytes.chunks(chunk) {
                decoder.feed(chunk);
                while let Some(item) = decoder.next() {
                    decoder.lock(item != Item::Lost);
                    items.push(item);
                }
            }
            let after = Item::Packet(Kind::Data, 2, b"hi".into());
            prop_assert_eq!(items, [Item::Lost, Item::Sync(42), after]);
        }
    }
}
