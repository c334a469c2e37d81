//! Each annotation and each field of a Service has its effect, on creation and on change.

use std::collections::BTreeSet;
use std::time::Duration;

use cloudscale_sim::{Config, Fact, Kind, SUBNET_A, SUBNET_B};
use perkey_testing::wait_until;
use serde_json::{Value, json};

use crate::fixture::{FINALIZER, Fixture, annotation, ingress, items, key, text};
use crate::layout::wait_for_no_mismatch;

const KINDS: [Kind; 5] = [Kind::Balancer, Kind::Pool, Kind::Member, Kind::Listener, Kind::Monitor];

impl Fixture {
    /// Waits until the objects of a kind have just these values at `pointer`.
    pub(crate) fn expect(&self, balancer: &str, kind: Kind, pointer: &str, want: &[Value]) {
        wait_for_no_mismatch(|| {
            let objects = self.under(balancer, kind);
            let mut has: Vec<_> = objects
                .iter()
                .map(|object| object.pointer(pointer).cloned().unwrap_or_default())
                .collect();
            has.sort_by_key(Value::to_string);
            (has != want).then(|| format!("{kind:?}{pointer} is {has:?}, not {want:?}"))
        });
    }

    fn uuids(&self, balancer: &str) -> [BTreeSet<String>; 5] {
        KINDS.map(|kind| {
            self.under(balancer, kind).iter().map(|object| object["uuid"].to_string()).collect()
        })
    }
}

