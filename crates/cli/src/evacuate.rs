//! `yagura evacuate`: shows the daemon's plan, and carries it out with ordinary migrations.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use yagura_api::{
    AwaitJobRequest, Client, Error, EvacuatedVm, Evacuation, Job, ListRunningVmsRequest,
    ListRunningVmsResponse, MigrateRequest, PlanEvacuationRequest,
};
use yagura_config::{Size, TimeSpan};

use crate::migrate::{micros, parse_rate, progress, summary};
use crate::output::{Format, table};

const POLL: Duration = Duration::from_millis(100);
/// A committed migration waits for its destination for as long as it takes. After this time, the
/// evacuation goes on without it.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Args {
    /// Destination hosts: names from `hosts` in the daemon's config, or ADDRESS:PORT. Can be
    /// repeated
    #[arg(long, value_name = "HOST", required = true, num_args = 1..)]
    to: Vec<String>,
    /// Show the plan, without migrating or adopting anything
    #[arg(long)]
    dry_run: bool,
    /// Number of migrations to run at a time
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..))]
    parallel: u32,
    /// Page store for the VMs that are split: a name from `stores` in the daemon's config,
    /// ADDRESS:PORT, or a redis:// URL. Can be repeated [default: a split VM's current stores, else
    /// all in the config]
    #[arg(long, value_name = "STORE")]
    store: Vec<String>,
    /// Number of replicas of each stored page, each on a different machine [default: a split VM's
    /// current number, else 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    replicas: Option<u32>,
    /// Bandwidth limit for each migration in bytes per second, such as 100MiB. Does not apply
    /// during the switchover [default: unlimited]
    #[arg(long, value_name = "SIZE", value_parser = parse_rate)]
    bandwidth: Option<Size>,
    /// Target for how long each guest is paused during its switchover [default: 50ms]
    #[arg(long, value_name = "TIME")]
    downtime: Option<TimeSpan>,
    /// Time to spend tracking which pages a guest uses before it is split, such as 10s [default: no
    /// wait]
    #[arg(long, value_name = "TIME")]
    observe: Option<TimeSpan>,
    /// After each migration, delete this host's images of the writable disks that were copied
    /// [default: keep them under a new name]
    #[arg(long)]
    delete_old_disks: bool,
    /// Copy disks from a network file system that the destination has not mounted to the destination's
    /// local storage [default: refuse the migration]
    #[arg(long)]
    copy_shared_disks: bool,
    /// Copy this block device, which is a VM's disk and is not shared, over the device with the same
    /// path on whichever destination the VM goes to. What is on that device is lost. Can be repeated
    #[arg(long, value_name = "PATH")]
    overwrite_disk: Vec<String>,
}

pub async fn run(args: Args, run_dir: &Path, format: Format) -> Result<()> {
    let options = MigrateRequest {
        stores: args.store,
        replicas: args.replicas,
        bandwidth: args.bandwidth.map_or(0, |rate| rate.0.max(1)),
        downtime_us: micros(args.downtime),
        observe_us: micros(args.observe),
        delete_old_disks: args.delete_old_disks,
        copy_shared_disks: args.copy_shared_disks,
        overwrite_disks: args.overwrite_disk,
        ..MigrateRequest::default()
    };
    let request =
        PlanEvacuationRequest { to: args.to, options: Some(options), dry_run: args.dry_run };
    let mut client = yagura_api::connect(run_dir).await?;
    let mut plan = client.plan_evacuation(request).await.map_err(Error::from)?.into_inner();
    let screen = Screen { bars: MultiProgress::new(), format };
    screen.show_plan(&plan);

    let mut is_interrupted = false;
    if !args.dry_run {
        let mut runner = Runner { client: client.clone(), screen: &screen, active: Vec::new() };
        tokio::select! {
            ended = runner.run(&mut plan.vms, args.parallel as usize) => ended?,
            _ = tokio::signal::ctrl_c() => is_interrupted = true,
        }
        drop(runner);
        // A VM may also have been started meanwhile. A second Ctrl-C does not wait for libvirt.
        let running = tokio::select! {
            running = client.list_running_vms(ListRunningVmsRequest {}) => running,
            _ = tokio::signal::ctrl_c() => bail!("{}", interruption(&plan)),
        };
        let ListRunningVmsResponse { names, problem } = running.map_err(Error::from)?.into_inner();
        (plan.remaining, plan.problem) = (names, problem);
    }
    let failure = match (&plan.remaining[..], &plan.problem) {
        ([], None) => return format.report(&plan, success(&plan, args.dry_run)),
        _ if is_interrupted => interruption(&plan),
        ([], Some(why)) => format!("domains may still be running on this host: {why}"),
        (names, _) if args.dry_run => {
            format!("the plan leaves these VMs on this host: {}", names.join(", "))
        }
        (names, _) => format!(
            "these VMs still run on this host: {}. Once the causes are fixed, run `yagura \
             evacuate` again",
            names.join(", ")
        ),
    };
    if let Format::Json = format {
        format.report(&plan, "")?;
    }
    bail!("{failure}")
}

