//! Well-known ports, file names and folders.

use std::env;
use std::path::{Path, PathBuf};

/// The proxy's vsock port.
pub const VSOCK_PORT: u32 = 0x5947;
/// Only a privileged process may bind a vsock port up to this one.
pub const LAST_PRIVILEGED_PORT: u32 = 1023;
/// The name of the proxy's virtio-serial port.
pub const PROXY_PORT_NAME: &str = "org.yagura.proxy";
/// The name of the lab agent's virtio-serial port.
pub const LAB_PORT_NAME: &str = "org.yagura.lab";

/// The control API's socket, in a daemon's run folder.
pub const CONTROL_SOCKET: &str = "control.sock";
/// The socket that shims attach to, in a daemon's run folder.
pub const TOOL_SOCKET: &str = "tool.sock";
/// In a daemon's state folder. The daemon or keeper that controls the VMs holds this lock.
pub const STATE_LOCK: &str = "state.lock";
/// The run folder of the system's daemon.
pub const SYSTEM_RUN_DIR: &str = "/run/yagura";

/// A folder named by an environment variable, unless that is unset or empty.
pub fn dir_from_env(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The run folder of a lab's host.
pub fn lab_run_dir(lab: &Path, host: &str) -> PathBuf {
    lab.join(host).join("run")
}

/// The run folder of the daemon that the environment selects.
pub fn default_run_dir() -> PathBuf {
    dir_from_env("YAGURA_RUN_DIR")
        .or_else(|| dir_from_env("YAGURA_LAB").map(|lab| lab_run_dir(&lab, "a")))
        .unwrap_or_else(|| SYSTEM_RUN_DIR.into())
}
