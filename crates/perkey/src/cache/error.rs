//! Why a caller got no resource.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::example;

/// Why [`get`](super::ResourceCache::get) has no resource. All who shared a create get the same error.
///
#[doc = example!(
    "let refused = async { Err(std::io::ErrorKind::ConnectionRefused.into()) };",
    "match cache.get_with(\"vm-1\", refused).await {",
    "    Err(Error::Create(error)) => assert_eq!(error.kind(), std::io::ErrorKind::ConnectionRefused),",
    "    other => panic!(\"{other:?}\"),",
    "}"
)]
#[derive(Debug)]
#[non_exhaustive]
pub enum Error<E> {
    /// The create failed. This displays as the error inside, and has the same source.
    Create(Arc<E>),
    /// The create panicked, with this message.
    Panicked(String),
    /// The create was dropped after running for this long.
    TimedOut(Duration),
    /// The cache, or the runtime that ran the create, has shut down.
    ShutDown,
}

impl<E> Clone for Error<E> {
    fn clone(&self) -> Self {
        match self {
            Self::Create(error) => Self::Create(Arc::clone(error)),
            Self::Panicked(message) => Self::Panicked(message.clone()),
            Self::TimedOut(timeout) => Self::TimedOut(*timeout),
            Self::ShutDown => Self::ShutDown,
        }
    }
}

impl<E: fmt::Display> fmt::Display for Error<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Create(error) => error.fmt(f),
            Self::Panicked(message) => write!(f, "creating the resource panicked: {message}"),
            Self::TimedOut(timeout) => {
                write!(f, "creating the resource took longer than {timeout:?}")
            }
            Self::ShutDown => f.write_str("the resource cache has shut down"),
        }
    }
}

impl<E: std::error::Error> std::error::Error for Error<E> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Create(error) => error.source(),
            _ => None,
        }
    }
}
