//! Logging to stderr. Each program chooses the form of its lines, and no text can forge one.

use std::io::{self, Write};

use tracing::{Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::FormatEvent;
use tracing_subscriber::fmt::format::DefaultFields;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::{Registry, registry};

use crate::text::excerpt;

const LONGEST_LINE: usize = 16 << 10;

/// The level that Go programs mean by `name`, in any case.
pub fn level(name: &str) -> Option<Level> {
    Some(match name.trim().to_ascii_lowercase().as_str() {
        "trace" => Level::TRACE,
        "debug" => Level::DEBUG,
        "info" => Level::INFO,
        "warn" | "warning" => Level::WARN,
        "error" | "fatal" | "panic" => Level::ERROR,
        _ => return None,
    })
}

/// Passes each event that `filter` admits through `form` to [`write_line`].
pub fn subscriber(
    filter: Targets,
    form: impl FormatEvent<Registry, DefaultFields> + Send + Sync + 'static,
) -> impl Subscriber + Send + Sync {
    let lines = tracing_subscriber::fmt::layer().with_ansi(false).event_format(form);
    registry().with(lines.with_writer(|| Lines)).with(filter)
}

/// Writes `text` as one printable line of about 16 KiB at most.
pub fn write_line(text: &str) {
    let line = excerpt(text, LONGEST_LINE) + "\n";
    // A closed log is no reason to stop working.
    io::stderr().write_all(line.as_bytes()).ok();
}

/// Gets each event in one write.
struct Lines;

impl Write for Lines {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        write_line(&String::from_utf8_lossy(event.strip_suffix(b"\n").unwrap_or(event)));
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