fn success(plan: &Evacuation, dry_run: bool) -> &'static str {
    match dry_run && !plan.vms.is_empty() {
        true => "every running VM has a destination. This was a dry run, so nothing has changed",
        false => "no VM is running on this host",
    }
}

fn interruption(plan: &Evacuation) -> String {
    let running = plan.vms.iter().filter_map(|vm| vm.job.as_ref().filter(|job| is_running(job)));
    let running: Vec<_> = running.map(|job| format!("job {} ({})", job.id, job.vm)).collect();
    let mut message = "interrupted. Run `yagura evacuate` again to continue".to_owned();
    if !running.is_empty() {
        message += &format!(
            ". These migrations go on in the daemon, and `yagura job cancel ID` cancels one: {}",
            running.join(", ")
        );
    }
    message
}

fn is_running(job: &Job) -> bool {
    job.state == "running"
}

/// Prints around the progress bars.
struct Screen {
    bars: MultiProgress,
    format: Format,
}

impl Screen {
    /// With `--json`, only the final report goes to standard output.
    fn say(&self, text: &str) {
        if let Format::Text = self.format {
            // The migrations must go on even if nobody reads the output.
            let _ = self.bars.suspend(|| self.format.report(&(), text));
        }
    }

    fn complain(&self, text: &str) {
        self.bars.suspend(|| eprintln!("yagura: {text}"));
    }

    fn show_plan(&self, plan: &Evacuation) {
        let row = |vm: &EvacuatedVm| {
            let mut action = match &*vm.action {
                "whole" => "migrate whole".into(),
                "split" => format!(
                    "split: keep {}, and the rest in {}",
                    Size(vm.keep_bytes()),
                    vm.stores.join(", ")
                ),
                "wait" => "already migrating".into(),
                _ => "stays on this host".to_owned(),
            };
            action.extend(vm.awaited_job.map(|id| format!(" (waits for job {id})")));
            let to = vm.to.clone().unwrap_or("-".into());
            [vm.name.clone(), Size(vm.memory_bytes).to_string(), to, action]
        };
        if !plan.vms.is_empty() {
            for host in &plan.destinations {
                let room = host.free_bytes.map(Size);
                room.inspect(|room| self.say(&format!("{} has room for {room}", host.name)));
            }
            let head = ["VM", "MEMORY", "TO", "PLAN"].map(String::from);
            self.say(&table([head].into_iter().chain(plan.vms.iter().map(row))));
        }
        if !plan.shut_off.is_empty() {
            let names = plan.shut_off.join(", ");
            self.say(&format!("these domains are shut off, and stay on this host: {names}"));
        }
        for warning in plan.warnings.iter().chain(&plan.problem) {
            self.complain(&format!("warning: {warning}"));
        }
        plan.vms.iter().flat_map(|vm| &vm.problem).for_each(|problem| self.complain(problem));
    }
}

