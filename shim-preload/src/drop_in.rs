//! Restarts a known tool under `yagura bpf` if the shim was only preloaded into it.
//!
//! Such a tool keeps state in fixed places and looks for other instances of itself, so it needs mount
//! and PID namespaces of its own. Otherwise it would take over the host's own instance.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use yagura_forward::names;
use yagura_wire::tables::tools;

use crate::Error;

/// Returns only if the program can run as it is, or on failure.
pub fn restart_if_needed(shim: &Path, program: &Path) -> Result<(), Error> {
    let is_launched =
        [names::BROKER, names::NO_SANDBOX].iter().any(|name| env::var_os(name).is_some());
    let Some(vm) =
        env::var_os(names::VM).filter(|_| !is_launched && tools::find(program).is_some())
    else {
        return Ok(());
    };
    let preloaded = env::var("LD_PRELOAD").unwrap_or_default();
    let others: Vec<_> = preloaded.split([':', ' ']).filter(|it| Path::new(it) != shim).collect();
    let yagura = shim.with_file_name(names::LAUNCHER_LINK);
    let mut command = Command::new(&yagura);
    command.args([OsString::from("bpf"), vm, "--drop-in".into(), "--".into(), program.into()]);
    command
        .args(env::args_os().skip(1))
        .env("LD_PRELOAD", others.join(":"))
        .env_remove(names::LOAD);
    Err(Error::NoLauncher(yagura.display().to_string(), command.exec()))
}
