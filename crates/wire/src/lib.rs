//! The protocols between the shim, the daemon and the guest proxy.

pub mod backoff;
pub mod doorbell;
pub mod element;
pub mod endpoints;
pub mod fds;
pub mod file;
pub mod frame;
pub mod hold;
pub mod mirror;
pub mod mux;
pub mod os_error;
pub mod peer;
pub mod queue;
mod raw;
pub mod tables;
pub mod tcp;
pub mod text;

/// Daemon to proxy.
pub mod link {
    include!(concat!(env!("OUT_DIR"), "/yagura.link.rs"));
}

/// Shim to worker.
pub mod session {
    include!(concat!(env!("OUT_DIR"), "/yagura.session.rs"));

    /// The number and the size of a worker's stubs; see [`CallStub`].
    pub const MAX_STUBS: usize = 1024;
    pub const STUB_BYTES: usize = 16;
}

/// Shim to daemon.
pub mod lease {
    include!(concat!(env!("OUT_DIR"), "/yagura.lease.rs"));
}

/// One launcher to another's sandbox.
pub mod sandbox {
    include!(concat!(env!("OUT_DIR"), "/yagura.sandbox.rs"));
}

/// The lab to its guest agent.
pub mod shell {
    include!(concat!(env!("OUT_DIR"), "/yagura.shell.rs"));
}

use std::ops::RangeInclusive;
use std::time::Duration;

pub use raw::syscall;

/// The protocol versions that this build speaks.
pub const VERSIONS: RangeInclusive<u32> = 1..=1;

/// The page size of x86-64 hosts and guests.
pub const PAGE: usize = 4096;

/// Forwarded descriptors stay below this number; a worker keeps its own from here up.
pub const FD_LIMIT: i32 = 32_000;

/// How many calls of one process can run at once.
pub const MAX_LANES: usize = 8;

/// The most bytes that one [`lease::Read`] may ask for.
pub const MAX_READ_BYTES: usize = 1 << 20;

/// How long a worker that has lost its streams waits for its tool to come back.
pub const RESUME_TIMEOUT: Duration = Duration::from_secs(120);

/// The newest version that both this build and a peer speak.
pub fn common_version(oldest: u32, newest: u32) -> Option<u32> {
    let version = newest.min(*VERSIONS.end());
    (version >= oldest && VERSIONS.contains(&version)).then_some(version)
}

impl link::Hello {
    /// A `Hello` with the protocol versions of this build.
    pub fn new(purpose: link::Purpose, session: u64) -> Self {
        Self {
            oldest_version: *VERSIONS.start(),
            newest_version: *VERSIONS.end(),
            purpose: purpose.into(),
            session,
            lane: None,
        }
    }
}

impl session::Frames {
    /// Each run, as its first frame and its length.
    pub fn runs(&self) -> impl Iterator<Item = (u64, u64)> {
        self.first.iter().zip(&self.count).map(|(&first, &count)| (first, count.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn peers_agree_on_the_newest_common_version() {
        assert_eq!(common_version(1, 7), Some(*VERSIONS.end()));
        assert_eq!(common_version(VERSIONS.end() + 1, 99), None);
        assert_eq!(common_version(0, 0), None);
    }
}
