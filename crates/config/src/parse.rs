//! Parses TOML files that people edit, with helpful errors.

use serde::de::DeserializeOwned;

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

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;
    use crate::Size;

    #[derive(Debug, Deserialize)]
    #[serde(deny_unknown_fields)]
    #[expect(dead_code, reason = "only the errors are read")]
    struct Machine {
        memory: Size,
        cpus: Option<u32>,
        cpu: Option<String>,
        disk: Option<Vec<Disk>>,
    }

    #[derive(Debug, Deserialize)]
    #[serde(deny_unknown_fields)]
    #[expect(dead_code, reason = "only the errors are read")]
    struct Disk {
        file: Option<String>,
        format: Option<String>,
        read_only: Option<bool>,
    }

    #[test]
    fn an_unknown_key_is_reported_with_its_line_and_a_suggestion() {
        let text = "\u{feff}memory = '2 gb'\r\n\r\n[[disk]]\r\nreadonly = true\r\n";
        let error = parse::<Machine>("web.toml", text.as_bytes()).unwrap_err().to_string();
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
            let error = parse::<Machine>("web.toml", text.as_bytes()).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}
