//! The objects of one project, and reading them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use serde_json::{Value, json};

use crate::fields::{Checked, Refusal};
use crate::{Config, Fact};

/// The private subnet 10.0.0.0/16.
pub const SUBNET_A: &str = "aaaaaaaa-0000-4000-8000-000000000001";
/// The private subnet 10.1.0.0/16.
pub const SUBNET_B: &str = "bbbbbbbb-0000-4000-8000-000000000002";
/// The private subnet fd00::/64.
pub const SUBNET_V6: &str = "cccccccc-0000-4000-8000-000000000003";
const SUBNETS: [(&str, &str); 3] =
    [(SUBNET_A, "10.0.0.0/16"), (SUBNET_B, "10.1.0.0/16"), (SUBNET_V6, "fd00::/64")];

const LIST_LAG: Duration = Duration::from_millis(500);

/// A kind of object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// `load-balancers`
    Balancer,
    /// `load-balancers/pools`
    Pool,
    /// `load-balancers/pools/<pool>/members`
    Member,
    /// `load-balancers/listeners`
    Listener,
    /// `load-balancers/health-monitors`
    Monitor,
    /// `servers`
    Server,
    /// `floating-ips`
    FloatingIp,
}

pub(crate) struct Route<'a> {
    pub kind: Kind,
    /// The pool, in a path of members.
    pub pool: Option<&'a str>,
    /// `None` for the collection.
    pub id: Option<&'a str>,
    query: &'a str,
}

impl<'a> Route<'a> {
    pub(crate) fn parse(target: &'a str) -> Option<Self> {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let parts: Vec<_> = path.strip_prefix("/v1/")?.split('/').collect();
        let (kind, pool, rest) = match parts.as_slice() {
            ["load-balancers", "pools", pool, "members", rest @ ..] => {
                (Kind::Member, Some(*pool), rest)
            }
            ["load-balancers", "pools", rest @ ..] => (Kind::Pool, None, rest),
            ["load-balancers", "listeners", rest @ ..] => (Kind::Listener, None, rest),
            ["load-balancers", "health-monitors", rest @ ..] => (Kind::Monitor, None, rest),
            ["load-balancers", rest @ ..] => (Kind::Balancer, None, rest),
            ["servers", rest @ ..] => (Kind::Server, None, rest),
            ["floating-ips", rest @ ..] => (Kind::FloatingIp, None, rest),
            _ => return None,
        };
        (rest.len() <= 1).then(|| Self { kind, pool, id: rest.first().copied(), query })
    }
}

#[derive(Debug)]
pub(crate) struct Object {
    pub kind: Kind,
    pub id: String,
    /// The balancer that it is under; a balancer's own id; empty for servers and floating IPs.
    pub balancer: String,
    /// The pool that it is under, or empty.
    pub pool: String,
    /// The reply, but for the fields that [`Project::render`] works out.
    pub fields: Value,
    pub created: Instant,
    /// For a balancer: the end of its first `changing`.
    pub built: Instant,
    /// For a balancer: the end of a later `changing`.
    pub busy_until: Instant,
    pinned_status: Option<String>,
}

/// Orders objects by kind, then by age.
pub(crate) type Slot = (Kind, u64);

#[derive(Debug)]
pub(crate) struct Project {
    pub config: Config,
    pub rng: fastrand::Rng,
    pub base: String,
    pub objects: BTreeMap<Slot, Object>,
    pub slots: HashMap<String, Slot>,
    /// Deleted objects, and when each goes.
    pub lingering: HashMap<String, Instant>,
    pub down: BTreeSet<String>,
    pub serial: u64,
}

impl Project {
    pub(crate) fn new(config: Config, url: &str) -> Self {
        Self {
            rng: fastrand::Rng::with_seed(config.seed),
            config,
            base: format!("{url}v1"),
            objects: BTreeMap::new(),
            slots: HashMap::new(),
            lingering: HashMap::new(),
            down: BTreeSet::new(),
            serial: 0,
        }
    }

    pub(crate) fn holds(&self, fact: Fact) -> bool {
        !self.config.flipped.contains(&fact)
    }

    pub(crate) fn is_deleting(&self) -> bool {
        !self.lingering.is_empty()
    }

    pub(crate) fn of_kind(&self, kind: Kind) -> impl Iterator<Item = &Object> {
        self.objects.range((kind, 0)..=(kind, u64::MAX)).map(|(_, object)| object)
    }

    pub(crate) fn find(&self, kind: Kind, id: &str) -> Option<&Object> {
        self.objects.get(self.slots.get(id)?).filter(|object| object.kind == kind)
    }

