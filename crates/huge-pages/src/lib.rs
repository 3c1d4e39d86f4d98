//! Huge pages for files on a tmpfs, without any setting of the host's.
//!
//! A small tmpfs page costs several times as much to allocate, map, read and free as to copy. There
//! are two ways to huge ones where the host has not turned them on. [`create_file`] mounts a tmpfs
//! for one file, whose page faults then allocate them. A [`Writer`] makes them in any tmpfs file, on
//! request. A hole can be punched reliably only in a small page, so a [`Splitter`] goes the other way.

mod mapping;
mod mount;
mod splitter;
mod writer;

pub use mount::create_file;
pub use splitter::Splitter;
pub use writer::Writer;

const PAGE: u64 = 4096;
pub const HUGE_PAGE: u64 = 2 << 20;
pub const PAGES_PER_HUGE_PAGE: u64 = HUGE_PAGE / PAGE;

#[cfg(test)]
mod system_tests;
