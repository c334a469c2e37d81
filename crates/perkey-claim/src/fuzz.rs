//! The properties of the parsers of addresses and stored values. Each store has its own in a module of this name.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use perkey_fuzz::Parser;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Token;
use crate::stores;
use crate::stores::address::Address;
use crate::values::format;
use crate::values::history::{History, KEPT_RUNS};
use crate::values::records::Records;

pub(crate) const HOLDER: &str = r#"{"host":"web-1","pid":412,"program":"backup.sh","started":9917,
    "since":"2026-03-01T02:00:00.25Z","token":"1772330400250000","user":"root","note":"é","zone":["a"]}"#;
pub(crate) const LASTING_HOLDER: &str = r#"{"host":"ci","pid":7,"program":"perkey",
    "since":"2026-03-01T02:00:00Z","token":"9","owner":"deploy","until":"2026-03-01T03:00:00Z"}"#;

#[test]
fn any_address_is_read_or_refused() {
    let samples = ["/var/lib/perkey", "../a:b", "FILE://localhost/a%20b", "etcd://h:1/jobs"];
    let mut parsers = vec![Parser::of_bytes("store address", &samples, address)];
    #[cfg(feature = "etcd")]
    parsers.extend(stores::etcd::fuzz::addresses());
    #[cfg(feature = "kubernetes")]
    parsers.extend(stores::kubernetes::fuzz::addresses());
    #[cfg(feature = "postgres")]
    parsers.extend(stores::postgres::fuzz::addresses());
    #[cfg(feature = "redis")]
    parsers.extend(stores::redis::fuzz::addresses());
    parsers.push(Parser::of_text("token", &["0", &u128::MAX.to_string()], token));
    perkey_fuzz::run(parsers);
}

#[test]
fn any_stored_value_is_read_or_refused() {
    let mut parsers = vec![
        Parser::of_bytes("success", &[success_sample()], successes),
        Parser::of_bytes("history", &[history_sample()], history),
    ];
    parsers.extend(stores::folder::fuzz::values());
    #[cfg(feature = "etcd")]
    parsers.extend(stores::etcd::fuzz::values());
    #[cfg(feature = "kubernetes")]
    parsers.extend(stores::kubernetes::fuzz::values());
    #[cfg(feature = "postgres")]
    parsers.extend(stores::postgres::fuzz::values());
    #[cfg(feature = "redis")]
    parsers.extend(stores::redis::fuzz::values());
    perkey_fuzz::run(parsers);
}

/// Only what is plainly a path is taken for a folder.
fn address(bytes: &[u8]) -> Option<()> {
    let text = String::from_utf8_lossy(bytes).to_ascii_lowercase();
    match Address::parse(OsStr::from_bytes(bytes), "").ok()? {
        Address::Folder(path) => {
            assert!(path.is_absolute());
            assert!(text.starts_with(['/', '.']) || text.starts_with("file://"));
        }
        Address::Url(url) => {
            assert_eq!(format!("{}://{}", url.scheme, url.rest.to_ascii_lowercase()), text);
        }
    }
    Some(())
}

fn token(text: &str) -> Option<()> {
    let token: Token = text.parse().ok()?;
    assert_eq!(token.to_string().parse(), Ok(token));
    Some(())
}

pub(crate) fn success_sample() -> String {
    let common = format!(r#""key":"k","holder":{HOLDER},"finished":"2026-03-01T02:05:00Z""#);
    let period = r#""period":{"start":"2026-03-01T00:00:00Z","end":"2026-03-02T00:00:00Z"}"#;
    format!(
        r#"{{"format":1,{common},"value":"v2","earlier":[{{{common},{period},"every":"day"}}]}}"#
    )
}

pub(crate) fn history_sample() -> String {
    let run = |rest| format!(r#"{{"holder":{HOLDER},"started":"2026-03-01T02:00:00Z",{rest}}}"#);
    let failed = run(r#""finished":"2026-03-01T02:05:00Z","outcome":"timed-out","exit_code":124"#);
    let running = run(r#""outcome":"running","value":"v2","failures_before":1"#);
    let counts = r#""failures_in_a_row":4294967295,"failures_ever":18446744073709551615"#;
    let rest = format!(r#""runs":[{failed},{running}],{counts},"last_failure":{failed}"#);
    format!(r#"{{"format":1,"key":"k",{rest}}}"#).replace('\n', "")
}

fn successes(bytes: &[u8]) -> Option<()> {
    let mut records = Records { success: Some(bytes.into()), runs: None };
    let read = records.successes().ok()?;
    records.set_successes(read.clone());
    assert_same(&read, &records.successes().unwrap());
    // These convert to the system's time, which has a range of its own.
    for success in read {
        std::hint::black_box((success.finished(), success.period(), success.holder().since()));
    }
    Some(())
}

fn history(bytes: &[u8]) -> Option<()> {
    let mut history: History = round_trip(bytes)?;
    let before = history.runs.len();
    history.end_lost_runs(&[]);
    assert!(history.runs.iter().all(|run| run.status != crate::RunStatus::Running));
    assert!(history.runs.len() <= before.max(KEPT_RUNS));
    Some(())
}

/// Reads a value, and checks that rewriting it changes nothing.
pub(crate) fn round_trip<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let read: T = format::decode(bytes).ok()?;
    assert_same(&read, &format::decode(format::encode(&read).as_bytes()).unwrap());
    Some(read)
}

/// Compares stored forms, but not the digits of fractions. perkey stores none, and serde_json may round one.
#[track_caller]
pub(crate) fn assert_same<T: Serialize>(one: &T, other: &T) {
    fn without_fractions(value: &mut Value) {
        match value {
            Value::Number(number) if number.is_f64() => *value = 0.5.into(),
            Value::Array(items) => items.iter_mut().for_each(without_fractions),
            Value::Object(fields) => fields.values_mut().for_each(without_fractions),
            _ => {}
        }
    }
    let mut values = [one, other].map(|value| serde_json::to_value(value).unwrap());
    values.iter_mut().for_each(without_fractions);
    assert_eq!(values[0], values[1]);
}
