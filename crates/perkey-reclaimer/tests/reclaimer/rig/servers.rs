//! The small HTTP servers of a test: routers, and a relay to the API server that can see its
//! requests.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::http::StatusCode;

use kube::config::{Config, KubeConfigOptions, Kubeconfig};
use perkey_testing::Scratch;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};

use super::gate::Gate;
use super::mesh::Mesh;

pub(crate) struct Servers {
    runtime: Runtime,
    pub(crate) folder: Scratch,
    pub(crate) gate: Arc<Gate>,
    pub(crate) mesh: Arc<Mutex<Mesh>>,
}

impl Servers {
    pub(crate) fn new() -> Self {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        Self { runtime, folder: Scratch::new(), gate: Arc::default(), mesh: Arc::default() }
    }

    pub(crate) fn router(&self, name: String) -> SocketAddr {
        let (gate, mesh) = (Arc::clone(&self.gate), Arc::clone(&self.mesh));
        self.serve(axum::Router::new().fallback(move |request: Request| async move {
            let (head, body) = request.into_parts();
            let body = String::from_utf8(to_bytes(body, usize::MAX).await.unwrap().into()).unwrap();
            let answer = async { mesh.lock().unwrap().answer(&name, &head, &body) };
            gate.around(&format!("{} {}", head.method, head.uri.path()), answer).await
        }))
    }

    /// A kubeconfig whose requests, watches aside, pass the gate and are then sent with
    /// `kubeconfig`.
    pub(crate) fn relay(&self, kubeconfig: &Path) -> PathBuf {
        let client = self.runtime.block_on(async {
            let file = Kubeconfig::read_from(kubeconfig).unwrap();
            let mut config =
                Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await.unwrap();
            config.proxy_url = None;
            kube::Client::try_from(config).unwrap()
        });
        let gate = Arc::clone(&self.gate);
        self.kubeconfig(self.serve(axum::Router::new().fallback(
            move |request: Request| async move {
                let (mut head, body) = request.into_parts();
                head.headers.remove("host");
                let name = format!("{} {}", head.method, head.uri);
                let body = to_bytes(body, usize::MAX).await.unwrap();
                let forward =
                    async { client.send(Request::from_parts(head, body.into())).await.unwrap() };
                let reply = if name.contains("watch=true") {
                    Ok(forward.await)
                } else {
                    gate.around(&name, forward).await
                };
                reply.map(|reply| reply.map(Body::new))
            },
        )))
    }

    /// A kubeconfig for a server that gives each of `replies` in turn, and the last from then on.
    pub(crate) fn scripted_api(&self, replies: &[(u16, &'static str)]) -> PathBuf {
        let replies = Arc::new(Mutex::new(replies.to_vec()));
        self.kubeconfig(self.serve(axum::Router::new().fallback(move || async move {
            let mut replies = replies.lock().unwrap();
            let (status, body) = if replies.len() > 1 { replies.remove(0) } else { replies[0] };
            (StatusCode::from_u16(status).unwrap(), body)
        })))
    }

    fn serve(&self, routes: axum::Router) -> SocketAddr {
        let listener = self.runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let address = listener.local_addr().unwrap();
        self.runtime.spawn(axum::serve(listener, routes).into_future());
        address
    }

    fn kubeconfig(&self, server: SocketAddr) -> PathBuf {
        let config = json!({
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": format!("http://{server}")}}],
        });
        self.folder.write(format!("kubeconfig-{}", server.port()), config.to_string())
    }
}
