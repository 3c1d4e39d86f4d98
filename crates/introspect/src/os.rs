//! One boot of a guest: its identity, whether it still runs, and its capabilities.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use yagura_guest_ram::{GuestAddress, GuestRam};

use crate::{
    Error, Meter, PageOwners, PageUsage, ProcessControl, ProcessMemory, Processes, Result,
    SystemLog, linux,
};

/// One boot of one guest's operating system. A back end overrides the accessor of each capability
/// that it has. The others fail with [`Error::Unsupported`].
pub trait GuestOs: Any + Send + Sync {
    /// The system's name, such as "Linux".
    fn name(&self) -> &'static str;

    fn release(&self) -> &str;

    /// With this, [`discover`] finds the same boot again without a search.
    fn hint(&self) -> u64;

    /// Whether no later boot has started in this memory.
    fn is_current(&self) -> bool;

    /// Whether a vCPU with this CR3 runs this boot. If none does, the guest is between a reset and
    /// the start of its next kernel, which cannot be detected from memory alone.
    fn runs_on(&self, page_tables: GuestAddress) -> bool;

    fn processes(&self) -> Result<&dyn Processes> {
        Err(Error::Unsupported { system: self.name(), capability: Capability::Processes })
    }

    fn process_memory(&self) -> Result<&dyn ProcessMemory> {
        Err(Error::Unsupported { system: self.name(), capability: Capability::ProcessMemory })
    }

    fn page_usage(&self) -> Result<&dyn PageUsage> {
        Err(Error::Unsupported { system: self.name(), capability: Capability::PageUsage })
    }

    fn page_owners(self: Arc<Self>) -> Result<Arc<dyn PageOwners>> {
        Err(Error::Unsupported { system: self.name(), capability: Capability::PageOwners })
    }

    fn log(&self) -> Result<&dyn SystemLog> {
        Err(Error::Unsupported { system: self.name(), capability: Capability::SystemLog })
    }

    fn meter(self: Arc<Self>) -> Result<Box<dyn Meter>> {
        Err(Error::Unsupported { system: self.name(), capability: Capability::Meter })
    }

    fn process_control(&self) -> Result<&dyn ProcessControl> {
        Err(Error::Unsupported { system: self.name(), capability: Capability::ProcessControl })
    }
}

/// Names a capability in [`Error::Unsupported`], after its trait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Capability {
    Processes,
    ProcessMemory,
    PageUsage,
    PageOwners,
    SystemLog,
    Meter,
    ProcessControl,
}

impl fmt::Display for Capability {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Processes => "listing processes",
            Self::ProcessMemory => "reading process memory",
            Self::PageUsage => "classifying pages",
            Self::PageOwners => "finding the owners of pages",
            Self::SystemLog => "reading the system log",
            Self::Meter => "measuring CPU time",
            Self::ProcessControl => "holding processes through memory",
        })
    }
}

/// Finds the system that runs in `ram`. A wrong [`GuestOs::hint`] does no harm.
pub fn discover(
    ram: &Arc<GuestRam>,
    hint: Option<u64>,
    deadline: Instant,
) -> Result<Arc<dyn GuestOs>> {
    linux::discover(std::slice::from_ref(ram), hint, deadline)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::LogLine;

    struct LogOnly;

    impl GuestOs for LogOnly {
        fn name(&self) -> &'static str {
            "Windows"
        }

        fn release(&self) -> &str {
            "10.0"
        }

        fn hint(&self) -> u64 {
            0
        }

        fn is_current(&self) -> bool {
            true
        }

        fn runs_on(&self, _: GuestAddress) -> bool {
            true
        }

        fn log(&self) -> Result<&dyn SystemLog> {
            Ok(self)
        }
    }

    impl SystemLog for LogOnly {
        fn lines(&self, _: Instant) -> Result<Vec<LogLine>> {
            Ok(Vec::new())
        }
    }

    #[test]
    fn a_missing_capability_is_named() {
        let os: Arc<dyn GuestOs> = Arc::new(LogOnly);
        assert!(os.log().is_ok());
        assert_eq!(
            os.processes().err().unwrap().to_string(),
            "Yagura does not support listing processes for a Windows guest. See introspection.md \
             in the manual for the supported guests"
        );
        assert!(matches!(
            os.meter(),
            Err(Error::Unsupported { capability: Capability::Meter, .. })
        ));
    }

    #[test]
    fn another_system_is_refused_where_linux_is_needed() {
        let error = linux::Linux::require(Arc::new(LogOnly), "a watch").err().unwrap();
        assert_eq!(
            error.to_string(),
            "a watch needs a Linux guest, but this guest runs Windows. See introspection.md in the \
             manual for the supported guests"
        );
    }
}
