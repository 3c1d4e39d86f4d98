//! Which features work, and what to do about those that do not. It needs no daemon, and leaves
//! nothing changed.

mod guest;
mod host;
mod trials;
mod verdict;

use yagura_api::Check;

use crate::host::config::Config;
use crate::host::error::Error;

pub use self::guest::RunningDaemon;

pub(crate) async fn examine(
    config: &Config,
    daemon: Option<RunningDaemon<'_>>,
    vm: Option<&str>,
) -> Result<Vec<Check>, Error> {
    let host = host::Host::examine(config, daemon.map(|daemon| daemon.registry)).await;
    let guest = match vm {
        Some(name) => guest::examine(config, daemon, name, &host).await?,
        None => Vec::new(),
    };
    let has_tracked =
        guest.iter().any(|check| check.feature == guest::WRITE_TRACKING && check.tried);
    Ok([host.checks(has_tracked), guest].concat())
}

/// For when no daemon runs.
pub async fn doctor(config: &Config, vm: Option<&str>) -> Result<Vec<Check>, Error> {
    examine(config, None, vm).await
}
