//! Follows the Nodes with kube's watcher, and gives it the limits that it lacks.

use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use http::StatusCode;
use http_body_util::Limited;
use kube::api::{ApiResource, GroupVersionKind, NotUsed, Object};
use kube::runtime::watcher::{self, Event, watcher};
use tower_http::timeout::TimeoutBody;
use tracing::debug;

use super::nodes::{Node, Status};
use super::{Api, TIMEOUT};
use crate::body;

/// kube holds a page whole, in several copies.
const PAGE: u32 = 100;
/// The most in one page, or in one watch before it is reopened.
const MAX_REPLY_BYTES: usize = 64 << 20;
/// The server sends a bookmark each minute, so a longer silence means a dead connection.
const MAX_SILENCE: Duration = Duration::from_secs(90);
/// kube reopens a watch at once, however soon the last one ended.
const PAUSE_BEFORE_WATCH: Duration = Duration::from_millis(250);

type Watched = Object<Option<NotUsed>, Status>;
type Events = BoxStream<'static, watcher::Result<Event<Watched>>>;

#[derive(Debug)]
pub(crate) enum Change {
    /// Every Node: at the start, and whenever changes may have been missed.
    Listed(Vec<Node>),
    Present(Node),
    Deleted(String),
}

pub(crate) struct NodeWatch<'a> {
    api: &'a Api,
    events: Events,
}

impl Api {
    pub(crate) fn watch_nodes(&self) -> NodeWatch<'_> {
        NodeWatch { api: self, events: self.list_and_watch() }
    }

    fn list_and_watch(&self) -> Events {
        let client = self.client.clone();
        let send =
            tower::service_fn(move |request: http::Request<_>| {
                let client = client.clone();
                async move {
                    if request.uri().query().is_some_and(|query| query.contains("watch=true")) {
                        tokio::time::sleep(PAUSE_BEFORE_WATCH).await;
                    }
                    let reply =
                        body::within(TIMEOUT, async { Ok(client.send(request).await?) }).await?;
                    anyhow::Ok(reply.map(|body| {
                        TimeoutBody::new(MAX_SILENCE, Limited::new(body, MAX_REPLY_BYTES))
                    }))
                }
            });
        let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", "Node"));
        let nodes = kube::Api::all_with(kube::Client::new(send, ""), &kind);
        watcher(nodes, watcher::Config::default().page_size(PAGE)).boxed()
    }
}

impl NodeWatch<'_> {
    /// After an error, pause and call it again. It then goes on from where it was, if it can.
    pub(crate) async fn next(&mut self) -> Result<Change> {
        let mut listed = Vec::new();
        while let Some(event) = self.events.next().await {
            match event {
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitApply(object)) => listed.push(node(object)),
                Ok(Event::InitDone) => {
                    debug!("watching {} Nodes", listed.len());
                    return Ok(Change::Listed(listed));
                }
                Ok(Event::Apply(object)) => return Ok(Change::Present(node(object))),
                Ok(Event::Delete(object)) => return Ok(Change::Deleted(node(object).name)),
                Err(error) => {
                    if needs_new_list(&error) {
                        self.events = self.api.list_and_watch();
                    }
                    bail!("the API server {}: {:.500}", self.api.server, error.to_string());
                }
            }
        }
        bail!("the watch has ended")
    }
}

/// kube would skip an event that it cannot parse, and ask for ever for a version that is gone.
fn needs_new_list(error: &watcher::Error) -> bool {
    match error {
        watcher::Error::WatchFailed(kube::Error::SerdeError(_)) => true,
        watcher::Error::WatchFailed(kube::Error::Api(status))
        | watcher::Error::WatchStartFailed(kube::Error::Api(status)) => {
            status.code == StatusCode::GONE
        }
        _ => false,
    }
}

fn node(Object { metadata, status, .. }: Watched) -> Node {
    let (name, uid) = (metadata.name.unwrap_or_default(), metadata.uid.unwrap_or_default());
    Node { name, uid, ip: status.unwrap_or_default().ip() }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::sync::{Arc, Mutex};

    use bytes::Bytes;
    use futures_util::stream;
    use http_body_util::StreamBody;
    use hyper::body::Frame;

    use super::*;

    const LIST: &str =
        r#"{"metadata":{"resourceVersion":"7"},"items":[{"metadata":{"name":"n"}}]}"#;
    const DELETED: &str =
        r#"{"type":"DELETED","object":{"metadata":{"name":"n","resourceVersion":"8"}}}"#;
    const EXPIRED: &str = r#"{"kind":"Status","status":"Failure","reason":"Expired","code":410}"#;

    /// The first three requests, if every watch is answered with `lines` and, on a success, with one
    /// more line that has no end.
    async fn requests(status: u16, lines: String) -> Vec<String> {
        let log = Arc::new(Mutex::new(Vec::new()));
        let seen = Arc::clone(&log);
        let server = tower::service_fn(move |request: http::Request<_>| {
            let version = request.uri().query().unwrap().split_once("resourceVersion=");
            let (name, status, text) = match version {
                Some((_, version)) => (format!("watch {}", &version[..1]), status, lines.clone()),
                None => ("list".to_owned(), 200, LIST.to_owned()),
            };
            let megabytes = if version.is_some() && status == 200 { 1000 } else { 0 };
            let endless = std::iter::repeat_n(Bytes::from(vec![b' '; 1 << 20]), megabytes);
            let chunks = [Bytes::from(text)].into_iter().chain(endless);
            let frames = stream::iter(chunks.map(|chunk| Ok::<_, Infallible>(Frame::data(chunk))));
            seen.lock().unwrap().push(name);
            std::future::ready(
                http::Response::builder().status(status).body(StreamBody::new(frames)),
            )
        });
        let api = Api { client: kube::Client::new(server, ""), server: String::new() };
        let mut watch = api.watch_nodes();
        while log.lock().unwrap().len() < 3 {
            let _ = watch.next().await;
        }
        log.lock().unwrap()[..3].to_vec()
    }

    #[tokio::test(start_paused = true)]
    async fn watch_resumes_where_it_can_and_lists_again_where_it_cannot() {
        for (status, lines, third) in [
            (200, format!("{DELETED}\n"), "watch 8"),
            (200, format!("{{\"type\":\"ERROR\",\"object\":{EXPIRED}}}\n"), "list"),
            (200, format!("garbage\n{DELETED}\n"), "list"),
            (410, EXPIRED.to_owned(), "list"),
            (403, "forbidden".to_owned(), "watch 7"),
        ] {
            assert_eq!(
                requests(status, lines.clone()).await,
                ["list", "watch 7", third],
                "{lines}"
            );
        }
    }

    #[tokio::test(start_paused = true)]
    async fn silent_server_is_given_up_on_before_its_reply_and_within_it() {
        for (sends_head, limit) in [(false, TIMEOUT), (true, MAX_SILENCE)] {
            let server = tower::service_fn(move |_| async move {
                if !sends_head {
                    std::future::pending::<()>().await;
                }
                let frames = stream::pending::<Result<Frame<Bytes>, Infallible>>();
                http::Response::builder().body(StreamBody::new(frames))
            });
            let api = Api { client: kube::Client::new(server, ""), server: "a.test".to_owned() };
            let start = tokio::time::Instant::now();
            let error = api.watch_nodes().next().await.unwrap_err().to_string();
            assert!(error.starts_with("the API server a.test: "), "{error}");
            assert_eq!(start.elapsed(), limit);
        }
    }
}
