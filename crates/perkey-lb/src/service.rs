//! What the controller reads from a Service besides its settings.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::{LoadBalancerIngress, Service, ServiceSpec};
use kube::ResourceExt;
use uuid::Uuid;

use crate::annotations::{Annotations, PREFIX};

pub(crate) const FINALIZER: &str = "service.kubernetes.io/load-balancer-cleanup";

/// The name under which the API server records our writes.
pub(crate) const FIELD_MANAGER: &str = "perkey-lb";

/// Present from just before a balancer is ordered until the outcome is known: `<Service UID>/<attempt>`.
pub(crate) const INTENT: &str = "perkey-lb/creating";

pub(crate) fn annotations(service: &Service) -> Annotations<'_> {
    Annotations(service.annotations())
}

pub(crate) fn uid(service: &Service) -> &str {
    service.metadata.uid.as_deref().unwrap_or_default()
}

pub(crate) fn full_name(service: &Service) -> String {
    format!("{}/{}", service.namespace().unwrap_or_default(), service.name_any())
}

pub(crate) fn has_class(service: &Service) -> bool {
    service.spec.as_ref().is_some_and(|spec| spec.load_balancer_class.is_some())
}

pub(crate) fn has_finalizer(service: &Service) -> bool {
    service.finalizers().iter().any(|finalizer| finalizer == FINALIZER)
}

/// Other controllers use the same finalizer, so only the API server's record shows whose it is.
fn added_finalizer(service: &Service) -> bool {
    let field = format!("v:{FINALIZER:?}");
    let ours = service.managed_fields().iter();
    ours.filter(|entry| entry.manager.as_deref() == Some(FIELD_MANAGER))
        .filter_map(|entry| entry.fields_v1.as_ref())
        .any(|fields| fields.0["f:metadata"]["f:finalizers"].get(&field).is_some())
}

/// Tells one order for a balancer from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Attempt(pub u64);

impl Attempt {
    /// The value of the annotation [`INTENT`].
    pub(crate) fn annotation(self, uid: &str) -> String {
        format!("{uid}/{:016x}", self.0)
    }

    /// A copy of a Service carries the intent of the original, which does not count. A damaged one does.
    pub(crate) fn parse(annotation: &str, uid: &str) -> Option<Self> {
        let attempt = annotation.strip_prefix(uid)?.strip_prefix('/')?;
        Some(Self(u64::from_str_radix(attempt, 16).unwrap_or_default()))
    }
}

/// The Service's own intent.
pub(crate) fn intent(service: &Service) -> Option<Attempt> {
    Attempt::parse(service.annotations().get(INTENT)?, uid(service))
}

pub(crate) fn ingress(service: &Service) -> &[LoadBalancerIngress] {
    let status = service.status.as_ref().and_then(|status| status.load_balancer.as_ref());
    status.and_then(|status| status.ingress.as_deref()).unwrap_or_default()
}

/// Drops what no sync reads from a Service that is to be kept in memory.
pub(crate) fn trim(service: &mut Service) {
    if service.metadata.deletion_timestamp.is_none() {
        service.metadata.managed_fields = None;
    }
    if Duty::of(service) == Duty::None {
        (service.spec, service.status, service.metadata.finalizers) = (None, None, None);
        service.annotations_mut().retain(|key, _| key.starts_with(PREFIX));
    }
}

/// Whether two versions of a Service call for the same sync. Any annotation counts, so that one can ask for a sync.
pub(crate) fn needs_same_balancer(a: &Service, b: &Service) -> bool {
    fn fields(spec: &ServiceSpec) -> impl PartialEq {
        let ports = spec.ports.iter().flatten();
        (
            Vec::from_iter(
                ports.map(|port| (&port.name, &port.protocol, port.port, port.node_port)),
            ),
            &spec.external_traffic_policy,
            spec.health_check_node_port,
            &spec.load_balancer_source_ranges,
        )
    }
    (Duty::of(a), has_finalizer(a), ingress(a)) == (Duty::of(b), has_finalizer(b), ingress(b))
        && a.annotations() == b.annotations()
        && a.spec.as_ref().map(fields) == b.spec.as_ref().map(fields)
}

/// What the controller owes a Service.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Duty {
    #[default]
    Provide,
    CleanUp,
    None,
}

impl Duty {
    pub(crate) fn of(service: &Service) -> Self {
        let spec = service.spec.as_ref();
        let has_class = has_class(service);
        let is_balanced = spec.and_then(|spec| spec.type_.as_deref()) == Some("LoadBalancer");
        let is_deleted = service.metadata.deletion_timestamp.is_some();
        if is_balanced && !has_class && !is_deleted {
            Self::Provide
        // A Service with a class is another controller's. Only a finalizer that we left on it is ours to remove.
        } else if has_finalizer(service) && (!has_class || (is_deleted && added_finalizer(service)))
        {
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
    pub floating_ips: Vec<IpAddr>,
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
            floating_ips: annotations
                .floating_ips()
                .iter()
                .flatten()
                .map(|ip| ip.address)
                .collect(),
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

#[test]
fn intent_counts_for_its_own_service_alone() {
    let mut rng = fastrand::Rng::with_seed(1);
    for attempt in (0..200).map(|_| Attempt(rng.u64(..) >> rng.u8(..64))) {
        assert_eq!(Attempt::parse(&attempt.annotation("a-1"), "a-1"), Some(attempt));
        assert_eq!(Attempt::parse(&attempt.annotation("a-12"), "a-1"), None);
    }
}
