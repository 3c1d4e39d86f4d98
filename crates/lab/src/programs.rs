//! Finding and running the host's programs.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use yagura_wire::endpoints::dir_from_env;

use crate::{Context, Error};

/// Where downloads and unpacked binaries are kept, for this user.
pub fn cache_dir() -> Result<PathBuf, Error> {
    let base = dir_from_env("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let dir = base.ok_or(Error::NoCache)?.join("yagura");
    std::fs::create_dir_all(&dir).at(&dir)?;
    Ok(dir)
}

/// Looks on the PATH, and in the sbin folders that Debian leaves off it for ordinary users.
pub fn find_program(name: impl AsRef<Path>) -> Option<PathBuf> {
    let name = name.as_ref();
    if name.components().count() > 1 {
        return name.is_file().then(|| name.into());
    }
    let path = env::var_os("PATH").unwrap_or_default();
    let dirs = env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    dirs.map(|dir| dir.join(name)).find(|file| file.is_file())
}

/// A program that the lab cannot do without.
pub fn require(name: &'static str, package: &'static str) -> Result<PathBuf, Error> {
    find_program(name).ok_or(Error::NotInstalled(name, package))
}

/// Runs a command, and returns its output.
pub fn output(command: &mut Command) -> Result<Vec<u8>, Error> {
    let output =
        command.stdin(Stdio::null()).env("LC_ALL", "C").output().at(command.get_program())?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    let words = [command.get_program()].into_iter().chain(command.get_args());
    Err(Error::Command {
        command: words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" "),
        stderr: String::from_utf8_lossy(&output.stderr).trim().into(),
    })
}

/// The shared libraries that a program loads; none for a static one or a script.
pub fn libraries(program: &Path) -> Vec<PathBuf> {
    let listing = output(Command::new("ldd").arg(program)).unwrap_or_default();
    let words = String::from_utf8_lossy(&listing);
    words.split_whitespace().filter(|word| word.starts_with('/')).map(PathBuf::from).collect()
}
