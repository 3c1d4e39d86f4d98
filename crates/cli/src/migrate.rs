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
use yagura_qemu::files::{Size, Span};

use crate::output::{Format, table};

#[derive(clap::Args)]
pub struct Migrate {
    vm: String,
    /// A host in the daemon's config, or ADDRESS:PORT
    #[arg(long, value_name = "HOST")]
    to: String,
    /// How much of the VM's memory the host holds; the rest goes to stores [default: all]
    #[arg(long, value_name = "SIZE|N%", value_parser = parse_keep)]
    keep: Option<Keep>,
    /// A store in the daemon's config, ADDRESS:PORT, or redis://... [default: the VM's own, or else the config's]
    #[arg(long, value_name = "STORE")]
    store: Vec<String>,
    /// How many stores have each page [default: the VM's own, or else 2 if there are two]
    #[arg(long, value_name = "N")]
    replicas: Option<u32>,
    /// Which pages are sealed
    #[arg(long, value_parser = ["all", "selective", "none"], default_value = "all")]
    protect: String,
    /// The rules for --protect selective [default: exempt code and announced processes]
    #[arg(long, value_name = "FILE.toml")]
    policy: Option<PathBuf>,
    /// Check everything, and move nothing
    #[arg(long)]
    dry_run: bool,
    /// The most to send in a second, while the guest runs
    #[arg(long, value_name = "SIZE", value_parser = parse_rate)]
    bandwidth: Option<Size>,
    /// How long the guest may stand still [default: 50ms]
    #[arg(long, value_name = "TIME")]
    downtime: Option<Span>,
    /// How long to watch which pages the guest uses before any is sent; they are watched meanwhile too
    #[arg(long, value_name = "TIME")]
    observe: Option<Span>,
    /// How many connections carry pages [default: 2 to 8, by the number of cores]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    streams: Option<u32>,
    /// Print the job, and do not wait for it
    #[arg(long)]
    detach: bool,
    /// Track writes as a host older than Linux 6.7 must
    #[arg(long, help_heading = "For testing")]
    sync_tracking: bool,
    /// Evict pages at random
    #[arg(long, help_heading = "For testing")]
    random_eviction: bool,
}

#[derive(clap::Args)]
pub struct Unsplit {
    vm: String,
    /// Print the job, and do not wait for it
    #[arg(long)]
    detach: bool,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the jobs since the daemon started
    List,
    /// Follow a job to its end
    Wait { id: u64 },
    /// Undo a job, and wait for that
    Cancel { id: u64 },
}

fn parse_keep(text: &str) -> Result<Keep, String> {
    match text.trim().strip_suffix('%') {
        Some(number) => number
            .trim()
            .parse()
            .map(Keep::KeepPercent)
            .map_err(|_| "it is not a percentage".into()),
        None => text.parse().map(|size: Size| Keep::KeepBytes(size.0)),
    }
}

fn parse_rate(text: &str) -> Result<Size, String> {
    text.trim().trim_end_matches("/s").parse()
}

pub async fn migrate(args: Migrate, run_dir: &Path, format: Format) -> Result<()> {
    let read = |file: &PathBuf| {
        yagura_wire::file::read(file).map_err(|error| anyhow!("{}: {error}", file.display()))
    };
    // To the daemon, zero means the default.
    let micros = |span: Option<Span>| span.map_or(0, |span| (span.0.as_micros() as u64).max(1));
    let request = MigrateRequest {
        name: args.vm,
        to: args.to,
        keep: args.keep,
        stores: args.store,
        replicas: args.replicas,
        protect: args.protect,
        policy_contents: args.policy.as_ref().map(read).transpose()?.unwrap_or_default(),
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
    };
    let mut client = yagura_api::connect(run_dir).await?;
    let job = client.migrate(request).await.map_err(Error::from)?.into_inner();
    started(client, job, args.detach, format).await
}

pub async fn unsplit(args: Unsplit, run_dir: &Path, format: Format) -> Result<()> {
    let mut client = yagura_api::connect(run_dir).await?;
    let job =
        client.unsplit(UnsplitRequest { name: args.vm }).await.map_err(Error::from)?.into_inner();
    started(client, job, args.detach, format).await
}

pub async fn started(client: Client, job: Job, detach: bool, format: Format) -> Result<()> {
    if detach {
        return format.report(
            &job,
            format!("job {0} has started. `yagura job wait {0}` follows it", job.id),
        );
    }
    conclude(&follow(client, job.id).await?, "done", format)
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
        Command::Wait { id } => conclude(&follow(client, id).await?, "done", format),
        Command::Cancel { id } => {
            client.cancel_job(CancelJobRequest { id }).await.map_err(Error::from)?;
            conclude(&follow(client, id).await?, "cancelled", format)
        }
    }
}

/// Shows a job's progress on a terminal, and its warnings anywhere, until it ends.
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
        _ = tokio::signal::ctrl_c() => Err(anyhow!("job {id} goes on in the daemon. `yagura job cancel {id}` undoes it")),
    };
    bar.finish_and_clear();
    ended
}

fn progress(job: &Job) -> String {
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

fn conclude(job: &Job, hoped: &str, format: Format) -> Result<()> {
    match &job.error {
        Some(error) => bail!("{error}"),
        None if job.state != hoped => bail!("job {} was {}", job.id, job.state),
        None => format.report(job, summary(job)),
    }
}

pub fn summary(job: &Job) -> String {
    let (vm, to, seconds) = (&job.vm, job.to(), job.total_ms / 1000.0);
    let mut memory = format!("{} on {to}", Size(job.main_bytes));
    if job.store_bytes > 0 {
        memory += &format!(", {} in stores", Size(job.store_bytes));
    }
    memory += &format!(", {} left out as free", Size(job.free_bytes));
    let (headline, rows) = match (&*job.state, &*job.kind) {
        ("cancelled", _) => {
            return format!("job {} is cancelled, and {vm} stays as it was", job.id);
        }
        (_, "unsplit") => {
            return format!("{vm} is whole: {} came home in {seconds:.2} s", Size(job.bytes_sent));
        }
        (_, "add-store") => return format!("{vm} uses {to}"),
        (_, "drain") => {
            return format!("{vm}: {} left {to} in {seconds:.2} s", Size(job.bytes_sent));
        }
        (_, "dry-run") => (format!("{vm} can move to {to}"), vec![("memory", Some(memory))]),
        _ => (
            format!(
                "{vm} moved to {to} in {seconds:.2} s, and stood still for {:.0} ms",
                job.downtime_ms
            ),
            vec![
                ("sent", Some(format!("{} in {} rounds", Size(job.bytes_sent), job.rounds))),
                (
                    "not sealed",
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
    format!(
        "{headline}\n{}",
        table(rows.into_iter().filter_map(|(key, value)| Some([key.into(), value?])))
    )
}
