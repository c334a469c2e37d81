//! The folder store: kernel file locks, for the processes of one machine.
//!
//! Opening and locking never block, and run on the caller's thread. Whatever waits for the disk runs on tokio's
//! blocking pool, unless the process is dedicated to one claim.

mod acquire;
mod caller;
mod cell;
mod counter;
mod doorbell;
mod findings;
#[cfg(test)]
pub(crate) mod fuzz;
mod hold;
mod key_file;
mod lasting;
mod layout;
mod lock;
mod pause;
mod queue;
mod record;
mod revoke;
mod slots;
mod status;
mod sweep;
mod update_lock;
mod user;
mod wait;

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;

use self::layout::Layout;
use self::sweep::Sweeper;
use self::update_lock::UpdateLock;
use crate::backend::{Backend, Grant, Listener};
use crate::protocol::messages::{ClaimRequest, Revoke, Revoked};
use crate::values::key::Key;
use crate::{Error, Finding, Holder, KeyStatus, Token};

#[derive(Debug, Clone)]
pub(crate) struct Folder {
    address: Arc<str>,
    layout: Arc<Layout>,
    sweeper: Arc<Sweeper>,
    dedicated_process: bool,
}

impl Folder {
    pub(crate) fn new(root: PathBuf, dedicated_process: bool) -> Self {
        let address = root.to_string_lossy().into();
        let layout = Arc::new(Layout::new(root));
        Self { address, layout, sweeper: Arc::default(), dedicated_process }
    }

    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Arc<Layout>) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        if self.dedicated_process {
            return work(&self.layout);
        }
        let layout = Arc::clone(&self.layout);
        let result = tokio::task::spawn_blocking(move || work(&layout)).await;
        result.unwrap_or_else(|stopped| Err(Error::unavailable(&self.address, stopped)))
    }
}

#[async_trait]
impl Backend for Folder {
    fn address(&self) -> &str {
        &self.address
    }

    fn expires(&self) -> bool {
        false
    }

    async fn acquire(
        &self,
        request: ClaimRequest,
        listener: Option<Listener>,
    ) -> Result<Grant, Error> {
        acquire::claim(self, request, listener).await
    }

    async fn acquire_lasting(
        &self,
        request: ClaimRequest,
        listener: Option<Listener>,
    ) -> Result<Holder, Error> {
        acquire::lasting_claim(self, request, listener).await
    }

    async fn release(&self, key: &Key, owner: &str) -> Result<bool, Error> {
        self.layout.revalidate_claims();
        if !lasting::has_any(&self.layout.key_file(key)) {
            return Ok(false);
        }
        let (lock, owner) = (UpdateLock::take(&self.layout, key).await?, owner.to_owned());
        self.on_disk(move |_| lasting::release(&lock, &owner)).await
    }

    async fn status(&self, key: &Key, in_full: bool) -> Result<KeyStatus, Error> {
        status::of_key(&self.layout, key, in_full)
    }

    async fn check(&self, key: &Key, token: Token, _: Option<Listener>) -> Result<bool, Error> {
        Ok(status::of_key(&self.layout, key, false)?.is_held_by(token))
    }

    async fn list(&self, prefix: &str) -> Result<Vec<Result<KeyStatus, Error>>, Error> {
        let prefix = prefix.to_owned();
        self.on_disk(move |layout| status::list(layout, &prefix)).await
    }

    async fn revoke(&self, key: &Key, whom: Revoke, _: Option<Listener>) -> Result<Revoked, Error> {
        revoke::revoke(&self.layout, key, whom).await
    }

    async fn forget(&self, key: &Key) -> Result<bool, Error> {
        if !record::has_any(&self.layout, key) {
            return Ok(false);
        }
        let lock = match UpdateLock::take(&self.layout, key).await {
            // Forgetting frees space, so it must work on a disk that has no room for the key's file.
            Err(Error::Unusable { .. }) => None,
            lock => Some(lock?),
        };
        let key = key.clone();
        self.on_disk(move |layout| record::remove_all(layout, &key).inspect(|_| drop(lock))).await
    }

    async fn findings(&self) -> Result<Vec<Finding>, Error> {
        self.on_disk(|layout| findings::examine(layout)).await
    }

    async fn flush(&self) {}
}
