//! How a feature attaches to every VM, without this layer or any other feature knowing of it.

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use serde::Serialize;

use crate::host::config::Config;
use crate::host::error::Error;
use crate::vm::events::Subscriber;
use crate::vm::instance::Vm;
use crate::vm::machine::Machine;

#[async_trait]
pub trait Feature: Send + Sync {
    /// Creates the feature's state for a VM, before any page is evicted and before a pause that an
    /// earlier daemon has left is ended.
    async fn subscribe(&self, vm: &Arc<Machine>) -> Result<Vec<Arc<dyn Subscriber>>, Error>;

    /// Runs as a task of its own, which is cancelled when the VM stops or is released.
    async fn run(&self, _vm: &Arc<Vm>) {}
}

/// A feature's state that migrates with its VM, as JSON. Every method may block.
pub trait CarriedState: Send + Sync {
    /// Called on the source, after [`super::events::Intent::Migrate`].
    fn export(&self, vm: &Vm) -> Result<Option<String>, Error>;

    /// Refuses a VM whose state cannot be used on this host.
    fn check(&self, _config: &Config, _vm: &str, _json: &str) -> Result<(), Error> {
        Ok(())
    }

    /// Saves the state where the feature finds it once the VM runs on this host.
    fn import(&self, vm: &Vm, json: &str) -> Result<(), Error>;

    /// A large file that goes with the state.
    fn file(&self, _vm: &Vm) -> Option<PathBuf> {
        None
    }
}

/// Encodes a part of a VM's description for another host.
pub fn to_offered(value: &impl Serialize) -> Result<String, Error> {
    serde_json::to_string(value).map_err(|error| Error::Serve(error.into()))
}

/// Parses a part of another host's description of a VM.
pub fn parse_offered<T: serde::de::DeserializeOwned>(json: &str) -> Result<T, Error> {
    serde_json::from_str(json).map_err(|error| {
        Error::Refused(format!(
            "the destination cannot parse the VM's description, and may need a newer Yagura: {error}"
        ))
    })
}
