//! Which files a migration may delete or rename. Every function here blocks, and may be repeated.
//!
//! The destination creates each file under a hidden name, and links it to its real one when it is
//! usable. For as long as both names lead to the same file, that file is the migration's to delete. So
//! nothing else at that path is ever deleted, whatever crashed in between.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{Advice, fadvise};
use yagura_migration::protocol::{DiskPlace, OldDisk};

use super::compare::is_locked;
use crate::host::error::{Context, Error};
use crate::host::sync::lock;

/// Keeps an image from being claimed while it is deleted.
static NAMES: Mutex<()> = Mutex::new(());

fn hidden_prefix(path: &Path) -> String {
    format!(".{}.yagura-", path.file_name().unwrap_or_default().display())
}

pub(super) fn hidden_name(path: &Path, id: &str) -> PathBuf {
    path.with_file_name(hidden_prefix(path) + id)
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    let inode = |path: &Path| path.symlink_metadata().map(|it| (it.dev(), it.ino())).ok();
    inode(one).is_some_and(|one| Some(one) == inode(other))
}

/// Makes the names in a file's directory durable.
pub(super) fn sync_dir_of(path: &Path) -> Result<(), Error> {
    let dir = path.parent().unwrap_or(path);
    File::open(dir).and_then(|dir| dir.sync_all()).at(dir)
}

/// Syncs an image and drops it from the page cache. QEMU does both when it takes the image over, which is
/// in the downtime.
pub(super) fn sync_and_uncache(file: &File) -> io::Result<()> {
    file.sync_all()?;
    Ok(fadvise(file, 0, None, Advice::DontNeed)?)
}

fn remove(path: &Path) -> Result<(), Error> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.at(path).and_then(|()| sync_dir_of(path)),
    }
}

pub fn discard(id: &str, files: &[PathBuf]) -> Result<(), Error> {
    let _guard = lock(&NAMES);
    for path in files.iter().rev() {
        let hidden = hidden_name(path, id);
        if is_same_file(path, &hidden) {
            remove(path)?;
        }
        remove(&hidden)?;
        // This removes only a directory, and only an empty one.
        let _ = fs::remove_dir(path);
    }
    Ok(())
}

/// Rounds the files' times of modification to whole seconds, so that a later write shows.
pub(super) fn mark_complete(id: &str, files: &[PathBuf]) -> Result<(), Error> {
    for hidden in files.iter().map(|path| hidden_name(path, id)).filter(|it| it.exists()) {
        let file = File::open(&hidden).at(&hidden)?;
        let seconds = Duration::from_secs(file.metadata().at(&hidden)?.mtime() as u64);
        file.set_modified(UNIX_EPOCH + seconds).and_then(|()| file.sync_all()).at(&hidden)?;
    }
    Ok(())
}

/// Renames the files that were written after [`mark_complete`]. If there are any, it keeps the others
/// too, since those may be their base images.
pub fn rescue_written(id: &str, files: &[PathBuf]) -> Result<(), Error> {
    let is_written = |path: &&PathBuf| {
        is_same_file(path, &hidden_name(path, id))
            && path.metadata().is_ok_and(|file| file.mtime_nsec() != 0)
    };
    let written: Vec<_> = files.iter().filter(is_written).collect();
    for path in &written {
        let renamed = path.with_added_extension(format!("unconfirmed-{id:.8}"));
        fs::rename(path, &renamed).at(path)?;
        tracing::warn!(disk = %renamed.display(), "an incoming VM has written to its disk although \
             its migration was not committed. Delete this image unless you need those writes");
    }
    if written.is_empty() { Ok(()) } else { keep(id, files) }
}

pub fn keep(id: &str, files: &[PathBuf]) -> Result<(), Error> {
    files.iter().try_for_each(|path| remove(&hidden_name(path, id)))
}

/// Keeps a read-only image even if the migration that has copied it fails, since another VM is about to
/// use it.
pub fn claim(path: &Path) -> Result<(), Error> {
    let (_guard, prefix) = (lock(&NAMES), hidden_prefix(path));
    let Some(dir) = path.parent().filter(|_| path.metadata().is_ok_and(|it| it.nlink() > 1)) else {
        return Ok(());
    };
    for entry in fs::read_dir(dir).at(dir)?.flatten() {
        if entry.file_name().to_string_lossy().starts_with(&prefix)
            && is_same_file(path, &entry.path())
        {
            remove(&entry.path())?;
        }
    }
    Ok(())
}

/// For [`OldDisk::stamp`]. The number of an inode alone is soon used again.
pub(super) fn stamp(file: &Metadata) -> String {
    let created = file.created().ok().and_then(|at| at.duration_since(UNIX_EPOCH).ok());
    format!("{} {}", file.ino(), created.unwrap_or_default().as_nanos())
}

