//! Writes `time=… level=… msg=…` lines to stderr.

use std::fmt;
use std::time::SystemTime;

use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;

/// A value can quote a guest, so it is cut to this many characters.
const LONGEST_VALUE: usize = 2000;

/// Runs `first` with warnings shown, then logs at `level` from there on.
pub(crate) fn start(level: Level, first: impl FnOnce()) {
    tracing::subscriber::with_default(subscriber(Level::WARN), first);
    subscriber(level).init();
}

fn subscriber(level: Level) -> impl Subscriber + Send + Sync {
    let lines = tracing_subscriber::fmt::layer().log_internal_errors(false).event_format(Line);
    tracing_subscriber::registry()
        .with(lines.with_writer(std::io::stderr))
        .with(Targets::new().with_target("perkey", level))
}

struct Line;

impl<S, N> FormatEvent<S, N> for Line
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        _: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let level = match *event.metadata().level() {
            Level::WARN => "warning".into(),
            level => level.as_str().to_lowercase(),
        };
        let mut written = write!(
            line,
            "time=\"{}\" level={level}",
            humantime::format_rfc3339_millis(SystemTime::now())
        );
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let name = if field.name() == "message" { "msg" } else { field.name() };
            let value: String = format!("{value:?}").chars().take(LONGEST_VALUE).collect();
            // Quoting escapes control characters, so that no value can forge a line.
            written = written.and_then(|()| write!(line, " {name}={value:?}"));
        });
        written.and_then(|()| writeln!(line))
    }
}
