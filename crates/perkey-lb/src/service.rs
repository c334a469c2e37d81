//! What the controller reads from a Service besides its settings.

use std::net::IpAddr;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::{LoadBalancerIngress, Service};
use kube::ResourceExt;
use uuid::Uuid;

use crate::annotations::Annotations;

pub(crate) const FINALIZER: &str = "service.kubernetes.io/load-balancer-cleanup";

/// Present from just before a balancer is ordered until the outcome is known: `<Service UID>/<attempt>`.
pub(crate) const INTENT: &str = "perkey-lb/creating";

pub(crate) fn annotations(service: &Service) -> Annotations<'_> {
    Annotations(service.annotations())
}

pub(crate) fn uid(service: &Service) -> &str {
    service.metadata.uid.as_deref().unwrap_or_default()
}

pub(crate) fn has_finalizer(service: &Service) -> bool {
    service.finalizers().iter().any(|finalizer| finalizer == FINALIZER)
}

/// The Service's own intent. A copy of a Service carries that of the original, which does not count.
pub(crate) fn intent(service: &Service) -> Option<&str> {
    let value = service.annotations().get(INTENT)?;
    (value.split_once('/')?.0 == uid(service)).then_some(value)
}

pub(crate) fn ingress(service: &Service) -> &[LoadBalancerIngress] {
    let status = service.status.as_ref().and_then(|status| status.load_balancer.as_ref());
    status.and_then(|status| status.ingress.as_deref()).unwrap_or_default()
}

/// What the controller owes a Service.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Duty {
    #[default]
    Provide,
    CleanUp,
    None,
}

impl Duty {
    pub(crate) fn of(service: &Service) -> Self {
        let spec = service.spec.as_ref();
        let has_class = spec.is_some_and(|spec| spec.load_balancer_class.is_some());
        let is_balanced = spec.and_then(|spec| spec.type_.as_deref()) == Some("LoadBalancer");
        // Other controllers use the same finalizer. With a class it is ours only if the Service was ours before.
        let was_ours =
            !has_class || intent(service).is_some() || annotations(service).get("uuid").is_some();
        if is_balanced && !has_class && service.metadata.deletion_timestamp.is_none() {
            Self::Provide
        } else if has_finalizer(service) && was_ours {
            Self::CleanUp
        } else {
            Self::None
        }
    }
}

/// All of a Service that bears on who owns what. Reading it cannot fail, so no annotation can block a deletion.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Identity {
    pub uid: String,
    pub namespace: String,
    pub name: String,
    pub created: jiff::Timestamp,
    pub duty: Duty,
    /// The `uuid` annotation, if it holds a UUID.
    pub recorded: Option<Uuid>,
    pub balancer_name: String,
    pub floating_ips: Vec<IpNet>,
    /// Whether the status shows an address or a host name.
    pub published: bool,
    pub published_addresses: Vec<IpAddr>,
}

impl Identity {
    pub(crate) fn of(service: &Service) -> Self {
        let annotations = annotations(service);
        let created = service.metadata.creation_timestamp.as_ref();
        Self {
            uid: uid(service).to_owned(),
            namespace: service.namespace().unwrap_or_default(),
            name: service.name_any(),
            created: created.map(|time| time.0).unwrap_or_default(),
            duty: Duty::of(service),
            recorded: annotations.uuid().unwrap_or_default(),
            balancer_name: annotations
                .get("name")
                .map_or_else(|| default_name(uid(service)), str::to_owned),
            floating_ips: annotations.floating_ips().unwrap_or_default(),
            published: !ingress(service).is_empty(),
            published_addresses: ingress(service)
                .iter()
                .filter_map(|entry| entry.ip.as_ref()?.parse().ok())
                .collect(),
        }
    }

    /// Whether it can own a balancer: it wants one, or still has to clean up.
    pub(crate) fn is_live(&self) -> bool {
        self.duty != Duty::None
    }
}

impl std::fmt::Display for Identity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

pub(crate) fn default_name(uid: &str) -> String {
    format!("k8s-service-{uid}")
}
