//! All access to guest memory goes through this crate.
//!
//! The daemon owns one [`GuestRam`] for each VM. Every access names guest-physical addresses, is
//! checked against the [`Layout`], and can fail. If there is a [`Pager`], a remote page is fetched
//! first. A [`Pin`] keeps pages resident, which lets a tool map them into its own process, as a
//! [`Window`] through a [`MappingGrant`]. Migration and paging use file offsets instead, on the
//! [`SharedRam`]. A watch's monitor reads too much to ask each time, so it has a [`ReadOnlyMapping`].
//!
//! Where QEMU shares no file, its own memory is read and written instead, as [`PrivateRam`]. Hot-plugged
//! memory is reached in the same way, and can be added and removed while the [`GuestRam`] lives. A
//! [`Backing`] is either kind.

mod backing;
mod deadline;
mod file;
mod grant;
mod layout;
mod pinned_pages;
mod pins;
mod private;
mod process;
mod ram;
mod read_cache;
mod read_only;
mod shared;
mod uffd;
mod view;
mod window;

use std::io;
use std::path::PathBuf;

pub use backing::Backing;
pub use deadline::WriteDeadline;
pub use grant::MappingGrant;
pub use layout::{Extent, Layout, Region};
pub use pinned_pages::PinnedPages;
pub use pins::{Access, Pin};
pub use private::PrivateRam;
pub use process::Piece;
pub use ram::{
    GuestRam, Hotplugged, allocated_bytes, create_file, free_bytes, has_open_grant, split_marker,
};
pub use read_cache::with_read_cache;
pub use read_only::{HoleFaultHandler, ReadOnlyMapping};
pub use shared::{EvictionGuard, Pager, Presence, SharedRam};
pub use uffd::{Fault, Mode, Uffd, UffdError};
pub use vm_memory::GuestAddress;
pub use window::Window;
pub use yagura_huge_pages::{PAGES_PER_HUGE_PAGE, Splitter, create_file as create_huge_file};

/// The size of a page frame.
pub const PAGE: u64 = 4096;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "{len} bytes at guest address {address:#x} are not RAM. Try again. If this persists, the \
         guest's kernel may be damaged: check `yagura dmesg VM`, and reboot the guest"
    )]
    NotRam { address: u64, len: u64 },
    #[error(
        "the VM's memory does not fit its RAM file. If you named the file with --ram, check that \
         it is a complete copy. Otherwise report a bug, with QEMU's command line"
    )]
    BadLayout,
    #[error(
        "the VM's RAM is not shared, so it cannot be paged or mapped. `yagura doctor \
         VM` shows how to give it shared RAM"
    )]
    NotShared,
    #[error(
        "cannot pin more guest memory: the limit is {limit} bytes. Stop another tool, or use \
         --copy"
    )]
    TooManyPins { limit: u64 },
    #[error("an access lies outside the pinned pages")]
    OutsidePin,
    #[error("cannot fetch a remote page: {0}")]
    Unavailable(String),
    #[error("the page is not on this host")]
    Remote,
    #[error(
        "{0} belongs to a split VM, and lacks its remote pages. Give the VM's name instead of the file"
    )]
    Split(PathBuf),
    #[error(
        "cannot read QEMU's memory: {0}. If QEMU is still running, check that the daemon runs as \
         root, and the kernel's log for an AppArmor or SELinux denial. If the sysctl \
         kernel.yama.ptrace_scope is 3, lower it in /etc/sysctl.d and reboot the host"
    )]
    Process(io::Error),
    #[error("RAM file {path}: {source}. {}", file_remedy(.source))]
    File { path: PathBuf, source: io::Error },
}

fn file_remedy(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::PermissionDenied => "Check the permissions of the file and its directory",
        io::ErrorKind::NotFound => "Check the path",
        _ => "Check the file, and the free space on its file system",
    }
}
