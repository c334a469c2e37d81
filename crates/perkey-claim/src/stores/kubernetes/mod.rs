//! The store on Kubernetes.
//!
//! A key is one Lease, which has all of its holders and its records, so one conditional write settles every race. The
//! server expires nothing: a contender removes an entry that it has watched stand still for that entry's TTL. Waiters
//! stay out of that Lease, and each has a ticket beside it.

mod actions;
mod api;
mod findings;
#[cfg(test)]
pub(crate) mod fuzz;
mod key_state;
mod lease;
mod side_objects;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use async_trait::async_trait;
use futures_util::{StreamExt, stream};
use perkey_access::kubernetes::{Connection, Silence, Source};
use serde_json::Value;

use self::actions::KeyAction;
use self::api::{Api, Event, escape};
use self::key_state::{KeyState, Queue};
use self::lease::Lease;
use self::side_objects::{TICKET, Ticket};
use super::address::{Url, wrong_address};
use super::steps::{Report, Steps, lock};
use crate::protocol::client::{STEP_TIMEOUT, WatchRequest};
use crate::protocol::entry::{EntryId, View};
use crate::protocol::failure::Failure;
use crate::protocol::step::{Attempt, Interest, Kind, Profile, Reply, Step};
use crate::values::key::Key;
use crate::values::records::RecordKind;
use crate::{Error, Finding};

pub(crate) struct Kubernetes {
    address: String,
    /// The store and its server.
    place: String,
    api: Api,
    /// Whether the last listing of tickets was allowed.
    has_tickets: AtomicBool,
    /// The heartbeats of this process's holders as they are stored, from when the first is sent.
    heartbeats: Mutex<HashMap<EntryId, Option<Value>>>,
}

fn is_namespace(name: &str) -> bool {
    (1..=63).contains(&name.len())
        && name.trim_matches('-') == name
        && name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-')
}

impl Kubernetes {
    pub(crate) async fn open(url: &Url, kubeconfig: Option<PathBuf>) -> Result<Self, Error> {
        let namespace =
            Some(url.rest.strip_suffix('/').unwrap_or(&url.rest)).filter(|it| !it.is_empty());
        if namespace.is_some_and(|name| !is_namespace(name)) {
            return Err(wrong_address(
                "names no namespace; write k8s://NAMESPACE, in lower-case letters, digits and '-'",
            ));
        }
        let connection = Connection::open(&kubeconfig.map_or(Source::Default, Source::File)).await;
        let place = format!("k8s://{}", namespace.unwrap_or_default());
        let Connection { client, server } =
            connection.map_err(|error| Error::unusable(&place, error))?;
        let namespace = namespace.unwrap_or(client.default_namespace()).to_owned();
        let store = Self::new(client, &namespace).map_err(|error| Error::unusable(place, error))?;
        Ok(Self { place: format!("{} at {server}", store.address), ..store })
    }

    pub(crate) fn new(client: kube::Client, namespace: &str) -> Result<Self, Error> {
        if !is_namespace(namespace) {
            return Err(Error::invalid(format!("the namespace {namespace:?} is not a valid name")));
        }
        let address = format!("k8s://{namespace}");
        Ok(Self {
            place: address.clone(),
            address,
            api: Api { client, namespace: namespace.to_owned(), silence: Mutex::default() },
            has_tickets: true.into(),
            heartbeats: Mutex::default(),
        })
    }

    fn has_tickets(&self) -> bool {
        self.has_tickets.load(Relaxed)
    }

    fn lease_place(&self, key: &Key) -> String {
        format!("the Lease {}/{}", self.api.namespace, lease::name(key))
    }

    fn fault(&self, key: &Key, fault: &str) -> Failure {
        Failure::damaged(self.lease_place(key), fault)
    }

    fn read(&self, key: &Key, object: Value) -> Result<Lease, Failure> {
        Lease::read(key.clone(), object).map_err(|fault| self.fault(key, &fault))
    }

    async fn get(&self, key: &Key) -> Result<Lease, Failure> {
        let object = self.api.get(&lease::name(key)).await?;
        object.map_or_else(|| Ok(Lease::absent(key.clone())), |object| self.read(key, object))
    }

    /// The key's tickets. A caller whose role is limited to the key's own Lease sees none, and waits without one.
    async fn queue(&self, key: &Key, options: &str) -> Result<Queue, Failure> {
        let page = self.api.try_list(&format!("{}{options}", TICKET.selector(Some(key)))).await?;
        self.has_tickets.store(page.is_some(), Relaxed);
        Ok(page.map(Queue::read).unwrap_or_default())
    }

