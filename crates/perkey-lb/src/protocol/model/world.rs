//! One Service's name, the cloud and the leaders, at the level of the protocol's requests.

use std::sync::LazyLock;
use std::time::Duration;

use tokio::time::Instant;
use uuid::Uuid;

use super::{Bug, Rules};
use crate::cloud::{Address, Balancer};
use crate::desired::tags;
use crate::ownership::Inventory;
use crate::protocol::{Found, Memory, Pass, Reply, Request, ServiceState};
use crate::service::{Attempt, Duty, Identity, default_name};

const CLUSTER: &str = "us";
const TIMEOUT: Duration = Duration::from_secs(1);
static START: LazyLock<Instant> = LazyLock::new(Instant::now);

fn uid_text(uid: u32) -> String {
    format!("<{uid}>")
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Service {
    pub uid: u32,
    pub version: u64,
    pub is_retyped: bool,
    pub is_deleted: bool,
    /// It has, at some time, not wanted a balancer.
    pub has_left: bool,
    pub has_finalizer: bool,
    pub intent: Option<Attempt>,
    pub recorded: Option<Uuid>,
    /// The balancer whose address is in the status.
    pub shown: Option<Uuid>,
}

fn address(balancer: Uuid) -> std::net::IpAddr {
    balancer.as_u128().to_be_bytes().into()
}

impl Service {
    pub(super) fn duty(&self) -> Duty {
        match (self.is_retyped || self.is_deleted, self.has_finalizer) {
            (false, _) => Duty::Provide,
            (true, true) => Duty::CleanUp,
            (true, false) => Duty::None,
        }
    }

    fn identity(&self) -> Identity {
        Identity {
            uid: uid_text(self.uid),
            duty: self.duty(),
            recorded: self.recorded,
            balancer_name: default_name(&uid_text(self.uid)),
            published: self.shown.is_some(),
            published_addresses: self.shown.map(address).into_iter().collect(),
            ..Identity::default()
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Stage {
    /// It can be read by its UUID, but lists do not show it yet.
    Unlisted,
    Changing,
    Running,
    Going,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct CloudBalancer {
    pub uuid: Uuid,
    /// The Service in its name and, unless upstream made it, in its tags.
    pub uid: u32,
    pub is_tagged: bool,
    pub stage: Stage,
}

impl CloudBalancer {
    fn render(&self) -> Balancer {
        let uid = uid_text(self.uid);
        Balancer {
            uuid: self.uuid,
            name: default_name(&uid),
            status: if matches!(self.stage, Stage::Unlisted | Stage::Changing) {
                "changing"
            } else {
                ""
            }
            .into(),
            vip_addresses: vec![Address { address: address(self.uuid), subnet: None }],
            tags: if self.is_tagged { tags(CLUSTER, &uid) } else { Default::default() },
            ..Balancer::default()
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Running {
    pub pass: Pass,
    /// The Service as the pass has it.
    pub view: Service,
    /// On its way back.
    pub reply: Option<Reply>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Leader {
    /// Whose memory it is.
    uid: u32,
    memory: Memory,
    deleted: Vec<Uuid>,
    pub running: Option<Running>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct World {
    pub service: Option<Service>,
    pub balancers: Vec<CloudBalancer>,
    /// The leader, and a deposed one that has not noticed and finishes its pass.
    pub leaders: [Leader; 2],
    /// Writes whose sender has given up or died, and that have yet to take effect.
    pub in_flight: Vec<(Request, Service)>,
    /// In create time-outs.
    pub clock: u32,
    pub last_uid: u32,
    pub last_balancer: u32,
    pub has_deleted_one_in_use: bool,
}

impl World {
    fn now(&self) -> Instant {
        *START + TIMEOUT * self.clock
    }

    /// Changes the Service as the API server does.
    pub(super) fn edit(&mut self, change: impl FnOnce(&mut Service)) {
        let Some(service) = &mut self.service else { return };
        change(service);
        service.version += 1;
        service.has_left |= service.duty() != Duty::Provide;
        self.service.take_if(|service| service.is_deleted && !service.has_finalizer);
    }

    pub(super) fn add_balancer(&mut self, uid: u32, is_tagged: bool, stage: Stage) -> Uuid {
        self.last_balancer += 1;
        let uuid = Uuid::from_u128(self.last_balancer.into());
        self.balancers.push(CloudBalancer { uuid, uid, is_tagged, stage });
        uuid
    }

    /// Lets a balancer move on to its next stage.
    pub(super) fn advance(&mut self, index: usize) {
        let CloudBalancer { uuid, stage, .. } = &mut self.balancers[index];
        match stage {
            Stage::Unlisted => *stage = Stage::Changing,
            Stage::Changing | Stage::Running => *stage = Stage::Running,
            Stage::Going => {
                self.leaders.iter_mut().for_each(|leader| leader.deleted.retain(|it| it != uuid));
                self.balancers.remove(index);
            }
        }
    }

    pub(super) fn start_pass(&mut self, attempt: Attempt, rules: Rules) {
        let (now, leader) = (self.now(), &mut self.leaders[0]);
        let Some(view) = self.service else { return };
        if leader.uid != view.uid {
            (leader.uid, leader.memory) = (view.uid, Memory::default());
        }
        let intent = view.intent.filter(|_| !rules.has(Bug::IgnoresIntent));
        let state = ServiceState { duty: view.duty(), has_finalizer: view.has_finalizer, intent };
        let pass = Pass::start(state, attempt, TIMEOUT, &mut leader.memory, now);
        leader.running = Some(Running { pass, view, reply: None });
        leader.running.take_if(|running| matches!(running.pass.request(), Request::Stop(_)));
    }

    /// Gives a leader's pass a reply. Returns the next request.
    pub(super) fn deliver(&mut self, who: usize, reply: Reply) -> Request {
        let (now, leader) = (self.now(), &mut self.leaders[who]);
        let running = leader.running.as_mut().unwrap();
        if let (Request::Delete(uuid), Reply::Done) = (running.pass.request(), &reply) {
            leader.deleted.extend(self.balancers.iter().map(|it| it.uuid).find(|&it| it == uuid));
        }
        running.reply = None;
        running.pass.step(reply, &mut leader.memory, now);
        let next = running.pass.request();
        match next {
            Request::Stop(_) if who == 0 => leader.running = None,
            Request::Stop(_) => *leader = Leader::default(),
            _ => {}
        }
        next
    }

    /// Makes a leader's current request. A list that syncs share may be so old that it shows nothing.
    pub(super) fn perform(&mut self, who: usize, is_list_old: bool, rules: Rules) -> Reply {
        let Running { pass, mut view, .. } = self.leaders[who].running.clone().unwrap();
        if let Request::LookUp { .. } = pass.request() {
            return Reply::Found(self.look_up(&self.leaders[who], view, is_list_old, rules));
        }
        let reply = self.write(pass.request(), &mut view, rules);
        self.leaders[who].running.as_mut().unwrap().view = view;
        reply
    }

    fn look_up(&self, leader: &Leader, view: Service, is_list_old: bool, rules: Rules) -> Found {
        let is_visible = |it: &&CloudBalancer| {
            let is_named =
                view.recorded == Some(it.uuid) || leader.memory.known().contains(&it.uuid);
            (it.stage != Stage::Unlisted && !is_list_old)
                || (is_named && !rules.has(Bug::TrustsLists))
        };
        let balancers =
            Vec::from_iter(self.balancers.iter().filter(is_visible).map(CloudBalancer::render));
        let me = view.identity();
        let successor = self.service.filter(|now| now.uid != view.uid).map(|now| now.identity());
        let services = successor.iter().chain([&me]).collect();
        let inventory =
            Inventory { cluster: CLUSTER, services, balancers: balancers.iter().collect() };
        Found::new(&inventory.ownership(&me), &me, |uuid| leader.deleted.contains(&uuid))
    }

    /// A write that applies only if the Service is still as in `view`, and that is skipped if it changes nothing.
    fn update(&mut self, view: &mut Service, rules: Rules, change: impl Fn(&mut Service)) -> Reply {
        let mut wanted = *view;
        change(&mut wanted);
        if wanted == *view {
            return Reply::Done;
        }
        let is_current = |now: Service| {
            now.uid == view.uid
                && (now.version == view.version || rules.has(Bug::WritesUnconditionally))
        };
        if !self.service.is_some_and(is_current) {
            return Reply::Failed;
        }
        if rules.forbids_uuid && wanted.recorded != view.recorded {
            return Reply::Refused;
        }
        self.edit(change);
        *view = self.service.unwrap_or(wanted);
        Reply::Done
    }

    pub(super) fn write(&mut self, request: Request, view: &mut Service, rules: Rules) -> Reply {
        match request {
            Request::AddFinalizer => self.update(view, rules, |it| it.has_finalizer = true),
            Request::WriteIntent(attempt) => {
                self.update(view, rules, |it| it.intent = Some(attempt))
            }
            Request::Create => Reply::Created(self.add_balancer(view.uid, true, Stage::Unlisted)),
            Request::CloseIntent(attempt, created) => {
                match self.service.filter(|now| now.uid == view.uid && now.intent == Some(attempt))
                {
                    Some(mut now) => self.update(&mut now, rules, |it| {
                        (it.intent, it.recorded) = (None, created.or(it.recorded));
                    }),
                    None => Reply::Refused,
                }
            }
            Request::Record { balancer, drop_intent } => self.update(view, rules, |it| {
                it.recorded = balancer.or(it.recorded);
                it.intent.take_if(|_| drop_intent);
            }),
            Request::Serve { balancer, is_fresh } => {
                match self.balancers.iter_mut().find(|it| it.uuid == balancer) {
                    _ if !is_fresh && view.shown != Some(balancer) => {
                        return Reply::NeedsFreshReads;
                    }
                    Some(found) => found.uid = view.uid,
                    None => return Reply::Failed,
                }
                self.update(view, rules, |it| it.shown = Some(balancer))
            }
            Request::Delete(uuid) => {
                for found in self
                    .balancers
                    .iter_mut()
                    .filter(|it| it.uuid == uuid && it.stage != Stage::Going)
                {
                    found.stage = Stage::Going;
                    let uses = |now: Service| {
                        !now.has_left && now.recorded == Some(uuid) && now.shown == Some(uuid)
                    };
                    self.has_deleted_one_in_use |= self.service.is_some_and(uses);
                }
                Reply::Done
            }
            Request::Release => self.update(view, rules, |it| {
                (it.has_finalizer, it.intent, it.shown) = (false, None, None);
            }),
            Request::LookUp { .. } | Request::Stop(_) => unreachable!("{request:?} is no write"),
        }
    }

    /// Deletes what `--delete-orphans` would.
    pub(super) fn sweep(&mut self) {
        let me = self.service.map(|service| service.identity());
        let inventory =
            Inventory { cluster: CLUSTER, services: me.iter().collect(), balancers: vec![] };
        self.balancers.retain(|it| !inventory.is_orphan(&it.render()));
    }
}
