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
//!
//! The modules form layers. Each imports only from the layers listed before its own:
//!
//! 1. `error`, `history`, `liveness`
//! 2. `machine`, `monitor`, `profile`
//! 3. `units`
//! 4. `baseline`
//! 5. `describe`, `repair`
//! 6. `checker`
//! 7. `watcher`
//!
//! Within `monitor`, the order is `confine`, `micro_vm`, `packet` and `priority`; then `server`;
//! then the daemon's side in `monitor` itself.

mod baseline;
mod checker;
mod describe;
mod error;
mod history;
mod liveness;
mod machine;
pub mod monitor;
mod profile;
mod repair;
mod units;
mod watcher;

pub use baseline::{Baseline, FILE as BASELINE_FILE};
pub use error::{Error, Result};
pub use history::{Action, History, Isolation, Record, Response, Settings};
pub use machine::{Condition, Machine, Pause};
pub use profile::Profile;
pub use watcher::{Status, Watcher};
pub use yagura_checks::MonitorRequest;
