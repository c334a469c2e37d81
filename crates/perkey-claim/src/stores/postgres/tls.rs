//! TLS as libpq's `sslmode` means it.
//!
//! That is laxer than the web's rules, and servers rely on it: a certificate may be its own authority, may name its
//! host only in its common name, and where it is not verified may be of any version.

use std::sync::Arc;

use perkey_access::file::{check_system_certificates, read_text};
use perkey_access::tls::{Pem, identify, provider};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};
use x509_cert::Certificate;
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;

use super::settings::{Settings, SslMode};

/// Reads the files. This is done for each connection, so that renewed certificates are picked up.
pub(super) fn configure(settings: &Settings) -> Result<ClientConfig, Box<dyn std::error::Error>> {
    let provider = provider();
    let mut verifier = Verifier {
        algorithms: provider.signature_verification_algorithms,
        chain: None,
        roots: Vec::new(),
        checks_name: settings.ssl_mode == SslMode::VerifyFull,
    };
    match &settings.roots {
        None => {
            check_system_certificates()?;
            let system = rustls_platform_verifier::Verifier::new(provider.clone());
            let system =
                system.map_err(|e| format!("cannot load the system's CA certificates: {e}"))?;
            verifier.chain = Some(Arc::new(system));
        }
        Some(file) if file.path.exists() => {
            verifier.roots = Pem::read(&file.path)?.certificates()?;
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(verifier.roots.iter().cloned());
            let mut lists = Vec::new();
            if let Some(path) = settings.revocations.in_use() {
                let found: Result<_, _> =
                    CertificateRevocationListDer::pem_slice_iter(read_text(path)?.as_bytes())
                        .collect();
                lists = found.ok().filter(|found: &Vec<_>| !found.is_empty()).ok_or_else(|| {
                    format!("{} holds no revocation list in PEM form", path.display())
                })?;
            }
            let chain = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone());
            let chain = chain.with_crls(lists).enforce_revocation_expiration().build();
            verifier.chain =
                Some(chain.map_err(|e| format!("cannot use {}: {e}", file.path.display()))?);
        }
        Some(file) if settings.ssl_mode >= SslMode::VerifyCa => {
            return Err(format!(
                "sslmode needs root certificates, and there is no {}; give sslrootcert=FILE or \
                 sslrootcert=system",
                file.path.display()
            )
            .into());
        }
        Some(_) => {}
    }
    let versions =
        if settings.needs_tls_1_3 { &[&rustls::version::TLS13] } else { rustls::ALL_VERSIONS };
    let builder = ClientConfig::builder_with_provider(provider).with_protocol_versions(versions);
    let builder = builder.map_err(|e| e.to_string())?.dangerous();
    let certificate = settings.certificate.in_use().map(Pem::read).transpose()?;
    let key = certificate.as_ref().map(|_| Pem::read(&settings.key.path)).transpose()?;
    let identity = certificate.as_ref().zip(key.as_ref());
    let mut config =
        identify(builder.with_custom_certificate_verifier(Arc::new(verifier)), identity)?;
    (config.enable_sni, config.alpn_protocols) = (settings.sends_sni, vec![b"postgresql".into()]);
    Ok(config)
}

#[derive(Debug)]
struct Verifier {
    algorithms: WebPkiSupportedAlgorithms,
    /// Absent if any certificate will do.
    chain: Option<Arc<dyn ServerCertVerifier>>,
    roots: Vec<CertificateDer<'static>>,
    checks_name: bool,
}

fn parse(certificate: &CertificateDer<'_>) -> Result<x509_cert::TbsCertificate, Error> {
    let parsed = Certificate::from_der(certificate).map_err(|_| CertificateError::BadEncoding)?;
    Ok(parsed.tbs_certificate)
}

fn check_name(certificate: &CertificateDer<'_>, host: &ServerName<'_>) -> Result<(), Error> {
    let strict = ParsedCertificate::try_from(certificate);
    let Err(refusal) = strict.and_then(|it| rustls::client::verify_server_name(&it, host)) else {
        return Ok(());
    };
    // The common name counts only if there is no alternative name of the host's kind.
    let parsed = parse(certificate)?;
    let alternatives = parsed.get::<SubjectAltName>().map_err(|_| CertificateError::BadEncoding)?;
    let is_of_kind = |name: &GeneralName| match host {
        ServerName::IpAddress(_) => matches!(name, GeneralName::IpAddress(_)),
        _ => matches!(name, GeneralName::DnsName(_)),
    };
    let has_alternative = alternatives.is_some_and(|(_, names)| names.0.iter().any(is_of_kind));
    let mut attributes = parsed.subject.0.iter().flat_map(|part| part.0.iter());
    let common = attributes.find(|it| it.oid == COMMON_NAME).map(|it| it.value.value());
    let host = host.to_str();
    let wildcard = host.split_once('.').map(|(_, domain)| format!("*.{domain}"));
    let is_named = |name: &str| common.is_some_and(|it| it.eq_ignore_ascii_case(name.as_bytes()));
    if !has_alternative && (is_named(&host) || wildcard.is_some_and(|it| is_named(&it))) {
        return Ok(());
    }
    Err(refusal)
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        use CertificateError::{Expired, NotValidForName, NotValidForNameContext, NotValidYet};
        let Some(chain) = &self.chain else { return Ok(ServerCertVerified::assertion()) };
        let parsed = parse(certificate)?;
        if parsed.issuer == parsed.subject && self.roots.iter().any(|root| root == certificate) {
            if now.as_secs() < parsed.validity.not_before.to_unix_duration().as_secs() {
                return Err(NotValidYet.into());
            } else if now.as_secs() > parsed.validity.not_after.to_unix_duration().as_secs() {
                return Err(Expired.into());
            }
        } else {
            // The name is checked last, so these errors mean that the chain is sound.
            match chain.verify_server_cert(certificate, intermediates, host, ocsp, now) {
                Err(Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. })) => {
                }
                result => return result,
            }
        }
        if self.checks_name {
            check_name(certificate, host)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = parse(certificate)?.subject_public_key_info.subject_public_key;
        let of_scheme = self.algorithms.mapping.iter().filter(|it| it.0 == signed.scheme);
        let is_valid = of_scheme.flat_map(|it| it.1).any(|algorithm| {
            algorithm.verify_signature(key.raw_bytes(), message, signed.signature()).is_ok()
        });
        is_valid
            .then(HandshakeSignatureValid::assertion)
            .ok_or(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = parse(certificate)?.subject_public_key_info.to_der();
        let key = key.map_err(|_| CertificateError::BadEncoding)?;
        verify_tls13_signature_with_raw_key(message, &key.into(), signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
