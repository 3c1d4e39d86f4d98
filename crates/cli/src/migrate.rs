//! `yagura migrate`, `yagura unsplit` and `yagura job`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use indicatif::{ProgressBar, ProgressStyle};
use yagura_api::migrate_request::Keep;
use yagura_api::{
    AwaitJobRequest, CancelJobRequest, Client, Error, Job, ListJobsRequest, MigrateRequest,
    UnsplitRequest,
};
use yagura_config::{Size, TimeSpan};

use crate::output::{Format, table};

#[derive(clap::Args)]
pub struct Migrate {
    /// Name of the VM, or of a running libvirt domain, to migrate
    vm: String,
    /// Destination host: a name from `hosts` in the daemon's config, or ADDRESS:PORT
    #[arg(long, value_name = "HOST")]
    to: String,
    /// How much of the VM's RAM to keep on the destination host, such as 2GiB or 25% (at least
    /// 16MiB). The rest goes to page stores [default: all]
    #[arg(long, value_name = "SIZE|N%", value_parser = parse_keep)]
    keep: Option<Keep>,
    /// Page store for the RAM beyond --keep: a name from `stores` in the daemon's config,
    /// ADDRESS:PORT, or a redis:// URL. Can be repeated [default: the VM's current stores, else all
    /// that answer]
    #[arg(long, value_name = "STORE")]
    store: Vec<String>,
    /// Number of replicas of each stored page, each on a different machine [default: the VM's
    /// current number, else 2]
    #[arg(long, value_name = "N")]
    replicas: Option<u32>,
    /// Which pages to encrypt and authenticate: all, all except those that --policy exempts, or
    /// none
    #[arg(long, value_parser = ["all", "selective", "none"], default_value = "all")]
    protect: String,
    /// File of rules that exempt pages from encryption under --protect selective [default: exempt
    /// code, and processes named in the guest with `yagura-proxy announce`]
    #[arg(long, value_name = "FILE.toml")]
    policy: Option<PathBuf>,
    /// Run all pre-migration checks and report where the RAM would go, which disks would be copied
    /// and what would change in the domain, without migrating
    #[arg(long)]
    dry_run: bool,
    /// Bandwidth limit in bytes per second, such as 100MiB. Does not apply during the switchover
    /// [default: unlimited]
    #[arg(long, value_name = "SIZE", value_parser = parse_rate)]
    bandwidth: Option<Size>,
    /// Target for how long the guest is paused during the switchover [default: 50ms]
    #[arg(long, value_name = "TIME")]
    downtime: Option<TimeSpan>,
    /// Time to spend tracking which pages the guest uses before sending any, such as 10s, so that
    /// those pages are kept on the destination host. Tracking continues during the migration
    /// [default: no wait]
    #[arg(long, value_name = "TIME")]
    observe: Option<TimeSpan>,
    /// Number of parallel connections for sending pages [default: the number of cores, from 2 to 8]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    streams: Option<u32>,
    /// After the migration, delete this host's images of the writable disks that were copied
    /// [default: keep them under a new name]
    #[arg(long)]
    delete_old_disks: bool,
    /// Copy disks from a network file system that the destination has not mounted to the destination's
    /// local storage [default: refuse the migration]
    #[arg(long)]
    copy_shared_disks: bool,
    /// Copy this block device, which is one of the VM's disks and is not shared, over the device with
    /// the same path on the destination. What is on that device is lost. Can be repeated
    #[arg(long, value_name = "PATH")]
    overwrite_disk: Vec<String>,
    /// Print the job's ID and return without waiting for the job to finish
    #[arg(long)]
    detach: bool,
    /// For tests: track dirty pages by trapping writes, as on hosts before Linux 6.7
    #[arg(long, hide = true)]
    sync_tracking: bool,
    /// For tests: choose the pages to evict at random
    #[arg(long, hide = true)]
    random_eviction: bool,
}

#[derive(clap::Args)]
pub struct Unsplit {
    /// Name of the split VM
    vm: String,
    /// Print the job's ID and return without waiting for the job to finish
    #[arg(long)]
    detach: bool,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// List all jobs, such as migrations, that have run since the daemon started
    List,
    /// Wait for a job to finish, showing its progress
    Wait {
        /// ID of the job, as shown by `yagura job list`
        id: u64,
    },
    /// Cancel a job and wait until it is rolled back
    Cancel {
        /// ID of the job, as shown by `yagura job list`
        id: u64,
    },
}

