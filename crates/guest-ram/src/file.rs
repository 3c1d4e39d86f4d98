//! Operations on a sparse file, by page number.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;

use rustix::fs::{FallocateFlags, SeekFrom, fallocate, seek};
use rustix::io::Errno;

use crate::{Error, Extent, PAGE};

pub(crate) fn file_error(path: &Path) -> impl Fn(io::Error) -> Error {
    move |source| Error::File { path: path.into(), source }
}

pub(crate) fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).open(path)
}

pub(crate) fn punch(file: &File, runs: impl IntoIterator<Item = Range<u64>>) -> Result<(), Errno> {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    runs.into_iter().map(Extent::of).try_for_each(|e| fallocate(file, flags, e.offset, e.len))
}

/// Visits the runs within `pages` that are not holes.
pub(crate) fn filled(
    file: &File,
    pages: Range<u64>,
    mut visit: impl FnMut(Range<u64>),
) -> Result<(), Errno> {
    let mut end = pages.start;
    while let Some(start) = next_filled(file, end)?.filter(|&start| start < pages.end) {
        end = seek(file, SeekFrom::Hole(start * PAGE))?.div_ceil(PAGE);
        visit(start..end.min(pages.end));
    }
    Ok(())
}

/// The first page from this one on that is not a hole.
pub(crate) fn next_filled(file: &File, page: u64) -> Result<Option<u64>, Errno> {
    match seek(file, SeekFrom::Data(page * PAGE)) {
        Err(Errno::NXIO) => Ok(None),
        start => start.map(|start| Some(start / PAGE)),
    }
}
