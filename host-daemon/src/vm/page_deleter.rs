//! Deletes stored pages from the real stores, for the migration protocol.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use yagura_migration::protocol::{self, Background, Journal, PageStores, PendingDeletes};

use crate::host::config::Config;
use crate::host::error::About;
use crate::host::stores;
use crate::host::sync::spawn_thread;
use crate::vm::migration_journal::MigrationJournal;

#[derive(Clone)]
pub struct PageDeleter {
    pub config: Arc<Config>,
    pub journal: MigrationJournal,
}

impl Background for PageDeleter {
    fn spawn(&self, work: impl FnOnce(&Self) + Send + 'static) {
        let deleter = self.clone();
        let _ = spawn_thread("delete-pages", move || work(&deleter));
    }

    fn sleep(&self, time: Duration) {
        thread::sleep(time);
    }
}

impl PageStores for PageDeleter {
    fn journal(&self) -> &impl Journal {
        &self.journal
    }

    fn delete(&self, deletes: &PendingDeletes) -> protocol::Result<()> {
        let connect = |addresses| stores::connect(&self.config, &deletes.space, addresses, 1);
        let mut deleted = connect(&deletes.forget)?.forget();
        if let Some((epoch, addresses)) = &deletes.purge {
            deleted = connect(addresses)?.purge(*epoch).and(deleted);
        }
        Ok(deleted.about("stores")?)
    }
}
