//! Orphans.

use cloudscale_sim::{Fault, Gate, Kind, Rule};
use perkey_testing::wait_until;
use serde_json::json;

use crate::bed::Bed;

#[test]
#[ignore = "needs kube-apiserver"]
fn orphans_are_reported_and_deleted_only_with_the_flag() {
    let bed = Bed::new();
    let [orphan, named] = ["gone", "restored"].map(|uid| bed.plant_tagged(&bed.cluster_id(), uid));
    let theirs = bed.plant_tagged("elsewhere", "gone");
    let untagged =
        bed.plant("load-balancers", json!({ "name": "k8s-service-gone", "flavor": "lb-standard" }));
    bed.create("broken", &[("uuid", &named), ("node-selector", "(")]);

    let mut leader = bed.run(&[]);
    assert_eq!(bed.event("kube-system", "OrphanedLoadBalancer", &orphan)["type"], "Warning");
    wait_until("the sweep to end", || leader.metric("sweeps_total") == 1);
    assert_eq!((leader.metric("orphans"), bed.writes().len()), (1, 0));
    leader.process.terminate();

    let leader = bed.run(&["--delete-orphans"]);
    wait_until("the sweep to end", || leader.metric("sweeps_total") == 1);
    assert_eq!((leader.metric("orphans"), bed.balancers()), (0, vec![named, theirs, untagged]));
}

/// Without the lock on the balancer, the Service takes it over while the DELETE is on its way.
#[test]
#[ignore = "needs kube-apiserver"]
fn reconciler_cannot_take_over_what_the_sweep_is_deleting() {
    let bed = Bed::new();
    let orphan = bed.plant_tagged(&bed.cluster_id(), "gone");
    let gate = Gate::default();
    bed.cloud.inject(Rule::once("DELETE", Kind::Balancer, Fault::Hold(gate.clone())));
    let leader = bed.run(&["--delete-orphans"]);
    wait_until("the sweep's DELETE", || gate.reached());
    bed.create("web", &[("uuid", &orphan)]);
    wait_until("the sync to queue or write", || {
        leader.metric("lock_waiters") == 1 || bed.writes().len() > 1
    });
    assert_eq!(bed.writes().len(), 1, "the Service took over a balancer that is being deleted");
    gate.open();
    let balancer = bed.correct("web");
    assert_ne!(balancer, orphan);
    assert_eq!(bed.balancers(), [balancer]);
}

#[test]
#[ignore = "needs kube-apiserver"]
fn sweep_spares_a_balancer_that_is_named_after_it_began() {
    let bed = Bed::new();
    let orphan = bed.plant_tagged(&bed.cluster_id(), "gone");
    let (list, read) = (Gate::default(), Gate::default());
    list.open();
    for gate in [&list, &read] {
        bed.cloud.inject(Rule::once("GET", Kind::Balancer, Fault::Hold(gate.clone())));
    }
    let _leader = bed.run(&["--delete-orphans"]);
    wait_until("the sweep to read its suspect", || read.reached());
    bed.create("web", &[("uuid", &orphan)]);
    read.open();
    assert_eq!(bed.correct("web"), orphan);
}