/// Opens the file at this path, if it is the old disk.
fn open_old(disk: &OldDisk, path: &Path) -> Result<Option<File>, Error> {
    let file = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        file => file.at(path)?,
    };
    Ok((stamp(&file.metadata().at(path)?) == disk.stamp).then_some(file))
}

pub fn move_old_disk(disk: &OldDisk, mut to: DiskPlace) -> Result<(), Error> {
    let (from, file) = match (open_old(disk, &disk.renamed_path)?, &disk.path) {
        (Some(file), _) => (&disk.renamed_path, file),
        (None, path) => match open_old(disk, path)? {
            Some(file) => (path, file),
            None => return Ok(()),
        },
    };
    if to == DiskPlace::Retired && is_locked(&file) {
        tracing::warn!(disk = %disk.path.display(), "the old image of a migrated VM is left in \
             place, because another VM has it open. The two VMs no longer share that disk");
        to = DiskPlace::Original;
    }
    if to == DiskPlace::Retired && disk.is_unwanted {
        // The path may be a symlink, which takes up no space.
        let real = from.canonicalize().at(from)?;
        return remove(from).and_then(|()| remove(&real));
    }
    if to == DiskPlace::Retired {
        // Not every file system has permissions, and the new name is what matters.
        let _ = file.set_permissions(Permissions::from_mode(0o400));
    }
    let path = if to == DiskPlace::Original { &disk.path } else { &disk.renamed_path };
    match path.symlink_metadata() {
        _ if path == from => Ok(()),
        Ok(_) => Err(Error::Io(path.clone(), io::ErrorKind::AlreadyExists.into())),
        Err(_) => fs::rename(from, path).at(path).and_then(|()| sync_dir_of(path)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(dir: &Path) -> Vec<String> {
        let entries = fs::read_dir(dir).unwrap().flatten();
        let mut names: Vec<_> = entries.map(|it| it.file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    #[test]
    fn only_files_that_the_migration_has_created_and_nobody_has_claimed_are_discarded() {
        let dir = tempfile::tempdir().unwrap();
        let files = ["new", "new/disk", "base", "foreign", "kept"].map(|it| dir.path().join(it));
        fs::create_dir(&files[0]).and(fs::write(&files[3], "")).unwrap();
        for path in &files[1..] {
            fs::write(hidden_name(path, "a1"), "").unwrap();
            let _ = fs::hard_link(hidden_name(path, "a1"), path);
        }
        claim(&files[2]).and(keep("a1", &files[4..])).unwrap();
        discard("a1", &files).and(discard("a1", &files)).unwrap();
        assert_eq!(names(dir.path()), ["base", "foreign", "kept"]);
    }

    #[test]
    fn a_disk_that_was_written_after_its_copy_was_complete_is_not_deleted() {
        for (writes, left) in [(false, &[][..]), (true, &["base", "top.unconfirmed-a1"])] {
            let dir = tempfile::tempdir().unwrap();
            let files = ["base", "top"].map(|name| dir.path().join(name));
            for path in &files {
                fs::write(path, "").and(fs::hard_link(path, hidden_name(path, "a1"))).unwrap();
            }
            mark_complete("a1", &files).unwrap();
            writes.then(|| fs::write(&files[1], "work").unwrap());
            rescue_written("a1", &files).and(discard("a1", &files)).unwrap();
            assert_eq!(names(dir.path()), left);
        }
    }

    #[test]
    fn a_later_file_at_the_path_of_a_retired_disk_is_left_alone() {
        let dir = tempfile::tempdir().unwrap();
        let old = |name: &str| {
            let path = dir.path().join(name);
            fs::write(&path, "").unwrap();
            let (stamp, renamed_path) =
                (stamp(&path.metadata().unwrap()), path.with_extension("old"));
            OldDisk { path, stamp, renamed_path, is_unwanted: name == "b" }
        };
        let disks = [old("a"), old("b")];
        let after_moving = |to| {
            disks.iter().for_each(|disk| move_old_disk(disk, to).unwrap());
            names(dir.path())
        };
        assert_eq!(after_moving(DiskPlace::Renamed), ["a.old", "b.old"]);
        assert_eq!(after_moving(DiskPlace::Original), ["a", "b"]);
        assert_eq!(after_moving(DiskPlace::Retired), ["a.old"]);
        // A file's time of creation is only as fine as the kernel's tick.
        std::thread::sleep(Duration::from_millis(20));
        let _ = (old("a"), old("b"));
        assert_eq!(after_moving(DiskPlace::Retired), ["a", "a.old", "b"]);
    }
}