pub fn parse_keep(text: &str) -> Result<Keep, String> {
    match text.trim().strip_suffix('%') {
        Some(number) => number
            .trim()
            .parse()
            .map(Keep::KeepPercent)
            .map_err(|_| "expected a percentage, such as 25%".into()),
        None => text.parse().map(|size: Size| Keep::KeepBytes(size.0)),
    }
}

/// To the daemon, zero means the default.
pub fn micros(span: Option<TimeSpan>) -> u64 {
    span.map_or(0, |span| (span.0.as_micros() as u64).max(1))
}

pub fn parse_rate(text: &str) -> Result<Size, String> {
    text.trim().trim_end_matches("/s").parse()
}

pub async fn migrate(args: Migrate, run_dir: &Path, format: Format) -> Result<()> {
    let request = MigrateRequest {
        name: args.vm,
        to: args.to,
        keep: args.keep,
        stores: args.store,
        replicas: args.replicas,
        protect: args.protect,
        policy_contents: args
            .policy
            .as_deref()
            .map(crate::read_file)
            .transpose()?
            .unwrap_or_default(),
        policy_path: args
            .policy
            .map(std::path::absolute)
            .transpose()?
            .map(|path| path.display().to_string()),
        dry_run: args.dry_run,
        bandwidth: args.bandwidth.map_or(0, |rate| rate.0.max(1)),
        downtime_us: micros(args.downtime),
        observe_us: micros(args.observe),
        streams: args.streams.unwrap_or(0),
        sync_tracking: args.sync_tracking,
        random_eviction: args.random_eviction,
        delete_old_disks: args.delete_old_disks,
        copy_shared_disks: args.copy_shared_disks,
        overwrite_disks: args.overwrite_disk,
    };
    let mut client = yagura_api::connect(run_dir).await?;
    let job = client.migrate(request).await.map_err(Error::from)?.into_inner();
    follow_or_detach(client, job, args.detach, format).await
}

pub async fn unsplit(args: Unsplit, run_dir: &Path, format: Format) -> Result<()> {
    let mut client = yagura_api::connect(run_dir).await?;
    let job =
        client.unsplit(UnsplitRequest { name: args.vm }).await.map_err(Error::from)?.into_inner();
    follow_or_detach(client, job, args.detach, format).await
}

pub async fn follow_or_detach(
    client: Client,
    job: Job,
    detach: bool,
    format: Format,
) -> Result<()> {
    if detach {
        return format.report(
            &job,
            format!("job {0} has started. Run `yagura job wait {0}` to follow it.", job.id),
        );
    }
    report_outcome(&follow(client, job.id).await?, "done", format)
}

pub async fn job(command: Command, run_dir: &Path, format: Format) -> Result<()> {
    let mut client = yagura_api::connect(run_dir).await?;
    match command {
        Command::List => {
            let jobs =
                client.list_jobs(ListJobsRequest {}).await.map_err(Error::from)?.into_inner().jobs;
            let row = |job: &Job| {
                let detail =
                    job.error.clone().or((job.state == "running").then(|| job.phase.clone()));
                let to = job.to.clone().unwrap_or("-".into());
                [
                    job.id.to_string(),
                    job.kind.clone(),
                    job.vm.clone(),
                    to,
                    job.state.clone(),
                    Size(job.bytes_sent).to_string(),
                    detail.unwrap_or_default(),
                ]
            };
            let head = ["ID", "KIND", "VM", "TO", "STATE", "SENT", ""].map(String::from);
            format.report(&jobs, table([head].into_iter().chain(jobs.iter().map(row))))
        }
        Command::Wait { id } => report_outcome(&follow(client, id).await?, "done", format),
        Command::Cancel { id } => {
            client.cancel_job(CancelJobRequest { id }).await.map_err(Error::from)?;
            report_outcome(&follow(client, id).await?, "cancelled", format)
        }
    }
}

