//! Log lines in upstream's form: `INFO: 2006/01/02 15:04:05.000000 text`.

use std::fmt;
use std::io::{self, Write};

use anyhow::{Result, bail};
use jiff::Timestamp;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

pub(crate) fn init(level: &str) -> Result<()> {
    let level = match level.to_ascii_lowercase().as_str() {
        "trace" => LevelFilter::TRACE,
        "debug" => LevelFilter::DEBUG,
        "info" => LevelFilter::INFO,
        "warn" | "warning" => LevelFilter::WARN,
        "error" => LevelFilter::ERROR,
        "fatal" | "panic" => LevelFilter::OFF,
        _ => {
            bail!("-log-level takes trace, debug, info, warn, error, fatal or panic, not {level:?}")
        }
    };
    // The launch script asks for `debug`, at which the libraries would log every request.
    let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
    Ok(tracing::subscriber::set_global_default(
        Lines.with_subscriber(tracing_subscriber::registry()).with(ours),
    )?)
}

/// Logs the error that ends the program, at any level.
pub(crate) fn fatal(error: &anyhow::Error) {
    write_line("FATA", &format!("{error:#}"));
}

/// Names and replies come from outside, and must neither forge a line nor drive a terminal.
pub(crate) fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    safe
}

fn write_line(label: &str, text: &str) {
    let line = format!(
        "{label}: {} {}\n",
        Timestamp::now().strftime("%Y/%m/%d %H:%M:%S%.6f"),
        printable(text)
    );
    // A closed log is no reason to stop reclaiming.
    let _ = io::stderr().write_all(line.as_bytes());
}

struct Lines;

impl<S: Subscriber> Layer<S> for Lines {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let label = match *event.metadata().level() {
            Level::TRACE => "TRAC",
            Level::DEBUG => "DEBU",
            Level::INFO => "INFO",
            Level::WARN => "WARN",
            Level::ERROR => "ERRO",
        };
        event.record(&mut |_: &tracing::field::Field, message: &dyn fmt::Debug| {
            write_line(label, &format!("{message:?}"));
        });
    }
}
