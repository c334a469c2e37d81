//! The store on etcd.
//!
//! Each request adds an entry, on a lease, to its key's queue. The entries that the rules admit are the holders, and
//! an entry's token is the revision that created it.

mod actions;
mod address;
mod client;
mod connection;
mod findings;
#[cfg(test)]
pub(crate) mod fuzz;
mod layout;
mod messages;
mod watch;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::join_all;

use self::actions::Transaction;
use self::client::{Client, Route};
use self::layout::Layout;
use self::messages::{CreateWatch, EndLease, Grant, KeepAlive, KeyValue, Range, TimeToLive};
use super::address::{Url, wrong_address};
use super::steps::{Report, Steps};
use crate::protocol::client::WatchRequest;
use crate::protocol::entry::View;
use crate::protocol::failure::Failure;
use crate::protocol::step::{Attempt, Interest, Kind, LeaseId, Profile, Reply, Step};
use crate::values::key::Key;
use crate::values::records::{RecordKind, Records};
use crate::{Error, Finding};

const PAGE: i64 = 1000;

#[derive(Default)]
pub(crate) struct Credentials {
    /// Absent to trust the system's authorities.
    pub(crate) authority: Option<PathBuf>,
    /// The client's certificate and key.
    pub(crate) identity: Option<(PathBuf, PathBuf)>,
    /// A user name and its password.
    pub(crate) login: Option<(String, String)>,
}

struct Settings {
    tls: bool,
    endpoints: Vec<String>,
    /// How many have been made to each endpoint.
    connections: Vec<AtomicUsize>,
    prefix: String,
    credentials: Credentials,
}

pub(crate) struct Etcd {
    client: Client,
    layout: Layout,
    servers: u32,
}

/// Where a listing goes on: in the claims, the runs or the successes, all as of one revision.
#[derive(Clone, prost::Message)]
struct Cursor {
    #[prost(uint32, tag = "1")]
    part: u32,
    #[prost(int64, tag = "2")]
    revision: i64,
    /// Empty at the start of a part.
    #[prost(bytes, tag = "3")]
    from: Vec<u8>,
}

impl Etcd {
    pub(crate) fn open(url: &Url, credentials: Credentials) -> Result<Self, Error> {
        let (endpoints, prefix) = address::parse(&url.rest).map_err(wrong_address)?;
        let tls = url.scheme == "etcds";
        if !tls && (credentials.authority.is_some() || credentials.identity.is_some()) {
            return Err(Error::invalid(
                "certificates are given, but etcd:// has no TLS; write etcds://",
            ));
        }
        let address = format!("{}://{}{prefix}", url.scheme, endpoints.join(","));
        let (layout, servers) =
            (Layout { prefix: prefix.clone(), address }, endpoints.len() as u32);
        let connections = endpoints.iter().map(|_| AtomicUsize::new(0)).collect();
        let settings = Settings { tls, endpoints, connections, prefix, credentials };
        Ok(Self { client: Client::new(Arc::new(settings)), layout, servers })
    }

    async fn renew(&self, route: Route<'_>, lease: LeaseId) -> Result<Reply, Failure> {
        let renewed = route.send(KeepAlive { id: lease }).await?;
        // A deposed leader acknowledges keep-alives until it notices. A read goes through a quorum, so if it finds
        // the same term, any later leader starts the TTL afresh after the keep-alive was sent.
        let probe = route.send(self.layout.void("").range()).await?;
        if probe.header.raft_term != renewed.header.raft_term {
            return Err(Failure::unknown("the leader has changed"));
        }
        Ok(if renewed.ttl > 0 {
            Reply::Renewed(Vec::new())
        } else {
            Reply::Missing(View::default())
        })
    }

