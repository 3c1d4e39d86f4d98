//! `yagura watch`.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use clap::builder::PossibleValuesParser;
use yagura_api::{DrillWatchRequest, Error, Finding, StartWatchRequest, Watch, WatchRequest};
use yagura_config::{Size, TimeSpan};
use yagura_watchdog::{Isolation, Response};
use yagura_wire::text::escaped;

use crate::output::{Format, ago, table};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Record a guest kernel's current state as the baseline, and check the kernel against it
    /// periodically
    Start(Start),
    /// Show the state of a VM's kernel watch, and the anomalies that it has found
    Status {
        /// Name of the watched VM
        vm: String,
    },
    /// Stop watching a guest's kernel, and discard the baseline and the findings
    Stop {
        /// Name of the watched VM
        vm: String,
    },
    /// Inject a fault into the process that checks a guest's kernel, to verify that its isolation
    /// works
    Drill {
        /// Name of the watched VM
        vm: String,
        /// Fault to inject: crash, loop forever, or try to write to guest RAM
        #[arg(value_parser = ["crash", "spin", "write"])]
        drill: String,
    },
}

#[derive(clap::Args)]
pub struct Start {
    /// Name of the VM to watch
    vm: String,
    /// Response to an anomaly: only report it, repair it where possible, or repair where possible
    /// and otherwise reboot the guest [default: report]
    #[arg(long, value_name = "RESPONSE", value_parser = PossibleValuesParser::new(Response::NAMES))]
    on_anomaly: Option<String>,
    /// Where to run the checks: in a thread of the daemon, a sandboxed process, or a KVM micro-VM
    /// [default: process]
    #[arg(long, value_name = "LEVEL", value_parser = PossibleValuesParser::new(Isolation::NAMES))]
    isolation: Option<String>,
    /// Interval between checks of the guest's kernel [default: 1s]
    #[arg(long, value_name = "TIME")]
    period: Option<TimeSpan>,
    /// How long the guest's clock or a vCPU may make no progress before that counts as an anomaly
    /// [default: 20s]
    #[arg(long, value_name = "TIME")]
    stall: Option<TimeSpan>,
    /// CPU limit for the checks, as a percentage of one host core. Checks run less often if they
    /// would exceed it [default: 5%]
    #[arg(long, value_name = "N%", value_parser = |text: &str| text.trim_end_matches('%').parse::<u32>())]
    budget: Option<u32>,
    /// Maximum number of reboots per hour under --on-anomaly reboot [default: 3]
    #[arg(long, value_name = "N")]
    max_reboots: Option<u32>,
}

pub async fn run(command: Command, run_dir: &Path, format: Format) -> Result<()> {
    let mut client = yagura_api::connect(run_dir).await?;
    let millis = |TimeSpan(time)| u32::try_from(time.as_millis()).unwrap_or(u32::MAX);
    let answer = match command {
        Command::Start(Start { vm, on_anomaly, isolation, period, stall, budget, max_reboots }) => {
            let (period_ms, stall_ms) = (period.map(millis), stall.map(millis));
            let request = StartWatchRequest {
                name: vm,
                on_anomaly,
                isolation,
                period_ms,
                stall_ms,
                budget_percent: budget,
                max_reboots,
            };
            client.start_watch(request).await
        }
        Command::Status { vm } => client.show_watch(WatchRequest { name: vm }).await,
        Command::Stop { vm } => client.stop_watch(WatchRequest { name: vm }).await,
        Command::Drill { vm, drill } => {
            client.drill_watch(DrillWatchRequest { name: vm, drill }).await
        }
    };
    let watch = answer.map_err(Error::from)?.into_inner();
    format.report(&watch, describe(&watch))
}

fn describe(watch: &Watch) -> String {
    let Watch { vm, on_anomaly, isolation, passes, restarts, .. } = watch;
    let period = Duration::from_millis(watch.period_ms.into());
    let how = format!("every {period:?}, isolation {isolation}, on anomaly {on_anomaly}");
    let mut lines = vec![match &*watch.state {
        "off" => format!("{vm}: not watched"),
        "waiting" => format!(
            "{vm}: waiting ({how}): {}\nThe watch is on, and keeps trying by itself.",
            escaped(watch.detail())
        ),
        _ => format!("{vm}: watching {} ({how})", Size(watch.guarded_bytes)),
    }];
    if *passes > 0 && watch.state != "off" {
        let priority = if watch.has_priority {
            ""
        } else {
            "; the daemon may not raise the monitor's priority, so a busy guest can slow the checks"
        };
        lines.push(format!(
            "passes: {passes}, the last in {:.1} ms{priority}",
            watch.last_pass_us as f64 / 1e3
        ));
    }
    lines.extend(
        watch
            .last_failure
            .iter()
            .map(|how| format!("restarts: {restarts}, the last because {}", escaped(how))),
    );
    let row = |Finding { check, detail, action, time }: &Finding| {
        [ago(*time), escaped(check), escaped(action), escaped(detail)]
    };
    match watch.total_findings.saturating_sub(watch.findings.len() as u64) {
        _ if watch.findings.is_empty() => {
            lines.extend((watch.state != "off").then(|| "no findings".into()))
        }
        older => {
            lines.extend(
                (older > 0).then(|| format!("{older} older findings are only in the daemon's log")),
            );
            let heading = ["AGO", "CHECK", "ACTION", "DETAIL"].map(String::from);
            lines.push(table([heading].into_iter().chain(watch.findings.iter().map(row))));
        }
    }
    lines.join("\n")
}
