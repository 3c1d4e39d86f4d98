//! Watches one guest's kernel from outside, and repairs or reboots it.
//!
//! ```text
//! profile -> baseline --brief--> monitor --report--> watcher --> history
//!  where       what it    (thread, process or        confirms on the paused VM,
//!  things lie   was        micro-VM: reads only)     then repairs or reboots
//! ```
//!
//! A suspicion that outlasts two passes has the VM paused, and only a pass over the paused guest makes
//! findings. What the engine needs of a VM, it gets through [`Machine`].

mod baseline;
mod guard;
mod history;
mod liveness;
pub mod monitor;
mod profile;
mod repair;
mod units;
mod watcher;
mod words;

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
    #[error("its kernel claims more {0} than can be guarded")]
    TooMuch(&'static str),
    #[error("its kernel is {0}")]
    NotNow(&'static str),
    #[error("its stored baseline is not one that this daemon can read: {0}")]
    BadBaseline(String),
    #[error("the monitor {0}")]
    Monitor(String),
    #[error("the `{0}` level cannot be used here: {1}")]
    Level(&'static str, String),
    #[error("{0}")]
    Machine(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

trait Doing<T> {
    fn doing(self, what: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, what: &'static str) -> Result<T> {
        self.map_err(|error| Error::Io(what, error.into()))
    }
}

pub enum Condition {
    /// With the longest that one vCPU has been kept from a CPU since the last call. `None` if there is
    /// no telling how long it could run.
    Running(Option<Duration>),
    /// Why it is not to be looked at.
    Excused(String),
}

/// One VM. Every call may block.
pub trait Machine: Send {
    fn name(&self) -> &str;

    /// For the baseline and for saved logs.
    fn folder(&self) -> &Path;

    /// With the hot-plugged memory among its regions. It is another `Arc` after each change to that.
    fn ram(&self) -> Arc<GuestRam>;

    fn resets(&self) -> u64;

    fn os(&self) -> Result<Arc<dyn GuestOs>>;

    fn condition(&self) -> Condition;

    /// Each vCPU's RIP, without a pause.
    fn instructions(&self) -> Result<Vec<u64>>;

    /// `None` if it is not ours to pause just now. Until the pause ends, [`Self::ram`] is all of its memory.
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

    /// An emulator must be told of code that was written behind its back.
    fn has_written(&self, address: GuestAddress, bytes: &[u8]) -> Result<()>;
}
