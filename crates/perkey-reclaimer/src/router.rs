//! The local Weave router's HTTP API.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use http::{Method, Request, Uri, header};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use perkey_access::proxy::{self, Proxy};
use serde::Deserialize;
use tokio::net::TcpStream;
use tokio::time::Instant;

use crate::body::{self, null_as_empty};
use crate::peer_list::is_claimable;
use crate::protocol::{Names, RouterView};

const TIMEOUT: Duration = Duration::from_secs(10);
/// A takeover is sent only this soon after the check that the peer is dead.
const MAX_CHECK_AGE: Duration = Duration::from_secs(15);

pub(crate) struct Router {
    /// `host:port`.
    address: String,
    url: Uri,
    proxy: Option<Proxy>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Report {
    router: Mesh,
    #[serde(rename = "IPAM")]
    ipam: Option<Ipam>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Mesh {
    name: String,
    #[serde(deserialize_with = "null_as_empty")]
    peers: Vec<Peer>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Peer {
    name: String,
    nick_name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Ipam {
    #[serde(deserialize_with = "null_as_empty")]
    entries: Vec<Range>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Range {
    peer: String,
    #[serde(default)]
    nickname: String,
    is_known_peer: bool,
}

impl From<Report> for RouterView {
    fn from(Report { router, ipam }: Report) -> Self {
        let ranges = ipam.map(|ipam| ipam.entries).unwrap_or_default();
        let mut reached: Names =
            router.peers.into_iter().flat_map(|peer| [peer.name, peer.nick_name]).collect();
        reached.insert(router.name.clone());
        reached.extend(
            ranges.iter().filter(|range| range.is_known_peer).map(|range| range.peer.clone()),
        );
        let owners = (!ranges.is_empty())
            .then(|| ranges.into_iter().map(|range| (range.peer, range.nickname)).collect());
        Self { name: router.name, reached, owners }
    }
}

impl Router {
    pub(crate) fn from_environment() -> Result<Self> {
        let setting = std::env::var_os("WEAVE_HTTP_ADDR").unwrap_or_default();
        let (address, url) = setting.to_str().and_then(parse_address).with_context(|| {
            format!("WEAVE_HTTP_ADDR is {setting:?}, not host:port, host, :port or [IPv6]:port")
        })?;
        let proxy = proxy::for_target(&url)?;
        ensure!(
            proxy.as_ref().is_none_or(|proxy| proxy.url.scheme_str() == Some("http")),
            "HTTP_PROXY is not an http:// proxy; add the router's host to NO_PROXY"
        );
        Ok(Self { address, url, proxy })
    }

    pub(crate) async fn view(&self) -> Result<RouterView> {
        let report: Report = self.call(Method::GET, "/report", String::new(), body::json).await?;
        Ok(report.into())
    }

    /// Gives `peer`'s addresses to the router, and returns how many it says that there were.
    pub(crate) async fn take_over(&self, peer: &str, checked: Instant) -> Result<u64> {
        ensure!(
            checked.elapsed() <= MAX_CHECK_AGE,
            "the check that it is dead is more than {} s old",
            MAX_CHECK_AGE.as_secs()
        );
        // `DELETE /peer` without a name shuts the router's allocator down. A claimable name needs
        // no escaping.
        ensure!(is_claimable(peer), "{peer:?} is not a peer name");
        let reply =
            self.call(Method::DELETE, &format!("/peer/{peer}"), String::new(), body::text).await?;
        Ok(reply.split(' ').next().and_then(|count| count.parse().ok()).unwrap_or(0))
    }

    /// Replaces the addresses that the router tries to connect to.
    pub(crate) async fn set_targets(&self, targets: &[Ipv4Addr]) -> Result<()> {
        let form = targets.iter().map(|target| format!("peer={target}&")).collect::<String>()
            + "replace=true";
        self.call(Method::POST, "/connect", form, body::text).await.map(drop)
    }

    /// Each call has a connection of its own, so that nothing can queue a takeover and send it
    /// later.
    async fn call<T>(
        &self,
        method: Method,
        path: &str,
        form: String,
        read: impl AsyncFnOnce(Incoming) -> Result<T>,
    ) -> Result<T> {
        let exchange = async {
            let mut request =
                Request::builder().method(&method).uri(path).header(header::HOST, &self.address);
            if method == Method::GET {
                request = request.header(header::ACCEPT, "application/json");
            } else if method == Method::POST {
                request = request.header(header::CONTENT_TYPE, "application/x-www-form-urlencoded");
            }
            if let Some(proxy) = &self.proxy {
                request = request.uri(format!("http://{}{path}", self.address));
                if let Some(authorization) = &proxy.authorization {
                    request = request.header(header::PROXY_AUTHORIZATION, authorization);
                }
            }
            let request = request.body(Full::new(Bytes::from(form)))?;

            let server = self.proxy.as_ref().map_or(&self.url, |proxy| &proxy.url);
            let stream =
                TcpStream::connect((proxy::bare_host(server), server.port_u16().unwrap_or(80)))
                    .await?;
            let (mut sender, connection) =
                hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
            let answer = async {
                let (head, reply) = sender.send_request(request).await?.into_parts();
                if !matches!(head.status.as_u16(), 200 | 204) {
                    bail!("{}: {:.200}", head.status, body::text(reply).await.unwrap_or_default());
                }
                read(reply).await
            };
            tokio::select! {
                answer = answer => answer,
                Err(error) = connection => Err(error.into()),
            }
        };
        body::within(TIMEOUT, exchange)
            .await
            .with_context(|| format!("{method} {path} at the router {}", self.address))
    }
}

pub(crate) fn parse_address(setting: &str) -> Option<(String, Uri)> {
    let (host, port) = match setting.rsplit_once(':') {
        Some((host, port)) if !setting.ends_with(']') => (host, port),
        _ => (setting, ""),
    };
    let is_name = host.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | '_'));
    if !is_name {
        host.strip_prefix('[')?.strip_suffix(']')?.parse::<Ipv6Addr>().ok()?;
    }
    let port: u16 = if port.is_empty() { 6784 } else { port.parse().ok()? };
    let address = format!("{}:{port}", if host.is_empty() { "127.0.0.1" } else { host });
    let url = format!("http://{address}").parse().ok()?;
    Some((address, url))
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, ErrorKind, Write};
    use std::net::TcpListener;

    use super::*;

    fn listen() -> (TcpListener, Router) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, url) = parse_address(&listener.local_addr().unwrap().to_string()).unwrap();
        (listener, Router { address, url, proxy: None })
    }

