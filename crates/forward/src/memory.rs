//! Access to the tool's memory through the pointers in system call arguments.
//!
//! A bad pointer must give EFAULT rather than a crash, since libraries pass some on purpose. Asking
//! the kernel to populate a range tells whether it may be read or written, far more cheaply than
//! process_vm_readv() does.

use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::io::Errno;
use yagura_wire::PAGE;

use crate::reentrancy::ShimGuard;
use crate::{Result, host_syscall};

/// Caches the pages that have passed a probe, since three probes would cost as much as the rest of
/// a map lookup. An entry is the address of the page's last byte, minus one if the page is only
/// known to be readable.
static PROBED_PAGES: [AtomicU64; 64] = [const { AtomicU64::new(0) }; 64];

/// Must be called when the tool unmaps or protects memory.
pub fn forget_probes() {
    PROBED_PAGES.iter().for_each(|page| page.store(0, Ordering::Relaxed));
}

fn probe(address: u64, len: usize, advice: i32) -> Result<()> {
    const OFFSET: u64 = PAGE as u64 - 1;
    let Some(last) = len.checked_sub(1) else { return Ok(()) };
    let last = address.checked_add(last as u64).ok_or(Errno::FAULT)?;
    let slot = &PROBED_PAGES[(address / PAGE as u64) as usize % PROBED_PAGES.len()];
    let needed = (last | OFFSET) - u64::from(advice == libc::MADV_POPULATE_READ);
    if (needed..=address | OFFSET).contains(&slot.load(Ordering::Relaxed)) {
        return Ok(());
    }
    let start = address & !OFFSET;
    let args = [start, (last - start).saturating_add(1), advice as u64, 0, 0, 0];
    let _guard = ShimGuard::enter();
    // SAFETY: populating changes no contents.
    unsafe { host_syscall(libc::SYS_madvise, args) }.map_err(|_| Errno::FAULT)?;
    slot.store(start | needed & OFFSET, Ordering::Relaxed);
    Ok(())
}

/// Whether this kernel can probe memory at all; Linux can from 5.14.
pub fn is_supported() -> bool {
    let word = 0u64;
    probe(&raw const word as u64, 8, libc::MADV_POPULATE_READ).is_ok()
}

pub fn read_into(address: u64, buffer: &mut [u8]) -> Result<()> {
    probe(address, buffer.len(), libc::MADV_POPULATE_READ)?;
    if !buffer.is_empty() {
        // SAFETY: readable, as just probed.
        unsafe { ptr::copy(address as *const u8, buffer.as_mut_ptr(), buffer.len()) };
    }
    Ok(())
}

pub fn read(address: u64, len: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    read_into(address, &mut bytes).map(|()| bytes)
}

pub fn read_u32(address: u64) -> Result<u32> {
    let mut bytes = [0; 4];
    read_into(address, &mut bytes).map(|()| u32::from_le_bytes(bytes))
}

/// Calls `f` on a C string without its NUL, truncated to `PATH_MAX` bytes.
#[inline]
pub fn with_string<T>(address: u64, f: impl FnOnce(&[u8]) -> T) -> Result<T> {
    let mut len = 0;
    while len < libc::PATH_MAX as usize {
        let from = address.wrapping_add(len as u64);
        let room = (PAGE - from as usize % PAGE).min(libc::PATH_MAX as usize - len);
        probe(from, 1, libc::MADV_POPULATE_READ)?;
        // SAFETY: within the page that has been probed.
        let found = unsafe { libc::strnlen(from as *const _, room) };
        len += found;
        if found < room {
            break;
        }
    }
    // SAFETY: all of it has been probed, and a tool does not change an argument during its call.
    Ok(f(unsafe { std::slice::from_raw_parts(address as *const u8, len) }))
}

pub fn read_string(address: u64) -> Result<Vec<u8>> {
    with_string(address, <[u8]>::to_vec)
}

/// # Safety
///
/// The tool must have passed this range as an output buffer.
pub unsafe fn write(address: u64, bytes: &[u8]) -> Result<()> {
    probe(address, bytes.len(), libc::MADV_POPULATE_WRITE)?;
    if !bytes.is_empty() {
        // SAFETY: writable, as just probed, and the caller guarantees that it is an output buffer.
        unsafe { ptr::copy(bytes.as_ptr(), address as *mut u8, bytes.len()) };
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bad_pointers_give_efault() {
        static CONSTANT: [u8; 3] = *b"ab\0";
        let constant = CONSTANT.as_ptr() as u64;
        assert_eq!(read_string(constant).unwrap(), b"ab");
        for address in [0, 8, u64::MAX] {
            assert_eq!(read(address, 4), Err(Errno::FAULT));
            assert_eq!(read_string(address), Err(Errno::FAULT));
        }
        // SAFETY: refused before anything is written.
        assert_eq!(unsafe { write(constant, b"x") }, Err(Errno::FAULT));
    }
}
