//! POST, for each of the five kinds.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::{Value, json};

use crate::fields::{self, Checked, Refusal, choice, invalid, only, or, port, text};
use crate::project::{Project, Route};
use crate::{Fact, Kind};

pub(crate) const LISTENER_TIMEOUTS: [(&str, u64); 3] = [
    ("timeout_client_data_ms", 50000),
    ("timeout_member_connect_ms", 5000),
    ("timeout_member_data_ms", 50000),
];
pub(crate) const MONITOR_NUMBERS: [(&str, u64); 4] =
    [("delay_s", 2), ("timeout_s", 1), ("up_threshold", 2), ("down_threshold", 3)];

impl Project {
    pub(crate) fn create(&mut self, route: &Route<'_>, body: &Value) -> Checked<Value> {
        let id = self.new_uuid();
        let (balancer, pool) = match route.kind {
            Kind::Server | Kind::FloatingIp => return Err(Refusal::Method),
            Kind::Balancer => (id.clone(), String::new()),
            Kind::Pool => (
                self.parent(Kind::Balancer, "load_balancer", text(body, "load_balancer")?)?,
                String::new(),
            ),
            Kind::Member | Kind::Listener | Kind::Monitor => {
                let pool = route.pool.map_or_else(|| text(body, "pool"), Ok)?;
                (self.parent(Kind::Pool, "pool", pool)?, pool.to_owned())
            }
        };
        let (collection, mut fields) = match route.kind {
            Kind::Pool => ("/pools".to_owned(), pool_fields(body)?),
            Kind::Member => (format!("/pools/{pool}/members"), self.member_fields(&pool, body)?),
            Kind::Listener => ("/listeners".to_owned(), self.listener_fields(&balancer, body)?),
            Kind::Monitor => ("/health-monitors".to_owned(), self.monitor_fields(&pool, body)?),
            _ => (String::new(), self.balancer_fields(body)?),
        };
        fields["tags"] = or(body, "tags", json!({}))?;
        self.check_name(route.kind, &balancer, &pool, &fields["name"])?;
        self.begin_write(&balancer)?;
        let changing = self.config.changing;
        let object = self.insert(route.kind, &format!("load-balancers{collection}"), &id, fields);
        (object.balancer, object.pool) = (balancer, pool);
        object.built += changing;
        let mut reply = self.render(self.find(route.kind, &id).ok_or(Refusal::NotFound)?);
        if route.kind == Kind::Balancer {
            reply["status"] = "changing".into();
        }
        Ok(reply)
    }

    /// The balancer above the object that `field` names.
    fn parent(&self, kind: Kind, field: &str, id: &str) -> Checked<String> {
        self.find(kind, id)
            .map_or_else(|| invalid(field, "No such object."), |parent| Ok(parent.balancer.clone()))
    }

    pub(crate) fn check_name(
        &self,
        kind: Kind,
        balancer: &str,
        pool: &str,
        name: &Value,
    ) -> Checked<()> {
        let mut siblings =
            self.of_kind(kind).filter(|other| other.balancer == balancer && other.pool == pool);
        if !self.holds(Fact::NamesRepeat)
            && !name.is_null()
            && siblings.any(|other| other.fields["name"] == *name)
        {
            return invalid("name", "Already in use.");
        }
        Ok(())
    }

    fn balancer_fields(&self, body: &Value) -> Checked<Value> {
        only(body, &["name", "flavor", "zone", "vip_addresses", "tags"])?;
        let defaulted = body["zone"].is_null() && self.holds(Fact::ZoneHasDefault);
        let zone = if defaulted { "rma1" } else { choice(body, "zone", &["lpg1", "rma1"])? };
        let vips = match &body["vip_addresses"] {
            Value::Array(wanted) if !wanted.is_empty() => {
                wanted.iter().map(|vip| self.private_vip(vip)).collect::<Checked<_>>()?
            }
            Value::Array(_) | Value::Null => self.public_addresses(),
            _ => return invalid("vip_addresses", "Expected a list."),
        };
        Ok(json!({
            "name": text(body, "name")?,
            "flavor": { "slug": choice(body, "flavor", &["lb-standard"])?, "name": "Standard" },
            "zone": { "slug": zone },
            "vip_addresses": vips,
        }))
    }

    fn named_subnet(&self, body: &Value) -> Checked<(Value, IpNet)> {
        self.subnet(text(body, "subnet")?).map_or_else(|| invalid("subnet", "No such subnet."), Ok)
    }

