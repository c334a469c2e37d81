//! TLS settings from PEM text, and what a failed handshake means. No process-wide provider is used or installed.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::WantsClientCert;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    AlertDescription as Alert, CertificateError, ClientConfig, ConfigBuilder,
    DigitallySignedStruct, InconsistentKeys, RootCertStore, SignatureScheme,
};
use rustls_platform_verifier::BuilderVerifierExt;

use crate::{Error, causes, file};

const KEY_TYPES: &str = "an RSA key of 2048 bits or more, a P-256 or P-384 key, or an Ed25519 key";

/// Certificates or a key in PEM form, and what to call them in errors.
#[derive(Clone)]
pub struct Pem {
    name: String,
    text: String,
}

/// Which servers to believe.
#[derive(Debug)]
pub enum Trust {
    /// Those that the system's authorities vouch for.
    System,
    /// Those that these authorities vouch for.
    Authorities(Pem),
    /// Any, because the user has said so.
    Anyone,
}

impl std::fmt::Debug for Pem {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Pem").field(&self.name).finish()
    }
}

impl Pem {
    /// Text that did not come from a file of its own.
    pub fn new(name: &str, text: String) -> Self {
        Self { name: name.to_owned(), text }
    }

    /// # Errors
    ///
    /// If the file cannot be read.
    pub fn read(path: &Path) -> Result<Self, Error> {
        Ok(Self { name: path.display().to_string(), text: file::read_text(path)? })
    }

    #[cfg(feature = "kubernetes")]
    pub(crate) fn text(&self) -> &str {
        &self.text
    }

    /// # Errors
    ///
    /// If it has none.
    pub fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, Error> {
        let found: Result<Vec<_>, _> =
            CertificateDer::pem_slice_iter(self.text.as_bytes()).collect();
        let none = || Error::new(format!("{} holds no certificate in PEM form", self.name));
        found.ok().filter(|found| !found.is_empty()).ok_or_else(none)
    }
}

/// The cryptography of every connection.
pub fn provider() -> Arc<CryptoProvider> {
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but needs only a C compiler to build"
    )]
    Arc::new(rustls::crypto::ring::default_provider())
}

/// The settings for a client whose certificates are in files. Call it for each connection, so that renewed ones are
/// picked up. Without an `authority` the system's are trusted, and with `insecure` anyone is.
///
/// # Errors
///
/// If a file cannot be read or used.
pub fn config_from_files(
    authority: Option<&Path>,
    insecure: bool,
    identity: Option<&(PathBuf, PathBuf)>,
) -> Result<ClientConfig, Error> {
    let trust = match authority {
        _ if insecure => Trust::Anyone,
        Some(path) => Trust::Authorities(Pem::read(path)?),
        None => Trust::System,
    };
    match identity {
        Some((certificate, key)) => {
            client_config(&trust, Some((&Pem::read(certificate)?, &Pem::read(key)?)))
        }
        None => client_config(&trust, None),
    }
}

/// The settings for a client that shows `identity`, a certificate and its key, if it has one.
///
/// # Errors
///
/// If a certificate or the key cannot be used.
pub fn client_config(trust: &Trust, identity: Option<(&Pem, &Pem)>) -> Result<ClientConfig, Error> {
    let provider = provider();
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .map_err(|error| Error::new(error.to_string()))?;
    let builder = match trust {
        Trust::System => {
            file::check_system_certificates()?;
            builder.with_platform_verifier().map_err(|error| {
                Error::new(format!("cannot load the system's CA certificates: {error}"))
            })?
        }
        Trust::Authorities(pem) => {
            let mut roots = RootCertStore::empty();
            if roots.add_parsable_certificates(pem.certificates()?).0 == 0 {
                return Err(Error::new(format!("{} holds no usable CA certificate", pem.name)));
            }
            builder.with_root_certificates(roots)
        }
        Trust::Anyone => {
            builder.dangerous().with_custom_certificate_verifier(Arc::new(Anyone(provider.clone())))
        }
    };
    identify(builder, identity)
}

