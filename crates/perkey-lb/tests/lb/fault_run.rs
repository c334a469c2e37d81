//! Two replicas, a seeded stream of edits, and faults on all sides.
//!
//! `PERKEY_TEST_FAULTS` sets how many faults must strike, and `PERKEY_TEST_SEED` the seed. The seed fixes the choices, not
//! their timing. Orphans are not swept, so a leak cannot hide.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use cloudscale_sim::{Config, Fault, Gate, Kind, Rule};
use fastrand::Rng;
use perkey_testing::{setting, wait_for, wait_until};
use serde_json::{Value, json};

use crate::fixture::{Fixture, INTENT, annotation, items, key, text};
use crate::layout::wait_for_no_mismatch;
use crate::replica::Replica;

const FLAGS: [&str; 3] = ["--claim-ttl=4s", "--create-timeout=4s", "--drift-interval=1s"];
const SERVICES: u8 = 6;
const NODES: u8 = 5;

struct Run {
    replicas: [Replica; 2],
    fixture: Fixture,
    rng: Rng,
    edits: u64,
    faults: BTreeMap<&'static str, u64>,
}

impl Run {
    fn start(fixture: &Fixture) -> Replica {
        Replica::start(&mut fixture.command(), &FLAGS)
    }

    fn ports(&mut self) -> Value {
        let port = |n: u16| {
            let protocol = if self.rng.u8(..4) == 0 { "UDP" } else { "TCP" };
            json!({ "name": format!("p{n}-{}", self.rng.u8(..2)), "port": 80 + 10 * n + self.rng.u16(..2), "protocol": protocol })
        };
        [0, 1].map(port)[..self.rng.usize(1..=2)].into()
    }

