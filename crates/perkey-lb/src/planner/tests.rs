use std::net::IpAddr;

use uuid::Uuid;

use super::*;
use crate::cloud::{HttpCheck, Stub, Subnet, Timeouts};
use crate::desired::PoolSpec;

fn port(name: &str, front: u16, node_port: u16, hosts: &[u8]) -> Port {
    let member = |&host: &u8| MemberSpec {
        name: format!("10.0.0.{host}:{node_port}"),
        address: IpAddr::from([10, 0, 0, host]),
        subnet: "subnet".into(),
        protocol_port: node_port,
        monitor_port: node_port,
        node: format!("node-{host}"),
    };
    let timeouts = Timeouts {
        timeout_client_data_ms: 1,
        timeout_member_connect_ms: 1,
        timeout_member_data_ms: 1,
    };
    Port {
        pool: PoolSpec {
            name: name.into(),
            algorithm: "round_robin".into(),
            protocol: "tcp".into(),
        },
        members: hosts.iter().map(member).collect(),
        listener: ListenerSpec {
            name: format!("tcp/{front}"),
            protocol: "tcp".into(),
            protocol_port: front,
            allowed_cidrs: vec![],
            timeouts,
        },
        monitor: MonitorSpec {
            kind: "tcp".into(),
            delay_s: 2,
            timeout_s: 1,
            up_threshold: 2,
            down_threshold: 3,
            http: None,
        },
    }
}

/// A balancer that panics at any step the cloud would refuse.
#[derive(Default)]
struct Model {
    pools: Vec<LivePool>,
    serial: u128,
}

fn patched<T: serde::Serialize + serde::de::DeserializeOwned>(spec: &mut T, body: &Value) {
    let mut value = serde_json::to_value(&*spec).unwrap();
    let (field, new) =
        body.as_object().filter(|body| body.len() == 1).unwrap().iter().next().unwrap();
    match new.as_object() {
        Some(options) => value[field].as_object_mut().unwrap().extend(options.clone()),
        None => value[field] = new.clone(),
    }
    *spec = serde_json::from_value(value).unwrap();
}

impl Model {
    fn with(ports: Vec<Port>) -> Self {
        let mut model = Self::default();
        model.reach(ports);
        model
    }

    fn reach(&mut self, ports: Vec<Port>) -> Vec<String> {
        let desired = Desired { ports, ..Desired::default() };
        let steps = self.run(&desired, |_| false);
        assert_eq!(plan(&desired, &self.pools).steps, [], "one plan must be enough");
        steps
    }

    /// Carries out one plan against a cloud that rejects some steps, and returns those that it accepted.
    fn run(&mut self, desired: &Desired, rejects: impl Fn(&Step) -> bool) -> Vec<String> {
        let plan = plan(desired, &self.pools);
        let (mut progress, mut accepted) = (plan.progress(), Vec::new());
        for (role, step) in &plan.steps {
            if progress.admit(role) {
                progress.record(role, !rejects(step));
                if !rejects(step) {
                    self.apply(step);
                    accepted.push(step.to_string());
                }
            }
        }
        accepted
    }

    fn size(&self) -> usize {
        self.pools
            .iter()
            .map(|pool| 1 + pool.members.len() + pool.listeners.len() + pool.monitors.len())
            .sum()
    }

    fn apply(&mut self, step: &Step) {
        self.serial += 1;
        let uuid = Uuid::from_u128(self.serial);
        match step {
            Step::TryMonitor { .. } => {}
            Step::CreatePool { spec, .. } => {
                let PoolSpec { name, algorithm, protocol } = spec.clone();
                let pool = Pool {
                    uuid,
                    load_balancer: Stub { uuid: Uuid::nil() },
                    name,
                    algorithm,
                    protocol,
                };
                self.pools.push(LivePool {
                    pool,
                    members: vec![],
                    listeners: vec![],
                    monitors: vec![],
                });
            }
            Step::Create { pool, child } => self.create(uuid, pool, child),
            Step::Patch { target, body, .. } => {
                for pool in &mut self.pools {
                    let id = target.uuid();
                    pool.listeners
                        .iter_mut()
                        .filter(|l| l.uuid == id)
                        .for_each(|l| patched(&mut l.spec, body));
                    for monitor in pool.monitors.iter_mut().filter(|monitor| monitor.uuid == id) {
                        patched(&mut monitor.spec, body);
                        assert!(monitor.spec.timeout_s <= monitor.spec.delay_s);
                    }
                }
            }
            Step::Delete { target, .. } => {
                let (id, before) = (target.uuid(), self.size());
                self.pools.retain(|pool| pool.pool.uuid != id);
                for pool in &mut self.pools {
                    pool.members.retain(|member| member.uuid != id);
                    pool.listeners.retain(|listener| listener.uuid != id);
                    pool.monitors.retain(|monitor| monitor.uuid != id);
                }
                assert_eq!(self.size(), before - 1, "{step} must remove one object");
            }
        }
    }

