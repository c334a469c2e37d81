//! The Kubernetes API.

use std::fmt::Debug;
use std::time::Duration;

use anyhow::Context;
use futures_util::{Stream, StreamExt};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Event, Namespace, Node, Service};
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Resource, ResourceExt};
use perkey_access::{describe, kubernetes};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::fence::{Fence, NotLeader};
use crate::service::FIELD_MANAGER;

const TIMEOUT: Duration = Duration::from_secs(20);
const PAGE_SIZE: u32 = 500;
/// A watch that has gone silent is replaced after this many seconds.
const WATCH_SECONDS: u32 = 60;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    NotLeader(#[from] NotLeader),
    /// The object has changed or gone since it was read.
    #[error("cannot {0}: it has changed")]
    Changed(&'static str),
    /// By RBAC, an admission policy or validation.
    #[error("cannot {0}: {1}")]
    Refused(&'static str, String),
    #[error("cannot {0}: {1}")]
    Failed(&'static str, String),
}

async fn call<T>(
    what: &'static str,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, Error> {
    match tokio::time::timeout(TIMEOUT, request).await {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(kube::Error::Api(status))) if status.code == 409 => Err(Error::Changed(what)),
        Ok(Err(kube::Error::Api(status))) if matches!(status.code, 400 | 403 | 422) => {
            Err(Error::Refused(what, status.message))
        }
        Ok(Err(kube::Error::Api(status))) => Err(Error::Failed(what, status.message)),
        Ok(Err(error)) => Err(Error::Failed(what, describe(&error))),
        Err(_) => Err(Error::Failed(what, format!("no reply from the API server in {TIMEOUT:?}"))),
    }
}

/// What does not change while the process runs.
#[derive(Clone)]
pub(crate) struct Connection {
    client: kube::Client,
    pub cluster_id: String,
    /// Older API servers drop `ipMode` from a status.
    pub knows_ip_mode: bool,
}

impl Connection {
    /// Where the leader's claim is kept.
    pub(crate) fn store(&self, namespace: &str) -> anyhow::Result<perkey_claim::Store> {
        perkey_claim::Store::from_kube_client(self.client.clone(), namespace)
            .context("cannot use --claim-namespace")
    }

    pub(crate) async fn open(cluster_id: Option<String>) -> anyhow::Result<Self> {
        let access = kubernetes::Connection::open(&kubernetes::Source::Default).await;
        let client = access.context("cannot use the Kubernetes credentials")?.client;
        let version = call("read the Kubernetes version", client.apiserver_version()).await?;
        let minor = version.minor.trim_end_matches('+').parse::<u32>();
        let cluster_id = match cluster_id {
            Some(id) => id,
            None => {
                let namespaces = Api::<Namespace>::all(client.clone());
                let namespace =
                    call("read namespace kube-system", namespaces.get("kube-system")).await;
                namespace
                    .context("no cluster id; give --cluster-id")?
                    .uid()
                    .context("kube-system has no UID")?
            }
        };
        Ok(Self { client, cluster_id, knows_ip_mode: minor.ok().is_none_or(|minor| minor >= 30) })
    }
}

pub(crate) struct Cluster {
    client: kube::Client,
    fence: Fence,
}

/// A kind of object that the controllers watch and write to.
pub(crate) trait WatchedKind:
    Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static
{
    const READ: &str;
    const UPDATE: &str;

    fn api(&self, client: kube::Client) -> Api<Self>;
}

impl WatchedKind for Service {
    const READ: &str = "read the Service";
    const UPDATE: &str = "update the Service";

    fn api(&self, client: kube::Client) -> Api<Self> {
        Api::namespaced(client, &self.namespace().unwrap_or_default())
    }
}

impl WatchedKind for Node {
    const READ: &str = "read the Node";
    const UPDATE: &str = "update the Node";

    fn api(&self, client: kube::Client) -> Api<Self> {
        Api::all(client)
    }
}

/// A write to an object that has gone fails as one to an object that has changed does.
async fn write<T>(
    what: &'static str,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, Error> {
    let request = async {
        match request.await {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(None),
            reply => reply.map(Some),
        }
    };
    call(what, request).await?.ok_or(Error::Changed(what))
}

impl Cluster {
    pub(crate) fn new(connection: &Connection, fence: Fence) -> Self {
        Self { client: connection.client.clone(), fence }
    }

    /// All objects of a kind as they are now, from no cache.
    pub(crate) async fn list<K: WatchedKind>(&self, what: &'static str) -> Result<Vec<K>, Error> {
        let api = Api::<K>::all(self.client.clone());
        let (mut all, mut params) = (Vec::new(), ListParams::default().limit(PAGE_SIZE));
        loop {
            let page = call(what, api.list(&params)).await?;
            all.extend(page.items);
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(all);
            }
        }
    }

    /// Never ends. Failures are logged and retried. Each object passes through `trim`.
    pub(crate) fn watch<K: WatchedKind>(
        &self,
        trim: fn(&mut K),
    ) -> impl Stream<Item = watcher::Event<K>> + use<K> {
        let config = watcher::Config::default().timeout(WATCH_SECONDS);
        watcher(Api::<K>::all(self.client.clone()), config)
            .modify(trim)
            .default_backoff()
            .filter_map(async |event| {
                event
                    .map_err(|error| tracing::warn!("cannot watch {}: {error}", K::plural(&())))
                    .ok()
            })
    }

    /// The object as it is now. One that has taken its name is another.
    pub(crate) async fn reread<K: WatchedKind>(&self, object: &K) -> Result<Option<K>, Error> {
        let found =
            call(K::READ, object.api(self.client.clone()).get_opt(&object.name_any())).await?;
        Ok(found.filter(|found| found.meta().uid == object.meta().uid))
    }

    /// A merge patch that applies only if the object is still as given. One that has `status` changes nothing else.
    pub(crate) async fn update<K: WatchedKind>(
        &self,
        object: &K,
        mut changes: Value,
    ) -> Result<K, Error> {
        changes["metadata"]["resourceVersion"] = json!(object.meta().resource_version);
        let is_status = changes.get("status").is_some();
        self.patch(object, Patch::Merge(changes), is_status).await
    }

    /// A JSON patch, which brings its own conditions.
    pub(crate) async fn json_patch<K: WatchedKind>(
        &self,
        object: &K,
        operations: Value,
    ) -> Result<K, Error> {
        let operations = serde_json::from_value(operations)
            .map_err(|e| Error::Failed("make a patch", e.to_string()))?;
        self.patch(object, Patch::Json(operations), false).await
    }

    async fn patch<K: WatchedKind>(
        &self,
        object: &K,
        patch: Patch<Value>,
        is_status: bool,
    ) -> Result<K, Error> {
        let (api, name) = (object.api(self.client.clone()), object.name_any());
        let params =
            PatchParams { field_manager: Some(FIELD_MANAGER.into()), ..PatchParams::default() };
        self.fence.check()?;
        match is_status {
            true => write(K::UPDATE, api.patch_status(&name, &params, &patch)).await,
            false => write(K::UPDATE, api.patch(&name, &params, &patch)).await,
        }
    }

    /// Applies only if the Node is still as given: not a successor of its name, and not ready again.
    pub(crate) async fn delete_node(&self, node: &Node) -> Result<(), Error> {
        let unchanged =
            Preconditions { uid: node.uid(), resource_version: node.resource_version() };
        let (api, params) =
            (node.api(self.client.clone()), DeleteParams::default().preconditions(unchanged));
        self.fence.check()?;
        write("delete the Node", api.delete(&node.name_any(), &params)).await.map(drop)
    }

    pub(crate) async fn lease(&self, namespace: &str, name: &str) -> Result<Option<Lease>, Error> {
        call("read upstream's Lease", Api::namespaced(self.client.clone(), namespace).get_opt(name))
            .await
    }

    /// Creates the Lease or, if it was read, replaces it unless it has changed since.
    pub(crate) async fn put_lease(&self, lease: &Lease) -> Result<(), Error> {
        const WHAT: &str = "write upstream's Lease";
        let api =
            Api::<Lease>::namespaced(self.client.clone(), &lease.namespace().unwrap_or_default());
        let params = PostParams::default();
        self.fence.check()?;
        match lease.resource_version() {
            Some(_) => write(WHAT, api.replace(&lease.name_any(), &params, lease)).await.map(drop),
            None => write(WHAT, api.create(&params, lease)).await.map(drop),
        }
    }

    /// Creates the event, or with a count above 1 brings the existing one up to date.
    pub(crate) async fn publish(&self, event: &Event) -> Result<(), Error> {
        const WHAT: &str = "record an event";
        let api =
            Api::<Event>::namespaced(self.client.clone(), &event.namespace().unwrap_or_default());
        if event.count > Some(1) {
            let changes = Patch::Merge(
                json!({ "count": event.count, "lastTimestamp": event.last_timestamp }),
            );
            self.fence.check()?;
            // Events expire, so there may be none to patch.
            if call(WHAT, api.patch(&event.name_any(), &PatchParams::default(), &changes))
                .await
                .is_ok()
            {
                return Ok(());
            }
        }
        self.fence.check()?;
        call(WHAT, api.create(&PostParams::default(), event)).await.map(drop)
    }
}