/// Ends the settings with the client's certificate and key, if it has them.
///
/// # Errors
///
/// If they cannot be used.
pub fn identify(
    builder: ConfigBuilder<ClientConfig, WantsClientCert>,
    identity: Option<(&Pem, &Pem)>,
) -> Result<ClientConfig, Error> {
    let Some((certificate, key)) = identity else { return Ok(builder.with_no_client_auth()) };
    // The parser's own message may quote the key.
    let secret = PrivateKeyDer::from_pem_slice(key.text.as_bytes()).map_err(|_| {
        Error::new(format!("{} holds no unencrypted private key in PEM form", key.name))
    })?;
    let secret = builder.crypto_provider().key_provider.load_private_key(secret).map_err(|_| {
        Error::new(format!("the key in {} is of a kind that perkey cannot use; reissue the certificate for {KEY_TYPES}", key.name))
    })?;
    let identity = CertifiedKey::new(certificate.certificates()?, secret);
    // Any other error only means that rustls cannot read the certificate, as with one of X.509 version 1. It is the
    // server that has to.
    if identity.keys_match() == Err(rustls::Error::InconsistentKeys(InconsistentKeys::KeyMismatch))
    {
        let (certificate, key) = (&certificate.name, &key.name);
        return Err(Error::new(format!(
            "cannot use the certificate {certificate} with the key {key}: it is for another key"
        )));
    }
    Ok(builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity))))
}

/// What to mend, if a connection failed because of a certificate. Trying again does not help then.
pub fn explain(error: &(dyn std::error::Error + 'static)) -> Option<String> {
    let fault: &rustls::Error = causes(error).find_map(|cause| cause.downcast_ref())?;
    let advice = match fault {
        rustls::Error::InvalidCertificate(certificate) => {
            format!("the server's certificate is not trusted; {}", remedy(certificate))
        }
        rustls::Error::AlertReceived(
            Alert::BadCertificate
            | Alert::CertificateExpired
            | Alert::CertificateRequired
            | Alert::CertificateRevoked
            | Alert::CertificateUnknown
            | Alert::UnknownCA
            | Alert::UnsupportedCertificate,
        ) => "the server wants a client certificate from a CA that it trusts".to_owned(),
        rustls::Error::AlertReceived(Alert::HandshakeFailure)
        | rustls::Error::PeerIncompatible(_) => format!(
            "the server and perkey have no TLS settings in common. If the server's certificate has a P-521 key, \
             reissue it for {KEY_TYPES}"
        ),
        _ => return None,
    };
    Some(format!("{advice} ({fault})"))
}

fn remedy(fault: &CertificateError) -> String {
    use CertificateError::*;
    let other = if let Other(other) = fault { other.0.downcast_ref() } else { None };
    match (fault, other) {
        (_, Some(webpki::Error::CaUsedAsEndEntity)) => "it is marked as a CA's, as `openssl req -x509` does by default. \
            Reissue it with `-addext basicConstraints=critical,CA:FALSE`"
            .into(),
        (_, Some(webpki::Error::UnsupportedCertVersion)) => {
            "it is of X.509 version 1. Reissue it with a subjectAltName extension".into()
        }
        (NotValidForName | NotValidForNameContext { .. }, _) => {
            "it is not for this host name. Use a name that is in its subjectAltName, or reissue it with this one".into()
        }
        (Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. }, _) => {
            "it is not valid at this time. Check the clock, or renew it".into()
        }
        (UnsupportedSignatureAlgorithmContext { .. } | UnsupportedSignatureAlgorithmForPublicKeyContext { .. }, _) => {
            format!("it is signed in a way that perkey cannot check. Reissue it with SHA-256, from a CA with {KEY_TYPES}")
        }
        _ => "check the CA certificate and the host name".into(),
    }
}

/// Takes any certificate, but still has the server prove that it has the key.
#[derive(Debug)]
struct Anyone(Arc<CryptoProvider>);

impl ServerCertVerifier for Anyone {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(
            message,
            certificate,
            signature,
            &self.0.signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(
            message,
            certificate,
            signature,
            &self.0.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.signature_verification_algorithms.supported_schemes()
    }
}
