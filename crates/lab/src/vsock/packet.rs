//! The header of a virtio-vsock packet, from the VIRTIO specification's "Socket Device".

use yagura_wire::tables::u32_at;

pub const HEADER: usize = 44;
pub const GUEST_CID: u64 = 3;
const HOST_CID: u64 = 2;
const STREAM: u16 = 1;

pub const REQUEST: u16 = 1;
pub const RESPONSE: u16 = 2;
pub const RESET: u16 = 3;
pub const SHUTDOWN: u16 = 4;
pub const DATA: u16 = 5;
pub const CREDIT_UPDATE: u16 = 6;
pub const CREDIT_REQUEST: u16 = 7;

#[derive(Clone, Copy, Default)]
pub struct Header {
    pub host_port: u32,
    pub guest_port: u32,
    pub len: u32,
    pub op: u16,
    /// The sender's buffer size, and how much it has taken out of it so far.
    pub buf_alloc: u32,
    pub fwd_cnt: u32,
}

impl Header {
    pub fn from_guest(bytes: &[u8; HEADER]) -> Self {
        let [guest_port, host_port, len, kind, buf_alloc, fwd_cnt] =
            [16, 20, 24, 28, 36, 40].map(|at| u32_at(bytes, at));
        Self { host_port, guest_port, len, op: (kind >> 16) as u16, buf_alloc, fwd_cnt }
    }

    pub fn to_guest(self) -> Vec<u8> {
        // A shutdown is always of both directions.
        let flags = if self.op == SHUTDOWN { 3 } else { 0 };
        let kind = u32::from(STREAM) | u32::from(self.op) << 16;
        let words =
            [self.host_port, self.guest_port, self.len, kind, flags, self.buf_alloc, self.fwd_cnt];
        let cids = [HOST_CID, GUEST_CID].map(u64::to_le_bytes);
        [cids.as_flattened(), words.map(u32::to_le_bytes).as_flattened()].concat()
    }
}
