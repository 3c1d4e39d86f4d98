//! Migrations: the source's job, the destination's part, and finishing both after a crash.
//!
//! [`yagura_migration::switchover`] has the rules. Each side keeps a note of its phase in the
//! [`ledger`] until the other has heard the outcome.

mod arrive;
mod depart;
mod disks;
pub mod domain;
pub mod ledger;
mod order;
mod ownership;
mod plan;
mod settle;

use std::sync::Arc;
use std::thread;
use std::time::Duration;

pub use arrive::{Arrivals, attend};
pub use depart::migrate;
pub use ledger::Leftovers;
pub use order::Order;
use tokio::runtime::Handle;

use self::ledger::{Incoming, Ledger, Outgoing};
use crate::error::{About, Error};
use crate::record::{Moving, Record};
use crate::registry::Registry;
use crate::stores;

/// Repeats `attempt`, ever less often, until it succeeds.
fn persevere<T>(what: &str, mut attempt: impl FnMut() -> Result<T, Error>) -> T {
    let mut pause = Duration::from_millis(50);
    for count in 0u64.. {
        match attempt() {
            Ok(done) => return done,
            Err(error) if count.is_power_of_two() => tracing::warn!(%error, "cannot yet {what}"),
            Err(_) => {}
        }
        thread::sleep(pause);
        pause = Duration::from_secs(2).min(2 * pause);
    }
    unreachable!("that many attempts outlast the host")
}

/// If the thread cannot be had, the next daemon finds the note.
fn in_background(registry: &Arc<Registry>, work: impl FnOnce(&Arc<Registry>) + Send + 'static) {
    let (registry, runtime) = (registry.clone(), Handle::current());
    let _ = thread::Builder::new().name("settle".into()).spawn(move || {
        let _runtime = runtime.enter();
        work(&registry);
    });
}

/// Has stores delete pages that nobody needs, whenever they can be reached.
pub fn release(registry: &Arc<Registry>, leftovers: Leftovers) {
    let _ = release_after(registry, leftovers, || Ok(()));
}

/// The same, once `give_up` has taken them out of a VM's record. A crash in between loses and leaks nothing.
pub fn release_after(
    registry: &Arc<Registry>,
    leftovers: Leftovers,
    give_up: impl FnOnce() -> Result<(), Error>,
) -> Result<(), Error> {
    let id = yagura_migration::random_name();
    if let Err(error) = registry.ledger.save(&id, &leftovers) {
        tracing::warn!(%error, "cannot note pages to delete");
    }
    give_up().inspect_err(|_| registry.ledger.remove::<Leftovers>(&id))?;
    in_background(registry, move |registry| delete(registry, &id, &leftovers));
    Ok(())
}

fn delete(registry: &Registry, id: &str, leftovers: &Leftovers) {
    let connect = |addresses| stores::connect(&registry.config, &leftovers.space, addresses, 1);
    persevere("delete stored pages", || {
        let forgotten = connect(&leftovers.forget)?.forget();
        let Some((epoch, stores)) = &leftovers.purge else { return forgotten.about("stores") };
        connect(stores)?.purge(*epoch).and(forgotten).about("stores")
    });
    registry.ledger.remove::<Leftovers>(id);
}

/// Whether a VM's stored pages are certainly this host's to delete.
pub fn owns_pages(ledger: &Ledger, record: &Record) -> bool {
    let owns = match &record.moving {
        None => return !record.has_rival,
        Some(Moving::In(id)) => {
            ledger.load::<Incoming>(id).map(|note| note.is_some_and(|n| n.phase.owns_vm()))
        }
        Some(Moving::Out(id)) => {
            ledger.load::<Outgoing>(id).map(|note| note.is_none_or(|n| !n.is_in_doubt()))
        }
    };
    owns.unwrap_or(false)
}

/// The operator's word in place of the other host's. It blocks.
pub fn resolve(registry: &Arc<Registry>, name: &str, keep: bool) -> Result<(), Error> {
    let moving = registry
        .all_live()
        .into_iter()
        .find(|vm| vm.name() == name)
        .map(|vm| vm.record().moving.clone());
    let is_resolved = match moving.flatten() {
        Some(Moving::Out(id)) => settle::overrule(registry, id, keep)?,
        Some(Moving::In(id)) => arrive::overrule(registry, &id, keep)?,
        None => registry.show(name).map(|_| false)?,
    };
    if !is_resolved {
        return Err(Error::Refused(format!("{name}: it is not waiting for another host's word")));
    }
    tracing::warn!(vm = name, keep, "a migration was resolved by hand");
    Ok(())
}

/// Takes up what an earlier daemon left undone.
pub fn recover(registry: &Arc<Registry>, undone: ledger::Undone) {
    let records = registry.records();
    for (id, leftovers) in undone.leftovers {
        let uses_them = |record: &Arc<Record>| {
            record.split.as_ref().is_some_and(|split| split.space == leftovers.space)
                && record.stores().any(|its| leftovers.forget.iter().any(|owed| owed == its))
        };
        if records.iter().any(uses_them) {
            registry.ledger.remove::<Leftovers>(&id);
            continue;
        }
        in_background(registry, move |registry| delete(registry, &id, &leftovers));
    }
    for (id, note) in undone.outgoing {
        settle::Settlement { registry: registry.clone(), id, note }.finish_later();
    }
    for (id, _) in undone.incoming {
        arrive::finish_later(registry, &id);
    }
}
