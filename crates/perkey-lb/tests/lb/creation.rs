//! One balancer and no leak, wherever a create or a delete is cut off.

use std::time::{Duration, Instant};

use cloudscale_sim::{Config, Fault, Gate, Kind, Rule};
use perkey_testing::wait_until;
use serde_json::json;

use crate::bed::{Bed, INTENT, annotation, key};

impl Bed {
    fn has_intent(&self, name: &str) -> bool {
        self.service(name)["metadata"]["annotations"][INTENT].is_string()
    }

    /// The next order for a balancer meets the fault.
    fn gate_order(&self, fault: fn(Gate) -> Fault) -> Gate {
        let gate = Gate::default();
        self.cloud.inject(Rule::once("POST", Kind::Balancer, fault(gate.clone())));
        gate
    }
}

#[test]
#[ignore = "needs kube-apiserver"]
fn service_change_racing_with_node_changes_makes_one_balancer() {
    let bed = Bed::with(Config { changing: Duration::from_millis(300), ..Config::default() }, 2);
    let gate = bed.gate_order(Fault::Hold);
    let _leader = bed.run(&[]);
    bed.create("web", &[]);
    wait_until("the order", || gate.reached());
    assert!(bed.has_intent("web"));
    for n in 3..9 {
        bed.add_node(n);
        bed.annotate("web", &[("name", &format!("name-{n}"))]);
        bed.api.delete(&format!("/api/v1/nodes/node-{}", n - 2));
        if n == 5 {
            gate.open();
        }
    }
    assert_eq!([bed.correct("web")], *bed.balancers());
    assert_eq!((bed.orders(), bed.has_intent("web")), (1, false));
}

#[test]
#[ignore = "needs kube-apiserver"]
fn edit_between_lookup_and_intent_stops_the_order() {
    let bed = Bed::new();
    let gate = Gate::default();
    bed.cloud.inject(Rule::once("GET", Kind::Server, Fault::Hold(gate.clone())));
    let _leader = bed.run(&[]);
    bed.create("web", &[]);
    wait_until("the last read before the intent", || gate.reached());
    bed.api.delete(&bed.path("web"));
    gate.open();
    wait_until("the Service to go", || !bed.exists("web"));
    assert_eq!(bed.writes().len(), 0);
}

#[test]
#[ignore = "needs kube-apiserver"]
fn uuid_is_stored_while_the_balancer_is_still_changing() {
    let bed = Bed::with(Config { changing: Duration::from_secs(3600), ..Config::default() }, 1);
    let gate = bed.gate_order(Fault::Hold);
    let _leader = bed.run(&[]);
    bed.create("web", &[]);
    wait_until("the order", || gate.reached());
    // From here on only the reply can tell the UUID, and the edit outdates the Service that was read.
    bed.cloud.inject(Rule::always(Fault::Status(500)));
    bed.annotate("web", &[("name", "edited")]);
    gate.open();
    wait_until("the UUID", || annotation(&bed.service("web"), "uuid").is_some());
    assert_eq!([annotation(&bed.service("web"), "uuid").unwrap()], *bed.balancers());
}

#[test]
#[ignore = "needs kube-apiserver"]
fn lost_reply_is_not_followed_by_a_second_order() {
    let bed = Bed::new();
    bed.cloud.inject(Rule::once("POST", Kind::Balancer, Fault::LoseReply));
    let _leader = bed.run(&["--create-timeout=1h"]);
    bed.create("web", &[]);
    assert_eq!([bed.correct("web")], *bed.balancers());
    assert_eq!((bed.orders(), bed.has_intent("web")), (1, false));
}

#[test]
#[ignore = "needs kube-apiserver"]
fn late_order_is_awaited_through_a_wiped_intent_and_a_rename() {
    let bed = Bed::new();
    let gate = bed.gate_order(Fault::LateUntil);
    let leader = bed.run(&["--create-timeout=1h"]);
    bed.create("web", &[]);
    bed.event("web", "CreateOutcomeUnknown", "504");
    wait_until("the sync to end", || leader.syncs("waiting") == 1);
    bed.api.patch(
        &bed.path("web"),
        &json!({ "metadata": { "annotations": { INTENT: null, key("name"): "new" } } }),
    );
    wait_until("another sync", || leader.syncs("waiting") == 2);
    gate.open();
    assert_eq!([bed.correct("web")], *bed.balancers());
    assert_eq!(bed.orders(), 1);
}

