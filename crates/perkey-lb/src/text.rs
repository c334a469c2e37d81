//! Text from outside, made fit for a log, an event or a terminal.

use std::error::Error;
use std::fmt::Display;

const LIMIT: usize = 1000;

/// One line of about a kilobyte at most, with control characters escaped.
pub(crate) fn printable(text: impl Display) -> String {
    let mut line = String::new();
    for c in text.to_string().chars() {
        if line.len() >= LIMIT {
            return line + "...";
        }
        if c.is_control() { line.extend(c.escape_default()) } else { line.push(c) }
    }
    line
}

/// An error and its causes.
pub(crate) fn with_causes(error: &dyn Error) -> String {
    let mut text = error.to_string();
    for cause in
        std::iter::successors(error.source(), |&cause| cause.source()).map(ToString::to_string)
    {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

#[test]
fn control_characters_are_escaped_and_long_text_is_cut() {
    assert_eq!(printable("é\n\x1b[2J"), r"é\n\u{1b}[2J");
    assert!(printable("é".repeat(5000)).len() < 1024);
}
