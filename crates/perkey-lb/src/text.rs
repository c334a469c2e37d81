//! Errors and text from outside, in one line each.

use std::error::Error;
use std::fmt::Display;

/// One printable line, short enough for an event.
pub(crate) fn printable(text: impl Display) -> String {
    perkey_program::text::excerpt(text, 1000)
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
