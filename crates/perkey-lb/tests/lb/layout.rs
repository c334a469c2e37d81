//! What a correct balancer is, worked out apart from the controller's own code.

use cloudscale_sim::Kind;
use perkey_testing::{PATIENCE, wait_until};
use serde_json::{Value, json};

use crate::fixture::{Fixture, annotation, ingress, items, text};

/// One line for each object that the Service calls for.
fn expected(service: &Value, nodes: &[Value]) -> Vec<String> {
    let setting = |suffix, default| annotation(service, suffix).unwrap_or(default);
    let default_name = format!("k8s-service-{}", text(&service["metadata"]["uid"]));
    let mut lines = vec![format!("balancer {}", setting("name", &default_name))];
    let health_port = service["spec"]["healthCheckNodePort"].as_u64();
    for port in items(&service["spec"]["ports"]) {
        let (protocol, node_port) =
            (text(&port["protocol"]).to_lowercase(), port["nodePort"].as_u64().unwrap());
        let pool =
            port["name"].as_str().map_or(protocol.clone(), |name| format!("{protocol}/{name}"));
        let (front, idle) = (&port["port"], setting("timeout-client-data-ms", "50000"));
        lines.push(format!("pool {pool} {protocol} {}", setting("pool-algorithm", "round_robin")));
        lines.push(format!("{pool} listener {protocol}/{front} {protocol} {front} {idle}"));
        let mut all = items(&service["spec"]["ports"]).iter();
        let monitor =
            match all.any(|other| other["protocol"] == "TCP" && other["nodePort"] == node_port) {
                _ if health_port.is_some() => "http /livez",
                true => "tcp ",
                false => "udp-connect ",
            };
        lines.push(format!("{pool} monitor {monitor}"));
        for node in nodes {
            let (address, checked) = (
                text(&node["status"]["addresses"][0]["address"]),
                health_port.unwrap_or(node_port),
            );
            lines.push(format!(
                "{pool} member {address}:{node_port} {address} {node_port} {checked} true"
            ));
        }
    }
    lines.sort();
    lines
}

impl Fixture {
    fn actual(&self, balancer: &str) -> Vec<String> {
        let mut lines = Vec::new();
        for (kind, label, fields) in [
            (Kind::Balancer, "balancer", &["/name"][..]),
            (Kind::Pool, "pool", &["/name", "/protocol", "/algorithm"]),
            (
                Kind::Listener,
                "listener",
                &["/name", "/protocol", "/protocol_port", "/timeout_client_data_ms"],
            ),
            (Kind::Monitor, "monitor", &["/type", "/http/url_path"]),
            (
                Kind::Member,
                "member",
                &["/name", "/address", "/protocol_port", "/monitor_port", "/enabled"],
            ),
        ] {
            for object in self.under(balancer, kind) {
                let field = |path: &&str| {
                    object.pointer(path).map(Value::to_string).unwrap_or_default().replace('"', "")
                };
                let values: Vec<_> = fields.iter().map(field).collect();
                lines.push(
                    format!("{} {label} {}", text(&object["pool"]["name"]), values.join(" "))
                        .trim_start()
                        .to_owned(),
                );
            }
        }
        lines.sort();
        lines
    }

    /// What is wrong with the Service's balancer or status, if anything.
    pub(crate) fn mismatch(&self, service: &Value) -> Option<String> {
        let (name, uuid) =
            (&service["metadata"]["name"], annotation(service, "uuid").unwrap_or("none"));
        let nodes = self.api.get(
            "/api/v1/nodes?labelSelector=!node.kubernetes.io/exclude-from-external-load-balancers",
        );
        let (expected, actual) = (expected(service, items(&nodes["items"])), self.actual(uuid));
        let Some(balancer) = self.under(uuid, Kind::Balancer).pop().filter(|_| expected == actual)
        else {
            return Some(format!("{name} should have {expected:#?} and has {actual:#?}"));
        };
        let vips = items(&balancer["vip_addresses"])
            .iter()
            .map(|vip| json!({ "ip": vip["address"], "ipMode": "Proxy" }));
        (!vips.eq(ingress(service).iter().cloned()))
            .then(|| format!("{name} has the status {}", service["status"]))
    }

    /// Waits until the Service has a correct balancer, and returns its UUID.
    pub(crate) fn correct(&self, name: &str) -> String {
        wait_for_no_mismatch(|| self.mismatch(&self.service(name)));
        self.ready(name)
    }
}

/// Waits until `mismatch` finds none, and fails with the last one that it found.
pub(crate) fn wait_for_no_mismatch(mut mismatch: impl FnMut() -> Option<String>) {
    let started = std::time::Instant::now();
    wait_until("no mismatch", || {
        mismatch()
            .inspect(|mismatch| assert!(started.elapsed() < PATIENCE.mul_f32(0.9), "{mismatch}"))
            .is_none()
    });
}
