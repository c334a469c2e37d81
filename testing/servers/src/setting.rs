//! The size and seed of a test, which a longer run can change.

use std::str::FromStr;

/// The value of the variable `PERKEY_TEST_{name}`, or else `default`.
pub fn setting<T: FromStr>(name: &str, default: T) -> T {
    let name = format!("PERKEY_TEST_{name}");
    let Ok(text) = std::env::var(&name) else { return default };
    text.parse().unwrap_or_else(|_| panic!("{name} must be a number, not {text:?}"))
}