#[test]
#[ignore = "needs kube-apiserver"]
fn settings_apply_on_creation_and_on_change() {
    use Kind::{Balancer, Listener, Member, Monitor, Pool};
    let fixture = Fixture::with(Config::default(), 0);
    for (name, addresses) in
        [("one", &["10.0.0.1", "10.1.0.1"]), ("two", &["10.0.0.2", "10.1.0.2"])]
    {
        fixture.cloud.add_server(name, "lpg1", addresses);
        fixture.register(name, None, addresses[0]);
    }
    let (subnet_a, subnet_b) = (json!([SUBNET_A]).to_string(), json!([SUBNET_B]).to_string());
    let (cidr_a, cidr_b) = (r#"["10.0.0.0/8"]"#, r#"["192.0.2.0/24", "fd00::/8"]"#);
    let http =
        r#"{"url_path": "/a", "host": "a.example", "method": "HEAD", "expected_codes": ["204"]}"#;
    let http_a = json!({ "url_path": "/a", "host": "a.example", "method": "HEAD", "expected_codes": ["204"], "version": "1.1" });
    let http_b = json!({ "url_path": "/b", "host": null, "method": "GET", "expected_codes": ["200"], "version": "1.1" });
    let (parts, in_place) = (&[Pool, Member, Listener, Monitor][..], &[][..]);
    // The annotation; where it shows; a value and its effect at creation, then on change; what the change replaces.
    #[rustfmt::skip]
    let table = [
        ("name", Balancer, "/name", ("first", json!("first")), ("sécond / 2", json!("sécond / 2")), in_place),
        ("pool-algorithm", Pool, "/algorithm", ("source_ip", json!("source_ip")), ("least_connections", json!("least_connections")), parts),
        ("pool-protocol", Pool, "/protocol", ("proxy", json!("proxy")), ("proxyv2", json!("proxyv2")), parts),
        ("listener-protocol", Listener, "/name", ("udp", json!("udp/80")), ("tcp", json!("tcp/80")), &[Listener]),
        ("listener-allowed-cidrs", Listener, "/allowed_cidrs", (cidr_a, json!(["10.0.0.0/8"])), (cidr_b, json!(["192.0.2.0/24", "fd00::/8"])), in_place),
        ("listener-allowed-subnets", Member, "/subnet/uuid", (&subnet_a, json!(SUBNET_A)), (&subnet_b, json!(SUBNET_B)), &[Member]),
        ("timeout-client-data-ms", Listener, "/timeout_client_data_ms", ("11", json!(11)), ("0", json!(50000)), in_place),
        ("timeout-member-connect-ms", Listener, "/timeout_member_connect_ms", ("12", json!(12)), ("22", json!(22)), in_place),
        ("timeout-member-data-ms", Listener, "/timeout_member_data_ms", ("13", json!(13)), ("23", json!(23)), in_place),
        ("health-monitor-type", Monitor, "/type", ("https", json!("https")), ("http", json!("http")), &[Monitor]),
        ("health-monitor-delay-s", Monitor, "/delay_s", ("14", json!(14)), ("24", json!(24)), in_place),
        ("health-monitor-timeout-s", Monitor, "/timeout_s", ("5", json!(5)), ("6", json!(6)), in_place),
        ("health-monitor-up-threshold", Monitor, "/up_threshold", ("7", json!(7)), ("8", json!(8)), in_place),
        ("health-monitor-down-threshold", Monitor, "/down_threshold", ("9", json!(9)), ("10", json!(10)), in_place),
        ("health-monitor-http", Monitor, "/http", (http, http_a), (r#"{"url_path": "/b"}"#, http_b), in_place),
    ];
    let mut pairs: Vec<_> =
        table.iter().map(|(suffix, _, _, (value, _), ..)| (*suffix, *value)).collect();
    pairs.push(("node-selector", "name=one"));
    let _leader = fixture.run(&[]);
    fixture.create("web", &pairs);
    let balancer = fixture.ready("web");
    for (_, kind, pointer, (_, effect), ..) in &table {
        fixture.expect(&balancer, *kind, pointer, std::slice::from_ref(effect));
    }
    fixture.expect(&balancer, Member, "/address", &[json!("10.0.0.1")]);

    let change = |suffix, value, kind, pointer, effect: &Value, replaced: &[Kind]| {
        let before = fixture.uuids(&balancer);
        fixture.annotate("web", &[(suffix, value)]);
        fixture.expect(&balancer, kind, pointer, std::slice::from_ref(effect));
        let after = fixture.uuids(&balancer);
        let differing: Vec<_> =
            (0..5).filter(|&i| before[i] != after[i]).map(|i| KINDS[i]).collect();
        assert_eq!(differing, replaced, "{suffix}");
    };
    for (suffix, kind, pointer, _, (value, effect), replaced) in &table {
        change(suffix, value, *kind, pointer, effect, replaced);
    }
    change("node-selector", "name notin (one)", Member, "/address", &json!("10.1.0.2"), &[Member]);
    change(
        "health-monitor-http",
        r#"{"version": "1.0"}"#,
        Monitor,
        "/http/version",
        &json!("1.0"),
        &[Monitor],
    );
    assert_eq!(fixture.orders(), 1);
}

#[test]
#[ignore = "needs kube-apiserver"]
fn defaults_are_written_back_and_the_balancer_is_tagged() {
    let fixture = Fixture::new();
    let _leader = fixture.run(&[]);
    fixture.create_with("classed", &[], json!({ "loadBalancerClass": "example.org/other" }));
    let uid = fixture.create("web", &[("config-version", "7")])["metadata"]["uid"].clone();
    let balancer = fixture.correct("web");
    let service = fixture.service("web");
    assert_eq!(service["metadata"]["finalizers"], json!([FINALIZER]));
    assert_eq!(service["metadata"]["annotations"].as_object().unwrap().len(), 3);
    assert_eq!(
        [annotation(&service, "zone"), annotation(&service, "config-version")],
        [Some("lpg1"), Some("1")]
    );
    let tags = json!({ "perkey-cluster": fixture.cluster_id(), "perkey-service-uid": uid });
    fixture.expect(&balancer, Kind::Balancer, "/tags", &[tags]);
    fixture.expect(&balancer, Kind::Balancer, "/flavor/slug", &[json!("lb-standard")]);
    assert_eq!(fixture.event("web", "EnsuredLoadBalancer", &balancer)["type"], "Normal");

    let stale = "00000000-0000-4000-8000-000000000000";
    fixture.annotate("web", &[("config-version", "2"), ("uuid", stale), ("zone", "")]);
    wait_until("the write-back", || {
        fixture.service("web")["metadata"]["annotations"] == service["metadata"]["annotations"]
    });
    assert_eq!(fixture.balancers(), [balancer]);
    assert!(fixture.service("classed")["metadata"]["finalizers"].is_null());
}

#[test]
#[ignore = "needs kube-apiserver"]
fn flavor_zone_and_addresses_apply_on_creation_and_refuse_change() {
    let fixture = Fixture::new();
    let _leader = fixture.run(&[]);
    let vips = |address| {
        json!([{ "subnet": SUBNET_B, "address": address }, { "subnet": SUBNET_A }]).to_string()
    };
    let settings =
        [("flavor", "lb-standard"), ("zone", "rma1"), ("vip-addresses", &vips("10.1.0.9"))];
    fixture.create("web", &settings);
    let balancer = fixture.correct("web");
    fixture.expect(&balancer, Kind::Balancer, "/zone/slug", &[json!("rma1")]);
    assert_eq!(
        Vec::from_iter(ingress(&fixture.service("web")).iter().map(|vip| text(&vip["ip"]))),
        ["10.1.0.9", "10.0.128.1"]
    );

    let writes = fixture.writes().len();
    for (suffix, value) in
        [("flavor", "lb-large"), ("zone", "lpg1"), ("vip-addresses", &vips("10.1.0.8"))]
    {
        fixture.annotate(
            "web",
            &[&settings[..], &[(suffix, value), ("timeout-client-data-ms", "1")]].concat(),
        );
        fixture.event(
            "web",
            "SyncLoadBalancerFailed",
            &format!("loadbalancer-{suffix} cannot change"),
        );
    }
    assert_eq!(fixture.writes().len(), writes);
    fixture.annotate("web", &[("vip-addresses", "[]")]);
    assert_eq!(fixture.correct("web"), balancer);

    fixture.create("large", &[("flavor", "lb-large")]);
    fixture.event("large", "SyncLoadBalancerFailed", "flavor");
    assert_eq!(fixture.writes().last().unwrap().body["flavor"], "lb-large");
}

#[test]
#[ignore = "needs kube-apiserver"]
fn hostname_and_ip_mode_shape_the_status() {
    let fixture = Fixture::new();
    let _leader = fixture.run(&[]);
    let shows = |name, field: &str, want: &[&str]| {
        wait_until("the status", || {
            ingress(&fixture.service(name))
                .iter()
                .map(|entry| text(&entry[field]))
                .eq(want.iter().copied())
        });
    };
    fixture.create("named", &[("force-hostname", "a.example")]);
    fixture.create("direct", &[("ip-mode", "VIP")]);
    shows("named", "hostname", &["a.example"]);
    shows("direct", "ipMode", &["VIP", "VIP"]);
    let writes = fixture.writes().len();
    fixture.annotate("named", &[("force-hostname", "")]);
    shows("named", "ipMode", &["Proxy", "Proxy"]);
    fixture.annotate("named", &[("ip-mode", "VIP")]);
    shows("named", "ipMode", &["VIP", "VIP"]);
    fixture.annotate("direct", &[("force-hostname", "b.example")]);
    shows("direct", "hostname", &["b.example"]);
    assert_eq!(ingress(&fixture.service("direct")), [json!({ "hostname": "b.example" })]);
    assert_eq!(fixture.writes().len(), writes);

    fixture.annotate("named", &[("ip-mode", "vip"), ("timeout-client-data-ms", "7")]);
    fixture.event("named", "SyncLoadBalancerFailed", "loadbalancer-ip-mode");
    fixture.expect(&fixture.ready("named"), Kind::Listener, "/timeout_client_data_ms", &[json!(7)]);
}

#[test]
#[ignore = "needs kube-apiserver"]
fn source_ranges_are_enforced_and_the_annotation_wins() {
    let fixture = Fixture::new();
    let _leader = fixture.run(&[]);
    fixture.create_with(
        "web",
        &[],
        json!({ "loadBalancerSourceRanges": ["192.0.2.0/24", " 10.0.0.0/8"] }),
    );
    let balancer = fixture.ready("web");
    let admits = |cidrs| fixture.expect(&balancer, Kind::Listener, "/allowed_cidrs", &[cidrs]);
    admits(json!(["192.0.2.0/24", "10.0.0.0/8"]));
    let beta = json!({ "service.beta.kubernetes.io/load-balancer-source-ranges": "10.1.0.0/16, 10.2.0.0/16" });
    fixture.api.patch(&fixture.path("web"), &json!({ "metadata": { "annotations": beta }, "spec": { "loadBalancerSourceRanges": null } }));
    admits(json!(["10.1.0.0/16", "10.2.0.0/16"]));
    fixture.annotate("web", &[("listener-allowed-cidrs", r#"["198.51.100.0/24"]"#)]);
    admits(json!(["198.51.100.0/24"]));
    assert_eq!(
        fixture.event("web", "SourceRangesNotEnforced", "listener-allowed-cidrs wins")["type"],
        "Warning"
    );
    assert!(fixture.writes().iter().all(|write| write.body["allowed_cidrs"] != json!([])));
}

/// Takes one Service through every change of its ports, policy and type.
fn whole_life(config: Config) {
    let fixture = Fixture::with(Config { delete_delay: Duration::from_millis(50), ..config }, 2);
    let _leader = fixture.run(&["--drift-interval=1s"]);
    let dns = json!([{ "name": "a", "port": 53 }, { "name": "b", "port": 53, "protocol": "UDP" }]);
    fixture.create_with("web", &[], json!({ "ports": dns, "externalTrafficPolicy": "Local" }));
    let balancer = fixture.correct("web");
    fixture.expect(&balancer, Kind::Monitor, "/http/version", &[json!("1.0"), json!("1.0")]);
    for spec in [
        json!({ "externalTrafficPolicy": "Cluster" }),
        json!({ "ports": [{ "port": 53 }] }),
        json!({ "ports": [{ "port": 54 }] }),
        json!({ "ports": [{ "port": 54, "nodePort": 30001 }] }),
        json!({ "externalTrafficPolicy": "Local" }),
    ] {
        fixture.edit("web", spec);
        assert_eq!(fixture.correct("web"), balancer);
    }
    fixture.annotate("web", &[("pool-algorithm", "source_ip")]);
    assert_eq!(fixture.correct("web"), balancer);

    let moving = json!({ "metadata": { "annotations": { key("zone"): "rma1" } }, "spec": { "type": "NodePort" } });
    fixture.api.patch(&fixture.path("web"), &moving);
    wait_until("the finalizer to go", || {
        items(&fixture.service("web")["metadata"]["finalizers"]).is_empty()
    });
    assert!(KINDS.iter().all(|&kind| fixture.cloud.all(kind).is_empty()));
    fixture.edit("web", json!({ "type": "LoadBalancer" }));
    fixture.expect(&fixture.correct("web"), Kind::Balancer, "/zone/slug", &[json!("rma1")]);
    fixture.delete("web");
    assert_eq!((fixture.balancers().len(), fixture.orders()), (0, 2));
}

#[test]
#[ignore = "needs kube-apiserver"]
fn ports_policy_and_type_can_change() {
    whole_life(Config::default());
}

#[test]
#[ignore = "needs kube-apiserver"]
fn ports_policy_and_type_can_change_if_every_guess_about_the_cloud_is_wrong() {
    whole_life(Config {
        flipped: <Fact as clap::ValueEnum>::value_variants().to_vec(),
        ..Config::default()
    });
}
