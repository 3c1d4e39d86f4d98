//! How the daemon runs its own helper programs, which are all the `yagura` binary.

use std::path::Path;
use std::process::Command;

/// Creates a command that runs this build of `yagura`.
pub type SelfCommand = fn() -> Command;

/// From a daemon's run folder and a VM's name, a command that calls [`yagura_probes::run_meter`] on its
/// standard output, under the shim.
pub type MeterCommand = fn(&Path, &str) -> Command;

/// A command that calls [`yagura_watchdog::monitor::serve_process`].
pub type MonitorCommand = fn() -> Command;

pub struct Commands {
    pub meter: MeterCommand,
    pub monitor: MonitorCommand,
    pub yagura: SelfCommand,
}
