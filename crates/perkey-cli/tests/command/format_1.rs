//! What the first release stored, in `tests/format-1`, still opens.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::Path;

use perkey_testing::{ApiServer, Etcd};
use serde_json::Value;

use crate::sandbox::{Ended, Sandbox};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/format-1");

fn fixture(name: &str) -> Vec<Value> {
    serde_json::from_slice(&fs::read(Path::new(FIXTURES).join(name)).unwrap()).unwrap()
}

/// Later versions may add fields.
fn has_all_of(found: &Value, expected: &Value) -> bool {
    match (found, expected) {
        (_, Value::Object(fields)) => fields.iter().all(|(name, v)| has_all_of(&found[name], v)),
        (Value::Array(found), Value::Array(items)) => {
            found.len() == items.len() && found.iter().zip(items).all(|(a, b)| has_all_of(a, b))
        }
        _ => found == expected,
    }
}

fn assert_opens(perkey: impl Fn(&str) -> Ended, keys: Vec<Value>) {
    let listing: Value = serde_json::from_str(&perkey("ls --json").is(0, "").stdout).unwrap();
    assert!(has_all_of(&listing["keys"], &keys.into()), "{listing:#}");
    for arguments in ["--once seed", "--once-for v2 db/migrate", "--once 'Bericht für 100%'"] {
        perkey(&format!("run {arguments} -- false")).is(0, "already done");
    }
    perkey("run --once-for v3 db/migrate -- true").is(0, "");
}

#[test]
fn folder_opens_and_its_locks_still_exclude() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("cp -r '{FIXTURES}/folder' store")).is(0, "");
    let perkey = |arguments: &str| sandbox.run(&format!("perkey {arguments}"));
    // The locks that the holder and the waiter had: one slot asked, then cells 0 and 1.
    let path = sandbox.files("store/claims").remove(0);
    let file = File::options().read(true).write(true).open(&path).unwrap();
    for (kind, l_start, l_len) in [(libc::F_RDLCK, 1, 1), (libc::F_WRLCK, 2048, 4)] {
        let lock = libc::flock { l_type: kind as _, l_whence: 0, l_start, l_len, l_pid: 0 };
        #[expect(unsafe_code, reason = "rustix locks only whole files")]
        // SAFETY: the descriptor is open, and the call reads only this structure.
        let result = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &raw const lock) };
        assert_eq!(result, 0, "{}", std::io::Error::last_os_error());
    }
    let keys = fixture("folder.keys.json");
    let last = keys[1]["holders"][0]["token"].as_str().unwrap().to_owned();
    assert_opens(perkey, keys);
    perkey("run -n backup -- true").is(75, "held by bash");
    perkey("revoke -w 0 backup").is(75, "bash");
    assert_eq!(fs::read_to_string(path).unwrap()[2008..2048], format!("{last:>39}\n"));
}

#[test]
#[ignore = "needs faketime"]
fn folder_counts_on_from_its_last_token() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("cp -r '{FIXTURES}/folder' store")).is(0, "");
    let last = fixture("folder.keys.json")[1]["holders"][0]["token"].take();
    let line = "faketime --exclude-monotonic 2001-01-01 perkey run backup -- printenv PERKEY_TOKEN";
    let next = last.as_str().unwrap().parse::<u128>().unwrap() + 1;
    assert_eq!(sandbox.run(line).is(0, "").stdout, format!("{next}\n"));
}

#[test]
#[ignore = "needs etcd"]
fn etcd_dump_opens_and_its_holder_still_excludes() {
    let (sandbox, etcd) = (Sandbox::new(), Etcd::start());
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    for pair in fixture("etcd.json") {
        etcd.put_all([(text(&pair["key"]), text(&pair["value"]))]);
    }
    let store = etcd.store_address();
    let perkey = |arguments: &str| sandbox.run(&format!("perkey --store {store} {arguments}"));
    let mut keys = fixture("etcd.keys.json");
    // A holder's token is the revision of its entry: the fourth write to an empty etcd.
    keys[1]["holders"][0]["token"] = "5".into();
    assert_opens(perkey, keys);
    perkey("run -n backup -- true").is(75, "held by bash");
}

#[test]
#[ignore = "needs kube-apiserver"]
fn leases_open_and_their_holder_is_waited_out() {
    let (sandbox, api) = (Sandbox::new(), ApiServer::shared());
    let namespace = api.namespace();
    for lease in fixture("leases.json") {
        api.post(&format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"), &lease);
    }
    let kubeconfig = api.admin().in_namespace(&namespace).kubeconfig();
    let start = format!("env KUBECONFIG={} perkey --store k8s://", kubeconfig.display());
    let perkey = |arguments: &str| sandbox.run(&format!("{start} {arguments}"));
    assert_opens(perkey, fixture("leases.keys.json"));
    perkey("run backup -- true").is(0, "held by bash");
}