#[test]
#[ignore = "needs kube-apiserver"]
fn next_leader_keeps_the_finalizer_until_a_late_order_has_arrived_and_gone() {
    let bed = Bed::new();
    let gate = bed.gate_order(Fault::Hold);
    let mut first = bed.run(&[]);
    bed.create("web", &[]);
    wait_until("the order", || gate.reached());
    first.process.kill();
    bed.drop_claim();
    bed.api.delete(&bed.path("web"));

    let second = bed.run(&["--create-timeout=1h"]);
    wait_until("a sync", || second.syncs("waiting") == 1);
    assert!(bed.exists("web"));
    gate.open();
    wait_until("the Service to go", || !bed.exists("web"));
    assert_eq!((bed.orders(), bed.balancers().len(), bed.cloud.is_settled()), (1, 0, true));
}

#[test]
#[ignore = "needs kube-apiserver"]
fn next_leader_orders_again_after_the_time_out_and_deletes_the_twin() {
    let bed = Bed::new();
    let gate = bed.gate_order(Fault::Hold);
    let mut first = bed.run(&[]);
    bed.create("web", &[]);
    wait_until("the order", || gate.reached());
    first.process.kill();
    bed.drop_claim();

    let started = Instant::now();
    let _second = bed.run(&["--create-timeout=2s", "--drift-interval=200ms"]);
    wait_until("a second order", || bed.orders() == 2);
    assert!(started.elapsed() >= Duration::from_secs(2));
    let recorded = bed.correct("web");
    gate.open();
    bed.event("web", "DeletingTwinLoadBalancer", "");
    assert_eq!(bed.balancers(), [recorded]);
}

#[test]
#[ignore = "needs kube-apiserver"]
fn refused_order_is_repeated_without_the_time_out() {
    let bed = Bed::new();
    for status in [429, 400] {
        bed.cloud.inject(Rule::once("POST", Kind::Balancer, Fault::Status(status)));
    }
    let _leader = bed.run(&["--create-timeout=1h"]);
    bed.create("web", &[]);
    assert_eq!([bed.correct("web")], *bed.balancers());
    assert_eq!(bed.orders(), 3);
}

#[test]
#[ignore = "needs kube-apiserver"]
fn failed_lookup_neither_creates_nor_drops_the_finalizer() {
    let bed = Bed::new();
    let leader = bed.run(&[]);
    bed.create("web", &[]);
    bed.correct("web");
    let faults = [
        Fault::Status(500),
        Fault::LoseRequest,
        Fault::Reply(404, "<html>".into()),
        Fault::Reply(200, "[]".into()),
    ];
    for deleting in [false, true] {
        for fault in &faults {
            // The last of these is a list that omits the balancer, followed by a reply that is no balancer.
            bed.cloud
                .replace_faults(Rule::always(fault.clone()).method("GET").kind(Kind::Balancer));
            if deleting {
                bed.api.delete(&bed.path("web"));
            }
            bed.poke(&leader, "web", "failed");
        }
        assert_eq!((bed.orders(), bed.balancers().len(), bed.exists("web")), (1, 1, true));
    }
    bed.cloud.heal();
    bed.api.request(
        "PATCH",
        &bed.path("web"),
        Some(&json!({ "metadata": { "labels": { "try": "again" } } })),
    );
    wait_until("the Service to go", || !bed.exists("web"));
    assert_eq!(bed.balancers().len(), 0);
}

#[test]
#[ignore = "needs kube-apiserver"]
fn finalizer_outlasts_a_late_delete_and_ignores_bad_annotations() {
    let bed = Bed::with(Config { delete_delay: Duration::from_secs(1), ..Config::default() }, 2);
    let _leader = bed.run(&[]);
    bed.create("web", &[]);
    bed.correct("web");
    let bad = ["uuid", "floating-ips", "node-selector", "health-monitor-http", "zone"]
        .map(|suffix| (suffix, "not / valid"));
    bed.annotate("web", &bad);
    bed.delete("web");
    assert_eq!(bed.balancers().len(), 0);
}
