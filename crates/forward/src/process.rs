//! What a hook must tell the dispatcher of its process's life.

use std::os::unix::ffi::OsStringExt;

use crate::calls::tickets::{self, Bequest, Inheritance};
use crate::calls::{mapping, paths};
use crate::inside::as_shim;
use crate::session;
use crate::settings::names;
use crate::view::{self, Stage};

/// Must be called once, from inside the shim, before any hook is armed.
pub fn init() {
    session::start_afresh();
    tickets::admit_inherited();
    paths::enter(std::env::var_os(names::FOLDER).unwrap_or_default().into_vec());
}

/// The process has loaded this library, or is about to.
pub fn note_library(path: &[u8]) {
    let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    if name.starts_with(b"libbpf") || name.starts_with(b"libbcc") {
        view::reach(Stage::Tool);
    }
}

pub fn before_fork() -> Inheritance {
    as_shim(mapping::flush);
    as_shim(Inheritance::prepare).unwrap_or_default()
}

/// In the child, from inside the shim. It would otherwise keep its parent's session alive.
pub fn after_fork(inheritance: Inheritance) {
    session::leave_to_parent();
    inheritance.enter();
}

/// From inside the shim.
pub fn before_exec() -> Bequest {
    mapping::flush();
    Bequest::prepare()
}

/// From inside the shim.
pub fn after_failed_exec(bequest: Bequest) {
    bequest.revoke();
}