    #[tokio::test]
    async fn takeover_is_not_sent_after_an_old_check_or_without_a_name() {
        let (listener, router) = listen();
        let old = Instant::now() - MAX_CHECK_AGE - Duration::from_secs(1);
        assert!(router.take_over("02:00:00:00:00:01", old).await.is_err());
        assert!(router.take_over("", Instant::now()).await.is_err());
        listener.set_nonblocking(true).unwrap();
        assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    }

    #[tokio::test]
    async fn proxy_is_given_the_whole_url() {
        let ((_listener, mut router), (proxy, Router { url, .. })) = (listen(), listen());
        router.proxy =
            Some(Proxy { url, login: None, authorization: Some("Basic dTpw".try_into().unwrap()) });
        let head = std::thread::spawn(move || {
            let mut stream = proxy.accept().unwrap().0;
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n8 IPs taken over from x\n").unwrap();
            head
        });
        assert_eq!(router.take_over("x", Instant::now()).await.unwrap(), 8);
        let head = head.join().unwrap();
        assert_eq!(head[0], format!("DELETE http://{}/peer/x HTTP/1.1", router.address));
        assert!(head.contains(&"proxy-authorization: Basic dTpw".to_owned()));
    }

    #[test]
    fn missing_parts_of_the_address_have_defaults() {
        for (setting, address) in [
            ("", "127.0.0.1:6784"),
            (":99", "127.0.0.1:99"),
            ("router.test", "router.test:6784"),
            ("router.test:", "router.test:6784"),
            ("192.0.2.1:99", "192.0.2.1:99"),
            ("[::1]:99", "[::1]:99"),
            ("[::1]", "[::1]:6784"),
        ] {
            assert_eq!(parse_address(setting).unwrap().0, address);
        }
        for setting in
            ["http://router.test:1", "::1", "router.test:70000", "a/b", "user@router.test", "[x]:1"]
        {
            assert_eq!(parse_address(setting), None, "{setting}");
        }
    }
}
