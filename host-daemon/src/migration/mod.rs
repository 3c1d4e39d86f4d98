//! Migrations: the source's side, the destination's side, and the recovery of both after a crash.
//!
//! [`yagura_migration::protocol::phase`] has the rules. Each side keeps its phase in the [`journal`]
//! until the other side knows the outcome.

mod destination;
mod disks;
pub mod domain;
pub mod journal;
mod options;
mod ownership;
mod plan;
mod recovery;
mod source;

use std::sync::Arc;
use std::thread;
use std::time::Duration;

pub use destination::{IncomingMigrations, serve_peer};
pub use journal::PendingDeletes;
pub use options::MigrateOptions;
pub use source::migrate;
use tokio::runtime::Handle;
use yagura_wire::backoff::Backoff;

use self::journal::{Incoming, MigrationJournal, Outgoing};
use crate::error::{About, Error};
use crate::record::{PendingMigration, Record};
use crate::registry::Registry;
use crate::stores;

/// Retries `attempt` with exponential back-off until it succeeds.
fn retry_with_backoff<T>(what: &str, mut attempt: impl FnMut() -> Result<T, Error>) -> T {
    let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(2));
    for count in 0u64.. {
        match attempt() {
            Ok(done) => return done,
            Err(error) if count.is_power_of_two() => {
                tracing::warn!(%error, "cannot {what} yet; retrying")
            }
            Err(_) => {}
        }
        thread::sleep(backoff.next_delay());
    }
    unreachable!("that many attempts outlast the host")
}

/// If the thread cannot be spawned, the next daemon finds the work in the journal.
fn in_background(registry: &Arc<Registry>, work: impl FnOnce(&Arc<Registry>) + Send + 'static) {
    let (registry, runtime) = (registry.clone(), Handle::current());
    let _ = thread::Builder::new().name("settle".into()).spawn(move || {
        let _runtime = runtime.enter();
        work(&registry);
    });
}

/// Journals pages that are no longer needed, and deletes them from their stores once those are
/// reachable.
pub fn delete_pages(registry: &Arc<Registry>, deletes: PendingDeletes) {
    let _ = delete_pages_after(registry, deletes, || Ok(()));
}

/// Like [`delete_pages`], but only after `disown` has removed the pages from a VM's record. A crash
/// in between neither loses nor leaks pages.
pub fn delete_pages_after(
    registry: &Arc<Registry>,
    deletes: PendingDeletes,
    disown: impl FnOnce() -> Result<(), Error>,
) -> Result<(), Error> {
    let id = yagura_migration::random_name();
    if let Err(error) = registry.journal.save(&id, &deletes) {
        tracing::warn!(%error, "cannot journal a pending deletion of stored pages");
    }
    disown().inspect_err(|_| registry.journal.remove::<PendingDeletes>(&id))?;
    in_background(registry, move |registry| delete(registry, &id, &deletes));
    Ok(())
}

fn delete(registry: &Registry, id: &str, deletes: &PendingDeletes) {
    let connect = |addresses| stores::connect(&registry.config, &deletes.space, addresses, 1);
    retry_with_backoff("delete stored pages", || {
        let forgotten = connect(&deletes.forget)?.forget();
        let Some((epoch, stores)) = &deletes.purge else { return forgotten.about("stores") };
        connect(stores)?.purge(*epoch).and(forgotten).about("stores")
    });
    registry.journal.remove::<PendingDeletes>(id);
}

/// Whether a VM's stored pages are certainly this host's to delete.
pub fn owns_stored_pages(journal: &MigrationJournal, record: &Record) -> bool {
    let owns = match &record.migration {
        None => return !record.has_duplicate,
        Some(PendingMigration::In(id)) => {
            journal.load::<Incoming>(id).map(|entry| entry.is_some_and(|n| n.phase.owns_vm()))
        }
        Some(PendingMigration::Out(id)) => {
            journal.load::<Outgoing>(id).map(|entry| entry.is_none_or(|n| !n.is_in_doubt()))
        }
    };
    owns.unwrap_or(false)
}

/// Finishes a migration by the operator's decision instead of the other host's answer. It blocks.
pub fn resolve(registry: &Arc<Registry>, name: &str, keep: bool) -> Result<(), Error> {
    let migration = registry
        .all_live()
        .into_iter()
        .find(|vm| vm.name() == name)
        .map(|vm| vm.record().migration.clone());
    let is_resolved = match migration.flatten() {
        Some(PendingMigration::Out(id)) => recovery::resolve(registry, id, keep)?,
        Some(PendingMigration::In(id)) => destination::resolve(registry, &id, keep)?,
        None => registry.show(name).map(|_| false)?,
    };
    if !is_resolved {
        return Err(Error::Refused(format!(
            "{name}: nothing to resolve: the VM is not waiting for the other host of a migration"
        )));
    }
    tracing::warn!(vm = name, keep, "a migration was resolved with `yagura vm resolve`");
    Ok(())
}

/// Resumes the work that an earlier daemon left unfinished.
pub fn recover(registry: &Arc<Registry>, entries: journal::JournalEntries) {
    let records = registry.records();
    for (id, deletes) in entries.deletes {
        let uses_them = |record: &Arc<Record>| {
            record.split.as_ref().is_some_and(|split| split.space == deletes.space)
                && record
                    .stores()
                    .any(|store| deletes.forget.iter().any(|pending| pending == store))
        };
        if records.iter().any(uses_them) {
            registry.journal.remove::<PendingDeletes>(&id);
            continue;
        }
        in_background(registry, move |registry| delete(registry, &id, &deletes));
    }
    for (id, entry) in entries.outgoing {
        recovery::Finalizer { registry: registry.clone(), id, entry }.finish_later();
    }
    for (id, _) in entries.incoming {
        destination::finish_later(registry, &id);
    }
}