    /// Lists the Leases, then the tickets. A cursor is one byte that says which, then the server's continue token.
    async fn list(&self, prefix: &str, cursor: &[u8]) -> Result<Reply, Failure> {
        let (&in_tickets, from) = cursor.split_first().unwrap_or((&0, &[]));
        let page = format!("&limit=500&continue={}", escape(&String::from_utf8_lossy(from)));
        let page = match in_tickets {
            0 => Some(self.api.list(&format!("{}{page}", lease::SELECTOR)).await?),
            _ => self.api.try_list(&format!("{}{page}", TICKET.selector(None))).await?,
        };
        let (items, next) = page.map(|page| (page.items, page.next)).unwrap_or_default();
        let part = |object: Value| {
            if in_tickets > 0 {
                let (key, ticket) =
                    Ticket::read(object).filter(|(key, _)| key.as_str().starts_with(prefix))?;
                return Some(Ok((key, View { entries: vec![ticket.entry], ..View::default() })));
            }
            let key =
                Key::new(Lease::key_of(&object).filter(|key| key.starts_with(prefix))?).ok()?;
            Some(self.read(&key, object).map(|lease| (key, KeyState::new(lease).into_view())))
        };
        let next = match (next.is_empty(), in_tickets) {
            (false, _) => Some([&[in_tickets], next.as_bytes()].concat()),
            (true, 0) => Some(vec![1]),
            (true, _) => None,
        };
        Ok(Reply::Page { parts: items.into_iter().filter_map(part).collect(), next })
    }

    /// Reads the versions that the watches must start from, unless `state` has them. Says whether it read anything.
    async fn catch_up(
        &self,
        state: &mut KeyState,
        by_name: &str,
        waiters: bool,
    ) -> Result<bool, Failure> {
        let (key, mut has_read) = (state.lease.key.clone(), false);
        if state.version == 0 {
            // Unlike a get, a list gives a version to watch from even if the Lease is old or gone.
            let mut page = self.api.list(by_name).await?;
            let lease = page.items.pop().map(|object| self.read(&key, object)).transpose()?;
            (state.lease, has_read) = (lease.unwrap_or_else(|| Lease::absent(key.clone())), true);
            state.version = page.version;
        }
        state.queue.take_if(|_| !waiters);
        if waiters && state.queue.is_none() {
            let queue = self.queue(&key, "").await?;
            (state.queue, has_read) = (Some(Queue { version: queue.listed, ..queue }), true);
        }
        Ok(has_read)
    }
}

#[async_trait]
impl Steps for Kubernetes {
    fn profile(&self) -> Profile {
        // Each request in flight takes a connection, and so does each watch.
        Profile { in_flight: 16, holder_watches: 32, ..Profile::new(Kind::Object) }
    }

    fn address(&self) -> &str {
        &self.address
    }

    fn place(&self) -> &str {
        &self.place
    }

    fn record_place(&self, key: &Key, kind: RecordKind) -> String {
        let annotation = if kind == RecordKind::Success { "success" } else { "runs" };
        format!("perkey/{annotation} on {}", self.lease_place(key))
    }

    async fn step(&self, step: Step, attempt: Attempt) -> Result<Reply, Failure> {
        if let Some(silence) = attempt.silence {
            *lock(&self.api.silence) = Some(Silence(silence));
        }
        match step {
            Step::Key(step) => KeyAction::new(self, &step.key, &step.seen).run(&step).await,
            Step::Renew { entries, .. } => match entries.first() {
                Some(entry) => KeyAction::new(self, &entry.key, &entry.seen).renew(entry).await,
                None => Ok(Reply::Renewed(Vec::new())),
            },
            Step::List { prefix, cursor } => self.list(&prefix, &cursor.unwrap_or_default()).await,
            Step::Open { .. } | Step::Close { .. } => {
                Err(Failure::refused("it has no leases of its own"))
            }
        }
    }

    async fn findings(&self) -> Result<Vec<Finding>, Failure> {
        findings::collect(&self.api).await
    }

    async fn watch(&self, request: WatchRequest, report: Report<'_>) -> Result<(), Failure> {
        let WatchRequest { key, interest, from } = request;
        let mut state = KeyState::of(&key, from.as_deref());
        let by_name = format!("fieldSelector=metadata.name%3D{}", lease::name(&key));
        let catch_up =
            self.catch_up(&mut state, &by_name, interest == Interest::Views { waiters: true });
        let caught_up = tokio::time::timeout(STEP_TIMEOUT, catch_up).await;
        if caught_up.map_err(|_| Failure::unknown("no answer in time"))?? {
            report(Some(state.clone().into_view()));
        }

        let listed = state.queue.as_ref().map(|queue| queue.listed).filter(|listed| *listed > 0);
        let open = async |selector: String, version: Option<u128>, is_ticket: bool| {
            let Some(version) = version else { return Ok::<_, Failure>(stream::pending().boxed()) };
            let events = self.api.watch(&selector, version).await?;
            // The end of either stream ends the watch.
            Ok(events
                .map(move |event| Some((is_ticket, event)))
                .chain(stream::iter([None]))
                .boxed())
        };
        let (lease, tickets) = futures_util::try_join!(
            open(by_name, Some(state.version), false),
            open(TICKET.selector(Some(&key)), listed, true),
        )?;
        let mut batches = stream::select(lease, tickets).ready_chunks(256);
        while let Some(batch) = batches.next().await {
            for event in batch {
                let Some((is_ticket, event)) = event else { return Ok(()) };
                match (event?, state.queue.as_mut().filter(|_| is_ticket)) {
                    (Event::Written(object), None) => state.set_lease(self.read(&key, object)?),
                    (Event::Deleted(object), None) => {
                        (state.lease, state.version) =
                            (Lease::absent(key.clone()), api::version(&object));
                    }
                    (Event::Written(object), Some(queue)) => queue.put(object),
                    (Event::Deleted(object), Some(queue)) => queue.deleted(&object),
                }
            }
            report(Some(state.clone().into_view()));
        }
        Ok(())
    }
}
