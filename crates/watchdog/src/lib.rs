//! Watches one guest's kernel from outside, and repairs or reboots it.
//!
//! ```text
//! profile -> baseline --input--> monitor --report--> watcher --> history
//!  where       what it    (thread, process or        confirms on the paused VM,
//!  things lie   was        micro-VM: reads only)     then repairs or reboots
//! ```
//!
//! An anomaly that persists for two passes causes the VM to be paused, and only a pass over the
//! paused guest produces findings. All access to the VM goes through [`Machine`].

mod baseline;
mod checker;
mod describe;
mod history;
mod liveness;
pub mod monitor;
mod profile;
mod repair;
mod units;
mod watcher;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub use baseline::{Baseline, FILE as BASELINE_FILE};
pub use history::{Action, History, Isolation, Record, Response, Settings};
pub use profile::Profile;
pub use watcher::{Status, Watcher};
pub use yagura_checks::Order;
use yagura_guest_ram::{GuestAddress, GuestRam};
use yagura_introspect::GuestOs;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Introspect(#[from] yagura_introspect::Error),
    #[error(transparent)]
    Fault(#[from] yagura_walk::Fault),
    #[error(transparent)]
    Ram(#[from] yagura_guest_ram::Error),
    #[error("cannot {0}: {1}")]
    Io(&'static str, io::Error),
    #[error("the guest kernel reports more {0} than a watch supports")]
    TooLarge(&'static str),
    #[error("cannot check the guest kernel right now: {0}")]
    Busy(&'static str),
    #[error(
        "cannot read the stored baseline: {0}. Run `yagura watch stop` and then `yagura watch start` to take a new one"
    )]
    BadBaseline(String),
    #[error("the monitor {0}")]
    Monitor(String),
    #[error("cannot use --isolation {0} on this host: {1}")]
    IsolationUnavailable(&'static str, String),
    #[error("{0}")]
    Machine(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

trait Context<T> {
    fn context(self, what: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, what: &'static str) -> Result<T> {
        self.map_err(|error| Error::Io(what, error.into()))
    }
}

pub enum Condition {
    /// With the longest time that any vCPU has waited for a host CPU since the last call. `None` if
    /// it is unknown how long the guest could run.
    Running(Option<Duration>),
    /// The VM cannot be checked now, for this reason.
    Excused(String),
}

/// One VM. Every call may block.
pub trait Machine: Send {
    fn name(&self) -> &str;

    /// For the baseline and for saved logs.
    fn folder(&self) -> &Path;

    /// Includes hot-plugged memory among its regions. Returns a different `Arc` after each hot-plug
    /// or unplug.
    fn ram(&self) -> Arc<GuestRam>;

    fn resets(&self) -> u64;

    fn os(&self) -> Result<Arc<dyn GuestOs>>;

    fn condition(&self) -> Condition;

    /// Each vCPU's RIP, without a pause.
    fn instructions(&self) -> Result<Vec<u64>>;

    /// Returns `None` if the watch may not pause the VM now. Until the pause ends, [`Self::ram`] is
    /// all of its memory.
    fn pause(&self) -> Result<Option<Box<dyn Pause + '_>>>;

    /// Returns once it has been reset.
    fn reboot(&self) -> Result<()>;

    fn keep(&self, history: &History);
}

/// The VM runs again when this is dropped.
pub trait Pause {
    /// Each vCPU's CR3 and RIP.
    fn cpus(&self) -> &[(GuestAddress, u64)];

    /// Whether a vCPU is inside a VM that the guest runs, and so shows that VM's registers.
    fn is_in_nested_guest(&self) -> bool;

    /// Reports a write to guest code, since an emulator must discard its translation of that code.
    fn has_written(&self, address: GuestAddress, bytes: &[u8]) -> Result<()>;
}
