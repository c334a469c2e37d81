use serde_json::Value;

use super::addresses::PROVIDED_IP;
use super::decide::{INSTANCE_TYPE, ZONE};
use super::*;
use crate::cli::Controllers;
use crate::cloud::Server;

const ALL: Controllers = Controllers { service: true, node: true, lifecycle: true };

fn id(n: u8) -> Uuid {
    Uuid::from_u128(n.into())
}

fn server(n: u8, name: &str) -> Server {
    let addresses =
        |all: &[String]| Value::from_iter(all.iter().map(|ip| json!({ "address": ip })));
    let public = addresses(&[format!("192.0.2.{n}"), format!("2001:db8::{n}")]);
    let private = json!({ "type": "private", "addresses": addresses(&[format!("10.0.0.{n}")]) });
    let server = json!({
        "uuid": id(n), "name": name, "status": "running", "zone": { "slug": "lpg1" }, "flavor": { "slug": "flex" },
        "interfaces": [{ "type": "public", "addresses": public }, private, private],
    });
    serde_json::from_value(server).unwrap()
}

/// As its kubelet registers it.
fn joining(name: &str) -> Node {
    let taints = json!([{ "key": UNINITIALIZED_TAINT, "effect": "NoSchedule" }, { "key": "own", "effect": "NoSchedule" }]);
    serde_json::from_value(
        json!({ "metadata": { "name": name }, "spec": { "taints": taints }, "status": {} }),
    )
    .unwrap()
}

fn providing(mut node: Node, text: &str) -> Node {
    node.annotations_mut().insert(PROVIDED_IP.into(), text.into());
    node
}

fn ready(mut node: Node) -> Node {
    let conditions =
        serde_json::from_value(json!([{ "type": "Ready", "status": "True" }])).unwrap();
    node.status.get_or_insert_default().conditions = conditions;
    node
}

/// The decision for the first Node.
fn decide(nodes: &[Node], servers: &[Server], last_seen: Option<u8>) -> Decision {
    let last_seen = last_seen.map(id);
    let project = Project::new(servers, nodes.iter().zip([last_seen, None, None]));
    Decision::new(&nodes[0], ALL, Some(&project), last_seen)
}

fn initialised(n: u8, name: &str) -> Node {
    let mut node = joining(name);
    let decision = decide(std::slice::from_ref(&node), &[server(n, name)], None);
    let patch: Node = serde_json::from_value(decision.patch(&node).unwrap()).unwrap();
    (node.metadata.labels, node.spec) = (patch.metadata.labels, patch.spec);
    node.status.get_or_insert_default().addresses = decision.addresses;
    node
}

#[test]
fn new_node_gets_addresses_id_and_labels_and_then_needs_nothing() {
    assert_eq!(
        decide(&[joining("a")], &[server(1, "a")], None).describe(),
        [
            "set the addresses to Hostname a, ExternalIP 192.0.2.1, ExternalIP 2001:db8::1, InternalIP 10.0.0.1",
            "set the provider id to cloudscale://00000000-0000-0000-0000-000000000001",
            "set label beta.kubernetes.io/instance-type to flex",
            "set label failure-domain.beta.kubernetes.io/region to lpg",
            "set label failure-domain.beta.kubernetes.io/zone to lpg1",
            "set label node.kubernetes.io/instance-type to flex",
            "set label topology.kubernetes.io/region to lpg",
            "set label topology.kubernetes.io/zone to lpg1",
            "remove taint node.cloudprovider.kubernetes.io/uninitialized",
        ]
    );
    let node = initialised(1, "a");
    assert!(has_taint(&node, "own") && !has_taint(&node, UNINITIALIZED_TAINT));
    assert_eq!(
        decide(&[node], &[server(1, "a")], None),
        Decision { server: Some(id(1)), ..Decision::default() }
    );
}

#[test]
fn provided_addresses_go_first_and_displace_their_type() {
    let addresses = |text| decide(&[providing(joining("a"), text)], &[server(1, "a")], None);
    assert_eq!(
        addresses("2001:DB8:0::1").describe()[0],
        "set the addresses to ExternalIP 2001:db8::1, Hostname a, InternalIP 10.0.0.1"
    );
    assert_eq!(
        addresses("10.0.0.1,2001:db8::1").describe()[0],
        "set the addresses to InternalIP 10.0.0.1, ExternalIP 2001:db8::1, Hostname a"
    );
    for text in ["", "10.0.0.2", "10.0.0.1,192.0.2.1", "a"] {
        let decision = addresses(text);
        assert_eq!(decision.describe(), [""; 0], "{text}");
        assert!(decision.warning.unwrap().message.contains("--node-ip"));
        let later = decide(&[providing(initialised(1, "a"), text)], &[server(1, "a")], None);
        assert_eq!((later.addresses, later.warning.unwrap().reason), (None, "AddressesNotUpdated"));
    }
}

