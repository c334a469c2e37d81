//! The signals that ask a daemon to stop.

use std::io;

use futures_util::future::select_all;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// Signals that no longer end the process by themselves.
#[derive(Debug)]
pub struct Shutdown(Vec<Signal>);

impl Shutdown {
    /// Catches TERM, INT and the `others` from now on.
    ///
    /// # Errors
    ///
    /// If the system refuses a handler.
    pub fn catch(others: &[SignalKind]) -> io::Result<Self> {
        let kinds = [SignalKind::terminate(), SignalKind::interrupt()];
        kinds.iter().chain(others).copied().map(signal).collect::<Result<_, _>>().map(Self)
    }

    /// Waits for the next of them. It is cancel safe.
    pub async fn requested(&mut self) {
        select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }
}
