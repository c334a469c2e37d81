//! Turns the desired and the actual layout of one balancer into steps. No I/O.
//!
//! Whatever can be made beside what it replaces is made first, so traffic keeps a way through, and a value that the
//! cloud rejects fails before anything is torn down. Only three things cannot exist twice: a member's address and
//! port, a listener's protocol and port, and a pool's monitor.

mod step;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use serde_json::{Value, json};

pub(crate) use step::{Child, PoolRef, Step};

use crate::cloud::{Balancer, Listener, ListenerSpec, Member, Monitor, MonitorSpec, Pool, Target};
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

/// The steps of a plan, in the order in which they run.
#[derive(Default)]
struct Phases {
    /// First, so that no failure elsewhere delays a change of who is admitted.
    patch_listeners: Vec<Step>,
    add: Vec<Step>,
    /// Before the swaps: an old check aimed at a new monitor port would take every member down.
    drop_monitors: Vec<Step>,
    /// One member at a time, so that the others carry the traffic.
    swap_members: Vec<Step>,
    monitors: Vec<Step>,
    listeners: Vec<Step>,
    remove: Vec<Step>,
}

/// The steps for the balancer itself. An adopted one stays untagged; one of ours whose Service is gone is passed on.
pub(crate) fn plan_balancer(me: &Identity, cluster: &str, balancer: &Balancer) -> Vec<Step> {
    let mut tags = balancer.tags.clone();
    if balancer.cluster().is_some() {
        tags.extend(desired::tags(cluster, &me.uid));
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
pub(crate) fn plan(desired: &Desired, live: &[LivePool]) -> Vec<Step> {
    let kept: Vec<_> = desired.ports.iter().map(|port| best_match(port, live)).collect();
    let mut phases = Phases::default();
    let mut surplus_listeners: Vec<_> = live.iter().flat_map(|pool| &pool.listeners).collect();
    let mut missing_listeners = Vec::new();
    for (port, &found) in desired.ports.iter().zip(&kept) {
        let pool =
            PoolRef { name: port.pool.name.clone(), uuid: found.map(|found| found.pool.uuid) };
        if found.is_none() {
            let namesake =
                live.iter().find(|old| old.pool.name == port.pool.name).map(|old| old.pool.uuid);
            phases.add.push(Step::CreatePool { spec: port.pool.clone(), namesake });
        }
        phases.members(desired, port, &pool, found);
        phases.monitor(&port.monitor, &pool, found);
        match found.and_then(|found| listener_of(port, found)) {
            Some(listener) => {
                surplus_listeners.retain(|other| other.uuid != listener.uuid);
                phases.patch_listeners.extend(listener_patches(&port.listener, listener));
            }
            None => missing_listeners.push((pool, &port.listener)),
        }
    }
    for (pool, spec) in missing_listeners {
        let in_the_way = surplus_listeners.extract_if(.., |old| same_socket(&old.spec, spec));
        phases.listeners.extend(in_the_way.map(Step::delete_listener));
        phases.listeners.push(Step::Create { pool, child: Child::Listener(spec.clone()) });
    }
    phases.listeners.extend(surplus_listeners.into_iter().map(Step::delete_listener));
    for old in
        live.iter().filter(|old| !kept.iter().flatten().any(|kept| kept.pool.uuid == old.pool.uuid))
    {
        // Emptied by hand, since it is not known what deleting a pool takes with it.
        phases
            .remove
            .extend(old.monitors.iter().map(|monitor| Step::delete_monitor(&old.pool, monitor)));
        phases
            .remove
            .extend(old.members.iter().map(|member| Step::delete_member(&old.pool, member)));
        phases.remove.push(Step::delete_pool(&old.pool));
    }
    let Phases { patch_listeners, add, drop_monitors, swap_members, monitors, listeners, remove } =
        phases;
    [patch_listeners, add, drop_monitors, swap_members, monitors, listeners, remove]
        .into_iter()
        .flatten()
        .collect()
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
    fn members(
        &mut self,
        desired: &Desired,
        port: &Port,
        pool: &PoolRef,
        found: Option<&LivePool>,
    ) {
        let create = |spec: &MemberSpec| Step::Create {
            pool: pool.clone(),
            child: Child::Member(spec.clone()),
        };
        let Some(found) = found else { return self.add.extend(port.members.iter().map(create)) };
        let delete = |member: &Member| Step::delete_member(&found.pool, member);
        let mut by_socket = HashMap::<_, Vec<_>>::new();
        for member in &found.members {
            by_socket.entry((member.address, member.protocol_port)).or_default().push(member);
        }
        for want in &port.members {
            let mut there =
                by_socket.remove(&(want.address, want.protocol_port)).unwrap_or_default();
            if let Some(index) = there.iter().position(|live| same_member(want, live)) {
                there.remove(index);
                self.remove.extend(there.into_iter().map(delete));
            } else if there.is_empty() {
                self.add.push(create(want));
            } else {
                self.swap_members.extend(there.into_iter().map(delete).chain([create(want)]));
            }
        }
        let surplus = found.members.iter().filter(|member| {
            by_socket.contains_key(&(member.address, member.protocol_port))
                && !desired.spared.contains(&member.address)
        });
        self.remove.extend(surplus.map(delete));
    }

    fn monitor(&mut self, want: &MonitorSpec, pool: &PoolRef, found: Option<&LivePool>) {
        fn identity(spec: &MonitorSpec) -> (&str, &str) {
            (&spec.kind, spec.http.as_ref().map_or("1.1", |http| &http.version))
        }
        let mut exists = false;
        for (owner, live) in
            found.iter().flat_map(|found| found.monitors.iter().map(|live| (&found.pool, live)))
        {
            if !exists && identity(&live.spec) == identity(want) {
                exists = true;
                self.monitors.extend(monitor_patches(want, live, owner));
            } else {
                self.drop_monitors.push(Step::delete_monitor(owner, live));
            }
        }
        if !exists {
            self.monitors
                .push(Step::Create { pool: pool.clone(), child: Child::Monitor(want.clone()) });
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
        what: format!("listener {}", want.name),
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
