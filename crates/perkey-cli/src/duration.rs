//! The durations and periods of the command line.

use std::time::Duration;

use perkey_claim::Period;
pub(crate) use perkey_program::duration::parse;

pub(crate) fn nonzero(text: &str) -> Result<Duration, String> {
    match parse(text)? {
        Duration::ZERO => {
            Err("it must be more than zero; leave the option out for no limit".into())
        }
        duration => Ok(duration),
    }
}

pub(crate) fn period(text: &str) -> Result<Period, String> {
    Ok(match text.trim().to_lowercase().as_str() {
        "minute" => Period::Minute,
        "hour" => Period::Hour,
        "day" => Period::Day,
        "week" => Period::Week,
        "month" => Period::Month,
        other => Period::Every(
            parse(other)
                .map_err(|why| format!("write minute, hour, day, week or month; else {why}"))?,
        ),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn periods_are_names_or_durations() {
        assert_eq!(period(" Day"), Ok(Period::Day));
        assert_eq!(period("6h"), Ok(Period::Every(Duration::from_secs(21_600))));
        assert!(period("fortnight").is_err());
    }
}
