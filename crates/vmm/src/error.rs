//! A hypervisor's failures, in its own words, sorted by what the daemon does about them.

pub type Cause = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The hypervisor has answered that it will not carry out a command.
    #[error(transparent)]
    Refused(Cause),
    #[error(transparent)]
    Timeout(Cause),
    #[error(transparent)]
    Failed(Cause),
}

pub type Result<T> = std::result::Result<T, Error>;