    fn create(&mut self, uuid: Uuid, at: &PoolRef, child: &Child) {
        if let Child::Listener(spec) = child {
            assert!(
                !self
                    .pools
                    .iter()
                    .flat_map(|pool| &pool.listeners)
                    .any(|other| same_socket(&other.spec, spec))
            );
        }
        let is_it = |live: &&mut LivePool| {
            at.uuid.map_or(live.pool.name == at.name, |uuid| live.pool.uuid == uuid)
        };
        let live = self.pools.iter_mut().rfind(is_it).unwrap();
        let pool = Stub { uuid: live.pool.uuid };
        match child {
            Child::Member(spec) => {
                let MemberSpec { name, address, subnet, protocol_port, monitor_port, .. } =
                    spec.clone();
                assert!(
                    !live
                        .members
                        .iter()
                        .any(|m| (m.address, m.protocol_port) == (address, protocol_port))
                );
                let (subnet, monitor_port) = (Subnet { uuid: subnet }, Some(monitor_port));
                live.members.push(Member {
                    uuid,
                    name,
                    enabled: true,
                    address,
                    subnet,
                    protocol_port,
                    monitor_port,
                });
            }
            Child::Listener(spec) => {
                live.listeners.push(Listener { uuid, pool: Some(pool), spec: spec.clone() })
            }
            Child::Monitor(spec) => {
                assert!(live.monitors.is_empty());
                live.monitors.push(Monitor { uuid, pool, spec: spec.clone() });
            }
        }
    }
}

#[test]
fn members_are_added_in_all_pools_before_any_is_removed() {
    let ports = |host| vec![port("a", 80, 1, &[host]), port("b", 81, 2, &[host])];
    assert_eq!(
        Model::with(ports(1)).reach(ports(2)),
        [
            "create member 10.0.0.2:1 of a",
            "create member 10.0.0.2:2 of b",
            "delete member 10.0.0.1:1 of a",
            "delete member 10.0.0.1:2 of b",
        ]
    );
}

#[test]
fn colliding_members_are_swapped_one_at_a_time_between_the_monitors() {
    let mut local = port("a", 80, 1, &[1, 2]);
    local.members.iter_mut().for_each(|member| member.monitor_port = 9);
    local.monitor.kind = "http".into();
    assert_eq!(
        Model::with(vec![local]).reach(vec![port("a", 80, 1, &[1, 2])]),
        [
            "try the new tcp monitor on a temporary pool",
            "delete monitor of a",
            "delete member 10.0.0.1:1 of a",
            "create member 10.0.0.1:1 of a",
            "delete member 10.0.0.2:1 of a",
            "create member 10.0.0.2:1 of a",
            "create tcp monitor of a",
        ]
    );
}

#[test]
fn new_pool_is_complete_before_the_listener_moves() {
    assert_eq!(
        Model::with(vec![port("old", 80, 1, &[1])]).reach(vec![port("new", 80, 1, &[1])]),
        [
            "create pool new (tcp, round_robin)",
            "create member 10.0.0.1:1 of new",
            "create tcp monitor of new",
            "delete listener tcp/80",
            "create listener tcp/80 for new",
            "delete monitor of old",
            "delete member 10.0.0.1:1 of old",
            "delete pool old",
        ]
    );
}

#[test]
fn new_port_number_replaces_only_the_listener() {
    let steps = Model::with(vec![port("a", 80, 1, &[1])]).reach(vec![port("a", 81, 1, &[1])]);
    assert_eq!(steps, ["create listener tcp/81 for a", "delete listener tcp/80"]);
}

#[test]
fn of_two_equal_pools_the_one_with_the_listener_stays() {
    let want = port("a", 80, 1, &[]);
    let mut model = Model::with(vec![want.clone()]);
    model.apply(&Step::CreatePool { spec: want.pool.clone(), same_name: None });
    assert_eq!(model.reach(vec![want]), ["delete pool a"]);
}

