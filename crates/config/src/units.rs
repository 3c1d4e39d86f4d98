//! Sizes and durations, written with a unit.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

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
