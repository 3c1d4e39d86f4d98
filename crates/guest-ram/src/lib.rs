//! The only door to guest memory.
//!
//! The daemon holds one [`GuestRam`] for each VM. Every access names guest-physical addresses, is
//! checked against the [`Layout`], and can fail. If there is a [`Pager`], a remote page is fetched
//! first. A [`Pin`] keeps pages resident, which lets a tool map them into its own process, as a
//! [`Window`] on a [`Loan`] of the file. Migration and paging work below guest addresses, on the
//! [`RamFile`]. A monitor, which reads too much to ask each time, has a [`Gaze`].
//!
//! Where QEMU shares no file, its own memory is read and written instead. The file is then only a mirror of the
//! pages that a gaze has asked for. Hot-plugged memory is reached in the same way, and comes and goes while the
//! [`GuestRam`] lives.

mod file;
mod gaze;
mod layout;
mod loan;
mod pins;
mod private;
mod ram;
mod view;
mod window;

use std::io;
use std::path::PathBuf;

pub use file::{Pager, Presence, RamFile, Steady};
pub use gaze::{Gaze, Holes};
pub use layout::{Extent, Layout, Region};
pub use loan::Loan;
pub use pins::{Access, Pin};
pub use private::Piece;
pub use ram::{
    GuestRam, Hotplugged, allocated_bytes, create_file, free_bytes, is_lent, split_marker,
};
pub use vm_memory::GuestAddress;
pub use window::Window;

/// The size of a page frame.
pub const PAGE: u64 = 4096;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{len} bytes at guest address {address:#x} are not RAM")]
    NotRam { address: u64, len: u64 },
    #[error("the memory layout does not fit the RAM file")]
    BadLayout,
    #[error("more memory would be pinned than the limit of {limit} bytes")]
    TooManyPins { limit: u64 },
    #[error("a remote page could not be fetched: {0}")]
    Unavailable(String),
    #[error("the page is not on this host")]
    Remote,
    #[error("{0} belongs to a split VM, and lacks its remote pages. Name the VM instead")]
    Split(PathBuf),
    #[error(
        "cannot read QEMU's memory: {0}. The daemon must be root, or else QEMU's user with ptrace allowed; see `yagura doctor`"
    )]
    Process(io::Error),
    #[error("RAM file {path}: {source}")]
    File { path: PathBuf, source: io::Error },
}
