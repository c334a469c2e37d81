//! Choosing and opening the store.

use std::env;
use std::ffi::OsString;

use clap::Args;
use perkey_claim::{Store, StoreBuilder};

use crate::exit::{self, Failure};
use crate::voice;

#[derive(Args)]
#[command(next_help_heading = "Store")]
pub(crate) struct StoreArgs {
    /// Where claims live: a folder, etcd://HOST:PORT[,...][/PREFIX], etcds:// for TLS,
    /// or k8s://[NAMESPACE] [default: ~/.local/state/perkey]
    #[arg(
        long,
        global = true,
        value_name = "ADDRESS",
        env = "PERKEY_STORE",
        hide_env_values = true
    )]
    store: Option<OsString>,
    /// The CA certificates for etcds:// [default: the system's]
    #[arg(long, global = true, value_name = "FILE", env = "ETCDCTL_CACERT")]
    etcd_cacert: Option<OsString>,
    /// The client certificate for etcds://
    #[arg(long, global = true, value_name = "FILE", env = "ETCDCTL_CERT")]
    etcd_cert: Option<OsString>,
    /// The private key of that certificate
    #[arg(long, global = true, value_name = "FILE", env = "ETCDCTL_KEY")]
    etcd_key: Option<OsString>,
    /// The etcd user
    #[arg(
        long,
        global = true,
        value_name = "NAME[:PASSWORD]",
        env = "ETCDCTL_USER",
        hide_env_values = true
    )]
    etcd_user: Option<OsString>,
    /// That user's password. Prefer the variable: other users can see a flag
    #[arg(
        long,
        global = true,
        value_name = "PASSWORD",
        env = "ETCDCTL_PASSWORD",
        hide_env_values = true,
        allow_hyphen_values = true
    )]
    etcd_password: Option<OsString>,
}

impl StoreArgs {
    pub(crate) async fn open(&self) -> Result<Store, Failure> {
        let address = self.store.clone().map_or_else(default_folder, Ok)?;
        let builder = match address.to_str().and_then(|address| address.split_once("://")) {
            Some((scheme, rest)) if ["etcd", "etcds"].contains(&&*scheme.to_ascii_lowercase()) => {
                self.etcd(scheme, rest)?
            }
            _ => Store::builder(address),
        };
        Ok(builder.dedicated_process(true).open().await?)
    }

    fn etcd(&self, scheme: &str, rest: &str) -> Result<StoreBuilder, Failure> {
        let usage = |message| Err(Failure::new(exit::USAGE, message));
        let mut builder = Store::builder(match env::var("ETCDCTL_ENDPOINTS") {
            Ok(endpoints) if rest.is_empty() || rest.starts_with('/') => {
                with_endpoints(scheme, &endpoints) + rest
            }
            _ => format!("{scheme}://{rest}"),
        });
        // Manifests and unit files often set a variable to nothing to mean "not set".
        let given = |value: &Option<OsString>| value.clone().filter(|value| !value.is_empty());
        if let Some(file) = given(&self.etcd_cacert) {
            builder = builder.etcd_ca(file);
        }
        match (given(&self.etcd_cert), given(&self.etcd_key)) {
            (Some(certificate), Some(key)) => builder = builder.etcd_certificate(certificate, key),
            (None, None) => {}
            _ => {
                return usage(
                    "give both --etcd-cert and --etcd-key (ETCDCTL_CERT and ETCDCTL_KEY), or neither",
                );
            }
        }
        let text = |value| given(value).map(|value| value.to_string_lossy().into_owned());
        match (text(&self.etcd_user), text(&self.etcd_password)) {
            (Some(user), Some(password)) => {
                Ok(builder.etcd_user(user.split(':').next().unwrap_or_default(), password))
            }
            (Some(user), None) => match user.split_once(':') {
                Some((name, password)) => Ok(builder.etcd_user(name, password)),
                None => usage("the etcd user has no password; set ETCDCTL_PASSWORD"),
            },
            (None, Some(_)) => {
                usage("the etcd password has no user; give --etcd-user or set ETCDCTL_USER")
            }
            (None, None) => Ok(builder),
        }
    }
}

/// An address from endpoints as etcdctl takes them. One that asks for TLS gets it for all.
fn with_endpoints(scheme: &str, endpoints: &str) -> String {
    let scheme = if endpoints.contains("https://") { "etcds" } else { scheme };
    let hosts = endpoints.split(',').map(|endpoint| {
        endpoint
            .trim()
            .trim_start_matches("https://")
            .trim_start_matches("http://")
            .trim_end_matches('/')
    });
    format!("{scheme}://{}", hosts.collect::<Vec<_>>().join(","))
}

/// `XDG_STATE_HOME` is ignored, because cron does not set it and must agree with a shell that does.
fn default_folder() -> Result<OsString, Failure> {
    let Some(home) = env::home_dir().filter(|home| home.is_absolute()) else {
        let message = "there is no home folder for the default store; set HOME or give --store";
        return Err(Failure::new(exit::UNAVAILABLE, message));
    };
    let folder = home.join(".local/state/perkey");
    if env::var_os("KUBERNETES_SERVICE_HOST").is_some() {
        voice::say(format_args!(
            "warning: other pods do not share the default store {}; \
             give --store k8s:// to exclude them, or name the folder if this is what you want",
            folder.display()
        ));
    }
    Ok(folder.into())
}