#[test]
fn new_node_finds_a_server_with_a_like_name_unless_that_is_ambiguous() {
    let found = |node, names: &[&str]| {
        let servers = Vec::from_iter((1..).zip(names).map(|(n, name)| server(n, name)));
        let decision = decide(&[node], &servers, None);
        assert_eq!(decision.warning.is_some(), decision.server.is_none());
        decision.server
    };
    assert_eq!(found(joining("a"), &["A.example.org", "a"]), Some(id(2)));
    assert_eq!(found(joining("a"), &["ab", "A.example.org"]), Some(id(2)));
    assert_eq!(found(joining("a.example.org"), &["a.example.com", "a"]), Some(id(2)));
    assert_eq!(found(providing(joining("a"), "10.0.0.2"), &["a", "a"]), Some(id(2)));
    assert_eq!(found(joining("a"), &["a", "a"]), None);
    assert_eq!(found(joining("a"), &["a.example.org", "a.example.com"]), None);
    assert_eq!(found(providing(joining("a"), "10.0.0.2"), &["A"]), None);
}

#[test]
fn namesake_in_another_project_initialises_nothing() {
    let decision = decide(&[joining("a"), ready(initialised(2, "b"))], &[server(9, "a")], None);
    assert_eq!(decision.describe(), [""; 0]);
    assert!(decision.warning.unwrap().message.contains("the cluster's project"));
}

#[test]
fn refresh_follows_a_resize_and_a_new_order_but_not_a_rename() {
    let mut node = initialised(1, "a");
    node.labels_mut().insert(ZONE[0].into(), "corrected".into());
    let mut changed = server(1, "renamed");
    assert_eq!(decide(&[node.clone()], &[changed.clone()], None).describe(), [""; 0]);

    changed.flavor.slug = "large".into();
    changed.interfaces.reverse();
    node.labels_mut().remove(ZONE[0]);
    let decision = decide(&[node], &[changed], None);
    let labels = [(INSTANCE_TYPE[0], "large"), (INSTANCE_TYPE[1], "large"), (ZONE[0], "lpg1")];
    assert_eq!(decision.labels, labels.map(|(key, value)| (key, value.to_owned())).into());
    assert!(decision.describe()[0].contains("Hostname a, InternalIP 10.0.0.1, ExternalIP"));
}

#[test]
fn shutdown_taint_comes_with_a_stopped_server_and_goes_with_readiness() {
    let with = |status: &str| [Server { status: status.into(), ..server(1, "a") }];
    let mut node = initialised(1, "a");
    assert_eq!(decide(&[ready(node.clone())], &with("stopped"), None).is_shut_down, None);
    assert_eq!(decide(&[node.clone()], &with("changing"), None).is_shut_down, None);
    let patch = decide(&[node.clone()], &with("stopped"), None).patch(&node).unwrap();
    node.spec.as_mut().unwrap().taints =
        serde_json::from_value(patch["spec"]["taints"].clone()).unwrap();
    for status in ["stopped", "running"] {
        assert_eq!(decide(&[node.clone()], &with(status), None).is_shut_down, None);
    }
    let patch = Decision::new(&ready(node.clone()), ALL, None, None).patch(&node).unwrap();
    assert_eq!(patch, json!({ "spec": { "taints": [{ "key": "own", "effect": "NoSchedule" }] } }));
}

#[test]
fn node_is_deleted_only_on_evidence() {
    let (gone, other, alive) =
        (initialised(1, "a"), initialised(2, "b"), ready(initialised(3, "c")));
    let listed = [server(2, "b")];
    let deletes = |nodes: &[&Node], servers: &[Server], last_seen| {
        decide(&Vec::from_iter(nodes.iter().copied().cloned()), servers, last_seen).delete_for
            == Some(id(1))
    };
    assert!(deletes(&[&gone, &other], &listed, None));
    assert!(!deletes(&[&ready(gone.clone()), &other], &listed, Some(1)));
    // Another project's token, even if it shows servers of the same names.
    assert!(!deletes(&[&gone, &other], &[], Some(1)));
    assert!(!deletes(&[&gone, &other], &[server(8, "a"), server(9, "b")], Some(1)));
    // A cluster that spans projects.
    assert!(!deletes(&[&gone, &other, &alive], &listed, None));
    assert!(deletes(&[&gone, &other, &alive], &listed, Some(1)));

    let with_id = |id: Option<&str>| {
        let mut node = gone.clone();
        node.spec.as_mut().unwrap().provider_id = id.map(Into::into);
        node
    };
    assert!(!deletes(&[&with_id(Some("other://1")), &other], &listed, None));
    // With no id it may be no server of the cloud at all, unless it has been seen on one.
    assert!(!deletes(&[&with_id(None), &other], &listed, None));
    assert!(deletes(&[&with_id(None), &other], &listed, Some(1)));
    assert!(!deletes(&[&with_id(None), &other], &[server(1, "renamed"), server(2, "b")], Some(1)));
}

#[test]
fn each_controller_keeps_to_its_own_work() {
    let servers = [Server { status: "stopped".into(), ..server(1, "a") }];
    let (node, project) = (joining("a"), Project::new(&servers, []));
    let work = |controllers| {
        let decision = Decision::new(&node, controllers, Some(&project), None);
        (decision.initialises, decision.addresses.is_some(), decision.is_shut_down)
    };
    assert_eq!(work(Controllers { lifecycle: false, ..ALL }), (true, true, None));
    assert_eq!(work(Controllers { node: false, ..ALL }), (false, false, Some(true)));
}
