//! A resolver whose answer for each namespace a test can set.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

use super::vm::{METRICS_PORT, SNAPSHOTTER_PORT, Vm, flood};

#[derive(Clone, Debug)]
pub(crate) enum Answer {
    Http(u16, String),
    /// These bytes, and then the connection is closed.
    Raw(&'static str),
    /// The first bytes, and then the second for ever.
    Endless(&'static str, &'static str),
    Silence,
}

#[derive(Default)]
struct Book {
    answers: HashMap<String, Answer>,
    lookups: HashMap<String, usize>,
}

pub(crate) struct Resolver {
    pub(crate) address: SocketAddr,
    book: Arc<Mutex<Book>>,
    _server: AbortOnDropHandle<()>,
}

impl Resolver {
    pub(crate) async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, book) = (listener.local_addr().unwrap(), Arc::default());
        let shared = Arc::clone(&book);
        let server = tokio::spawn(async move {
            loop {
                tokio::spawn(serve(listener.accept().await.unwrap().0, Arc::clone(&shared)));
            }
        });
        Self { address, book, _server: AbortOnDropHandle::new(server) }
    }

    pub(crate) fn set(&self, namespace: &str, answer: Answer) {
        self.book.lock().unwrap().answers.insert(namespace.into(), answer);
    }

    pub(crate) fn add(&self, namespace: &str, vm: &Vm) {
        self.add_with_labels(namespace, vm, json!({ "VMID": namespace }));
    }

    pub(crate) fn add_with_labels(&self, namespace: &str, vm: &Vm, labels: Value) {
        let reply = json!({
            "network": "unix",
            "address": vm.socket,
            "snapshotter_port": SNAPSHOTTER_PORT.to_string(),
            "metrics_port": METRICS_PORT.to_string(),
            "labels": labels,
        });
        self.set(namespace, Answer::Http(200, reply.to_string()));
    }

    pub(crate) fn lookups(&self, namespace: &str) -> usize {
        self.book.lock().unwrap().lookups.get(namespace).copied().unwrap_or(0)
    }
}

async fn serve(stream: TcpStream, book: Arc<Mutex<Book>>) -> Option<()> {
    let mut lines = BufReader::new(stream).lines();
    loop {
        let request = lines.next_line().await.ok()??;
        while !lines.next_line().await.ok()??.is_empty() {}
        let namespace =
            request.strip_prefix("GET /address?namespace=")?.strip_suffix(" HTTP/1.1")?;
        let answer = {
            let mut book = book.lock().unwrap();
            *book.lookups.entry(namespace.into()).or_default() += 1;
            book.answers.get(namespace).cloned().unwrap_or(Answer::Http(404, String::new()))
        };
        let stream = lines.get_mut();
        match answer {
            Answer::Http(status, body) => {
                let reply =
                    format!("HTTP/1.1 {status} X\r\ncontent-length: {}\r\n\r\n{body}", body.len());
                stream.write_all(reply.as_bytes()).await.ok()?;
            }
            Answer::Raw(bytes) => return stream.write_all(bytes.as_bytes()).await.ok(),
            Answer::Endless(first, repeated) => {
                return flood(stream, first.as_bytes(), repeated.as_bytes()).await.ok();
            }
            Answer::Silence => {}
        }
    }
}
