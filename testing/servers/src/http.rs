//! The blocking HTTP client with which servers are probed and prepared.

use std::sync::Arc;
use std::time::Duration;

use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};

use crate::Certificates;

/// A client that trusts only `certificates`, and shows their client certificate if `identify` is set.
#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange, but needs only a C compiler to build"
)]
pub(crate) fn agent(
    certificates: Option<&Certificates>,
    identify: bool,
    timeout: Duration,
) -> ureq::Agent {
    let read = |path| std::fs::read(path).expect("read a PEM file");
    let certificate = |path| Certificate::from_pem(&read(path)).expect("parse a certificate");
    let roots: Vec<_> = certificates.iter().map(|files| certificate(&files.authority)).collect();
    let identity = certificates.filter(|_| identify).map(|files| {
        let key = PrivateKey::from_pem(&read(&files.client_key)).expect("parse a key");
        ClientCert::new_with_certs(&[certificate(&files.client)], key)
    });
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::new_with_certs(&roots))
        .client_cert(identity)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()))
        .build();
    ureq::Agent::config_builder()
        .proxy(None)
        .http_status_as_error(false)
        .timeout_global(Some(timeout))
        .tls_config(tls)
        .build()
        .into()
}

/// Sends a request, and returns the status and body of its reply.
pub(crate) fn send(
    agent: &ureq::Agent,
    request: ureq::http::request::Builder,
    body: &str,
) -> Result<(u16, String), ureq::Error> {
    let mut response = agent.run(request.body(body)?)?;
    let body = response.body_mut().with_config().limit(1 << 30).read_to_string()?;
    Ok((response.status().as_u16(), body))
}
