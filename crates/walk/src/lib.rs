//! Walks the structures of a running x86-64 Linux kernel from outside.
//!
//! It needs only a [`Memory`] and offsets that the caller has resolved, and neither the standard
//! library nor an allocator, so it can run anywhere. The memory is hostile and changes while it is
//! read: any pointer may be invalid, and every loop is bounded.
#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

pub mod list;
pub mod log;
pub mod pages;
pub mod space;
pub mod tasks;

pub use space::{AddressMap, Kernel, PageTables};

pub const PAGE: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error(
        "physical address {0:#x} is not RAM. With --ram, it may be hot-plugged memory: give the \
         VM's name instead. Otherwise try again. If this persists, the guest's kernel may be \
         damaged: check `yagura dmesg VM`, and reboot the guest"
    )]
    NotRam(u64),
    #[error(
        "the page at physical address {0:#x} is unavailable. If the VM is split, check its \
         stores with `yagura store list`"
    )]
    Unavailable(u64),
    #[error(
        "invalid pointer: nothing is mapped at {0:#x}. Try again. If this persists, the guest's \
         kernel may be damaged: check `yagura dmesg VM`, and reboot the guest"
    )]
    Unmapped(u64),
    #[error(
        "the kernel structure at {0:#x} contains a cycle. Try again. If this persists, the \
         guest's kernel may be damaged: check `yagura dmesg VM`, and reboot the guest"
    )]
    Cycle(u64),
    #[error(
        "the kernel structure at {0:#x} is corrupt, or changes too fast to be read. Try again \
         when the guest is less busy. If this persists, check `yagura dmesg VM` for a damaged \
         kernel"
    )]
    Broken(u64),
    #[error(
        "the query of guest memory ran out of time. Try again. If this recurs, check the host's \
         load, and `yagura store list` if the VM is split"
    )]
    Deadline,
}

pub type Result<T> = core::result::Result<T, Fault>;

/// A guest's physical memory, for the length of one query.
pub trait Memory {
    fn read(&self, address: u64, buffer: &mut [u8]) -> Result<()>;

    /// The eight bytes at `address`, in one piece if they are aligned.
    fn word(&self, address: u64) -> Result<u64> {
        let mut bytes = [0; 8];
        self.read(address, &mut bytes).map(|()| u64::from_le_bytes(bytes))
    }

    /// Called in every loop whose length the guest decides. Fails once time is up.
    fn tick(&self) -> Result<()>;
}

/// Where a field lies in its structure.
pub type Offset = u64;

/// The address of a field. An invalid base may wrap around, and then faults like any other bad
/// address.
#[inline(always)]
fn at(base: u64, offset: Offset) -> u64 {
    base.wrapping_add(offset)
}

/// Turns a fault that a race can explain into `None`.
fn none_if_raced<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(fault @ (Fault::Deadline | Fault::Unavailable(_))) => Err(fault),
        outcome => Ok(outcome.ok()),
    }
}
