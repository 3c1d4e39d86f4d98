//! The process life cycle events that a hook must report to the dispatcher.

use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use crate::calls::tickets::{self, ForkState, InheritedFds};
use crate::calls::{mapping, namespaces, paths};
use crate::path_routing::{self, Stage};
use crate::reentrancy::run_as_shim;
use crate::settings::names;
use crate::{current, installation, time_of_day};

/// Must be called once, as the shim, before any hook is enabled. `program` is absolute, and no symlink.
pub fn init(program: PathBuf) {
    installation::init(program);
    current::init_process();
    time_of_day::init();
    tickets::redeem_inherited();
    paths::set_guest_cwd(std::env::var_os(names::FOLDER).unwrap_or_default().into_vec());
}

/// Records that the process has loaded this library, or is about to.
pub fn record_library(path: &[u8]) {
    let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    if name.starts_with(b"libbpf") || name.starts_with(b"libbcc") {
        path_routing::advance_stage(Stage::Tool);
    }
}

pub fn before_fork() -> ForkState {
    run_as_shim(mapping::flush);
    run_as_shim(namespaces::warn_if_entered);
    run_as_shim(ForkState::prepare).unwrap_or_default()
}

/// Must be called in the child, as the shim. The child would otherwise keep its parent's session
/// alive.
pub fn after_fork(fork_state: ForkState) {
    current::reset_after_fork();
    namespaces::reset_after_fork();
    fork_state.restore_in_child();
}

/// Must be called as the shim.
pub fn before_exec() -> InheritedFds {
    mapping::flush();
    namespaces::warn_if_entered();
    InheritedFds::prepare()
}

/// Must be called as the shim.
pub fn after_failed_exec(inherited_fds: InheritedFds) {
    inherited_fds.restore();
}
