//! Turns the desired and the actual layout of one balancer into steps. No I/O.
//!
//! Whatever can be made beside what it replaces is made first, so traffic keeps a way through. Only three things
//! cannot exist twice: a member's address and port, a listener's protocol and port, and a pool's monitor. The cloud
//! judges the settings of a new listener or monitor before the old one goes.

mod progress;
mod step;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use serde_json::{Value, json};

pub(crate) use progress::Progress;
use progress::{PortProgress, Role};
pub(crate) use step::{Child, PoolRef, Slot, Step};

use crate::cloud::{
    Balancer, Listener, ListenerSpec, Member, Monitor, MonitorSpec, Pool, RELEASED_TAG, Target,
};
use crate::desired::{self, Desired, MemberSpec, Port};
use crate::service::Identity;

/// A pool as it is, with all that is under it.
#[derive(Clone, Debug)]
pub(crate) struct LivePool {
    pub pool: Pool,
    pub members: Vec<Member>,
    pub listeners: Vec<Listener>,
    pub monitors: Vec<Monitor>,
}

/// Steps in the order in which they run, each with what it depends on.
#[derive(Debug, Default)]
pub(crate) struct Plan {
    pub steps: Vec<(Role, Step)>,
    ports: Vec<PortProgress>,
    /// Runs if a new pool cannot be completed. The old pool then goes on serving, and this keeps its members up to
    /// date.
    pub fallback: Option<Box<Plan>>,
}

impl Plan {
    pub(crate) fn steps(&self) -> impl Iterator<Item = &Step> {
        self.steps.iter().map(|(_, step)| step)
    }

    /// Puts steps in front that neither need nor hold up any other.
    pub(crate) fn prepend(&mut self, steps: Vec<Step>) {
        self.steps.splice(..0, steps.into_iter().map(|step| (Role::Independent, step)));
    }

    pub(crate) fn progress(&self) -> Progress {
        Progress(self.ports.clone())
    }
}

#[derive(Default)]
struct Phases {
    /// First, so that no failure elsewhere delays a change of who is admitted.
    patch_listeners: Vec<(Role, Step)>,
    add: Vec<(Role, Step)>,
    trials: Vec<(Role, Step)>,
    /// Pool by pool, so that each lacks a monitor only during its own writes.
    replace: Vec<(Role, Step)>,
    listeners: Vec<(Role, Step)>,
    remove: Vec<(Role, Step)>,
}

/// The steps for the balancer itself. An adopted one stays untagged; one of ours whose Service is gone is passed on.
pub(crate) fn plan_balancer(
    me: &Identity,
    cluster: &str,
    balancer: &Balancer,
    released_ips: &BTreeSet<IpAddr>,
) -> Vec<Step> {
    let mut tags = balancer.tags.clone();
    if balancer.cluster().is_some() {
        tags.extend(desired::tags(cluster, &me.uid));
        tags.remove(RELEASED_TAG);
        if !released_ips.is_empty() {
            let list = Vec::from_iter(released_ips.iter().map(IpAddr::to_string)).join(",");
            tags.insert(RELEASED_TAG.into(), list);
        }
    }
    let changes =
        [change("tags", &tags, &balancer.tags), change("name", &me.balancer_name, &balancer.name)];
    let patch = |body| Step::Patch {
        target: Target::Balancer(balancer.uuid),
        what: "the balancer".into(),
        body,
    };
    changes.into_iter().flatten().map(patch).collect()
}

/// The steps for all that is under the balancer.
pub(crate) fn plan(desired: &Desired, live: &[LivePool]) -> Plan {
    let kept: Vec<_> = desired.ports.iter().map(|port| best_match(port, live)).collect();
    let (mut phases, mut ports) = (Phases::default(), Vec::new());
    let mut surplus_listeners: Vec<_> = live.iter().flat_map(|pool| &pool.listeners).collect();
    let mut missing_listeners = Vec::new();
    for (index, (port, &found)) in desired.ports.iter().zip(&kept).enumerate() {
        let pool =
            PoolRef { name: port.pool.name.clone(), uuid: found.map(|found| found.pool.uuid) };
        if found.is_none() {
            let same_name =
                live.iter().find(|old| old.pool.name == port.pool.name).map(|old| old.pool.uuid);
            let create = Step::CreatePool { spec: port.pool.clone(), same_name };
            phases.add.push((Role::required(index), create));
        }
        let (in_place, swaps) = phases.members(desired, index, &pool, found);
        phases.monitor(port, index, &pool, found, swaps);
        let listener = found.and_then(|found| listener_of(port, found));
        ports.push(PortProgress::new(port.members.len(), in_place, listener.is_some()));
        match listener {
            Some(listener) => {
                surplus_listeners.retain(|other| other.uuid != listener.uuid);
                let patches = listener_patches(&port.listener, listener);
                phases.patch_listeners.extend(patches.map(|step| (Role::Independent, step)));
            }
            None => missing_listeners.push((index, pool, &port.listener)),
        }
    }
    // What is no longer wanted may still carry the traffic of any port whose listener has yet to be made.
    let retiring = Role::Required(missing_listeners.iter().map(|(index, ..)| *index).collect());
    for (index, pool, spec) in missing_listeners {
        let required = |step| (Role::required(index), step);
        for old in surplus_listeners.extract_if(.., |old| same_socket(&old.spec, spec)) {
            // So that the cloud judges the new settings while the old listener still stands.
            phases.patch_listeners.extend(listener_patches(spec, old).map(required));
            phases.listeners.push(required(Step::delete_listener(old)));
        }
        phases
            .listeners
            .push(required(Step::Create { pool, child: Child::Listener(spec.clone()) }));
    }
    let retire = |step| (retiring.clone(), step);
    phases.listeners.extend(surplus_listeners.into_iter().map(Step::delete_listener).map(retire));
    for old in live.iter().filter(|old| !is_kept(old, &kept)) {
        // Emptied by hand, since it is not known what deleting a pool takes with it.
        let monitors = old.monitors.iter().map(|monitor| Step::delete_monitor(&old.pool, monitor));
        let members = old.members.iter().map(|member| Step::delete_member(&old.pool, member));
        phases
            .remove
            .extend(monitors.chain(members).chain([Step::delete_pool(&old.pool)]).map(retire));
    }
    let Phases { patch_listeners, add, trials, replace, listeners, remove } = phases;
    let steps = [patch_listeners, add, trials, replace, listeners, remove];
    let fallback = Some(Box::new(plan_old_pools(desired, live, &kept)));
    Plan { steps: steps.into_iter().flatten().collect(), ports, fallback }
}

