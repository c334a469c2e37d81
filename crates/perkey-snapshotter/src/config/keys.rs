//! The keys of a TOML file, to be taken one by one. Whatever is left over is unknown.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use toml::{Table, Value};

/// Keeps every deadline within the range of the clock.
const LONGEST_DURATION: Duration = Duration::from_secs(10 * 365 * 86_400);

/// Maps each dotted key in lower case to its spelling in the file and its value.
pub(super) struct Keys(BTreeMap<String, (String, Value)>);

impl Keys {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let table = text.parse::<Table>().map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            let line = before.matches('\n').count();
            // Only the key is quoted, since the value may hold a password.
            let key = text.lines().nth(line).and_then(|line| line.split_once('='));
            let key = key.map(|(key, _)| format!(" ({})", key.trim())).unwrap_or_default();
            anyhow!("line {}{key} is not valid TOML: {}", line + 1, error.message())
        })?;
        let mut keys = Self(BTreeMap::new());
        keys.add("", table)?;
        Ok(keys)
    }

    fn add(&mut self, prefix: &str, table: Table) -> Result<()> {
        for (name, value) in table {
            let key = format!("{prefix}{name}");
            if let Value::Table(table) = value {
                self.add(&format!("{key}."), table)?;
            } else if let Some((other, _)) = self.0.insert(key.to_lowercase(), (key.clone(), value))
            {
                bail!("{other} and {key} are the same key; remove one");
            }
        }
        Ok(())
    }

    /// Takes a key, and names it if `read` refuses its value.
    pub(super) fn take<T>(
        &mut self,
        key: &str,
        read: impl FnOnce(&Value) -> Result<T>,
    ) -> Result<Option<T>> {
        self.0
            .remove(&key.to_lowercase())
            .map(|(spelt, value)| read(&value).context(spelt))
            .transpose()
    }

    pub(super) fn into_unknown(self) -> impl Iterator<Item = String> {
        self.0.into_values().map(|(spelt, _)| spelt)
    }
}

pub(super) fn text(value: &Value) -> Result<String> {
    let text = value
        .as_str()
        .with_context(|| format!("expected text in quotes, found {}", value.type_str()))?;
    Ok(text.trim().to_owned())
}

pub(super) fn switch(value: &Value) -> Result<bool> {
    value.as_bool().context("expected true or false, without quotes")
}

pub(super) fn port(value: &Value) -> Result<u16> {
    let number = value.as_integer().or_else(|| value.as_str()?.trim().parse().ok());
    number
        .and_then(|number| number.try_into().ok())
        .context("expected a port number from 0 to 65535")
}

pub(super) fn duration(value: &Value) -> Result<Duration> {
    const EXPECTED: &str =
        "expected a duration with a unit, in quotes, such as \"100ms\" or \"1m30s\"";
    // In capitals, "5M" would be five months. Go also takes a Greek mu, a plus, and no leading zero.
    let written =
        value.as_str().context(EXPECTED)?.trim().to_lowercase().replace('\u{3bc}', "\u{b5}");
    let unsigned = written.strip_prefix('+').unwrap_or(&written);
    let padded =
        if unsigned.starts_with('.') { format!("0{unsigned}") } else { unsigned.to_owned() };
    let duration =
        humantime::parse_duration(&padded).map_err(|_| anyhow!("{EXPECTED}; found {written:?}"))?;
    ensure!(
        !duration.is_zero() && duration <= LONGEST_DURATION,
        "it must be more than zero and at most 10 years"
    );
    Ok(duration)
}
