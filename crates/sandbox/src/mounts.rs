//! What the tool sees of the host's files.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use nix::mount::{MsFlags, mount};

use crate::{Doing, Error, Sandbox, User, network};

const NONE: Option<&str> = None;

fn cover(folder: &Path, mode: &str) -> Result<(), Error> {
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    mount(Some("yagura"), folder, Some("tmpfs"), flags, Some(mode))
        .doing(format!("cover {}", folder.display()))
}

pub fn arrange(sandbox: &Sandbox) -> Result<(), Error> {
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE).doing("keep mounts apart")?;
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount(Some("proc"), "/proc", Some("proc"), flags, NONE).doing("mount /proc")?;
    sandbox.user.iter().try_for_each(|user| lead_to(sandbox, user))?;
    let sockets = sandbox.broker.daemon.parent().filter(|folder| folder.exists());
    sockets.into_iter().try_for_each(|folder| cover(folder, "mode=755"))?;
    let relays = network::RELAYS.into_iter().map(Path::new);
    (relays.filter(|folder| !sandbox.network && folder.exists()))
        .try_for_each(|folder| cover(folder, "mode=755"))?;
    if sandbox.syslog {
        own_devices()?;
        // Or it could write to the journal without the stamp.
        let journal = Path::new("/run/systemd/journal");
        journal.exists().then(|| cover(journal, "mode=755")).transpose()?;
    }
    // The first also hides the VMs' memory.
    let scratch = sandbox.scratch.iter().map(Path::new);
    [Path::new("/dev/shm")]
        .into_iter()
        .chain(scratch)
        .try_for_each(|folder| cover(folder, "mode=1777"))
}

/// A /dev with only the usual devices, in which there is room for a log.
fn own_devices() -> Result<(), Error> {
    let open = |name| {
        let path = Path::new("/dev").join(name);
        Some((File::options().read(true).custom_flags(libc::O_PATH).open(&path).ok()?, path))
    };
    let devices: Vec<_> =
        ["null", "zero", "full", "random", "urandom", "tty"].into_iter().filter_map(open).collect();
    cover("/dev".as_ref(), "mode=1777")?;
    for (device, path) in &devices {
        File::create_new(path)
            .and_then(|_| bind(device, path))
            .doing(format!("show {}", path.display()))?;
    }
    for (name, to) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        std::os::unix::fs::symlink(format!("/proc/self/fd{to}"), format!("/dev/{name}"))
            .doing("fill /dev")?;
    }
    fs::create_dir("/dev/shm").doing("fill /dev")
}

fn bind(file: &File, at: &Path) -> std::io::Result<()> {
    Ok(mount(
        Some(&*format!("/proc/self/fd/{}", file.as_raw_fd())),
        at,
        NONE,
        MsFlags::MS_BIND,
        NONE,
    )?)
}

/// Covers each closed folder on the way to a named path with an open one, which has only such paths.
fn lead_to(sandbox: &Sandbox, user: &User) -> Result<(), Error> {
    let is_closed = |folder: &&Path| {
        folder.metadata().is_ok_and(|folder| {
            let shift = if folder.uid() == user.uid.as_raw() {
                6
            } else if folder.gid() == user.gid.as_raw() {
                3
            } else {
                0
            };
            folder.mode() >> shift & 1 == 0
        })
    };
    let mut barred = Vec::new();
    for path in sandbox.named.iter().filter_map(|path| std::path::absolute(path).ok()) {
        if let Some(closed) = path.ancestors().skip(1).filter(is_closed).last().map(Path::to_owned)
            && let Ok(file) = File::options().read(true).custom_flags(libc::O_PATH).open(&path)
        {
            barred.push((closed, path, file));
        }
    }
    let (here, covered) =
        (std::env::current_dir().unwrap_or_default(), barred.iter().map(|(closed, ..)| closed));
    let covered = BTreeSet::from_iter(covered);
    covered.iter().try_for_each(|closed| cover(closed, "mode=755"))?;
    let make_way = |folder: &Path| {
        let missing: Vec<_> = folder.ancestors().take_while(|folder| !folder.exists()).collect();
        missing.into_iter().rev().try_for_each(|folder| {
            fs::create_dir(folder)
                .and_then(|()| fs::set_permissions(folder, Permissions::from_mode(0o755)))
        })
    };
    for (_, path, file) in &barred {
        let placed = || {
            let is_folder = file.metadata()?.is_dir();
            make_way(if is_folder { path } else { path.parent().unwrap_or(path) })?;
            if !path.exists() {
                File::create_new(path)?;
            }
            bind(file, path)
        };
        placed().doing(format!("show {}", path.display()))?;
    }
    if covered.iter().any(|closed| here.starts_with(closed)) {
        make_way(&here)
            .and_then(|()| std::env::set_current_dir(&here))
            .doing("keep the working folder")?;
    }
    Ok(())
}
