//! Members follow the Nodes, and drift is repaired.

use cloudscale_sim::{Config, Kind, SUBNET_A};
use perkey_testing::wait_until;
use serde_json::{Value, json};

use crate::bed::{Bed, text};

impl Bed {
    fn expect_members(&self, balancer: &str, addresses: &[&str]) {
        self.expect(
            balancer,
            Kind::Member,
            "/address",
            &Vec::from_iter(addresses.iter().map(|&address| json!(address))),
        );
    }

    fn edit_node(&self, n: u8, changes: Value) {
        self.api.patch(&format!("/api/v1/nodes/node-{n}"), &changes);
    }
}

#[test]
#[ignore = "needs kube-apiserver"]
fn members_follow_labels_taints_and_deletion() {
    let bed = Bed::with(Config::default(), 5);
    let _leader = bed.run(&[]);
    bed.create("web", &[("node-selector", "!spot")]);
    let balancer = bed.correct("web");
    bed.edit_node(1, json!({ "metadata": { "labels": { "spot": "yes" } } }));
    bed.expect_members(&balancer, &["10.0.0.2", "10.0.0.3", "10.0.0.4", "10.0.0.5"]);
    bed.edit_node(5, json!({ "spec": { "unschedulable": true } }));
    bed.edit_node(2, json!({ "metadata": { "labels": { "node.kubernetes.io/exclude-from-external-load-balancers": "" } } }));
    bed.edit_node(3, json!({ "spec": { "taints": [{ "key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule" }] } }));
    bed.api.delete("/api/v1/nodes/node-4");
    bed.expect_members(&balancer, &["10.0.0.5"]);

    bed.annotate("web", &[("node-selector", "spot")]);
    bed.expect_members(&balancer, &["10.0.0.1"]);
    assert_eq!(
        Vec::from_iter(bed.writes().iter().rev().take(2).map(|write| write.method.as_str())),
        ["DELETE", "POST"]
    );
    bed.annotate("web", &[("node-selector", "nothing")]);
    bed.event("web", "NoValidNodes", "node-selector");
    bed.expect_members(&balancer, &[]);
}

#[test]
#[ignore = "needs kube-apiserver"]
fn each_private_address_is_a_member_and_zones_must_agree() {
    let bed = Bed::with(Config::default(), 1);
    bed.cloud.add_server("dual", "rma1", &["10.1.0.7", "fd00::7"]);
    bed.register("dual", None, "10.9.9.9");
    let _leader = bed.run(&[]);
    let port = bed.create("web", &[])["spec"]["ports"][0]["nodePort"].take();
    bed.event("web", "SyncLoadBalancerFailed", "several zones (lpg1, rma1)");
    assert_eq!(bed.orders(), 0);
    bed.annotate("web", &[("zone", "rma1")]);
    let names = ["10.0.0.1", "10.1.0.7", "[fd00::7]"].map(|host| json!(format!("{host}:{port}")));
    bed.expect(&bed.ready("web"), Kind::Member, "/name", &names);
}

#[test]
#[ignore = "needs kube-apiserver"]
fn drift_is_repaired_on_the_timer() {
    let bed = Bed::new();
    let _leader = bed.run(&["--drift-interval=300ms"]);
    bed.create("web", &[]);
    let balancer = bed.correct("web");
    let call = |method, kind, body| {
        let object = bed.under(&balancer, kind).remove(0);
        assert_eq!(
            bed.cloud.call(method, text(&object["href"]).split_once("/v1/").unwrap().1, body).0,
            204
        );
    };
    let pool = bed.under(&balancer, Kind::Pool).remove(0);
    let stray =
        json!({ "name": "stray", "address": "10.0.9.9", "subnet": SUBNET_A, "protocol_port": 1 });
    call("PATCH", Kind::Member, json!({ "enabled": false }));
    bed.plant(&format!("load-balancers/pools/{}/members", text(&pool["uuid"])), stray);
    call("PATCH", Kind::Balancer, json!({ "name": "by hand" }));
    call("PATCH", Kind::Listener, json!({ "timeout_client_data_ms": 1 }));
    call("DELETE", Kind::Monitor, Value::Null);
    assert_eq!(bed.correct("web"), balancer);
    call("DELETE", Kind::Balancer, Value::Null);
    assert_eq!([bed.correct("web")], *bed.balancers());
}

#[test]
#[ignore = "needs kube-apiserver"]
fn syncs_share_their_lists_and_write_nothing() {
    let bed = Bed::new();
    let ports = json!({ "ports": [{ "name": "a", "port": 80 }, { "name": "b", "port": 443 }] });
    for n in 0..20 {
        bed.serve_as_upstream(&bed.create_with(&format!("web-{n}"), &[], ports.clone()), 2);
    }
    let leader = bed.run(&[]);
    wait_until("the start-up", || leader.syncs("done") == 20 && leader.metric("sweeps_total") == 1);
    assert_eq!(bed.cloud.requests().len(), 5 + 20 * 2);
    bed.poke(&leader, "web-0", "done");
    assert_eq!((bed.cloud.requests().len(), bed.writes().len()), (45 + 7, 0));

    bed.add_node(3);
    wait_until("the new members", || leader.syncs("done") == 41);
    assert_eq!((bed.cloud.requests().len(), bed.writes().len()), (52 + 45 + 40, 40));
}
