//! `yagura doctor`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use yagura_api::{Check, DoctorRequest, Error};
use yagura_daemon::Config;

use crate::output::{Format, table};

#[derive(clap::Args)]
pub struct Args {
    /// Name of a VM, or of a libvirt domain that is not adopted yet, to check as well as the host
    vm: Option<String>,
    /// Daemon config file to read if the daemon is not running [default: /etc/yagura/daemon.toml,
    /// if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

async fn run_checks(Args { vm, config }: Args, run_dir: &Path) -> Result<Vec<Check>> {
    match yagura_api::connect(run_dir).await {
        Ok(mut client) => Ok(client
            .doctor(DoctorRequest { name: vm })
            .await
            .map_err(Error::from)?
            .into_inner()
            .checks),
        Err(Error::NoDaemon(_)) => {
            let lab_config =
                Some(run_dir.with_file_name("daemon.toml")).filter(|file| is_owned_by_us(file));
            Ok(yagura_daemon::doctor(
                &Config::load(config.or(lab_config).as_deref())?,
                vm.as_deref(),
            )
            .await?)
        }
        Err(error) => Err(error.into()),
    }
}

/// A lab host keeps its config beside its run directory. That file is trusted only if we own it,
/// because a config can name a program to run.
fn is_owned_by_us(file: &Path) -> bool {
    let euid = rustix::process::geteuid().as_raw();
    file.symlink_metadata().is_ok_and(|file| std::os::unix::fs::MetadataExt::uid(&file) == euid)
}

pub fn run(args: Args, run_dir: &Path, format: Format) -> Result<()> {
    let checks = tokio::runtime::Runtime::new()?.block_on(run_checks(args, run_dir))?;
    let mut rows = Vec::new();
    for (index, check) in checks.iter().enumerate() {
        let verdict = match &check.why {
            Some(why) => format!("NO: {why}"),
            None if check.tried => "works".into(),
            None => "not tried; no obstacle found".into(),
        };
        rows.push([check.subject.clone(), check.feature.clone(), verdict]);
        if checks[..index].iter().all(|earlier| earlier.remedy != check.remedy) {
            let more = [("remedy", &check.remedy), ("cost", &check.cost)].into_iter();
            rows.extend(more.filter_map(|(what, text)| {
                Some([String::new(), String::new(), format!("  {what}: {}", text.as_ref()?)])
            }));
        }
    }
    format.report(&checks, table(rows))
}
