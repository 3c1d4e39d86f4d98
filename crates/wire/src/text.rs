//! Text from a guest, made harmless for a terminal or a log.

/// Whether a character can move the cursor, start an escape sequence or reorder a line.
pub fn is_unsafe(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// One line, with unsafe characters escaped.
pub fn escaped(text: &str) -> String {
    let mut line = String::new();
    for c in text.chars() {
        if is_unsafe(c) {
            line.extend(c.escape_default());
        } else {
            line.push(c);
        }
    }
    line
}

/// Like [`escaped`], and cut to a bounded length.
pub fn printable(text: &str) -> String {
    const MAX_LEN: usize = 400;
    escaped(&text[..text.floor_char_boundary(MAX_LEN)])
}

/// An error's message with the name of its VM, once in front and in each command or path that the
/// message suggests. The crates that word those messages do not know the name, and write `VM`.
pub fn about_vm(vm: &str, error: impl std::fmt::Display) -> String {
    let (message, prefix) = (error.to_string(), format!("{vm}: "));
    let message = message.strip_prefix(&prefix).unwrap_or(&message);
    let named = [" VM`", " VM --force`", "/VM/", "/VM.log"]
        .iter()
        .fold(message.to_owned(), |text, &place| text.replace(place, &place.replace("VM", vm)));
    format!("{prefix}{named}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped_and_long_text_is_truncated() {
        assert_eq!(printable("櫓\x1b[2J\n\u{202e}"), "櫓\\u{1b}[2J\\n\\u{202e}");
        assert_eq!(printable(&"x".repeat(9000)).len(), 400);
    }

    #[test]
    fn a_vm_is_named_once_in_front_and_in_suggested_commands() {
        let message = about_vm("web", "web: the VM is stalled. See `yagura doctor VM`");
        assert_eq!(message, "web: the VM is stalled. See `yagura doctor web`");
    }
}
