//! The properties of the command line's parsers.

use std::time::Duration;

use perkey_claim::Period;
use perkey_fuzz::Parser;
use perkey_program::text::{excerpt, is_unprintable};

use crate::run::program_name;
use crate::{duration, store, text};

#[test]
fn any_argument_is_read_or_refused() {
    let durations = ["30", ".5s", "1 hour, 30 minutes", "1h30m500ms", "PT90M", "\u{feff}7 D\r"];
    let scripts = [r#"cd /tmp && A=1 ./dump "a;b" | nice ./pack 'c\'; (if ./x) <<E"#];
    perkey_fuzz::run([
        Parser::of_text("duration", &durations, any_duration),
        Parser::of_text("period", &[" Day", "month", "6h", "90 min"], period),
        Parser::of_text("ETCDCTL_ENDPOINTS", &["http://a:1/, https://b:2,c"], endpoints),
        Parser::of_text("shell script", &scripts, script),
        Parser::of_text("text for a terminal", &["é\n\x1b[2J\u{202e} and more text"], terminal),
    ]);
}

/// Padding makes no difference, and a duration is read back both as messages show it and in seconds.
fn any_duration(text: &str) -> Option<()> {
    let read = duration::parse(text).ok()?;
    assert!(read <= Duration::from_secs(100 * 365 * 86_400));
    let seconds = format!("{}.{:09}", read.as_secs(), read.subsec_nanos());
    for spelling in [format!("{text} \r\n"), seconds, text::duration(read)] {
        assert_eq!(duration::parse(&spelling), Ok(read), "{spelling:?}");
    }
    Some(())
}

fn period(text: &str) -> Option<()> {
    match duration::period(text).ok()? {
        Period::Every(length) => assert_eq!(duration::parse(text), Ok(length)),
        named => assert_eq!(format!("{named:?}").to_lowercase(), text.trim().to_lowercase()),
    }
    Some(())
}

/// No endpoint is lost, and none that asks for TLS goes without it.
fn endpoints(text: &str) -> Option<()> {
    let address = store::with_endpoints("etcd", text);
    assert_eq!(address.matches(',').count(), text.matches(',').count());
    let wants_tls = text.split(',').any(|endpoint| endpoint.trim().starts_with("https://"));
    assert!(!wants_tls || address.starts_with("etcds://"));
    Some(())
}

/// Nothing of a here-document shows in a job's name.
fn script(text: &str) -> Option<()> {
    let name = program_name::of(&["sh", "-c", &format!("{text} ")]);
    assert_eq!(program_name::of(&["sh", "-c", &format!("{text} <<E\n./secret")]), name);
    name.starts_with("sh:").then_some(())
}

fn terminal(text: &str) -> Option<()> {
    let line = excerpt(text, 20);
    assert!(line.len() <= 32 && !line.contains(is_unprintable));
    Some(())
}
