//! Which balancer is whose. No I/O.
//!
//! | The balancer has | It belongs to |
//! |---|---|
//! | another cluster's tag | that cluster |
//! | our tag | the Service in its tag; if that is gone, the oldest that names its UUID |
//! | no tag | the Service whose UID is in its name; else the oldest that names it |

#[cfg(test)]
mod tests;

use std::net::IpAddr;

use uuid::Uuid;

use crate::annotations::PREFIX;
use crate::cloud::Balancer;
use crate::service::{Duty, Identity, default_name};

/// Why a Service may not use what it names.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum Refusal {
    #[error(
        "balancer {0} belongs to {1}. Remove or change annotations {PREFIX}uuid and {PREFIX}name"
    )]
    Foreign(Uuid, String),
    #[error(
        "balancer {0} has that name and its Service is gone. To take it over, set annotation {PREFIX}uuid"
    )]
    Orphan(Uuid),
    #[error("several balancers match: {0:?}. Choose one with annotation {PREFIX}uuid")]
    Ambiguous(Vec<Uuid>),
    #[error(
        "annotation {PREFIX}uuid names {named}, but the Service has balancer {has}. Put it back, or delete {has}"
    )]
    HasAnother { named: Uuid, has: Uuid },
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Owner<'a> {
    Service(&'a Identity),
    Cluster(&'a str),
    Nobody,
}

impl Owner<'_> {
    fn is(self, me: &Identity) -> bool {
        matches!(self, Self::Service(owner) if owner.uid == me.uid)
    }

    fn describe(self) -> Option<String> {
        match self {
            Self::Service(service) => Some(format!("Service {service}")),
            Self::Cluster(id) => Some(format!("cluster {id:?}")),
            Self::Nobody => None,
        }
    }
}

/// A Service's balancers.
#[derive(Debug)]
pub(crate) struct Ownership {
    /// The balancer to use. `Ok(None)`: there is none.
    pub balancer: Result<Option<Balancer>, Refusal>,
    /// All that must go when the Service does, `balancer` included if it is certain to be the Service's.
    pub owned: Vec<Balancer>,
    /// Untagged balancers that bear the Service's name and that no other Service owns, besides `balancer`.
    pub lookalikes: Vec<Uuid>,
}

impl Default for Ownership {
    fn default() -> Self {
        Self { balancer: Ok(None), owned: Vec::new(), lookalikes: Vec::new() }
    }
}

impl Ownership {
    /// The balancers that a sync may write to, each once.
    pub(crate) fn involved(&self) -> impl Iterator<Item = &Balancer> {
        let chosen = self.balancer.iter().flatten();
        let unowned = chosen.filter(|chosen| self.owned.iter().all(|it| it.uuid != chosen.uuid));
        self.owned.iter().chain(unowned)
    }

    /// The Service's other balancers that have our tags. An untagged one may be somebody else's, so it stays while the
    /// Service lives.
    pub(crate) fn twins(&self, kept: &Balancer) -> impl Iterator<Item = &Balancer> {
        self.owned.iter().filter(move |other| other.uuid != kept.uuid && other.cluster().is_some())
    }
}

/// Who owns what, given all Services of the cluster and all balancers of the project.
pub(crate) struct Inventory<'a> {
    pub cluster: &'a str,
    pub services: Vec<&'a Identity>,
    pub balancers: Vec<&'a Balancer>,
}

fn shows(service: &Identity, balancer: &Balancer) -> bool {
    service.published_addresses.iter().eq(balancer.vip_addresses.iter().map(|vip| &vip.address))
        && !service.published_addresses.is_empty()
}

/// Whether the status shows the balancer's addresses, or a host name that may stand for them.
pub(crate) fn may_show(service: &Identity, balancer: &Balancer) -> bool {
    shows(service, balancer) || (service.published && service.published_addresses.is_empty())
}

/// Whether anything about the Service points at the balancer, whoever owns it.
pub(crate) fn points_at(service: &Identity, balancer: &Balancer) -> bool {
    service.recorded == Some(balancer.uuid)
        || balancer.name == service.balancer_name
        || balancer.service_uid() == Some(&service.uid)
        || (balancer.name.ends_with(&service.uid) && balancer.name == default_name(&service.uid))
        // The status outlives a `kubectl replace`, which can drop the UUID and change the name in one go.
        || (service.recorded.is_none() && balancer.cluster().is_none() && shows(service, balancer))
}

/// Whether the balancer is the Service's whatever other Services say.
pub(crate) fn is_marked_for(service: &Identity, balancer: &Balancer, cluster: &str) -> bool {
    balancer.is_tagged_for(cluster, &service.uid)
        || (balancer.cluster().is_none() && balancer.name.contains(&service.uid))
}

