//! The registry, with every feature subscribed to its VMs.

use std::sync::Arc;

use yagura_migration::protocol::{self, Unfinished};

use crate::features::migration::stores::DrainedStores;
use crate::features::migration::{self, Migrations};
use crate::features::scheduling::{CarriedHolds, Scheduler};
use crate::features::tools::file_cache::FileCaches;
use crate::features::tools::standing::Tools;
use crate::features::watch::Watches;
use crate::host::commands::{Commands, SelfCommand};
use crate::host::config::Config;
use crate::host::error::Error;
use crate::vm::feature::Feature;
use crate::vm::migration_journal::MigrationJournal;
use crate::vm::registry::Registry;

pub struct Daemon {
    pub config: Arc<Config>,
    pub registry: Arc<Registry>,
    pub migrations: Migrations,
    pub scheduler: Arc<Scheduler>,
    pub tools: Arc<Tools>,
    pub yagura: SelfCommand,
}

impl Daemon {
    /// Takes over the VMs and the unfinished work of an earlier daemon.
    pub async fn recover(config: Arc<Config>, commands: &Commands) -> Result<Self, Error> {
        let journal = MigrationJournal::create(&config.state_dir)?;
        migration::move_pauses_to_their_journal(&config.vms_dir(), &journal)?;
        let unfinished = Unfinished::read(&journal);

        let scheduler = Arc::new(Scheduler::start(&config.state_dir, commands.meter)?);
        let watches = Arc::new(Watches(commands.monitor));
        let features: Vec<Arc<dyn Feature>> =
            vec![scheduler.clone(), watches.clone(), Arc::new(FileCaches), Arc::new(DrainedStores)];
        let registry = Registry::recover(config.clone(), journal, features).await?;

        let migrations = Migrations::new(registry.clone(), watches, Arc::new(CarriedHolds));
        protocol::recover(&migrations, unfinished);
        let tools = Tools::open(&config.state_dir).into();
        Ok(Self { config, registry, migrations, scheduler, tools, yagura: commands.yagura })
    }
}