#[test]
fn spared_member_stays() {
    let model = Model::with(vec![port("a", 80, 1, &[1, 2])]);
    let desired = Desired {
        ports: vec![port("a", 80, 1, &[1])],
        spared: [[10, 0, 0, 2].into()].into(),
        ..Desired::default()
    };
    assert_eq!(plan(&desired, &model.pools).steps, []);
}

fn random_ports(rng: &mut fastrand::Rng) -> Vec<Port> {
    let mut fronts = [80, 81, 82];
    rng.shuffle(&mut fronts);
    let hosts: Vec<_> = (1..5).filter(|_| rng.bool()).collect();
    let mut ports: Vec<_> = ["a", "b", "c"]
        .iter()
        .zip(fronts)
        .map(|(n, front)| port(n, front, rng.u16(1..3), &hosts))
        .collect();
    ports.retain(|_| rng.u8(..4) > 0);
    for port in &mut ports {
        port.pool.algorithm = rng.u8(..2).to_string();
        port.members.iter_mut().for_each(|member| member.monitor_port = rng.u16(1..3));
        port.listener.allowed_cidrs = (0..rng.u8(..3)).map(|n| format!("10.{n}.0.0/16")).collect();
        port.listener.timeouts.timeout_member_data_ms = rng.u32(1..3);
        port.monitor.delay_s = rng.u32(1..9);
        port.monitor.timeout_s = rng.u32(1..=port.monitor.delay_s);
        if rng.bool() {
            let (host, version) = (rng.bool().then(|| "host".into()), format!("1.{}", rng.u8(..2)));
            port.monitor.kind = "http".into();
            port.monitor.http = Some(HttpCheck {
                host,
                version,
                url_path: format!("/{}", rng.u8(..2)),
                ..HttpCheck::default()
            });
        }
    }
    ports
}

#[test]
fn any_layout_is_reached_from_any_interrupted_plan() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut model = Model::default();
    for _ in 0..2000 {
        let abandoned =
            plan(&Desired { ports: random_ports(&mut rng), ..Desired::default() }, &model.pools);
        abandoned
            .steps()
            .take(rng.usize(..=abandoned.steps.len()))
            .for_each(|step| model.apply(step));
        let ports = random_ports(&mut rng);
        model.reach(ports.clone());
        assert_eq!(model.size(), ports.iter().map(|port| 3 + port.members.len()).sum::<usize>());
        for port in ports {
            let live = model.pools.iter().find(|live| live.pool.name == port.pool.name).unwrap();
            assert_eq!(
                (&live.listeners[0].spec, &live.monitors[0].spec),
                (&port.listener, &port.monitor)
            );
            assert!(
                port.members
                    .iter()
                    .all(|want| live.members.iter().any(|member| same_member(want, member)))
            );
        }
    }
}

fn wanting(ports: Vec<Port>) -> Desired {
    Desired { ports, ..Desired::default() }
}

#[test]
fn each_pool_lacks_its_monitor_only_during_its_own_writes() {
    let ports = || vec![port("a", 80, 1, &[1]), port("b", 81, 2, &[1])];
    let mut local = ports();
    for port in &mut local {
        (port.members[0].monitor_port, port.monitor.kind) = (9, "http".into());
    }
    assert_eq!(
        Model::with(ports()).reach(local),
        [
            "try the new http monitor on a temporary pool",
            "delete monitor of a",
            "delete member 10.0.0.1:1 of a",
            "create member 10.0.0.1:1 of a",
            "create http monitor of a",
            "delete monitor of b",
            "delete member 10.0.0.1:2 of b",
            "create member 10.0.0.1:2 of b",
            "create http monitor of b",
        ]
    );
}

#[test]
fn rejected_monitor_keeps_the_old_one_and_members_still_follow() {
    let mut want = port("a", 80, 1, &[2]);
    want.monitor.kind = "odd".into();
    let steps = Model::with(vec![port("a", 80, 1, &[1])])
        .run(&wanting(vec![want]), |step| step.to_string().contains("odd"));
    assert_eq!(steps, ["create member 10.0.0.2:1 of a", "delete member 10.0.0.1:1 of a"]);
}

