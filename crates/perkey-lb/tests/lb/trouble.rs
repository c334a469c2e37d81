//! What goes wrong for one Service is named in an event, and holds up no other.

use cloudscale_sim::{Config, Fault, Kind, READ_ONLY_TOKEN, Rule, Simulator, TOKEN};
use perkey_testing::wait_until;
use serde_json::{Value, json};

use crate::fixture::{Fixture, text};
use crate::replica::Replica;

#[test]
#[ignore = "needs kube-apiserver"]
fn stuck_balancer_is_named_and_holds_up_nobody() {
    let fixture = Fixture::new();
    let stuck = fixture.serve_as_upstream(&fixture.create("stuck", &[]), 2);
    fixture.cloud.pin_status(&stuck, Some("changing"));
    let mut leader = fixture.run(&["--concurrency=1", "--create-timeout=1h"]);
    fixture.event("stuck", "WaitingForLoadBalancer", &stuck);
    fixture.create("other", &[]);
    let other = fixture.correct("other");
    leader.process.terminate();

    let _leader = fixture.run(&["--create-timeout=300ms"]);
    let event = fixture.event("stuck", "SyncLoadBalancerFailed", &stuck);
    assert!(text(&event["message"]).contains("still changing"));
    fixture.delete("stuck");
    assert_eq!(fixture.balancers(), [other]);
}

#[test]
#[ignore = "needs kube-apiserver"]
fn node_without_a_server_is_named_and_holds_up_nobody() {
    let fixture = Fixture::new();
    let served = fixture.serve_as_upstream(&fixture.create("served", &[]), 2);
    // A second server of its name hides which one node-2 is. Its member must stay.
    fixture.api.delete("/api/v1/nodes/node-2");
    fixture.register("node-2", None, "10.0.0.2");
    fixture.cloud.add_server("node-2", "lpg1", &["10.0.0.22"]);
    fixture.register(
        "ghost",
        Some("cloudscale://00000000-0000-4000-8000-000000000000"),
        "10.0.0.50",
    );
    fixture.register("alien", Some("other://../servers"), "10.0.0.51");
    fixture.register("nameless", None, "10.0.0.52");
    let _leader = fixture.run(&[]);
    fixture.create("new", &[]);
    for node in ["node-2", "ghost", "alien", "nameless"] {
        fixture.event("new", "NodeWithoutServer", &format!("Node {node} "));
    }
    fixture.add_node(3);
    fixture.expect(
        &fixture.ready("new"),
        Kind::Member,
        "/address",
        &[json!("10.0.0.1"), json!("10.0.0.3")],
    );
    fixture.expect(
        &served,
        Kind::Member,
        "/address",
        &[json!("10.0.0.1"), json!("10.0.0.2"), json!("10.0.0.3")],
    );

    fixture.create("lost", &[("node-selector", "name=ghost")]);
    fixture.event("lost", "SyncLoadBalancerFailed", "Node ghost");
    assert_eq!(fixture.orders(), 1);
}

#[test]
#[ignore = "needs kube-apiserver"]
fn unfit_service_is_told_why_and_orders_nothing() {
    let fixture = Fixture::new();
    let _leader = fixture.run(&["--concurrency=1"]);
    fixture.create("null", &[("health-monitor-http", "null")]);
    fixture.create_with("sctp", &[], json!({ "ports": [{ "port": 9, "protocol": "SCTP" }] }));
    fixture.create_with("portless", &[], json!({ "allocateLoadBalancerNodePorts": false }));
    fixture.create("other", &[]);
    fixture.correct("other");
    for (name, cause) in [
        ("null", "loadbalancer-health-monitor-http"),
        ("sctp", "SCTP"),
        ("portless", "no node port"),
    ] {
        assert_eq!(fixture.event(name, "SyncLoadBalancerFailed", cause)["type"], "Warning");
        fixture.delete(name);
    }
    assert_eq!(fixture.orders(), 1);
}

#[test]
#[ignore = "needs kube-apiserver"]
fn value_that_the_cloud_rejects_tears_nothing_down() {
    let fixture = Fixture::new();
    fixture.serve_as_upstream(&fixture.create("web", &[]), 2);
    let _leader = fixture.run(&[]);
    fixture.annotate("web", &[("pool-algorithm", "fastest")]);
    fixture.event("web", "SyncLoadBalancerFailed", "algorithm");
    fixture.annotate("web", &[("pool-algorithm", "round_robin"), ("listener-protocol", "quic")]);
    fixture.event("web", "SyncLoadBalancerFailed", "listener quic/80");
    assert!(fixture.writes().iter().all(|write| write.method == "POST"));
    assert_eq!(fixture.mismatch(&fixture.service("web")), None);
}

#[test]
#[ignore = "needs kube-apiserver"]
fn read_only_token_is_named_as_the_cause() {
    let fixture = Fixture::new();
    let _leader =
        Replica::start(fixture.command().env("CLOUDSCALE_ACCESS_TOKEN", READ_ONLY_TOKEN), &[]);
    fixture.create("web", &[]);
    fixture.event("web", "SyncLoadBalancerFailed", "CLOUDSCALE_ACCESS_TOKEN");
}

#[test]
#[ignore = "needs kube-apiserver"]
fn token_reaches_no_log_no_event_and_no_other_host() {
    let fixture = Fixture::new();
    let elsewhere = Simulator::start(Config::default()).unwrap();
    let balancer = fixture.serve_as_upstream(&fixture.create("web", &[]), 2);
    let mut leader = Replica::start(
        fixture.command().env("RUST_LOG", "trace").env("HTTP_PROXY", elsewhere.url()),
        &["--claim-ttl=10m"],
    );
    wait_until("a sync", || leader.syncs("done") == 1);

    let fail_with = |fault, needle| {
        fixture.cloud.replace_faults(Rule::always(fault));
        fixture.poke(&leader, "web", "failed");
        fixture.event("web", "SyncLoadBalancerFailed", needle);
    };
    fail_with(Fault::Redirect(format!("{}v1/load-balancers", elsewhere.url())), "status 307");
    fail_with(
        Fault::Reply(502, format!("Authorization: Bearer {TOKEN}\n\x1b[2J")),
        "Bearer [token]",
    );
    fail_with(Fault::Reply(200, json!(TOKEN).to_string()), "string \"[token]\"");

    // The cloud now says that the balancer lives elsewhere, and under another name.
    let listed = Value::from(fixture.cloud.all(Kind::Balancer))
        .to_string()
        .replace(fixture.cloud.url(), elsewhere.url());
    fixture
        .cloud
        .replace_faults(Rule::always(Fault::Reply(200, listed)).method("GET").kind(Kind::Balancer));
    fixture.annotate("web", &[("name", "renamed")]);
    fixture.expect(&balancer, Kind::Balancer, "/name", &[json!("renamed")]);

    let metrics = leader.get("/metrics");
    leader.process.terminate();
    let (log, events) = (leader.process.log(), fixture.api.get("/api/v1/events").to_string());
    assert!(log.contains("cloud request") && !log.contains('\x1b'));
    assert!([log, events, metrics].iter().all(|text| !text.contains(TOKEN)));
    assert_eq!(elsewhere.requests().len(), 0);
}
