//! Floating IPs, and who keeps one that two Services name.

use cloudscale_sim::{Fault, Gate, Kind, Rule};
use perkey_testing::wait_until;
use serde_json::json;

use crate::bed::{Bed, text};

const V4: &str = r#"["192.0.2.1/32"]"#;

impl Bed {
    fn with_floating_ips() -> Self {
        let bed = Self::new();
        bed.cloud.add_floating_ip("192.0.2.1/32", Some("lpg"));
        bed.cloud.add_floating_ip("2001:db8:f::/56", None);
        bed
    }

    fn holders(&self) -> Vec<String> {
        self.cloud
            .all(Kind::FloatingIp)
            .iter()
            .map(|ip| text(&ip["load_balancer"]["uuid"]).to_owned())
            .collect()
    }

    fn assignments(&self) -> usize {
        self.writes().iter().filter(|write| write.kind == Some(Kind::FloatingIp)).count()
    }
}

#[test]
#[ignore = "needs kube-apiserver"]
fn floating_ips_are_assigned_and_never_unassigned() {
    let bed = Bed::with_floating_ips();
    bed.cloud.call(
        "PATCH",
        "floating-ips/192.0.2.1",
        json!({ "server": bed.cloud.all(Kind::Server)[0]["uuid"] }),
    );
    let _leader = bed.run(&[]);
    bed.create("web", &[("floating-ips", V4)]);
    let balancer = bed.correct("web");
    assert_eq!(bed.holders(), [&balancer, ""]);
    bed.annotate("web", &[("floating-ips", r#"["192.0.2.9/32", "2001:DB8:f:0::/56"]"#)]);
    bed.event("web", "SyncLoadBalancerFailed", "floating IP 192.0.2.9/32");
    assert_eq!((bed.holders(), bed.assignments()), (vec![balancer; 2], 2));
}

#[test]
#[ignore = "needs kube-apiserver"]
fn present_holder_keeps_working_until_it_lets_go() {
    let bed = Bed::with_floating_ips();
    let _leader = bed.run(&[]);
    bed.create("older", &[]);
    bed.create("holder", &[("floating-ips", V4)]);
    let (older, holder) = (bed.correct("older"), bed.correct("holder"));
    bed.annotate("older", &[("floating-ips", V4)]);
    bed.event(
        "older",
        "SyncLoadBalancerFailed",
        &format!("stays with Service {}/holder", bed.namespace),
    );
    bed.add_node(3);
    assert_eq!([bed.correct("older"), bed.correct("holder")], [&*older, &*holder]);
    assert_eq!(bed.holders()[0], holder);
    bed.delete("holder");
    wait_until("the address to move", || bed.holders()[0] == older);
}

#[test]
#[ignore = "needs kube-apiserver"]
fn two_services_racing_for_a_free_address_assign_it_once() {
    let bed = Bed::with_floating_ips();
    let gate = Gate::default();
    bed.cloud.inject(Rule::once("PATCH", Kind::FloatingIp, Fault::Hold(gate.clone())));
    let leader = bed.run(&[]);
    bed.create("first", &[("floating-ips", V4)]);
    wait_until("the first assignment", || gate.reached());
    bed.create("second", &[("floating-ips", V4)]);
    wait_until("the second to queue or write", || {
        leader.metric("lock_waiters") == 1 || bed.assignments() == 2
    });
    gate.open();
    assert_eq!(bed.assignments(), 1);
    bed.event("second", "SyncLoadBalancerFailed", "stays with");
    assert_eq!(bed.holders()[0], bed.ready("first"));
}

#[test]
#[ignore = "needs kube-apiserver"]
fn address_on_another_clusters_balancer_stays_there() {
    let bed = Bed::with_floating_ips();
    let theirs = bed.plant_tagged("elsewhere", "some-uid");
    bed.cloud.call("PATCH", "floating-ips/192.0.2.1", json!({ "load_balancer": theirs }));
    let _leader = bed.run(&[]);
    bed.create("web", &[("floating-ips", V4)]);
    bed.event("web", "SyncLoadBalancerFailed", "stays with cluster");
    bed.correct("web");
    assert_eq!(bed.assignments(), 0);
}
