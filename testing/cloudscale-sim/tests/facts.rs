//! Each guess about the API can be turned around, and each fault does what it says.

#![allow(clippy::unwrap_used)]

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use cloudscale_sim::{
    Config, Fact, Fault, Gate, Kind, READ_ONLY_TOKEN, Rule, SUBNET_A, Simulator, TOKEN,
};
use serde_json::{Value, json};

const BALANCERS: &str = "load-balancers";
const POOLS: &str = "load-balancers/pools";
const LISTENERS: &str = "load-balancers/listeners";

fn balancer() -> Value {
    json!({ "name": "a", "flavor": "lb-standard", "zone": "lpg1", "tags": { "k": "v" } })
}

/// Posts a balancer over HTTP, and returns the status unless the connection closes first.
fn post(cloud: &Simulator, token: &str) -> Option<u16> {
    let mut stream =
        TcpStream::connect(cloud.url().trim_start_matches("http://").trim_end_matches('/'))
            .unwrap();
    let body = balancer().to_string();
    let head = format!(
        "Authorization: Bearer {token}\r\nConnection: close\r\nContent-Length: {}",
        body.len()
    );
    write!(stream, "POST /v1/{BALANCERS} HTTP/1.1\r\n{head}\r\n\r\n{body}").unwrap();
    let mut reply = String::new();
    stream.read_to_string(&mut reply).ok()?;
    reply.split(' ').nth(1)?.parse().ok()
}

