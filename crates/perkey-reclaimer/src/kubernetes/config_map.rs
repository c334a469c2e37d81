//! The ConfigMap that holds the peer list.

use anyhow::{Context, Result};
use http::{Method, StatusCode};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{Api, Call, is_refusal};
use crate::peer_list::{Annotations, PeerList};

const READ: &str = "/api/v1/namespaces/kube-system/configmaps/weave-net";
const CREATE: &str =
    "/api/v1/namespaces/kube-system/configmaps?fieldManager=kube-peers.weave.works";
const UPDATE: &str =
    "/api/v1/namespaces/kube-system/configmaps/weave-net?fieldManager=kube-peers.weave.works";

/// One version of the ConfigMap. RBAC allows no patch, so all of it is kept, to be written back.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct ConfigMap {
    metadata: Metadata,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    uid: String,
    /// Required, because a write without it would be unconditional.
    resource_version: String,
    #[serde(default)]
    annotations: Annotations,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl ConfigMap {
    pub(crate) fn uid(&self) -> &str {
        &self.metadata.uid
    }

    pub(crate) fn list(&self) -> Result<PeerList> {
        PeerList::decode(&self.metadata.annotations).context("ConfigMap kube-system/weave-net")
    }
}

impl Api {
    pub(crate) async fn read(&self) -> Result<Option<ConfigMap>> {
        match self.call(Call::get(READ)).await {
            Err(error) if is_refusal(&error, StatusCode::NOT_FOUND) => Ok(None),
            reply => reply.map(Some),
        }
    }

    pub(crate) async fn read_or_create(&self) -> Result<ConfigMap> {
        if let Some(config_map) = self.read().await? {
            return Ok(config_map);
        }
        let empty =
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "weave-net"}});
        match self.call(Call::write(Method::POST, CREATE, &empty)).await {
            Err(error) if is_refusal(&error, StatusCode::CONFLICT) => {
                self.call(Call::get(READ)).await
            }
            reply => reply,
        }
    }

    /// Stores `list`, or returns false if the ConfigMap has changed since `base` was read.
    pub(crate) async fn write(&self, mut base: ConfigMap, list: &PeerList) -> Result<bool> {
        list.encode(&base.list()?, &mut base.metadata.annotations);
        match self
            .call::<IgnoredAny>(Call::write(Method::PUT, UPDATE, &serde_json::to_value(base)?))
            .await
        {
            Err(error) if is_refusal(&error, StatusCode::CONFLICT) => Ok(false),
            reply => reply.map(|_| true),
        }
    }
}
