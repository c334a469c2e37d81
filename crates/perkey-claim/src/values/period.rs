use std::time::Duration;

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, ToSpan, Zoned};
use serde::{Deserialize, Serialize};

use crate::Error;

/// How often work is due. See [`Once::per`](crate::Once::per).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Period {
    /// Each minute of the caller's clock.
    Minute,
    /// Each hour, in the caller's time zone.
    Hour,
    /// Each calendar day in the caller's time zone, however long daylight saving makes it.
    Day,
    /// Each week from Monday, in the caller's time zone.
    Week,
    /// Each calendar month, in the caller's time zone.
    Month,
    /// Each stretch of this length, counted from the Unix epoch.
    Every(Duration),
}

/// One period, from `start` up to but not including `end`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Window {
    pub(crate) start: Timestamp,
    pub(crate) end: Timestamp,
}

impl Period {
    /// The period that `now` is in.
    pub(crate) fn window(self, now: Timestamp) -> Result<Window, Error> {
        let zone = match self {
            Self::Every(Duration::ZERO) => {
                return Err(Error::invalid("the period is zero; give a longer one"));
            }
            Self::Every(_) | Self::Minute => TimeZone::UTC,
            _ => local_zone()?,
        };
        self.window_in(&now.to_zoned(zone))
            .map_err(|_| Error::invalid("the period ends after the year 9999; give a shorter one"))
    }

    fn window_in(self, now: &Zoned) -> Result<Window, jiff::Error> {
        let today = now.date();
        let (first_day, length) = match self {
            Self::Minute => return aligned(now, SignedDuration::from_mins(1), 0),
            Self::Hour => {
                return aligned(now, SignedDuration::from_hours(1), now.offset().seconds());
            }
            Self::Every(length) => return aligned(now, length.try_into()?, 0),
            Self::Day => (today, 1.day()),
            Self::Week => {
                (today.checked_sub(today.weekday().to_monday_zero_offset().days())?, 1.week())
            }
            Self::Month => (today.first_of_month(), 1.month()),
        };
        let begins = |day: jiff::civil::Date| {
            Ok::<_, jiff::Error>(day.to_zoned(now.time_zone().clone())?.timestamp())
        };
        Ok(Window { start: begins(first_day)?, end: begins(first_day.checked_add(length)?)? })
    }
}

fn aligned(
    now: &Zoned,
    length: SignedDuration,
    offset_seconds: i32,
) -> Result<Window, jiff::Error> {
    let now = now.timestamp().as_nanosecond();
    let local = now + i128::from(offset_seconds) * 1_000_000_000;
    let start = Timestamp::from_nanosecond(now - local.rem_euclid(length.as_nanos()))?;
    Ok(Window { start, end: start.checked_add(length)? })
}

fn local_zone() -> Result<TimeZone, Error> {
    let name = std::env::var_os("TZ");
    if let Some(name) = name.as_ref().filter(|name| name.to_str().is_some_and(is_oversized_file)) {
        return Err(Error::invalid(format!(
            "TZ={name:?} is not a regular file of at most 1 MiB; give a time zone's name or file"
        )));
    }
    match (TimeZone::try_system(), name) {
        (Ok(zone), _) => Ok(zone),
        // A container without /etc/localtime runs on UTC, and so does its cron.
        (Err(_), None) => Ok(TimeZone::UTC),
        (Err(_), Some(name)) if name.to_str().is_some_and(means_utc) => Ok(TimeZone::UTC),
        (Err(_), Some(name)) => Err(Error::invalid(format!(
            "the time zone TZ={name:?} is not known; correct it or install the tzdata package"
        ))),
    }
}

/// jiff reads the file that `TZ` names to its end. A zone's has a few KiB.
fn is_oversized_file(name: &str) -> bool {
    let file = std::fs::metadata(name.strip_prefix(':').unwrap_or(name));
    file.is_ok_and(|file| !file.is_dir() && (!file.is_file() || file.len() > 1 << 20))
}

