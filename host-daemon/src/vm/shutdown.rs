//! When the host shuts down, so do the guests that cannot outlive the daemon.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use yagura_migration::protocol::Journal;
use yagura_migration::protocol::PendingDeletes;

use crate::vm::registry::Registry;

/// How long to wait for running migrations to roll back.
const ROLLBACK_TIMEOUT: Duration = Duration::from_secs(20);
/// As long as libvirt-guests gives a domain. The unit's `TimeoutStopSec` allows for all three.
const GRACE: Duration = Duration::from_secs(300);
/// How long to wait for stores to delete the pages. The rest is deleted after the next boot.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(5);

/// Presses the power button of each VM from `vm start`, and waits. libvirt-guests has dealt with
/// the domains by now, but if it has left one that is split, that is shut down too.
pub async fn stop_guests(registry: &Arc<Registry>) {
    for vm in registry.all_live() {
        registry.jobs.abandon(vm.name(), "the host is shutting down");
    }
    wait_while(ROLLBACK_TIMEOUT, || {
        registry.all_live().iter().any(|vm| vm.record().migration.is_some())
    })
    .await;
    let mut stopping = JoinSet::new();
    for vm in registry.all_live() {
        // The other host may be running one that is still migrating.
        let record = vm.record();
        if record.migration.is_none() && (record.adopted.is_none() || record.split.is_some()) {
            tracing::info!(vm = vm.name(), "the host is shutting down; pressing the power button");
            stopping.spawn(async move {
                if vm.stop(GRACE).await {
                    tracing::warn!(
                        vm = vm.name(),
                        "the guest did not shut down in time, and was powered off"
                    );
                }
            });
        }
    }
    stopping.join_all().await;
    let has_pages = || {
        registry.records().iter().any(|record| record.split.is_some())
            || !registry.journal().all::<PendingDeletes>().is_empty()
    };
    wait_while(CLEANUP_TIMEOUT, has_pages).await;
}

async fn wait_while(timeout: Duration, condition: impl Fn() -> bool) {
    let deadline = Instant::now() + timeout;
    while condition() && Instant::now() < deadline {
        sleep(Duration::from_millis(100)).await;
    }
}
