//! What the crate tells `tracing`. A process of its own, since a subscriber affects every thread.

#![allow(clippy::unwrap_used)]

use std::io::{self, Write};
use std::sync::{Mutex, Once};
use std::time::Duration;

use perkey::KeyedMutex;
use perkey::cache::{Manager, ResourceCache};
use tracing::Instrument;

static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());

struct Log;

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn listen() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        tracing_subscriber::fmt()
            .with_max_level(tracing::Level::DEBUG)
            .with_ansi(false)
            .with_writer(|| Log)
            .init()
    });
}

fn lines_with(text: &str) -> Vec<String> {
    let log = String::from_utf8(LOG.lock().unwrap().clone()).unwrap();
    log.lines().filter(|line| line.contains(text)).map(String::from).collect()
}

fn milliseconds(line: &str, field: &str) -> f64 {
    let time = line.split_once(field).unwrap().1;
    time.strip_suffix("ms").map_or_else(
        || 1e3 * time.trim_end_matches('s').parse::<f64>().unwrap(),
        |ms| ms.parse().unwrap(),
    )
}

#[test]
fn named_lock_reports_how_long_its_key_was_awaited_and_held() {
    listen();
    let locks = KeyedMutex::<String>::new().named("services");
    let held = locks.blocking_lock("a");
    assert!(locks.blocking_lock_timeout("a", Duration::from_millis(5)).is_none());
    drop(held);

    let lines = lines_with(r#"lock="services" key="a""#);
    let [acquired, gave_up, released] = &lines[..] else { panic!("{lines:?}") };
    assert!(acquired.contains("perkey::locks: acquired") && acquired.contains("waited="));
    assert!(gave_up.contains("gave up") && milliseconds(gave_up, "waited=") >= 5.0);
    assert!(released.contains("released") && milliseconds(released, "held=") >= 5.0);
}

#[test]
fn unnamed_lock_keeps_its_keys_out_of_the_log() {
    listen();
    tracing::info_span!("unnamed")
        .in_scope(|| drop(KeyedMutex::<String>::new().blocking_lock("secret")));
    assert_eq!((lines_with("unnamed").len(), lines_with("secret").len()), (2, 0));
}

struct LoggingManager;

impl Manager for LoggingManager {
    type Key = u8;
    type Resource = ();
    type Error = io::Error;

    async fn create(&self, _: &u8) -> io::Result<()> {
        tracing::info!("creating");
        Ok(())
    }

    async fn close(&self, _: &u8, (): ()) {
        tracing::info!("closing");
    }
}

#[tokio::test]
async fn create_and_close_run_in_their_callers_spans() {
    listen();
    let cache = ResourceCache::new(LoggingManager);
    cache.get(&1).instrument(tracing::info_span!("asker")).await.unwrap();
    tracing::info_span!("invalidator").in_scope(|| cache.invalidate(&1));
    cache.shutdown().await;

    for (span, event) in [("asker", "creating"), ("invalidator", "closing")] {
        let lines = lines_with(span);
        assert!(matches!(&lines[..], [only] if only.ends_with(event)), "{lines:?}");
    }
}
