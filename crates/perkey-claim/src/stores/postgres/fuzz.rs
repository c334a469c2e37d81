//! The properties of this store's parsers.

use perkey_fuzz::{Parser, lines};

use super::address::{self, Parameters};
use super::files::{find_password, find_service};
use super::rows::{self, Row};
use super::settings::{Settings, is_parameter};
use super::wire::Incoming;
use crate::fuzz::{HOLDER, success_sample};
use crate::protocol::step::Reply;
use crate::values::key::Key;
use crate::values::timing::MAX_TTL;

pub(crate) fn addresses() -> [Parser; 4] {
    let addresses = [
        "me:p%40ss@a:1,[::1],[::2]:3/shop?perkey_schema=locks&sslmode=verify-full&sslrootcert=system",
        "%2Frun%2Fpg:7/db?options=-c%20a%3Db&connect_timeout=5&channel_binding=require",
        "?hostaddr=192.0.2.1,::1&ssl=true&sslnegotiation=direct&ssl_min_protocol_version=TLSv1.3",
    ];
    let variables = ["PGHOST=a, /run\nPGPORT=1,2\nPGDATABASE=d\nPGSSLMODE=Allow\nPGSSLSNI=0"];
    let passwords = ["# note\nh:1:\\*:u:star\nh:*:d:*:a\\:b\\\\\r\n", "*:*:*:*:last\\"];
    let services = ["[ab]\nhost=x\n [a]\r\n# note\nport = 2\npassword=a=b\n\n[b]\nhost=h"];
    [
        Parser::of_text("PostgreSQL address", &addresses, |text| {
            shown_address(address::parse(text).ok()?, "")
        }),
        Parser::of_text("PG variables", &variables, |text| shown_address(Parameters::new(), text)),
        Parser::of_bytes("password file", &passwords, password_file),
        Parser::of_text("service file", &services, service_file),
    ]
}

/// `variables` has a line `NAME=VALUE` for each. No input chooses a file to read.
fn settings(given: Parameters, variables: &str) -> Option<Settings> {
    let all = format!(
        "HOME=/nonexistent\nPGSERVICEFILE=\nPGSYSCONFDIR=/nonexistent\n{variables}\nPGUSER=u"
    );
    let variable = |name: &str| {
        all.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
    };
    // No variable can hold one.
    Settings::new(given, &variable).ok().filter(|_| !variables.contains('\0'))
}

/// The address in messages has no password, and names the same store.
fn shown_address(given: Parameters, variables: &str) -> Option<()> {
    let given = settings(given, variables)?;
    let parameters = address::parse(given.address.strip_prefix("postgres://").unwrap()).unwrap();
    assert!(!parameters.contains_key("password"));
    assert_eq!(settings(parameters, "").unwrap().address, given.address);
    Some(())
}

fn password_file(bytes: &[u8]) -> Option<()> {
    const WANTED: [&str; 4] = ["h", "1", "d", "u"];
    let password = find_password(bytes, WANTED)?;
    let escaped = password.iter().flat_map(|byte| [b'\\', *byte]);
    let line = Vec::from_iter(b"h:1:d:u:".iter().copied().chain(escaped).chain(*b"\r\n"));
    assert_eq!(find_password(&line, WANTED), Some(password));
    Some(())
}

fn service_file(text: &str) -> Option<()> {
    let read = find_service(text, "a").ok()??;
    assert!(read.keys().all(|name| is_parameter(name) && name != "service"));
    let section: String = read.iter().map(|(name, value)| format!("{name}={value}\n")).collect();
    assert_eq!(find_service(&format!("[a]\n{section}"), "a"), Ok(Some(read)));
    Some(())
}

pub(crate) fn values() -> [Parser; 3] {
    let holder = HOLDER.replacen('{', r#"{"format":1,"#, 1);
    let entry =
        |holder: &str| format!("|||s00ff|1500000|5|3|7|8000000|t|f|f|{}|6b|t", hex::encode(holder));
    let table = [
        format!(
            "9000000|{}||00aa|1000|||||||||6b|f\n{}",
            hex::encode(success_sample()),
            entry(&holder)
        ),
        "conflict\n1\n|||00ff||5|1||8".into(),
    ];
    let messages = [b"S\0\0\0\x08a\0b\0K\0\0\0\x0c\0\0\x01\x02keysA\0\0\0\x04Z\0\0\0\x05I"];
    [
        Parser::of_text("PostgreSQL rows", &table, whole_view),
        Parser::of_text("PostgreSQL holder", &[&holder], move |text| {
            whole_view(&format!("9000000\n{}", entry(text)))
        }),
        Parser::of_bytes("PostgreSQL messages", &messages, any_split),
    ]
}

/// A line is a row, with `|` between its columns. An empty one is null.
fn whole_view(text: &str) -> Option<()> {
    let column = |text: &str| (!text.is_empty()).then(|| text.to_owned());
    let rows =
        Vec::from_iter(text.split('\n').map(|row| Row(row.split('|').map(column).collect())));
    rows::page(&rows, &str::to_owned);
    let key = Key::new("k").unwrap();
    let (Reply::Applied(view) | Reply::Conflict(view) | Reply::Missing(view)) =
        rows::key_reply(&key, &rows, &str::to_owned).ok()?
    else {
        panic!("a reply without a view")
    };
    let [first, _] = lines(text);
    let headings = 1 + usize::from(first.starts_with(char::is_alphabetic));
    let entries = view.entries.iter().filter(|entry| !entry.is_failover());
    assert_eq!(entries.count(), rows.len() - headings);
    assert!(view.entries.iter().all(|entry| entry.ttl() <= Some(MAX_TTL)));
    view.status(&key, jiff::Timestamp::UNIX_EPOCH);
    Some(())
}

/// It makes no difference how the bytes arrive.
fn any_split(bytes: &[u8]) -> Option<()> {
    let read = |size| {
        let mut incoming = Incoming::default();
        bytes.chunks(size).try_for_each(|piece| incoming.feed(piece)).ok()?;
        Some(format!("{incoming:?}"))
    };
    let whole = read(usize::MAX);
    assert_eq!([read(1), read(7)], [whole.clone(), whole.clone()]);
    whole.map(drop)
}
