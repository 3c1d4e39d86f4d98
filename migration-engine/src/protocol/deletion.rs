//! Deletes stored pages that no copy of a VM needs any more. Each deletion is journaled first, so
//! that neither a crash nor an unreachable store leaks pages.

use super::background::{Background, retry};
use super::error::Result;
use super::journal::{Incoming, Journal, Outgoing, PendingDeletes, PendingMigration};
use crate::pager::Split;

pub trait PageStores: Background {
    fn journal(&self) -> &impl Journal;

    /// Deletes from every store that answers, and fails if any does not.
    fn delete(&self, deletes: &PendingDeletes) -> Result<()>;
}

pub(super) fn delete_pages(stores: &impl PageStores, deletes: PendingDeletes) {
    let _ = delete_pages_after(stores, deletes, || Ok(()));
}

/// Journals a deletion, has `disown` remove the pages from a VM's record, and deletes them in the
/// background. A crash in between neither loses nor leaks pages.
pub fn delete_pages_after(
    stores: &impl PageStores,
    deletes: PendingDeletes,
    disown: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let id = crate::random_name();
    if let Err(error) = stores.journal().save(&id, &deletes) {
        tracing::warn!(%error, "cannot journal a pending deletion of stored pages. Check the \
             free space in `state_dir`");
    }
    disown().inspect_err(|_| stores.journal().remove::<PendingDeletes>(&id))?;
    delete_later(stores, id, deletes);
    Ok(())
}

/// Carries out a journaled deletion once its stores can be reached.
pub(super) fn delete_later(stores: &impl PageStores, id: String, deletes: PendingDeletes) {
    stores.spawn(move |stores| {
        retry(stores, "delete stored pages", || stores.delete(&deletes));
        stores.journal().remove::<PendingDeletes>(&id);
    });
}

/// Deletes the pages of a split VM whose hypervisor has exited, if they are certainly this host's.
/// `has_duplicate` is whether a second copy of the VM has run on them.
pub fn release_pages_of_stopped_vm(
    stores: &impl PageStores,
    split: &Split,
    migration: Option<&PendingMigration>,
    has_duplicate: bool,
) {
    let is_ours = match migration {
        None => Ok(!has_duplicate),
        Some(PendingMigration::In(id)) => (stores.journal().load::<Incoming>(id))
            .map(|entry| entry.is_some_and(|entry| entry.phase.owns_vm())),
        Some(PendingMigration::Out(id)) => (stores.journal().load::<Outgoing>(id))
            .map(|entry| entry.is_none_or(|entry| !entry.is_in_doubt())),
    };
    if is_ours.unwrap_or(false) {
        delete_pages(stores, PendingDeletes::all(split));
    }
}
