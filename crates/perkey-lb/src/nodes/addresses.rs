//! A Node's `status.addresses`, from its server. No I/O.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::{Node, NodeAddress};
use kube::ResourceExt;

use crate::cloud::Server;
use crate::servers::status_addresses;

/// What the kubelet was given as `--node-ip`.
pub(crate) const PROVIDED_IP: &str = "alpha.kubernetes.io/provided-node-ip";

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum BadProvidedIp {
    #[error(
        "annotation {PROVIDED_IP} is {0:?}, and not one address or one of each family; correct the kubelet's --node-ip"
    )]
    Malformed(String),
    #[error(
        "its server does not have {0}, which annotation {PROVIDED_IP} names; correct the kubelet's --node-ip"
    )]
    NotOnServer(IpAddr),
}

pub(crate) fn provided(node: &Node) -> Result<Vec<IpAddr>, BadProvidedIp> {
    let Some(text) = node.annotations().get(PROVIDED_IP) else { return Ok(Vec::new()) };
    let parse = |part: &str| part.trim().parse::<IpAddr>().ok().map(|ip| ip.to_canonical());
    let addresses: Option<Vec<_>> = text.split(',').map(parse).collect();
    match addresses.as_deref() {
        Some(&[one]) => Ok(vec![one]),
        Some(&[first, second]) if first.is_ipv4() != second.is_ipv4() => Ok(vec![first, second]),
        _ => Err(BadProvidedIp::Malformed(text.clone())),
    }
}

pub(super) fn hostname(node: &Node) -> Option<&str> {
    let entry = status_addresses(node).iter().find(|entry| entry.type_ == "Hostname");
    entry.map(|entry| entry.address.as_str())
}

/// The addresses that the Node should have, unless it has just those, in that order.
pub(super) fn changed(
    node: &Node,
    server: &Server,
    hostname: &str,
) -> Result<Option<Vec<NodeAddress>>, BadProvidedIp> {
    let mut all = Vec::new();
    for interface in &server.interfaces {
        let kind = if interface.is_public() { "ExternalIP" } else { "InternalIP" };
        for entry in interface.addresses.iter().map(|address| (kind, address.address)) {
            // Two private networks can give out the same address, and the API server refuses a repeat.
            if !all.contains(&entry) {
                all.push(entry);
            }
        }
    }
    let find =
        |ip| all.iter().copied().find(|&(_, has)| has == ip).ok_or(BadProvidedIp::NotOnServer(ip));
    let first: Vec<_> = provided(node)?.into_iter().map(find).collect::<Result<_, _>>()?;
    all.retain(|(kind, _)| first.iter().all(|(taken, _)| taken != kind));

    let entry = |kind: &str, address| NodeAddress { type_: kind.into(), address };
    let ip = |(kind, ip): (&str, IpAddr)| entry(kind, ip.to_string());
    let host = entry("Hostname", hostname.to_owned());
    let wanted =
        Vec::from_iter(first.into_iter().map(ip).chain([host]).chain(all.into_iter().map(ip)));
    // An IPv6 address has many spellings.
    let respelled = status_addresses(node).iter().map(|has| {
        has.address.parse().map_or_else(|_| has.clone(), |address| ip((&has.type_, address)))
    });
    Ok((!respelled.eq(wanted.iter().cloned())).then_some(wanted))
}