/// Adds and removes members of the pools that are to be replaced and still have a port's listener.
fn plan_old_pools(desired: &Desired, live: &[LivePool], kept: &[Option<&LivePool>]) -> Plan {
    let (mut phases, mut ports) = (Phases::default(), Vec::new());
    for (index, port) in desired.ports.iter().enumerate() {
        let serves = |old: &&LivePool| matches!(old.listeners.as_slice(), [only] if same_socket(&only.spec, &port.listener));
        let in_place =
            live.iter().filter(|old| !is_kept(old, kept)).find(serves).map_or(0, |old| {
                let pool = PoolRef { name: old.pool.name.clone(), uuid: Some(old.pool.uuid) };
                phases.members(desired, index, &pool, Some(old)).0
            });
        ports.push(PortProgress::new(port.members.len(), in_place, true));
    }
    Plan { steps: phases.add.into_iter().chain(phases.remove).collect(), ports, fallback: None }
}

fn is_kept(pool: &LivePool, kept: &[Option<&LivePool>]) -> bool {
    kept.iter().flatten().any(|kept| kept.pool.uuid == pool.pool.uuid)
}

/// Of several pools that fit, the one that carries the traffic.
fn best_match<'a>(port: &Port, live: &'a [LivePool]) -> Option<&'a LivePool> {
    let want = &port.pool;
    live.iter()
        .filter(|LivePool { pool, .. }| {
            (&pool.name, &pool.algorithm, &pool.protocol)
                == (&want.name, &want.algorithm, &want.protocol)
        })
        .max_by_key(|found| {
            (listener_of(port, found).is_some(), found.members.len(), found.pool.uuid)
        })
}

fn listener_of<'a>(port: &Port, pool: &'a LivePool) -> Option<&'a Listener> {
    pool.listeners.iter().find(|live| {
        live.spec.name == port.listener.name && same_socket(&live.spec, &port.listener)
    })
}

fn same_socket(a: &ListenerSpec, b: &ListenerSpec) -> bool {
    a.protocol == b.protocol && a.protocol_port == b.protocol_port
}

fn same_member(want: &MemberSpec, live: &Member) -> bool {
    live.enabled
        && live.name == want.name
        && live.subnet.uuid == want.subnet
        && live.monitor_port == Some(want.monitor_port)
}

impl Phases {
    /// Returns how many members are right already, and the swaps: one at a time, so that the others carry the traffic.
    fn members(
        &mut self,
        desired: &Desired,
        port: usize,
        pool: &PoolRef,
        found: Option<&LivePool>,
    ) -> (usize, Vec<(Role, Step)>) {
        let create = |spec: &MemberSpec, is_dependent| {
            let step = Step::Create { pool: pool.clone(), child: Child::Member(spec.clone()) };
            (Role::AddMember { port, is_dependent }, step)
        };
        let (wanted, mut in_place, mut swaps) = (&desired.ports[port].members, 0, Vec::new());
        let Some(found) = found else {
            self.add.extend(wanted.iter().map(|want| create(want, true)));
            return (in_place, swaps);
        };
        let delete = |member: &Member| Step::delete_member(&found.pool, member);
        let prune = |member: &Member| (Role::RemoveMember(port), delete(member));
        let mut by_socket = HashMap::<_, Vec<_>>::new();
        for member in &found.members {
            by_socket.entry((member.address, member.protocol_port)).or_default().push(member);
        }
        for want in wanted {
            let mut there =
                by_socket.remove(&(want.address, want.protocol_port)).unwrap_or_default();
            if let Some(index) = there.iter().position(|live| same_member(want, live)) {
                in_place += 1;
                there.remove(index);
                self.remove.extend(there.into_iter().map(prune));
            } else if there.is_empty() {
                self.add.push(create(want, false));
            } else {
                swaps.extend(there.into_iter().map(|old| (Role::required(port), delete(old))));
                swaps.push(create(want, true));
            }
        }
        let surplus = found.members.iter().filter(|member| {
            by_socket.contains_key(&(member.address, member.protocol_port))
                && !desired.spared.contains(&member.address)
        });
        self.remove.extend(surplus.map(prune));
        (in_place, swaps)
    }

