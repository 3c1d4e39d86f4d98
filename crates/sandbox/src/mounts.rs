//! What the tool sees of the host's files.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::mount::{MsFlags, mount};

use crate::{Error, Sandbox, SetupContext, User, network};

const NONE: Option<&str> = None;

pub fn mount_tmpfs(dir: &Path, mode: &str) -> io::Result<()> {
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    Ok(mount(Some("yagura"), dir, Some("tmpfs"), flags, Some(mode))?)
}

fn hide(dir: &Path, mode: &str) -> Result<(), Error> {
    mount_tmpfs(dir, mode).context(format!("mount a tmpfs on {}", dir.display()))
}

pub fn open_path(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_PATH).open(path)
}

/// A path for an open file, which works even after something has been mounted over it.
pub fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

pub fn bind(from: &Path, at: &Path) -> io::Result<()> {
    Ok(mount(Some(from), at, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)?)
}

/// Must precede any other mount.
pub fn isolate() -> Result<(), Error> {
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)
        .context("stop mount propagation to the host")?;
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount(Some("proc"), "/proc", Some("proc"), flags, NONE).context("mount /proc")
}

pub fn set_up(sandbox: &Sandbox) -> Result<(), Error> {
    sandbox.user.iter().try_for_each(|user| expose_paths(sandbox, user))?;
    let sockets = sandbox.broker.daemon.parent().filter(|dir| dir.exists());
    sockets.into_iter().try_for_each(|dir| hide(dir, "mode=755"))?;
    let relays = network::NETWORK_SERVICE_DIRS.into_iter().map(Path::new);
    (relays.filter(|dir| !sandbox.network && dir.exists()))
        .try_for_each(|dir| hide(dir, "mode=755"))?;
    if sandbox.syslog {
        mount_private_dev()?;
        // Otherwise the tool could write to the journal directly, without the fields that identify
        // it.
        let journal = Path::new("/run/systemd/journal");
        journal.exists().then(|| hide(journal, "mode=755")).transpose()?;
    }
    // Mounting over /dev/shm also hides the VMs' RAM files.
    let scratch = sandbox.scratch.iter().map(Path::new);
    [Path::new("/dev/shm")].into_iter().chain(scratch).try_for_each(|dir| hide(dir, "mode=1777"))
}

/// Mounts a /dev that has only the usual devices, and in which /dev/log can be created.
fn mount_private_dev() -> Result<(), Error> {
    let open = |name| {
        let path = Path::new("/dev").join(name);
        Some((open_path(&path).ok()?, path))
    };
    let devices: Vec<_> =
        ["null", "zero", "full", "random", "urandom", "tty"].into_iter().filter_map(open).collect();
    hide("/dev".as_ref(), "mode=1777")?;
    for (device, path) in &devices {
        File::create_new(path)
            .and_then(|_| bind(&path_of(device), path))
            .context(format!("bind-mount {}", path.display()))?;
    }
    for (name, to) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        std::os::unix::fs::symlink(format!("/proc/self/fd{to}"), format!("/dev/{name}"))
            .context("populate /dev")?;
    }
    fs::create_dir("/dev/shm").context("populate /dev")
}

/// Makes the exposed paths reachable. A directory above one that the user may not search is covered
/// with a tmpfs that contains only exposed paths.
fn expose_paths(sandbox: &Sandbox, user: &User) -> Result<(), Error> {
    let is_unsearchable = |dir: &&Path| {
        dir.metadata().is_ok_and(|dir| {
            let shift = if dir.uid() == user.uid.as_raw() {
                6
            } else if dir.gid() == user.gid.as_raw() {
                3
            } else {
                0
            };
            dir.mode() >> shift & 1 == 0
        })
    };
    let mut unreachable = Vec::new();
    for path in sandbox.exposed_paths.iter().filter_map(|path| std::path::absolute(path).ok()) {
        if let Some(blocking_dir) =
            path.ancestors().skip(1).filter(is_unsearchable).last().map(Path::to_owned)
            && let Ok(file) = open_path(&path)
        {
            unreachable.push((blocking_dir, path, file));
        }
    }
    let (cwd, covered) = (
        std::env::current_dir().unwrap_or_default(),
        unreachable.iter().map(|(blocking_dir, ..)| blocking_dir),
    );
    let covered = BTreeSet::from_iter(covered);
    covered.iter().try_for_each(|blocking_dir| hide(blocking_dir, "mode=755"))?;
    let create_dirs = |dir: &Path| {
        let missing: Vec<_> = dir.ancestors().take_while(|dir| !dir.exists()).collect();
        missing.into_iter().rev().try_for_each(|dir| {
            fs::create_dir(dir)
                .and_then(|()| fs::set_permissions(dir, Permissions::from_mode(0o755)))
        })
    };
    for (_, path, file) in &unreachable {
        let placed = || {
            let is_dir = file.metadata()?.is_dir();
            create_dirs(if is_dir { path } else { path.parent().unwrap_or(path) })?;
            if !path.exists() {
                File::create_new(path)?;
            }
            bind(&path_of(file), path)
        };
        placed().context(format!("bind-mount {}", path.display()))?;
    }
    if covered.iter().any(|blocking_dir| cwd.starts_with(blocking_dir)) {
        create_dirs(&cwd)
            .and_then(|()| std::env::set_current_dir(&cwd))
            .context("restore the working directory")?;
    }
    Ok(())
}
