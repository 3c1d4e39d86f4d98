//! Parsing TOML files that people edit, with helpful errors.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A mistake in a file.
#[derive(Debug, thiserror::Error)]
#[error("{file}{}: {problem}", line.map(|line| format!(", line {line}")).unwrap_or_default())]
pub struct FileError {
    pub file: String,
    pub line: Option<usize>,
    pub problem: String,
}

impl FileError {
    /// An error at an offset that the TOML parser has reported for these `bytes`.
    pub fn at(file: &str, bytes: &[u8], offset: usize, problem: String) -> Self {
        let before = bytes.strip_prefix(BOM).unwrap_or(bytes).iter().take(offset);
        Self {
            file: file.into(),
            line: Some(1 + before.filter(|&&byte| byte == b'\n').count()),
            problem,
        }
    }
}

const BOM: &[u8] = "\u{feff}".as_bytes();

/// The text of a file, with or without a byte-order mark.
pub fn text<'a>(file: &str, bytes: &'a [u8]) -> Result<&'a str, FileError> {
    str::from_utf8(bytes.strip_prefix(BOM).unwrap_or(bytes)).map_err(|e| {
        FileError::at(
            file,
            bytes,
            e.valid_up_to(),
            "the file is not valid UTF-8. Save it as UTF-8".into(),
        )
    })
}

pub fn parse<T: DeserializeOwned>(file: &str, bytes: &[u8]) -> Result<T, FileError> {
    let text = text(file, bytes)?;
    toml::from_str(text).map_err(|e| {
        // A key that is missing from the top has no line of its own.
        match e.span().filter(|span| span.start > 0 || !e.message().starts_with("missing")) {
            Some(span) => {
                let problem = describe_lookalike(text, span.start)
                    .unwrap_or_else(|| add_suggestion(e.message()));
                FileError::at(file, bytes, span.start, problem)
            }
            None => FileError { file: file.into(), line: None, problem: e.message().into() },
        }
    })
}

/// Names a look-alike character from a web page or word processor, if one has broken the line at `offset`.
fn describe_lookalike(text: &str, offset: usize) -> Option<String> {
    let start = text.get(..offset)?.rfind('\n').map_or(0, |end| end + 1);
    let line = text[start..].lines().next()?;
    let remedy = |found: char| match found {
        '\u{a0}' | '\u{202f}' => Some("a non-breaking space. Type an ordinary space in its place"),
        '\u{200b}'..='\u{200d}' | '\u{2060}' | '\u{feff}' => {
            Some("an invisible character. Delete it")
        }
        '‘' | '’' | '“' | '”' => Some("a typographic quotation mark. Type \" in its place"),
        _ if found.is_whitespace() && !found.is_ascii() => {
            Some("a special kind of space. Type an ordinary one in its place")
        }
        _ => None,
    };
    // In a string or a comment, it is not the cause.
    let mut quote = None;
    let (column, found, what) = (1..).zip(line.chars()).find_map(|(column, found)| {
        match (quote, found) {
            (None, '"' | '\'' | '#') => quote = Some(found),
            (Some(open @ ('"' | '\'')), _) if open == found => quote = None,
            _ => {}
        }
        Some((column, u32::from(found), remedy(found).filter(|_| quote.is_none())?))
    })?;
    Some(format!("column {column} has U+{found:04X}, {what}"))
}

/// Adds the closest match to serde's error for an unknown key or value, which lists all valid ones.
fn add_suggestion(message: &str) -> String {
    let nearest = || {
        let (what, known) = message.strip_prefix("unknown ")?.rsplit_once(", expected ")?;
        let given = what.split('`').nth(1)?.to_lowercase();
        let similarity = |word: &&str| (1e6 * strsim::jaro_winkler(&given, word)) as u32;
        let nearest = known.split('`').skip(1).step_by(2).max_by_key(similarity)?;
        Some(format!("unknown {what}. The nearest is `{nearest}`; expected {known}"))
    };
    nearest().unwrap_or_else(|| message.into())
}

/// A number with a unit, such as `1.5 s`, in the smallest of `units`.
fn quantity(text: &str, units: &[(&[&str], u64)]) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic())?);
    let (_, scale) = units.iter().find(|(names, _)| names.contains(&unit))?;
    let value = number.trim_end().parse::<f64>().ok()? * *scale as f64;
    (0.0..9e15).contains(&value).then_some(value.round() as u64)
}

