//! What a VM tells the features that subscribe to it. Events go up, and calls go down.

use std::any::Any;

use async_trait::async_trait;

use crate::host::error::Error;

#[derive(Clone, Copy)]
pub enum VmEvent<'a> {
    /// The guest has been reset, which invalidates all that was known of its kernel.
    Reset,
    /// A migration that was announced with [`Intent::Migrate`] has succeeded or failed.
    MigrationAttemptEnded,
    /// The hypervisor has exited, for this reason.
    Stopped(&'a str),
    /// The VM runs on, but is no longer adopted.
    Released,
}

/// What is about to be done to a VM.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    Migrate,
    Forget,
}

/// One feature's state for one VM. The VM keeps it without knowing its type.
#[async_trait]
pub trait Subscriber: Any + Send + Sync {
    /// It must return at once.
    fn notify(&self, _event: VmEvent) {}

    /// The VM waits for this, and an error calls the action off.
    async fn prepare(&self, _intent: Intent) -> Result<(), Error> {
        Ok(())
    }
}
