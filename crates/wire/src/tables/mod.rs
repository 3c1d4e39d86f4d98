//! What is forwarded, described once as data. The shim reads these tables to know what to copy,
//! and the proxy reads them to know what to allow.

pub mod bpf;
pub mod mounts;
pub mod paths;
pub mod perf;
pub mod sockets;
pub mod syscalls;
pub mod tools;

/// The `N` bytes at `at`. As the kernel sees it, a structure continues with zeros.
#[inline]
fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    let rest = bytes.get(at..).unwrap_or_default();
    rest.first_chunk()
        .copied()
        .unwrap_or_else(|| std::array::from_fn(|i| *rest.get(i).unwrap_or(&0)))
}

#[inline]
pub fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(field(bytes, at))
}

#[inline]
pub fn u64_at(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(field(bytes, at))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_truncated_field_is_padded_with_zeros() {
        assert_eq!((u32_at(&[9, 1, 2], 1), u64_at(&[9], 8)), (0x0201, 0));
    }
}