/// Whether this value of `TZ`, for which there is no zone data, is known to mean UTC.
fn means_utc(name: &str) -> bool {
    const NAMES: [&str; 9] =
        ["UTC", "UCT", "Universal", "Zulu", "GMT", "GMT0", "GMT+0", "GMT-0", "Greenwich"];
    let name = name.strip_prefix(':').unwrap_or(name);
    let name = name.strip_prefix("/usr/share/zoneinfo/").unwrap_or(name);
    let name = name.strip_prefix("Etc/").unwrap_or(name);
    // The first two say the same as an unset `TZ`.
    matches!(name, "" | "/etc/localtime") || NAMES.iter().any(|utc| utc.eq_ignore_ascii_case(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    const BERLIN: &str = "CET-1CEST,M3.5.0,M10.5.0/3";

    #[track_caller]
    fn assert_window(period: Period, zone: &str, now: &str, start: &str, end: &str) {
        let now = now.parse::<Timestamp>().unwrap().to_zoned(TimeZone::posix(zone).unwrap());
        let expected = Window { start: start.parse().unwrap(), end: end.parse().unwrap() };
        assert_eq!(period.window_in(&now).unwrap(), expected);
    }

    #[test]
    fn days_stretch_and_shrink_with_daylight_saving() {
        let day = |now, start, end| assert_window(Period::Day, BERLIN, now, start, end);
        day("2026-03-29T12:00+02", "2026-03-29T00:00+01", "2026-03-30T00:00+02");
        day("2026-10-25T23:59+01", "2026-10-25T00:00+02", "2026-10-26T00:00+01");
    }

    #[test]
    fn day_without_a_midnight_starts_at_its_first_instant() {
        let (zone, now) = ("CST5CDT,M3.2.0/0,M11.1.0/1", "2026-03-08T09:00-04");
        assert_window(Period::Day, zone, now, "2026-03-08T01:00-04", "2026-03-09T00:00-04");
    }

    #[test]
    fn repeated_hour_is_two_periods() {
        let hour = |now, start, end| assert_window(Period::Hour, BERLIN, now, start, end);
        hour("2026-10-25T02:30+02", "2026-10-25T02:00+02", "2026-10-25T02:00+01");
        hour("2026-10-25T02:30+01", "2026-10-25T02:00+01", "2026-10-25T03:00+01");
    }

    #[test]
    fn hours_follow_a_half_hour_zone() {
        let (zone, now) = ("IST-5:30", "2026-01-01T10:10+05:30");
        assert_window(Period::Hour, zone, now, "2026-01-01T10:00+05:30", "2026-01-01T11:00+05:30");
    }

    #[test]
    fn weeks_start_on_monday_and_months_on_the_first() {
        let sunday = "2026-03-29T12:00+02";
        assert_window(Period::Week, BERLIN, sunday, "2026-03-23T00:00+01", "2026-03-30T00:00+02");
        assert_window(Period::Month, BERLIN, sunday, "2026-03-01T00:00+01", "2026-04-01T00:00+02");
    }

    #[test]
    fn durations_count_from_the_epoch_whatever_the_zone() {
        let period = Period::Every(Duration::from_secs(6 * 3600));
        let now = "2026-01-01T07:00Z";
        assert_window(period, BERLIN, now, "2026-01-01T06:00Z", "2026-01-01T12:00Z");
    }

    #[test]
    fn only_names_of_utc_need_no_zone_data() {
        for name in ["UTC", "utc", ":UTC", "Etc/UTC", "GMT", "Etc/GMT+0", ":/etc/localtime", ""] {
            assert!(means_utc(name), "{name:?}");
        }
        for name in ["Europe/London", "Etc/GMT+1", "UTC+2", "UTCC", "/etc/zone"] {
            assert!(!means_utc(name), "{name:?}");
        }
    }

    #[test]
    fn zero_and_endless_periods_are_refused() {
        for length in [Duration::ZERO, Duration::from_secs(1 << 50), Duration::MAX] {
            let window = Period::Every(length).window(Timestamp::now());
            assert!(matches!(window, Err(Error::Invalid { .. })), "{length:?}");
        }
    }
}
