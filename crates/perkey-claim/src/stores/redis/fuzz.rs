//! The properties of this store's parsers.

use std::time::Duration;

use jiff::Timestamp;
use perkey_fuzz::Parser;

use super::address::{self, Settings};
use super::layout::{decode_queue, encode_body};
use crate::fuzz::{HOLDER, LASTING_HOLDER, assert_same};
use crate::stores::address::Url;
use crate::values::key::Key;

pub(crate) fn addresses() -> [Parser; 1] {
    let samples = [
        "valkey://cache.test/",
        "rediss://me:p%40ss@[::1]:7/3?prefix=shop:locks:&volatile=True&cacert=/a%40b&cert=/c&key=/k",
        "valkeys://:a/b@c@h?insecure=yes",
        "redis+unix://:p/w@/run/a@b.sock?db=2",
    ];
    [Parser::of_text("Redis address", &samples, shown_address)]
}

fn read(text: &str) -> Option<Settings> {
    let (scheme, rest) = text.split_once("://")?;
    address::parse(&Url { scheme: scheme.into(), rest: rest.into() }).ok()
}

/// The address in messages has no login, and names the same store.
fn shown_address(text: &str) -> Option<()> {
    let given = read(text)?;
    let shown = read(&given.shown).unwrap();
    assert!(shown.login.is_none() && !given.prefix.contains('/'));
    let store = |it: Settings| (it.endpoint, it.tls, it.database, it.prefix, it.volatile);
    assert_eq!(store(shown), store(given));
    Some(())
}

pub(crate) fn values() -> [Parser; 1] {
    let samples = [
        format!(r#"5 3 1500 7 2 8000000 -rdan {{"format":1,"holder":{HOLDER},"later":[1]}}"#),
        format!(r#"5 1 0 5 1 0 -l {{"format":1,"holder":{LASTING_HOLDER}}}"#),
        r#"18446744073709551615 1 4294967295 0 1 0 - {"format":9}"#.into(),
    ];
    [Parser::of_bytes("Redis entry", &samples, entry)]
}

fn entry(bytes: &[u8]) -> Option<()> {
    let now = Timestamp::from_second(9).unwrap();
    let decode = |value: &[u8]| decode_queue([(&b"id"[..], value)].into_iter(), now);
    let view = decode(bytes)?;
    let entry = &view.entries[0];
    assert!(entry.mode.slots() > 0 && entry.ttl() <= Some(Duration::from_millis(u32::MAX.into())));
    view.status(&Key::new("k").unwrap(), now);

    let body = encode_body("id", &entry.holder, &view);
    let again = decode(format!("1 1 1 0 1 1 - {body}").as_bytes()).unwrap();
    assert_same(&*entry.holder, &*again.entries[0].holder);
    Some(())
}
