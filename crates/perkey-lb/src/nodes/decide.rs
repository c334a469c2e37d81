//! What to do about a Node, given the project's servers. No I/O.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Node, NodeAddress, Taint};
use kube::ResourceExt;
use serde_json::{Value, json};
use uuid::Uuid;

use super::addresses;
use crate::cli::Controllers;
use crate::cloud::Server;
use crate::events::Warning;
use crate::servers::{self, NoServer, Servers};

pub(super) const UNINITIALIZED_TAINT: &str = "node.cloudprovider.kubernetes.io/uninitialized";
pub(super) const SHUTDOWN_TAINT: &str = "node.cloudprovider.kubernetes.io/shutdown";

/// Each label, with its beta form.
pub(super) const INSTANCE_TYPE: [&str; 2] =
    ["node.kubernetes.io/instance-type", "beta.kubernetes.io/instance-type"];
pub(super) const ZONE: [&str; 2] =
    ["topology.kubernetes.io/zone", "failure-domain.beta.kubernetes.io/zone"];
pub(super) const REGION: [&str; 2] =
    ["topology.kubernetes.io/region", "failure-domain.beta.kubernetes.io/region"];

fn taints(node: &Node) -> &[Taint] {
    node.spec.as_ref().and_then(|spec| spec.taints.as_deref()).unwrap_or_default()
}

pub(super) fn has_taint(node: &Node, key: &str) -> bool {
    taints(node).iter().any(|taint| taint.key == key)
}

pub(super) fn is_ready(node: &Node) -> bool {
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

/// The server that a Node is known to have had. `last_seen` is the one that an earlier list showed for it.
fn known_server(node: &Node, last_seen: Option<Uuid>) -> Option<Uuid> {
    servers::provider_id(node).map_or(last_seen, servers::parse_provider_id)
}

/// The servers that the token can see, and how far they can be trusted to be the cluster's.
pub(crate) struct Project<'a> {
    servers: Servers<'a>,
    /// It has the server of some Node. Another project's token shows none of them.
    has_known_server: bool,
    /// A Node is alive and its server is not here, so the token does not see the whole cluster.
    lacks_live_server: bool,
}

impl<'a> Project<'a> {
    /// `nodes` must have been read before `servers`, each with the server last seen for it.
    pub(crate) fn new<'n>(
        servers: &'a [Server],
        nodes: impl IntoIterator<Item = (&'n Node, Option<Uuid>)>,
    ) -> Self {
        let mut project = Self {
            servers: Servers::new(servers),
            has_known_server: false,
            lacks_live_server: false,
        };
        for (node, last_seen) in nodes {
            match known_server(node, last_seen).map(|uuid| project.servers.get(uuid)) {
                Some(Some(_)) => project.has_known_server = true,
                Some(None) => project.lacks_live_server |= is_ready(node) && last_seen.is_none(),
                None => {}
            }
        }
        project
    }

    fn server_of(&self, node: &Node, last_seen: Option<Uuid>) -> Result<&'a Server, NoServer> {
        let (name, id) = (node.name_any(), servers::provider_id(node));
        let found = self.servers.find(&name, id);
        if id.is_some() {
            return found;
        }
        if self.lacks_live_server && !self.has_known_server {
            return Err(NoServer::OtherProject);
        }
        found.or_else(|why| match last_seen.and_then(|uuid| self.servers.get(uuid)) {
            Some(renamed) => Ok(renamed),
            None if has_taint(node, UNINITIALIZED_TAINT) => {
                let provided = addresses::provided(node).unwrap_or_default();
                let known = Vec::from_iter(servers::reported_addresses(node).chain(provided));
                self.servers.find_alike(&name, &known)
            }
            None => Err(why),
        })
    }
}

/// What is to change on one Node.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Decision {
    /// The server that was found for it.
    pub server: Option<Uuid>,
    /// Written first: once the taint is gone, pods start and take the Node's addresses.
    pub addresses: Option<Vec<NodeAddress>>,
    pub provider_id: Option<String>,
    pub labels: BTreeMap<&'static str, String>,
    /// Remove the taint of a Node that is not initialised.
    pub initialises: bool,
    /// Add or remove the shutdown taint.
    pub is_shut_down: Option<bool>,
    /// Delete the Node, if the API confirms that this server does not exist.
    pub delete_for: Option<Uuid>,
    pub warning: Option<Warning>,
}

