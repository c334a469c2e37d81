//! The properties of this store's parsers.

use jiff::Timestamp;
use perkey_fuzz::{Parser, lines};

use super::address;
use super::findings::has_lease_fault;
use super::layout::Layout;
use super::messages::KeyValue;
use crate::fuzz::{HOLDER, LASTING_HOLDER, assert_same};
use crate::values::key::Key;

pub(crate) fn addresses() -> [Parser; 1] {
    [Parser::of_text("etcd address", &["etcd-1.test", "a:1,[::1],[::1]:2/jobs/x/"], |text| {
        let (endpoints, prefix) = address::parse(text).ok()?;
        assert!(!prefix.contains(':'));
        assert_eq!(address::parse(&(endpoints.join(",") + &prefix)), Ok((endpoints, prefix)));
        Some(())
    })]
}

pub(crate) fn values() -> [Parser; 3] {
    let entries = [
        format!("/p/claim:a%2Fb/3/s00ff\n7\n{{\"format\":1,\"holder\":{HOLDER},\"revoked\":true}}"),
        format!(
            "/p/claim:k/1/00ff\n0\n{{\"format\":2,\"holder\":{LASTING_HOLDER},\"lasting\":true}}"
        ),
    ];
    [
        Parser::of_text("etcd entry", &entries, entry),
        Parser::of_text("etcd name", &["db/migrate", "100%2F: é"], name),
        Parser::of_text("etcd version", &["3.5.12", "3.4.30-rc.1", "3.3.0+git"], |text| {
            has_lease_fault(text).then(|| assert!(text.contains('3')))
        }),
    ]
}

fn layout() -> Layout {
    Layout { prefix: "/p".into(), address: String::new() }
}

/// The lines are a name, a lease and a value. An entry keeps its place whatever its value is.
fn entry(text: &str) -> Option<()> {
    let [name, lease, value] = lines(text);
    let (key, lease) = (name.into(), lease.parse().ok()?);
    let stored = KeyValue { key, lease, value: value.into(), create_revision: 5, mod_revision: 6 };
    let (key, view) =
        (layout().key_of(&stored).ok()?, layout().view(vec![stored.clone()], 6).ok()?);
    assert_eq!(view.tokens(), [5.into()]);
    assert!(view.status(&key, Timestamp::UNIX_EPOCH).waiters.is_empty());

    let read = layout().read_entry(&stored).ok()?;
    assert_same(&read, &layout().read_entry(&KeyValue { value: read.encode(), ..stored }).unwrap());
    Some(())
}

fn name(text: &str) -> Option<()> {
    let key = Key::new(text).ok()?;
    let stored = KeyValue { key: layout().entry(&key, 2, "00ff").key, ..KeyValue::default() };
    assert_eq!((layout().key_of(&stored).ok(), super::layout::id_of(&stored)), (Some(key), "00ff"));
    Some(())
}