    pub(crate) fn find_mut(&mut self, id: &str) -> Option<&mut Object> {
        self.objects.get_mut(self.slots.get(id)?)
    }

    pub(crate) fn pin_status(&mut self, balancer: &str, status: Option<&str>) {
        if let Some(balancer) = self.find_mut(balancer) {
            balancer.pinned_status = status.map(str::to_owned);
        }
    }

    /// The balancer that a write would change.
    pub(crate) fn balancer_behind(&self, path: &str, body: &Value) -> Option<String> {
        let route = Route::parse(path)?;
        let id =
            body["load_balancer"].as_str().or(route.id).or(route.pool).or(body["pool"].as_str())?;
        Some(self.objects.get(self.slots.get(id)?)?.balancer.clone())
    }

    pub(crate) fn handle(&mut self, method: &str, path: &str, body: &Value) -> (u16, Value) {
        match self.dispatch(method, path, body) {
            Ok(reply) => reply,
            Err(Refusal::NotFound) => (404, json!({ "detail": "Not found." })),
            Err(Refusal::Method) => (405, json!({ "detail": "Method not allowed." })),
            Err(Refusal::State(why)) => (400, json!({ "detail": why })),
            Err(Refusal::Field(field, why)) if self.holds(Fact::ErrorsKeyedByField) => {
                (400, json!({ field: [why] }))
            }
            Err(Refusal::Field(field, why)) => {
                (400, json!({ "detail": format!("{field}: {why}") }))
            }
        }
    }

    fn dispatch(&mut self, method: &str, path: &str, body: &Value) -> Checked<(u16, Value)> {
        let route = Route::parse(path).ok_or(Refusal::NotFound)?;
        if let Some(pool) = route.pool {
            self.find(Kind::Pool, pool).ok_or(Refusal::NotFound)?;
        }
        let Some(id) = route.id else {
            return match method {
                "GET" => Ok((200, self.list(&route))),
                "POST" => Ok((201, self.create(&route, body)?)),
                _ => Err(Refusal::Method),
            };
        };
        let object = self
            .find(route.kind, id)
            .filter(|object| route.pool.is_none_or(|pool| pool == object.pool));
        let object = object.ok_or(Refusal::NotFound)?;
        match method {
            "GET" => return Ok((200, self.render(object))),
            "PATCH" => self.patch(route.kind, id, body)?,
            "DELETE" => self.delete(route.kind, id)?,
            _ => return Err(Refusal::Method),
        }
        Ok((204, Value::Null))
    }

    fn list(&mut self, route: &Route<'_>) -> Value {
        let filters: Vec<_> = form_urlencoded::parse(route.query.as_bytes())
            .filter_map(|(key, value)| Some((key.strip_prefix("tag:")?.to_owned(), value)))
            .collect();
        let needed =
            if self.holds(Fact::AllTagFiltersHold) { filters.len() } else { filters.len().min(1) };
        let tagged = |object: &Object| {
            let tag = |key: &str| object.fields["tags"][key].as_str();
            filters
                .iter()
                .filter(|(key, want)| tag(key).is_some_and(|has| want.is_empty() || has == want))
                .count()
                >= needed
        };
        let mut list: Vec<_> = self
            .of_kind(route.kind)
            .filter(|object| route.pool.is_none_or(|pool| pool == object.pool) && tagged(object))
            .filter(|object| {
                self.holds(Fact::ListsCurrent)
                    || object.balancer.is_empty()
                    || object.created.elapsed() >= LIST_LAG
            })
            .map(|object| self.render(object))
            .collect();
        if self.holds(Fact::ListsUnordered) {
            self.rng.shuffle(&mut list);
        }
        list.into()
    }

    pub(crate) fn render(&self, object: &Object) -> Value {
        let mut reply = object.fields.clone();
        if object.kind == Kind::Balancer {
            reply["status"] = self.status(object).into();
        } else if let Some(balancer) = self.find(Kind::Balancer, &object.balancer) {
            reply["load_balancer"] = stub(balancer);
        }
        if let Some(pool) = self.find(Kind::Pool, &object.pool) {
            reply["pool"] = stub(pool);
        }
        if object.kind == Kind::Member {
            reply["monitor_status"] = self.health(object).into();
        }
        reply
    }

