//! The subcommands that act on one key from outside: `check`, `revoke` and `forget`.

use std::time::Duration;

use perkey_claim::{Error, Token};

use crate::exit::{self, Failure};
use crate::store::StoreArgs;
use crate::{text, voice};

pub(crate) async fn check(store: &StoreArgs, key: &str, token: Token) -> Result<u8, Failure> {
    let holds = store.open().await?.check(key, token).await?;
    Ok(if holds { exit::OK } else { exit::NO })
}

pub(crate) async fn revoke(store: &StoreArgs, key: &str, wait: Duration) -> Result<u8, Failure> {
    let store = store.open().await?;
    match store.revoke(key, wait).await {
        Ok(holders) if holders.is_empty() => {
            voice::say(format_args!("nobody holds {key:?} in {}", store.address()));
        }
        Ok(holders) => {
            let names = text::some_of(holders.iter().map(ToString::to_string));
            voice::say(format_args!("{names} let go of {key:?} in {}", store.address()));
        }
        Err(Error::Busy { holders, .. }) => {
            let (store, held) = (store.address(), text::held_by(&holders));
            let message = format!("{key:?} in {store} is revoked, but still {held}");
            return Err(Failure::new(exit::BUSY, message));
        }
        Err(error) => return Err(error.into()),
    }
    Ok(exit::OK)
}

pub(crate) async fn forget(store: &StoreArgs, key: &str) -> Result<u8, Failure> {
    let store = store.open().await?;
    if !store.forget(key).await? {
        voice::say(format_args!("{key:?} has no success on record in {}", store.address()));
    }
    Ok(exit::OK)
}
