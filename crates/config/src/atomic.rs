//! Writes a file so that a reader sees the old contents or the new, and never a part.
//!
//! The contents go to `.NAME.yagura-XXXXXX.new` in the same directory, which is then renamed. Code
//! that lists such a directory must select files by their extension. A writer locks its temporary
//! file, so the next writer of the same path can tell and remove one that a killed process left.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// Which crash a write must survive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// Nothing is synced.
    Process,
    /// The file and its directory are synced.
    Host,
}

/// An atomic write of one file. Several threads or processes may write the same path at once.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct AtomicFile<'a> {
    path: &'a Path,
    durability: Durability,
    mode: u32,
    replaces: bool,
}

impl<'a> AtomicFile<'a> {
    pub fn new(path: &'a Path, durability: Durability) -> Self {
        Self { path, durability, mode: 0o666, replaces: true }
    }

    /// The file's permissions, before the umask is applied. The default is 0o666.
    pub fn mode(self, mode: u32) -> Self {
        Self { mode, ..self }
    }

    /// Makes the write fail with [`io::ErrorKind::AlreadyExists`] if the path exists.
    pub fn no_clobber(self) -> Self {
        Self { replaces: false, ..self }
    }

    /// Has `fill` write the contents, and puts the file in place if it succeeds.
    pub fn write(self, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
        let (dir, mut prefix) = (directory(self.path), OsString::from("."));
        prefix.extend([self.path.file_name().unwrap_or_default(), ".yagura-".as_ref()]);
        remove_abandoned(dir, &prefix);
        let create =
            |path: &Path| File::options().write(true).create_new(true).mode(self.mode).open(path);
        let mut temporary =
            tempfile::Builder::new().prefix(&prefix).suffix(".new").make_in(dir, create)?;
        // On a file system without locks, `remove_abandoned` cannot lock the file either.
        let _ = temporary.as_file().lock();
        fill(temporary.as_file_mut())?;
        if self.durability == Durability::Host {
            temporary.as_file().sync_all()?;
        }
        if self.replaces {
            temporary.persist(self.path)?;
        } else {
            temporary.persist_noclobber(self.path)?;
        }
        match self.durability {
            Durability::Process => Ok(()),
            Durability::Host => File::open(dir)?.sync_all(),
        }
    }
}

/// Removes a file, if it exists, so that it stays removed after a crash of the host.
pub fn remove_durably(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => File::open(directory(path))?.sync_all(),
    }
}

/// Removes what killed writers have left in a directory. No writer may be at work there.
pub fn remove_temporary_files(dir: &Path) {
    let paths = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| path.extension() == Some("new".as_ref())).for_each(|path| {
        let _ = fs::remove_file(path);
    });
}

fn directory(path: &Path) -> &Path {
    path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Removes the temporary files that no writer has locked. An empty one is spared, since its writer
/// may be about to lock it.
fn remove_abandoned(dir: &Path, prefix: &OsStr) {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(prefix.as_encoded_bytes())
            && entry.metadata().is_ok_and(|file| file.is_file() && file.len() > 0)
            && File::open(entry.path()).is_ok_and(|file| file.try_lock_shared().is_ok())
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::fs::MetadataExt;
    use std::path::PathBuf;

    use super::*;

    fn list(dir: &Path) -> Vec<PathBuf> {
        fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    #[test]
    fn a_failed_write_leaves_only_the_old_file() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("key");
        let target = AtomicFile::new(&path, Durability::Host).mode(0o600);
        target.write(|file| file.write_all(b"old")).unwrap();
        assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o600);

        target.write(|file| file.write_all(b"new").and(Err(io::Error::other("full")))).unwrap_err();
        let error = target.no_clobber().write(|file| file.write_all(b"new")).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::AlreadyExists);
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(list(dir.path()), [path]);
    }

    #[test]
    fn the_next_write_removes_what_a_killed_writer_left() {
        let dir = tempfile::tempdir().unwrap();
        let (path, mut temporary) = (dir.path().join("record"), Vec::new());
        let target = AtomicFile::new(&path, Durability::Process);
        target
            .write(|_| {
                temporary = list(dir.path());
                Ok(())
            })
            .unwrap();
        assert_eq!(temporary[0].extension().unwrap(), "new");
        fs::write(&temporary[0], "half").unwrap();

        target.write(|file| file.write_all(b"whole")).unwrap();
        assert_eq!(list(dir.path()), [path]);
    }

    #[test]
    fn writers_of_one_path_do_not_disturb_each_other() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("record");
        let target = AtomicFile::new(&path, Durability::Process);
        let outer = |file: &mut File| {
            file.write_all(b"outer")?;
            target.write(|file| file.write_all(b"inner"))
        };
        target.write(outer).unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"outer");
    }

    #[test]
    fn removing_twice_succeeds() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("record");
        fs::write(&path, "").unwrap();
        remove_durably(&path).and_then(|()| remove_durably(&path)).unwrap();
        assert!(!path.exists());
    }
}