#[test]
fn http_options_change_together_or_not_at_all() {
    let http = |code: &str, path: &str| {
        let mut port = port("a", 80, 1, &[1]);
        let check = HttpCheck {
            expected_codes: vec![code.into()],
            url_path: path.into(),
            ..HttpCheck::default()
        };
        (port.monitor.kind, port.monitor.http) = ("http".into(), Some(check));
        vec![port]
    };
    let steps = Model::with(http("200", "/"))
        .run(&wanting(http("204", "no slash")), |step| format!("{step:?}").contains("no slash"));
    assert_eq!(steps, [""; 0]);
}

#[test]
fn listener_stays_if_the_cloud_rejects_the_settings_of_its_successor() {
    let mut want = port("new", 80, 1, &[1]);
    want.listener.timeouts.timeout_client_data_ms = 777;
    let steps = Model::with(vec![port("old", 80, 1, &[1])])
        .run(&wanting(vec![want]), |step| format!("{step:?}").contains("777"));
    assert_eq!(steps, [""; 0]);
}

#[test]
fn old_members_go_unless_the_cloud_rejects_all_new_ones() {
    let run = |hosts| {
        Model::with(vec![port("a", 80, 1, &[1, 2])])
            .run(&wanting(vec![port("a", 80, 1, hosts)]), |step| {
                step.to_string().contains("10.0.0.9")
            })
    };
    assert_eq!(run(&[1, 9]), ["delete member 10.0.0.2:1 of a"]);
    assert_eq!(run(&[9]), [""; 0]);
}

#[test]
fn no_rejected_create_takes_a_listener_or_a_monitor_from_a_port_that_stays() {
    let mut rng = fastrand::Rng::with_seed(2);
    for _ in 0..2000 {
        let (mut model, desired) =
            (Model::with(random_ports(&mut rng)), wanting(random_ports(&mut rng)));
        let served = |model: &Model, front| {
            model.pools.iter().any(|pool| {
                !pool.monitors.is_empty()
                    && pool.listeners.iter().any(|it| it.spec.protocol_port == front)
            })
        };
        let fronts = desired.ports.iter().map(|port| port.listener.protocol_port);
        let fronts = Vec::from_iter(fronts.filter(|&front| served(&model, front)));
        // The cloud rejects one value, wherever it is sent.
        let (delay, algorithm, idle) = (rng.u32(1..9), rng.u8(..4).to_string(), rng.u32(1..5));
        let rejects = |step: &Step| match step {
            Step::TryMonitor { spec, .. } | Step::Create { child: Child::Monitor(spec), .. } => {
                spec.delay_s == delay
            }
            Step::CreatePool { spec, .. } => spec.algorithm == algorithm,
            Step::Create { child: Child::Listener(spec), .. } => {
                spec.timeouts.timeout_member_data_ms == idle
            }
            Step::Patch { body, .. } => {
                body["delay_s"] == delay || body["timeout_member_data_ms"] == idle
            }
            _ => false,
        };
        // It has not rejected what it has already.
        let mut listeners = model.pools.iter().flat_map(|pool| &pool.listeners);
        if listeners.all(|it| it.spec.timeouts.timeout_member_data_ms != idle) {
            let steps = model.run(&desired, rejects);
            assert!(fronts.iter().all(|&front| served(&model, front)), "{steps:#?}");
        }
    }
}

#[test]
fn released_addresses_are_read_back_from_their_tag() {
    let mut rng = fastrand::Rng::with_seed(1);
    let me = Identity::default();
    let mut balancer = Balancer { tags: desired::tags("us", ""), ..Balancer::default() };
    for round in 0..100 {
        let before = ["", "192.0.2.1,2001:db8::", "192.0.2.1,,damaged"][round % 3];
        balancer.tags.insert(RELEASED_TAG.into(), before.into());
        let address = |n| {
            if n == 0 {
                IpAddr::from(rng.u128(..).to_be_bytes())
            } else {
                rng.u32(..).to_be_bytes().into()
            }
        };
        let released: BTreeSet<_> = (0..round % 4).map(address).collect();
        for step in plan_balancer(&me, "us", &balancer, &released) {
            let Step::Patch { body, .. } = step else { panic!("{step}") };
            balancer.tags = serde_json::from_value(body["tags"].clone()).unwrap();
        }
        assert_eq!(balancer.released_ips(), released);
        assert_eq!(plan_balancer(&me, "us", &balancer, &released), []);
    }
}
