//! Choosing and opening the store.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use clap::Args;
use perkey_claim::{Store, StoreBuilder};
use serde_json::{Map, Value, json};

use crate::exit::{self, Failure};
use crate::output;

#[derive(Args)]
#[command(next_help_heading = "Store")]
pub(crate) struct StoreArgs {
    /// Where claims live: a folder, etcd://HOST:PORT[,...][/PREFIX], etcds:// for TLS,
    /// postgres://HOST/DATABASE, redis://HOST:PORT, rediss:// for TLS,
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

/// Carries the etcd flags of a run to a `perkey` inside it, as a JSON object. etcdctl's own variables cannot: it refuses
/// one that repeats a flag, and they would apply to every other store too.
const INHERITED: &str = "PERKEY_STORE_OPTIONS";

impl StoreArgs {
    /// The variables that make a `perkey` inside a run use `store`, wherever its working folder is.
    pub(crate) fn variables(&self, store: &Store) -> Vec<(&'static str, Option<OsString>)> {
        let shown = store.address();
        let is_folder = shown.starts_with('/');
        let address = match &self.store {
            None => home_folder().map(OsString::from),
            // What is shown of a path that is not UTF-8 names another folder.
            Some(path) if is_folder => {
                std::path::absolute(path).ok().filter(|_| path.to_str().is_none()).map(Into::into)
            }
            // As shown, these include what the environment has filled in.
            Some(_) if is_etcd(shown) || shown.starts_with("k8s://") => None,
            Some(given) => Some(given.clone()),
        };
        let mut options = Map::new();
        for (name, value) in
            self.etcd_options(&self.inherited()).into_iter().filter(|_| is_etcd(shown))
        {
            let is_file = !matches!(name, "ETCDCTL_USER" | "ETCDCTL_PASSWORD");
            let absolute = |value| std::path::absolute(value).ok().filter(|_| is_file);
            let value = value.map(|value| absolute(value.clone()).map_or(value, Into::into));
            if let Some(value) = value.filter(|value| Some(value) != env::var_os(name).as_ref()) {
                options.insert(name.to_owned(), value.to_string_lossy().into());
            }
        }
        let options = (!options.is_empty()).then(|| json!({ shown: options }).to_string().into());
        vec![("PERKEY_STORE", Some(address.unwrap_or_else(|| shown.into()))), (INHERITED, options)]
    }

    /// The options of an enclosing run, if it has this very store.
    fn inherited(&self) -> Value {
        let read = || {
            let mut stores: Value = serde_json::from_str(&env::var(INHERITED).ok()?).ok()?;
            Some(stores.get_mut(self.store.as_ref()?.to_str()?)?.take())
        };
        read().unwrap_or_default()
    }

    /// Each option by the name of its variable. A flag counts first, then an enclosing run, then the variable.
    fn etcd_options(&self, inherited: &Value) -> [(&'static str, Option<OsString>); 5] {
        [
            ("ETCDCTL_CACERT", &self.etcd_cacert),
            ("ETCDCTL_CERT", &self.etcd_cert),
            ("ETCDCTL_KEY", &self.etcd_key),
            ("ETCDCTL_USER", &self.etcd_user),
            ("ETCDCTL_PASSWORD", &self.etcd_password),
        ]
        .map(|(name, given)| {
            let inherited = inherited[name].as_str().filter(|_| *given == env::var_os(name));
            let value = inherited.map(OsString::from).or_else(|| given.clone());
            // Manifests and unit files often set a variable to nothing to mean "not set".
            (name, value.filter(|value| !value.is_empty()))
        })
    }

    /// For a process that exists to take a claim.
    pub(crate) async fn open(&self) -> Result<Store, Failure> {
        Ok(self.builder()?.dedicated_process(true).open().await?)
    }

    pub(crate) fn builder(&self) -> Result<StoreBuilder, Failure> {
        let address = self.store.clone().map_or_else(default_folder, Ok)?;
        match address.to_str().and_then(|address| address.split_once("://")) {
            Some((scheme, rest)) if ["etcd", "etcds"].contains(&&*scheme.to_ascii_lowercase()) => {
                self.etcd(scheme, rest)
            }
            _ => Ok(Store::builder(address)),
        }
    }

    fn etcd(&self, scheme: &str, rest: &str) -> Result<StoreBuilder, Failure> {
        let usage = |message| Err(Failure::new(exit::USAGE, message));
        let mut builder = Store::builder(match env::var("ETCDCTL_ENDPOINTS") {
            Ok(endpoints) if rest.is_empty() || rest.starts_with('/') => {
                with_endpoints(scheme, &endpoints) + rest
            }
            _ => format!("{scheme}://{rest}"),
        });
        let [ca, cert, key, user, password] =
            self.etcd_options(&self.inherited()).map(|(_, value)| value);
        if let Some(file) = ca {
            builder = builder.etcd_ca(file);
        }
        match (cert, key) {
            (Some(certificate), Some(key)) => builder = builder.etcd_certificate(certificate, key),
            (None, None) => {}
            _ => {
                return usage(
                    "give both --etcd-cert and --etcd-key (ETCDCTL_CERT and ETCDCTL_KEY), or neither",
                );
            }
        }
        let text =
            |value: Option<OsString>| value.map(|value| value.to_string_lossy().into_owned());
        match (text(user), text(password)) {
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
pub(crate) fn with_endpoints(scheme: &str, endpoints: &str) -> String {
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

fn is_etcd(address: &str) -> bool {
    address.starts_with("etcd://") || address.starts_with("etcds://")
}

/// `XDG_STATE_HOME` is ignored, because cron does not set it and must agree with a shell that does.
fn home_folder() -> Option<PathBuf> {
    Some(env::home_dir().filter(|home| home.is_absolute())?.join(".local/state/perkey"))
}

fn default_folder() -> Result<OsString, Failure> {
    let Some(folder) = home_folder() else {
        let message = "there is no home folder for the default store; set HOME or give --store";
        return Err(Failure::new(exit::UNAVAILABLE, message));
    };
    if env::var_os("KUBERNETES_SERVICE_HOST").is_some() {
        output::say(format_args!(
            "warning: other pods do not share the default store {}; \
             give --store k8s:// to exclude them, or name the folder if this is what you want",
            folder.display()
        ));
    }
    Ok(folder.into())
}
