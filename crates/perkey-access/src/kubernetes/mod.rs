//! The one way in which perkey's crates make a Kubernetes client.
//!
//! kube's own set-up would install a process-wide TLS provider, run a credential plugin in the way of requests, and
//! refuse kubeconfigs and certificates that kubectl takes. So only its typed calls are used, on this transport.

mod credentials;
#[cfg(test)]
mod fuzz;
mod kubeconfig;
mod plugin;
mod transport;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderMap, HeaderName, Request, Response, StatusCode, header};
use hyper::body::Incoming;
use hyper_util::client::legacy::{self, ResponseFuture};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::Body;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;
use tower::BoxError;

use self::credentials::{Credentials, Login};
use self::kubeconfig::User;
pub use self::plugin::{belongs_to_plugin, has_run_plugin};
use self::transport::Transport;
use crate::Error;

/// Where to look for the server and the credentials.
#[derive(Debug, Clone)]
pub enum Source {
    /// `KUBECONFIG`, else `~/.kube/config`, else the pod's service account.
    Default,
    /// The same without `~/.kube/config`.
    VariableOrPod,
    /// This kubeconfig.
    File(PathBuf),
}

/// A way to one API server.
pub struct Connection {
    /// It repeats a request only once, with new credentials after a 401, and has no time-out but on connecting.
    pub client: kube::Client,
    /// The server's host and port, for messages.
    pub server: String,
}

/// Among a request's extensions, this says that an earlier one has had no answer for so long. It and later requests
/// then use new connections, to the server's next address: a firewall that has forgotten one connection has probably
/// forgotten them all.
#[derive(Debug, Clone, Copy)]
pub struct Silence(pub Duration);

struct Shared {
    transport: Arc<Transport>,
    credentials: Arc<Credentials>,
    impersonation: HeaderMap,
    pool: Mutex<Pool>,
}

/// Idle connections, all made with one client certificate and to one of the server's addresses.
struct Pool {
    send: Box<dyn Fn(Request<Body>) -> ResponseFuture + Send>,
    login: Arc<Login>,
    turn: usize,
    made: Instant,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Connection {
    /// Reads the settings, and runs the credential plugin if there is one. The server is not contacted.
    ///
    /// # Errors
    ///
    /// If there are no settings, or they or the credentials cannot be used.
    pub async fn open(source: &Source) -> Result<Self, Error> {
        let settings = kubeconfig::load(source)?;
        let (cluster, user) = (settings.cluster.clone(), settings.user.clone());
        let namespace = if settings.namespace.is_empty() {
            "default".into()
        } else {
            settings.namespace.clone()
        };
        let transport = Arc::new(Transport::new(settings)?);
        let authority = user.exec.as_ref().map(|_| transport.authority()).transpose()?.flatten();
        let extension =
            cluster.extensions.iter().find(|it| it.name == "client.authentication.k8s.io/exec");
        let for_plugin = json!({
            "server": transport.server,
            "tls-server-name": cluster.tls_server_name,
            "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
            "certificate-authority-data": authority.map(|pem| BASE64_STANDARD.encode(pem.text())),
            "proxy-url": cluster.proxy_url,
            "config": extension.map(|it| &it.extension),
        });
        let credentials = Credentials::load(&user, for_plugin).await?;
        let pool = Mutex::new(Pool::new(&transport, credentials.current(), 0));
        // Now, so that a file which cannot be used is not taken for a server that cannot be reached.
        transport.tls(&credentials.current())?;
        let shared =
            Arc::new(Shared { transport, credentials, impersonation: impersonation(&user)?, pool });
        let server = shared.transport.url.authority().map(ToString::to_string).unwrap_or_default();
        let service = tower::service_fn(move |request| shared.clone().send(request));
        Ok(Self { client: kube::Client::new(service, namespace), server })
    }
}

impl std::fmt::Debug for Connection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Connection").field(&self.server).finish()
    }
}

impl Pool {
    fn new(transport: &Arc<Transport>, login: Arc<Login>, turn: usize) -> Self {
        let way = (transport.clone(), login.clone());
        let connect = tower::service_fn(move |_: http::Uri| {
            let (transport, login) = way.clone();
            Box::pin(async move { transport.connect(&login, turn).await })
        });
        let client = legacy::Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .build(connect);
        Self {
            send: Box::new(move |request| client.request(request)),
            login,
            turn,
            made: Instant::now(),
        }
    }
}

impl Shared {
    async fn send(self: Arc<Self>, request: Request<Body>) -> Result<Response<Incoming>, BoxError> {
        let (mut head, body) = request.into_parts();
        let path = head.uri.path_and_query().map_or("/", |path| path.as_str());
        head.uri = format!("{}{path}", self.transport.server).parse()?;
        head.headers.extend(self.impersonation.clone());
        if let Some(Silence(silence)) = head.extensions.remove() {
            let mut pool = lock(&self.pool);
            if pool.made.elapsed() >= silence {
                *pool = Pool::new(&self.transport, pool.login.clone(), pool.turn + 1);
            }
        }
        let body = body.collect_bytes().await?;
        let send = |login: &Arc<Login>| {
            let mut request = Request::from_parts(head.clone(), Body::from(body.clone()));
            request
                .headers_mut()
                .extend(login.authorization.clone().map(|it| (header::AUTHORIZATION, it)));
            let mut pool = lock(&self.pool);
            if login.identity.is_some() && !Arc::ptr_eq(login, &pool.login) {
                *pool = Pool::new(&self.transport, login.clone(), pool.turn);
            }
            (pool.send)(request)
        };
        let login = self.credentials.current();
        let response = send(&login).await?;
        if response.status() == StatusCode::UNAUTHORIZED
            && let Some(newer) = self.credentials.replace(&login).await?
        {
            return Ok(send(&newer).await?);
        }
        Ok(response)
    }
}

fn impersonation(user: &User) -> Result<HeaderMap, Error> {
    let single =
        [("user", &user.r#as), ("uid", &user.as_uid)].into_iter().filter(|(_, it)| !it.is_empty());
    let named = single.chain(user.as_groups.iter().map(|group| ("group", group)));
    let extra = user.as_user_extra.iter().flat_map(|(key, values)| {
        values.iter().map(move |value| {
            (format!("extra-{}", utf8_percent_encode(key, NON_ALPHANUMERIC)), value)
        })
    });
    let header = |(name, value): (String, &String)| {
        Some((HeaderName::try_from(format!("impersonate-{name}")).ok()?, value.parse().ok()?))
    };
    let headers = named.map(|(name, value)| (name.to_owned(), value)).chain(extra).map(header);
    headers
        .collect::<Option<_>>()
        .ok_or_else(|| Error::new("a name to act as in the kubeconfig has a control character"))
}