/// A job that takes one of the `--parallel` places.
struct Active {
    /// Its VM's index in the plan.
    vm: usize,
    id: u64,
    /// False for another job, which the VM's migration waits for.
    is_migration: bool,
    bar: ProgressBar,
    warnings_shown: usize,
    committed_at: Option<Instant>,
}

impl Drop for Active {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

struct Runner<'a> {
    client: Client,
    screen: &'a Screen,
    active: Vec<Active>,
}

impl Runner<'_> {
    /// Records each VM's job and problem. It fails only if the daemon does.
    async fn run(&mut self, vms: &mut [EvacuatedVm], parallel: usize) -> Result<()> {
        for (at, vm) in vms.iter().enumerate().filter(|(_, vm)| vm.action == "wait") {
            self.follow(at, vm.awaited_job(), true)?;
        }
        let mut queue: Vec<_> = (0..vms.len()).filter(|&at| vms[at].request.is_some()).collect();
        queue.sort_by_key(|&at| vms[at].awaited_job.is_some());
        let mut queue = queue.into_iter();
        loop {
            for active in std::mem::take(&mut self.active) {
                self.poll(&mut vms[active.vm], active).await?;
            }
            while self.active.len() < parallel
                && let Some(at) = queue.next()
            {
                match vms[at].awaited_job {
                    Some(id) => self.follow(at, id, false)?,
                    None => self.start(at, &mut vms[at]).await?,
                }
            }
            if self.active.is_empty() {
                return Ok(());
            }
            tokio::time::sleep(POLL).await;
        }
    }

    fn follow(&mut self, vm: usize, id: u64, is_migration: bool) -> Result<()> {
        let style = ProgressStyle::with_template("{bar:20} {wide_msg}")?;
        let bar = self.screen.bars.add(ProgressBar::no_length().with_style(style));
        self.active.push(Active {
            vm,
            id,
            is_migration,
            bar,
            warnings_shown: 0,
            committed_at: None,
        });
        Ok(())
    }

    async fn start(&mut self, at: usize, vm: &mut EvacuatedVm) -> Result<()> {
        let request = vm.request.clone().unwrap_or_default();
        match self.client.migrate(request).await.map_err(Error::from) {
            Ok(job) => self.follow(at, vm.job.insert(job.into_inner()).id, true)?,
            Err(Error::Refused(why)) => self.fail(vm, &why),
            Err(error) => bail!(error),
        }
        Ok(())
    }

    fn fail(&self, vm: &mut EvacuatedVm, why: &str) {
        self.screen.complain(vm.problem.insert(yagura_wire::text::about_vm(&vm.name, why)));
    }

    /// Keeps the job among the active ones unless it has ended.
    async fn poll(&mut self, vm: &mut EvacuatedVm, mut active: Active) -> Result<()> {
        let request = AwaitJobRequest { id: active.id, timeout_ms: 0 };
        let job = self.client.await_job(request).await.map_err(Error::from)?.into_inner();
        if active.is_migration {
            let shown = std::mem::replace(&mut active.warnings_shown, job.warnings.len());
            for warning in job.warnings.iter().skip(shown) {
                self.screen.complain(&format!("warning: {}: {warning}", vm.name));
            }
            vm.job = Some(job.clone());
        }
        let is_stuck = job.phase.starts_with("committed")
            && active.committed_at.get_or_insert_with(Instant::now).elapsed() > COMMIT_TIMEOUT;
        match &*job.state {
            _ if is_stuck => self
                .fail(vm, &format!("{}. Follow it with `yagura job wait {}`", job.phase, job.id)),
            "running" => {
                active.bar.set_length((job.bytes_sent + job.bytes_left).max(1));
                active.bar.set_position(job.bytes_sent);
                active.bar.set_message(format!("{}: {}", vm.name, progress(&job)));
                self.active.push(active);
            }
            _ if !active.is_migration => self.start(active.vm, vm).await?,
            "done" => self.screen.say(&summary(&job)),
            state => self.fail(vm, &job.error.unwrap_or(format!("job {} was {state}", job.id))),
        }
        Ok(())
    }
}
