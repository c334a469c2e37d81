use std::fmt::Display;

use crate::{Holder, Success};

/// Why a claim was not granted or did not stand, or why a store did not answer.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A key, address or option is wrong. Trying again does not help.
    #[error("{message}")]
    #[non_exhaustive]
    Invalid {
        /// What is wrong and what to give instead.
        message: String,
    },

    /// The key is in use with another number of slots.
    #[error(
        "the key is in use with {live} slot(s), not {asked}; ask for {live} or wait until it is free"
    )]
    #[non_exhaustive]
    SlotsDiffer {
        /// What this caller asked for.
        asked: u32,
        /// What the key's present users asked for.
        live: u32,
    },

    /// The wait ended while others held the key.
    #[error("the key is busy")]
    #[non_exhaustive]
    Busy {
        /// Who held it. Empty if they were just arriving or leaving.
        holders: Vec<Holder>,
    },

    /// A success on record satisfies the request's [`Once`](crate::Once), so no claim was granted.
    #[error("the work is already done")]
    AlreadyDone(Box<Success>),

    /// The claim ended before its holder had finished, so another holder may have acted meanwhile.
    #[error("the claim was lost")]
    Lost,

    /// The store did not answer. Trying again may help.
    #[error("cannot reach {place}: {cause}")]
    #[non_exhaustive]
    Unavailable {
        /// The store's address.
        place: String,
        /// What went wrong.
        cause: String,
    },

    /// The store refused, or holds something that cannot be read. Someone has to mend it.
    #[error("cannot use {place}: {cause}")]
    #[non_exhaustive]
    Unusable {
        /// The file, object or address at fault.
        place: String,
        /// What went wrong.
        cause: String,
    },
}

impl Error {
    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::Invalid { message: message.to_string() }
    }

    pub(crate) fn unavailable(place: impl Display, cause: impl Display) -> Self {
        Self::Unavailable { place: place.to_string(), cause: cause.to_string() }
    }

    pub(crate) fn unusable(place: impl Display, cause: impl Display) -> Self {
        Self::Unusable { place: place.to_string(), cause: cause.to_string() }
    }
}
