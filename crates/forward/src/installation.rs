//! The tool's own program, and the host's files that belong to it.

use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::OnceLock;

use rustix::fs::FileType;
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

/// Whether `path` is a real directory of the host on the way to one of the tool's own. A tool may
/// resolve such a path part by part, and must not meet a guest's symlink there.
pub fn leads_to_own_directory(path: &[u8]) -> bool {
    let is_directory = |path: &[u8]| {
        rustix::fs::lstat(path).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_dir())
    };
    own_paths().iter().any(|own| covers(path, own) && is_directory(own)) && is_directory(path)
}

pub fn is_service_path(path: &[u8]) -> bool {
    tools::SERVICE_PATHS.iter().any(|entry| covers(entry, path))
}