    fn health(&self, member: &Object) -> &'static str {
        if !self.of_kind(Kind::Monitor).any(|monitor| monitor.pool == member.pool) {
            "no_monitor"
        } else if member.fields["address"]
            .as_str()
            .is_some_and(|address| self.down.contains(address))
        {
            "down"
        } else {
            "up"
        }
    }

    fn status<'a>(&self, balancer: &'a Object) -> &'a str {
        if let Some(status) = &balancer.pinned_status {
            return status;
        }
        if Instant::now() < balancer.built.max(balancer.busy_until) {
            return "changing";
        }
        if self.down.is_empty() {
            return "running";
        }
        let members = || self.of_kind(Kind::Member).filter(|member| member.balancer == balancer.id);
        match members().filter(|member| self.health(member) == "down").count() {
            0 => "running",
            down if down == members().count() => "error",
            _ if self.holds(Fact::DegradedWhenSomeDown) => "degraded",
            _ => "running",
        }
    }

    pub(crate) fn new_uuid(&mut self) -> String {
        uuid::Builder::from_random_bytes(self.rng.u128(..).to_be_bytes()).into_uuid().to_string()
    }

    /// Stores an object under `collection`, with the fields that all kinds have.
    pub(crate) fn insert(
        &mut self,
        kind: Kind,
        collection: &str,
        id: &str,
        mut fields: Value,
    ) -> &mut Object {
        fields["href"] = format!("{}/{collection}/{id}", self.base).into();
        fields["created_at"] = format!("{:.6}", jiff::Timestamp::now()).into();
        if kind != Kind::FloatingIp {
            fields["uuid"] = id.into();
        }
        if fields["tags"].is_null() {
            fields["tags"] = json!({});
        }
        self.serial += 1;
        self.slots.insert(id.to_owned(), (kind, self.serial));
        let now = Instant::now();
        self.objects.entry((kind, self.serial)).or_insert(Object {
            kind,
            id: id.to_owned(),
            balancer: String::new(),
            pool: String::new(),
            fields,
            created: now,
            built: now,
            busy_until: now,
            pinned_status: None,
        })
    }

    /// The stub and the range of a private subnet.
    pub(crate) fn subnet(&self, uuid: &str) -> Option<(Value, IpNet)> {
        let (_, cidr) = SUBNETS.iter().find(|(id, _)| *id == uuid)?;
        Some((self.subnet_stub(uuid, cidr), cidr.parse().ok()?))
    }

    fn subnet_stub(&self, uuid: &str, cidr: &str) -> Value {
        json!({ "href": format!("{}/subnets/{uuid}", self.base), "uuid": uuid, "cidr": cidr })
    }

    /// A new public address of each family, from the ranges set aside for benchmarks and documentation.
    pub(crate) fn public_addresses(&self) -> Value {
        let [.., high, low] = self.serial.to_be_bytes();
        json!([
            { "version": 4, "address": format!("198.18.{high}.{low}"),
              "subnet": self.subnet_stub("dddddddd-0000-4000-8000-000000000004", "198.18.0.0/16") },
            { "version": 6, "address": format!("2001:db8::1:{:x}", u16::from_be_bytes([high, low])),
              "subnet": self.subnet_stub("eeeeeeee-0000-4000-8000-000000000005", "2001:db8::/64") },
        ])
    }

    pub(crate) fn add_server(&mut self, name: &str, zone: &str, addresses: &[&str]) -> String {
        let mut interfaces =
            vec![json!({ "type": "public", "addresses": self.public_addresses() })];
        for address in addresses {
            let ip: IpAddr = address.parse().expect("an IP address");
            let subnet = SUBNETS
                .iter()
                .filter_map(|(id, _)| self.subnet(id))
                .find(|(_, range)| range.contains(&ip));
            let (subnet, range) = subnet.expect("an address in a simulated subnet");
            let version = if ip.is_ipv4() { 4 } else { 6 };
            interfaces.push(json!({ "type": "private", "addresses": [{
                "version": version, "address": address, "prefix_length": range.prefix_len(),
                "gateway": null, "reverse_ptr": null, "subnet": subnet,
            }] }));
        }
        let id = self.new_uuid();
        let fields = json!({
            "name": name, "status": "running", "zone": { "slug": zone }, "flavor": { "slug": "flex-4-2" },
            "interfaces": interfaces,
        });
        self.insert(Kind::Server, "servers", &id, fields);
        id
    }

    pub(crate) fn add_floating_ip(&mut self, network: &str, region: Option<&str>) {
        let address = network.split_once('/').map_or(network, |(address, _)| address);
        let fields = json!({
            "network": network, "ip_version": if address.contains(':') { 6 } else { 4 },
            "type": if region.is_some() { "regional" } else { "global" },
            "region": region.map(|slug| json!({ "slug": slug })),
            "server": null, "load_balancer": null, "next_hop": null, "reverse_ptr": null,
        });
        self.insert(Kind::FloatingIp, "floating-ips", address, fields);
    }
}

/// How one object refers to another.
pub(crate) fn stub(object: &Object) -> Value {
    json!({ "href": object.fields["href"], "uuid": object.id, "name": object.fields["name"] })
}
