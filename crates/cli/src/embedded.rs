//! The binaries that build.rs embeds in `yagura`.

use std::fs::{self, Permissions};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use yagura_config::atomic::{AtomicFile, Durability};
use yagura_forward::names;
use yagura_lab::Embedded;

pub const SHIM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libyagura_shim.so"));

pub const MICRO_VM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/yagura-micro-vm"));

pub static GUEST: Embedded = Embedded {
    proxy: include_bytes!(concat!(env!("OUT_DIR"), "/yagura-proxy")),
    agent: include_bytes!(concat!(env!("OUT_DIR"), "/yagura-lab-agent")),
};

pub fn shim_path() -> Result<PathBuf> {
    let path = unpack("libyagura_shim.so", SHIM)?;
    ensure!(
        !path.to_string_lossy().contains([' ', ':']),
        "cannot use {} in LD_PRELOAD: the path contains a space or a colon. Set XDG_CACHE_HOME to a path without either.",
        path.display()
    );
    link_launcher(&path.with_file_name(names::LAUNCHER_LINK)).map_err(|error| {
        anyhow!(
            "cannot write beside {}: {error}. Set XDG_CACHE_HOME to a writable directory.",
            path.display()
        )
    })?;
    Ok(path)
}

/// The shim restarts some tools under `yagura bpf`, and finds this program by the link.
fn link_launcher(link: &Path) -> io::Result<()> {
    let program = std::env::current_exe()?;
    if link.read_link().is_ok_and(|found| found == program) {
        return Ok(());
    }
    let new = link.with_added_extension(std::process::id().to_string());
    std::os::unix::fs::symlink(program, &new).and_then(|()| fs::rename(new, link))
}

pub fn proxy_path() -> Result<PathBuf> {
    unpack("yagura-proxy", GUEST.proxy)
}

/// Each build gets its own directory, so an upgrade never changes a file that a tool has loaded.
fn unpack(name: &str, contents: &[u8]) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    hasher.write(contents);
    let dir = yagura_lab::cache_dir()?.join(format!("bin/{:016x}", hasher.finish()));
    let path = dir.join(name);
    if !fs::read(&path).is_ok_and(|found| found == contents) {
        write(&dir, &path, contents).map_err(|error| {
            anyhow!(
                "cannot write {}: {error}. Set XDG_CACHE_HOME to a writable directory.",
                path.display()
            )
        })?;
    }
    Ok(path)
}

fn write(dir: &Path, path: &Path, contents: &[u8]) -> io::Result<()> {
    fs::create_dir_all(dir)?;
    AtomicFile::new(path, Durability::Process).mode(0o600).write(|file| {
        file.write_all(contents)?;
        // Whatever the umask is.
        file.set_permissions(Permissions::from_mode(0o755))
    })
}