impl Decision {
    /// With no `project`, only what needs no server is decided.
    pub(crate) fn new(
        node: &Node,
        controllers: Controllers,
        project: Option<&Project<'_>>,
        last_seen: Option<Uuid>,
    ) -> Self {
        let mut decision = Self::default();
        let is_watched = controllers.lifecycle && !is_ready(node);
        if controllers.lifecycle && is_ready(node) && has_taint(node, SHUTDOWN_TAINT) {
            decision.is_shut_down = Some(false);
        }
        let Some(project) = project else { return decision };
        let is_new = controllers.node && has_taint(node, UNINITIALIZED_TAINT);
        match project.server_of(node, last_seen) {
            Ok(server) => {
                decision.server = Some(server.uuid);
                if is_new {
                    decision.initialise(node, server);
                } else if controllers.node {
                    decision.refresh(node, server);
                }
                if is_watched && server.status == "stopped" && !has_taint(node, SHUTDOWN_TAINT) {
                    decision.is_shut_down = Some(true);
                }
            }
            Err(why) => {
                // If several servers bear the name of a Node with no id, it may run on one of them, so its server is
                // not missing.
                let missing =
                    known_server(node, last_seen).filter(|_| why != NoServer::AmbiguousName);
                let is_certain =
                    project.has_known_server && (last_seen.is_some() || !project.lacks_live_server);
                if is_watched && is_certain && missing.is_some() {
                    // One that is being deleted waits only for its finalizers.
                    decision.delete_for =
                        missing.filter(|_| node.metadata.deletion_timestamp.is_none());
                } else if is_new {
                    decision
                        .warn("NodeNotInitialized", format!("cannot initialise the Node: {why}"));
                } else if let Some(uuid) = missing.filter(|_| is_watched) {
                    let message = format!(
                        "server {uuid} is not in the token's project. The Node stays, since the token does not \
                         see the servers of other Nodes either; if its server is gone, delete it by hand"
                    );
                    decision.warn("ServerNotFound", message);
                }
            }
        }
        decision
    }

    fn warn(&mut self, reason: &'static str, message: String) {
        self.warning = Some(Warning { reason, message });
    }

    fn label(&mut self, node: &Node, key: &'static str, value: &str) {
        if !value.is_empty() && node.labels().get(key).is_none_or(|has| has != value) {
            self.labels.insert(key, value.to_owned());
        }
    }

    fn initialise(&mut self, node: &Node, server: &Server) {
        let is_first_time = servers::provider_id(node).is_none();
        let hostname = addresses::hostname(node).filter(|_| !is_first_time);
        match addresses::changed(node, server, hostname.unwrap_or(&server.name)) {
            Ok(addresses) => self.addresses = addresses,
            Err(why) => {
                return self
                    .warn("NodeNotInitialized", format!("cannot initialise the Node: {why}"));
            }
        }
        self.initialises = true;
        self.provider_id = is_first_time.then(|| format!("cloudscale://{}", server.uuid));
        let zone = server.zone.slug.as_str();
        let region = zone.trim_end_matches(|c: char| c.is_ascii_digit());
        for (keys, value) in [(INSTANCE_TYPE, &*server.flavor.slug), (ZONE, zone), (REGION, region)]
        {
            keys.into_iter().for_each(|key| self.label(node, key, value));
        }
    }

    fn refresh(&mut self, node: &Node, server: &Server) {
        // Certificates and clients go by the host name, so it outlasts a rename of the server.
        match addresses::changed(node, server, addresses::hostname(node).unwrap_or(&server.name)) {
            Ok(addresses) => self.addresses = addresses,
            Err(why) => {
                self.warn("AddressesNotUpdated", format!("the addresses stay as they are: {why}"))
            }
        }
        let labels = node.labels();
        // A stable label that is present may be an operator's correction.
        for [stable, beta] in [ZONE, REGION] {
            if let Some(value) = labels.get(beta).filter(|_| !labels.contains_key(stable)) {
                self.label(node, stable, value);
            }
        }
        // A server can be resized.
        let [stable, beta] = INSTANCE_TYPE;
        if labels.contains_key(beta) {
            self.label(node, beta, &server.flavor.slug);
        }
        if labels.contains_key(beta) || labels.contains_key(stable) {
            self.label(node, stable, &server.flavor.slug);
        }
    }

    /// The merge patch for the provider id, the labels and the taints, if any of them changes.
    pub(super) fn patch(&self, node: &Node) -> Option<Value> {
        let mut patch = json!({});
        if !self.labels.is_empty() {
            patch["metadata"]["labels"] = json!(self.labels);
        }
        if let Some(id) = &self.provider_id {
            patch["spec"]["providerID"] = json!(id);
        }
        if self.initialises || self.is_shut_down.is_some() {
            let mut taints = taints(node).to_vec();
            taints.retain(|taint| match taint.key.as_str() {
                UNINITIALIZED_TAINT => !self.initialises,
                SHUTDOWN_TAINT => self.is_shut_down.is_none(),
                _ => true,
            });
            if self.is_shut_down == Some(true) {
                taints.push(Taint {
                    key: SHUTDOWN_TAINT.into(),
                    effect: "NoSchedule".into(),
                    ..Taint::default()
                });
            }
            patch["spec"]["taints"] = json!(taints);
        }
        (patch != json!({})).then_some(patch)
    }

    /// One line for each change.
    pub(crate) fn describe(&self) -> Vec<String> {
        let mut lines = Vec::new();
        if let Some(addresses) = &self.addresses {
            let entries =
                addresses.iter().map(|entry| format!("{} {}", entry.type_, entry.address));
            lines.push(format!("set the addresses to {}", Vec::from_iter(entries).join(", ")));
        }
        lines.extend(self.provider_id.iter().map(|id| format!("set the provider id to {id}")));
        lines.extend(self.labels.iter().map(|(key, value)| format!("set label {key} to {value}")));
        lines.extend(self.initialises.then(|| format!("remove taint {UNINITIALIZED_TAINT}")));
        let verb = |is_shut_down| if is_shut_down { "add" } else { "remove" };
        lines.extend(self.is_shut_down.map(|is| format!("{} taint {SHUTDOWN_TAINT}", verb(is))));
        lines.extend(
            self.delete_for.map(|uuid| format!("delete the Node, as server {uuid} is gone")),
        );
        lines
    }
}
