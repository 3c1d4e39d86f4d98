//! What a hypervisor reports of its guest.

use std::fmt;

use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use yagura_guest_ram::GuestAddress;

/// A vCPU's CR3 and instruction pointer.
pub type Registers = (GuestAddress, u64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RunState {
    Running,
    Paused,
    /// The hypervisor has just been started or reset, and waits to be resumed.
    NotStarted,
    /// The guest has powered off or, while reboots are deferred, asked for a reset.
    ShutDown,
    /// Paused after an outgoing migration.
    Migrated,
    /// Paused by a disk or KVM error, with the hypervisor's name for that state.
    Fault(String),
    /// With the hypervisor's name for the state.
    Other(String),
}

impl fmt::Display for RunState {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Running => "running",
            Self::Paused => "paused",
            Self::NotStarted => "not started yet",
            Self::ShutDown => "shut down",
            Self::Migrated => "paused after a migration",
            Self::Fault(name) | Self::Other(name) => return write!(f, "in the state {name}"),
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Accel {
    Kvm,
    /// Emulation.
    Tcg,
}

impl Accel {
    pub fn name(self) -> &'static str {
        match self {
            Self::Kvm => "kvm",
            Self::Tcg => "tcg",
        }
    }
}

#[derive(Debug)]
pub enum Event {
    /// The guest has stopped, to be powered off or, if reboots are deferred, reset.
    Shutdown {
        reset: bool,
    },
    Reset,
    /// It is `ours` if [`crate::Vmm::pause`] has caused it.
    Stop {
        ours: bool,
    },
    Resume,
    /// Whether any program's migration or save is under way. Only a libvirt domain is sure to report this.
    Migrating(bool),
    /// Whether events are missed from now on, because the connection to libvirt is down.
    EventsLost(bool),
    /// The guest closed the proxy's serial port.
    LinkClosed,
    /// Memory, a vCPU or a device may have come or gone.
    Hotplug,
}

pub type Events = mpsc::UnboundedReceiver<Event>;
