//! The owner of each descriptor number, readable without a lock.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering};

use rustix::io::{Errno, fcntl_dupfd_cloexec};
use yagura_wire::FD_LIMIT;

use crate::Result;

/// For each descriptor number, zero if the dispatcher has no interest in it.
pub static OWNERS: [AtomicU8; FD_LIMIT as usize] = [const { AtomicU8::new(0) }; FD_LIMIT as usize];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Tool,
    /// A placeholder for a descriptor in the guest.
    Guest,
    Shim,
}

pub fn owner(fd: i32) -> Owner {
    match OWNERS.get(fd as usize).map(|owner| owner.load(Ordering::Relaxed)) {
        Some(1) => Owner::Guest,
        Some(2) => Owner::Shim,
        _ => Owner::Tool,
    }
}

pub fn is_guest(fd: i32) -> bool {
    owner(fd) == Owner::Guest
}

/// One more than the highest number that the guest or the shim has ever owned.
static END: AtomicU32 = AtomicU32::new(0);

pub fn has_guest_descriptors() -> bool {
    owned_by(Owner::Guest, 0, u32::MAX).next().is_some()
}

pub fn set_owner(fd: i32, owner: Owner) {
    END.fetch_max(if owner == Owner::Tool { 0 } else { fd as u32 + 1 }, Ordering::Relaxed);
    if let Some(slot) = OWNERS.get(fd as usize) {
        slot.store(owner as u8, Ordering::Relaxed);
    }
}

/// The numbers in `first..=last` that `wanted` owns.
pub fn owned_by(wanted: Owner, first: u32, last: u32) -> impl Iterator<Item = i32> {
    (first..=last.min(END.load(Ordering::Relaxed)))
        .map(|fd| fd as i32)
        .filter(move |&fd| owner(fd) == wanted)
}

/// One of the shim's own descriptors. It has a high number, and the tool cannot close it.
pub struct ShimFd(OwnedFd);

impl ShimFd {
    pub fn new(fd: OwnedFd) -> Result<Self> {
        // High, yet within the usual limit of 1,024.
        let moved = [1000, 100, 3].into_iter().find_map(|from| fcntl_dupfd_cloexec(&fd, from).ok());
        let moved = moved.ok_or(Errno::MFILE)?;
        set_owner(moved.as_raw_fd(), Owner::Shim);
        Ok(Self(moved))
    }
}

impl AsFd for ShimFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for ShimFd {
    fn drop(&mut self) {
        set_owner(self.0.as_raw_fd(), Owner::Tool);
    }
}
