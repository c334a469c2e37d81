//! Balancers that exist already, and whose they are.

use cloudscale_sim::Kind;
use perkey_testing::wait_until;
use serde_json::{Value, json};

use crate::bed::{Bed, INTENT, ingress, key};

impl Bed {
    /// As `kubectl get -o yaml`, a new name and `kubectl apply` would.
    fn copy(&self, from: &str, to: &str) {
        let original = self.service(from)["metadata"].take();
        let metadata = json!({ "name": to, "annotations": original["annotations"], "finalizers": original["finalizers"] });
        let spec = json!({ "type": "LoadBalancer", "ports": [{ "port": 8080 }] });
        self.api.post(&self.services(), &json!({ "metadata": metadata, "spec": spec }));
    }
}

#[test]
#[ignore = "needs kube-apiserver"]
fn upstream_balancers_are_adopted_with_no_write() {
    let bed = Bed::new();
    let dns = json!([{ "name": "a", "port": 53 }, { "name": "b", "port": 53, "protocol": "UDP" }]);
    let full = bed.serve_as_upstream(&bed.create_with("full", &[], json!({ "ports": dns })), 2);
    let spec = json!({ "ports": [{ "port": 80 }], "externalTrafficPolicy": "Local" });
    bed.serve_as_upstream(&bed.create_with("local", &[("name", "custom")], spec), 2);
    let unrecorded = bed.build_as_upstream(&bed.create("unrecorded", &[]), 2);
    bed.cloud.add_floating_ip("192.0.2.1/32", None);
    bed.cloud.call("PATCH", "floating-ips/192.0.2.1", json!({ "load_balancer": full }));
    bed.cloud.set_down(&["10.0.0.2"]);
    let before = [bed.service("full"), bed.service("local")];

    let leader = bed.run(&["--delete-orphans"]);
    wait_until("three syncs and a sweep", || {
        leader.syncs("done") == 3 && leader.metric("sweeps_total") == 1
    });
    assert_eq!(bed.ready("unrecorded"), unrecorded);
    assert_eq!(bed.writes().len(), 0);
    assert_eq!([bed.service("full"), bed.service("local")], before);

    bed.delete("full");
    bed.delete("local");
    assert_eq!(bed.balancers(), [unrecorded]);
}

#[test]
#[ignore = "needs kube-apiserver"]
fn copy_of_a_service_leaves_the_balancer_untouched() {
    let bed = Bed::new();
    bed.serve_as_upstream(&bed.create("adopted", &[]), 2);
    bed.serve_as_upstream(&bed.create("named", &[("name", "custom")]), 2);
    let _leader = bed.run(&[]);
    bed.create("created", &[]);
    bed.correct("created");
    for name in ["adopted", "named", "created"] {
        let (balancer, copy) = (bed.correct(name), format!("copy-of-{name}"));
        let writes = bed.writes().len();
        bed.copy(name, &copy);
        let refusal = format!("balancer {balancer} belongs to Service {}/{name}", bed.namespace);
        bed.event(&copy, "SyncLoadBalancerFailed", &refusal);
        assert!(ingress(&bed.service(&copy)).is_empty());
        bed.delete(&copy);
        assert_eq!((bed.writes().len(), bed.correct(name)), (writes, balancer));
    }
}

#[test]
#[ignore = "needs kube-apiserver"]
fn intent_copied_from_another_service_holds_nothing_up() {
    let bed = Bed::new();
    bed.create("web", &[]);
    bed.api.patch(
        &bed.path("web"),
        &json!({ "metadata": { "annotations": { INTENT: "another-uid/1" } } }),
    );
    let _leader = bed.run(&["--create-timeout=1h"]);
    bed.correct("web");
}

#[test]
#[ignore = "needs kube-apiserver"]
fn balancer_of_another_cluster_is_refused() {
    let bed = Bed::new();
    let theirs = bed.plant_tagged("elsewhere", "some-uid");
    let _leader = bed.run(&["--delete-orphans", "--cluster-id=here"]);
    for (name, pair) in
        [("by-uuid", ("uuid", &*theirs)), ("by-name", ("name", "k8s-service-some-uid"))]
    {
        bed.create(name, &[pair]);
        bed.event(
            name,
            "SyncLoadBalancerFailed",
            &format!("{theirs} belongs to cluster \"elsewhere\""),
        );
        bed.delete(name);
    }
    assert_eq!(bed.writes().len(), 0);
}

#[test]
#[ignore = "needs kube-apiserver"]
fn restored_service_inherits_its_balancer() {
    let bed = Bed::new();
    let mut leader = bed.run(&[]);
    bed.create("web", &[]);
    let balancer = bed.correct("web");
    leader.process.terminate();
    bed.remove(&bed.path("web"));

    let uid = bed.create("web", &[("uuid", &balancer)])["metadata"]["uid"].take();
    let _leader = bed.run(&["--delete-orphans"]);
    assert_eq!(bed.correct("web"), balancer);
    bed.expect(&balancer, Kind::Balancer, "/tags/perkey-service-uid", &[uid]);
    assert_eq!(bed.orders(), 1);
}

#[test]
#[ignore = "needs kube-apiserver"]
fn uuid_annotation_chooses_among_upstream_duplicates() {
    let bed = Bed::new();
    let service = bed.create("web", &[]);
    let [first, second] = [(); 2].map(|()| bed.build_as_upstream(&service, 2));
    let _leader = bed.run(&[]);
    bed.event("web", "SyncLoadBalancerFailed", "several balancers match");
    bed.annotate("web", &[("uuid", &second)]);
    assert_eq!(bed.correct("web"), second);
    bed.event("web", "DuplicateLoadBalancer", &first);
    assert_eq!(bed.writes().len(), 0);
    bed.delete("web");
    assert_eq!(bed.balancers().len(), 0);
}

#[test]
#[ignore = "needs kube-apiserver"]
fn losing_the_uuid_while_renaming_makes_no_second_balancer() {
    let bed = Bed::new();
    bed.serve_as_upstream(&bed.create("adopted", &[("name", "old")]), 2);
    bed.create("created", &[("name", "older")]);
    let _leader = bed.run(&[]);
    for name in ["adopted", "created"] {
        let balancer = bed.correct(name);
        let annotations = json!({ key("uuid"): Value::Null, key("name"): format!("new-{name}") });
        bed.api.patch(&bed.path(name), &json!({ "metadata": { "annotations": annotations } }));
        assert_eq!(bed.correct(name), balancer);
    }
    assert_eq!(bed.balancers().len(), 2);
}

#[test]
#[ignore = "needs kube-apiserver"]
fn source_ranges_of_an_adopted_balancer_need_the_flag() {
    let bed = Bed::new();
    let service =
        bed.create_with("web", &[], json!({ "loadBalancerSourceRanges": ["192.0.2.0/24"] }));
    let balancer = bed.serve_as_upstream(&service, 2);
    let mut leader = bed.run(&[]);
    assert_eq!(
        bed.event("web", "SourceRangesNotEnforced", "source ranges are not enforced")["type"],
        "Warning"
    );
    assert!(leader.process.terminate().success());
    assert_eq!(bed.writes().len(), 0);
    let _leader = bed.run(&["--enforce-source-ranges"]);
    bed.expect(&balancer, Kind::Listener, "/allowed_cidrs", &[json!(["192.0.2.0/24"])]);
}
