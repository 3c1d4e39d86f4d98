//! Storage that only one of a lab's hosts can see.

use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::libvirt::dir_owned_by_nobody;
use crate::{Run, Running};

/// A mount namespace in which [`Self::DIR`] is a folder of its own.
pub struct LocalStorage {
    holder: Running,
    dir: TempDir,
}

impl LocalStorage {
    /// A folder that every system has, and that nothing in a test uses.
    pub const DIR: &str = "/var/opt";

    #[allow(clippy::new_without_default, reason = "it starts a process")]
    pub fn new() -> Self {
        let dir = dir_owned_by_nobody(&std::env::temp_dir());
        let script = format!("mount --bind \"$0\" {} && echo ready && exec cat", Self::DIR);
        let mut unshare = Command::new("unshare");
        let mut holder = unshare.args(["--mount", "sh", "-c", &script]).arg(dir.path()).start();
        holder.expect("ready");
        Self { holder, dir }
    }

    /// The same command, run in the namespace.
    pub fn enter(&self, command: &Command) -> Command {
        let mut inside = Command::new("/usr/bin/nsenter");
        inside.args(["--mount", "--target", &self.holder.pid().to_string()]);
        inside.arg(command.get_program()).args(command.get_args());
        for (key, value) in command.get_envs() {
            match value {
                Some(value) => inside.env(key, value),
                None => inside.env_remove(key),
            };
        }
        inside
    }

    /// A script that runs in [`Self::DIR`]. Any user may use the files that it creates.
    pub fn sh(&self, script: &str) -> Command {
        let script = format!("set -e; cd {}; {script}; chmod -R a+rwX .", Self::DIR);
        self.enter(Command::new("sh").args(["-c", &script]))
    }

    /// Where a file in [`Self::DIR`] is, outside the namespace.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.dir.path().join(name)
    }

    /// The paths of all files and folders, sorted and separated by spaces.
    pub fn list(&self) -> String {
        let found = Command::new("find").arg(self.dir.path()).args(["-printf", "%P\\n"]).ok();
        let mut names = Vec::from_iter(found.split_whitespace());
        names.sort_unstable();
        names.join(" ")
    }
}
