//! `yagura sched`, `yagura hold` and `yagura release`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow};
use serde_json::json;
use yagura_api::{
    ApplyPolicyRequest, ClearPolicyRequest, Error, HoldRequest, SchedStatus, SchedStatusRequest,
    Scheduled,
};
use yagura_scheduler::Policy;
use yagura_wire::text::printable;

use crate::inspect::format_cpu_time;
use crate::output::{Format, table};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Validate a scheduling policy file. Needs no daemon
    Check {
        /// Policy file: Lua if its name ends in .lua, otherwise TOML
        file: PathBuf,
    },
    /// Apply a scheduling policy, replacing the current one
    Apply {
        /// Policy file: Lua if its name ends in .lua, otherwise TOML
        file: PathBuf,
        /// Evaluate the policy without holding (suspending) any process. `yagura sched status`
        /// shows which would be held
        #[arg(long)]
        dry_run: bool,
    },
    /// Show the current scheduling policy, and the host CPU time used by the guest processes that
    /// it matches
    Status {
        /// List every guest process, not only those that the policy refers to. An [[idle]] rule
        /// refers to all processes
        #[arg(long)]
        all: bool,
    },
    /// Remove the scheduling policy and resume all held processes, including those from `yagura
    /// hold`
    Clear,
}

#[derive(clap::Args)]
pub struct Target {
    /// Name of the VM
    vm: String,
    /// PID in the guest, or a regular expression that matches the whole process name
    process: String,
}

pub async fn run(command: Command, run_dir: &Path, format: Format) -> Result<()> {
    let client = async || yagura_api::connect(run_dir).await;
    match command {
        Command::Check { file } => {
            let policy = Policy::parse(&file, &crate::read_file(&file)?)
                .map_err(|error| anyhow!(printable(&error.to_string())))?;
            let text =
                format!("{} is valid, with a quantum of {:?}", file.display(), policy.quantum());
            format.report(
                &json!({ "path": file, "quantum_us": policy.quantum().as_micros() as u64 }),
                text,
            )
        }
        Command::Apply { file, dry_run } => {
            let request = ApplyPolicyRequest {
                contents: crate::read_file(&file)?,
                path: std::path::absolute(&file)?.display().to_string(),
                dry_run,
            };
            let status =
                client().await?.apply_policy(request).await.map_err(Error::from)?.into_inner();
            format.report(&status, headline(&status))
        }
        Command::Status { all } => {
            let status = client()
                .await?
                .show_policy(SchedStatusRequest { all })
                .await
                .map_err(Error::from)?
                .into_inner();
            format.report(&status, describe(&status))
        }
        Command::Clear => {
            let status = client()
                .await?
                .clear_policy(ClearPolicyRequest {})
                .await
                .map_err(Error::from)?
                .into_inner();
            format.report(&status, headline(&status))
        }
    }
}

pub async fn hold_or_release(
    Target { vm, process }: Target,
    hold: bool,
    run_dir: &Path,
    format: Format,
) -> Result<()> {
    let request = HoldRequest { name: vm, process, release: !hold };
    let changed = yagura_api::connect(run_dir)
        .await?
        .hold(request)
        .await
        .map_err(Error::from)?
        .into_inner()
        .processes;
    let line = |one: &Scheduled| {
        format!(
            "{}: {} {} is {}",
            one.vm,
            one.pid,
            printable(&one.name),
            if hold { "held" } else { "released" }
        )
    };
    format.report(&changed, changed.iter().map(line).collect::<Vec<_>>().join("\n"))
}

fn headline(status: &SchedStatus) -> String {
    let quantum = Duration::from_micros(status.quantum_us);
    match (&status.policy, &status.failure) {
        (Some(policy), _) if status.dry_run => {
            format!("{policy} is applied as a dry run, with a quantum of {quantum:?}")
        }
        (Some(policy), _) => format!("{policy} is applied, with a quantum of {quantum:?}"),
        (None, Some(failure)) => format!("no policy is applied. The last policy failed: {failure}"),
        (None, None) => "no policy is applied".into(),
    }
}

fn describe(status: &SchedStatus) -> String {
    let row = |one: &Scheduled| {
        let state = match (one.by_hand, one.held, status.dry_run) {
            (true, ..) => "held manually",
            (_, true, true) => "would be held",
            (_, true, false) => "held",
            _ => "",
        };
        let pid = if one.pid == 0 { "-".into() } else { one.pid.to_string() };
        [one.vm.clone(), pid, format_cpu_time(one.cpu_ns), printable(&one.name), state.into()]
    };
    let head = ["VM", "PID", "TRUE TIME", "NAME", ""].map(String::from);
    let mut lines = vec![headline(status)];
    lines.extend(
        status.policy.as_ref().map(|_| {
            format!("{} quanta so far, {} of them late", status.quanta, status.late_quanta)
        }),
    );
    lines.extend(status.problems.iter().cloned());
    lines.extend(
        (!status.processes.is_empty())
            .then(|| table([head].into_iter().chain(status.processes.iter().map(row)))),
    );
    lines.join("\n")
}
