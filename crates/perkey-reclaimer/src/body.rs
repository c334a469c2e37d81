//! Reads HTTP replies within limits.

use std::error::Error;
use std::io::{self, BufReader, Read};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bytes::{Buf, Bytes};
use http_body_util::{BodyExt, Limited};
use hyper::body::Body;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;

/// A page of Nodes, or the router's report on a mesh of thousands. Neither is ever held whole.
const MAX_JSON_BYTES: usize = 1 << 30;
const MAX_TEXT_BYTES: usize = 64 << 10;

pub(crate) trait Reply:
    Body<Data = Bytes, Error: Into<Box<dyn Error + Send + Sync>>> + Unpin
{
}
impl<B: Body<Data = Bytes, Error: Into<Box<dyn Error + Send + Sync>>> + Unpin> Reply for B {}

pub(crate) async fn within<T>(limit: Duration, call: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(limit, call)
        .await
        .map_err(|_| anyhow!("no answer within {} s", limit.as_secs()))?
}

pub(crate) async fn text(body: impl Reply) -> Result<String> {
    let bytes = Limited::new(body, MAX_TEXT_BYTES)
        .collect()
        .await
        .map_err(anyhow::Error::from_boxed)?
        .to_bytes();
    Ok(String::from_utf8_lossy(&bytes).trim().to_owned())
}

/// Parses `body` as it arrives, so that only the fields of `T` take up memory.
pub(crate) async fn json<T: DeserializeOwned + Send + 'static>(body: impl Reply) -> Result<T> {
    let mut body = Limited::new(body, MAX_JSON_BYTES);
    let (chunks, receiver) = mpsc::channel(1);
    let reader = BufReader::new(Chunks { receiver, current: Bytes::new() });
    // If this future is dropped, the channel closes and the thread is free again.
    let parsed = tokio::task::spawn_blocking(|| serde_json::from_reader(reader));
    while let Some(frame) = body.frame().await {
        if let Ok(chunk) = frame.map_err(anyhow::Error::from_boxed)?.into_data()
            && chunks.send(chunk).await.is_err()
        {
            break;
        }
    }
    drop(chunks);
    parsed.await?.context("the reply is not the JSON that was expected")
}

struct Chunks {
    receiver: mpsc::Receiver<Bytes>,
    current: Bytes,
}

impl Read for Chunks {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.is_empty() {
            let Some(chunk) = self.receiver.blocking_recv() else { return Ok(0) };
            self.current = chunk;
        }
        (&mut self.current).reader().read(buffer)
    }
}

/// For `#[serde(deserialize_with)]`: Go writes an empty list as `null`.
pub(crate) fn null_as_empty<'de, D: serde::Deserializer<'de>, T: serde::Deserialize<'de>>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    serde::Deserialize::deserialize(deserializer).map(Option::unwrap_or_default)
}
