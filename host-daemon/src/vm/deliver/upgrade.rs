//! Replaces a guest's proxy with this daemon's, if that is newer.

use std::time::Duration;

use semver::Version;
use tokio::time::sleep;
use yagura_wire::backoff::Backoff;

use crate::vm::instance::Vm;

fn is_older(version: &str) -> bool {
    let [theirs, ours] = [version, env!("CARGO_PKG_VERSION")].map(|text| Version::parse(text).ok());
    theirs.is_some() && theirs < ours
}

/// Upgrades an older proxy that allows upgrades, once it is idle.
pub async fn run(vm: &Vm) {
    let Some(link) = &vm.link else { return };
    let (mut status, mut backoff) =
        (link.status(), Backoff::new(Duration::from_secs(1), Duration::from_secs(600)));
    loop {
        let is_due = |status: &yagura_guest_link::Status| {
            status
                .as_ref()
                .is_ok_and(|welcome| welcome.can_upgrade && is_older(&welcome.proxy_version))
        };
        let _ = status.wait_for(is_due).await;
        if vm.sessions.tool_count() > 0
            || vm.record().migration.is_some()
            || vm.inhibitor.reason().is_some()
        {
            sleep(Duration::from_secs(1)).await;
            continue;
        }
        tracing::info!(vm = vm.name(), "offering the proxy an upgrade");
        let _ = link.upgrade(vm.config.proxy).await;
        sleep(backoff.next_delay()).await;
    }
}
