//! The tool's own program, and the host's files that belong to it.

use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::OnceLock;

use yagura_wire::tables::paths::covers;
use yagura_wire::tables::tools;

struct Installation {
    program: PathBuf,
    paths: Vec<Vec<u8>>,
}

static INSTALLATION: OnceLock<Installation> = OnceLock::new();

/// `program` is absolute, and no symlink.
pub fn init(program: PathBuf) {
    let paths = tools::own_paths(&program).into_iter().map(|path| path.into_os_string().into_vec());
    let _ = INSTALLATION.set(Installation { paths: paths.collect(), program });
}

pub fn program() -> &'static std::path::Path {
    INSTALLATION.get().map_or("".as_ref(), |installation| &installation.program)
}

pub fn own_paths() -> &'static [Vec<u8>] {
    INSTALLATION.get().map_or(&[], |installation| &installation.paths)
}

pub fn is_service_path(path: &[u8]) -> bool {
    tools::SERVICE_PATHS.iter().any(|entry| covers(entry, path))
}
