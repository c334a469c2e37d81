//! Text from outside, made fit for a log or an event.

use std::fmt::Display;

/// One printable line, short enough for an event.
pub(crate) fn printable(text: impl Display) -> String {
    perkey_program::text::excerpt(text, 1000)
}
