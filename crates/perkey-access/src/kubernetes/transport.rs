//! Connections to the API server: direct or through a proxy, with or without TLS.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::Uri;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tower::ServiceExt;

use super::credentials::{Login, pem};
use super::kubeconfig::{Cluster, Settings, User};
use crate::Error;
use crate::dial::dial;
use crate::proxy::{self, Proxy, bare_host};
use crate::tls::{self, Trust};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct Transport {
    /// Without a user name, and without a slash at its end.
    pub(super) server: String,
    pub(super) url: Uri,
    proxy: Option<Proxy>,
    cluster: Cluster,
    user: User,
}

trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// A connection of any kind, in the form that hyper takes.
pub(super) struct Stream(TokioIo<Box<dyn Io>>);

impl Transport {
    pub(super) fn new(Settings { cluster, user, .. }: Settings) -> Result<Self, Error> {
        let (scheme, rest) = cluster.server.split_once("://").unwrap_or_default();
        // kubectl sends neither a query nor a fragment.
        let rest = rest.split(['?', '#']).next().unwrap_or_default();
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let host = authority.rsplit('@').next().unwrap_or_default();
        let server =
            format!("{}://{host}{}", scheme.to_ascii_lowercase(), path.trim_end_matches('/'));
        let url = server
            .parse()
            .ok()
            .filter(|url: &Uri| matches!(url.scheme_str(), Some("http" | "https")));
        let url = url.ok_or_else(|| {
            Error::new("the kubeconfig's server is not a URL; write https://HOST:PORT")
        })?;
        let proxy = match &*cluster.proxy_url {
            "" => proxy::for_target(&url)?,
            named => Some(Proxy::parse("the kubeconfig's proxy-url", named)?),
        };
        Ok(Self { server, url, proxy, cluster, user })
    }

    pub(super) fn authority(&self) -> Result<Option<tls::Pem>, Error> {
        let Cluster { certificate_authority_data: data, certificate_authority: path, .. } =
            &self.cluster;
        pem("certificate-authority", data, path)
    }

    /// Reads the files anew, so that renewed certificates are picked up. Gives `None` for plain HTTP.
    pub(super) fn tls(&self, login: &Login) -> Result<Option<ClientConfig>, Error> {
        if self.url.scheme_str() != Some("https") {
            return Ok(None);
        }
        let trust = match self.authority()? {
            _ if self.cluster.insecure_skip_tls_verify => Trust::Anyone,
            authority => authority.map_or(Trust::System, Trust::Authorities),
        };
        let user = &self.user;
        let certificate =
            pem("client-certificate", &user.client_certificate_data, &user.client_certificate)?;
        let identity =
            match (certificate, pem("client-key", &user.client_key_data, &user.client_key)?) {
                (Some(_), None) => {
                    return Err(Error::new(
                        "the kubeconfig has a client certificate but no client-key",
                    ));
                }
                (certificate, key) => certificate.zip(key).or_else(|| login.identity.clone()),
            };
        tls::client_config(&trust, identity.as_ref().map(|(certificate, key)| (certificate, key)))
            .map(Some)
    }

    /// `turn` picks among the addresses of a name.
    pub(super) async fn connect(&self, login: &Login, turn: usize) -> io::Result<Stream> {
        let tls = self.tls(login).map_err(io::Error::other)?;
        let connect = async {
            let stream = match &self.proxy {
                Some(proxy) => through(proxy, &self.url, turn).await?,
                None => direct(&self.url, turn).await?,
            };
            let name = Some(&*self.cluster.tls_server_name).filter(|name| !name.is_empty());
            secure(stream, tls, name.unwrap_or(bare_host(&self.url))).await
        };
        let stream = tokio::time::timeout(CONNECT_TIMEOUT, connect).await;
        stream.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
    }
}

fn port(url: &Uri) -> u16 {
    url.port_u16().unwrap_or(match url.scheme_str() {
        Some("http") => 80,
        Some("https") => 443,
        _ => 1080,
    })
}

async fn direct(url: &Uri, turn: usize) -> io::Result<Stream> {
    Ok(Stream(TokioIo::new(Box::new(dial((bare_host(url), port(url)), turn).await?))))
}

async fn secure(stream: Stream, tls: Option<ClientConfig>, name: &str) -> io::Result<Stream> {
    let Some(tls) = tls else { return Ok(stream) };
    let connector = tokio_rustls::TlsConnector::from(Arc::new(tls));
    let stream = connector
        .connect(
            ServerName::try_from(name.to_owned()).map_err(io::Error::other)?,
            stream.0.into_inner(),
        )
        .await?;
    Ok(Stream(TokioIo::new(Box::new(stream))))
}

async fn through(proxy: &Proxy, target: &Uri, turn: usize) -> io::Result<Stream> {
    let to_proxy = tower::service_fn(move |url: Uri| async move {
        let tls =
            (url.scheme_str() == Some("https")).then(|| tls::client_config(&Trust::System, None));
        secure(
            direct(&url, turn).await?,
            tls.transpose().map_err(io::Error::other)?,
            bare_host(&url),
        )
        .await
    });
    let target: Uri = format!("https://{}:{}", target.host().unwrap_or_default(), port(target))
        .parse()
        .map_err(io::Error::other)?;
    if matches!(proxy.url.scheme_str(), Some("http" | "https")) {
        let tunnel = Tunnel::new(proxy.url.clone(), to_proxy);
        proxy
            .authorization
            .iter()
            .cloned()
            .fold(tunnel, Tunnel::with_auth)
            .oneshot(target)
            .await
            .map_err(io::Error::other)
    } else {
        let socks = SocksV5::new(proxy.url.clone(), to_proxy);
        let socks =
            proxy.login.iter().fold(socks, |socks, it| socks.with_auth(it.0.clone(), it.1.clone()));
        socks.oneshot(target).await.map_err(io::Error::other)
    }
}

impl Connection for Stream {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

impl Read for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl Write for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
