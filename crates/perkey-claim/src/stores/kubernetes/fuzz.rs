//! The properties of this store's parsers.

use jiff::Timestamp;
use perkey_fuzz::Parser;
use serde_json::{Value, json};

use super::is_namespace;
use super::lease::{self, Lease};
use super::side_objects::{HEARTBEAT, Heartbeat, TICKET, Ticket};
use crate::fuzz::{HOLDER, LASTING_HOLDER, assert_same, success_sample};
use crate::values::key::Key;

pub(crate) fn addresses() -> [Parser; 2] {
    [
        // It goes into a path unescaped.
        Parser::of_text("Kubernetes namespace", &["kube-system", "a"], |text| {
            let is_plain = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
            is_namespace(text).then(|| assert!(!text.is_empty() && text.bytes().all(is_plain)))
        }),
        Parser::of_text("Lease name", &["DB/migrate v2", "ünï"], |text| {
            Key::new(text).ok().map(|key| assert!(is_namespace(&lease::name(&key))))
        }),
    ]
}

fn key() -> Key {
    Key::new("k").unwrap()
}

fn object(name: String, annotations: Value) -> Value {
    json!({"metadata": {
        "name": name, "uid": "u", "resourceVersion": "7", "labels": {"team": "a"},
        "finalizers": [], "managedFields": [], "annotations": annotations,
    }})
}

fn lease_with(holders: &str) -> Value {
    let annotations =
        json!({"perkey/key": "k", "perkey/holders": holders, "perkey/success": success_sample()});
    object(lease::name(&key()), annotations)
}

fn ticket_with(annotation: &str) -> Value {
    object(TICKET.name(&key(), "s00ff"), json!({"perkey/waiter": annotation}))
}

pub(crate) fn values() -> [Parser; 3] {
    let entries = [
        format!(
            r#"{{"id":"s00ff.1500","holder":{HOLDER},"ttl_ms":150000,"renewal":4,"asked":true}}"#
        ),
        format!(
            r#"{{"id":"00aa","holder":{LASTING_HOLDER},"ttl_ms":0,"renewal":0,"lasting":true}}"#
        ),
    ];
    let holders = format!(r#"{{"format":2,"slots":2,"holders":[{}]}}"#, entries.join(","));
    let waiter = format!(
        r#"{{"format":1,"key":"k","id":"s00ff","slots":1,"holder":{HOLDER},"ttl_ms":1500,"arrival":"3"}}"#
    );
    let beat = json!({"perkey/heartbeat": r#"{"format":1,"id":"s00ff","renewal":4}"#});
    let objects = [
        lease_with(r#"{"format":1,"slots":1,"holders":[]}"#),
        ticket_with(&waiter),
        object(HEARTBEAT.name(&key(), "s00ff"), beat),
    ];
    [
        Parser::of_text("Lease holders", &[holders], |text| lease(lease_with(text))),
        Parser::of_text("Lease ticket", &[waiter], |text| ticket(ticket_with(text))),
        Parser::of_bytes("Lease object", &objects.map(|it| it.to_string()), |bytes| {
            let object: Value = serde_json::from_slice(bytes).ok()?;
            heartbeat(&object).or(ticket(object.clone())).or(lease(object))
        }),
    ]
}

fn lease(object: Value) -> Option<()> {
    let read = Lease::read(key(), object).ok()?;
    let again = Lease::read(key(), read.object(Timestamp::UNIX_EPOCH)).unwrap();
    assert_same(&read.holders.entries, &again.holders.entries);
    assert_eq!((read.version(), read.deletion()), (again.version(), again.deletion()));
    assert_eq!(read.records, again.records);
    for entry in &read.holders.entries {
        assert!(entry.entry(read.holders.slots).held);
        entry.heartbeats_per_ttl();
    }
    Some(())
}

fn ticket(object: Value) -> Option<()> {
    let (key, read) = Ticket::read(object)?;
    let (_, mut again) = Ticket::read(Ticket::object(&key, &read.entry, Some(&read))).unwrap();
    assert_same(&*read.entry.holder, &*again.entry.holder);
    again.entry.holder = read.entry.holder.clone();
    assert_eq!(read.entry, again.entry);
    Some(())
}

fn heartbeat(object: &Value) -> Option<()> {
    let read = Heartbeat::read(object)?;
    assert_same(
        &read,
        &Heartbeat::read(&read.object(&Lease::absent(key()), Some(object))).unwrap(),
    );
    Some(())
}
