//! Edits daemon.toml and store.env, and keeps every other byte of them.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use yagura_config::Size;
use yagura_config::atomic::{AtomicFile, Durability};

use super::files::read_text;
use crate::host::error::{Context, Error};

/// What the package's store.env has. These values do not count as the operator's choice.
const PACKAGED: [(&str, &str); 2] = [("LISTEN", "0.0.0.0:7472"), ("CAPACITY", "1GiB")];

/// Keeps the owner and the mode, since a config can contain a password, and follows a link.
fn replace(path: &Path, text: &str) -> Result<(), Error> {
    let (path, old) = (path.canonicalize().unwrap_or(path.into()), fs::metadata(path).ok());
    let written = AtomicFile::new(&path, Durability::Host).mode(0o600).write(|file| {
        fchown(&*file, old.as_ref().map(|it| it.uid()), old.as_ref().map(|it| it.gid()))?;
        file.set_permissions(old.map_or(Permissions::from_mode(0o644), |it| it.permissions()))?;
        file.write_all(text.as_bytes())
    });
    written.at(&path)
}

/// Adds `listen` to a config that has none.
pub fn add_listen(file: &Path, address: &str) -> Result<(), Error> {
    replace(file, &with_listen(&read_text(file)?, address))
}

/// The line goes below the commented example if that is above every setting, or else to the top.
/// Neither place can be inside a table or a string.
fn with_listen(text: &str, address: &str) -> String {
    let mut at = text.len() - text.trim_start_matches('\u{feff}').len();
    let mut end = at;
    for line in text[at..].split_inclusive('\n') {
        end += line.len();
        if line.starts_with("#listen ") && line.ends_with('\n') {
            at = end;
        } else if !line.trim().is_empty() && !line.starts_with('#') {
            break;
        }
    }
    format!("{}listen = \"{address}\"\n{}", &text[..at], &text[at..])
}

/// The environment file of yagura-store.service.
pub struct StoreEnv {
    file: PathBuf,
    text: String,
    is_changed: bool,
}

impl StoreEnv {
    pub fn read(file: PathBuf) -> Result<Self, Error> {
        Ok(Self { text: read_text(&file)?, file, is_changed: false })
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        let value = self.text.lines().rev().find_map(|line| value_in(line, key))?;
        Some(value.trim().trim_matches(['"', '\'']))
    }

    pub fn is_chosen(&self, key: &str) -> bool {
        self.get(key).is_some_and(|value| !PACKAGED.contains(&(key, value)))
    }

    pub fn set(&mut self, key: &str, value: &str) {
        if self.get(key) == Some(value) {
            return;
        }
        let (new, mut lines) = (format!("{key}={value}"), Vec::from_iter(self.text.lines()));
        match lines.iter().rposition(|line| value_in(line, key).is_some()) {
            Some(at) => lines[at] = &new,
            None => lines.push(&new),
        }
        (self.text, self.is_changed) = (lines.join("\n") + "\n", true);
    }

    pub fn set_capacity(&mut self, Size(bytes): Size) {
        let units = [("GiB", 30), ("MiB", 20)];
        let (unit, shift) = units
            .into_iter()
            .find(|(_, shift)| bytes.trailing_zeros() >= *shift)
            .unwrap_or(("B", 0));
        self.set("CAPACITY", &format!("{}{unit}", bytes >> shift));
    }

    /// Returns whether there was a change to save.
    pub fn save(&self) -> Result<bool, Error> {
        if self.is_changed {
            replace(&self.file, &self.text)?;
        }
        Ok(self.is_changed)
    }
}

fn value_in<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    line.trim_start().strip_prefix(key)?.trim_start().strip_prefix('=')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn listen_is_never_added_inside_a_table() {
        let new = "listen = \"a:1\"\n";
        for (before, after) in [
            ("", ""),
            ("## Help\n\n#listen = \"x\"\n", "\n[[tool]]\n"),
            ("", "[hosts]\n#listen = \"x\"\n"),
            ("", "#listen = \"x\""),
            ("\u{feff}", "lab = true\n"),
        ] {
            assert_eq!(
                with_listen(&[before, after].concat(), "a:1"),
                [before, new, after].concat()
            );
        }
    }

    #[test]
    fn no_value_in_the_packaged_store_env_counts_as_chosen() {
        let file = concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging/root/etc/yagura/store.env");
        let env = StoreEnv::read(file.into()).unwrap();
        for (key, value) in PACKAGED {
            assert_eq!((env.get(key), env.is_chosen(key)), (Some(value), false));
        }
    }
}
