//! Command output, as text or JSON.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::Result;
use serde::Serialize;

#[derive(Clone, Copy)]
pub enum Format {
    Text,
    Json,
}

impl Format {
    pub fn report(self, json: &impl Serialize, text: impl Display) -> Result<()> {
        match self {
            Self::Text => writeln!(io::stdout(), "{text}")?,
            Self::Json => writeln!(
                io::stdout(),
                "{}",
                escape_for_terminal(&serde_json::to_string_pretty(json)?)
            )?,
        }
        Ok(())
    }
}

/// Escapes the characters that JSON allows unescaped but that a terminal would interpret. They can
/// occur only inside strings.
pub fn escape_for_terminal(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for c in json.chars() {
        match c != '\n' && yagura_wire::text::is_unsafe(c) {
            true => safe += &format!("\\u{:04x}", u32::from(c)),
            false => safe.push(c),
        }
    }
    safe
}

pub fn format_duration(seconds: u64) -> String {
    match seconds {
        ..120 => format!("{seconds} s"),
        120..7200 => format!("{} min", seconds / 60),
        _ => format!("{} h", seconds / 3600),
    }
}

/// Formats the time elapsed since a Unix timestamp in seconds.
pub fn ago(time: u64) -> String {
    format_duration(
        std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().saturating_sub(time),
    )
}

/// Formats rows with aligned columns.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells: String =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        cells.trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}