fn deserialize_quantity<'de, D: Deserializer<'de>>(
    from: D,
    units: &[(&[&str], u64)],
    wanted: &str,
) -> Result<u64, D::Error> {
    let value = toml::Value::deserialize(from)?;
    let parsed = value.as_str().and_then(|text| quantity(text, units));
    parsed.ok_or_else(|| de::Error::custom(format!("{value} is not {wanted}")))
}

/// A number of bytes. Units are powers of 1,024 however they are spelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

const EXPECTED_SIZE: &str = r#"a size with a unit, such as "512MiB" or "2G""#;
const SIZE_UNITS: &[(&[&str], u64)] = &[
    (&["B", "b"], 1),
    (&["KiB", "k", "kb", "kib"], 1 << 10),
    (&["MiB", "m", "mb", "mib"], 1 << 20),
    (&["GiB", "g", "gb", "gib"], 1 << 30),
    (&["TiB", "t", "tb", "tib"], 1 << 40),
];

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        deserialize_quantity(from, SIZE_UNITS, EXPECTED_SIZE).map(Self)
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        quantity(text, SIZE_UNITS).map(Self).ok_or(format!("the value is not {EXPECTED_SIZE}"))
    }
}

impl Serialize for Size {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&format_args!("{}B", self.0))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (names, scale) =
            SIZE_UNITS.iter().rfind(|(_, scale)| *scale <= self.0).unwrap_or(&SIZE_UNITS[0]);
        write!(f, "{} {}", (self.0 as f64 / *scale as f64 * 10.0).round() / 10.0, names[0])
    }
}

/// A length of time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimeSpan(pub Duration);

const EXPECTED_DURATION: &str = r#"a time with a unit, such as "10s""#;
const DURATION_UNITS: &[(&[&str], u64)] = &[
    (&["us"], 1),
    (&["ms"], 1000),
    (&["s", "sec"], 1_000_000),
    (&["m", "min"], 60_000_000),
    (&["h"], 3_600_000_000),
];

impl<'de> Deserialize<'de> for TimeSpan {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        deserialize_quantity(from, DURATION_UNITS, EXPECTED_DURATION)
            .map(Duration::from_micros)
            .map(Self)
    }
}

impl FromStr for TimeSpan {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        quantity(text, DURATION_UNITS)
            .map(Duration::from_micros)
            .map(Self)
            .ok_or(format!("the value is not {EXPECTED_DURATION}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_key_is_reported_with_its_line_and_a_suggestion() {
        let text = "\u{feff}memory = '2 gb'\r\n\r\n[[disk]]\r\nreadonly = true\r\n";
        let error =
            parse::<crate::spec::VmSpec>("web.toml", text.as_bytes()).unwrap_err().to_string();
        let start = "web.toml, line 4: unknown field `readonly`. The nearest is `read_only`;";
        assert!(error.starts_with(start), "{error}");
    }

    #[test]
    fn a_lookalike_character_is_reported() {
        for (line, cause) in [
            ("cpus\u{a0}= 2", "line 2: column 5 has U+00A0, a non-breaking space"),
            ("cpu = 'max'\u{3000}", "line 2: column 12 has U+3000"),
            ("\u{200b}cpus = 2", "line 2: column 1 has U+200B, an invisible character"),
            ("cpu = “max”", "line 2: column 7 has U+201C, a typographic quotation mark"),
            ("cups = '\u{a0}' # “", "line 2: unknown field `cups`"),
        ] {
            let text = format!("memory = '2G'\n{line}\n");
            let error = parse::<crate::spec::VmSpec>("web.toml", text.as_bytes()).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }

    #[test]
    fn sizes_are_read_however_they_are_spelled() {
        for text in ["2G", "2GiB", " 2 gb ", "2048M", "0.001953125T"] {
            assert_eq!(quantity(text, SIZE_UNITS), Some(2 << 30), "{text}");
        }
        for text in ["2", "G", "-1G", "2 bananas", "1,5G", "1e99G"] {
            assert_eq!(quantity(text, SIZE_UNITS), None, "{text}");
        }
        assert_eq!(Size(1536 << 20).to_string(), "1.5 GiB");
    }
}
