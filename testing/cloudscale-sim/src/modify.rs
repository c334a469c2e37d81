//! PATCH and DELETE.

use std::time::{Duration, Instant};

use serde_json::Value;

use crate::create::{LISTENER_TIMEOUTS, MONITOR_NUMBERS};
use crate::fields::{self, Checked, Refusal, invalid, only, text};
use crate::project::{Project, stub};
use crate::{Fact, Kind};

const BUSY_AFTER_WRITE: Duration = Duration::from_millis(200);

impl Project {
    /// The last check of a write under `balancer`, after which the write must happen.
    pub(crate) fn begin_write(&mut self, balancer: &str) -> Checked<()> {
        let (refuses, stays) =
            (self.holds(Fact::ChangingRefusesWrites), self.holds(Fact::WritesKeepRunning));
        let now = Instant::now();
        match self.find_mut(balancer) {
            Some(balancer) if refuses && now < balancer.built => {
                return Err(Refusal::State("The load balancer is still being created."));
            }
            Some(balancer) if !stays => balancer.busy_until = now + BUSY_AFTER_WRITE,
            _ => {}
        }
        Ok(())
    }

    pub(crate) fn patch(&mut self, kind: Kind, id: &str, body: &Value) -> Checked<()> {
        let mut patchable = match kind {
            Kind::Server => return Err(Refusal::Method),
            Kind::Balancer | Kind::Pool => vec!["name"],
            Kind::Member => vec!["name", "enabled"],
            Kind::Listener => {
                [&["name", "allowed_cidrs"][..], &LISTENER_TIMEOUTS.map(|(field, _)| field)]
                    .concat()
            }
            Kind::Monitor => [&["http"][..], &MONITOR_NUMBERS.map(|(field, _)| field)].concat(),
            Kind::FloatingIp => vec!["load_balancer", "server"],
        };
        patchable.push("tags");
        only(body, &patchable)?;
        let changes: Vec<_> = body.as_object().into_iter().flatten().collect();
        if changes.len() > 1 && self.holds(Fact::OneAttributePerPatch) {
            return Err(Refusal::State("Change one attribute at a time."));
        }
        let object = self.find(kind, id).ok_or(Refusal::NotFound)?;
        let (balancer, mut fields) = (object.balancer.clone(), object.fields.clone());
        for (field, value) in changes {
            match field.as_str() {
                "http" if fields["http"]["version"].is_null() => {
                    return invalid("http", "Not for this type.");
                }
                "http" if !value["version"].is_null() => {
                    return invalid("version", "This field cannot be set.");
                }
                "http" => fields["http"] = fields::http(fields["http"].take(), value)?,
                "load_balancer" | "server" => self.point(&mut fields, field, text(body, field)?)?,
                _ => {
                    fields::plain(field, value)?;
                    if field == "name" && fields["name"] != *value {
                        self.check_name(kind, &balancer, &object.pool, value)?;
                    }
                    fields[field] = value.clone();
                }
            }
        }
        self.begin_write(&balancer)?;
        self.find_mut(id).ok_or(Refusal::NotFound)?.fields = fields;
        Ok(())
    }

    /// Moves a floating IP to a server or a balancer.
    fn point(&self, floating_ip: &mut Value, field: &str, id: &str) -> Checked<()> {
        let kind = if field == "server" { Kind::Server } else { Kind::Balancer };
        let Some(target) = self.find(kind, id) else { return invalid(field, "No such object.") };
        let subnet = target.fields["vip_addresses"][0]["subnet"]["uuid"].as_str();
        if subnet.is_some_and(|subnet| self.subnet(subnet).is_some()) {
            return invalid(field, "The load balancer has no public address.");
        }
        let zone = target.fields["zone"]["slug"].as_str().unwrap_or_default();
        let elsewhere =
            floating_ip["region"]["slug"].as_str().is_some_and(|region| !zone.starts_with(region));
        if elsewhere && self.holds(Fact::FloatingIpRegional) {
            return invalid(field, "Not in the floating IP's region.");
        }
        floating_ip["server"] = Value::Null;
        floating_ip["load_balancer"] = Value::Null;
        floating_ip[field] = stub(target);
        Ok(())
    }

    pub(crate) fn delete(&mut self, kind: Kind, id: &str) -> Checked<()> {
        let object = self
            .find(kind, id)
            .filter(|_| !self.lingering.contains_key(id))
            .ok_or(Refusal::NotFound)?;
        let has = |kind| {
            self.of_kind(kind)
                .any(|child| child.pool == id && !self.lingering.contains_key(&child.id))
        };
        if kind == Kind::Pool && has(Kind::Member) && self.holds(Fact::MembersBlockPoolDelete) {
            return Err(Refusal::State("The pool has members."));
        }
        if kind == Kind::Pool
            && (has(Kind::Listener) || has(Kind::Monitor))
            && !self.holds(Fact::PoolDeleteCascades)
        {
            return Err(Refusal::State("The pool is in use."));
        }
        self.begin_write(&object.balancer.clone())?;
        self.lingering.insert(id.to_owned(), Instant::now() + self.config.delete_delay);
        self.advance();
        Ok(())
    }

    /// Lets the deletes that are due take effect.
    pub(crate) fn advance(&mut self) {
        let now = Instant::now();
        let due: Vec<_> =
            self.lingering.extract_if(|_, goes| *goes <= now).map(|(id, _)| id).collect();
        let unassigns = self.holds(Fact::DeleteUnassignsFloatingIps);
        for id in due {
            self.objects.retain(|_, object| {
                if unassigns
                    && object.kind == Kind::FloatingIp
                    && object.fields["load_balancer"]["uuid"] == id
                {
                    object.fields["load_balancer"] = Value::Null;
                }
                let goes = object.id == id || object.balancer == id || object.pool == id;
                if goes {
                    self.slots.remove(&object.id);
                }
                !goes
            });
        }
    }
}
