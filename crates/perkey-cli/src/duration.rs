//! Durations and periods as people type them.

use std::time::Duration;

use jiff::{Span, SpanRelativeTo};
use perkey_claim::Period;

/// Keeps every deadline within the range of the clocks.
const LONGEST: Duration = Duration::from_secs(100 * 365 * 86_400);

pub(crate) fn parse(text: &str) -> Result<Duration, String> {
    let mut text = text.trim().to_lowercase();
    // "1,500" is one and a half to some people and fifteen hundred to others.
    if text
        .as_bytes()
        .windows(3)
        .any(|w| w[0].is_ascii_digit() && w[1] == b',' && w[2].is_ascii_digit())
    {
        return Err("a comma in a number is ambiguous; write 1.5 or 1500".into());
    }
    if text.starts_with('.') {
        text.insert(0, '0');
    }
    if text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') {
        text.push('s');
    }
    let span: Span = text
        .parse()
        .map_err(|_| "write seconds, or a duration such as 1.5s, 500ms, 2 min, 1h30m or 7d")?;
    let signed = span
        .to_duration(SpanRelativeTo::days_are_24_hours())
        .map_err(|_| "months and years vary in length; write it in days")?;
    let duration = Duration::try_from(signed).map_err(|_| "it must not be negative")?;
    if duration > LONGEST { Err("it must be at most 100 years".into()) } else { Ok(duration) }
}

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
    fn durations_are_read_as_people_type_them() {
        for (millis, spellings) in [
            (30_000, &["30", "30s", "30 s", " 30 seconds\r\n", "30S", "0.5m"][..]),
            (1_500, &["1.5", "1.5s", "1500ms", "1s 500ms"]),
            (5_400_000, &["1h30m", "1h 30m", "1.5h", "1 hour, 30 minutes", "90min", "5400"]),
            (120_000, &["2 min", "2m", "2 Minutes"]),
            (604_800_000, &["7d", "1 week"]),
            (500, &[".5", ".5s"]),
            (0, &["0", "0s"]),
        ] {
            for text in spellings {
                assert_eq!(parse(text), Ok(Duration::from_millis(millis)), "{text:?}");
            }
        }
    }

    #[test]
    fn unclear_durations_are_refused() {
        let texts =
            ["", "s", ".", "-1", "-1s", "5s ago", "1,500ms", "1h30", "1 month", "1e3", "1:30"];
        for text in texts.into_iter().chain(["99999999999999999999", "9999999999s"]) {
            assert!(parse(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn periods_are_names_or_durations() {
        assert_eq!(period(" Day"), Ok(Period::Day));
        assert_eq!(period("6h"), Ok(Period::Every(Duration::from_secs(21_600))));
        assert!(period("fortnight").is_err());
    }
}
