//! What goes wrong for one Service is named in an event, and holds up no other.

use cloudscale_sim::{Config, Fault, Kind, READ_ONLY_TOKEN, Rule, Simulator, TOKEN};
use perkey_testing::wait_until;
use serde_json::{Value, json};

use crate::bed::{Bed, text};
use crate::replica::Replica;

#[test]
#[ignore = "needs kube-apiserver"]
fn stuck_balancer_is_named_and_holds_up_nobody() {
    let bed = Bed::new();
    let stuck = bed.serve_as_upstream(&bed.create("stuck", &[]), 2);
    bed.cloud.pin_status(&stuck, Some("changing"));
    let mut leader = bed.run(&["--concurrency=1", "--create-timeout=1h"]);
    bed.event("stuck", "WaitingForLoadBalancer", &stuck);
    bed.create("other", &[]);
    let other = bed.correct("other");
    leader.process.terminate();

    let _leader = bed.run(&["--create-timeout=300ms"]);
    let event = bed.event("stuck", "SyncLoadBalancerFailed", &stuck);
    assert!(text(&event["message"]).contains("still changing"));
    bed.delete("stuck");
    assert_eq!(bed.balancers(), [other]);
}

#[test]
#[ignore = "needs kube-apiserver"]
fn node_without_a_server_is_named_and_holds_up_nobody() {
    let bed = Bed::new();
    let served = bed.serve_as_upstream(&bed.create("served", &[]), 2);
    // A second server of its name hides which one node-2 is. Its member must stay.
    bed.api.delete("/api/v1/nodes/node-2");
    bed.register("node-2", None, "10.0.0.2");
    bed.cloud.add_server("node-2", "lpg1", &["10.0.0.22"]);
    bed.register("ghost", Some("cloudscale://00000000-0000-4000-8000-000000000000"), "10.0.0.50");
    bed.register("alien", Some("other://../servers"), "10.0.0.51");
    bed.register("nameless", None, "10.0.0.52");
    let _leader = bed.run(&[]);
    bed.create("new", &[]);
    for node in ["node-2", "ghost", "alien", "nameless"] {
        bed.event("new", "NodeWithoutServer", &format!("Node {node} "));
    }
    bed.add_node(3);
    bed.expect(
        &bed.ready("new"),
        Kind::Member,
        "/address",
        &[json!("10.0.0.1"), json!("10.0.0.3")],
    );
    bed.expect(
        &served,
        Kind::Member,
        "/address",
        &[json!("10.0.0.1"), json!("10.0.0.2"), json!("10.0.0.3")],
    );

    bed.create("lost", &[("node-selector", "name=ghost")]);
    bed.event("lost", "SyncLoadBalancerFailed", "Node ghost");
    assert_eq!(bed.orders(), 1);
}

#[test]
#[ignore = "needs kube-apiserver"]
fn unfit_service_is_told_why_and_orders_nothing() {
    let bed = Bed::new();
    let _leader = bed.run(&["--concurrency=1"]);
    bed.create("null", &[("health-monitor-http", "null")]);
    bed.create_with("sctp", &[], json!({ "ports": [{ "port": 9, "protocol": "SCTP" }] }));
    bed.create_with("portless", &[], json!({ "allocateLoadBalancerNodePorts": false }));
    bed.create("other", &[]);
    bed.correct("other");
    for (name, cause) in [
        ("null", "loadbalancer-health-monitor-http"),
        ("sctp", "SCTP"),
        ("portless", "no node port"),
    ] {
        assert_eq!(bed.event(name, "SyncLoadBalancerFailed", cause)["type"], "Warning");
        bed.delete(name);
    }
    assert_eq!(bed.orders(), 1);
}

#[test]
#[ignore = "needs kube-apiserver"]
fn value_that_the_cloud_rejects_tears_nothing_down() {
    let bed = Bed::new();
    bed.serve_as_upstream(&bed.create("web", &[]), 2);
    let _leader = bed.run(&[]);
    bed.annotate("web", &[("pool-algorithm", "fastest")]);
    bed.event("web", "SyncLoadBalancerFailed", "algorithm");
    bed.annotate("web", &[("pool-algorithm", "round_robin"), ("listener-protocol", "quic")]);
    bed.event("web", "SyncLoadBalancerFailed", "listener quic/80");
    assert!(bed.writes().iter().all(|write| write.method == "POST"));
    assert_eq!(bed.flaw(&bed.service("web")), None);
}

#[test]
#[ignore = "needs kube-apiserver"]
fn read_only_token_is_named_as_the_cause() {
    let bed = Bed::new();
    let _leader =
        Replica::start(bed.command().env("CLOUDSCALE_ACCESS_TOKEN", READ_ONLY_TOKEN), &[]);
    bed.create("web", &[]);
    bed.event("web", "SyncLoadBalancerFailed", "CLOUDSCALE_ACCESS_TOKEN");
}

#[test]
#[ignore = "needs kube-apiserver"]
fn token_reaches_no_log_no_event_and_no_other_host() {
    let bed = Bed::new();
    let elsewhere = Simulator::start(Config::default()).unwrap();
    let balancer = bed.serve_as_upstream(&bed.create("web", &[]), 2);
    let mut leader = Replica::start(
        bed.command().env("RUST_LOG", "trace").env("HTTP_PROXY", elsewhere.url()),
        &["--claim-ttl=10m"],
    );
    wait_until("a sync", || leader.syncs("done") == 1);

    let fail_with = |fault, needle| {
        bed.cloud.replace_faults(Rule::always(fault));
        bed.poke(&leader, "web", "failed");
        bed.event("web", "SyncLoadBalancerFailed", needle);
    };
    fail_with(Fault::Redirect(format!("{}v1/load-balancers", elsewhere.url())), "status 307");
    fail_with(
        Fault::Reply(502, format!("Authorization: Bearer {TOKEN}\n\x1b[2J")),
        "Bearer [token]",
    );
    fail_with(Fault::Reply(200, json!(TOKEN).to_string()), "string \"[token]\"");

    // The cloud now says that the balancer lives elsewhere, and under another name.
    let listed = Value::from(bed.cloud.all(Kind::Balancer))
        .to_string()
        .replace(bed.cloud.url(), elsewhere.url());
    bed.cloud
        .replace_faults(Rule::always(Fault::Reply(200, listed)).method("GET").kind(Kind::Balancer));
    bed.annotate("web", &[("name", "renamed")]);
    bed.expect(&balancer, Kind::Balancer, "/name", &[json!("renamed")]);

    let metrics = leader.get("/metrics");
    leader.process.terminate();
    let (log, events) = (leader.process.log(), bed.api.get("/api/v1/events").to_string());
    assert!(log.contains("cloud request") && !log.contains('\x1b'));
    assert!([log, events, metrics].iter().all(|text| !text.contains(TOKEN)));
    assert_eq!(elsewhere.requests().len(), 0);
}