    /// Any of these may be refused, as when the object is missing or being deleted.
    fn edit(&mut self) {
        let (name, n) = (format!("web-{}", self.rng.u8(..SERVICES)), self.rng.u8(1..=NODES));
        let (service, node) = (self.fixture.path(&name), format!("/api/v1/nodes/node-{n}"));
        let annotate = |annotations| json!({ "metadata": { "annotations": annotations } });
        let pick = |rng: &mut Rng, choices: &[&'static str]| choices[rng.usize(..choices.len())];
        let (method, path, body) = match self.rng.u8(..14) {
            0..=2 => {
                let spec = json!({ "type": "LoadBalancer", "ports": self.ports() });
                (
                    "POST",
                    self.fixture.services(),
                    json!({ "metadata": { "name": name }, "spec": spec }),
                )
            }
            3 => ("DELETE", service, json!({})),
            4 => ("PATCH", service, json!({ "spec": { "ports": self.ports() } })),
            5 => (
                "PATCH",
                service,
                annotate(json!({ key("name"): format!("{name}-{}", self.edits) })),
            ),
            6 => (
                "PATCH",
                service,
                annotate(
                    json!({ key("name"): format!("{name}-{}", self.edits), key("uuid"): null }),
                ),
            ),
            7 => (
                "PATCH",
                service,
                annotate(
                    json!({ key("pool-algorithm"): pick(&mut self.rng, &["source_ip", "round_robin"]) }),
                ),
            ),
            8 => (
                "PATCH",
                service,
                annotate(json!({ key("timeout-client-data-ms"): self.rng.u8(1..).to_string() })),
            ),
            9 => (
                "PATCH",
                service,
                json!({ "spec": { "type": pick(&mut self.rng, &["NodePort", "LoadBalancer", "LoadBalancer"]) } }),
            ),
            10 => (
                "PATCH",
                service,
                json!({ "spec": { "externalTrafficPolicy": pick(&mut self.rng, &["Local", "Cluster"]) } }),
            ),
            11 => {
                let labels = json!({ "node.kubernetes.io/exclude-from-external-load-balancers": self.rng.bool().then_some("") });
                ("PATCH", node, json!({ "metadata": { "labels": labels } }))
            }
            _ if self.fixture.api.request("GET", &node, None).0 == 200 => {
                ("DELETE", node, json!({}))
            }
            _ => {
                self.edits += 1;
                return self.fixture.register(&format!("node-{n}"), None, &format!("10.0.0.{n}"));
            }
        };
        self.edits += u64::from(self.fixture.api.request(method, &path, Some(&body)).0 < 300);
    }

    fn struck(&self) -> usize {
        self.fixture.cloud.requests().iter().filter(|request| request.faulted).count()
    }

    /// Lays the fault, and edits until it has struck. `ordering` keeps new balancers in demand.
    fn strike(&mut self, rule: Rule, ordering: bool) {
        let before = self.struck();
        self.fixture.cloud.inject(rule);
        if ordering {
            self.fixture.create(&format!("extra-{before}"), &[]);
        }
        let mut last_edit = Instant::now();
        wait_until("the fault to strike", || {
            if last_edit.elapsed() > Duration::from_millis(100) {
                self.edit();
                last_edit = Instant::now();
            }
            self.struck() > before
        });
        // At once, in a moment or not for a while: each meets the create at another stage.
        for service in items(&self.fixture.api.get(&self.fixture.services())["items"]) {
            let name = text(&service["metadata"]["name"]);
            if name.starts_with("extra-") && self.rng.u8(..3) == 0 {
                self.fixture.api.request("DELETE", &self.fixture.path(name), None);
            }
        }
    }

    fn kill_leader(&mut self) {
        let leader = wait_for("a leader", || self.replicas.iter().position(Replica::leads));
        self.replicas[leader].process.kill();
        self.replicas[leader] = Self::start(&self.fixture);
    }

    /// The first rounds take each fault in turn, so that a short run has them all.
    fn fault(&mut self, round: u64) {
        let kind = [Kind::Pool, Kind::Member, Kind::Listener, Kind::Monitor][self.rng.usize(..4)];
        let late = Fault::Late(Duration::from_millis(self.rng.u64(..600)));
        let failure =
            [Fault::Status(500), Fault::Status(503), Fault::Status(429), Fault::LoseRequest]
                [self.rng.usize(..4)]
            .clone();
        let (label, rule, ordering) = match if round < 9 { round } else { self.rng.u64(..20) } {
            0 => {
                self.kill_leader();
                return *self.faults.entry("leader killed").or_default() += 1;
            }
            1 => {
                let gate = Gate::default();
                self.strike(Rule::once("POST", Kind::Balancer, Fault::Hold(gate.clone())), true);
                self.kill_leader();
                gate.open();
                return *self
                    .faults
                    .entry("leader killed while ordering a balancer")
                    .or_default() += 1;
            }
            2 | 9 | 10 => {
                ("order's reply lost", Rule::once("POST", Kind::Balancer, Fault::LoseReply), true)
            }
            3 | 11 => (
                "order timed out and took effect later",
                Rule::once("POST", Kind::Balancer, late),
                true,
            ),
            4 => ("order failed", Rule::once("POST", Kind::Balancer, failure), true),
            5 | 12..=14 => {
                ("lookup of balancers failed", Rule::once("GET", Kind::Balancer, failure), false)
            }
            6 | 15 | 16 => ("other read failed", Rule::once("GET", kind, failure), false),
            7 | 17 | 18 => {
                let fault = if self.rng.bool() { late } else { Fault::LoseReply };
                (
                    "other create's reply lost, or effect late",
                    Rule::once("POST", kind, fault),
                    false,
                )
            }
            _ => (
                "balancer delete's reply lost",
                Rule::once("DELETE", Kind::Balancer, Fault::LoseReply),
                false,
            ),
        };
        self.strike(rule, ordering);
        *self.faults.entry(label).or_default() += 1;
    }

    /// What keeps the cluster and the cloud from being in step, if anything.
    fn mismatch(&self) -> Option<String> {
        if !self.fixture.cloud.is_settled() {
            return Some("writes are under way".into());
        }
        let mut recorded = BTreeSet::new();
        for service in items(&self.fixture.api.get(&self.fixture.services())["items"]) {
            let metadata = &service["metadata"];
            let wants = service["spec"]["type"] == "LoadBalancer";
            if metadata["deletionTimestamp"].is_string()
                || metadata["annotations"][INTENT].is_string()
                || wants == items(&metadata["finalizers"]).is_empty()
            {
                return Some(format!("unfinished: {metadata}"));
            }
            if wants {
                if let mismatch @ Some(_) = self.fixture.mismatch(service) {
                    return mismatch;
                }
                let uuid = annotation(service, "uuid").unwrap();
                assert!(recorded.insert(uuid.to_owned()), "two Services share {uuid}");
            }
        }
        let all = BTreeSet::from_iter(self.fixture.balancers());
        (all != recorded)
            .then(|| format!("balancers of no Service: {:?}", all.difference(&recorded)))
    }
}

#[test]
#[ignore = "needs kube-apiserver"]
fn faults_leave_one_correct_balancer_for_each_service_and_no_other() {
    let (count, seed) = (setting("FAULTS", 20), setting("SEED", 1));
    let [changing, write_delay, delete_delay] = [150, 2, 50].map(Duration::from_millis);
    let fixture = Fixture::with(
        Config { seed, changing, write_delay, delete_delay, ..Config::default() },
        NODES,
    );
    let replicas = [Run::start(&fixture), Run::start(&fixture)];
    let mut run =
        Run { replicas, fixture, rng: Rng::with_seed(seed), edits: 0, faults: BTreeMap::new() };
    let (started, mut checks) = (Instant::now(), 0);
    for round in 0..count {
        (0..3).for_each(|_| run.edit());
        run.fault(round);
        if (round + 1) % 50 == 0 || round + 1 == count {
            wait_for_no_mismatch(|| run.mismatch());
            checks += 1;
        }
    }

    // A twin would have been deleted by now, which must not hide a hasty second order.
    let requests = run.fixture.cloud.requests();
    let twins = format!(
        "/api/v1/namespaces/{}/events?fieldSelector=reason=DeletingTwinLoadBalancer",
        run.fixture.namespace
    );
    assert_eq!(
        run.fixture.api.get(&twins)["items"],
        json!([]),
        "every order took effect in time, so none can have a twin"
    );
    assert!(run.replicas.iter_mut().all(|replica| replica.process.exit_status().is_none()));
    println!(
        "seed {seed}: {count} faults, {} edits, {} cloud requests, {:.0?}",
        run.edits,
        requests.len(),
        started.elapsed()
    );
    run.faults.iter().for_each(|(label, count)| println!("{count:5} {label}"));
    println!(
        "{} orders, no twin, {checks} full checks, {} balancers at the end",
        run.fixture.orders(),
        run.fixture.balancers().len()
    );
}
