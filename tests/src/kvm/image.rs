//! Disk images for KVM hosts and their guests, built from Debian's packages and cached.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use crate::{Run, debian_mirror};

const BUILD_TIMEOUT: Duration = Duration::from_secs(1800);

/// The Debian release that a host runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    /// Linux 6.1, libvirt 9 and QEMU 7.2.
    Debian12,
    /// Linux 6.12, libvirt 11 and QEMU 10.
    Debian13,
}

fn recipes() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("kvm")
}

/// Changes whenever a recipe does.
fn recipe_hash() -> String {
    let files = Command::new("find").args([".", "-type", "f"]).current_dir(recipes()).ok();
    let (mut files, mut hasher) = (Vec::from_iter(files.lines()), DefaultHasher::new());
    files.sort_unstable();
    for file in files {
        (file, fs::read(recipes().join(file)).unwrap()).hash(&mut hasher);
    }
    format!("{:016x}", hasher.finish())
}

/// Runs `script` unless `folder` has its output already.
fn build(script: &str, folder: PathBuf, arguments: &[&str]) -> PathBuf {
    if !folder.exists() {
        eprintln!("Building {}, which takes some minutes", folder.display());
        let draft = folder.with_extension("new");
        let _ = fs::remove_dir_all(&draft);
        fs::create_dir_all(&draft).unwrap();
        let mut command = Command::new(recipes().join(script));
        command.arg(debian_mirror()).arg(&draft).args(arguments).ok_within(BUILD_TIMEOUT);
        fs::rename(draft, &folder).unwrap();
    }
    folder
}

/// The folder with a host's image. `build-host` says what is in it.
pub fn host_image(cache: &Path, release: Release) -> PathBuf {
    fs::create_dir_all(cache).unwrap();
    let lock = File::open(cache).unwrap();
    lock.lock().unwrap();
    let current = cache.join(recipe_hash());
    for outdated in fs::read_dir(cache).unwrap().flatten().filter(|entry| entry.path() != current) {
        fs::remove_dir_all(outdated.path()).unwrap();
    }
    let guest = build("build-guest", current.join("guest"), &[]).join("base.qcow2");
    let suite = match release {
        Release::Debian12 => "bookworm",
        Release::Debian13 => "trixie",
    };
    build("build-host", current.join(suite), &[suite, guest.to_str().unwrap()])
}
