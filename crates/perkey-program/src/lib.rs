//! What perkey's own programs share. **Any version may change any of it**, so do not depend on this crate.

#![forbid(unsafe_code)]

pub mod duration;
#[cfg(feature = "daemon")]
pub mod log;
#[cfg(feature = "daemon")]
pub mod signals;
pub mod text;
#[cfg(feature = "web")]
pub mod web;

/// Runs `task` on this thread.
///
/// # Errors
///
/// If the system refuses the runtime its descriptors.
pub fn block_on<T>(task: impl Future<Output = T>) -> std::io::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let output = runtime.block_on(task);
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    Ok(output)
}

/// Chooses the cryptography of every TLS client in the process. Call it before making one.
#[cfg(feature = "tls")]
pub fn prepare_tls() {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but needs only cc")]
    let provider = rustls::crypto::ring::default_provider();
    // An error only means that one is installed already.
    provider.install_default().ok();
}
