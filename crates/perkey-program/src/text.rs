//! Text from outside, made fit for a log or a terminal.

use std::fmt::Display;

/// Whether a terminal could take `c` for a command, or hide or reorder text because of it.
pub fn is_unprintable(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// One line, with whatever [is unprintable](is_unprintable) escaped.
pub fn printable(text: impl Display) -> String {
    excerpt(text, usize::MAX)
}

/// The same, ending in `...` if it would go on beyond `limit` bytes.
pub fn excerpt(text: impl Display, limit: usize) -> String {
    let mut line = String::new();
    for c in text.to_string().chars() {
        if line.len() >= limit {
            return line + "...";
        }
        if is_unprintable(c) { line.extend(c.escape_default()) } else { line.push(c) }
    }
    line
}

#[test]
fn unprintable_characters_are_escaped_and_long_text_is_cut() {
    assert_eq!(printable("é\n\x1b[2J\u{202e}"), r"é\n\u{1b}[2J\u{202e}");
    assert_eq!([excerpt("ééé", 3), excerpt("abc", 3)], ["éé...", "abc"]);
}
