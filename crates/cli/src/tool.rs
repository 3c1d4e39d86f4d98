//! `yagura tool`.

use std::path::Path;

use anyhow::Result;
use yagura_api::{Coverage, Error, Gap, ListToolsRequest};
use yagura_wire::text::escaped;

use crate::output::{Format, ago, format_duration, table};

/// How many of each tool's most recent gaps the text output shows.
const LATEST_GAPS: usize = 5;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show which VMs each standing tool (a `[[tool]]` in the daemon's config) is attached to, the
    /// gaps in its coverage, and its lost events
    Status,
}

pub async fn run(Command::Status: Command, run_dir: &Path, format: Format) -> Result<()> {
    let answer = yagura_api::connect(run_dir).await?.list_tools(ListToolsRequest {}).await;
    let tools = answer.map_err(Error::from)?.into_inner().tools;
    format.report(&tools, describe(&tools))
}

fn describe(tools: &[Coverage]) -> String {
    let row = |one: &Coverage| {
        let state = if one.covered {
            "covered".into()
        } else {
            format!("NOT COVERED: {}", escaped(one.detail()))
        };
        let gaps = format!("{} ({})", one.total_gaps, format_duration(one.total_gap_ms / 1000));
        let tool = one.tool.clone().unwrap_or("-".into());
        [
            one.vm.clone(),
            tool,
            gaps,
            one.lost_events.to_string(),
            one.dropped_lines.to_string(),
            state,
        ]
    };
    let heading = ["VM", "TOOL", "GAPS", "LOST EVENTS", "DROPPED LINES", "STATE"].map(String::from);
    let mut gaps = vec![["VM", "TOOL", "AGO", "GAP", "CAUSE"].map(String::from)];
    for one in tools {
        for Gap { start_ms, end_ms, why } in &one.gaps[one.gaps.len().saturating_sub(LATEST_GAPS)..]
        {
            let lasted = end_ms.map_or("ongoing".into(), |end| {
                format!("{:.1} s", end.saturating_sub(*start_ms) as f64 / 1e3)
            });
            gaps.push([
                one.vm.clone(),
                one.tool().into(),
                ago(start_ms / 1000),
                lasted,
                escaped(why),
            ]);
        }
    }
    let states = table([heading].into_iter().chain(tools.iter().map(row)));
    if gaps.len() > 1 { format!("{states}\n\n{}", table(gaps)) } else { states }
}
