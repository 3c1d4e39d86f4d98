//! Gives a tool directories of its own for its state, which exist only in its sandbox.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use yagura_wire::tables::tools::{self, STATE_PARENTS};

use crate::mounts::{bind, mount_tmpfs, open_path};
use crate::{Error, Sandbox, SetupContext};

struct Owner {
    /// The tool's IDs, if the caller has to give files to them.
    ids: Option<(u32, u32)>,
}

/// Returns the directories of the tool's output that it does not share with the host.
pub fn set_up(sandbox: &Sandbox) -> Result<Vec<PathBuf>, Error> {
    let owner = Owner { ids: sandbox.user.as_ref().map(|it| (it.uid.as_raw(), it.gid.as_raw())) };
    let (known, run) = (tools::find(&sandbox.program), Path::new("/run"));
    let name = known.map(|tool| tool.program.as_ref()).or(sandbox.program.file_name());
    let listed = |list: fn(&tools::KnownTool) -> &'static [&'static str]| {
        known.into_iter().flat_map(list).map(PathBuf::from)
    };
    let is_named_by_user = |dir: &Path| sandbox.exposed_paths.iter().any(|it| dir.starts_with(it));

    // PID files and sockets go anywhere in /run.
    if run.is_dir() && !owner.can_write(run) {
        owner.make_writable(run).context("make /run writable")?;
    }
    let named =
        name.iter().flat_map(|name| STATE_PARENTS.map(|parent| Path::new(parent).join(name)));
    let mut dirs: Vec<_> = named.filter(|dir| dir.is_dir()).chain(listed(|it| it.logs)).collect();
    dirs.extend(listed(|it| it.state).chain(listed(|it| it.installation).filter(|it| it.is_dir())));
    dirs.sort();
    dirs.dedup();
    dirs.retain(|dir| !is_named_by_user(dir));
    let mut logs = Vec::new();
    for dir in dirs {
        let is_in = |list| listed(list).any(|listed| listed == dir);
        let made = match () {
            () if is_in(|it| it.installation) => owner.replace(&dir, &[&dir]),
            // What is there belongs to the host's own instance of the tool.
            () if is_in(|it| it.state) || dir.starts_with(run) && !owner.can_write(&dir) => {
                let inside = sandbox.exposed_paths.iter().filter_map(|it| it.canonicalize().ok());
                owner.replace(&dir, &inside.filter(|it| it.starts_with(&dir)).collect::<Vec<_>>())
            }
            () if dir.ancestors().find(|it| it.exists()).is_some_and(|it| owner.can_write(it)) => {
                continue;
            }
            () if dir.starts_with("/var/log") => {
                logs.push(dir.clone());
                owner.replace(&dir, &[] as &[&Path])
            }
            () => owner.make_writable(&dir),
        };
        made.context(format!("give the tool a private {}", dir.display()))?;
    }
    Ok(logs)
}

impl Owner {
    fn can_write(&self, dir: &Path) -> bool {
        let Some((uid, gid)) = self.ids else {
            return rustix::fs::access(dir, rustix::fs::Access::WRITE_OK).is_ok();
        };
        dir.metadata().is_ok_and(|dir| match (dir.uid() == uid, dir.gid() == gid) {
            (true, _) => dir.mode() & 0o200 != 0,
            (_, true) => dir.mode() & 0o020 != 0,
            _ => dir.mode() & 0o002 != 0,
        })
    }

    fn give(&self, path: &Path) -> io::Result<()> {
        self.ids.map_or(Ok(()), |(uid, gid)| lchown(path, Some(uid), Some(gid)))
    }

    /// Lets the tool add entries to a directory. The present ones stay the host's.
    fn make_writable(&self, dir: &Path) -> io::Result<()> {
        cover(dir).and_then(|()| self.give(dir))
    }

    /// Replaces a directory with one that has only copies of `kept`, which lie in it.
    fn replace(&self, dir: &Path, kept: &[impl AsRef<Path>]) -> io::Result<()> {
        if !dir.exists() {
            let parent = dir.parent().ok_or(io::ErrorKind::NotFound)?;
            // Creating it in the host's own directory would change the host.
            if !is_covered(parent) {
                cover(parent)?;
            }
            fs::create_dir(dir)?;
        }
        let original = open_path(dir)?;
        mount_tmpfs(dir, "mode=755").and_then(|()| self.give(dir))?;
        kept.iter().map(AsRef::as_ref).try_for_each(|path| {
            let inside = path.strip_prefix(dir).unwrap_or(path);
            let from = Path::new(&crate::mounts::path_of(&original)).join(inside);
            path.parent().map(fs::create_dir_all).transpose()?;
            self.copy(&from, path)
        })
    }

    /// Leaves out what the caller cannot read.
    fn copy(&self, from: &Path, to: &Path) -> io::Result<()> {
        let copied = if from.is_dir() {
            fs::create_dir_all(to)?;
            let mut entries = fs::read_dir(from).into_iter().flatten().flatten();
            entries.try_for_each(|entry| self.copy(&entry.path(), &to.join(entry.file_name())))
        } else {
            fs::copy(from, to).map(drop)
        };
        match copied {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(()),
            copied => copied.and_then(|()| self.give(to)),
        }
    }
}

/// Marks a directory as covered. The sticky bit has no other effect, with only one user.
const COVERED_MODE: u32 = 0o1755;

fn is_covered(dir: &Path) -> bool {
    dir.metadata().is_ok_and(|dir| dir.mode() & 0o7777 == COVERED_MODE)
        && rustix::fs::statfs(dir).is_ok_and(|found| found.f_type == libc::TMPFS_MAGIC)
}

/// Mounts a tmpfs over a directory, and binds each of its entries there. Unlike with overlayfs, the
/// host's sockets and mounts stay reachable, and a write to one of its files is not diverted.
fn cover(dir: &Path) -> io::Result<()> {
    let original = open_path(dir)?;
    mount_tmpfs(dir, "mode=755")?;
    fs::set_permissions(dir, Permissions::from_mode(COVERED_MODE))?;
    for entry in fs::read_dir(crate::mounts::path_of(&original)).into_iter().flatten().flatten() {
        let place = dir.join(entry.file_name());
        let placed = entry.file_type().and_then(|kind| match kind {
            _ if kind.is_symlink() => symlink(fs::read_link(entry.path())?, &place),
            _ if kind.is_dir() => fs::create_dir(&place).and_then(|()| bind(&entry.path(), &place)),
            _ => File::create_new(&place).and_then(|_| bind(&entry.path(), &place)),
        });
        // It may have been removed meanwhile.
        placed.or_else(|error| {
            if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) }
        })?;
    }
    Ok(())
}
