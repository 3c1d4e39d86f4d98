//! Schedules processes across VMs, and holds them: through the proxy, or by signals that are sent
//! through guest memory.

mod async_meter;
mod forecast;
mod guest;
mod holds;
mod journal;
mod manual;
mod probe;
mod report;
mod scheduler;
mod signals;

pub use holds::CarriedHolds;
pub use journal::{continue_held_processes, has_held_processes};
pub use scheduler::{Applied, Scheduler};
