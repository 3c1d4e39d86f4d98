//! Keeps libvirt from taking shared disks away from the copy of a domain that survives a migration.
//!
//! When a migrated domain stops, libvirt leaves its files' owners alone only on file systems that
//! it knows to be shared. To an NFS server that also runs domains, its own export looks local.

use std::fs::Metadata;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};

use rustix::fs::{XattrFlags, getxattr, removexattr, setxattr};

/// libvirt's security drivers. Each counts the domains that use a file in an extended attribute,
/// and restores the file's label only when the last one stops.
const DRIVERS: [&str; 2] = ["dac", "selinux"];

struct Protected {
    path: PathBuf,
    before: Metadata,
    users: [Option<u32>; DRIVERS.len()],
}

/// While this guard lives, a domain can be stopped without the owner of its files changing.
pub struct OwnershipGuard(Vec<Protected>);

fn users(path: &Path, driver: &str) -> Option<u32> {
    let mut text = [0; 16];
    let len = getxattr(path, format!("trusted.libvirt.security.ref_{driver}"), &mut text).ok()?;
    str::from_utf8(&text[..len]).ok()?.parse().ok()
}

fn set_users(path: &Path, driver: &str, count: u32) {
    let name = |prefix: &str| format!("trusted.libvirt.security.{prefix}{driver}");
    match count {
        0 => ["ref_", "", "timestamp_"].into_iter().for_each(|it| _ = removexattr(path, name(it))),
        _ => _ = setxattr(path, name("ref_"), count.to_string().as_bytes(), XattrFlags::REPLACE),
    }
}

impl OwnershipGuard {
    /// Counts the other host's copy as one more user of each file.
    pub fn new(files: Vec<PathBuf>) -> Self {
        let protect = |path: PathBuf| {
            let before = path.metadata().ok().filter(Metadata::is_file)?;
            let users = DRIVERS.map(|driver| {
                users(&path, driver).inspect(|count| set_users(&path, driver, count + 1))
            });
            Some(Protected { path, before, users })
        };
        Self(files.into_iter().filter_map(protect).collect())
    }
}

impl Drop for OwnershipGuard {
    fn drop(&mut self) {
        for Protected { path, before, users: counts } in &self.0 {
            for (driver, _) in DRIVERS.iter().zip(counts).filter(|(_, count)| count.is_some()) {
                users(path, driver).inspect(|now| set_users(path, driver, now.saturating_sub(1)));
            }
            // Where libvirt keeps no count, it has just given the file to root.
            let owner = |file: &Metadata| (file.uid(), file.gid());
            if path.metadata().is_ok_and(|now| owner(&now) != owner(before))
                && let Err(error) = chown(path, Some(before.uid()), Some(before.gid()))
            {
                tracing::error!(file = %path.display(), %error, "cannot restore the owner of a disk to QEMU's user. Restore it with chown");
            }
        }
    }
}