impl<'a> Inventory<'a> {
    fn owner(&self, balancer: &'a Balancer) -> Owner<'a> {
        if let Some(other) = balancer.cluster().filter(|&cluster| cluster != self.cluster) {
            return Owner::Cluster(other);
        }
        let live = || self.services.iter().copied().filter(|service| service.is_live());
        let names_it = |service: &&Identity| {
            service.recorded == Some(balancer.uuid)
                || (balancer.cluster().is_none()
                    && points_at(service, balancer)
                    && !self.has_balancer(service))
        };
        // Creation times are whole seconds. Within one, the Service that is already served keeps its balancer.
        let oldest = || {
            live()
                .filter(names_it)
                .min_by_key(|service| (service.created, !service.published, &service.uid))
        };
        let marked = live().find(|service| is_marked_for(service, balancer, self.cluster));
        marked.or_else(oldest).map_or(Owner::Nobody, Owner::Service)
    }

    /// Whether the Service finds a balancer without going by name.
    fn has_balancer(&self, service: &Identity) -> bool {
        let is_its = |b: &&Balancer| {
            service.recorded == Some(b.uuid) || b.is_tagged_for(self.cluster, &service.uid)
        };
        self.balancers.iter().any(is_its)
    }

    pub(crate) fn ownership(&self, me: &Identity) -> Ownership {
        let mut candidates: Vec<_> = self
            .balancers
            .iter()
            .filter(|b| points_at(me, b))
            .map(|&b| (b, self.owner(b)))
            .collect();
        candidates.sort_by_key(|(balancer, _)| (balancer.created_at, balancer.uuid));
        let mine: Vec<_> =
            candidates.iter().filter(|(_, owner)| owner.is(me)).map(|&(b, _)| b).collect();
        let chosen = self.choose(me, &candidates, &mine);
        let is_chosen = |balancer: &Balancer| matches!(chosen, Ok(Some(chosen)) if chosen.uuid == balancer.uuid);
        // A name is enough to delete by only while no UUID is on record. Otherwise, once the recorded balancer had
        // gone, a stranger with the same name would be next.
        let owned = mine.iter().filter(|b| {
            is_marked_for(me, b, self.cluster)
                || me.recorded.map_or_else(|| is_chosen(b), |uuid| uuid == b.uuid)
        });
        let lookalikes = candidates.iter().filter(|(b, owner)| {
            b.cluster().is_none() && !is_chosen(b) && (owner.is(me) || *owner == Owner::Nobody)
        });
        Ownership {
            owned: owned.map(|&balancer| balancer.clone()).collect(),
            lookalikes: lookalikes.map(|(balancer, _)| balancer.uuid).collect(),
            balancer: chosen.map(Option::<&Balancer>::cloned),
        }
    }

    fn choose(
        &self,
        me: &Identity,
        candidates: &[(&'a Balancer, Owner<'a>)],
        mine: &[&'a Balancer],
    ) -> Result<Option<&'a Balancer>, Refusal> {
        let refuse = |&(balancer, owner): &(&Balancer, Owner<'_>)| {
            Err(owner
                .describe()
                .map_or(Refusal::Orphan(balancer.uuid), |who| Refusal::Foreign(balancer.uuid, who)))
        };
        if let Some(candidate @ &(recorded, owner)) =
            candidates.iter().find(|(b, _)| me.recorded == Some(b.uuid))
        {
            if !owner.is(me) {
                return refuse(candidate);
            }
            // An edit of the annotation must not turn the balancer that clients use into a twin to be deleted.
            let serving = mine.iter().find(|b| b.uuid != recorded.uuid && may_show(me, b));
            return match serving.filter(|_| !is_marked_for(me, recorded, self.cluster)) {
                Some(has) => Err(Refusal::HasAnother { named: recorded.uuid, has: has.uuid }),
                None => Ok(Some(recorded)),
            };
        }
        let shown = mine.iter().filter(|balancer| shows(me, balancer)).collect::<Vec<_>>();
        let tagged = mine.iter().find(|balancer| balancer.cluster().is_some());
        match (shown.as_slice(), tagged, mine) {
            (&[&one], _, _) | (_, Some(&one), _) | (_, _, &[one]) => Ok(Some(one)),
            (_, _, []) => candidates.first().map_or(Ok(None), refuse),
            (_, _, several) => {
                Err(Refusal::Ambiguous(several.iter().map(|balancer| balancer.uuid).collect()))
            }
        }
    }

    /// Whether it has our cluster's tag and no Service owns or names it.
    pub(crate) fn is_orphan(&self, balancer: &Balancer) -> bool {
        let names_it = |service: &&Identity| {
            service.recorded == Some(balancer.uuid)
                || (service.is_live() && points_at(service, balancer))
        };
        balancer.cluster() == Some(self.cluster) && !self.services.iter().any(names_it)
    }

    /// Who has the right to keep a floating IP that now points at `holder`, if anyone but `me`.
    pub(crate) fn reserved_by(
        &self,
        me: &Identity,
        address: IpAddr,
        holder: &'a Balancer,
    ) -> Option<String> {
        let owner = self.owner(holder);
        let keeps = match owner {
            Owner::Service(other) => {
                !owner.is(me)
                    && other.duty == Duty::Provide
                    && other.floating_ips.contains(&address)
            }
            // Another cluster's Services cannot be seen, so it keeps the address unless its tag releases it. Otherwise
            // two clusters would take it from each other for ever.
            Owner::Cluster(_) => !holder.released_ips().contains(&address),
            Owner::Nobody => false,
        };
        owner.describe().filter(|_| keeps)
    }
}
