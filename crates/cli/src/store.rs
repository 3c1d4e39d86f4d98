//! `yagura store`.

use std::path::Path;

use anyhow::{Result, ensure};
use yagura_api::{AddStoreRequest, DrainStoreRequest, Error, Holding, ListStoresRequest, Store};
use yagura_config::Size;

use crate::output::{Format, table};
use crate::{block_on, migrate, store_server};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run a page store: a server that keeps the encrypted memory pages of split VMs
    Serve(store_server::Args),
    /// List the page stores, their free space, and which of this host's VMs use each
    List,
    /// Add a page store to a split VM, or change how many replicas of each page the VM has
    Add {
        /// Name of the split VM
        vm: String,
        /// Page store to add: a name from `stores` in the daemon's config, ADDRESS:PORT, or a
        /// redis:// URL
        store: String,
        /// Number of replicas of each page, each on a different machine [default: unchanged]
        #[arg(long, value_name = "N")]
        replicas: Option<u32>,
    },
    /// Move the pages of this host's VMs from one page store to their other stores. Works for a
    /// store that is down, if its pages have other replicas
    Drain {
        /// Page store to drain: a name from `stores` in the daemon's config, ADDRESS:PORT, or a
        /// redis:// URL
        store: String,
        /// Number of replicas of each page after the drain, each on a different machine [default:
        /// unchanged]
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
            migrate::follow_or_detach(client, job.into_inner(), false, format).await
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
            let lines = ended
                .iter()
                .map(migrate::summary)
                .chain(["no VM on this host uses the page store any more".into()]);
            format.report(&ended, lines.collect::<Vec<_>>().join("\n"))
        }),
    }
}

fn list(stores: &[Store]) -> String {
    let holding = |Holding { vm, bytes, sole_bytes }: &Holding| match sole_bytes {
        0 => format!("{vm} {}", Size(*bytes)),
        _ => format!("{vm} {} ({} with no other replica)", Size(*bytes), Size(*sole_bytes)),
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
