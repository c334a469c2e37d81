//! Choosing and opening the store.

use std::env;
use std::ffi::OsString;

use clap::Args;
use perkey_claim::Store;

use crate::exit::{self, Failure};
use crate::voice;

#[derive(Args)]
#[command(next_help_heading = "Store")]
pub(crate) struct StoreArgs {
    /// Where claims live: a folder's path or file:///path [default: ~/.local/state/perkey]
    #[arg(
        long,
        global = true,
        value_name = "ADDRESS",
        env = "PERKEY_STORE",
        hide_env_values = true
    )]
    store: Option<OsString>,
}

impl StoreArgs {
    pub(crate) async fn open(&self) -> Result<Store, Failure> {
        let address = self.store.clone().map_or_else(default_folder, Ok)?;
        Ok(Store::builder(address).dedicated_process(true).open().await?)
    }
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