    /// An old monitor is deleted before the members are swapped. It would check them on their new monitor port, and
    /// mark them all as down.
    fn monitor(
        &mut self,
        port: &Port,
        index: usize,
        pool: &PoolRef,
        found: Option<&LivePool>,
        swaps: Vec<(Role, Step)>,
    ) {
        fn identity(spec: &MonitorSpec) -> (&str, &str) {
            (&spec.kind, spec.http.as_ref().map_or("1.1", |http| &http.version))
        }
        let (want, mut deletes, mut patches) = (&port.monitor, Vec::new(), None);
        for (owner, live) in
            found.iter().flat_map(|found| found.monitors.iter().map(|live| (&found.pool, live)))
        {
            if patches.is_none() && identity(&live.spec) == identity(want) {
                patches = Some(Vec::from_iter(monitor_patches(want, live, owner)));
            } else {
                deletes.push(Step::delete_monitor(owner, live));
            }
        }
        let is_option =
            |step: &Step| matches!(step, Step::Patch { body, .. } if body["http"].is_object());
        let needs_trial = match &patches {
            // Half of a change, such as the new code for the old path, could fail every check.
            Some(patches) => patches.iter().filter(|step| is_option(step)).count() > 1,
            None => !deletes.is_empty(),
        };
        if needs_trial {
            self.trial(port, index);
        }
        let create =
            || vec![Step::Create { pool: pool.clone(), child: Child::Monitor(want.clone()) }];
        let required = |step| (Role::required(index), step);
        self.replace.extend(deletes.into_iter().map(required).chain(swaps));
        self.replace.extend(patches.unwrap_or_else(create).into_iter().map(required));
    }

    /// Ports that want the same monitor on the same kind of pool share one trial.
    fn trial(&mut self, port: &Port, index: usize) {
        let trial =
            Step::TryMonitor { protocol: port.pool.protocol.clone(), spec: port.monitor.clone() };
        match self.trials.iter_mut().find(|(_, other)| *other == trial) {
            Some((Role::Required(ports), _)) => ports.push(index),
            _ => self.trials.push((Role::required(index), trial)),
        }
    }
}

/// The body of a PATCH, if the field differs. The cloud takes one field at a time.
fn change<T: PartialEq + serde::Serialize>(field: &str, want: &T, has: &T) -> Option<Value> {
    (want != has).then(|| json!({ field: want }))
}

fn listener_patches(want: &ListenerSpec, live: &Listener) -> impl Iterator<Item = Step> {
    let (new, old) = (&want.timeouts, &live.spec.timeouts);
    let changes = [
        change("allowed_cidrs", &want.allowed_cidrs, &live.spec.allowed_cidrs),
        change("timeout_client_data_ms", &new.timeout_client_data_ms, &old.timeout_client_data_ms),
        change(
            "timeout_member_connect_ms",
            &new.timeout_member_connect_ms,
            &old.timeout_member_connect_ms,
        ),
        change("timeout_member_data_ms", &new.timeout_member_data_ms, &old.timeout_member_data_ms),
    ];
    let patch = |body| Step::Patch {
        target: Target::Listener(live.uuid),
        what: format!("listener {}", live.spec.name),
        body,
    };
    changes.into_iter().flatten().map(patch)
}

fn monitor_patches(want: &MonitorSpec, live: &Monitor, pool: &Pool) -> impl Iterator<Item = Step> {
    let has = &live.spec;
    let mut changes = vec![
        change("timeout_s", &want.timeout_s, &has.timeout_s),
        change("delay_s", &want.delay_s, &has.delay_s),
    ];
    // In between the two writes, the time limit must not exceed the interval.
    if want.delay_s > has.delay_s {
        changes.reverse();
    }
    changes.push(change("up_threshold", &want.up_threshold, &has.up_threshold));
    changes.push(change("down_threshold", &want.down_threshold, &has.down_threshold));
    if let Some(new) = &want.http {
        let old = has.http.clone().unwrap_or_default();
        let options = [
            change("expected_codes", &new.expected_codes, &old.expected_codes),
            change("method", &new.method, &old.method),
            change("url_path", &new.url_path, &old.url_path),
            change("host", &new.host, &old.host.filter(|host| !host.is_empty())),
        ];
        changes.extend(options.map(|option| option.map(|option| json!({ "http": option }))));
    }
    let patch = |body| Step::Patch {
        target: Target::Monitor(live.uuid),
        what: format!("monitor of {}", pool.name),
        body,
    };
    changes.into_iter().flatten().map(patch)
}
