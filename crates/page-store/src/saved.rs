//! Preserves a store on a tmpfs across a reboot, by copying its files to a disk.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Seek};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use rustix::fs::{SeekFrom, seek};
use yagura_config::atomic::{AtomicFile, Durability};

use crate::folder::space_files;

/// Atomically copies each space that `to` does not have.
pub fn copy_spaces(from: &Path, to: &Path) -> io::Result<()> {
    for source in space_files(from)? {
        DirBuilder::new().recursive(true).mode(0o700).create(to)?;
        let target = to.join(source.file_name().unwrap_or_default());
        if !target.try_exists()? {
            AtomicFile::new(&target, Durability::Host)
                .mode(0o600)
                .write(|file| copy_sparse(&source, file))?;
        }
    }
    Ok(())
}

fn copy_sparse(from: &Path, to: &mut File) -> io::Result<()> {
    let (mut from, mut end) = (File::open(from)?, 0);
    to.set_len(from.metadata()?.len())?;
    loop {
        let start = match seek(&from, SeekFrom::Data(end)) {
            Err(rustix::io::Errno::NXIO) => return Ok(()),
            start => start?,
        };
        end = seek(&from, SeekFrom::Hole(start))?;
        from.seek(io::SeekFrom::Start(start)).and(to.seek(io::SeekFrom::Start(start)))?;
        io::copy(&mut (&from).take(end - start), to)?;
    }
}

/// Moves saved spaces back. One that `folder` still has is at least as new.
pub fn restore(saved: &Path, folder: &Path) -> io::Result<()> {
    if saved.try_exists()? {
        copy_spaces(saved, folder)?;
        space_files(saved)?.into_iter().try_for_each(fs::remove_file)?;
    }
    Ok(())
}
