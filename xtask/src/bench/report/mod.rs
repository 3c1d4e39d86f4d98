//! The latest run of each benchmark, as text and as one page.

mod page;
mod plot;

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, thread};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::measurements::bytes_in;
use super::results::{PaperResult, Row};

pub const DIR: &str = "target/bench";
pub const QUICK_CAVEAT: &str = "A quick run uses smaller workloads than the targets specify, so its verdicts are not conclusive.";
const EMULATION_CAVEAT: &str = "The guest is emulated. Emulation slows the guest but not the host, so this ratio looks better than it is. \
    Compare the time added instead, or the row for the same work on the host.";

#[derive(Serialize, Deserialize)]
pub struct Record {
    pub name: String,
    pub command: String,
    pub machine: String,
    pub seconds: u64,
    /// If set, `rows` has only the rows from before the failure.
    pub failed: bool,
    pub rows: Vec<Row>,
}

fn file(name: &str) -> PathBuf {
    Path::new(DIR).join(name).with_extension("json")
}

impl Record {
    pub fn save(&self) -> Result<()> {
        Ok(fs::write(file(&self.name), serde_json::to_vec_pretty(self)?)?)
    }
}

pub fn write(names: &[&str]) -> Result<PathBuf> {
    let load = |name: &&str| serde_json::from_slice(&fs::read(file(name)).ok()?).ok();
    let (records, path): (Vec<_>, _) =
        (names.iter().filter_map(load).collect(), Path::new(DIR).join("report.html"));
    fs::write(&path, page::render(&records))?;
    Ok(path)
}

/// `path` is the PATH on which QEMU is found.
pub fn machine(path: &str) -> String {
    let cpus = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let qemu = Command::new("qemu-system-x86_64").env("PATH", path).arg("--version").output();
    let qemu = qemu.map(|output| String::from_utf8_lossy(&output.stdout).into_owned());
    format!(
        "{} cores of {}, {:.0} GiB, Linux {}, QEMU {}",
        thread::available_parallelism().map_or(1, usize::from),
        model.map_or("an unknown CPU", |(_, model)| model),
        bytes_in("/proc/meminfo", "MemTotal:") / f64::from(1 << 30),
        rustix::system::uname().release().to_string_lossy(),
        qemu.unwrap_or_default().split(' ').nth(3).unwrap_or("unknown"),
    )
}

/// Formats to three significant digits, but never rounds the integer part.
fn digits(value: f64) -> String {
    let places = if value == 0.0 { 0.0 } else { 2.0 - value.abs().log10().floor() };
    format!("{value:.*}", places.clamp(0.0, 5.0) as usize)
}

impl Row {
    fn spread([least, most]: [f64; 2]) -> String {
        if least == most { String::new() } else { format!("({}-{})", digits(least), digits(most)) }
    }

    fn title(&self) -> String {
        format!("{}{}", self.name, if self.derived { " (derived)" } else { "" })
    }

    fn ratio_text(&self) -> String {
        self.ratio.map_or("-".into(), digits) + if self.emulation_biased { "*" } else { "" }
    }

    fn paper_text(&self) -> String {
        let (Some(paper), unit) = (&self.paper, &self.unit) else { return "not stated".into() };
        let number = match paper.stated {
            PaperResult::Ratio(ratio) => format!("{}x", digits(ratio)),
            PaperResult::Added(added) => {
                format!("{added:+} {}", if unit == "%" { "points" } else { unit })
            }
            PaperResult::Value(value) => format!("{} {unit}", digits(value)),
        };
        format!("{number} (§{})", paper.section)
    }

    fn verdict(&self) -> String {
        let verdict = if self.met == Some(true) { "met" } else { "MISSED" };
        self.wanted.as_ref().map_or(String::new(), |wanted| format!("{wanted}: {verdict}"))
    }
}

pub fn table(record: &Record) -> String {
    let mut text = String::new();
    let mut line = |[
        name,
        unit,
        ours,
        spread,
        baseline,
        baseline_spread,
        ratio,
        added,
        paper,
        target,
    ]: [&str; 10]| {
        let line = format!(
            "{name:60} {unit:>4} {ours:>7} {spread:15} {baseline:>8} {baseline_spread:15} {ratio:>7} {added:>8}  {paper:20} {target}"
        );
        let _ = writeln!(text, "{}", line.trim_end());
    };
    let title = format!("{}, in {} s", record.name, record.seconds);
    line([&title, "", "ours", "", "baseline", "", "ratio", "added", "paper", "target"]);
    for row in &record.rows {
        line([
            &row.title(),
            &row.unit,
            &digits(row.ours),
            &Row::spread(row.range),
            &digits(row.baseline),
            &Row::spread(row.baseline_range),
            &row.ratio_text(),
            &digits(row.added),
            &row.paper_text(),
            &row.verdict(),
        ]);
    }
    if record.rows.iter().any(|row| row.emulation_biased) {
        let _ = writeln!(text, "* {EMULATION_CAVEAT}");
    }
    text
}

#[cfg(test)]
mod tests {
    use super::super::papers::Experiment;
    use super::super::results::{MILLIS, Results, Sample, Target};
    use super::*;

    #[test]
    fn a_saved_run_shows_the_papers_number_or_says_that_there_is_none() {
        let (mut results, samples) = (Results::default(), [Sample::new(0.003, 0.002)]);
        let row = results
            .begin(Experiment::Lookups)
            .add("<b>one", MILLIS, &samples)
            .mark_emulation_bias();
        row.paper("5.3", PaperResult::Ratio(19.0))
            .target(Target::RatioAtMost(1.2))
            .at("curve", "VMs", 1);
        results.add("two", MILLIS, &[Sample::new(0.0, 0.0)]).mark_derived().at("curve", "VMs", 2);
        let [name, command, machine] = ["bpf", "its command", "its machine"].map(String::from);
        let record =
            Record { name, command, machine, seconds: 1, failed: true, rows: results.take() };
        let record = serde_json::from_value(serde_json::to_value(record).unwrap()).unwrap();

        let (text, page) = (table(&record), page::render(&[record]));
        for part in [
            "19.0x (§5.3)",
            "not stated",
            "1.50*",
            "two (derived)",
            "at most 1.2x: MISSED",
            EMULATION_CAVEAT,
        ] {
            assert!(text.contains(part) && page.contains(part), "{part}\n{text}\n{page}");
        }
        for part in [
            "&lt;b&gt;one",
            "<polyline",
            "failed before finishing",
            "its machine",
            "Not run",
            "Windows",
        ] {
            assert!(page.contains(part), "{part}\n{page}");
        }
    }
}