    async fn list(
        &self,
        route: Route<'_>,
        prefix: &str,
        mut cursor: Cursor,
    ) -> Result<Reply, Failure> {
        let kind =
            [RecordKind::Runs, RecordKind::Success].get((cursor.part as usize).wrapping_sub(1));
        let span =
            kind.map_or_else(|| self.layout.claims(prefix), |it| self.layout.records(*it, prefix));
        let mut range = Range { limit: PAGE, revision: cursor.revision, ..span.range() };
        range.key = range.key.max(std::mem::take(&mut cursor.from));
        let mut page = route.send(range).await?;
        if cursor.revision == 0 {
            cursor.revision = page.header.revision;
        }
        match page.found.last().filter(|_| page.more) {
            None => cursor.part += 1,
            Some(last) => cursor.from = [&last.key[..], &[0]].concat(),
        }
        // Only a whole queue says who holds.
        let cut = page.found.last().filter(|_| page.more && kind.is_none());
        if let Some(Ok(key)) = cut.map(|last| self.layout.key_of(last)) {
            let queue = self.layout.queue(&key);
            let from = std::mem::replace(&mut cursor.from, queue.end.clone());
            let rest = Range { key: from, revision: cursor.revision, ..queue.range() };
            page.found.extend(route.send(rest).await?.found);
        }

        let part = |stored: &[KeyValue]| {
            let value = Some(stored[0].value.as_slice().into());
            let records = |records| View { records, ..View::default() };
            let view = match kind {
                Some(RecordKind::Success) => records(Records { success: value, runs: None }),
                Some(RecordKind::Runs) => records(Records { success: None, runs: value }),
                None => {
                    stored
                        .iter()
                        .try_for_each(|stored| self.layout.read_entry(stored).map(drop))?;
                    self.layout.view(stored.into(), cursor.revision)?
                }
            };
            Ok((self.layout.key_of(&stored[0])?, view))
        };
        let same_key = |a: &_, b: &_| {
            kind.is_none() && self.layout.key_of(a).ok() == self.layout.key_of(b).ok()
        };
        let mut parts: Vec<_> = page.found.chunk_by(same_key).map(part).collect();
        let views = parts.iter_mut().flatten().map(|(_, view)| view);
        join_all(views.filter(|view| !view.entries.is_empty()).map(|it| add_expiry(&route, it)))
            .await;
        Ok(Reply::Page {
            parts,
            next: (cursor.part < 3).then(|| prost::Message::encode_to_vec(&cursor)),
        })
    }
}

/// Asks how long the leases of the revoked holders have left. It is only for display, so a failure is ignored.
async fn add_expiry(route: &Route<'_>, view: &mut View) {
    let queue = view.stored::<Vec<KeyValue>>().into_iter().flatten();
    let leases: Vec<_> = queue.map(|stored| stored.lease).collect();
    let entries = view.entries.iter_mut().zip(leases);
    let revoked = entries.filter(|(entry, lease)| entry.held && entry.revoked && *lease != 0);
    join_all(revoked.map(|(entry, id)| async move {
        let left = route.send(TimeToLive { id }).await.ok();
        Arc::make_mut(&mut entry.holder).expires_in = left.and_then(|it| it.ttl.try_into().ok());
    }))
    .await;
}

#[async_trait]
impl Steps for Etcd {
    fn profile(&self) -> Profile {
        Profile { servers: self.servers, ..Profile::new(Kind::Leases) }
    }

    fn address(&self) -> &str {
        &self.layout.address
    }

    fn record_place(&self, key: &Key, kind: RecordKind) -> String {
        self.layout.place(&self.layout.record(kind, key).key)
    }

    async fn step(&self, step: Step, attempt: Attempt) -> Result<Reply, Failure> {
        let route = self.client.route(attempt);
        match step {
            Step::Open { ttl } => {
                let seconds = ttl.as_secs() + u64::from(ttl.subsec_nanos() > 0);
                let granted = route.send(Grant { ttl: seconds.cast_signed() }).await?;
                // etcd raises a TTL that is below its minimum.
                let ttl = Duration::from_secs(granted.ttl.clamp(1, i32::MAX.into()).unsigned_abs());
                Ok(Reply::Opened { lease: granted.id, ttl })
            }
            Step::Renew { lease, .. } => self.renew(route, lease).await,
            Step::Close { lease } => {
                route.send_on_lease(EndLease { id: lease }).await?;
                Ok(Reply::Applied(View::default()))
            }
            Step::Key(step) => Transaction { layout: &self.layout, route, step: &step }.run().await,
            Step::List { prefix, cursor } => {
                let cursor = prost::Message::decode(cursor.as_deref().unwrap_or_default());
                self.list(route, &prefix, cursor.unwrap_or_default()).await
            }
        }
    }

    async fn findings(&self) -> Result<Vec<Finding>, Failure> {
        findings::collect(self).await
    }

    async fn watch(&self, request: WatchRequest, report: Report<'_>) -> Result<(), Failure> {
        let (span, filters) = match &request.interest {
            Interest::Entry(id, mode) => {
                (self.layout.entry(&request.key, mode.slots(), id), vec![])
            }
            _ => (self.layout.queue(&request.key), vec![CreateWatch::NO_PUTS]),
        };
        let create = CreateWatch { key: span.key, end: span.end, filters, id: 0 };
        let mut watch = self.client.watch(create).await?;
        if request.from.is_none_or(|from| from.version < watch.revision.unsigned_abs().into()) {
            report(None);
        }
        while watch.changed().await {
            report(None);
        }
        Ok(())
    }
}
