//! Connects to page stores by the addresses in the config or in a VM's record.

use std::sync::Arc;

use yagura_migration::{NamedStore, Stores};
use yagura_page_store::{Remote, Store, Valkey};

use crate::host::config::Config;
use crate::host::error::{About, Error};

pub fn connect_one(config: &Config, address: &str) -> Result<NamedStore, Error> {
    let name = config.store_name(address);
    let store: Arc<dyn Store> = match address.contains("://") {
        true => Arc::new(
            Valkey::new(address)
                .map_err(|error| Error::InvalidRequest(format!("store {name}: {error}")))?,
        ),
        false => Arc::new(Remote::new(address, &config.identity()?)),
    };
    Ok((name, store))
}

pub fn connect(
    config: &Config,
    space: &str,
    addresses: &[String],
    replicas: u32,
) -> Result<Stores, Error> {
    let member =
        |address: &String| (!address.is_empty()).then(|| connect_one(config, address)).transpose();
    let stores =
        Stores::new(space, addresses.iter().map(member).collect::<Result<_, _>>()?, replicas);
    Ok(stores.about("stores")?.ignoring_machines(config.lab))
}
