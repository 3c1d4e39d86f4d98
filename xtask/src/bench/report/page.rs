//! The report: one file that needs no script and no network.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::super::papers::{ExperimentInfo, PAPERS};
use super::super::results::{PaperResult, Row};
use super::{EMULATION_CAVEAT, QUICK_CAVEAT, Record, digits, plot};

pub fn render(records: &[Record]) -> String {
    let rows: Vec<_> = records.iter().flat_map(|record| &record.rows).collect();
    let judged = rows.iter().filter(|row| row.met.is_some()).count();
    let missed: Vec<_> = rows.iter().filter(|row| row.met == Some(false)).collect();
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width";
                title { "Yagura's benchmarks" }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { "Yagura's benchmarks" }
                p {
                    "Each figure is a median, with its minimum and maximum, beside a baseline that was measured in alternating rounds. "
                    "A paper's number is from its prose or its tables, and never read off a plot. "
                    "If it is a ratio or a difference, its bar is drawn from our baseline."
                }
                @if rows.iter().any(|row| row.emulation_biased) { p { "* " (EMULATION_CAVEAT) } }
                (runs(records))
                h2 { "Targets: " (judged - missed.len()) " of " (judged) " are met" }
                @if records.iter().any(|record| record.command.contains("--quick")) { p { (QUICK_CAVEAT) } }
                ul { @for row in missed {
                    li { (row.title()) ": " (digits(row.ours)) " " (row.unit) ", or " (row.ratio_text()) " of the baseline; " (row.verdict()) }
                } }
                @for paper in PAPERS {
                    h2 { (paper.name) }
                    p lang="ja" { (paper.title) }
                    @for about in paper.experiments { (experiment(about, &rows)) }
                    @if !paper.left_out.is_empty() {
                        h3 { "Not repeated" }
                        dl { @for (what, why) in paper.left_out { dt { (what) } dd { (why) } } }
                    }
                }
            }
        }
    };
    page.into_string()
}

fn runs(records: &[Record]) -> Markup {
    html! {
        table {
            tr { th { "Run" } th { "Machine" } th { "Guests" } th { "Took" } }
            @for record in records {
                tr {
                    td { code { (record.command) } }
                    td { (record.machine) }
                    td { @if let Some(row) = record.rows.first() { (row.accel) } }
                    td.missed[record.failed] { (record.seconds) " s" @if record.failed { ", failed before finishing" } }
                }
            }
        }
    }
}

fn experiment(about: &ExperimentInfo, rows: &[&Row]) -> Markup {
    let rows: Vec<_> =
        rows.iter().copied().filter(|row| row.experiment == about.experiment).collect();
    html! {
        h3 { (about.title) " " small { (about.place) } }
        p { (about.method) }
        @if rows.is_empty() { p.missed { "Not run." } } @else {
            @for plot in plot::curves(&rows) { (PreEscaped(plot)) }
            table.rows {
                tr {
                    th {} th {}
                    th.paper { "Paper" } th.baseline { "Baseline" } th.ours { "Ours" }
                    th { "Ratio" } th { "Added" } th.target { "Target" }
                }
                @for row in rows { (line(row)) }
            }
        }
    }
}

fn line(row: &Row) -> Markup {
    let figure =
        |value, range| html! { (digits(value)) " " (row.unit) br; small { (Row::spread(range)) } };
    html! {
        tr.biased[row.emulation_biased] {
            td { (row.title()) br; small { "n = " (row.rounds) } }
            td { (bars(row)) }
            td { (row.paper_text()) }
            td { (figure(row.baseline, row.baseline_range)) }
            td { (figure(row.ours, row.range)) }
            td { (row.ratio_text()) }
            td {
                (digits(row.added)) " " (row.unit)
                @if let Some(time) = row.proxy_cpu { br; small { "proxy's CPU: " (digits(time)) } }
            }
            td.missed[row.met == Some(false)] { (row.verdict()) }
        }
    }
}

fn bars(row: &Row) -> Markup {
    let paper = row.paper.as_ref().map(|paper| match paper.stated {
        PaperResult::Ratio(ratio) => ratio * row.baseline,
        PaperResult::Added(added) => row.baseline + added,
        PaperResult::Value(value) => value,
    });
    let is_ratio = row.target_of.as_deref() == Some("ratio");
    let target = row.target.map(|target| if is_ratio { target * row.baseline } else { target });
    let bars = [
        ("paper", paper),
        ("baseline", Some(row.baseline)),
        ("ours", Some(row.ours)),
        ("target", target),
    ];
    let most = bars.iter().filter_map(|bar| bar.1).fold(f64::MIN_POSITIVE, f64::max);
    html! {
        @for (kind, value) in bars {
            @if let Some(value) = value {
                div class={ "bar " (kind) } title=(kind) style=(format!("width:{:.1}%", 100.0 * value.max(0.0) / most)) {}
            }
        }
    }
}