    fn private_vip(&self, wanted: &Value) -> Checked<Value> {
        only(wanted, &["subnet", "address"])?;
        let (subnet, range) = self.named_subnet(wanted)?;
        let is_free = |address: &IpAddr| {
            let vips = self
                .of_kind(Kind::Balancer)
                .filter_map(|other| other.fields["vip_addresses"].as_array());
            !vips.flatten().any(|vip| vip["address"] == address.to_string())
        };
        let address = match wanted["address"] {
            Value::Null => range.hosts().skip(0x8000).find(is_free),
            _ => Some(address_in(wanted, range)?).filter(is_free),
        };
        let Some(address) = address else { return invalid("address", "Already in use.") };
        Ok(
            json!({ "version": if address.is_ipv4() { 4 } else { 6 }, "address": address, "subnet": subnet }),
        )
    }

    fn member_fields(&self, pool: &str, body: &Value) -> Checked<Value> {
        only(
            body,
            &["name", "protocol_port", "monitor_port", "address", "subnet", "enabled", "tags"],
        )?;
        let (subnet, range) = self.named_subnet(body)?;
        let (address, protocol_port) =
            (address_in(body, range)?.to_string(), port(body, "protocol_port")?);
        let mut siblings = self.of_kind(Kind::Member).filter(|other| other.pool == pool);
        if self.holds(Fact::MemberAddressUnique)
            && siblings.any(|other| {
                other.fields["address"] == address && other.fields["protocol_port"] == protocol_port
            })
        {
            return Err(Refusal::State("The pool has a member with this address and port."));
        }
        let monitor_port = match body["monitor_port"] {
            Value::Null => (!self.holds(Fact::MonitorPortNull)).then_some(protocol_port),
            _ => Some(port(body, "monitor_port")?),
        };
        Ok(json!({
            "name": text(body, "name")?, "address": address, "subnet": subnet, "protocol_port": protocol_port,
            "monitor_port": monitor_port, "enabled": or(body, "enabled", true.into())?,
        }))
    }

    fn listener_fields(&self, balancer: &str, body: &Value) -> Checked<Value> {
        let fixed = ["name", "pool", "protocol", "protocol_port", "allowed_cidrs", "tags"];
        only(body, &[&fixed[..], &LISTENER_TIMEOUTS.map(|(field, _)| field)].concat())?;
        let (protocol, number) =
            (choice(body, "protocol", &["tcp", "udp"])?, port(body, "protocol_port")?);
        let mut siblings = self.of_kind(Kind::Listener).filter(|other| other.balancer == balancer);
        if self.holds(Fact::ListenerPortUnique)
            && siblings.any(|other| {
                other.fields["protocol"] == protocol && other.fields["protocol_port"] == number
            })
        {
            return Err(Refusal::State("The balancer has a listener with this protocol and port."));
        }
        let mut fields = json!({
            "name": text(body, "name")?, "protocol": protocol, "protocol_port": number,
            "allowed_cidrs": or(body, "allowed_cidrs", json!([]))?,
        });
        for (field, default) in LISTENER_TIMEOUTS {
            fields[field] = or(body, field, default.into())?;
        }
        Ok(fields)
    }

    fn monitor_fields(&self, pool: &str, body: &Value) -> Checked<Value> {
        only(
            body,
            &[["pool", "type", "http", "tags"], MONITOR_NUMBERS.map(|(field, _)| field)].concat(),
        )?;
        if self.of_kind(Kind::Monitor).any(|other| other.pool == pool) {
            return Err(Refusal::State("The pool has a health monitor."));
        }
        let kind =
            choice(body, "type", &["ping", "tcp", "http", "https", "tls-hello", "udp-connect"])?;
        let http = match kind {
            "http" | "https" => fields::http(fields::default_http(), &body["http"])?,
            _ if !body["http"].is_null() && body["http"] != json!({}) => {
                return invalid("http", "Not for this type.");
            }
            _ if self.holds(Fact::HttpNull) => Value::Null,
            _ => json!({}),
        };
        let mut fields = json!({ "type": kind, "http": http });
        for (field, default) in MONITOR_NUMBERS {
            fields[field] = or(body, field, default.into())?;
        }
        Ok(fields)
    }
}

fn pool_fields(body: &Value) -> Checked<Value> {
    only(body, &["name", "load_balancer", "algorithm", "protocol", "tags"])?;
    Ok(json!({
        "name": text(body, "name")?,
        "algorithm": choice(body, "algorithm", &["round_robin", "least_connections", "source_ip"])?,
        "protocol": choice(body, "protocol", &["tcp", "proxy", "proxyv2", "udp"])?,
    }))
}

fn address_in(body: &Value, range: IpNet) -> Checked<IpAddr> {
    let address = text(body, "address")?.parse().ok().filter(|address| range.contains(address));
    address.map_or_else(|| invalid("address", "Not an address in the subnet."), Ok)
}
