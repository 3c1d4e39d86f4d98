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
    parse_libraries(&String::from_utf8_lossy(&listing))
}

/// A library's line ends in its address. Others, such as a warning about a version, have none.
fn parse_libraries(listing: &str) -> Vec<PathBuf> {
    let path = |line: &str| {
        let (names, _address) = line.trim().rsplit_once(" (0x")?;
        names.rsplit(" => ").next().filter(|path| path.starts_with('/')).map(PathBuf::from)
    };
    listing.lines().filter_map(path).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warnings_of_ldd_are_not_taken_for_libraries() {
        let listing =
            "/x/a.so: /lib/libc.so.6: version `GLIBC_2.38' not found (required by /x/a.so)
            linux-vdso.so.1 (0x00007ffd)
            libb.so => not found
            libc.so.6 => /my libs/libc.so.6 (0x00007f01)
            /lib64/ld-linux-x86-64.so.2 (0x00007f02)";
        let expected = ["/my libs/libc.so.6", "/lib64/ld-linux-x86-64.so.2"].map(PathBuf::from);
        assert_eq!(parse_libraries(listing), expected);
    }
}
