//! The Kubernetes API.

use std::fmt::Debug;
use std::time::Duration;

use anyhow::Context;
use futures_util::{Stream, StreamExt};
use k8s_openapi::api::core::v1::{Event, Namespace, ObjectReference, Service};
use kube::api::{ListParams, Patch, PatchParams, PostParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::fence::{Fence, NotLeader};
use crate::service::{self, Identity};
use crate::text::with_causes;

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
        Ok(Err(kube::Error::Api(status))) => Err(Error::Failed(what, status.message)),
        Ok(Err(error)) => Err(Error::Failed(what, with_causes(&error))),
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
    pub(crate) async fn open(cluster_id: Option<String>) -> anyhow::Result<Self> {
        let mut config = kube::Config::infer().await.map_err(|error| {
            anyhow::anyhow!("no kubeconfig and no in-cluster credentials; set KUBECONFIG: {error}")
        })?;
        // The controller has its own back-off, and must check its claim before each write.
        config.default_retry = false;
        let client =
            kube::Client::try_from(config).context("cannot use the Kubernetes credentials")?;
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

pub(crate) trait Listed:
    Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static
{
}
impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static> Listed
    for K
{
}

impl Cluster {
    pub(crate) fn new(connection: &Connection, fence: Fence) -> Self {
        Self { client: connection.client.clone(), fence }
    }

    fn services_in(&self, namespace: &str) -> Api<Service> {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// All objects of a kind as they are now, from no cache.
    pub(crate) async fn list<K: Listed>(&self, what: &'static str) -> Result<Vec<K>, Error> {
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

    /// Never ends. Failures are logged and retried.
    pub(crate) fn watch<K: Listed>(&self) -> impl Stream<Item = watcher::Event<K>> + use<K> {
        let config = watcher::Config::default().timeout(WATCH_SECONDS);
        watcher(Api::<K>::all(self.client.clone()), config).default_backoff().filter_map(
            async |event| {
                event
                    .map_err(|error| tracing::warn!("cannot watch {}: {error}", K::plural(&())))
                    .ok()
            },
        )
    }

    /// The Service as it is now. One that has taken its name is another.
    pub(crate) async fn service(&self, which: &Identity) -> Result<Option<Service>, Error> {
        let found =
            call("read the Service", self.services_in(&which.namespace).get_opt(&which.name))
                .await?;
        Ok(found.filter(|found| service::uid(found) == which.uid))
    }

    /// A merge patch that applies only if the Service is still as given. One that has `status` changes nothing else.
    pub(crate) async fn update(
        &self,
        service: &Service,
        mut changes: Value,
    ) -> Result<Service, Error> {
        changes["metadata"]["resourceVersion"] = json!(service.metadata.resource_version);
        let is_status = changes.get("status").is_some();
        self.patch(service, Patch::Merge(changes), is_status).await
    }

    /// A JSON patch, which brings its own conditions.
    pub(crate) async fn amend(
        &self,
        service: &Service,
        operations: Value,
    ) -> Result<Service, Error> {
        let operations = serde_json::from_value(operations)
            .map_err(|e| Error::Failed("make a patch", e.to_string()))?;
        self.patch(service, Patch::Json(operations), false).await
    }

    async fn patch(
        &self,
        service: &Service,
        patch: Patch<Value>,
        is_status: bool,
    ) -> Result<Service, Error> {
        const WHAT: &str = "update the Service";
        let (api, name) =
            (self.services_in(&service.namespace().unwrap_or_default()), service.name_any());
        let params =
            PatchParams { field_manager: Some("perkey-lb".into()), ..PatchParams::default() };
        self.fence.check()?;
        let request = async {
            let reply = match is_status {
                true => api.patch_status(&name, &params, &patch).await,
                false => api.patch(&name, &params, &patch).await,
            };
            match reply {
                Err(kube::Error::Api(status)) if status.is_not_found() => Ok(None),
                reply => reply.map(Some),
            }
        };
        call(WHAT, request).await?.ok_or(Error::Changed(WHAT))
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

/// How an event refers to a core object.
pub(crate) fn reference(
    kind: &str,
    namespace: Option<&str>,
    name: &str,
    uid: Option<&str>,
) -> ObjectReference {
    ObjectReference {
        api_version: Some("v1".into()),
        kind: Some(kind.into()),
        namespace: namespace.map(Into::into),
        name: Some(name.into()),
        uid: uid.map(Into::into),
        ..ObjectReference::default()
    }
}
