//! The URI of a local libvirt daemon.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use yagura_wire::endpoints::dir_from_env;

use crate::Error;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Uri {
    is_system: bool,
    socket: Option<PathBuf>,
}

impl Default for Uri {
    /// The URI that virsh would use.
    fn default() -> Self {
        let named = std::env::var("LIBVIRT_DEFAULT_URI").ok().and_then(|uri| uri.try_into().ok());
        named.unwrap_or(Self { is_system: rustix::process::geteuid().is_root(), socket: None })
    }
}

impl TryFrom<String> for Uri {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        let parse = || {
            let rest = text.strip_prefix("qemu:///").or(text.strip_prefix("qemu+unix:///"))?;
            let (kind, socket) = match rest.split_once("?socket=") {
                Some((kind, path)) if path.starts_with('/') => (kind, Some(path.into())),
                _ => (rest, None),
            };
            ["system", "session"]
                .contains(&kind)
                .then(|| Self { is_system: kind == "system", socket })
        };
        parse().ok_or(Error::BadUri(text))
    }
}

impl From<Uri> for String {
    fn from(uri: Uri) -> Self {
        let socket = uri.socket.as_ref().map(|path| format!("?socket={}", path.display()));
        format!("{}{}", uri.name(), socket.unwrap_or_default())
    }
}

impl Uri {
    pub(crate) fn name(&self) -> &'static str {
        if self.is_system { "qemu:///system" } else { "qemu:///session" }
    }

    /// The socket of the modular daemon, or else of the monolithic one.
    pub fn socket(&self) -> PathBuf {
        let dir = match self.is_system {
            true => "/run".into(),
            false => dir_from_env("XDG_RUNTIME_DIR")
                .unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache")),
        };
        let [modular, monolithic] =
            ["virtqemud-sock", "libvirt-sock"].map(|name| dir.join("libvirt").join(name));
        self.socket.clone().unwrap_or(if modular.exists() { modular } else { monolithic })
    }

    pub(crate) fn pid_file(&self, domain: &str) -> PathBuf {
        let dir =
            if self.is_system { Path::new("/run/libvirt/qemu") } else { Path::new("qemu/run") };
        self.socket().with_file_name("").join(dir).join(format!("{domain}.pid"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_local_daemons_can_be_named() {
        let uri = Uri::try_from("qemu+unix:///session?socket=/a/b".to_owned()).unwrap();
        assert_eq!(uri.pid_file("web"), Path::new("/a/qemu/run/web.pid"));
        assert_eq!(Uri::try_from(String::from(uri.clone())).unwrap(), uri);
        for other in ["qemu+ssh://b/system", "xen:///system", "qemu:///session?socket=b"] {
            assert!(Uri::try_from(other.to_owned()).is_err());
        }
    }
}
