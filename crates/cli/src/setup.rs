//! `yagura setup`.

use anyhow::{Result, bail};

use crate::output::Format;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args, _: Format) -> Result<()> {
    bail!("not implemented")
}
