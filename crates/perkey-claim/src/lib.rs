//! Fenced claims between processes.
//!
//! A **claim** is the right to act for a **key**. It lives in a [`Store`], names its [`Holder`], and carries a
//! [`Token`] greater than every earlier token of that key. The central call is *claim, re-check, act*: take the claim,
//! ask whether the work is still needed, do it, stop it if the claim is lost, record success only while the claim
//! still stands, and release.
//!
//! ```
//! use perkey_claim::{Once, Outcome, Store};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let address = folder.path();
//! # async fn migrate(_: perkey_claim::Token) -> std::io::Result<()> { Ok(()) }
//! let store = Store::open(address).await?;
//! let outcome = store
//!     .claim("migrate")
//!     .once(Once::for_value("v2"))
//!     .run(async |claim| migrate(claim.token()).await)
//!     .await?;
//! assert!(matches!(outcome, Outcome::Ran(())));
//! # Ok(())
//! # }
//! ```
//!
//! To hold a claim for as long as you like, use [`Request::acquire`]; to elect a leader, [`Request::lead`].
//!
//! # What is promised
//!
//! Holders of one key do not overlap, provided that each has stopped acting when [`Claim::lost`] resolves. A process
//! that is frozen cannot stop, so give the token to the protected resource and let it refuse a lower one than it has
//! seen. A crash between acting and recording means a second run.
//!
//! Keys are UTF-8 text of 1 to 512 bytes without control characters, and no two keys interfere. The crate needs Linux
//! and a tokio runtime with its drivers enabled.
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `etcd` | the addresses `etcd://` and `etcds://` |
//! | `kubernetes` | the address `k8s://`. As with kube, the program picks a version feature of `k8s-openapi` |
//! | `postgres` | the addresses `postgres://` and `postgresql://` |
//! | `redis` | the addresses `redis://`, `rediss://`, `valkey://` and `valkeys://` |
//! | `test-util` | `MemoryStore` |

mod backend;
mod claim;
mod claim_view;
mod clock;
#[cfg(feature = "network")]
mod driver;
mod election;
mod error;
#[cfg(test)]
mod fuzz;
mod lasting;
#[cfg(feature = "test-util")]
mod memory_store;
mod protocol;
mod request;
mod revocation;
mod run;
mod schemes;
mod several;
mod shared_claim_state;
#[cfg(test)]
mod simulation;
mod store;
mod stores;
mod values;

pub use backend::Waiting;
pub use claim::Claim;
pub use claim_view::ClaimView;
pub use error::Error;
pub use lasting::LastingClaim;
#[cfg(feature = "test-util")]
pub use memory_store::MemoryStore;
pub use protocol::claim_state::StopReason;
pub use protocol::messages::Revoked;
pub use request::Request;
pub use revocation::Revocation;
pub use run::{Outcome, RunError};
pub use several::{KeyError, acquire_all};
pub use store::{Store, StoreBuilder};
pub use values::finding::Finding;
pub use values::history::{Run, RunStatus};
pub use values::holder::Holder;
pub use values::once::Once;
pub use values::period::Period;
pub use values::status::KeyStatus;
pub use values::success::Success;
pub use values::token::Token;
