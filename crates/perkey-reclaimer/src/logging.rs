//! Log lines in upstream's form: `INFO: 2006/01/02 15:04:05.000000 text`.

use std::fmt;

use anyhow::{Context, Result};
use jiff::Timestamp;
use perkey_program::log;
use tracing::{Event, Level};
use tracing_subscriber::Registry;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::{DefaultFields, Writer};
use tracing_subscriber::fmt::{FmtContext, FormatEvent};
use tracing_subscriber::util::SubscriberInitExt;

pub(crate) fn init(level: &str) -> Result<()> {
    let level = log::level(level).with_context(|| {
        format!("-log-level takes trace, debug, info, warn, error, fatal or panic, not {level:?}")
    })?;
    // The launch script asks for `debug`, at which the libraries would log every request.
    let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
    Ok(log::subscriber(ours, Line).try_init()?)
}

/// Logs the error that ends the program, at any level.
pub(crate) fn fatal(error: &anyhow::Error) {
    log::write_line(&format!("FATA: {} {error:#}", now()));
}

fn now() -> impl fmt::Display {
    Timestamp::now().strftime("%Y/%m/%d %H:%M:%S%.6f")
}

struct Line;

impl FormatEvent<Registry, DefaultFields> for Line {
    fn format_event(
        &self,
        _: &FmtContext<'_, Registry, DefaultFields>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut written = write!(line, "{:.4}: {}", Level::as_str(event.metadata().level()), now());
        event.record(&mut |_: &tracing::field::Field, message: &dyn fmt::Debug| {
            written = written.and_then(|()| write!(line, " {message:?}"));
        });
        written
    }
}