fn settle(cloud: &Simulator) {
    let start = Instant::now();
    while !cloud.is_settled() {
        assert!(start.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Tries the fact out, and says whether it held.
fn observe(fact: Fact, cloud: &Simulator) -> bool {
    let create = |path: &str, body| cloud.call("POST", path, body);
    let id = |path: &str, body| create(path, body).1["uuid"].as_str().unwrap().to_owned();
    let get = |path: &str| cloud.call("GET", path, Value::Null).1;
    let delete = |path: &str| cloud.call("DELETE", path, Value::Null).0;
    let pool_on = |lb: &str| json!({ "name": "p", "load_balancer": lb, "algorithm": "source_ip", "protocol": "tcp" });
    let lb = id(BALANCERS, balancer());
    let pool = id(POOLS, pool_on(&lb));
    let (lb_path, pool_path) = (format!("{BALANCERS}/{lb}"), format!("{POOLS}/{pool}"));
    let member = |address: &str| {
        let body =
            json!({ "name": "m", "address": address, "subnet": SUBNET_A, "protocol_port": 80 });
        create(&format!("{pool_path}/members"), body)
    };
    let listener = || {
        create(
            LISTENERS,
            json!({ "name": "l", "pool": pool, "protocol": "tcp", "protocol_port": 80 }),
        )
        .0
    };
    let monitor =
        || create("load-balancers/health-monitors", json!({ "pool": pool, "type": "tcp" })).1;
    let assign = |region| {
        cloud.add_floating_ip("192.0.2.1/32", Some(region));
        cloud.call("PATCH", "floating-ips/192.0.2.1", json!({ "load_balancer": lb })).0
    };
    // A state that lasts only a moment is looked for many times, so that a stalled thread cannot miss it.
    let always = |test: &dyn Fn() -> bool| (0..20).all(|_| test());
    match fact {
        Fact::ReadOnlyGets403 => post(cloud, READ_ONLY_TOKEN) == Some(403),
        Fact::ErrorsKeyedByField => {
            create(BALANCERS, json!({ "zone": "moon" })).1["zone"].is_array()
        }
        Fact::ListsUnordered => {
            (0..20).for_each(|n| drop(cloud.add_server(&n.to_string(), "lpg1", &[])));
            get("servers") != Value::from(cloud.all(Kind::Server))
        }
        Fact::ListsCurrent => always(&|| {
            let new = id(BALANCERS, balancer());
            get(BALANCERS).to_string().contains(&new)
        }),
        Fact::OneAttributePerPatch => {
            cloud.call("PATCH", &lb_path, json!({ "name": "b", "tags": {} })).0 == 400
        }
        Fact::AllTagFiltersHold => get("load-balancers?tag:k=&tag:other=v") == json!([]),
        Fact::NamesRepeat => create(POOLS, pool_on(&lb)).0 == 201,
        Fact::ZoneHasDefault => {
            create(BALANCERS, json!({ "name": "b", "flavor": "lb-standard" })).0 == 201
        }
        Fact::ListenerPortUnique => (listener(), listener()) == (201, 400),
        Fact::MemberAddressUnique => (member("10.0.0.1").0, member("10.0.0.1").0) == (201, 400),
        Fact::MonitorPortNull => member("10.0.0.1").1["monitor_port"].is_null(),
        Fact::HttpNull => monitor()["http"].is_null(),
        Fact::FloatingIpRegional => assign("rma") == 400,
        Fact::DeleteUnassignsFloatingIps => {
            assert_eq!((assign("lpg"), delete(&lb_path)), (204, 204));
            get("floating-ips/192.0.2.1")["load_balancer"].is_null()
        }
        Fact::DegradedWhenSomeDown => {
            let _ = (member("10.0.0.1"), member("10.0.0.2"), monitor());
            cloud.set_down(&["10.0.0.1"]);
            get(&lb_path)["status"] == "degraded"
        }
        Fact::ChangingRefusesWrites => {
            cloud.configure(|config| config.changing = Duration::from_secs(3600));
            create(POOLS, pool_on(&id(BALANCERS, balancer()))).0 == 400
        }
        Fact::WritesKeepRunning => {
            always(&|| create(POOLS, pool_on(&lb)).0 == 201 && get(&lb_path)["status"] == "running")
        }
        Fact::AbandonedRequestsApply => {
            cloud.inject(Rule::always(Fault::Late(Duration::from_millis(10))));
            assert_eq!(post(cloud, TOKEN), Some(504));
            settle(cloud);
            cloud.all(Kind::Balancer).len() == 2
        }
        Fact::PoolDeleteCascades => {
            (listener(), delete(&pool_path), get(LISTENERS)) == (201, 204, json!([]))
        }
        Fact::MembersBlockPoolDelete => (member("10.0.0.1").0, delete(&pool_path)) == (201, 400),
    }
}

#[test]
fn each_fact_holds_until_it_is_flipped() {
    for &fact in Fact::value_variants() {
        assert!(
            observe(fact, &Simulator::start(Config::default()).unwrap()),
            "{fact:?} does not hold"
        );
        let flipped =
            Simulator::start(Config { flipped: vec![fact], ..Config::default() }).unwrap();
        assert!(!observe(fact, &flipped), "{fact:?} holds though flipped");
    }
}

#[test]
fn faults_differ_in_reply_and_effect() {
    let cloud = Simulator::start(Config::default()).unwrap();
    let gate = Gate::default();
    assert_eq!(post(&cloud, "wrong"), Some(401));
    for (fault, status, balancers) in [
        (Fault::Status(429), Some(429), 0),
        (Fault::LoseRequest, None, 0),
        (Fault::LoseReply, None, 1),
        (Fault::LateUntil(gate.clone()), Some(504), 1),
    ] {
        cloud.inject(Rule::once("POST", Kind::Balancer, fault));
        assert_eq!((post(&cloud, TOKEN), cloud.all(Kind::Balancer).len()), (status, balancers));
    }
    gate.open();
    settle(&cloud);
    assert_eq!((post(&cloud, TOKEN), cloud.all(Kind::Balancer).len()), (Some(201), 3));
}

#[test]
fn deleted_object_lingers_and_cannot_be_deleted_again() {
    let cloud =
        Simulator::start(Config { delete_delay: Duration::from_secs(3600), ..Config::default() })
            .unwrap();
    let path = format!(
        "{BALANCERS}/{}",
        cloud.call("POST", BALANCERS, balancer()).1["uuid"].as_str().unwrap()
    );
    assert_eq!(
        ["DELETE", "GET", "DELETE"].map(|method| cloud.call(method, &path, Value::Null).0),
        [204, 200, 404]
    );
}
