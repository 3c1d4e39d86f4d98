//! `yagura store`.

use std::path::Path;

use anyhow::{Result, ensure};
use yagura_api::{AddStoreRequest, DrainStoreRequest, Error, Holding, ListStoresRequest, Store};
use yagura_qemu::files::Size;

use crate::output::{Format, table};
use crate::{block_on, migrate, store_server};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Hold sealed pages for split VMs
    Serve(store_server::Args),
    /// Show the stores, and which of this host's VMs depend on each
    List,
    /// Give a split VM another store, or another number of copies
    Add {
        vm: String,
        /// A store in the daemon's config, ADDRESS:PORT, or redis://...
        store: String,
        /// How many machines are to have each page [default: as before]
        #[arg(long, value_name = "N")]
        replicas: Option<u32>,
    },
    /// Move the pages of this host's VMs out of a store, living or dead
    Drain {
        store: String,
        /// How many machines are to have each page from now on [default: as before]
        #[arg(long, value_name = "N")]
        replicas: Option<u32>,
    },
}

pub fn run(command: Command, run_dir: &Path, format: Format) -> Result<()> {
    let client = async || yagura_api::connect(run_dir).await;
    match command {
        Command::Serve(args) => store_server::serve(args),
        Command::List => block_on(async {
            let answer = client().await?.list_stores(ListStoresRequest {}).await;
            let stores = answer.map_err(Error::from)?.into_inner().stores;
            format.report(&stores, list(&stores))
        }),
        Command::Add { vm: name, store, replicas } => block_on(async {
            let mut client = client().await?;
            let job = client
                .add_store(AddStoreRequest { name, store, replicas })
                .await
                .map_err(Error::from)?;
            migrate::started(client, job.into_inner(), false, format).await
        }),
        Command::Drain { store, replicas } => block_on(async {
            let (mut client, mut ended) = (client().await?, Vec::new());
            for job in client
                .drain_store(DrainStoreRequest { store, replicas })
                .await
                .map_err(Error::from)?
                .into_inner()
                .jobs
            {
                ended.push(migrate::follow(client.clone(), job.id).await?);
            }
            let failed = ended.iter().filter(|job| job.state != "done");
            let failures: Vec<_> = failed
                .map(|job| job.error.clone().unwrap_or(format!("job {} was cancelled", job.id)))
                .collect();
            ensure!(failures.is_empty(), "{}", failures.join("\n"));
            let lines =
                ended.iter().map(migrate::summary).chain(["no VM of this host uses it now".into()]);
            format.report(&ended, lines.collect::<Vec<_>>().join("\n"))
        }),
    }
}

fn list(stores: &[Store]) -> String {
    let holding = |Holding { vm, bytes, sole_bytes }: &Holding| match sole_bytes {
        0 => format!("{vm} {}", Size(*bytes)),
        _ => format!("{vm} {} (the only copy of {})", Size(*bytes), Size(*sole_bytes)),
    };
    let row = |store: &Store| {
        let vms = store.vms.iter().map(holding).collect::<Vec<_>>().join(", ");
        let free = store.problem.clone().unwrap_or(Size(store.free_bytes()).to_string());
        [store.name.clone(), store.address.clone(), free, vms]
    };
    table(
        [["NAME", "ADDRESS", "FREE", "VMS"].map(String::from)]
            .into_iter()
            .chain(stores.iter().map(row)),
    )
}