/// Waits for a job to end. Prints its warnings, and on a terminal also a progress bar.
pub async fn follow(mut client: Client, id: u64) -> Result<Job> {
    let style = ProgressStyle::with_template("{bar:20} {wide_msg}")?;
    let (bar, mut warned) = (ProgressBar::no_length().with_style(style), 0);
    let following = async {
        loop {
            let request = AwaitJobRequest { id, timeout_ms: 200 };
            let job = client.await_job(request).await.map_err(Error::from)?.into_inner();
            for warning in
                job.warnings.iter().skip(std::mem::replace(&mut warned, job.warnings.len()))
            {
                bar.suspend(|| eprintln!("yagura: warning: {warning}"));
            }
            if job.state != "running" {
                return Ok(job);
            }
            bar.set_length((job.bytes_sent + job.bytes_left).max(1));
            bar.set_position(job.bytes_sent);
            bar.set_message(progress(&job));
        }
    };
    let ended = tokio::select! {
        ended = following => ended,
        _ = tokio::signal::ctrl_c() => Err(anyhow!("job {id} is still running in the daemon. Run `yagura job cancel {id}` to cancel it.")),
    };
    bar.finish_and_clear();
    ended
}

pub fn progress(job: &Job) -> String {
    let parts = [
        (job.bytes_sent > 0).then(|| format!("{} at {}/s", Size(job.bytes_sent), Size(job.rate))),
        (job.rounds > 0).then(|| format!("dirty {}/s", Size(job.dirty_rate))),
        job.eta_ms.map(|ms| format!("{:.0?} left", Duration::from_secs(ms.div_ceil(1000)))),
        (job.throttle_percent > 0.0)
            .then(|| format!("throttled {:.0}%", job.throttle_percent.floor())),
        Some(job.phase.clone()),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn report_outcome(job: &Job, expected_state: &str, format: Format) -> Result<()> {
    match &job.error {
        Some(error) => bail!("{error}"),
        None if job.state == "done" && expected_state != "done" => {
            bail!("job {} had gone too far to be cancelled, and has finished.", job.id)
        }
        None if job.state != expected_state => {
            bail!(
                "job {} was {}. To repeat it, run the command that started it again.",
                job.id,
                job.state
            )
        }
        None => format.report(job, summary(job)),
    }
}

pub fn summary(job: &Job) -> String {
    let (vm, to, seconds) = (&job.vm, job.to(), job.total_ms / 1000.0);
    let mut memory = format!("{} on {to}", Size(job.main_bytes));
    if job.store_bytes > 0 {
        memory += &format!(", {} in page stores", Size(job.store_bytes));
    }
    memory += &format!(", {} of free pages skipped", Size(job.free_bytes));
    let (headline, rows) = match (&*job.state, &*job.kind) {
        ("cancelled", _) => {
            return format!("job {} was cancelled, and {vm} is unchanged", job.id);
        }
        (_, "unsplit") => {
            return format!(
                "{vm} is no longer split: fetched {} from page stores in {seconds:.2} s",
                Size(job.bytes_sent)
            );
        }
        (_, "keep") => {
            return format!("{vm} now keeps up to {} on this host", Size(job.main_bytes));
        }
        (_, "add-store") => return format!("{vm} now uses page store {to}"),
        (_, "drain") => {
            return format!("{vm}: moved {} out of {to} in {seconds:.2} s", Size(job.bytes_sent));
        }
        (_, "dry-run") => (format!("{vm} can be migrated to {to}"), vec![("memory", Some(memory))]),
        _ => (
            format!(
                "{vm} migrated to {to} in {seconds:.2} s, with {:.0} ms of downtime",
                job.downtime_ms
            ),
            vec![
                ("sent", Some(format!("{} in {} rounds", Size(job.bytes_sent), job.rounds))),
                (
                    "unencrypted",
                    (job.unsealed_bytes > 0).then(|| Size(job.unsealed_bytes).to_string()),
                ),
                ("memory", Some(memory)),
                ("placed by", job.history.as_ref().map(|history| format!("the guest's {history}"))),
                (
                    "throttled",
                    (job.throttle_percent > 0.0)
                        .then(|| format!("up to {:.0}%", job.throttle_percent.floor())),
                ),
            ],
        ),
    };
    let size = (!job.copied_disks.is_empty()).then(|| Size(job.disk_bytes).to_string());
    let rows = rows.into_iter().chain([("disks", size)]);
    let rows = rows.filter_map(|(key, value)| Some([key.into(), value?]));
    let lists =
        [("copied", &job.copied_disks), ("old image", &job.old_disks), ("change", &job.changes)];
    let lists =
        lists.into_iter().flat_map(|(key, all)| all.iter().map(move |it| [key.into(), it.clone()]));
    format!("{headline}\n{}", table(rows.chain(lists)))
}
