//! `yagura keep`.

use std::path::Path;

use anyhow::Result;
use yagura_api::migrate_request::Keep;
use yagura_api::{Error, SetKeepRequest, set_keep_request};

use crate::migrate::{follow_or_detach, parse_keep};
use crate::output::Format;

#[derive(clap::Args)]
pub struct Args {
    /// Name of the split VM
    vm: String,
    /// How much of the VM's RAM to keep on this host, such as 2GiB or 25% (at least 16MiB). The
    /// rest goes to the VM's page stores
    #[arg(value_name = "SIZE|N%", value_parser = parse_keep)]
    keep: Keep,
    /// Print the job's ID and return without waiting for the job to finish
    #[arg(long)]
    detach: bool,
}

pub async fn run(Args { vm, keep, detach }: Args, run_dir: &Path, format: Format) -> Result<()> {
    let keep = Some(match keep {
        Keep::KeepBytes(bytes) => set_keep_request::Keep::KeepBytes(bytes),
        Keep::KeepPercent(percent) => set_keep_request::Keep::KeepPercent(percent),
    });
    let mut client = yagura_api::connect(run_dir).await?;
    let job = client.set_keep(SetKeepRequest { name: vm, keep }).await.map_err(Error::from)?;
    follow_or_detach(client, job.into_inner(), detach, format).await
}
